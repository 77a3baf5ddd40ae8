"""How imagebuild tells its caller what it is doing."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from imagebuild.model.errors import ImagebuildError
from imagebuild.model.sizes import human_size

_REPORT_SECONDS = 0.25


class Reporter:
    """Receives progress. This one drops it all: subclass it, and override what you want to see.

    During a build with several jobs, its methods are called from several threads.
    """

    def message(self, text: str) -> None:
        """Receive something that the user should read."""

    def warning(self, text: str) -> None:
        """Receive a warning. By default it goes to `message`."""
        self.message(f"warning: {text}")

    def step(self, image: str, name: str) -> None:
        """Receive the name of the step that an image's build has reached."""

    def detail(self, image: str, text: str) -> None:
        """Receive the latest line of an image's build log."""

    def transfer(self, progress: "Transfer") -> None:
        """Receive the state of a build's downloads or uploads, a few times each second."""

    def done(self, image: str) -> None:
        """Receive word that an image's build has ended, in success or in failure."""

    def error(self, error: ImagebuildError) -> None:
        """Receive the error of an image that `push` leaves out before it goes on."""

    def removal(self, name: str) -> None:
        """Receive the name of an image or a folder that `clean` is about to remove."""


SILENT = Reporter()


@dataclass(frozen=True)
class Transfer:
    """How far the downloads or the uploads have come. Sizes are in bytes."""

    name: str  # downloading or uploading
    done: int
    total: int
    seconds_left: float | None

    def __str__(self) -> str:
        left = timedelta(seconds=round(self.seconds_left or 0))
        estimate = f", {left} left" if self.seconds_left and self.done < self.total else ""
        return f"{self.name}: {human_size(self.done)} of {human_size(self.total)}{estimate}"


class Meter:
    """Adds up the files that are on their way, for a reporter. Threads may share it."""

    def __init__(
        self, reporter: Reporter, name: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._reporter = reporter
        self._name = name
        self._clock = clock
        self._files: dict[str, tuple[int, int]] = {}
        self._started = self._reported = 0.0
        self._guard = threading.Lock()

    def update(self, file: str, done: int, size: int) -> None:
        """Note how much of a file has passed. One that is only expected has 0 done."""
        with self._guard:
            now = self._clock()
            if not self._files:  # idle time must not count against the rate
                self._started = self._reported = now
            self._files[file] = min(done, size), size
            passed, total = map(sum, zip(*self._files.values(), strict=True))
            if passed == total:
                self._files.clear()
            elif now - self._reported < _REPORT_SECONDS:
                return
            self._reported = now
            left = (now - self._started) * (total - passed) / passed if passed else None
            self._reporter.transfer(Transfer(self._name, passed, total, left))
