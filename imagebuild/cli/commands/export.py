import shlex
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from imagebuild.cli.options import MatrixFile
from imagebuild.cli.output import say
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.sizes import human_size

_STANDARD_OUTPUT = Path("-")


class Format(StrEnum):
    OCI = "oci"
    SIF = "sif"


def command(
    image: Annotated[
        str, typer.Argument(help="An id of the matrix, or a local image.", show_default=False)
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The file to write, or - for standard output.",
            show_default="TAG.tar or TAG.sif",
        ),
    ] = None,
    kind: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, show_default="sif for *.sif, else oci"),
    ] = None,
    file: MatrixFile = DEFAULT_MATRIX,
) -> None:
    """Write an image to one file, for a host with no network.

    Docker, Podman and Apptainer read the OCI archive. Apptainer runs the SIF as it is.

    Example: imagebuild export torch2.8.0-cuda12.8-py3.12 -o torch.sif
    """
    from imagebuild.engine.client import Engine
    from imagebuild.layers.archive import archive_chunks, write_sif
    from imagebuild.layers.transfer import exported_image
    from imagebuild.run.naming import resolve_image
    from imagebuild.site.files import atomic_writer
    from imagebuild.site.settings import load_site

    kind = kind or (Format.SIF if output and output.suffix.lower() == ".sif" else Format.OCI)
    if output:
        _check_output(output, kind)
    reference, cell = resolve_image(image, file)
    site, engine = load_site(), Engine.connect()
    found = engine.find_image(reference)
    if found is None:
        remedy = f"imagebuild build {cell.id}" if cell else f"docker pull {reference}"
        raise InputError(f"The engine has no image {reference}.", f"Run: {remedy}")
    name = archive_name(reference, found.tags)
    stem = name.rpartition(":")[2] if name else found.id.removeprefix("sha256:")[:12]
    output = output or Path(f"{stem}.sif" if kind is Format.SIF else f"{stem}.tar")

    with exported_image(engine, found.id, site) as exported:
        if output == _STANDARD_OUTPUT:
            sys.stdout.buffer.writelines(archive_chunks(exported, name))
            sys.stdout.buffer.flush()
            return
        if kind is Format.SIF:
            write_sif(exported, output, site, say)
        else:
            with atomic_writer(output) as stream:
                stream.writelines(archive_chunks(exported, name))
    use = "apptainer run --nv" if kind is Format.SIF else "docker load -i"
    size = human_size(output.stat().st_size)
    say(f"Wrote {output} ({size}). On the other host: {use} {shlex.quote(str(output))}")


def archive_name(reference: str, tags: Sequence[str]) -> str | None:
    """The tag that loading gives: the one that was asked for, however the engine spells it."""
    loadable = [tag for tag in tags if "@" not in tag]  # `docker load` takes no digest as a tag
    asked = reference if ":" in reference.rpartition("/")[2] else f"{reference}:latest"
    same = [tag for tag in loadable if tag.endswith(f"/{asked}") or asked.endswith(f"/{tag}")]
    return asked if asked in loadable else next(iter(same or loadable), None)


def _check_output(output: Path, kind: Format) -> None:
    if output != _STANDARD_OUTPUT:
        if output.exists() and not output.is_file():
            raise InputError(f"{output} is not a plain file.", "Name a file, such as image.tar.")
    elif kind is Format.SIF:
        raise InputError("A SIF cannot go to standard output.", "Name a file: -o image.sif")
    elif sys.stdout.isatty():
        raise InputError("Standard output is a terminal.", "Name a file, or add `| docker load`.")
