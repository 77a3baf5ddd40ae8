"""The checksums of what a cell is resolved from. Nothing here depends on the network or the host.

The `packages` checksum has two halves. The first covers what the matrix says about the cell, so an
upgrade of imagebuild leaves it alone. The second covers what that came to when the lock was
written. It only serves to excuse an edit that changes nothing, such as one more target GPU.

The first release's checksums are still accepted. They also covered values from its data, each of
which is taken from the locked image, frozen here, or tried in every form that it can have had.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Final

from imagebuild.addons import ADDONS, Addon, addons_of, content_of, needs_nvcc
from imagebuild.compat.bases import compiler_for, describe_base
from imagebuild.compat.builds import releases
from imagebuild.compat.cuda import cuda_pins, releases_of, toolkits
from imagebuild.compat.gpus import find_gpu
from imagebuild.compat.judge import Judgement
from imagebuild.compat.rules import CUDNN, NCCL, select_library
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build, library_name
from imagebuild.lock.source_metadata import folder_files
from imagebuild.model.cell import Cell, Content, SourcePackage
from imagebuild.model.dependencies import DirectReference, ReferenceKind
from imagebuild.model.locked import Inputs, LockedImage
from imagebuild.model.stack import Stack
from imagebuild.model.versions import numbers
from imagebuild.site.files import file_digest

_HALF: Final = 8  # of a checksum's 16 digits

# What the first release hashed. Never change these, or `same_legacy_inputs`.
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


def inputs_of(judgement: Judgement, folder: Path) -> Inputs:
    """Return a cell's checksums. Those of Python and nvcc let cells share their conda packages."""
    cell, content = judgement.cell, content_of(judgement.cell)
    axes = (cell.framework, cell.version, cell.cuda, cell.cudnn, cell.nccl, cell.python)
    stated = checksum(axes, cell.platform, cell.base, _stated_in_matrix(cell, folder))
    effect = checksum(
        (axes, cell.platform, cell.base),
        (judgement.cudnn_specifier, compiler_specs(cell)),
        (sorted(content.pip), source_inputs(content.sources, folder)),
        # The wheels of packages are judged against the targets, and the framework is not.
        *([sorted(cell.targets.gpus), sorted(cell.allow)] if content.pip else []),
        *_later_inputs(cell, content, folder),
    )
    return Inputs(
        python=conda_checksum(cell, prefix_specs(cell)),
        compiler=conda_checksum(cell, compiler_specs(cell)),
        packages=stated[:_HALF] + effect[:_HALF],
    )


def same_inputs(locked: Inputs, wanted: Inputs, judgement: Judgement) -> bool:
    """Return True if the cell is unedited, or its edits cannot change what is resolved.

    A release that the data lacks is judged while it is locked, so there any edit may matter.
    """
    if locked.packages[:_HALF] == wanted.packages[:_HALF]:
        return True
    return judgement.build is not None and locked.packages[_HALF:] == wanted.packages[_HALF:]


def python_specs(cell: Cell) -> tuple[str, ...]:
    """Return the conda specs of the cell's Python: CPython, and neither free-threaded nor debug."""
    return (f'python[version="{cell.python}.*", build="^.*_(cpython|cp3[0-9]+)$"]',)


def prefix_specs(cell: Cell) -> tuple[str, ...]:
    """Return all that decides the conda packages in the prefix of the cell's Python."""
    steering = content_of(cell).dependencies
    own = (*steering.conda, *steering.environment)
    return (*python_specs(cell), *((*own, cell.cuda, *steering.excluded) if own else ()))


def conda_checksum(cell: Cell, specs: tuple[str, ...]) -> str:
    """Return a checksum that is equal among cells that can share these conda packages."""
    return checksum((cell.platform, describe_base(cell.base).glibc), specs)


def compiler_specs(cell: Cell) -> tuple[str, ...]:
    """Return the conda specs of the cell's nvcc: none if it needs none, or if its base has it."""
    return compiler_for(cell).conda_specs if needs_nvcc(cell) else ()


def is_built_in(addon: Addon) -> bool:
    """Return True if imagebuild defines the add-on, and False if the user's matrix does."""
    return ADDONS.get(addon.name) == addon


def source_inputs(sources: Iterable[SourcePackage], folder: Path) -> list[object]:
    """Return what the pins of source packages depend on: not a Git address, nor a folder's code."""
    return [
        (s.name, s.specifier, s.commit, folder_files(folder / s.path) if s.path else None)
        for s in sources
    ]


def references_of(cell: Cell) -> tuple[DirectReference, ...]:
    """Return the packages that a cell names by their place, its project among them."""
    references, project = content_of(cell).dependencies.references, cell.project
    if project and project.install and project.path not in (each.location for each in references):
        return (*references, DirectReference(ReferenceKind.FOLDER, project.path))
    return references


def checksum(*values: object) -> str:
    """Return 16 hexadecimal digits that stand for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _stated_in_matrix(cell: Cell, folder: Path) -> object:
    addons = addons_of(cell)
    own = [addon for addon in addons if not is_built_in(addon)]
    content = sum((addon.content for addon in own), Content()) + cell.content
    return (
        (sorted(cell.targets.gpus), cell.targets.driver, sorted(cell.allow), cell.required),
        (sorted(content.pip), source_inputs(content.sources, folder)),
        [each.name for each in content.sources if each.cuda],
        [addon.name for addon in own if addon.keeps_nvcc],
        cell.addons,
        # No lock records a commit, so `find_faults` could not see that a built-in one has moved.
        [each.commit for addon in addons for each in addon.content.sources if each.commit],
        *_later_inputs(cell, content, folder),
    )


def _later_inputs(cell: Cell, content: Content, folder: Path) -> list[object]:
    """Return the values of keys that the first release lacked, and nothing if none is used."""
    steering = replace(content.dependencies, references=())
    places = [each.url for each in steering.indexes if "://" not in each.url]
    values = {
        "excused": sorted(content.excused),
        **asdict(steering),
        "references": [_reference_inputs(each, folder) for each in references_of(cell)],
        "files": [sorted(map(_file_inputs, (folder / each).glob("*.*"))) for each in places],
    }
    return [item for item in values.items() if item[1]]


def _reference_inputs(reference: DirectReference, folder: Path) -> object:
    """Return a reference, with a folder's metadata or a file's hash if it is a local one."""
    stated = {key: value for key, value in asdict(reference).items() if value}
    if reference.kind is ReferenceKind.FOLDER:
        return stated, folder_files(folder / reference.location / reference.subdirectory)
    if reference.is_local:
        return stated, _file_inputs(folder / reference.location)
    return stated | {"location": reference.location.removeprefix(folder.as_uri())}


def _file_inputs(path: Path) -> tuple[str, str]:
    return path.name, file_digest(path) if path.is_file() else ""


def same_legacy_inputs(
    locked: Inputs, judgement: Judgement, image: LockedImage | None, folder: Path
) -> bool:
    """Return True if the first release can have written these checksums for the cell as it is."""
    cell = judgement.cell
    content = sum(map(_addon_packages, addons_of(cell)), Content()) + cell.content
    if _later_inputs(cell, content, folder):
        return False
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
