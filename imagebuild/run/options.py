"""What the user asks of one run, and how much of an image's stated needs it is given."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.launchers.launch import Mount, last_mounts, matrix_mounts, parse_port
from imagebuild.model.errors import InputError
from imagebuild.model.needs import UNLIMITED, DeviceNeed, Ipc, RunDefaults, RuntimeNeeds
from imagebuild.model.sizes import GIB, MIB, parse_size

if TYPE_CHECKING:
    from imagebuild.model.claims import Claims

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
    cache: bool = True  # whether it gets the caches of earlier runs
    entrypoint: str | None = None  # a program in place of the image's own. Empty: none

    def with_defaults(self, defaults: RunDefaults, folder: Path) -> "RunOptions":
        """Add what a matrix in `folder` gives each start. These options win."""
        inner = {port.rpartition(":")[2] for port in self.ports}
        ports = (parse_port(p) for p in defaults.ports if p.rpartition(":")[2] not in inner)
        return replace(
            self,
            mounts=last_mounts(*matrix_mounts(defaults, folder), *self.mounts),
            ports=(*ports, *self.ports),
            variables=(*defaults.environment, *self.variables),
        )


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
        name = os.environ.get("USER") or "user"
        has_terminal = os.isatty(0) and os.isatty(1)
        return cls(os.getuid(), os.getgid(), tuple(os.getgroups()), name, has_terminal)


def parse_gpu_ids(text: str) -> tuple[str, ...]:
    """Parse a list of GPU indexes or UUIDs, such as `0,2`."""
    ids = tuple(dict.fromkeys(part.strip() for part in text.removeprefix("device=").split(",")))
    if not all(map(_GPU.fullmatch, ids)):
        raise InputError(
            f"{text!r} names no GPUs.", "Write all, none, or indexes such as --gpus 0,2."
        )
    return ids


def chosen_needs(
    overrides: NeedOverrides,
    stated: RuntimeNeeds | None,
    claims: "Claims | None",
    memory: int | None,
    warn: Callable[[str], None],
) -> RuntimeNeeds:
    """Apply the overrides to the needs that the user's matrix `stated` or, if none, the labels'."""
    needs = stated or needs_from_labels(claims, memory)
    shm_size = overrides.shm_size
    memlock = overrides.memlock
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
    if shm_size:
        return needs
    return sized_to_host(needs, memory)


def needs_from_labels(claims: "Claims | None", memory: int | None) -> RuntimeNeeds:
    """Return the needs to grant on the word of an image's labels.

    Anyone can write labels, so they may set sizes and decline devices, but never open the host. An
    image with none gets half of the host's memory as /dev/shm, as the host itself has.
    """
    if claims is None:
        half = (memory or 0) // 2 // MIB * MIB
        if half:
            return RuntimeNeeds(shm_size=half)
        return RuntimeNeeds()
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
