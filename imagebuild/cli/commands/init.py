"""`imagebuild init`."""

import os
from pathlib import Path
from typing import Annotated, Literal

import typer

from imagebuild.cli.options import MatrixFile
from imagebuild.cli.output import say, warn
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.site.files import write_atomically


def command(
    file: MatrixFile = DEFAULT_MATRIX,
    ci: Annotated[
        Literal["github"] | None,
        typer.Option(help="Also write workflows that publish the images. A matrix may exist."),
    ] = None,
) -> None:
    """Write a starter matrix: PyTorch 2.8.0, CUDA 12.8 and Python 3.12. It never overwrites.

    Example: imagebuild init && imagebuild build
    """
    import shlex
    from importlib.resources import files

    exists = os.path.lexists(file)
    if exists and not ci:
        raise InputError(f"{file} exists already.", "Edit it, or name a new file with `-f FILE`.")
    if ci:
        _write_workflows(file)
    if not exists:
        write_atomically(file, files("imagebuild.matrix").joinpath("starter.yaml").read_bytes())
        say(f"Wrote {file}.")
    option = "" if file == DEFAULT_MATRIX else f" -f {shlex.quote(str(file))}"
    if ci:
        say(f"Next: `imagebuild render{option}`, then commit it all.")
    else:
        say(f"Next: `imagebuild plan{option}`, then `imagebuild build{option}`.")


def _write_workflows(file: Path) -> None:
    from imagebuild.publish.ci import own_source, repository_root, workflow_files

    root, source = repository_root(file), own_source()
    matrix = (file.parent.resolve() / file.name).relative_to(root).as_posix()
    wanted = {
        Path(os.path.relpath(root / name)): text.encode()
        for name, text in workflow_files(matrix, source).items()
    }
    for path, data in wanted.items():
        if os.path.lexists(path) and path.read_bytes() != data:
            raise InputError(f"{path} exists already.", "Remove it to get a new one.")
    for path, data in wanted.items():
        write_atomically(path, data)
        say(f"Wrote {path}.")
    if source is None:
        warn(
            "This imagebuild was installed from a local path, which a runner cannot reach. Set the"
            " repository variable IMAGEBUILD_SOURCE to what pip should install, such as a Git URL."
        )
