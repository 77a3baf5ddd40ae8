"""Results go to standard output; progress, warnings and errors to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from imagebuild.model.errors import ImagebuildError
from imagebuild.model.finding import Finding

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_STYLED_ROWS = 300  # rich takes half a millisecond for each
_STYLES = {
    **dict.fromkeys(["ok", "passed", "built", "pushed"], "green"),
    **dict.fromkeys(["warn", "unknown", "skipped", "untested"], "yellow"),
    **dict.fromkeys(["refused", "failed"], "red"),
}


def printable(text: str) -> str:
    """Text from a label or a log, less the codes that would command the terminal."""
    return _CONTROL.sub("", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"warning: {message}")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns. Only the last one wraps, and only on a terminal."""
    table = [header, *([printable(cell) for cell in row] for row in rows)]
    if sys.stdout.isatty() and len(table) <= _MOST_STYLED_ROWS:
        _print_styled(header, table[1:])
        return
    widths = [max(len(row[column]) for row in table) for column in range(len(header) - 1)]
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
    """A finding for people: its cause and message, then its remedy."""
    head = f"{indent}{finding.cause.value}: {finding.message}"
    return printable(f"{head}\n{indent}  {finding.remedy}" if finding.remedy else head)


def show_error(error: ImagebuildError) -> None:
    say(f"error: {error.message}")
    for finding in error.findings:
        say(finding_lines(finding, indent="  "))
    if error.remedy:
        say(error.remedy)
