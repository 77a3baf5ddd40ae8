"""A build's progress: live lines on a terminal, and one line for each step elsewhere."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from imagebuild.build.session import Watcher
from imagebuild.cli.output import printable, say


@contextmanager
def watching(verbose: bool) -> Iterator[Watcher]:
    if verbose or os.environ.get("CI") or not sys.stderr.isatty():
        yield _Plain(verbose)
        return
    latest = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}", style="bold", markup=False),
        TimeElapsedColumn(),
        TextColumn("{task.fields[step]}", markup=False),
        TextColumn("{task.fields[detail]}", style="dim", markup=False, table_column=latest),
        console=Console(stderr=True),
        expand=True,
        transient=True,
    ) as progress:
        yield _Live(progress)


class _Plain:
    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose

    def step(self, image: str, name: str) -> None:
        say(f"{image}: {name}")

    def detail(self, image: str, text: str) -> None:
        if self._verbose:
            say(f"{image}: {text}")

    def notice(self, text: str) -> None:
        say(text)

    def done(self, image: str) -> None:
        """The closing table tells."""


class _Live:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._tasks: dict[str, TaskID] = {}

    def step(self, image: str, name: str) -> None:
        if image not in self._tasks:
            self._tasks[image] = self._progress.add_task(image, total=None, step=name, detail="")
        self._progress.update(self._tasks[image], step=name, detail="")

    def detail(self, image: str, text: str) -> None:
        if image in self._tasks and text.strip():
            self._progress.update(self._tasks[image], detail=printable(text).splitlines()[0])

    def notice(self, text: str) -> None:
        self._progress.console.print(printable(text), markup=False, highlight=False)

    def done(self, image: str) -> None:
        if image in self._tasks:
            self._progress.update(self._tasks[image], visible=False)
