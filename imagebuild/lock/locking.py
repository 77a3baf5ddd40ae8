"""Keeps a matrix's lock file in step with the matrix."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.lock.checksums import inputs_of
from imagebuild.lock.lockfile import describe_changes, format_lock, read_lock
from imagebuild.lock.staleness import stale_cells
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.locked import Inputs, Lock, LockedImage
from imagebuild.site.files import cache_folder, write_atomically
from imagebuild.site.settings import Site

_MOST_SHOWN = 10


def lock_path(plan: Plan) -> Path:
    """Return the path of the plan's lock file, which lies beside the matrix."""
    path = plan.file.with_suffix(".lock")
    if path == plan.file:
        raise InputError(f"{path} has the name of its own lock file.", "Give it the ending .yaml.")
    return path


def current_lock(plan: Plan) -> Lock:
    """Return the lock without using the network. Raise FailedError if it is missing or stale."""
    path = lock_path(plan)
    lock = read_lock(path)
    if lock is None:
        raise FailedError(f"{path} does not exist.", "Run `imagebuild lock`.")
    if stale := stale_cells(lock, plan, _inputs(plan)):
        reasons = [f"{id_} {reason}" for id_, reason in stale.items()]
        if len(reasons) > _MOST_SHOWN:
            reasons[_MOST_SHOWN:] = [f"and {len(reasons) - _MOST_SHOWN} more"]
        listed = "".join(f"\n  {reason}" for reason in reasons)
        raise FailedError(f"{path} is stale:{listed}", "Run `imagebuild lock`.")
    return _with_matrix_details(lock, plan)


def update_lock(
    plan: Plan,
    site: Site,
    *,
    upgrade: bool = False,
    refresh_base: bool = False,
    notify: Callable[[str], None],
) -> Lock:
    """Resolve what is missing or stale, and return the lock. The file changes at most once."""
    path, inputs = lock_path(plan), _inputs(plan)
    lock = read_lock(path) or Lock()
    if not (upgrade or refresh_base or stale_cells(lock, plan, inputs)):
        return _with_matrix_details(lock, plan)

    # Imported here, since most runs end above and these are slow to load.
    from filelock import FileLock

    from imagebuild.lock.cells import pin_bases, resolve_matrix

    name = hashlib.sha256(bytes(path.resolve())).hexdigest()
    with FileLock(cache_folder("locks") / f"{name}.lock"):
        before = read_lock(path) or Lock()  # another run may have written it while this one waited
        stale = stale_cells(before, plan, inputs)
        lock = resolve_matrix(plan, inputs, stale, Lock() if upgrade else before, site, notify)
        bases = pin_bases(plan, before, stale, upgrade or refresh_base, site, notify)
        lock = replace(lock, bases=bases)
        text = format_lock(lock)
        if text != format_lock(before):
            write_atomically(path.resolve(), text)
            for line in describe_changes(before, lock):
                notify(line)
            notify(f"Wrote {path}")
    return _with_matrix_details(lock, plan)


def _with_matrix_details(lock: Lock, plan: Plan) -> Lock:
    """Add what only the matrix says: each image's base, and how its sources are compiled."""
    cells = {judgement.cell.id: judgement.cell for judgement in plan.images}
    images = {
        id_: _image_with_details(image, cells[id_], lock.bases)
        for id_, image in lock.images.items()
    }
    # A cell that the data has since refused is the plan's to report.
    dropped = {id_: findings for id_, findings in lock.dropped.items() if id_ in cells}
    return replace(lock, images=images, dropped=dropped)


def _image_with_details(image: LockedImage, cell: Cell, bases: Mapping[str, str]) -> LockedImage:
    declared = {source.name: source for source in content_of(cell).sources}
    sources = tuple(
        replace(source, package=declared.get(source.package.name, source.package))
        for source in image.sources
    )
    return replace(image, base_digest=bases.get(cell.base), sources=sources)


def _inputs(plan: Plan) -> dict[str, Inputs]:
    return {judgement.cell.id: inputs_of(judgement, plan.folder) for judgement in plan.images}
