"""Asks the image's own loader what native libraries link to, without running any of them."""

from __future__ import annotations

import os
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, NamedTuple

from .facts import LinkReport, NativeDependency
from .libraries import LoadResult, library_files, mapped_files
from .packages import Distribution, is_library

if TYPE_CHECKING:
    from .frameworks import FrameworkProbe

# The container runtime brings these from the host.
_DRIVERS = ("libcuda.so*", "libnvidia-*", "libnvcuvid.so*", "libnvoptix.so*")
# NVIDIA's plug-ins for fabrics and launchers that an image need not have.
_NVIDIA_OPTIONAL = ("libcufile_rdma.so*", "nvshmem_*")

_FOUND = re.compile(r"^\t\S+ => (/.*) \(0x", re.MULTILINE)
_NOT_FOUND = re.compile(r"^\t(\S+) => not found", re.MULTILINE)
_TOO_OLD = re.compile(r"(\S+): version `(.+)' not found \(required by (.+)\)")
_UNREADABLE = re.compile(r"error while loading shared libraries: (.*)")


class LoaderTrace(NamedTuple):
    """The libraries given to the loader, and the dependencies that it found and did not find."""

    examined: list[Path]
    found: list[str]
    unmet: list[NativeDependency]


def native_libraries(
    framework: FrameworkProbe, site: Path, packages: Iterable[Distribution]
) -> list[Path]:
    """List the framework's own libraries, then those of NVIDIA's wheels."""
    folders = [path for pattern in framework.NATIVE_FOLDERS for path in site.glob(pattern)]
    folders += _nvidia_folders(site, packages)
    optional = (*framework.OPTIONAL_LIBRARIES, *_NVIDIA_OPTIONAL)
    paths = (
        Path(parent, name)
        for folder in folders
        for parent, _, names in os.walk(folder)
        for name in sorted(names)
        if is_library(name) and not _matches(name, optional)
    )
    return [path for path in paths if not path.is_symlink() and _is_elf(path)]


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
    real = dict.fromkeys(os.path.realpath(path) for path in dict.fromkeys(found))
    return LoaderTrace(libraries, list(real), list(dict.fromkeys(unmet)))


def describe_links(
    name: str,
    site: Path,
    traced: LoaderTrace,
    loaded: LoadResult | None,
    packages: list[Distribution],
) -> LinkReport:
    """Report the unmet needs, and the libraries that were deleted or replaced.

    A need that the loader cannot resolve is still met if the framework loads that library first.
    """
    available = {Path(path).name for path in (loaded.files if loaded else traced.found)}
    nvidia_roots = set(_nvidia_folders(site, packages) if loaded else ())
    available |= {path.name for path in traced.examined if nvidia_roots.isdisjoint(path.parents)}
    unmet = [
        need
        for need in traced.unmet
        if not _matches(Path(need.library).name, _DRIVERS)
        and (need.symbol_version or not any(_provides(file, need.library) for file in available))
    ]
    if loaded:
        unopened = (kind for kind in loaded.opens if not library_files(loaded.files, kind))
        unmet += [NativeDependency(name, f"lib{kind}.so") for kind in unopened]
    deleted, replaced = [], []
    for installed in packages:
        package = installed.package.name
        libraries = installed.libraries() if package.startswith(("nvidia-", name)) else {}
        for path, size in libraries.items():
            if not path.exists():
                deleted.append(NativeDependency(package, str(path)))
            elif package.startswith("nvidia-") and size not in ("", str(path.stat().st_size)):
                replaced.append(NativeDependency(package, str(path)))
    return LinkReport(len(traced.examined), unmet, deleted, replaced)


def _nvidia_folders(site: Path, packages: Iterable[Distribution]) -> list[Path]:
    """List the folders of site-packages in which NVIDIA's wheels have libraries."""
    names = {
        Path(os.path.relpath(path, site)).parts[0]
        for installed in packages
        if installed.package.name.startswith("nvidia-")
        for path in installed.libraries()
    }
    return [site / name for name in sorted({"nvidia", *names} - {".."})]


def _provides(file: str, needed: str) -> bool:
    """Return True if `file` is the needed library or its target: libz.so.1.2.13 for libz.so.1."""
    return file == needed or file.startswith(f"{needed}.")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _is_elf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"
