"""The checksums of what a cell is resolved from. Nothing here depends on the network or the host.

The `packages` checksum has two halves. The first covers what the matrix says about the cell, so an
upgrade of imagebuild leaves it alone. The second covers what that came to when the lock was
written. It only serves to excuse an edit that changes nothing, such as one more target GPU.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from imagebuild.addons import ADDONS, Addon, addons_of, content_of, needs_nvcc
from imagebuild.compat.bases import describe_base
from imagebuild.compat.compilers import compiler_for
from imagebuild.compat.judge import Judgement
from imagebuild.lock.source_metadata import folder_files
from imagebuild.model.cell import Cell
from imagebuild.model.content import Content, SourcePackage
from imagebuild.model.locked import Inputs

_HALF: Final = 8  # of a checksum's 16 digits


def inputs_of(judgement: Judgement, folder: Path) -> Inputs:
    """Return a cell's checksums. Those of Python and nvcc let cells share their conda packages."""
    cell, content = judgement.cell, content_of(judgement.cell)
    system = (cell.platform, describe_base(cell.base).glibc)
    axes = (cell.framework, cell.version, cell.cuda, cell.cudnn, cell.nccl, cell.python)
    stated = checksum(axes, cell.platform, cell.base, _stated_in_matrix(cell, folder))
    effect = checksum(
        (axes, cell.platform, cell.base),
        (judgement.cudnn_specifier, compiler_specs(cell)),
        (sorted(content.pip), source_inputs(content.sources, folder)),
    )
    return Inputs(
        python=checksum(system, python_specs(cell)),
        compiler=checksum(system, compiler_specs(cell)),
        packages=stated[:_HALF] + effect[:_HALF],
    )


def same_inputs(locked: Inputs, wanted: Inputs, judgement: Judgement) -> bool:
    """Return True if the matrix says the same about the cell, or what comes to the same.

    A release that the data lacks is judged while it is locked, so there any edit may matter.
    """
    if locked.packages[:_HALF] == wanted.packages[:_HALF]:
        return True
    return judgement.build is not None and locked.packages[_HALF:] == wanted.packages[_HALF:]


def python_specs(cell: Cell) -> tuple[str, ...]:
    """Return the conda specs of the cell's Python: CPython, and neither free-threaded nor debug."""
    return (f'python[version="{cell.python}.*", build="^.*_(cpython|cp3[0-9]+)$"]',)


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
    )
