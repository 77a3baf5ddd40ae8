"""Each target, and the least work that measures it. Scenarios on one engine share their builds."""

import json
import tempfile
from collections.abc import Collection
from pathlib import Path

from benchmarks import baseline, packages
from benchmarks.measuring import median_seconds, timed
from benchmarks.ours import Project
from benchmarks.results import Cost, Results
from benchmarks.rig import fresh_rig
from tests.support.cli import COMMAND

PYTHONS = ("3.12", "3.11", "3.13")
_ON_ONE_IMAGE = ("one-image", "verify", "run", "small-change")
_ON_THREE = ("three-pythons", "unchanged", "memory")
SCENARIOS = ("plan", "check", *_ON_ONE_IMAGE, *_ON_THREE, "containerd", "lock", "vllm")

_FIRST_IMAGE = f"torch2.8.0-cuda12.8-py{PYTHONS[0]}"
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


def measure(chosen: Collection[str], results: Results, *, with_baseline: bool) -> None:
    _offline(chosen, results)
    if "lock" in chosen:
        packages.lock_project(results)
    if "vllm" in chosen:
        packages.vllm(results)
    one = _one_image(chosen, results) if set(chosen) & set(_ON_ONE_IMAGE) else None
    three = _three_pythons(chosen, results) if set(chosen) & set(_ON_THREE) else None
    if with_baseline and {"one-image", "three-pythons"} & set(chosen):
        _against_classic(one, three if "three-pythons" in chosen else None, results)
    if "containerd" in chosen:
        with fresh_rig("28") as rig:
            one = _first_image(Project(rig, results))
        if with_baseline:
            with fresh_rig("28") as rig:
                theirs = baseline.build_and_push(rig, PYTHONS[0], results)
            results.at_least("One image, Docker 28, speed", theirs.seconds / one.seconds, 1.3, "x")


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


def _first_image(project: Project) -> Cost:
    project.write_matrix(PYTHONS[:1])
    return project.build_and_push(f"Python {PYTHONS[0]}")


def _one_image(chosen: Collection[str], results: Results) -> Cost:
    with fresh_rig("20") as rig:
        project = Project(rig, results)
        cost = _first_image(project)
        if "verify" in chosen:
            results.at_most(
                "Static tier", project.seconds("verify", _FIRST_IMAGE, runs=1), 30, " s"
            )
        if "run" in chosen:
            results.at_most("run, over docker run", project.run_overhead(_FIRST_IMAGE), 0.4, " s")
        if "small-change" in chosen:
            project.write_matrix(PYTHONS[:1], pip=["tqdm"])
            share = project.build_and_push("adding tqdm").uploaded / cost.uploaded
            results.at_most("One small package, uploaded again", 100 * share, 3, "%")
    return cost


def _three_pythons(chosen: Collection[str], results: Results) -> Cost:
    with fresh_rig("20") as rig:
        project = Project(rig, results)
        project.write_matrix(PYTHONS)
        cost = project.build_and_push("three Pythons")
        if "unchanged" in chosen:
            results.at_most("Nothing changed", project.seconds("build", "--push", runs=3), 2, " s")
        results.at_most("Peak memory", project.peak_memory / 1e6, 300, " MB")
    return cost


def _against_classic(one: Cost | None, three: Cost | None, results: Results) -> None:
    with fresh_rig("20") as rig:
        theirs = baseline.build_and_push(rig, PYTHONS[0], results)
        if one:
            speed = theirs.seconds / one.seconds
            results.at_least("One image, Docker 20.10, speed", speed, 2.5, "x")
        if three:
            for python in PYTHONS[1:]:
                theirs += baseline.build_and_push(rig, python, results)
            results.at_least("Three Pythons, speed", theirs.seconds / three.seconds, 4.5, "x")
            share = three.uploaded / theirs.uploaded
            results.at_most("Three Pythons, registry bytes", 100 * share, 60, "%")
