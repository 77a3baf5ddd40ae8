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
from imagebuild.site.files import write_atomically
from tests.support.cli import COMMAND

_STEP = re.compile(r"^== (.+) \(([\d.]+) s\)$", re.MULTILINE)


@dataclass
class Project:
    rig: Rig
    results: Results
    compression: str = "gzip"
    peak_memory: int = 0

    @property
    def name(self) -> str:
        return f"imagebuild with {self.compression}"

    def reference(self, python: str) -> str:
        return f"{self.rig.repository}:torch2.8.0-cuda12.8-py{python}"

    def build(self, name: str, pythons: Sequence[str], pip: Sequence[str], code: str) -> Cost:
        document = {
            "repository": self.rig.repository,
            "matrix": {"framework": "torch==2.8.0", "cuda": "12.8", "python": pythons},
            "packages": {"pip": pip},
            "project": "app",
            "compression": self.compression,
        }
        write_atomically(self.rig.folder / "matrix.yaml", json.dumps(document))
        write_atomically(self.rig.folder / "app/train.py", code)
        return self._build_and_push(name)

    def _build_and_push(self, name: str) -> Cost:
        before = self.rig.registry_bytes()
        command = [*COMMAND, "build", "--push", "--json"]
        timing = timed(command, self.rig.folder, self.rig.env)
        cost = Cost(timing.seconds, timing.busy_seconds, self.rig.registry_bytes() - before)
        built = [each for each in json.loads(timing.output)["images"] if each["status"] == "built"]
        phases = {each["id"]: _phases(self.rig.folder / each["log"]) for each in built}
        phases["before"] = {"plan and lock": cost.seconds - sum(each["seconds"] for each in built)}
        self.results.measured(f"{self.name}, Docker {self.rig.version}, {name}", cost, phases)
        self.peak_memory = max(self.peak_memory, timing.peak_memory)
        return cost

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
