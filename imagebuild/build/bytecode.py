"""Layers of bytecode, one for each group of the stack's layers.

It has layers of its own, because a compiler's output would make a wheel's digest vary.
"""

import json
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Final

from imagebuild.build.commands import CommandRunner, Job
from imagebuild.build.draft import Draft, Once, PlannedLayer
from imagebuild.build.kept import KeptResults
from imagebuild.model import layout
from imagebuild.model.steps import OUTPUT_FOLDER, Layer, LayerKind
from imagebuild.oci.changes import entries_under
from imagebuild.oci.image import StoredLayer
from imagebuild.oci.outline import Outline, keep_entries
from imagebuild.oci.store import Store, key_of
from imagebuild.oci.tars import PLAIN_MODE
from imagebuild.util.locks import named_lock

_SCRIPT: Final = Path(__file__).with_name("compile_bytecode.py")
_STANDARD_LIBRARY: Final = "_python"  # no wheel can have this name
_FORMAT: Final = 2  # changes when the script would write other bytes


def plan_bytecode(
    image: Draft,
    python: Sequence[Layer],
    wanted: Sequence[Sequence[Layer]],
    runner: CommandRunner,
    kept: KeptResults,
) -> list[PlannedLayer]:
    """Plan the bytecode of groups of an image's layers. One command compiles all that is new."""
    groups = {}
    interpreter = _hashes(python) or [layer.diff_id for layer in image.base.layers]
    for layers in wanted:
        key = key_of("bytecode", _FORMAT, interpreter, _hashes(layers))
        groups[key] = _packages(layers)
    made = Once(partial(_find_or_compile, groups, image, runner, kept, runner.store))

    def planned(key: str) -> PlannedLayer:
        return PlannedLayer("bytecode", lambda: key, lambda: made()[key], key=lambda: key)

    return [planned(key) for key in groups]


def _hashes(layers: Sequence[Layer]) -> list[str]:
    return [file.sha256 for layer in layers for file in layer.files]


def _packages(layers: Sequence[Layer]) -> list[str]:
    names = []
    for layer in layers:
        if layer.kind is LayerKind.PYTHON:
            names.append(_STANDARD_LIBRARY)
        else:
            names += [file.name for file in layer.files]
    return names


def _find_or_compile(
    groups: Mapping[str, list[str]],
    image: Draft,
    runner: CommandRunner,
    kept: KeptResults,
    store: Store,
) -> dict[str, StoredLayer]:
    layers = {}
    with named_lock(next(iter(groups))):
        for key in groups:
            if layer := kept.find(key, may_vary=False):
                layers[key] = layer
        missing = {key: names for key, names in groups.items() if key not in layers}
        if not missing:
            return layers
        wheels = " ".join(name for names in groups.values() for name in names)
        python = (layout.PYTHON, "-I", "-S", "-W", "ignore", "-c", _SCRIPT.read_text("utf-8"))
        arguments = (OUTPUT_FOLDER, _STANDARD_LIBRARY, json.dumps(missing), wheels)
        job = Job("compiling bytecode", (*python, *arguments), folder=OUTPUT_FOLDER)
        with runner.changes(image, job) as entries:
            for key in missing:
                files = [e for e in entries_under(key, entries) if e.kind == tarfile.REGTYPE]
                # Bytecode takes its source's mode, which in conda's packages may let a group write.
                files = [replace(file, mode=PLAIN_MODE) for file in files]
                layers[key] = keep_entries(Outline().complete(files), store)
                kept.keep(key, layers[key])
    return layers
