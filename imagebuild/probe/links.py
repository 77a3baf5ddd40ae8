"""What native libraries link to, as the image's own loader resolves it. It runs none of them."""

from __future__ import annotations

import os
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, NamedTuple

from .facts import Links, Unmet
from .libraries import Loaded, mapped_files, of_kind
from .packages import Installed, is_library

if TYPE_CHECKING:
    from .frameworks import Framework

# The container runtime brings these from the host.
_DRIVERS = ("libcuda.so*", "libnvidia-*", "libnvcuvid.so*", "libnvoptix.so*")
# NVIDIA's plug-ins for fabrics and launchers that an image need not have.
_NVIDIA_OPTIONAL = ("libcufile_rdma.so*", "nvshmem_*")

_FOUND = re.compile(r"^\t\S+ => (/.*) \(0x", re.MULTILINE)
_NOT_FOUND = re.compile(r"^\t(\S+) => not found", re.MULTILINE)
_TOO_OLD = re.compile(r"(\S+): version `(.+)' not found \(required by (.+)\)")
_UNREADABLE = re.compile(r"error while loading shared libraries: (.*)")


class Trace(NamedTuple):
    """The loader's answer for each library that was examined."""

    examined: list[Path]
    found: list[str]
    unmet: list[Unmet]


def native_libraries(framework: Framework, site: Path, packages: Iterable[Installed]) -> list[Path]:
    """List the framework's own libraries, then those of NVIDIA's wheels."""
    folders = [path for pattern in framework.NATIVE_FOLDERS for path in site.glob(pattern)]
    folders += nvidia_folders(site, packages)
    optional = (*framework.OPTIONAL_LIBRARIES, *_NVIDIA_OPTIONAL)
    paths = (
        Path(parent, name)
        for folder in folders
        for parent, _, names in os.walk(folder)
        for name in sorted(names)
        if is_library(name) and not _matches(name, optional)
    )
    return [path for path in paths if not path.is_symlink() and _is_elf(path)]


def nvidia_folders(site: Path, packages: Iterable[Installed]) -> list[Path]:
    """List the folders of site-packages in which NVIDIA's wheels have libraries."""
    names = {
        Path(os.path.relpath(path, site)).parts[0]
        for installed in packages
        if installed.package.name.startswith("nvidia-")
        for path in installed.libraries()
    }
    return [site / name for name in sorted({"nvidia", *names} - {".."})]


def trace(libraries: list[Path]) -> Trace:
    loader = next(path for path in mapped_files() if re.search(r"/ld-[^/]*$", path))
    found: list[str] = []
    unmet: list[Unmet] = []
    for library in libraries:
        answer = subprocess.run(
            [loader, str(library)],
            env={**os.environ, "LD_TRACE_LOADED_OBJECTS": "1", "LC_ALL": "C"},  # as ldd does
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        text = os.fsdecode(answer.stdout + answer.stderr)
        found += _FOUND.findall(text)
        unmet += [Unmet(str(library), name) for name in _NOT_FOUND.findall(text)]
        unmet += [Unmet(user, old, version) for old, version, user in _TOO_OLD.findall(text)]
        unmet += [Unmet(str(library), reason) for reason in _UNREADABLE.findall(text)]
    real = dict.fromkeys(os.path.realpath(path) for path in dict.fromkeys(found))
    return Trace(libraries, list(real), list(dict.fromkeys(unmet)))


def describe_links(
    name: str, site: Path, traced: Trace, loaded: Loaded | None, packages: list[Installed]
) -> Links:
    """A need is met too by what the framework loads first, by path, before it is needed."""
    at_hand = {Path(path).name for path in (loaded.files if loaded else traced.found)}
    nvidias = set(nvidia_folders(site, packages) if loaded else ())
    at_hand |= {path.name for path in traced.examined if nvidias.isdisjoint(path.parents)}
    unmet = [
        need
        for need in traced.unmet
        if not _matches(Path(need.library).name, _DRIVERS)
        and (need.symbol_version or not any(_provides(file, need.library) for file in at_hand))
    ]
    if loaded:
        unopened = (kind for kind in loaded.opens if not of_kind(loaded.files, kind))
        unmet += [Unmet(name, f"lib{kind}.so") for kind in unopened]
    deleted, replaced = [], []
    for installed in packages:
        package = installed.package.name
        libraries = installed.libraries() if package.startswith(("nvidia-", name)) else {}
        for path, size in libraries.items():
            if not path.exists():
                deleted.append(Unmet(package, str(path)))
            elif package.startswith("nvidia-") and size not in ("", str(path.stat().st_size)):
                replaced.append(Unmet(package, str(path)))
    return Links(len(traced.examined), unmet, deleted, replaced)


def _provides(file: str, needed: str) -> bool:
    """The mapped file is the real one: libz.so.1.2.13 for libz.so.1."""
    return file == needed or file.startswith(f"{needed}.")


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _is_elf(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"
