"""What the user asks of one run, and how much of an image's stated needs it is given."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from imagebuild.launchers.launch import Mount
from imagebuild.model.claims import Claims
from imagebuild.model.errors import InputError
from imagebuild.model.needs import UNLIMITED, DeviceNeed, Ipc, RuntimeNeeds
from imagebuild.model.sizes import GIB, MIB, parse_size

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
    """What the user asks of one run, beyond the image's runtime needs."""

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
    workdir: str | None = None  # in the container. None: where the workspace appears


@dataclass(frozen=True)
class NeedOverrides:
    """The user's changes to an image's runtime needs. Sizes are texts such as `16g`."""

    shm_size: str | None = None
    memlock: str | None = None  # or `unlimited`
    ipc: Ipc | None = None
    gpus: DeviceNeed | None = None
    infiniband: DeviceNeed | None = None


@dataclass(frozen=True)
class Caller:
    """The user who starts the container."""

    uid: int
    gid: int
    groups: tuple[int, ...]
    name: str
    has_terminal: bool

    @classmethod
    def current(cls) -> "Caller":
        """Return the user of this process."""
        name, has_terminal = os.environ.get("USER") or "user", os.isatty(0) and os.isatty(1)
        return cls(os.getuid(), os.getgid(), tuple(os.getgroups()), name, has_terminal)


def parse_mount(text: str) -> Mount:
    """Parse `SOURCE` or `SOURCE:/TARGET`, with an optional `:ro`. A lone source keeps its path."""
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
    """Parse a list of GPU indexes or UUIDs, such as `0,2`."""
    ids = tuple(dict.fromkeys(part.strip() for part in text.removeprefix("device=").split(",")))
    if not all(map(_GPU.fullmatch, ids)):
        raise InputError(
            f"{text!r} names no GPUs.", "Write all, none, or indexes such as --gpus 0,2."
        )
    return ids


def parse_port(text: str) -> str:
    """Complete a port mapping. A lone number is published on loopback only, for safety."""
    return f"127.0.0.1:{text}:{text}" if text.isdecimal() else text


def chosen_needs(
    overrides: NeedOverrides,
    stated: RuntimeNeeds | None,
    claims: Claims | None,
    memory: int | None,
    warn: Callable[[str], None],
) -> RuntimeNeeds:
    """Apply the overrides to the needs that the user's matrix `stated` or, if none, the labels'."""
    needs = stated or needs_from_labels(claims, memory)
    shm_size, memlock = overrides.shm_size, overrides.memlock
    if memlock is not None:
        unlimited = memlock.lower() in ("unlimited", "-1")
        needs = replace(needs, memlock=UNLIMITED if unlimited else _size("--memlock", memlock))
    needs = replace(
        needs,
        shm_size=needs.shm_size if shm_size is None else _size("--shm-size", shm_size),
        ipc=overrides.ipc or needs.ipc,
        gpus=overrides.gpus or needs.gpus,
        infiniband=overrides.infiniband or needs.infiniband,
    )
    if shm_size and needs.ipc == "host":
        warn("With host IPC, /dev/shm is the host's and --shm-size has no effect.")
    asked = claims.needs if claims and not stated else needs  # only the user can grant these
    if asked.ipc == "host" and needs.ipc != "host":
        warn("The image asks for the host's IPC namespace. To grant it, add --ipc host.")
    if asked.infiniband == "required" and needs.infiniband == "auto":
        warn("The image asks for InfiniBand. To insist on it, add --infiniband required.")
    return needs if shm_size else sized_to_host(needs, memory)


def needs_from_labels(claims: Claims | None, memory: int | None) -> RuntimeNeeds:
    """Return the needs to grant on the word of an image's labels.

    Anyone can write labels, so they may set sizes and decline devices, but never open the host. An
    image with none gets half of the host's memory as /dev/shm, as the host itself has.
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


def sized_to_host(needs: RuntimeNeeds, memory: int | None) -> RuntimeNeeds:
    """Return the needs with /dev/shm no larger than the host's memory."""
    if not memory or needs.shm_size <= memory:
        return needs
    return replace(needs, shm_size=max(memory // MIB * MIB, _SMALLEST_SHM))


def _size(option: str, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}.") from None
    if size == 0:
        raise InputError(f"{option} cannot be 0.", "Write a size such as 8g.")
    return size
