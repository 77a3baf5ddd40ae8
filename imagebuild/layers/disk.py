"""Estimates how much disk a set of builds takes."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from imagebuild.engine.client import Engine
from imagebuild.model.recipe import Recipe
from imagebuild.model.sizes import MIB
from imagebuild.site.files import cache_folder

_UNPACKED = 1.9  # times a wheel's size: torch 2.8.0 and its libraries grow from 3.6 to 6.4 GiB
_SYSTEM = 700 * MIB
_FINAL = 300 * MIB  # mostly bytecode
_COMPILER = 500 * MIB


def disk_needed(recipes: Iterable[Recipe], present: Iterable[Recipe] = ()) -> int:
    """Estimate the bytes that downloads and layers take, less those of `present` images."""
    had = dict(part for recipe in present for part in _parts(recipe))
    needed = dict(part for recipe in recipes for part in _parts(recipe))
    return sum(size for key, size in needed.items() if key not in had)


def free_disk(engine: Engine) -> int:
    """Return the free bytes on the cache's disk or, if visible and fuller, the engine's."""
    root = Path(engine.info.get("DockerRootDir") or "/nonexistent")
    return min(shutil.disk_usage(path).free for path in (cache_folder(), root) if path.exists())


def _parts(recipe: Recipe) -> Iterator[tuple[object, int]]:
    """Yield each thing that takes room, under a key that is equal where images share it."""
    below: tuple[object, ...] = (recipe.system_hash,)
    yield below, _SYSTEM
    for layer in recipe.layers:
        below += (layer.files,)
        yield below, int(_UNPACKED * sum(file.size for file in layer.files))
        yield from ((file.sha256, file.size) for file in layer.files)
    yield recipe.hash, _FINAL + (_COMPILER if recipe.locked.compiler else 0)
