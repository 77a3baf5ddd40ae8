"""The checksums of what a cell is resolved from. Nothing here depends on the network or the host.

The `packages` checksum has two halves. The first covers what the matrix says about the cell, so an
upgrade of imagebuild leaves it alone. The second covers what that came to when the lock was
written. It only serves to excuse an edit that changes nothing, such as one more target GPU.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Final

from imagebuild.addons import ADDONS, addons_of, content_of, needs_nvcc
from imagebuild.compat.bases import compiler_for, describe_base
from imagebuild.compat.judge import Judgement
from imagebuild.model.cell import Addon, Cell, Content, SourcePackage
from imagebuild.model.dependencies import DirectReference, PackageIndex, Pin, ReferenceKind
from imagebuild.model.locked import Inputs
from imagebuild.resolve.source_metadata import folder_files
from imagebuild.util.files import file_digest

_HALF: Final = 8  # of a checksum's 16 digits


def inputs_of(judgement: Judgement, folder: Path) -> Inputs:
    """Return a cell's checksums. Those of Python and nvcc let cells share their conda packages."""
    cell = judgement.cell
    content = content_of(judgement.cell)
    axes = (cell.framework, cell.version, cell.cuda, cell.cudnn, cell.nccl, cell.python)
    stated = checksum(
        axes, cell.platform, cell.system_base, _stated_in_matrix(cell, folder), *_base_inputs(cell)
    )
    parts: list[object] = [
        (axes, cell.platform, cell.system_base),
        (judgement.cudnn_specifier, compiler_specs(cell)),
        (sorted(content.pip), source_inputs(content.sources, folder)),
    ]
    if content.pip:
        # The wheels of packages are judged against the targets, and the framework is not.
        parts += [sorted(cell.targets.gpus), sorted(cell.allow)]
    if judgement.forward_driver:
        parts.append(str(judgement.forward_driver))
    parts += _steering_inputs(cell, content, folder)
    effect = checksum(*parts, *_base_inputs(cell))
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
    if not own:
        return python_specs(cell)
    return (*python_specs(cell), *own, cell.cuda, *steering.excluded)


def conda_checksum(cell: Cell, specs: tuple[str, ...]) -> str:
    """Return a checksum that is equal among cells that can share these conda packages."""
    return checksum((cell.platform, describe_base(cell.system_base).glibc), specs)


def compiler_specs(cell: Cell) -> tuple[str, ...]:
    """Return the conda specs of the cell's nvcc: none if it needs none, or if its base has it."""
    if needs_nvcc(cell) and not (cell.own_base and cell.own_base.has_nvcc):
        return compiler_for(cell).conda_specs
    return ()


def is_built_in(addon: Addon) -> bool:
    """Return True if imagebuild defines the add-on, and False if the user's matrix does."""
    return ADDONS.get(addon.name) == addon


def source_inputs(sources: Iterable[SourcePackage], folder: Path) -> list[object]:
    """Return what the pins of source packages depend on: not a Git address, nor a folder's code."""
    inputs: list[object] = []
    for source in sources:
        files = folder_files(folder / source.path) if source.path else None
        inputs.append((source.name, source.specifier, source.commit, files))
    return inputs


def references_of(cell: Cell) -> tuple[DirectReference, ...]:
    """Return the packages that a cell names by their place, its project among them."""
    steering = content_of(cell).dependencies
    project = cell.project
    pinned = [pin.reference for pin in steering.kept if pin.reference]
    hashes = {each.location: each.hashes for each in pinned}
    references = [
        replace(r, hashes=r.hashes or hashes.get(r.location, ())) for r in steering.references
    ]
    stated = {each.name for each in references}
    references += [each for each in pinned if each.name not in stated]
    if project and project.install and project.path not in (each.location for each in references):
        references.append(DirectReference(ReferenceKind.FOLDER, project.path))
    return tuple(references)


def checksum(*values: object) -> str:
    """Return 16 hexadecimal digits that stand for JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _base_inputs(cell: Cell) -> list[str]:
    return [cell.own_base.digest] if cell.own_base else []


def _stated_in_matrix(cell: Cell, folder: Path) -> object:
    addons = addons_of(cell)
    own = [addon for addon in addons if not is_built_in(addon)]
    content = sum((addon.content for addon in own), Content()) + cell.content
    # No lock records a commit, so `find_faults` could not see that a built-in one has moved.
    commits = []
    for addon in addons:
        commits += [each.commit for each in addon.content.sources if each.commit]
    return (
        (sorted(cell.targets.gpus), cell.targets.driver, sorted(cell.allow), cell.required),
        (sorted(content.pip), source_inputs(content.sources, folder)),
        [each.name for each in content.sources if each.cuda],
        [addon.name for addon in own if addon.keeps_nvcc],
        cell.addons,
        commits,
        *_steering_inputs(cell, content, folder),
    )


def _steering_inputs(cell: Cell, content: Content, folder: Path) -> list[object]:
    """Return what steers the resolution. A key that is not used adds nothing."""
    steering = replace(content.dependencies, references=(), kept=(), files=())
    places = [each.url for each in steering.indexes if each.is_local]
    values = {
        "excused": sorted(content.excused),
        **asdict(steering),
        "indexes": list(map(_index_inputs, steering.indexes)),
        "kept": list(map(_pin_inputs, content.dependencies.kept)),
        "references": [_reference_inputs(each, folder) for each in references_of(cell)],
        "files": [sorted(map(_file_inputs, (folder / each).glob("*.*"))) for each in places],
    }
    return [item for item in values.items() if item[1]]


def _index_inputs(index: PackageIndex) -> object:
    return {key: value for key, value in vars(index).items() if value or key != "marker"}


def _pin_inputs(pin: Pin) -> object:
    if not (pin.index or pin.files):
        return pin.line
    return pin.line, pin.index and pin.index.url, [(f.filename, f.sha256) for f in pin.files]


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
