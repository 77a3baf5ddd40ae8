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
    release: str  # 12.8.1
    wheels: Mapping[str, str]  # name to version
    glibc: str


def is_nvidia_library(name: str) -> bool:
    """Whether a wheel, by its normalised name, is one of CUDA's libraries or their like."""
    return library_of(name) is not None


@cache
def toolkits(platform: Platform) -> dict[str, Toolkit]:
    """Every release that has wheels for the platform, oldest first."""
    rows = load_data("nvidia.json")["toolkits"] | load_data("cuda.toml")["toolkits"]
    return {
        release: Toolkit(release, rows[release]["wheels"], glibc)
        for release in sorted(rows, key=numbers)
        if (glibc := rows[release]["glibc"].get(platform.architecture))
    }


def releases_of(minor: str, platform: Platform = Platform.AMD64) -> tuple[str, ...]:
    """The patch releases of a minor, oldest first."""
    return tuple(release for release in toolkits(platform) if starts_with(release, minor))


@lru_cache(maxsize=256)
def find_toolkit(cuda: str, platform: Platform) -> Toolkit | None:
    """For a bare minor, the one patch release that all cells share: PyTorch's, or the newest."""
    releases, minor = releases_of(cuda, platform), cuda_release(cuda)
    if not releases:
        return None
    shared = minor.shared if minor and minor.shared in releases else None
    return toolkits(platform)[shared or releases[-1]]


def toolkit(cuda: str, platform: Platform = Platform.AMD64) -> Toolkit:
    found = find_toolkit(cuda, platform)
    if found is None:
        raise FailedError(
            f"No wheels of CUDA {cuda} are known for {platform}.",
            "Choose another CUDA, or upgrade imagebuild if this one is new.",
        )
    return found


def toolkit_for(cell: Cell, build: Build) -> Toolkit:
    """The shared release, unless the build pins another of the same minor."""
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
    """The version of each of CUDA's wheels in this cell, should the image need that wheel.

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
    """The wheels of `cudnn` or `nccl` for this CUDA major, oldest first, each to its glibc."""
    rows = load_data("nvidia.json")["libraries"].get(library_name(library, cuda), {})
    return {
        v: row[platform.architecture] for v, row in rows.items() if platform.architecture in row
    }
