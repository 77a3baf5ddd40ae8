"""The system packages of an image, and the settings under which it compiles CUDA code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from imagebuild.addons import addons_of, content_of, keeps_nvcc, needs_nvcc
from imagebuild.compat.bases import describe_base
from imagebuild.compat.compilers import compiler_for, nvcc_targets
from imagebuild.compat.gpus import find_gpu
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import DEFAULT_BASE, Cell
from imagebuild.model.layout import CUDA_HOME
from imagebuild.model.locked import LockedImage
from imagebuild.model.versions import minor_of, numbers

_PYTHON_3_10 = (2, 35)  # the glibc of the first distributions that have it
_SHARED = {
    "apt": ("ca-certificates", "g++", "ibverbs-providers", "libgomp1", "libibverbs1", "librdmacm1"),
    "dnf": ("ca-certificates", "findutils", "gcc-c++", "libgomp", "libibverbs", "librdmacm"),
}
_BASE_CUDA_HOME = "/usr/local/cuda"


@dataclass(frozen=True)
class SystemPackages:
    """The system packages of an image, and how to install them on its base."""

    installer: str  # the script
    shared: tuple[str, ...]  # the same for every image on this base
    own: tuple[str, ...]  # this image's
    may_have_user: bool  # the base may leave another user than root in force
    fetch_base: str | None  # where the base itself cannot run the download clients


def system_packages(cell: Cell, compilers: tuple[str, ...]) -> SystemPackages:
    """Return the system packages that the cell's framework, add-ons, compilers and user need."""
    base = describe_base(cell.base)
    family = "apt" if base.package_manager == "apt" else "dnf"
    runs_clients = family == "apt" and (not base.known or numbers(base.glibc) >= _PYTHON_3_10)
    wanted = (
        *FRAMEWORKS[cell.framework].system_packages.get(family, ()),
        *(name for addon in addons_of(cell) for name in addon.system_packages.get(family, ())),
        *compilers,
        *content_of(cell).apt,
    )
    return SystemPackages(
        installer=f"install-{family}.sh",
        shared=_SHARED[family],
        own=tuple(sorted(set(wanted) - set(_SHARED[family]))),
        may_have_user=cell.base != DEFAULT_BASE,
        fetch_base=None if runs_clients else DEFAULT_BASE,
    )


@dataclass(frozen=True)
class CompilerSettings:
    """The packages and variables with which an image compiles CUDA code."""

    kept: bool = False  # in the final image, not only in builder stages
    system_packages: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    # TORCH_CUDA_ARCH_LIST. It is no part of `environment`, since it would overrule a real GPU.
    torch_targets: str = ""


def compiler_settings(cell: Cell, locked: LockedImage) -> CompilerSettings:
    """Return the cell's compiler settings, which are empty if it needs no nvcc."""
    if not needs_nvcc(cell):
        return CompilerSettings()
    compiler = compiler_for(cell)
    environment = {"CUDA_HOME": CUDA_HOME if locked.compiler else _BASE_CUDA_HOME}
    if compiler.system_packages:
        environment |= {"CC": compiler.cc, "CXX": compiler.cxx, "NVCC_CCBIN": compiler.cxx}
    # With no GPU to ask, build tools cannot choose architectures by themselves. PyTorch also
    # refuses those that are newer than the CUDA that it was compiled with.
    oldest = min(minor_of(cell.cuda), locked.stack.variant, key=numbers)
    targets = nvcc_targets(_capabilities(cell, locked), oldest)
    if targets:
        environment["CUDAARCHS"] = ";".join(re.sub(r"\D", "", target) for target in targets)
    return CompilerSettings(
        keeps_nvcc(cell), compiler.system_packages, environment, ";".join(targets)
    )


def _capabilities(cell: Cell, locked: LockedImage) -> set[tuple[int, int]]:
    """Return the compute capabilities of the target GPUs, or else those of the framework."""
    targeted = {find_gpu(name).capability for name in cell.targets.gpus}
    return targeted or {divmod(numbers(t)[0], 10) for t in locked.stack.gpu_code.sass}
