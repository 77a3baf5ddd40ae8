"""The settings under which CUDA extensions compile in an image."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from imagebuild.addons import keeps_nvcc, needs_nvcc
from imagebuild.compat.compilers import compiler_for, nvcc_targets
from imagebuild.compat.gpus import find_gpu
from imagebuild.model.cell import Cell
from imagebuild.model.layout import CUDA_HOME
from imagebuild.model.locked import LockedImage
from imagebuild.model.versions import minor_of, numbers

_BASE_CUDA_HOME = "/usr/local/cuda"


@dataclass(frozen=True)
class CompilerSettings:
    kept: bool = False  # in the final image, not only in builder stages
    system_packages: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    # TORCH_CUDA_ARCH_LIST. It is no part of `environment`, since it would overrule a real GPU.
    torch_targets: str = ""


def compiler_settings(cell: Cell, locked: LockedImage) -> CompilerSettings:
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
    """Those of the target GPUs, or else those that the framework has code for."""
    targeted = {find_gpu(name).capability for name in cell.targets.gpus}
    return targeted or {divmod(numbers(t)[0], 10) for t in locked.stack.gpu_code.sass}
