"""CUDA's releases: the drivers and GPU architectures of each, and NVIDIA's wheels for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from imagebuild.compat.builds import TOOLKIT, exact_pin, lower_bound
from imagebuild.compat.datafiles import load_data
from imagebuild.frameworks.framework import Build, library_name
from imagebuild.model.cell import Cell
from imagebuild.model.errors import FailedError
from imagebuild.model.stack import Platform
from imagebuild.model.versions import minor_of, numbers, starts_with


@dataclass(frozen=True)
class CudaRelease:
    """A minor release of CUDA, with the drivers and the gcc that it works with."""

    minor: str
    driver: str  # the one released with it
    floor: str  # the lowest driver that can serve it
    gcc: int  # the highest major that its nvcc accepts
    source: str
    let_in: list[int] | None = None  # older driver branches that nvidia/cuda images start under
    shared: str | None = None  # the patch release that cells share, if not the newest
    unconfirmed: Sequence[str] = ()

    def is_newer_than(self, driver: str) -> bool:
        """Return True if the driver is of an earlier branch than the one released with it."""
        return not driver_reaches(driver, branch(self.driver))


@dataclass(frozen=True)
class Architecture:
    """A compute capability, with the CUDA, driver and cuDNN releases that support it."""

    capability: str
    first: str  # the first and the last toolkit that can compile for it
    source: str
    last: str | None = None
    last_driver: int | None = None
    cudnn_from: str | None = None
    cudnn_before: str | None = None
    jetson: bool = False


@cache
def cuda_releases() -> dict[str, CudaRelease]:
    """Return CUDA's releases by minor, oldest first."""
    return {row["minor"]: CudaRelease(**row) for row in load_data("cuda.toml")["releases"]}


@cache
def architectures() -> dict[tuple[int, ...], Architecture]:
    """Return the GPU architectures by compute capability."""
    rows = load_data("cuda.toml")["architectures"]
    return {numbers(row["capability"]): Architecture(**row) for row in rows}


def cuda_release(cuda: str) -> CudaRelease | None:
    """Return the release of a CUDA's minor, or None if the data lacks it."""
    return cuda_releases().get(minor_of(cuda))


@lru_cache(maxsize=256)
def lowest_driver(cuda: str) -> str:
    """Return the lowest driver for a CUDA minor, else for its major, or "" if that is unknown."""
    same_major = [r for r in cuda_releases().values() if numbers(r.minor)[:1] == numbers(cuda)[:1]]
    release = cuda_release(cuda) or next(reversed(same_major), None)
    if not release:
        return ""
    return release.floor


def driver_reaches(driver: str, needed: str) -> bool:
    """Return True if the driver is new enough. A bare branch, such as 535, counts as its newest."""
    have = numbers(driver)
    return have >= numbers(needed)[: len(have)]


def branch(driver: str) -> str:
    """Return a driver's branch: 535 for 535.104.05."""
    return driver.partition(".")[0]


def newest_cuda_for(driver: str) -> str | None:
    """Return the newest CUDA minor that the driver serves, in minor-version mode if need be."""
    served = [r.minor for r in cuda_releases().values() if driver_reaches(driver, r.floor)]
    if not served:
        return None
    return served[-1]


@dataclass(frozen=True)
class Toolkit:
    """One patch release of CUDA: its wheels, and the glibc that they need."""

    release: str  # 12.8.1
    wheels: Mapping[str, str]  # name to version
    glibc: str


@cache
def toolkits(platform: Platform) -> dict[str, Toolkit]:
    """Return every release that has wheels for the platform, oldest first."""
    rows = load_data("nvidia.json")["toolkits"] | load_data("cuda.toml")["toolkits"]
    by_release = {}
    for release in sorted(rows, key=numbers):
        if glibc := rows[release]["glibc"].get(platform.architecture):
            by_release[release] = Toolkit(release, rows[release]["wheels"], glibc)
    return by_release


def releases_of(minor: str, platform: Platform = Platform.AMD64) -> tuple[str, ...]:
    """Return the patch releases of a minor, oldest first."""
    return tuple(release for release in toolkits(platform) if starts_with(release, minor))


@lru_cache(maxsize=256)
def find_toolkit(cuda: str, platform: Platform) -> Toolkit | None:
    """Return a CUDA release, or None. A bare minor is PyTorch's patch release, or the newest."""
    releases = releases_of(cuda, platform)
    minor = cuda_release(cuda)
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
        pinned = exact_pin(specifier)
        lowest = lower_bound(specifier)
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
