"""Chooses NVIDIA's forward-compatibility driver, with which a newer CUDA runs on an older host."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from imagebuild.compat.bases import describe_base
from imagebuild.compat.cuda import branch, cuda_release, driver_reaches, lowest_driver
from imagebuild.compat.datafiles import load_data
from imagebuild.compat.gpus import find_gpu, is_data_centre
from imagebuild.model.cell import Cell
from imagebuild.model.finding import Cause
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.model.stack import ForwardDriver, Platform

PACKAGE = "cuda-compat-impl"


@dataclass(frozen=True)
class ForwardPackage:
    """One release of the driver on conda-forge."""

    version: str
    serves: Sequence[int]  # branches of the kernel's driver
    build: str
    size: int
    sha256: str
    source: str

    @property
    def file(self) -> LockedFile:
        """Its file, as a lock pins it."""
        filename = f"{Platform.AMD64.conda_subdir}/{PACKAGE}-{self.version}-{self.build}.conda"
        return LockedFile(PACKAGE, self.version, filename, self.sha256, self.size, CONDA_FORGE)


@cache
def forward_packages() -> dict[str, ForwardPackage]:
    """Return the releases by version, oldest first."""
    rows = load_data("cuda.toml")["forward_drivers"]
    return {row["version"]: ForwardPackage(**row) for row in rows}


def forward_driver_for(cell: Cell) -> ForwardDriver | None:
    """Return the driver that a cell's image carries, if its targets need one and can use one."""
    if cell.own_base:
        return cell.own_base.claims.stack.forward_driver
    driver, gpus = cell.targets.driver, cell.targets.gpus
    if not (driver and gpus) or driver_reaches(driver, floor := lowest_driver(cell.cuda)):
        return None
    if cell.platform is not Platform.AMD64 or Cause.DRIVER_TOO_OLD in cell.allow:
        return None
    # NVIDIA's own images have such a driver, and their own rules on hosts.
    if describe_base(cell.base).cuda or not all(is_data_centre(find_gpu(name)) for name in gpus):
        return None
    package = _best_package(cell.cuda, driver)
    if package is None:
        return None
    needing = [str(each) for each in package.serves if not driver_reaches(str(each), floor)]
    return ForwardDriver(package.version, tuple(needing))


def forward_files(cell: Cell) -> tuple[LockedFile, ...]:
    """Return the package of the driver that a cell's image adds, if it adds one."""
    forward = forward_driver_for(cell)
    if forward is None or cell.own_base:
        return ()
    return (forward_packages()[forward.version].file,)


def _best_package(cuda: str, driver: str) -> ForwardPackage | None:
    """Return the oldest that has all of this CUDA's calls, or else the newest that runs it.

    An older one serves more hosts.
    """
    release = cuda_release(cuda)
    best = None
    for package in forward_packages().values():
        runs_cuda = driver_reaches(package.version, lowest_driver(cuda))
        if runs_cuda and int(branch(driver)) in package.serves:
            best = package
            if release and not release.is_newer_than(package.version):
                break
    return best
