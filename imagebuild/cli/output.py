"""Prints results on standard output, and progress, warnings and errors on standard error."""

import json
import re
import sys
import time
from collections.abc import Iterable, Sequence

from imagebuild.model.errors import ImagebuildError
from imagebuild.model.finding import Finding
from imagebuild.model.progress import Reporter, Transfer

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_STYLED_ROWS = 300  # rich takes half a millisecond for each
_TRANSFER_SECONDS = 5  # between the lines of a log
_STYLES = {
    **dict.fromkeys(["ok", "passed", "built", "pushed"], "green"),
    **dict.fromkeys(["warn", "unknown", "skipped", "untested"], "yellow"),
    **dict.fromkeys(["refused", "failed"], "red"),
}


def printable(text: str) -> str:
    """Remove control codes, with which text from a label or a log could command the terminal."""
    return _CONTROL.sub("", text)


def say(message: str) -> None:
    """Print a message on standard error."""
    print(f"{printable(message)}\n", end="", file=sys.stderr, flush=True)  # one write, for threads


def warn(message: str) -> None:
    """Print a warning on standard error."""
    say(f"warning: {message}")


def print_json(value: object) -> None:
    """Print a value as JSON on standard output."""
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print aligned columns. Only the last one wraps, and only on a terminal."""
    table = [header]
    for row in rows:
        table.append([printable(cell) for cell in row])
    if sys.stdout.isatty() and len(table) <= _MOST_STYLED_ROWS:
        _print_styled(header, table[1:])
        return
    widths = []
    for column in range(len(header) - 1):
        widths.append(max(len(row[column]) for row in table))
    margin = "\n" + " " * sum(width + 2 for width in widths)
    lines = ("  ".join([*map(str.ljust, row, widths), row[-1]]).rstrip() for row in table)
    print("\n".join(line.replace("\n", margin) for line in lines))


def _print_styled(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for position, title in enumerate(header, start=1):
        table.add_column(title, no_wrap=position < len(header), overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, style=_STYLES.get(cell, "")) for cell in row))
    Console(highlight=False).print(table)


def finding_lines(finding: Finding, indent: str = "") -> str:
    """Return a finding as text that is safe to print."""
    return printable(finding.as_text(indent))


def show_error(error: ImagebuildError) -> None:
    """Print an error with its findings and its remedy."""
    say(f"error: {error.message}")
    for finding in error.findings:
        say(finding_lines(finding, indent="  "))
    if error.remedy:
        say(error.remedy)


class TerminalReporter(Reporter):
    """Prints progress as plain lines. With `verbose`, it prints each line of a build's log too."""

    def __init__(self, verbose: bool = False) -> None:
        self._verbose = verbose
        self._shown: dict[str, float] = {}  # when each transfer began, or last had a line
        self._steps: set[tuple[str, str]] = set()  # those of unfinished images that had a line

    def message(self, text: str) -> None:
        say(text)

    def step(self, image: str, name: str) -> None:
        if self._verbose or (image, name) not in self._steps:
            say(f"{image}: {name}")
        self._steps.add((image, name))

    def done(self, image: str) -> None:
        self._steps = {step for step in list(self._steps) if step[0] != image}

    def detail(self, image: str, text: str) -> None:
        if self._verbose:
            say(f"{image}: {text}")

    def transfer(self, progress: Transfer) -> None:
        now = time.monotonic()
        if progress.done == progress.total:
            self._shown.pop(progress.name, None)
        elif now - self._shown.setdefault(progress.name, now) >= _TRANSFER_SECONDS:
            self._shown[progress.name] = now
            say(str(progress))

    def error(self, error: ImagebuildError) -> None:
        show_error(error)

    def removal(self, name: str) -> None:
        print(name)


TERMINAL = TerminalReporter()
