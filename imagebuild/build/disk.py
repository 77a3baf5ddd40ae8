"""Estimates how much disk a set of builds takes."""

import os
import shutil
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path

from imagebuild.build.order import stack_order
from imagebuild.build.stack import layer_key
from imagebuild.engine.client import Engine
from imagebuild.engine.interface import uses_containerd_store
from imagebuild.model.recipe import CopiedFile, Recipe
from imagebuild.model.sizes import MIB
from imagebuild.util.files import cache_folder

_UNPACKED = 1.9  # times a wheel's size: torch 2.8.0 and its libraries grow from 3.6 to 6.4 GiB
_BLOB = 1.3  # likewise, for the quick zstd
_SYSTEM_SOCKETS = ("/run/containerd/containerd.sock", "/var/run/containerd/containerd.sock")
_CONTAINERD_ROOT = Path("/var/lib/containerd")  # of the system's own containerd
_SYSTEM = 700 * MIB
_FINAL = 300 * MIB  # mostly bytecode
_COMPILER = 500 * MIB


class Storage(Enum):
    """Where images lie unpacked."""

    TREES = auto()  # the store's, which any images share that have the same layer
    ENGINE = auto()  # it shares a layer only among images with the same layers below
    CONTAINERD = auto()  # likewise, and it keeps the blobs too


def storage_of(engine: Engine | None) -> Storage:
    """Return where builds with this engine, or with none, unpack their images."""
    if engine is None:
        return Storage.TREES
    return Storage.CONTAINERD if engine.has_containerd_store else Storage.ENGINE


def disk_needed(
    recipes: Iterable[Recipe], present: Iterable[Recipe] = (), storage: Storage = Storage.ENGINE
) -> int:
    """Estimate the bytes that downloads and layers take, less those of `present` images."""
    had = dict(part for recipe in present for part in _parts(recipe, storage))
    needed = dict(part for recipe in recipes for part in _parts(recipe, storage))
    return sum(size for key, size in needed.items() if key not in had)


def copied_bytes(recipe: Recipe) -> int:
    """Return the size of the user's own files that go into an image."""
    files = (*recipe.context.values(), *recipe.project.values())
    return sum(file.size for file in files if isinstance(file, CopiedFile))


def free_disk(engine: Engine | None) -> int:
    """Return the free bytes on the cache's disk or, if visible and fuller, the engine's."""
    roots, info = [cache_folder()], engine.info if engine and engine.is_local else {}
    roots += map(Path, filter(None, [info.get("DockerRootDir")]))
    if uses_containerd_store(info) and info.get("Containerd", {}).get("Address") in _SYSTEM_SOCKETS:
        roots.append(_CONTAINERD_ROOT)
    return min(shutil.disk_usage(path).free for path in roots if os.access(path, os.F_OK))


def _parts(recipe: Recipe, storage: Storage) -> Iterator[tuple[object, int]]:
    """Yield each thing that takes room, under a key that is equal where images share it."""
    factor = _UNPACKED + _BLOB if storage is Storage.CONTAINERD else _UNPACKED
    below: tuple[object, ...] = (recipe.system_hash,)
    yield below, _SYSTEM
    if base := recipe.cell.own_base:  # in the store, and unpacked
        yield (base.digest, base.platform), int((1 + factor) * base.size)
    for layer in stack_order(recipe.layers).layers:
        key = layer_key(layer, recipe.cell.python)
        below = (key,) if storage is Storage.TREES else (*below, key)
        yield below, int(factor * sum(file.size for file in layer.files))
        yield from ((file.sha256, file.size) for file in layer.files)
    for download in recipe.locked.downloads:  # each is in the cache, in a layer, and unpacked
        yield from ((file.sha256, 3 * file.size) for file in download.files)
    copies = 3 if storage is Storage.CONTAINERD else 2  # in a layer, unpacked, and perhaps a blob
    yield ("copied", recipe.hash), copies * copied_bytes(recipe)
    yield recipe.hash, _FINAL + (_COMPILER if recipe.locked.compiler else 0)
