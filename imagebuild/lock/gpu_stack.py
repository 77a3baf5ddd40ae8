"""Resolving the framework and NVIDIA's libraries, before the user's packages have any say."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet

from imagebuild.compat.compilers import header_wheels
from imagebuild.compat.judgement import Judgement
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.build import Build
from imagebuild.frameworks.nvidia import library_name
from imagebuild.lock.request import Request, Resolution, UnsolvableError
from imagebuild.lock.resolver import Resolver
from imagebuild.lock.system import System
from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.locked import PYPI


def resolve_gpu_stack(
    judgement: Judgement,
    build: Build,
    pins: Mapping[str, str],
    system: System,
    preferred: Sequence[tuple[str, str]],
    resolver: Resolver,
) -> tuple[Request, Resolution]:
    """`pins` are CUDA's wheels. Only a range that had to give way becomes an override."""
    cell, framework = judgement.cell, FRAMEWORKS[build.framework]
    cudnn, nccl = library_name("cudnn", cell.cuda), library_name("nccl", cell.cuda)
    named = [name for name, axis in ((cudnn, cell.cudnn), (nccl, cell.nccl)) if axis != AUTO]
    request, resolution = resolver.settle(
        Request(
            system,
            requirements=(*framework.requirements(build), *named, *header_wheels(cell), "pip"),
            preferred=(*(pin for pin in preferred if pin[0] not in pins), *pins.items()),
            vendor=build.source,
            from_vendor=() if build.source == PYPI else (framework.project, *framework.companions),
            only_wheels=(*framework.distributions(build), *framework.companions),
        )
    )
    for wanted in (
        {cudnn: judgement.cudnn_specifier},
        {nccl: judgement.nccl_specifier},
        {} if keeps_own_cuda(cell, build) else {name: f"=={pins[name]}" for name in pins},
    ):
        while wrong := _unmet(wanted, resolution):
            request, resolution = _enforce(wrong, request, resolver)
    return request, resolution


def keeps_own_cuda(cell: Cell, build: Build) -> bool:
    """The data lacks the pins of a vendor's build, and on its own minor they stand."""
    return build.source != PYPI and cell.cuda == build.cuda


def _unmet(wanted: Mapping[str, str], resolution: Resolution) -> tuple[str, ...]:
    return tuple(
        name + specifier
        for name, specifier in wanted.items()
        if name in resolution
        and not SpecifierSet(specifier).contains(resolution[name].version, prereleases=True)
    )


def _enforce(
    wrong: tuple[str, ...], request: Request, resolver: Resolver
) -> tuple[Request, Resolution]:
    try:
        return resolver.settle(replace(request, constraints=request.constraints + wrong))
    except UnsolvableError:
        return resolver.settle(replace(request, overrides=request.overrides + wrong))
