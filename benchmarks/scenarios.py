"""Each target, and the least work that measures it. Scenarios on one engine share their builds."""

import json
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks import packages
from benchmarks.baseline import Baseline, rootless_podman
from benchmarks.measuring import median_seconds, timed
from benchmarks.ours import Project
from benchmarks.results import Cost, Results
from benchmarks.rig import fresh_rig, pull_and_import
from tests.support.cli import COMMAND

PYTHONS = ("3.12", "3.11", "3.13")
_AGAINST_DOCKER_28 = ("one-image", "edit", "small-change", "three-pythons", "pull")
SCENARIOS = (
    *("plan", "check", *_AGAINST_DOCKER_28),
    *("second-runner", "podman", "classic", "lock", "vllm"),
)
# Each has its engine, its compression, and the scenarios that it takes part in.
WAYS = {
    "no-engine": ("none", "gzip", {"one-image", "edit", "small-change", "three-pythons"}),
    "docker": ("docker", "gzip", {"one-image", "edit", "small-change"}),
    "zstd": ("none", "zstd", {"one-image", "three-pythons", "pull"}),
}
_CODE = "import torch\nprint({})\n"

# Times as fast as the baseline. What is not here has no target.
_SPEEDS = {
    ("no-engine", "one-image"): 1.4,
    ("no-engine", "three-pythons"): 2,
    ("no-engine", "small-change"): 5,
    ("docker", "one-image"): 1,
    ("docker", "small-change"): 5,
    ("zstd", "pull"): 1,
    ("zstd", "second pull"): 2,
}
_SHARES = {("zstd", "three-pythons"): 50, ("zstd", "pull"): 95}  # per cent of the baseline's bytes
_EDITS = {"project": 5, "files": 5, "an installed project": 10}  # times as long as the baseline's
_LARGE_MATRIX = {
    "framework": [
        *(
            f"torch=={version}"
            for version in ("2.4.0", "2.5.1", "2.6.0", "2.7.0", "2.7.1", "2.8.0")
        ),
        *("tensorflow==2.20.0", "jax==0.7.2", "onnxruntime==1.23.2", "paddle==2.6.2"),
    ],
    "cuda": ["11.8", "12.1", "12.2", "12.4", "12.5", "12.6", "12.8", "12.9"],
    "cudnn": ["auto", "8.9", "9.1", "9.10", "9.12"],
    "nccl": ["auto", "2.21", "2.26", "2.27", "2.28"],
    "python": ["3.9", "3.10", "3.11", "3.12", "3.13"],
}


def measure(
    chosen: Collection[str], ways: Sequence[str], results: Results, *, with_baseline: bool
) -> None:
    _offline(chosen, results)
    if "lock" in chosen:
        packages.lock_project(results)
    if "vllm" in chosen:
        packages.vllm(results)
    ours = {}
    for way in ways:
        engine, compression, takes_part = WAYS[way]
        wanted = takes_part & set(chosen)
        if wanted or (way == "no-engine" and {"second-runner", "podman"} & set(chosen)):
            with fresh_rig("28") as rig:
                project = Project(rig, results, engine, compression)
                ours[way] = _day_of_work(project, wanted)
                _on_our_side(project, way, chosen)
    if with_baseline and set(chosen) & set(_AGAINST_DOCKER_28):
        with fresh_rig("28") as rig:
            theirs = _day_of_work(Baseline(rig, results), chosen)
        for way, costs in ours.items():
            _compare(costs, theirs, way, results)
    if with_baseline and "podman" in chosen and "no-engine" in ours:
        with fresh_rig("28") as rig:
            podman = rootless_podman(rig, results, PYTHONS[0], _CODE.format(0))
        speed = podman.seconds / ours["no-engine"]["one-image"].seconds
        results.noted("one-image, no-engine, speed against rootless Podman", speed, "x")
    if "classic" in chosen:
        _on_classic_store(results, with_baseline)


def _day_of_work(side: Project | Baseline, chosen: Collection[str]) -> dict[str, Cost]:
    """Build, edit, add two Pythons, pull, and add a package. Each step follows the last."""
    first, code = PYTHONS[:1], _CODE.format(0)
    costs = {"one-image": side.build("one image", first, [], code)}
    if "edit" in chosen:
        costs["edit under project"] = _edit(side, "project")
    if {"three-pythons", "pull"} & set(chosen):
        costs["three-pythons"] = costs["one-image"] + side.build("two more", PYTHONS[1:], [], code)
    if "pull" in chosen:
        pulls = pull_and_import([side.reference(python) for python in PYTHONS[:2]])
        for name, cost in zip(("pull", "second pull"), pulls, strict=True):
            side.results.measured(f"{side.name}, {name}", costs.setdefault(name, cost), {})
    if "small-change" in chosen:
        costs["small-change"] = side.build("adding tqdm", first, ["tqdm"], code)
    if "edit" in chosen and isinstance(side, Project):
        for side.place in ("files", "an installed project"):
            side.build(f"moving the code to {side.place}", first, [], code)
            costs[f"edit under {side.place}"] = _edit(side, side.place)
        side.place = "project"
    return costs


def _edit(side: Project | Baseline, place: str) -> Cost:
    """Return the median cost of three edits."""
    codes = (_CODE.format(f"{number}, {place!r}") for number in (1, 2, 3))
    edits = [side.build(f"an edit under {place}", PYTHONS[:1], [], code) for code in codes]
    return sorted(edits, key=lambda cost: cost.seconds)[1]


def _on_our_side(project: Project, way: str, chosen: Collection[str]) -> None:
    """Measure what has no baseline."""
    results, image = project.results, project.reference(PYTHONS[0]).rpartition(":")[2]
    first, code = PYTHONS[:1], _CODE.format(0)
    if way == "zstd":
        return
    results.at_most(f"Peak memory, {way}", project.peak_memory / 1e6, 300, " MB")
    results.at_most(f"Static tier, {way}", project.seconds("verify", image, runs=1), 30, " s")
    if way == "docker":
        results.at_most("run, over docker run", project.run_overhead(image), 0.4, " s")
        return
    results.at_most("Peak disk, no-engine", project.peak_disk / 1e9, 13, " GB")
    if "three-pythons" in chosen:
        project.build("all three", PYTHONS, [], code)
        seconds = project.seconds("build", "--push", "--engine=none", runs=3)
        results.at_most("Nothing changed", seconds, 2, " s")
    if "second-runner" in chosen:
        project.has_extension = True
        project.build("adding an extension", first, [], code)
        results.at_least("Compiles on the first runner", project.compiles, 1, "")
        project.forget_everything()
        project.build("a second runner, adding tqdm", first, ["tqdm"], code)
        results.at_most("Compiles on a second runner", project.compiles, 0, "")


def _compare(ours: dict[str, Cost], theirs: dict[str, Cost], way: str, results: Results) -> None:
    for name, cost in ours.items():
        title = f"{name}, {way}"
        if name.startswith("edit"):
            ratio = cost.seconds / theirs["edit under project"].seconds
            results.at_most(f"{title}, time", ratio, _EDITS[name.removeprefix("edit under ")], "x")
            continue
        speed = theirs[name].seconds / cost.seconds
        if (way, name) in _SPEEDS:
            results.at_least(f"{title}, speed", speed, _SPEEDS[way, name], "x")
        else:
            results.noted(f"{title}, speed", speed, "x")
        if (way, name) in _SHARES:
            share = 100 * cost.uploaded / theirs[name].uploaded
            results.at_most(f"{title}, bytes", share, _SHARES[way, name], "%")
        if name == "small-change":
            results.at_most(f"{title}, uploaded", cost.uploaded / 1e6, 5, " MB")


def _on_classic_store(results: Results, with_baseline: bool) -> None:
    with fresh_rig("20") as rig:
        ours = _day_of_work(Project(rig, results), ())["one-image"]
    if with_baseline:
        with fresh_rig("20") as rig:
            theirs = _day_of_work(Baseline(rig, results), ())["one-image"]
        results.at_least("one-image, Docker 20.10, speed", theirs.seconds / ours.seconds, 2, "x")


def _offline(chosen: Collection[str], results: Results) -> None:
    with tempfile.TemporaryDirectory(prefix="benchmark-") as name:
        folder = Path(name)
        if "plan" in chosen:
            (folder / "matrix.yaml").write_text(json.dumps({"version": 1, "matrix": _LARGE_MATRIX}))
            plan = [*COMMAND, "plan", "--json"]
            judged = json.loads(timed(plan, folder, {}).output)
            cells = len(judged["images"]) + len(judged["dropped"])
            results.at_most(
                f"plan of {cells:,} cells", median_seconds(plan, folder, {}, 3), 2, " s"
            )
        if "check" in chosen:
            check = [*COMMAND, "check", "--framework=torch==2.8.0", "--cuda=12.8", "--python=3.12"]
            results.at_most("check", median_seconds(check, folder, {}), 0.5, " s")
