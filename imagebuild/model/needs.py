"""What an image needs from whatever starts it. Every launcher is a pure function of this."""

from dataclasses import dataclass
from typing import Final, Literal

from imagebuild.model.sizes import GIB, MIB

UNLIMITED: Final = -1
# Data loaders and NCCL run out of the 1,024 that Docker 29 gives. This is its hard limit.
OPEN_FILES: Final = 524288

Ipc = Literal["private", "host"]
# "auto" uses what the host has and goes on without; "required" stops when it has none.
DeviceNeed = Literal["auto", "required", "none"]


@dataclass(frozen=True)
class RunDefaults:
    """What a matrix gives each start of an image, as typed. No label holds any of it."""

    volumes: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    environment: tuple[str, ...] = ()  # NAME=VALUE, or NAME to pass the caller's


@dataclass(frozen=True)
class RuntimeNeeds:
    """The limits and devices that a container needs. Sizes are in bytes."""

    shm_size: int = 8 * GIB  # ignored with host IPC
    memlock: int = UNLIMITED
    stack: int = 64 * MIB
    ipc: Ipc = "private"
    gpus: DeviceNeed = "auto"
    infiniband: DeviceNeed = "auto"
