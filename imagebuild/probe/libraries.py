"""Which CUDA libraries a process has loaded, their versions, and their other copies."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import subprocess
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Iterable

from .facts import CUDART, CUDNN, NCCL, LoadedLibrary
from .steps import StepError, isolated

KINDS = (CUDART, CUDNN, NCCL)
CUDNN_MACROS = "CUDNN_(?:MAJOR|MINOR|PATCHLEVEL)"
_NCCL_BANNER = b"NCCL version 2."


@dataclass(frozen=True)
class Loaded:
    files: list[str]  # all that the framework's process has mapped
    linked_in: dict[str, str] = field(default_factory=dict)  # the versions of those inside it
    opens: tuple[str, ...] = ()  # libraries that it opens at run time, such as `cublas`


def mapped_files() -> list[str]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return sorted({line[line.index("/") :] for line in lines if "/" in line and ".so" in line})


def of_kind(paths: Iterable[str], kind: str) -> list[str]:
    """The files of one library. A wheel that bundles a library adds a hash to its name."""
    name = re.compile(rf"lib{kind}(-[0-9a-f]{{8}})?\.so(\.\d+)*")
    return [path for path in paths if name.fullmatch(path.rpartition("/")[2])]


def identify(kind: str, path: str) -> LoadedLibrary:
    try:
        version = isolated(lambda: ask_version(kind, path))
    except StepError:
        version = ""
    return LoadedLibrary(path, version or _written_version(kind, Path(path)))


def ask_version(kind: str, path: str) -> str:
    library, number = ctypes.CDLL(path), ctypes.c_int()
    if kind == CUDNN:
        return dotted(library.cudnnGetVersion())
    if kind == NCCL:
        library.ncclGetVersion(ctypes.byref(number))
        return dotted(number.value)
    failed = library.cudaRuntimeGetVersion(ctypes.byref(number))
    return "" if failed else cuda_release(number.value)


def _written_version(kind: str, library: Path) -> str:
    """CUDA 11 and cuDNN 8.5 answer only with a driver, so read the file's name or its header."""
    named = re.search(r"\.so\.(\d+\.\d+)(\.\d+)$", library.name)
    if named:
        return named[1] if kind == CUDART else named[1] + named[2]
    headers = library.parent.parent / "include"
    if kind == CUDART:
        number = defined(headers / "cuda_runtime_api.h", "CUDART_VERSION")
        return cuda_release(int(number)) if number.isdecimal() else ""
    return defined(headers / "cudnn_version.h", CUDNN_MACROS) if kind == CUDNN else ""


def linked_in_nccl(descriptor: int) -> str:
    """Return the version of the NCCL inside an open library, from its banner. Empty if none."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_NCCL_BANNER)
        while start >= 0:
            match = re.match(rb"NCCL version ([\d.]+)\+cuda", data[start : start + 40])
            if match:
                return match[1].decode()
            start = data.find(_NCCL_BANNER, start + 1)
    return ""


def defined(header: Path, macros: str) -> str:
    """The numbers of the macros that match, joined by dots."""
    text = header.read_text(errors="replace") if header.exists() else ""
    return ".".join(re.findall(rf'#define\s+{macros}\s+"?([\d.]+)', text))


def cuda_release(number: int) -> str:
    """12080 is 12.8."""
    return f"{number // 1000}.{number % 1000 // 10}"


def dotted(version: int | Iterable[int]) -> str:
    """cuDNN and NCCL first wrote 8.9.6 as 8906, and later 9.13.1 as 91301."""
    if isinstance(version, int):
        scale = 10000 if version >= 10000 else 1000
        version = (version // scale, version % scale // 100, version % 100) if version else ()
    return ".".join(str(part) for part in version)


def open_by_name(kinds: Iterable[str]) -> None:
    """Load as the loader would choose, for a release whose own loading code cannot be called."""
    for kind in kinds:
        for path in of_kind(on_search_path(), kind)[:1]:
            with contextlib.suppress(OSError):
                ctypes.CDLL(path)


@lru_cache(maxsize=None)
def on_search_path() -> list[str]:
    """The libraries in LD_LIBRARY_PATH, then those in the loader's cache."""
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    paths = [str(path) for folder in folders for path in sorted(Path(folder).glob("lib*.so*"))]
    with contextlib.suppress(OSError):
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True).stdout
        paths += re.findall(r"=> (/.*)", os.fsdecode(cache))
    return paths
