"""Gathers facts about the image's Python and user, and about shared and locked memory."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import resource
import sys
import tempfile
from typing import Callable

from .facts import MemoryLimit, SystemInfo
from .steps import StepError, run_forked

_MAX_TRIED_BYTES = 128 * 1024**2  # twice Docker's default size of /dev/shm


def describe_system() -> SystemInfo:
    """Return the facts about the running Python, the user and the root file system."""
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


def try_shared_memory() -> MemoryLimit:
    """Return the size of /dev/shm, and the result of writing to it."""
    try:
        space = os.statvfs("/dev/shm")
    except OSError as error:
        return MemoryLimit(0, 0, str(error))
    return _try_memory(space.f_blocks * space.f_frsize, _fill_shared_memory)


def try_locked_memory() -> MemoryLimit:
    """Return the memlock limit, and the result of locking memory."""
    return _try_memory(resource.getrlimit(resource.RLIMIT_MEMLOCK)[0], _lock_memory)


def _try_memory(granted: int, use: Callable[[int], None]) -> MemoryLimit:
    size = _MAX_TRIED_BYTES if granted == -1 else min(granted, _MAX_TRIED_BYTES)
    size -= size % mmap.PAGESIZE
    try:
        if size:
            run_forked(lambda: use(size))  # running out of shared memory raises SIGBUS
    except StepError as error:
        return MemoryLimit(granted, size, str(error))
    return MemoryLimit(granted, size)


def _fill_shared_memory(size: int) -> None:
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), size) as memory:
            memory[:: mmap.PAGESIZE] = b"\1" * (size // mmap.PAGESIZE)


def _lock_memory(size: int) -> None:
    memory = ctypes.c_char.from_buffer(mmap.mmap(-1, size))
    if ctypes.CDLL(None, use_errno=True).mlock(ctypes.byref(memory), ctypes.c_size_t(size)) != 0:
        raise StepError(f"mlock: {os.strerror(ctypes.get_errno())}")
