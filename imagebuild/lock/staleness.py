"""Why a lock is stale: the matrix has changed, or today's data finds a fault in a locked image.

A fault is something wrong with the image. That resolving it today would give other pins is none.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from imagebuild.addons import addons_of, content_of
from imagebuild.compat.bases import describe_base, header_wheels
from imagebuild.compat.builds import notes_on
from imagebuild.compat.gpus import find_gpu
from imagebuild.compat.judge import Judgement, cudnn_limit
from imagebuild.fetch.names import version_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build, library_name
from imagebuild.lock import format1
from imagebuild.lock.lockfile import package_names
from imagebuild.lock.unmet_needs import need_faults
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.dependencies import ReferenceKind
from imagebuild.model.finding import Cause
from imagebuild.model.locked import LOCK_FORMAT, Inputs, Lock, LockedImage
from imagebuild.model.versions import numbers
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.code_needs import setuptools_for_folder
from imagebuild.projects.packages.pyproject import read_sources
from imagebuild.resolve import checksums
from imagebuild.resolve.request import OLDEST_GLIBC_MINOR, TargetSystem, name_of
from imagebuild.resolve.source_metadata import folder_files, read_source_metadata

_ARCHIVES = (".whl", ".tar.gz", ".zip")


def stale_cells(lock: Lock, plan: Plan, inputs: Mapping[str, Inputs]) -> dict[str, str]:
    """Return the reason for each stale cell, by id. `inputs` are those of the plan's images."""
    refused = {each.cell.id: each for each in plan.dropped}
    reasons: dict[str, str | None] = {}
    for id_ in lock.inputs:
        if id_ in inputs:
            continue
        each = refused.get(id_)
        if each is None or _changed_inputs(each, lock, None, plan.folder):
            reasons[id_] = "is no longer in the matrix"
        elif id_ in lock.images:  # else its wheels refused it before the data did
            reasons[id_] = f"is now refused: {each.errors[0].message}"

    @cache
    def setuptools_for(project: str) -> str:
        return setuptools_for_folder(plan.folder / project, plan.folder)

    for each in plan.images:
        id_ = each.cell.id
        reasons[id_] = _why_stale(each, lock, inputs[id_], plan.folder, setuptools_for)
    return {id_: reason for id_, reason in reasons.items() if reason}


def find_faults(judgement: Judgement, image: LockedImage) -> list[str]:
    """Return what today's data finds wrong with a locked image, as phrases that follow its id.

    Every check here must be one that `lock_image` guarantees, or a new lock would be stale.
    """
    cell = judgement.cell
    build = judgement.build
    driver = image.stack.lowest_driver
    faults: list[str] = []
    if image.own_base:  # no lock can change the stack, so its faults are for the base's to find
        return faults
    if build:
        faults += _build_faults(build, image)
    faults += _package_faults(judgement, image)
    faults += _cudnn_faults(judgement, image)
    faults += _glibc_faults(cell, image)
    if checksums.compiler_specs(cell) and not image.compiler:
        faults.append("lacks nvcc")
    if driver and judgement.lowest_driver not in ("", driver):
        faults.append(f"records {driver} as its lowest driver, not {judgement.lowest_driver}")
    return list(dict.fromkeys(faults))


def _why_stale(
    judgement: Judgement,
    lock: Lock,
    wanted: Inputs,
    folder: Path,
    setuptools_for: Callable[[str], str],
) -> str | None:
    id_ = judgement.cell.id
    if id_ not in lock.inputs:
        return "is not locked"
    if parts := _changed_inputs(judgement, lock, wanted, folder):
        return f"has other inputs for its {' and '.join(parts)}"
    if id_ in lock.images:
        cell = judgement.cell
        image = lock.images[id_]
        faults = find_faults(judgement, image)
        faults += need_faults(
            cell, image, setuptools_for(cell.project.path) if cell.project else ""
        )
        try:
            faults += _folder_faults(cell, image, folder)
            if lock.inputs[id_].format != LOCK_FORMAT:
                faults += format1.misread(cell, image, folder)
        except ValueError as error:
            faults.append(f"has a source package that cannot be used: {error}")
        return "; ".join(dict.fromkeys(faults))
    if judgement.build:
        return "was dropped, and the data now accepts it"
    return None


def _changed_inputs(
    judgement: Judgement, lock: Lock, wanted: Inputs | None, folder: Path
) -> list[str]:
    """Return the names of the checksums that an edit of the matrix has changed."""
    locked = lock.inputs[judgement.cell.id]
    if locked.format != LOCK_FORMAT:
        judgement = replace(judgement, cell=format1.as_in_format1(judgement.cell, folder))
    if locked.format != LOCK_FORMAT or wanted is None:
        wanted = checksums.inputs_of(judgement, folder)
    if checksums.same_inputs(locked, wanted, judgement):
        return []
    parts = ("python", "compiler", "packages")
    return [part for part in parts if getattr(wanted, part) != getattr(locked, part)]


def _folder_faults(cell: Cell, image: LockedImage, folder: Path) -> Iterator[str]:
    """Check the packages that are built from folders, not all of which a checksum covers."""
    system = TargetSystem.of(cell, image.stack.python)
    present = {*package_names(image), *dict(image.left_out)}
    packages = [source.package for source in image.sources if source.package.path]
    paths = [package.path or "" for package in packages]
    for file in (*image.wheels, *(source.archive for source in image.sources)):
        if file and file.address.startswith("file:"):
            paths.append(os.path.relpath(unquote(urlsplit(file.address).path), folder))
    # A lock must not carry the host's other files into an image.
    if outside := {path for path in paths if path.split("/")[0] == ".."}:
        places, indexes = _named_places(cell, folder)
        for path in sorted(outside - places):
            if posixpath.dirname(path) not in indexes or not path.endswith(_ARCHIVES):
                yield f"takes {path}, which its project does not name"
                return
    for package in packages:
        files = folder_files(folder / (package.path or "") / package.subdirectory)
        for needed in system.needed(read_source_metadata(files).requires or ()):
            name = name_of(needed.name)
            if name not in present and not library_of(name):
                yield f"lacks {name}, which {package.name} needs"


def _named_places(cell: Cell, folder: Path) -> tuple[set[str], set[str]]:
    """Return the places of the packages and of the indexes that a cell or its projects name."""
    content = content_of(cell)
    steering = replace(content.dependencies, references=checksums.references_of(cell))
    homes = [each.location for each in steering.references if each.kind is ReferenceKind.FOLDER]
    for home in (*homes, *(each.path for each in content.sources if each.path)):
        extras = read_source_metadata(folder_files(folder / home)).extras or ()
        steering += read_sources(home, folder, extras).dependencies
    places = {each.location for each in steering.references}
    for pin in steering.kept:
        places.update(file.location for file in pin.files)
    indexes = (*steering.indexes, *(pin.index for pin in steering.kept if pin.index))
    return places, {each.url for each in indexes}


def _build_faults(build: Build, image: LockedImage) -> Iterator[str]:
    stack = image.stack
    project = FRAMEWORKS[build.framework].project
    source = next((wheel.source for wheel in image.wheels if wheel.name == project), build.source)
    # An image without GPU code may have been judged from metadata, which gives a rough variant.
    parts = 2 if stack.gpu_code else 1
    if source != build.source or numbers(stack.variant)[:parts] != numbers(build.cuda)[:parts]:
        yield (
            f"has the build for CUDA {stack.variant} from {source}, not that for {build.cuda}"
            f" from {build.source}"
        )
    elif stack.gpu_code and build.gpu_code:
        if str(stack.gpu_code) != str(build.gpu_code):
            yield f"records the GPU code {stack.gpu_code}, not {build.gpu_code}"
        if wrong := sorted({*stack.linked_in} ^ {*build.linked_in}):
            yield f"records wrongly whether its build has its own {' and '.join(wrong)}"


def _package_faults(judgement: Judgement, image: LockedImage) -> Iterator[str]:
    cell = judgement.cell
    versions = {wheel.name: wheel.version for wheel in image.wheels}
    versions |= {source.package.name: source.version for source in image.sources}
    # The version of a commit or of a folder is the user's choice, and may not be known.
    trees = {source.package.name for source in image.sources if source.archive is None}
    system = TargetSystem.of(cell, image.stack.python)
    for requirement in filter(system.needs, map(Requirement, _requirements(judgement, image))):
        name = canonicalize_name(requirement.name)
        specifier = requirement.specifier
        if name in dict(image.left_out):
            continue
        if name not in versions:
            yield f"lacks {name}{specifier}"
        elif name not in (*image.overrides, *trees) and not _allows(specifier, versions[name]):
            yield f"has {name} {versions[name]}, and needs {name}{specifier}"
    declared = {source.name: source for source in content_of(cell).sources}
    # The lock itself holds the place of a reference, and its checksum covers that.
    trees -= {s.package.name for s in image.sources if s.package.git or s.package.path}
    for tree in sorted(trees ^ {each.name for each in declared.values() if each.git or each.path}):
        yield f"does not take {tree} from the source that the cell names"


def _requirements(judgement: Judgement, image: LockedImage) -> Iterator[str]:
    """Yield what imagebuild itself asks for. The checksum covers what the user asks for."""
    cell = judgement.cell
    build = judgement.build
    if build:
        yield from FRAMEWORKS[build.framework].requirements(build)
    else:
        yield from notes_on(cell.framework, cell.version, image.stack.variant).get("requires", ())
    yield from header_wheels(cell)
    for addon in filter(checksums.is_built_in, addons_of(cell)):
        yield from addon.content.pip
        declared = {source.name: source for source in content_of(cell).sources}  # the user's wins
        yield from (s.name + s.specifier for s in addon.content.sources if declared[s.name] == s)


def _cudnn_faults(judgement: Judgement, image: LockedImage) -> Iterator[str]:
    cell = judgement.cell
    specifier = judgement.cudnn_specifier
    name = library_name("cudnn", cell.cuda)
    if judgement.build is None and cell.cudnn == AUTO:
        # With no build to ask, only a cuDNN that the rules would refuse is surely wrong.
        limit = cudnn_limit(tuple(gpu for gpu in cell.targets.gpus if find_gpu(gpu).confirmed))
        specifier = f"<{limit}" if limit and Cause.GPU_ARCH_UNSUPPORTED not in cell.allow else ""
    for wheel in image.wheels:
        if wheel.name == name and not _allows(SpecifierSet(specifier), wheel.version):
            yield f"has cuDNN {wheel.version}, and its target GPUs need {specifier}"


def _glibc_faults(cell: Cell, image: LockedImage) -> Iterator[str]:
    glibc = describe_base(cell.system_base).glibc
    if Cause.GLIBC_TOO_OLD in cell.allow:
        return
    for wheel in image.wheels:
        tags = wheel.filename.removesuffix(".whl").rpartition("-")[2].split(".")
        minors = []
        for tag in tags:
            match = re.match(r"manylinux_2_(\d{1,3})_", tag)
            minors.append(int(match[1]) if match else 0)
        if min(minors) > max(numbers(glibc)[1], OLDEST_GLIBC_MINOR):
            yield f"has {wheel.name} for glibc 2.{min(minors)}, and its base has {glibc}"
            return


def _allows(specifier: SpecifierSet, version: str) -> bool:
    """Return True if the version is within the specifier. A lock may hold any text as a version."""
    parsed = version_of(version)
    return parsed is not None and specifier.contains(parsed, prereleases=True)
