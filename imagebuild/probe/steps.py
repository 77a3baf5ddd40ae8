"""Sending facts to the host, and doing in child processes whatever may crash."""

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
from typing import IO, Callable, Generic, TypeVar

from .facts import DONE, FAILED, MARK, NEEDS_DRIVER, SKIPPED, STARTED, StepOutcome

_Result = TypeVar("_Result")
_LOG_BYTES = 6000


class StepError(Exception):
    """A step went wrong, in words that need no exception's name before them."""


class NotApplicableError(Exception):
    """A step has no meaning for this image."""


class NeedsDriverError(Exception):
    """A step cannot be tried, because the container has no user-mode driver."""


class Channel:
    """The probe's standard output. Children share it, while their own goes to a log."""

    def __init__(self) -> None:
        self._stream = os.fdopen(os.dup(1), "w")
        self._lock = tempfile.TemporaryFile()  # noqa: SIM115 - open until the probe ends

    def send(self, **facts: object) -> None:
        line = json.dumps(facts, default=dataclasses.asdict)
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        self._stream.write(f"\n{MARK}{line}\n")
        self._stream.flush()
        fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def outcome(self, name: str, outcome: StepOutcome) -> None:
        self.send(outcomes={name: outcome})

    def attempt(self, name: str, step: Callable[[], str]) -> bool:
        """Run a step, in a `Child`, and send how it ended. True if it ended well."""
        self.outcome(name, StepOutcome(STARTED))
        log_start = os.fstat(2).st_size
        try:
            outcome = StepOutcome(DONE, step())
        except NotApplicableError as reason:
            outcome = StepOutcome(SKIPPED, str(reason))
        except NeedsDriverError:
            outcome = StepOutcome(NEEDS_DRIVER)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            sys.stderr.flush()
            outcome = StepOutcome(FAILED, describe(error), tail(2, log_start))
        self.outcome(name, outcome)
        return outcome.state == DONE


class Child(Generic[_Result]):
    """A function that runs in a fork, beside its caller. It inherits all that is imported."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `result` closes both
        self._answer = tempfile.TemporaryFile()  # noqa: SIM115
        self._pid = os.fork()
        if self._pid == 0:
            try:
                _serve(work, self._log, self._answer)
            finally:
                os._exit(0)  # frameworks are slow to shut down, and some crash at it

    def result(self) -> _Result:
        """Wait for it. Raises StepError if it raised or died."""
        _, status = os.waitpid(self._pid, 0)
        with self._log, self._answer:
            self._answer.seek(0)
            answer = self._answer.read()
            if not answer:
                code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                raise StepError(f"{ending(code)}\n{tail(self._log.fileno())}".strip())
        value: _Result = pickle.loads(answer)
        if isinstance(value, StepError):
            raise value
        return value


def isolated(work: Callable[[], _Result]) -> _Result:
    return Child(work).result()


def _serve(work: Callable[[], object], log: IO[bytes], answer: IO[bytes]) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(log.fileno(), 1)
    os.dup2(log.fileno(), 2)
    try:
        value = work()
    except Exception as error:
        value = StepError(describe(error))
    pickle.dump(value, answer)
    answer.flush()


def describe(error: BaseException) -> str:
    text = str(error).strip()[:_LOG_BYTES]
    return text if isinstance(error, StepError) else f"{type(error).__name__}: {text}"


def ending(code: int) -> str:
    """How a process ended, from its status as `subprocess` gives it."""
    names = {-number.value: number.name for number in signal.Signals}
    return f"killed by {names[code]}" if code in names else f"exit status {code}"


def tail(descriptor: int, start: int = 0) -> str:
    """The end of a log file, from `start` at the earliest."""
    start = max(start, os.fstat(descriptor).st_size - _LOG_BYTES)
    return os.pread(descriptor, _LOG_BYTES, start).decode(errors="replace").strip()
