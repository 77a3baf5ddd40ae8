"""Each target, and the least work that measures it. Scenarios on one engine share their builds."""

import json
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from benchmarks import packages
from benchmarks.baseline import Baseline
from benchmarks.measuring import median_seconds, timed
from benchmarks.ours import Project
from benchmarks.results import Cost, Results
from benchmarks.rig import fresh_rig, pull_and_import
from tests.support.cli import COMMAND

PYTHONS = ("3.12", "3.11", "3.13")
_ON_DOCKER_28 = ("one-image", "edit", "small-change", "three-pythons", "pull")
SCENARIOS = ("plan", "check", *_ON_DOCKER_28, "classic", "lock", "vllm")
_CODE = "import torch\nprint({})\n"

_SPEEDS = {"one-image": 1.25, "three-pythons": 2.5, "small-change": 5, "pull": 1, "second pull": 2}
_SHARES = {"three-pythons": 50, "pull": 95}  # per cent of the baseline's bytes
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
    chosen: Collection[str], compressions: Sequence[str], results: Results, *, with_baseline: bool
) -> None:
    _offline(chosen, results)
    if "lock" in chosen:
        packages.lock_project(results)
    if "vllm" in chosen:
        packages.vllm(results)
    if set(chosen) & set(_ON_DOCKER_28):
        ours = {}
        for compression in compressions:
            with fresh_rig("28") as rig:
                project = Project(rig, results, compression)
                wanted = set(chosen) - ({"pull"} if compression == "gzip" else set())
                ours[compression] = _day_of_work(project, wanted)
                _on_our_side(project, wanted)
        if with_baseline:
            with fresh_rig("28") as rig:
                theirs = _day_of_work(Baseline(rig, results), chosen)
            for compression, costs in ours.items():
                _compare(costs, theirs, compression, results)
    if "classic" in chosen:
        _on_classic_store(results, with_baseline)


def _day_of_work(side: Project | Baseline, chosen: Collection[str]) -> dict[str, Cost]:
    """Build, edit, add a package, add two Pythons, and pull. Each step follows the last."""
    first, code = PYTHONS[:1], _CODE.format(0)
    costs = {"one-image": side.build("one image", first, [], code)}
    if "edit" in chosen:
        edits = [side.build("an edit", first, [], code := _CODE.format(n)) for n in (1, 2, 3)]
        costs["edit"] = sorted(edits, key=lambda cost: cost.seconds)[1]
    if {"three-pythons", "pull"} & set(chosen):
        costs["three-pythons"] = costs["one-image"] + side.build("two more", PYTHONS[1:], [], code)
    if "pull" in chosen:
        pulls = pull_and_import([side.reference(python) for python in PYTHONS[:2]])
        for name, cost in zip(("pull", "second pull"), pulls, strict=True):
            side.results.measured(f"{side.name}, {name}", costs.setdefault(name, cost), {})
    if "small-change" in chosen:
        costs["small-change"] = side.build("adding tqdm", first, ["tqdm"], code)
    return costs


def _on_our_side(project: Project, chosen: Collection[str]) -> None:
    """Measure what has no baseline."""
    results, image = project.results, project.reference(PYTHONS[0]).rpartition(":")[2]
    if project.compression != "gzip":
        return
    results.at_most("Peak memory", project.peak_memory / 1e6, 300, " MB")
    results.at_most("Static tier", project.seconds("verify", image, runs=1), 30, " s")
    results.at_most("run, over docker run", project.run_overhead(image), 0.4, " s")
    if "three-pythons" in chosen:
        project.build("all three", PYTHONS, [], _CODE.format(0))
        results.at_most("Nothing changed", project.seconds("build", "--push", runs=3), 2, " s")


def _compare(ours: dict[str, Cost], theirs: dict[str, Cost], kind: str, results: Results) -> None:
    for name, cost in ours.items():
        title, speed = f"{name}, {kind}", theirs[name].seconds / cost.seconds
        share = 100 * cost.uploaded / theirs[name].uploaded
        if name == "edit":
            results.at_most(f"{title}, time", 1 / speed, 5, "x")
        else:
            results.at_least(f"{title}, speed", speed, _SPEEDS[name], "x")
        if name in _SHARES:
            results.at_most(f"{title}, bytes", share, _SHARES[name], "%")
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
