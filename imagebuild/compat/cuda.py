"""CUDA's releases, and which of them know which GPU architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from imagebuild.compat.datafiles import load_data
from imagebuild.model.versions import minor_of, numbers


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
    return release.floor if release else ""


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
    return served[-1] if served else None
