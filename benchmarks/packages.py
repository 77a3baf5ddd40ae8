"""The scenarios with many packages: locking a project, and locking and verifying vLLM."""

import json
import shutil
import statistics
import tempfile
from pathlib import Path

from uv import find_uv_bin

from benchmarks.measuring import median_seconds, timed
from benchmarks.results import Results
from benchmarks.rig import fresh_rig
from imagebuild.site.network import child_environment
from imagebuild.site.settings import load_site
from tests.support.cli import COMMAND
from tests.support.tools import conda_program

_AXES = {"framework": "torch==2.8.0", "cuda": "12.8", "python": "3.12"}
_PROJECT = [
    *("torch==2.8.0", "torchvision", "transformers", "datasets", "accelerate", "peft", "gradio"),
    *("jupyterlab", "matplotlib", "scikit-learn", "tensorboard", "wandb", "librosa", "lightning"),
]


def lock_project(results: Results) -> None:
    """Both sides lock one `pyproject.toml` anew, in turns, with their caches warm."""
    python = conda_program("python=3.12") / "bin/python"
    commands = {
        "matrix.lock": [*COMMAND, "lock"],
        "uv.lock": [find_uv_bin(), "lock", "--no-build", f"--python={python}"],
    }
    with tempfile.TemporaryDirectory(prefix="benchmark-") as name:
        folder = Path(name)
        env = child_environment(load_site()) | {
            "XDG_CACHE_HOME": str(folder / "cache"),
            "IMAGEBUILD_REGISTRY_MIRROR": "127.0.0.1:1",  # no registry's delay is timed
        }
        head = "[project]\nname = 'p'\nversion = '1'\nrequires-python = '==3.12.*'"
        (folder / "pyproject.toml").write_text(f"{head}\ndependencies = {_PROJECT}")
        _write_matrix(folder, {"requirements": "pyproject.toml"})
        seconds: dict[str, list[float]] = {lock: [] for lock in commands}
        for _ in range(4):
            for lock, command in commands.items():
                (folder / lock).unlink(missing_ok=True)
                seconds[lock].append(timed(command, folder, env).seconds)
        count = (folder / "uv.lock").read_text().count("[[package]]")
    ours, theirs = (statistics.median(each[1:]) for each in seconds.values())
    print(f"{count} packages: imagebuild {ours:.2f} s, uv {theirs:.2f} s")
    results.at_most("Locking a project, against uv lock", ours / theirs, 2, "x")


def vllm(results: Results) -> None:
    with fresh_rig("20") as rig:
        _write_matrix(rig.folder, {"pip": ["vllm"]})
        built = timed([*COMMAND, "build", "--json", "--engine=docker"], rig.folder, rig.env).output
        verify = [*COMMAND, "verify", json.loads(built)["images"][0]["id"]]
        results.at_most(
            "Static tier, vLLM", median_seconds(verify, rig.folder, rig.env, 1), 90, " s"
        )
        downloads = rig.folder / "cache/imagebuild/downloads"
        shutil.rmtree(downloads)
        (rig.folder / "matrix.lock").unlink()
        timed([*COMMAND, "lock"], rig.folder, rig.env)
        results.at_most(
            "Wheels that a second lock downloads", len([*downloads.rglob("*.whl")]), 0, ""
        )


def _write_matrix(folder: Path, packages: object) -> None:
    (folder / "matrix.yaml").write_text(json.dumps({"matrix": _AXES, "packages": packages}))
