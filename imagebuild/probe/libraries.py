"""Native libraries: which are loaded, their versions, and whether their links resolve."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path
from typing import Collection, Iterable, NamedTuple

from .facts import CUDART, CUDNN, NCCL, LinkReport, LoadedLibrary, NativeDependency
from .nvidia import is_driver_library, library_of
from .steps import StepError, run_forked
from .system import Distribution, is_library

CUDNN_MACROS = "CUDNN_(?:MAJOR|MINOR|PATCHLEVEL)"
_NCCL_BANNER = b"NCCL version 2."

# NVIDIA's plug-ins for fabrics and launchers that an image need not have.
_NVIDIA_OPTIONAL = ("libcufile_rdma.so*", "nvshmem_*")
_FOUND = re.compile(r"^\t\S+ => (/.*) \(0x", re.MULTILINE)
_NOT_FOUND = re.compile(r"^\t(\S+) => not found", re.MULTILINE)
_TOO_OLD = re.compile(r"(\S+): version `(.+)' not found \(required by (.+)\)")
_UNREADABLE = re.compile(r"error while loading shared libraries: (.*)")


@dataclass(frozen=True)
class LoadResult:
    """The libraries in the framework's process, after it was made to load its CUDA libraries."""

    files: list[str]  # all that the framework's process has mapped
    linked_in: dict[str, str] = field(default_factory=dict)  # versions of statically linked ones
    opens: tuple[str, ...] = ()  # libraries that it opens at run time, such as `cublas`


def mapped_files() -> list[str]:
    """Return the paths of the shared libraries that this process has mapped."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return sorted({line[line.index("/") :] for line in lines if "/" in line and ".so" in line})


def library_files(paths: Iterable[str], kind: str) -> list[str]:
    """Return the paths that are `lib<kind>.so`, with any version or a wheel's bundling hash."""
    name = re.compile(rf"lib{kind}(-[0-9a-f]{{8}})?\.so(\.\d+)*")
    return [path for path in paths if name.fullmatch(path.rpartition("/")[2])]


def identify_library(kind: str, path: str) -> LoadedLibrary:
    """Return a library with its version, from the library itself or else from its files."""
    try:
        version = run_forked(lambda: ask_version(kind, path))
    except StepError:
        version = ""
    return LoadedLibrary(path, version or _version_from_files(kind, Path(path)))


def ask_version(kind: str, path: str) -> str:
    """Load the CUDA runtime, cuDNN or NCCL, and return the version that it reports, if any."""
    library = ctypes.CDLL(path)
    number = ctypes.c_int()
    if kind == CUDNN:
        return dotted_version(library.cudnnGetVersion())
    if kind == NCCL:
        library.ncclGetVersion(ctypes.byref(number))
        return dotted_version(number.value)
    failed = library.cudaRuntimeGetVersion(ctypes.byref(number))
    if failed:
        return ""
    return cuda_release(number.value)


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


def header_version(header: Path, macros: str) -> str:
    """Return the values of a C header's macros that match the pattern, joined by dots."""
    text = header.read_text(errors="replace") if header.exists() else ""
    return ".".join(re.findall(rf'#define\s+{macros}\s+"?([\d.]+)', text))


def cuda_release(number: int) -> str:
    """Return CUDA's version number as major and minor: 12080 is 12.8."""
    return f"{number // 1000}.{number % 1000 // 10}"


def dotted_version(version: int | Iterable[int]) -> str:
    """Return a cuDNN or NCCL version as text. Old 8906 is 8.9.6, and new 91301 is 9.13.1."""
    if isinstance(version, int):
        scale = 10000 if version >= 10000 else 1000
        version = (version // scale, version % scale // 100, version % 100) if version else ()
    return ".".join(str(part) for part in version)


def open_by_name(kinds: Iterable[str]) -> None:
    """Load libraries from the search path, for a release whose own loader cannot be called."""
    for kind in kinds:
        for path in library_files(findable_libraries(), kind)[:1]:
            with contextlib.suppress(OSError):
                ctypes.CDLL(path)


@lru_cache(maxsize=None)
def findable_libraries() -> list[str]:
    """Return the libraries in LD_LIBRARY_PATH, then those in the loader's cache."""
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    paths = []
    for folder in folders:
        for path in sorted(Path(folder).glob("lib*.so*")):
            paths.append(str(path))
    with contextlib.suppress(OSError):
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True).stdout
        paths += re.findall(r"=> (/.*)", os.fsdecode(cache))
    return paths


def find_library(kind: str) -> str | None:
    """Return the path of an NVIDIA library: in its wheel, or else on the loader's path."""
    in_wheels = []
    for site in sys.path:
        in_wheels += sorted(Path(site).glob("nvidia/*/lib/lib*"))
    paths = library_files([*map(str, in_wheels), *findable_libraries()], kind)
    return next((path for path in paths if "/stubs/" not in path), None)


def _version_from_files(kind: str, library: Path) -> str:
    """Read a version from the name or a header. CUDA 11 and cuDNN 8.5 answer only with a driver."""
    named = re.search(r"\.so\.(\d+\.\d+)(\.\d+)$", library.name)
    if named:
        if kind == CUDART:
            return named[1]
        return named[1] + named[2]
    headers = library.parent.parent / "include"
    if kind == CUDART:
        number = header_version(headers / "cuda_runtime_api.h", "CUDART_VERSION")
        if number.isdecimal():
            return cuda_release(int(number))
        return ""
    if kind == CUDNN:
        return header_version(headers / "cudnn_version.h", CUDNN_MACROS)
    return ""


class LoaderTrace(NamedTuple):
    """The libraries given to the loader, and the dependencies that it found and did not find."""

    examined: list[Path]
    linked: list[str]  # as the loader names them, which may be links
    unmet: list[NativeDependency]

    @property
    def found(self) -> list[str]:
        """The real paths of the dependencies that were found."""
        return list(dict.fromkeys(map(os.path.realpath, self.linked)))


def _has_library_in(installed: Distribution, folders: set[Path]) -> bool:
    return any(not folders.isdisjoint(path.parents) for path in installed.libraries())


def stack_packages(
    native_folders: Iterable[str], site: Path, packages: Iterable[Distribution]
) -> dict[str, Distribution]:
    """Return NVIDIA's libraries, and the packages that hold the framework's native code."""
    folders: set[Path] = set()
    for pattern in native_folders:
        folders.update(site.glob(pattern))
    stack = {}
    for installed in packages:
        if library_of(installed.package.name) or _has_library_in(installed, folders):
            stack[installed.package.name] = installed
    return stack


def native_libraries(
    native_folders: Collection[str],
    optional: Collection[str],
    site: Path,
    packages: Collection[Distribution],
) -> list[Path]:
    """List the framework's own libraries, then those of NVIDIA's wheels, less `optional` ones."""
    folders: list[Path] = []
    for pattern in native_folders:
        folders.extend(site.glob(pattern))
    folders += _nvidia_folders(site, packages)
    optional = (*optional, *_NVIDIA_OPTIONAL)
    # Other packages, such as DALI, share the `nvidia` folder.
    stack = stack_packages(native_folders, site, packages)
    others: set[Path] = set()
    for installed in packages:
        if installed.package.name not in stack:
            others.update(installed.libraries())
    paths = []
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in sorted(names):
                if is_library(name) and not _matches(name, optional):
                    paths.append(Path(parent, name))
    return [p for p in paths if p not in others and not p.is_symlink() and _is_elf(p)]


def trace(libraries: list[Path]) -> LoaderTrace:
    """Resolve the dependencies of each library, as `ldd` does."""
    loader = next(path for path in mapped_files() if re.search(r"/ld-[^/]*$", path))
    found: list[str] = []
    unmet: list[NativeDependency] = []
    for library in libraries:
        answer = subprocess.run(
            [loader, str(library)],
            env={**os.environ, "LD_TRACE_LOADED_OBJECTS": "1", "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        text = os.fsdecode(answer.stdout + answer.stderr)
        found += _FOUND.findall(text)
        unmet += [NativeDependency(str(library), name) for name in _NOT_FOUND.findall(text)]
        unmet += [
            NativeDependency(user, old, version) for old, version, user in _TOO_OLD.findall(text)
        ]
        unmet += [NativeDependency(str(library), reason) for reason in _UNREADABLE.findall(text)]
    return LoaderTrace(libraries, list(dict.fromkeys(found)), list(dict.fromkeys(unmet)))


def describe_links(
    name: str,
    site: Path,
    traced: LoaderTrace,
    loaded: LoadResult | None,
    packages: list[Distribution],
) -> LinkReport:
    """Report the unmet needs, and the libraries of the stack's `packages` that were altered.

    A need that the loader cannot resolve is still met if the framework loads that library first.
    """
    files = loaded.files if loaded else traced.found
    available = {Path(file).name for file in files}
    nvidia_roots = set(_nvidia_folders(site, packages) if loaded else ())
    available |= {path.name for path in traced.examined if nvidia_roots.isdisjoint(path.parents)}
    unmet = []
    for need in traced.unmet:
        if is_driver_library(Path(need.library).name):
            continue
        if need.symbol_version or not any(_provides(file, need.library) for file in available):
            unmet.append(need)
    if loaded:
        unopened = (kind for kind in loaded.opens if not library_files(loaded.files, kind))
        unmet += [NativeDependency(name, f"lib{kind}.so") for kind in unopened]
    deleted = []
    replaced = []
    for installed in packages:
        package = installed.package.name
        for path, size in installed.libraries().items():
            if not path.exists():
                deleted.append(NativeDependency(package, str(path)))
            elif library_of(package) and size not in ("", str(path.stat().st_size)):
                replaced.append(NativeDependency(package, str(path)))
    return LinkReport(len(traced.examined), unmet, deleted, replaced)


def _nvidia_folders(site: Path, packages: Iterable[Distribution]) -> list[Path]:
    """List the folders of site-packages in which NVIDIA's wheels have libraries."""
    names = set()
    for installed in packages:
        if library_of(installed.package.name):
            for path in installed.libraries():
                names.add(Path(os.path.relpath(path, site)).parts[0])
    return [site / name for name in sorted({"nvidia", *names} - {".."})]


def _provides(file: str, needed: str) -> bool:
    """Return True if `file` is the needed library or its target: libz.so.1.2.13 for libz.so.1."""
    return file == needed or file.startswith(f"{needed}.")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _is_elf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"
