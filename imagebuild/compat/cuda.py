"""CUDA's releases, and which of them know which GPU architecture."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from imagebuild.compat.datafiles import load_data
from imagebuild.model.versions import minor_of, numbers


@dataclass(frozen=True)
class CudaRelease:
    minor: str
    driver: str  # the one released with it
    floor: str  # the lowest driver that can serve it
    gcc: int  # the highest major that its nvcc accepts
    source: str
    let_in: list[int] | None = None  # older driver branches that nvidia/cuda images start under
    shared: str | None = None  # the patch release that cells share, if not the newest
    unconfirmed: Sequence[str] = ()

    def is_newer_than(self, driver: str) -> bool:
        """Whether the driver is of an earlier branch than the one released with it."""
        return not driver_reaches(driver, branch(self.driver))


@dataclass(frozen=True)
class Architecture:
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
    return {row["minor"]: CudaRelease(**row) for row in load_data("cuda.toml")["releases"]}


@cache
def architectures() -> dict[tuple[int, ...], Architecture]:
    rows = load_data("cuda.toml")["architectures"]
    return {numbers(row["capability"]): Architecture(**row) for row in rows}


def cuda_release(cuda: str) -> CudaRelease | None:
    return cuda_releases().get(minor_of(cuda))


@lru_cache(maxsize=256)
def lowest_driver(cuda: str) -> str:
    """A minor that the data lacks has its major's floor. Empty for an unknown major."""
    same_major = [r for r in cuda_releases().values() if numbers(r.minor)[:1] == numbers(cuda)[:1]]
    release = cuda_release(cuda) or next(reversed(same_major), None)
    return release.floor if release else ""


def driver_reaches(driver: str, needed: str) -> bool:
    """A driver given as a bare branch, such as 535, is taken to be that branch's newest."""
    have = numbers(driver)
    return have >= numbers(needed)[: len(have)]


def branch(driver: str) -> str:
    return driver.partition(".")[0]


def newest_cuda_for(driver: str) -> str | None:
    """In minor-version mode, if need be."""
    served = [r.minor for r in cuda_releases().values() if driver_reaches(driver, r.floor)]
    return served[-1] if served else None
