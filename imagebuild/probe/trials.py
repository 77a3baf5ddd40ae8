"""Runs `trial.py` on lists of jobs, and names the packages that had a part in each failure."""

from __future__ import annotations

import json
import pkgutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any, Iterator, Mapping, Sequence

from .facts import Failure
from .steps import describe_exit, log_tail
from .system import Distribution, owners_of

_POLL_SECONDS = 0.01
_LOG_CHARACTERS = 3000
_MOST_FAILURES = 20
# What a job's target is.
IMPORTS = "imports"  # modules, with spaces between them
FUNCTION = "function"  # module:function, as a console script names it
FILE, MODULE = "file", "module"  # a script, as `python` or `python -m` takes it
EXAMPLE = "example"  # import statements


@dataclass(frozen=True)
class Job:
    """One thing to import or to start."""

    name: str  # of its check
    kind: str
    target: str
    path: list[str] = field(default_factory=list)  # what comes first on `sys.path`
    folder: str = ""  # to work in
    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    is_path_known: bool = True  # False if a real run may have more on `sys.path`
    doubt: str = ""  # why a real run may have modules that this one lacks
    runs_code: bool = True  # whether it is really loaded
    follows_imports: bool = False  # whether the imports that this has not reached are tried too
    seconds: float | None = None


@dataclass(frozen=True)
class Result:
    """How a job went."""

    failures: list[Failure]
    sought: list[str]  # the top-level modules that its process has looked for
    timed_out: bool = False


@dataclass(frozen=True)
class Trials:
    """Tries jobs in fresh Pythons."""

    packages: Mapping[str, Distribution]
    own_paths: Sequence[str] = ()  # the project's files and folders
    homes: Mapping[str, str] = field(default_factory=dict)  # the folder of each module among them
    python: str = sys.executable

    def run(self, jobs: Sequence[Job]) -> Iterator[Result]:
        """Yield each job's result. They share a process, and after a crash the rest get another."""
        done = 0
        while done < len(jobs):
            for result in self._run_in_one_process(jobs[done:]):
                done += 1
                yield result

    def _run_in_one_process(self, jobs: Sequence[Job]) -> Iterator[Result]:
        script = (pkgutil.get_data(__name__, "trial.py") or b"").decode()
        asked = {"jobs": [*map(asdict, jobs)], "own_paths": self.own_paths, "homes": self.homes}
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
            request, results = Path(folder, "request"), Path(folder, "results")
            request.write_text(json.dumps(asked))
            with results.open("w+b") as lines:
                command = [self.python, "-c", script, str(request), str(results)]
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
                try:
                    for job in jobs:
                        result, has_ended = self._wait_for(job, process, lines, log)
                        yield result
                        if not has_ended:
                            return
                finally:
                    process.kill()
                    process.wait()

    def _wait_for(
        self, job: Job, process: subprocess.Popen[bytes], lines: IO[bytes], log: IO[bytes]
    ) -> tuple[Result, bool]:
        """Return a job's result, and whether the process saw the job to its end."""
        start = time.monotonic()
        failures: list[Failure] = []
        text = b""
        while True:
            status = process.poll()
            text += lines.readline()
            if text.endswith(b"\n"):
                line, text = json.loads(text), b""
                if "sought" in line:
                    return Result(failures, line["sought"]), True
                failure = self._failure(line["failure"])
                is_new = all(failure.error != earlier.error for earlier in failures)
                if is_new and len(failures) < _MOST_FAILURES:
                    failures.append(failure)
            elif status is not None:
                crash = Failure(describe_exit(status), log_tail(log.fileno()), is_crash=True)
                return Result([*failures, crash], []), False
            elif job.seconds and time.monotonic() > start + job.seconds:
                return Result(failures, [], timed_out=True), False
            else:
                time.sleep(_POLL_SECONDS)

    def _failure(self, told: dict[str, Any]) -> Failure:
        owners = owners_of([*told["files"], told["lacking"]], self.packages)
        through = [owners[file] for file in told["files"] if file in owners]
        return Failure(
            error=told["error"],
            log=told["log"][-_LOG_CHARACTERS:],
            place=told["place"],
            through=list(dict.fromkeys(through)),
            lacking=owners.get(told["lacking"], ""),
            missing=told["missing"],
            home=told["home"],
            is_about_code=told["is_about_code"],
            is_in_package=told["is_in_package"],
            doubt=told["doubt"],
        )
