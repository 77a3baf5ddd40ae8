"""Python, the user and the root file system; shared and locked memory, both put to use."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import resource
import sys
import tempfile
from typing import Callable

from .facts import Limit, SystemInfo
from .steps import StepError, isolated

_MOST_USED = 128 * 1024**2  # twice what Docker gives /dev/shm unasked


def describe_system() -> SystemInfo:
    version = platform.python_version()
    markers = {
        "implementation_name": sys.implementation.name,
        "implementation_version": version,
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_system": platform.system(),
        "python_full_version": version,
        "python_version": ".".join(platform.python_version_tuple()[:2]),
        "sys_platform": sys.platform,
    }
    read_only = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
    return SystemInfo(
        version, sys.executable, os.getuid(), read_only, platform.libc_ver()[1], markers
    )


def try_shared_memory() -> Limit:
    try:
        space = os.statvfs("/dev/shm")
    except OSError as error:
        return Limit(0, 0, str(error))
    return _try(space.f_blocks * space.f_frsize, _fill_shared_memory)


def try_locked_memory() -> Limit:
    return _try(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], _lock_memory)


def _try(granted: int, use: Callable[[int], None]) -> Limit:
    size = _MOST_USED if granted == -1 else min(granted, _MOST_USED)
    size -= size % mmap.PAGESIZE
    try:
        if size:
            isolated(lambda: use(size))  # shared memory that runs out is a SIGBUS
    except StepError as error:
        return Limit(granted, size, str(error))
    return Limit(granted, size)


def _fill_shared_memory(size: int) -> None:
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), size) as memory:
            memory[:: mmap.PAGESIZE] = b"\1" * (size // mmap.PAGESIZE)


def _lock_memory(size: int) -> None:
    memory = ctypes.c_char.from_buffer(mmap.mmap(-1, size))
    if ctypes.CDLL(None, use_errno=True).mlock(ctypes.byref(memory), ctypes.c_size_t(size)) != 0:
        raise StepError(f"mlock: {os.strerror(ctypes.get_errno())}")
