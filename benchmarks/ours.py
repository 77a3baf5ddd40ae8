"""Our side: the real command line, as a user runs it."""

import json
import re
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.measuring import median_seconds, timed
from benchmarks.results import Cost, Results
from benchmarks.rig import Rig
from imagebuild.util.files import remove_folder, write_atomically
from tests.support.cli import COMMAND

_STEP = re.compile(r"^== (.+) \(([\d.]+) s\)$", re.MULTILINE)
_PACKAGE = "[build-system]\nrequires = ['setuptools']\n[project]\nname = '{}'\nversion = '1'\n"
_EXTENSION = {
    "pyproject.toml": _PACKAGE.format("native"),
    "setup.py": "from setuptools import *\nsetup(ext_modules=[Extension('native', ['native.c'])])",
    "native.c": "#include <Python.h>\n"
    'static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", NULL, -1, NULL};\n'
    "PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }\n",
}
# The ways in which a matrix can hold the one file of code.
PLACES = {
    "project": {"project": {"path": "app", "install": False}},
    "files": {"files": [{"source": "app", "destination": "/app"}]},
    "an installed project": {"project": {"path": "app", "install": True}},
}


@dataclass
class Project:
    rig: Rig
    results: Results
    engine: str = "docker"
    compression: str = "gzip"
    place: str = "project"
    has_extension: bool = False
    peak_memory: int = 0
    peak_disk: int = 0  # apart from the registry's
    compiles: int = 0  # in the last build

    @property
    def name(self) -> str:
        engine = "no engine" if self.engine == "none" else f"Docker {self.rig.version}"
        return f"imagebuild with {self.compression} and {engine}"

    def reference(self, python: str) -> str:
        return f"{self.rig.repository}:torch2.8.0-cuda12.8-py{python}"

    def build(self, name: str, pythons: Sequence[str], pip: Sequence[str], code: str) -> Cost:
        packages: dict[str, object] = {"pip": pip}
        if self.has_extension:
            packages["source"] = [{"name": "native", "path": "native", "cuda": False}]
            for file, text in _EXTENSION.items():
                write_atomically(self.rig.folder / "native" / file, text)
        if self.place == "an installed project":
            write_atomically(self.rig.folder / "app/pyproject.toml", _PACKAGE.format("train"))
        document = {
            "repository": self.rig.repository,
            "matrix": {"framework": "torch==2.8.0", "cuda": "12.8", "python": pythons},
            "packages": packages,
            "compression": self.compression,
            **PLACES[self.place],
        }
        write_atomically(self.rig.folder / "matrix.yaml", json.dumps(document))
        write_atomically(self.rig.folder / "app/train.py", code)
        return self._build_and_push(name)

    def _build_and_push(self, name: str) -> Cost:
        before = self.rig.registry_bytes()
        command = [*COMMAND, "build", "--push", "--json", f"--engine={self.engine}"]
        timing = timed(command, self.rig.folder, self.rig.env)
        cost = Cost(timing.seconds, timing.busy_seconds, self.rig.registry_bytes() - before)
        built = [each for each in json.loads(timing.output)["images"] if each["status"] == "built"]
        phases = {each["id"]: _phases(self.rig.folder / each["log"]) for each in built}
        self.compiles = sum("compiling native" in steps for steps in phases.values())
        phases["before"] = {"plan and lock": cost.seconds - sum(each["seconds"] for each in built)}
        self.results.measured(f"{self.name}, {name}", cost, phases)
        self.peak_memory = max(self.peak_memory, timing.peak_memory)
        self.peak_disk = max(self.peak_disk, timing.peak_disk - cost.uploaded)
        return cost

    def forget_everything(self) -> None:
        """Become another runner, which has the same checkout and registry, and an empty cache."""
        remove_folder(Path(self.rig.env["XDG_CACHE_HOME"]))

    def seconds(self, *arguments: str, runs: int) -> float:
        return median_seconds([*COMMAND, *arguments], self.rig.folder, self.rig.env, runs)

    def run_overhead(self, image: str) -> float:
        """`run`, less the very `docker run` that it would start. The two take turns."""
        place = self.rig.folder, self.rig.env
        ours = [*COMMAND, "run", image, "--", "true"]
        printed = timed([*COMMAND, "run", "--dry-run", image, "--", "true"], *place).output
        return statistics.median(
            timed(ours, *place).seconds
            - timed(shlex.split(printed.replace("\\\n", "")), *place).seconds
            for _ in range(7)
        )


def _phases(log: Path) -> dict[str, float]:
    """A build's log marks when each step began."""
    marks = [(name, float(seconds)) for name, seconds in _STEP.findall(log.read_text())]
    return {name: round(end - start, 1) for (name, start), (_, end) in pairwise(marks)}
