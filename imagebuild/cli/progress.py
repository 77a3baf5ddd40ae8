"""A build's progress: live lines on a terminal, and one line for each step elsewhere."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    Progress,
    ProgressColumn,
    SpinnerColumn,
    Task,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column
from rich.text import Text

from imagebuild.cli.output import TerminalReporter, printable, say
from imagebuild.model.progress import Reporter, Transfer
from imagebuild.model.sizes import human_size

_STALE_SECONDS = 3


@contextmanager
def build_progress(verbose: bool) -> Iterator[Reporter]:
    """Yield the reporter for a build: live on a terminal, and plain elsewhere."""
    if verbose or os.environ.get("CI") or not sys.stderr.isatty():
        yield TerminalReporter(verbose)
        return
    latest = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    progress = Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", style="bold", markup=False),
        TimeElapsedColumn(),
        _StepColumn(),
        TextColumn("{task.fields[detail]}", style="dim", markup=False, table_column=latest),
        console=Console(stderr=True),
        expand=True,
        transient=True,
    )
    try:
        yield _LiveReporter(progress)
    finally:
        if progress.tasks:
            progress.stop()


class _StepColumn(ProgressColumn):
    """Shows an image's step, or a transfer's state. One that stands still has no estimate."""

    def render(self, task: Task) -> Text:
        transfer: Transfer | None = task.fields.get("transfer")
        if transfer is None:
            return Text(printable(task.fields["step"]))
        if time.monotonic() - task.fields["heard"] < _STALE_SECONDS:
            return Text(str(transfer).partition(": ")[2])
        return Text(f"{human_size(transfer.done)} of {human_size(transfer.total)}, waiting")


class _LiveReporter(Reporter):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._tasks: dict[str, TaskID] = {}

    def step(self, image: str, name: str) -> None:
        if image not in self._tasks:
            self._progress.start()  # not before the first step: locking prints plain lines
            self._tasks[image] = self._progress.add_task(image, total=None, step=name, detail="")
        self._progress.update(self._tasks[image], step=name, detail="")

    def detail(self, image: str, text: str) -> None:
        if image in self._tasks and text.strip():
            self._progress.update(self._tasks[image], detail=printable(text).splitlines()[0])

    def transfer(self, progress: Transfer) -> None:
        self.step(progress.name, "")
        self._progress.update(
            self._tasks[progress.name],
            visible=progress.done < progress.total,
            heard=time.monotonic(),
            transfer=progress,
        )

    def message(self, text: str) -> None:
        if self._tasks:
            self._progress.console.print(printable(text), markup=False, highlight=False)
        else:
            say(text)

    def done(self, image: str) -> None:
        if image in self._tasks:
            self._progress.update(self._tasks[image], visible=False)
