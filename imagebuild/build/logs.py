"""The log of one image's build."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

from imagebuild.model.progress import Reporter
from imagebuild.util.files import write_atomically
from imagebuild.util.tasks import checkpoint


@dataclass
class BuildLog:
    """One image's log file. All that is written there also goes to the reporter."""

    image: str
    reporter: Reporter
    path: Path
    stream: TextIO
    started: float = field(default_factory=time.monotonic)
    current_step: str = ""

    @property
    def seconds(self) -> float:
        """The time since the build began."""
        return time.monotonic() - self.started

    def step(self, name: str) -> None:
        """Mark the start of a step, unless the build is at it already."""
        if name == self.current_step:
            return
        self.current_step = name
        self._write(f"== {name} ({self.seconds:.1f} s)")
        self.reporter.step(self.image, name)

    def line(self, text: str) -> None:
        """Add a line of detail."""
        self._write(text)
        self.reporter.detail(self.image, text)

    def message(self, text: str) -> None:
        """Add a line that the user should read."""
        self._write(text)
        self.reporter.message(text)

    def _write(self, text: str) -> None:
        checkpoint()
        if not self.stream.closed:  # a background upload may outlive a failed build
            print(text, file=self.stream, flush=True)


@contextmanager
def open_log(folder: Path, image: str, reporter: Reporter) -> Iterator[BuildLog]:
    """Start an image's log in `.imagebuild/logs`, in place of its last one."""
    path = folder / ".imagebuild" / "logs" / f"{image}.log"
    write_atomically(path.parent.parent / ".gitignore", "*\n")
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as stream:
        yield BuildLog(image, reporter, path, stream)
