"""The checksums that the first release of imagebuild wrote, which are still accepted.

They also covered values from that release's data. Each of those is taken from the locked image,
frozen here, or tried in every form that it can have had. Never change what is hashed here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Final

from imagebuild.addons import Addon, addons_of
from imagebuild.compat.bases import describe_base
from imagebuild.compat.builds import releases
from imagebuild.compat.gpus import find_gpu
from imagebuild.compat.judge import Judgement
from imagebuild.compat.libraries import CUDNN, NCCL, select_library
from imagebuild.compat.toolkits import cuda_pins, releases_of, toolkits
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build
from imagebuild.frameworks.nvidia import library_name
from imagebuild.lock.inputs import checksum, compiler_specs, is_built_in, source_inputs
from imagebuild.model.cell import Cell
from imagebuild.model.content import Content, SourcePackage
from imagebuild.model.locked import Inputs, LockedImage, Stack
from imagebuild.model.versions import numbers

_FETCH_TOOLS: Final = ("py-rattler>=0.30,<0.31", "uv>=0.13,<0.14")
_ASSUMED_GLIBC: Final = "2.34"  # of a base that the data lacked
_UNDECLARED: Final = ((), ("setuptools",), ("setuptools<70",))
# The first cuDNN that a GPU cannot use, by the lowest and highest compute capability.
_CUDNN_LIMITS: Final = (((3, 5), (3, 7), "9.0"), ((5, 0), (7, 2), "9.11"))
_MATH: Final = ("cublas", "cufft", "curand", "cuda-nvrtc", "cuda-runtime")
# CUDA's libraries that each framework was given, whether it declared them or not.
_COMPONENTS: Final[Mapping[str, tuple[str, ...]]] = {
    "jax": ("cuda-nvrtc",),
    "onnxruntime": _MATH,
    "paddle": (*_MATH, "cusolver", "cusparse", "cuda-cupti", "nvtx"),
    "tensorflow": (*_MATH, "cusolver", "cusparse", "cuda-cupti", "cuda-nvcc"),
}
_ADDON_PACKAGES: Final[Mapping[str, Content]] = {
    "apex": Content(),
    "deepspeed": Content(
        sources=(SourcePackage("deepspeed", cuda=False, env=(("DS_BUILD_OPS", "0"),)),)
    ),
    "devel": Content(),
    "jupyter": Content(pip=("jupyterlab",)),
    "openmpi": Content(pip=("mpi4py>=4.1",)),
    "spark": Content(sources=(SourcePackage("pyspark", cuda=False),)),
}


def same_legacy_inputs(
    locked: Inputs, judgement: Judgement, image: LockedImage | None, folder: Path
) -> bool:
    """Return True if the first release can have written these checksums for the cell as it is."""
    cell = judgement.cell
    content = sum(map(_addon_packages, addons_of(cell)), Content()) + cell.content
    axes = (cell.framework, cell.version, cell.cuda, cell.cudnn, cell.nccl)
    pip, sources = sorted(content.pip), source_inputs(content.sources, folder)
    systems = [(cell.platform, g) for g in (describe_base(cell.base).glibc, _ASSUMED_GLIBC)]
    return any(
        locked.packages == checksum((system, cell.base, _FETCH_TOOLS), axes, facts, pip, sources)
        for system in systems
        if locked.compiler == checksum(system, compiler_specs(cell))
        for facts in _possible_facts(judgement, image)
    )


def _addon_packages(addon: Addon) -> Content:
    """Return what the add-on installed then. Git commits are today's, as in the new checksum."""
    if not is_built_in(addon) or addon.name not in _ADDON_PACKAGES:
        return addon.content
    commits = tuple(source for source in addon.content.sources if source.commit)
    return _ADDON_PACKAGES[addon.name] + Content(sources=commits)


def _possible_facts(judgement: Judgement, image: LockedImage | None) -> Iterator[object]:
    """Yield what was hashed if the data lacked the release, then each form if it had it."""
    cell = judgement.cell
    hardware = sorted(cell.targets.gpus), cell.targets.driver
    yield hardware, sorted(cell.allow), cell.addons, cell.required
    if image is None or (build := _locked_build(judgement, image)) is None:
        return
    stack, platform = image.stack, cell.platform
    described = (build.source, stack.variant, stack.linked_in, str(stack.gpu_code))
    patches = [toolkits(platform)[release] for release in releases_of(cell.cuda, platform)]
    pins = [*(cuda_pins(cell, build, patch) for patch in patches), None]
    yield from product(
        [described], _possible_requirements(build), pins, [_bounds(cell, build, stack)]
    )


def _locked_build(judgement: Judgement, image: LockedImage) -> Build | None:
    """Return the build that the image has, even if the data now chooses another."""
    cell, sources = judgement.cell, {wheel.source for wheel in image.wheels}
    for build in (judgement.build, *releases(cell.framework).get(cell.version, ())):
        usable = build and build.platform is cell.platform and build.source in sources
        if build and usable and build.cuda == image.stack.variant:
            return build
    return judgement.build


def _possible_requirements(build: Build) -> Iterator[tuple[str, ...]]:
    """Yield the build's requirements without the packages and NumPy bounds added since."""
    framework, bounds = FRAMEWORKS[build.framework], build.numpy.split(",")
    components = set(framework.components) - set(_COMPONENTS.get(build.framework, ()))
    added = {library_name(each, build.cuda) for each in components} - build.declared.keys()
    for undeclared, count in product(_UNDECLARED, range(len(bounds) + 1)):
        earlier = replace(build, undeclared=undeclared, numpy=",".join(bounds[:count]))
        yield tuple(line for line in framework.requirements(earlier) if line not in added)


def _bounds(cell: Cell, build: Build, stack: Stack) -> tuple[str, str, str]:
    """Return the specifiers of cuDNN and NCCL, and the lowest driver."""
    gpus = [find_gpu(name).capability for name in cell.targets.gpus]
    limits = (limit for low, high, limit in _CUDNN_LIMITS if any(low <= g <= high for g in gpus))
    major = str(numbers(cell.cuda)[0])
    cudnn = select_library(CUDNN, cell.cudnn, build, major, cell.platform, next(limits, ""))
    nccl = select_library(NCCL, cell.nccl, build, major, cell.platform, "")
    return cudnn.specifier, nccl.specifier, stack.lowest_driver
