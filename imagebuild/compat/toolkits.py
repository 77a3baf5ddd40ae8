"""NVIDIA's wheels: those that make up each CUDA release, and the releases of cuDNN and NCCL."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

from imagebuild.compat.builds import TOOLKIT, exact_pin, lower_bound
from imagebuild.compat.cuda import cuda_release
from imagebuild.compat.datafiles import load_data
from imagebuild.frameworks.framework import Build
from imagebuild.frameworks.nvidia import library_name, library_of
from imagebuild.model.cell import Cell, Platform
from imagebuild.model.errors import FailedError
from imagebuild.model.versions import minor_of, numbers, starts_with


@dataclass(frozen=True)
class Toolkit:
    """One patch release of CUDA: its wheels, and the glibc that they need."""

    release: str  # 12.8.1
    wheels: Mapping[str, str]  # name to version
    glibc: str


def is_nvidia_library(name: str) -> bool:
    """Return True if a wheel, by its normalised name, is one of CUDA's libraries or their like."""
    return library_of(name) is not None


@cache
def toolkits(platform: Platform) -> dict[str, Toolkit]:
    """Return every release that has wheels for the platform, oldest first."""
    rows = load_data("nvidia.json")["toolkits"] | load_data("cuda.toml")["toolkits"]
    return {
        release: Toolkit(release, rows[release]["wheels"], glibc)
        for release in sorted(rows, key=numbers)
        if (glibc := rows[release]["glibc"].get(platform.architecture))
    }


def releases_of(minor: str, platform: Platform = Platform.AMD64) -> tuple[str, ...]:
    """Return the patch releases of a minor, oldest first."""
    return tuple(release for release in toolkits(platform) if starts_with(release, minor))


@lru_cache(maxsize=256)
def find_toolkit(cuda: str, platform: Platform) -> Toolkit | None:
    """Return a CUDA release, or None. A bare minor is PyTorch's patch release, or the newest."""
    releases, minor = releases_of(cuda, platform), cuda_release(cuda)
    if not releases:
        return None
    shared = minor.shared if minor and minor.shared in releases else None
    return toolkits(platform)[shared or releases[-1]]


def toolkit(cuda: str, platform: Platform = Platform.AMD64) -> Toolkit:
    """Return what `find_toolkit` finds, or raise FailedError."""
    found = find_toolkit(cuda, platform)
    if found is None:
        raise FailedError(
            f"No wheels of CUDA {cuda} are known for {platform}.",
            "Choose another CUDA, or upgrade imagebuild if this one is new.",
        )
    return found


def toolkit_for(cell: Cell, build: Build) -> Toolkit:
    """Return the release that cells share, unless the build pins another of the same minor."""
    shared = toolkit(cell.cuda, cell.platform)
    pins = {name: exact_pin(text) for name, text in build.declared.items() if exact_pin(text)}

    def agreement(other: Toolkit) -> tuple[bool, int, bool]:
        named = starts_with(pins.get(TOOLKIT) or "", other.release)
        same = sum(other.wheels.get(name) == version for name, version in pins.items())
        return named, same, other is shared

    if minor_of(cell.cuda) != build.cuda:
        return shared
    others = (toolkits(cell.platform)[r] for r in releases_of(cell.cuda, cell.platform))
    return max(others, key=agreement)


def cuda_pins(cell: Cell, build: Build, release: Toolkit | None = None) -> dict[str, str]:
    """Return the version of each of CUDA's wheels, from `release` or else from the cell's own.

    On its own minor, a build keeps what it pins. A wheel that it wants newer than the release has
    is left to the resolver, as JAX's nvcc is.
    """
    wheels = dict((release or toolkit_for(cell, build)).wheels)
    for name, specifier in build.declared.items():
        pinned, lowest = exact_pin(specifier), lower_bound(specifier)
        if name in wheels and pinned and cell.cuda == build.cuda:
            wheels[name] = pinned
        elif name in wheels and lowest and not pinned and numbers(wheels[name]) < numbers(lowest):
            del wheels[name]
    return wheels


@lru_cache(maxsize=256)
def library_releases(library: str, cuda: str, platform: Platform) -> dict[str, str]:
    """Map the versions of `cudnn` or `nccl` for a CUDA major, oldest first, to their glibc."""
    rows = load_data("nvidia.json")["libraries"].get(library_name(library, cuda), {})
    return {
        v: row[platform.architecture] for v, row in rows.items() if platform.architecture in row
    }
