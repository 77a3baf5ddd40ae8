"""Gathers facts about the image's Python, packages and user, and about shared and locked memory."""

from __future__ import annotations

import csv
import ctypes
import mmap
import os
import platform
import re
import resource
import sys
import tempfile
from email.parser import HeaderParser
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

from .facts import MemoryLimit, PackageInfo, SystemInfo
from .steps import StepError, run_forked

_MAX_TRIED_BYTES = 128 * 1024**2  # twice Docker's default size of /dev/shm
_LIBRARY = re.compile(r"\.so(\.\d+)*$")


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
    glibc = platform.libc_ver()[1]
    path = [str(Path.cwd()), *sys.path[1:]]
    modules = sorted({name.partition(".")[0] for name in sys.modules})
    return SystemInfo(
        version, sys.executable, os.getuid(), read_only, glibc, markers, path, modules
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


class Distribution(NamedTuple):
    """An installed package and the folder of its metadata."""

    package: PackageInfo
    folder: Path  # its dist-info or egg-info

    def files(self) -> dict[str, str]:
        """Return the paths in its RECORD, relative to site-packages, with their recorded sizes."""
        return {
            row[0]: row[-1]
            for row in csv.reader(read_text(self.folder / "RECORD").splitlines())
            if row
        }

    def libraries(self) -> dict[Path, str]:
        """Return the native libraries in its RECORD, present or not, with their recorded sizes."""
        site = self.folder.parent
        return {site / path: size for path, size in self.files().items() if is_library(path)}


def installed_packages() -> dict[str, Distribution]:
    """Return the packages by normalised name. Of two with one name, the first on sys.path wins."""
    found: dict[str, Distribution] = {}
    for site in (Path(entry) for entry in sys.path if os.access(entry, os.R_OK)):
        for folder in sorted([*site.glob("*.dist-info"), *site.glob("*.egg-info")]):
            text = (
                read_text(folder / "METADATA")
                or read_text(folder / "PKG-INFO")
                or read_text(folder)
            )
            headers = HeaderParser().parsestr(text.partition("\n\n")[0])
            if headers["Name"] and headers["Version"]:
                name = normalise_name(headers["Name"])
                requires = headers.get_all("Requires-Dist", [])
                package = PackageInfo(name, headers["Version"], requires, _console_scripts(folder))
                found.setdefault(name, Distribution(package, folder))
    return found


def owners_of(files: Sequence[str], packages: Mapping[str, Distribution]) -> dict[str, str]:
    """Return the package of each of these files that has one."""
    owners = {}
    for name, installed in packages.items():
        site = f"{installed.folder.parent}{os.sep}"
        inside = [file for file in files if file.startswith(site)]
        recorded = installed.files() if inside else {}
        for file in inside:
            if file[len(site) :] in recorded:
                owners[file] = name
    return owners


def _console_scripts(folder: Path) -> dict[str, str]:
    """Return a package's console scripts, apart from those that say that they need an extra."""
    sections = re.split(r"^\[(.*)\]\s*$", read_text(folder / "entry_points.txt"), flags=re.M)
    lines = dict(zip(sections[1::2], sections[2::2])).get("console_scripts", "")
    return dict(re.findall(r"^\s*([^\s=]+)\s*=\s*([\w.]+:[\w.]+)\s*$", lines, flags=re.M))


def is_library(name: str) -> bool:
    """Return True for the file name of a shared library, such as `libz.so.1`."""
    return _LIBRARY.search(name) is not None


def normalise_name(name: str) -> str:
    """Return a package name in the normal form of PEP 503."""
    return re.sub(r"[-_.]+", "-", name).lower()


def read_text(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
