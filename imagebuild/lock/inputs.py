"""All that a cell's pins depend on. Nothing here touches the network, or depends on the host."""

import hashlib
import json
from pathlib import Path
from typing import Final

from imagebuild.addons import content_of, needs_nvcc
from imagebuild.compat.bases import describe_base
from imagebuild.compat.compilers import compiler_for, header_wheels
from imagebuild.compat.judge import Judgement
from imagebuild.compat.toolkits import cuda_pins, find_toolkit
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.lock.source_metadata import folder_files
from imagebuild.model.cell import Cell
from imagebuild.model.content import SourcePackage
from imagebuild.model.locked import Inputs

# What a Dockerfile's fetch stage installs with. They are the releases that imagebuild itself uses.
FETCH_TOOLS: Final = ("py-rattler>=0.30,<0.31", "uv>=0.13,<0.14")
FETCH_TOOLS_PYTHON: Final = "3.10"  # their wheels also serve every later Python


def python_specs(cell: Cell) -> tuple[str, ...]:
    """The build string keeps out PyPy, and the free-threaded and debug interpreters."""
    return (f'python[version="{cell.python}.*", build="^.*_(cpython|cp3[0-9]+)$"]',)


def compiler_specs(cell: Cell) -> tuple[str, ...]:
    return compiler_for(cell).conda_specs if needs_nvcc(cell) else ()


def inputs_of(judgement: Judgement, folder: Path) -> Inputs:
    cell, content = judgement.cell, content_of(judgement.cell)
    system = (cell.platform, describe_base(cell.base).glibc)
    return Inputs(
        python=_checksum(system, python_specs(cell)),
        compiler=_checksum(system, compiler_specs(cell)),
        packages=_checksum(
            (system, cell.base, FETCH_TOOLS),
            (cell.framework, cell.version, cell.cuda, cell.cudnn, cell.nccl),
            _build(judgement),
            sorted(content.pip),
            [_source(source, folder) for source in content.sources],
        ),
    )


def _build(judgement: Judgement) -> object:
    cell, build = judgement.cell, judgement.build
    if build is None:  # it is judged while it is locked, so what a verdict depends on counts too
        hardware = sorted(cell.targets.gpus), cell.targets.driver
        return hardware, sorted(cell.allow), cell.addons, cell.required
    return (
        (build.source, build.cuda, build.linked_in, str(build.gpu_code)),
        (*FRAMEWORKS[build.framework].requirements(build), *header_wheels(cell)),
        cuda_pins(cell, build) if find_toolkit(cell.cuda, cell.platform) else None,
        (judgement.cudnn_specifier, judgement.nccl_specifier, judgement.lowest_driver),
    )


def _source(source: SourcePackage, folder: Path) -> object:
    """A commit is the same wherever its repository is, and a folder's code is not pinned."""
    described = folder_files(folder / source.path) if source.path else None
    return source.name, source.specifier, source.commit, described


def _checksum(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
