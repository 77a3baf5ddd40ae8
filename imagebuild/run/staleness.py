"""Tells whether an image is behind its matrix, quickly enough to ask at every start.

Working out a recipe's hash takes a second. It is kept until a file that it came from changes.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from imagebuild.model.claims import Claims
from imagebuild.model.errors import FailedError, InputError
from imagebuild.util.files import cache_folder, noting_inputs, write_atomically


def is_stale(claims: Claims, matrix: Path) -> bool:
    """Return True if `build` would build this image of the matrix again. With no lock, False."""
    if not matrix.with_suffix(".lock").exists():
        return False
    key = hashlib.sha256(f"{matrix.absolute()} {claims.id}".encode(errors="replace")).hexdigest()
    with suppress(OSError, ValueError, TypeError):
        recipe, stamps = json.loads((cache_folder("ids") / key).read_bytes())
        if stamps == _stamps(stamps):
            return bool(recipe != claims.recipe)
    recipe, inputs = _current_recipe(claims.id, matrix)
    with suppress(OSError):  # a read-only home only costs time
        write_atomically(cache_folder("ids") / key, json.dumps([recipe, _stamps(inputs)]))
    return recipe != claims.recipe


def _current_recipe(image_id: str, matrix: Path) -> tuple[str, list[str]]:
    """Return the recipe's hash, which is empty if the lock is stale, and the paths behind it."""
    from imagebuild.lock.locking import current_lock
    from imagebuild.matrix.plan import load_plan
    from imagebuild.render.recipes import recipes_for

    hashes = []
    with noting_inputs() as read, suppress(FailedError, InputError):
        plan = load_plan(matrix)
        hashes = [recipe.hash for recipe in recipes_for(plan, current_lock(plan), image_id)]
    # A folder's time shows a new file, and this module's shows an upgrade.
    paths = {*read, *(path.parent for path in read), matrix.absolute().with_suffix(".lock")}
    return "".join(hashes), sorted(map(str, {*paths, Path(__file__)}))


def _stamps(paths: Iterable[str]) -> dict[str, int]:
    stamps = dict.fromkeys(paths, 0)
    for path in stamps:
        with suppress(OSError):
            stamps[path] = Path(path).stat().st_ctime_ns
    return stamps
