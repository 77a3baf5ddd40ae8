"""Runs the probe's steps, in child processes where they may crash, and sends facts to the host."""

from __future__ import annotations

import dataclasses
import fcntl
import json
import os
import pickle
import signal
import sys
import tempfile
import traceback
from functools import partial
from typing import IO, Callable, Generic, Sequence, TypeVar

from .facts import DONE, FACTS_PREFIX, FAILED, NEEDS_DRIVER, SKIPPED, STARTED, WRONG, StepOutcome

_Result = TypeVar("_Result")
_LOG_BYTES = 6000
_MOST_AT_ONCE = 6  # each may hold a framework in memory


class StepError(Exception):
    """A step failed. The message is shown without the exception's name."""


class WrongResultError(StepError):
    """A computation ended, and its result is wrong."""


class NotApplicableError(Exception):
    """A step has no meaning for this image."""


class NeedsDriverError(Exception):
    """A step cannot be tried, because the container has no user-mode driver."""


class ImportLog:
    """Notes each top-level module that is looked for, found or not, here or in a fork.

    The host needs that to tell which steps an edit of a file can affect.
    """

    def __enter__(self) -> None:
        self._file = tempfile.TemporaryFile("a+", buffering=1)
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        with self._file:
            self._file.seek(0)
            self.names = sorted(set(self._file.read().split()))

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Note a module's name, and leave finding it to the others."""
        if path is None and not self._file.closed:
            self._file.write(f"{name}\n")


class HostChannel:
    """The probe's original standard output. Child processes share it, and print to a log."""

    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "w")
        self._lock = tempfile.TemporaryFile()  # noqa: SIM115 - open until the probe ends

    def send(self, **facts: object) -> None:
        """Send fields of `Facts` to the host, as one line of JSON."""
        line = json.dumps(facts, default=dataclasses.asdict)
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        self._stream.write(f"\n{FACTS_PREFIX}{line}\n")
        self._stream.flush()
        fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def outcome(self, name: str, outcome: StepOutcome) -> None:
        """Send the outcome of the named step."""
        self.send(outcomes={name: outcome})

    def attempt(self, name: str, step: Callable[[], str]) -> bool:
        """Run a step, send its outcome, and return True if it succeeded.

        Call this only inside a `ForkedCall`, where standard error is a log file.
        """
        self.outcome(name, StepOutcome(STARTED))
        log_start = os.fstat(2).st_size
        sought = ImportLog()
        try:
            with sought:
                outcome = StepOutcome(DONE, step())
        except NotApplicableError as reason:
            outcome = StepOutcome(SKIPPED, str(reason))
        except NeedsDriverError:
            outcome = StepOutcome(NEEDS_DRIVER)
        except WrongResultError as error:
            outcome = StepOutcome(WRONG, str(error))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            sys.stderr.flush()
            outcome = StepOutcome(FAILED, _describe_error(error), log_tail(2, log_start))
        self.send(outcomes={name: outcome}, sought={name: sought.names})
        return outcome.state == DONE

    def attempt_apart(self, name: str, step: Callable[[], str]) -> None:
        """Run a step in a new process, and send its outcome even if it crashes."""
        try:
            run_forked(partial(self.attempt, name, step))
        except StepError as crash:
            ending, _, log = str(crash).partition("\n")
            self.outcome(name, StepOutcome(FAILED, ending, log))


def start_tasks(tasks: Sequence[Callable[[], None]]) -> list[ForkedCall[None]]:
    """Start on tasks in child processes, with as many at once as there are cores."""
    queue = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - the workers share its offset
    queue.write(b"".join(index.to_bytes(4, "little") for index in range(len(tasks))))
    queue.seek(0)

    def work() -> None:
        for taken in iter(partial(queue.read, 4), b""):
            tasks[int.from_bytes(taken, "little")]()

    width = min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE, len(tasks))
    return [ForkedCall(work) for _ in range(width)]


class ForkedCall(Generic[_Result]):
    """A function call running in a forked process, which inherits everything already imported."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `result` closes both
        self._answer = tempfile.TemporaryFile()  # noqa: SIM115
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _run_in_child(work, self._log, self._answer)
            finally:
                os._exit(0)  # frameworks are slow to shut down, and some crash at it

    def result(self) -> _Result:
        """Wait for the call and return its result. Raise StepError if it raised or died."""
        _, status = os.waitpid(self._pid, 0)
        with self._log, self._answer:
            self._answer.seek(0)
            answer = self._answer.read()
            if not answer:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                raise StepError(f"{describe_exit(code)}\n{log_tail(self._log.fileno())}".strip())
        value: _Result = pickle.loads(answer)
        if isinstance(value, StepError):
            raise value
        return value


def run_forked(work: Callable[[], _Result]) -> _Result:
    """Return the result of `work`, called in a fork. Raise StepError if it raises or crashes."""
    return ForkedCall(work).result()


def describe_exit(code: int) -> str:
    """Describe how a process ended, given its return code in the form that `subprocess` uses."""
    names = {-number.value: number.name for number in signal.Signals}
    if code in names:
        return f"killed by {names[code]}"
    return f"exit status {code}"


def log_tail(descriptor: int, start: int = 0) -> str:
    """Return the end of a log file, from the offset `start` at the earliest."""
    start = max(start, os.fstat(descriptor).st_size - _LOG_BYTES)
    return os.pread(descriptor, _LOG_BYTES, start).decode(errors="replace").strip()


def _run_in_child(work: Callable[[], object], log: IO[bytes], answer: IO[bytes]) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        value = work()
    except Exception as error:
        value = StepError(_describe_error(error))
    pickle.dump(value, answer)
    answer.flush()


def _describe_error(error: BaseException) -> str:
    text = str(error).strip()[:_LOG_BYTES]
    if isinstance(error, StepError):
        return text
    return f"{type(error).__name__}: {text}"
