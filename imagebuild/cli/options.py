"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

MatrixFile = Annotated[
    Path, typer.Option("--file", "-f", help="The matrix file. Results are written beside it.")
]
Pattern = Annotated[
    str | None, typer.Argument(help="A glob over image ids, such as 'torch*'.", show_default=False)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON on standard output.")]
Patterns = Annotated[
    list[str] | None,
    typer.Argument(
        help="Globs over image ids, such as 'torch*'.", metavar="[PATTERN]...", show_default=False
    ),
]
HostFile = Annotated[
    Path | None,
    typer.Option("--host", help="Judge for the host that `doctor --json` described in this file."),
]
