"""Where a cell's nvcc comes from, and which gcc it gets."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from imagebuild.addons import needs_nvcc
from imagebuild.compat.bases import Base, describe_base, devel_base
from imagebuild.compat.cuda import architectures, cuda_release
from imagebuild.compat.datafiles import load_data, within
from imagebuild.compat.gpus import Capability
from imagebuild.compat.messages import unless_confirmed
from imagebuild.frameworks.nvidia import HEADERS_ONLY, library_name
from imagebuild.model.cell import DEFAULT_BASE, Cell, Platform
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.versions import minor_of, numbers

NVCC_PACKAGE = "cuda-nvcc-impl"  # `cuda-nvcc` would bring conda-forge's own gcc
_FIRST_CONDA_NVCC = (12, 0)
_OLDEST_GCC = 9  # the frameworks' headers are C++17


@dataclass(frozen=True)
class Compiler:
    """Where an image's nvcc comes from, and the gcc that goes with it."""

    nvcc: Literal["conda-forge", "base"] | None  # None: no source has it
    gcc: int  # its major
    conda_specs: tuple[str, ...] = ()  # for nvcc; empty when the base has it, in /usr/local/cuda
    system_packages: tuple[str, ...] = ()  # for gcc; empty when the base's default one will do
    cc: str = "gcc"
    cxx: str = "g++"


def compiler_for(cell: Cell) -> Compiler:
    """Return the nvcc and the gcc that the cell would compile with."""
    return _compiler(minor_of(cell.cuda), cell.base)


def header_wheels(cell: Cell) -> tuple[str, ...]:
    """Name the wheels with headers that extensions include, and that conda's nvcc comes without."""
    if needs_nvcc(cell) and compiler_for(cell).conda_specs:
        return tuple(library_name(component, cell.cuda) for component in HEADERS_ONLY)
    return ()


def nvcc_targets(capabilities: Collection[Capability], cuda: str) -> list[str]:
    """Return the targets that serve these GPUs and that this nvcc knows, such as `9.0`.

    A GPU that is newer than the nvcc gets the nearest older target: its machine code within
    one major, and `+PTX` across majors.
    """
    known = [
        capability
        for capability, architecture in architectures().items()
        if within(cuda, architecture.first, architecture.last or "")
        and (capability in capabilities or not architecture.jetson)
    ]
    needs_ptx: dict[tuple[int, ...], bool] = {}
    for wanted in capabilities:
        if nearest := max((each for each in known if each <= wanted), default=None):
            needs_ptx[nearest] = needs_ptx.get(nearest, False) or nearest[0] != wanted[0]
    return [f"{a}.{b}{'+PTX' * needs_ptx[a, b]}" for a, b in sorted(needs_ptx)]


@lru_cache(maxsize=256)
def compiler_findings(cuda: str, platform: Platform, base: str) -> tuple[Finding, ...]:
    """Return what is wrong with the nvcc and the gcc of this CUDA minor on this base."""
    compiler, release, described = _compiler(cuda, base), cuda_release(cuda), describe_base(base)
    found = []
    seen = load_data("nvidia.json")["conda"][NVCC_PACKAGE][platform.architecture]
    if compiler.nvcc is None:
        message = f"This image needs nvcc {cuda}, and conda-forge has none before 12.0."
        remedy = f"Use a base that has it: {devel_base(cuda, platform)}."
        found.append(error(Cause.NO_SOURCE, message, remedy))
    elif compiler.conda_specs and cuda not in seen:
        # The data may come from a mirror that holds only a part of the channel.
        message = f"This image needs nvcc {cuda} for {platform}, which conda-forge may not have."
        remedy = f"If `lock` finds none, use a base that has it: {devel_base(cuda, platform)}."
        found.append(warning(Cause.NO_SOURCE, message, remedy))
    if release and compiler.gcc > release.gcc and described.known:
        message = f"nvcc {cuda} takes gcc {release.gcc} at most, and {base} has {compiler.gcc}."
        remedy = f"Use a base with an older gcc, such as {DEFAULT_BASE}."
        finding = error(Cause.COMPILER_UNSUPPORTED, message, remedy)
        confirmed = described.gcc_confirmed and "gcc" not in release.unconfirmed
        found.append(unless_confirmed(finding, confirmed))
    return tuple(found)


@lru_cache(maxsize=256)
def _compiler(cuda: str, base_name: str) -> Compiler:
    base = describe_base(base_name)
    nvcc: Literal["conda-forge", "base"] | None = None
    if base.has_nvcc and minor_of(base.cuda or "") == cuda:
        nvcc = "base"
    elif numbers(cuda) >= _FIRST_CONDA_NVCC:
        nvcc = "conda-forge"
    specs = (f"{NVCC_PACKAGE}={cuda}",) if nvcc == "conda-forge" else ()
    gcc = _choose_gcc(cuda, base)
    if gcc == base.gcc:
        return Compiler(nvcc, gcc, specs)
    if base.package_manager == "apt":
        return Compiler(nvcc, gcc, specs, (f"g++-{gcc}",), f"gcc-{gcc}", f"g++-{gcc}")
    folder = f"/opt/rh/gcc-toolset-{gcc}/root/usr/bin"
    packages = (f"gcc-toolset-{gcc}-gcc-c++",)
    return Compiler(nvcc, gcc, specs, packages, f"{folder}/gcc", f"{folder}/g++")


def _choose_gcc(cuda: str, base: Base) -> int:
    """Return the base's default gcc if nvcc takes it, else the newest that it takes, if any."""
    release = cuda_release(cuda)
    highest = release.gcc if release else base.gcc
    choices = (base.gcc, *sorted(base.other_gcc, reverse=True))
    return next((gcc for gcc in choices if _OLDEST_GCC <= gcc <= highest), base.gcc)
