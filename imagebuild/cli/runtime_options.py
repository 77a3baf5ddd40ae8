"""The options that `run`, `launcher` and `doctor` share."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from imagebuild.cli.output import warn
from imagebuild.model.claims import Claims
from imagebuild.model.errors import InputError
from imagebuild.model.needs import UNLIMITED, DeviceNeed, Ipc, RuntimeNeeds
from imagebuild.model.sizes import parse_size
from imagebuild.run.options import needs_from_labels, withheld

if TYPE_CHECKING:
    from imagebuild.run.host import Host

_NEEDS = "The image's needs"

HostFile = Annotated[
    Path | None,
    typer.Option("--host", help="Judge for the host that `doctor --json` described in this file."),
]
Mounts = Annotated[
    list[str] | None,
    typer.Option("--mount", "--volume", "-v", help="SOURCE:/TARGET, with :ro for read-only."),
]
ShmSize = Annotated[
    str | None, typer.Option(help="The size of /dev/shm, such as 16g.", rich_help_panel=_NEEDS)
]
Memlock = Annotated[str | None, typer.Option(help="A size, or unlimited.", rich_help_panel=_NEEDS)]
IpcOption = Annotated[
    Literal["private", "host"] | None,
    typer.Option(
        help="host shares the host's /dev/shm, whatever its size.", rich_help_panel=_NEEDS
    ),
]
Infiniband = Annotated[
    Literal["auto", "required", "none"] | None,
    typer.Option(help="auto uses the devices if there are any.", rich_help_panel=_NEEDS),
]


def split_at_dashes(words: Sequence[str] | None) -> tuple[str | None, tuple[str, ...]]:
    """The image and the command. The parser drops `--`, though it tells `-- COMMAND` from IMAGE."""
    after = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    if not words or len(words) == after:
        return None, tuple(words or ())
    return words[0], tuple(words[1:])


def chosen_needs(
    stated: RuntimeNeeds | None,
    claims: Claims | None,
    memory: int | None,
    *,
    shm_size: str | None,
    memlock: str | None,
    ipc: Ipc | None,
    gpus: DeviceNeed | None,
    infiniband: DeviceNeed | None,
) -> RuntimeNeeds:
    """The options, over what the user's own matrix `stated`, over the labels."""
    needs = stated or needs_from_labels(claims, memory)
    if memlock is not None:
        unlimited = memlock.lower() in ("unlimited", "-1")
        needs = replace(needs, memlock=UNLIMITED if unlimited else _size("--memlock", memlock))
    needs = replace(
        needs,
        shm_size=needs.shm_size if shm_size is None else _size("--shm-size", shm_size),
        ipc=ipc or needs.ipc,
        gpus=gpus or needs.gpus,
        infiniband=infiniband or needs.infiniband,
    )
    if shm_size and needs.ipc == "host":
        warn("With host IPC, /dev/shm is the host's and --shm-size has no effect.")
    for note in () if stated else withheld(claims, needs):
        warn(note)
    return needs


def _size(option: str, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}.") from None
    if size == 0:
        raise InputError(f"{option} cannot be 0.", "Write a size such as 8g.")
    return size


def host(file: Path | None) -> "Host":
    """The profile in the file, or else this host's hardware."""
    if file is None:
        from imagebuild.run.host import read_hardware

        return read_hardware()
    from imagebuild.run.profile import read_profile

    return read_profile(file)
