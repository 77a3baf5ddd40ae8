"""What the user asks of one run, and how much of an image's stated needs it is given."""

import os
import re
from dataclasses import dataclass, replace

from imagebuild.launchers.launch import Mount
from imagebuild.model.claims import Claims
from imagebuild.model.errors import InputError
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import GIB, MIB

_MOUNT = re.compile(r"(?P<source>.+?)(?::(?P<target>/.*?))?(?::(?P<mode>ro|rw))?", re.DOTALL)
# What Docker and Podman take after the target. Left there, it would be part of the path.
_MOUNT_OPTIONS = re.compile(
    r":((ro|rw|readonly|z|u|o|cached|delegated|consistent|r?(shared|slave|private))(,|$))+$",
    re.IGNORECASE,
)
_GPU = re.compile(r"[0-9]{1,4}(:[0-9]{1,4})?|(GPU|MIG)-[0-9a-fA-F-]+")
_SMALLEST_SHM = 64 * MIB  # Docker's default. Podman reads 0 as no limit
_SMALLEST_STACK, _LARGEST_STACK = MIB, GIB


@dataclass(frozen=True)
class RunOptions:
    command: tuple[str, ...] = ()
    gpu_ids: tuple[str, ...] = ()  # empty: all
    ports: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()
    variables: tuple[str, ...] = ()  # NAME=VALUE, or NAME to pass the caller's without showing it
    workspace: str | None = None  # the folder to work in
    user: str | None = None  # None: the caller
    detach: bool = False
    name: str | None = None
    restart: str | None = None
    engine_flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Caller:
    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    has_terminal: bool


def parse_mount(text: str) -> Mount:
    """`SOURCE`, `SOURCE:/TARGET` or either with `:ro`. A lone source keeps its path."""
    match = _MOUNT.fullmatch(text)
    if match is None or (not match["target"] and ":" in match["source"]):
        raise InputError(f"{text!r} is not a mount.", "Write SOURCE:/TARGET, such as ./data:/data.")
    if options := _MOUNT_OPTIONS.search(match["target"] or ""):
        raise InputError(
            f"A mount takes :ro or :rw, not {options[0]}.", "Write SOURCE:/TARGET[:ro]."
        )
    # Kubernetes refuses a path with `..` in it.
    source = os.path.abspath(match["source"])  # noqa: PTH100 - Path.resolve follows links
    return Mount(source, match["target"] or source, read_only=match["mode"] == "ro")


def parse_gpu_ids(text: str) -> tuple[str, ...]:
    ids = tuple(dict.fromkeys(part.strip() for part in text.removeprefix("device=").split(",")))
    if not all(map(_GPU.fullmatch, ids)):
        raise InputError(
            f"{text!r} names no GPUs.", "Write all, none, or indexes such as --gpus 0,2."
        )
    return ids


def parse_port(text: str) -> str:
    """A lone number is the same port, on loopback only: a notebook should not face the network."""
    return f"127.0.0.1:{text}:{text}" if text.isdecimal() else text


def needs_from_labels(claims: Claims | None, memory: int | None) -> RuntimeNeeds:
    """Anyone can write labels, so they set sizes and may decline things, but open nothing.

    An image that states no needs gets half of the host's memory, as the host's own /dev/shm does.
    """
    if claims is None:
        half = (memory or 0) // 2 // MIB * MIB
        return RuntimeNeeds(shm_size=half) if half else RuntimeNeeds()
    asked = claims.needs
    return replace(
        asked,
        shm_size=max(asked.shm_size, _SMALLEST_SHM),
        stack=min(max(asked.stack, _SMALLEST_STACK), _LARGEST_STACK),
        ipc="private",
        infiniband="none" if asked.infiniband == "none" else "auto",
    )


def withheld(claims: Claims | None, given: RuntimeNeeds) -> list[str]:
    """A sentence for each thing that the labels ask for and only the user can grant."""
    notes = []
    if claims and claims.needs.ipc == "host" and given.ipc != "host":
        notes.append("The image asks for the host's IPC namespace. To grant it, add --ipc host.")
    if claims and claims.needs.infiniband == "required" and given.infiniband == "auto":
        notes.append("The image asks for InfiniBand. To insist on it, add --infiniband required.")
    return notes


def sized_to_host(needs: RuntimeNeeds, memory: int | None) -> RuntimeNeeds:
    if not memory or needs.shm_size <= memory:
        return needs
    return replace(needs, shm_size=max(memory // MIB * MIB, _SMALLEST_SHM))
