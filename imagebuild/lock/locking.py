"""Keeps a matrix's lock file in step with the matrix."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from imagebuild.addons import content_of
from imagebuild.lock.downloads import origins_of, stale_downloads, without_downloads
from imagebuild.lock.lockfile import describe_changes, format_lock, package_names, read_lock
from imagebuild.lock.own_bases import own_bases_of, with_own_bases
from imagebuild.lock.staleness import stale_cells
from imagebuild.matrix.own_bases import may_be_own
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell, SourcePackage
from imagebuild.model.dependencies import PackageIndex
from imagebuild.model.downloads import LockedDownload, OriginKind
from imagebuild.model.errors import FailedError, ImagebuildError, InputError, NetworkError
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.locked import Inputs, Lock, LockedImage
from imagebuild.model.progress import Reporter
from imagebuild.resolve.checksums import inputs_of
from imagebuild.site.index_logins import with_index_logins
from imagebuild.site.settings import Site, load_site
from imagebuild.util.files import write_atomically
from imagebuild.util.locks import named_lock, using_cache
from imagebuild.util.yaml_tree import suggestion

if TYPE_CHECKING:
    from imagebuild.resolve.resolver import Resolver

_MOST_SHOWN = 10
_WARNING = "warning: "


class UnlockedCellsError(FailedError):
    """Some cells cannot be resolved. `lock` holds the others, and `failures` the errors by id."""

    def __init__(self, failures: Mapping[str, ImagebuildError], lock: Lock) -> None:
        cells: dict[Finding, list[str]] = defaultdict(list)  # each cause is given once
        for id_, error in sorted(failures.items()):
            own = Finding(Cause.NO_SOURCE, Severity.ERROR, error.message, error.remedy)
            for finding in error.findings or [own]:
                cells[finding].append(id_)
        findings = [
            replace(finding, message=f"{_and_more(ids)}: {finding.message}")
            for finding, ids in cells.items()
        ]
        super().__init__(
            f"{_and_more(sorted(failures))} cannot be locked.",
            "The other images are locked." if lock.images else "The lock file is unchanged.",
            findings[:_MOST_SHOWN],
        )
        self.failures = failures
        self.lock = lock
        self.exit_status = max(error.exit_status for error in failures.values())


def _and_more(ids: Sequence[str]) -> str:
    if len(ids) > 1:
        return f"{ids[0]} and {len(ids) - 1} more"
    return ids[0]


def lock_path(plan: Plan) -> Path:
    """Return the path of the plan's lock file, which lies beside the matrix."""
    path = plan.file.with_suffix(".lock")
    if path == plan.file:
        raise InputError(f"{path} has the name of its own lock file.", "Give it the ending .yaml.")
    return path


def site_for(plan: Plan) -> Site:
    """Return the site's settings, with the logins of the indexes and files that the plan names."""
    indexes: set[PackageIndex] = set()
    for judgement in plan.images:
        steering = content_of(judgement.cell).dependencies
        indexes.update(steering.indexes)
        indexes.update(pin.index for pin in steering.kept if pin.index)
    for origin in origins_of(plan):
        if origin.kind is OriginKind.ADDRESS:
            indexes.add(PackageIndex("", origin.address))
    return with_index_logins(load_site(), indexes)


def current_lock(plan: Plan) -> Lock:
    """Return the lock without using the network. Raise FailedError if it is missing or stale."""
    path = lock_path(plan)
    lock = read_lock(path)
    if lock is None:
        raise FailedError(f"{path} does not exist.", "Run `imagebuild lock`.")
    stale = stale_cells(lock, plan, _inputs(plan))
    reasons = [f"{id_} {reason}" for id_, reason in stale.items()]
    reasons += stale_downloads(lock.downloads, plan)
    if reasons:
        if len(reasons) > _MOST_SHOWN:
            reasons[_MOST_SHOWN:] = [f"and {len(reasons) - _MOST_SHOWN} more"]
        listed = "".join(f"\n  {reason}" for reason in reasons)
        raise FailedError(f"{path} is stale:{listed}", "Run `imagebuild lock`.")
    return _with_matrix_details(lock, plan)


def plan_on_bases(plan: Plan, notify: Callable[[str], None], *, refresh: bool = False) -> Plan:
    """Return the plan to lock, once it is known which of its bases imagebuild made.

    A registry is asked about a base that is not pinned yet or, with `refresh`, about each.
    """
    cells = [judgement.cell for judgement in (*plan.images, *plan.dropped)]
    names = set(filter(may_be_own, {cell.base for cell in cells}))
    if names and not refresh:
        lock = read_lock(lock_path(plan)) or Lock()
        names -= {cell.base for cell in cells if cell.own_base}
        names -= lock.bases.keys()
        if names and not stale_cells(lock, plan, _inputs(plan)):
            names = set()
    if not names:
        return plan
    return with_own_bases(plan, names, load_site(), notify)


def update_lock(
    plan: Plan,
    site: Site,
    *,
    upgrade: bool = False,
    upgrade_packages: Collection[str] = (),
    refresh_base: bool = False,
    retry_bases: bool = True,
    notify: Callable[[str], None],
) -> Lock:
    """Resolve what is missing or stale, and return the lock. The file changes at most once.

    If some cells cannot be resolved, the others are written, and UnlockedCellsError is raised.
    With `retry_bases`, the registry of each base that has no digest yet is asked again.
    """
    path = lock_path(plan)
    inputs = _inputs(plan)
    lock = read_lock(path) or Lock()
    unpinned = set()
    if retry_bases:
        cells = (judgement.cell for judgement in plan.images)
        unpinned = {c.id for c in cells if c.base not in lock.bases and "@" not in c.base}
    is_asked = upgrade or upgrade_packages or refresh_base
    is_stale = stale_downloads(lock.downloads, plan) or stale_cells(lock, plan, inputs)
    if not (is_asked or unpinned or is_stale):
        return _with_matrix_details(lock, plan)

    # Imported here, since most runs end above and these are slow to load.
    from imagebuild.resolve.cells import pin_bases, resolve_matrix, without_pins
    from imagebuild.resolve.downloads import pin_downloads
    from imagebuild.resolve.vendors import with_way_round

    with using_cache(notify), named_lock(path.resolve()):
        before = read_lock(path) or Lock()  # another run may have written it while this one waited
        stale = stale_cells(before, plan, inputs)
        kept_downloads = without_downloads(before.downloads, upgrade_packages, refresh_base)
        downloads = pin_downloads(origins_of(plan), {} if upgrade else kept_downloads, site, notify)
        if not (is_asked or stale):
            bases = pin_bases(plan, before, unpinned, False, site, notify)
            lock = replace(before, bases={**before.bases, **bases}, downloads=downloads)
            _write(path, before, lock, plan, notify)
            return _with_matrix_details(lock, plan)
        of_downloads = {origin.name for origin in downloads}
        names = {canonicalize_name(each) for each in upgrade_packages if each not in of_downloads}
        again = {*stale, *_images_with(names, before)}
        previous = Lock() if upgrade else without_pins(before, names)
        lock, failures = resolve_matrix(plan, inputs, again, previous, site, notify)
        for judgement in plan.images:
            if error := failures.get(judgement.cell.id):
                failures[judgement.cell.id] = with_way_round(error, judgement, site)
        if failures and not lock.images:
            unreachable = (each for each in failures.values() if isinstance(each, NetworkError))
            raise next(unreachable, UnlockedCellsError(failures, lock))
        bases = pin_bases(plan, before, {*stale, *unpinned}, upgrade or refresh_base, site, notify)
        lock = replace(lock, bases=bases, downloads=downloads)
        # A cell that fails keeps its pins, for the day that it resolves again.
        kept = {id_: image for id_, image in before.images.items() if id_ in failures}
        own_bases = {each.own_base.key: each.own_base for each in kept.values() if each.own_base}
        whole = replace(
            lock,
            own_bases=own_bases | own_bases_of(plan),
            images={**lock.images, **kept},
            inputs={**before.inputs, **lock.inputs},
        )
        _write(path, before, whole, plan, notify)
    if failures:
        raise UnlockedCellsError(failures, _with_matrix_details(lock, plan))
    return _with_matrix_details(lock, plan)


def trial_lock(plan: Plan, lock: Lock, id_: str, resolver: "Resolver") -> Lock:
    """Return the lock with one image resolved again by this resolver. Nothing is written."""
    from imagebuild.resolve.cells import resolve_matrix

    own = replace(plan, images=tuple(each for each in plan.images if each.cell.id == id_))
    trial, failures = resolve_matrix(
        own, _inputs(own), {id_}, lock, resolver.site, resolver.notify, resolver
    )
    if failures:
        raise failures[id_]
    trial = replace(lock, images=trial.images, inputs={**lock.inputs, **trial.inputs})
    return _with_matrix_details(trial, plan)


def write_trial(plan: Plan, trial: Lock, id_: str, notify: Callable[[str], None]) -> None:
    """Put a trial's image in the lock file, and leave the others as they are there."""
    path = lock_path(plan)
    cell = next(each.cell for each in plan.images if each.cell.id == id_)
    with named_lock(path.resolve()):
        before = read_lock(path) or Lock()
        images = {**before.images, id_: _without_details(trial.images[id_], cell)}
        after = replace(before, images=images, inputs={**before.inputs, id_: trial.inputs[id_]})
        _write(path, before, after, plan, notify)


def notifier(reporter: Reporter) -> Callable[[str], None]:
    """Return a function that hands each line to a reporter, and a warning as a warning."""

    def notify(text: str) -> None:
        if text.startswith(_WARNING):
            reporter.warning(text.removeprefix(_WARNING))
        else:
            reporter.message(text)

    return notify


def _write(
    path: Path, before: Lock, after: Lock, plan: Plan, notify: Callable[[str], None]
) -> None:
    """Write the lock if it has changed, and say how."""
    images = dict(after.images)
    for cell in (judgement.cell for judgement in plan.images if judgement.cell.id in images):
        images[cell.id] = replace(images[cell.id], downloads=_downloads_of(cell, after))
    after = replace(after, images=images)
    text = format_lock(after, plan.folder)
    if text != format_lock(before, plan.folder):
        write_atomically(path.resolve(), text)
        for line in describe_changes(before, after):
            notify(line)
        notify(f"Wrote {path}")


def _images_with(names: Collection[str], lock: Lock) -> set[str]:
    """Return the ids of the images that have one of these packages, each of which must be there."""
    contents = {id_: package_names(image) for id_, image in lock.images.items()}
    known = set[str]().union(*contents.values())
    unknown = set(names) - known
    if known and unknown:
        name = min(unknown)
        raise InputError(f"No image has the package {name}.", suggestion(name, known).capitalize())
    return {id_ for id_, own in contents.items() if own & {*names}}


def _with_matrix_details(lock: Lock, plan: Plan) -> Lock:
    """Add what only the matrix says: each image's base and downloads, and how it compiles."""
    cells = {judgement.cell.id: judgement.cell for judgement in plan.images}
    images = {
        id_: _image_with_details(image, cells[id_], lock) for id_, image in lock.images.items()
    }
    # A cell that the data has since refused is the plan's to report.
    dropped = {id_: findings for id_, findings in lock.dropped.items() if id_ in cells}
    return replace(lock, images=images, dropped=dropped)


def _image_with_details(image: LockedImage, cell: Cell, lock: Lock) -> LockedImage:
    declared = {source.name: source for source in content_of(cell).sources}
    sources = tuple(
        replace(source, package=declared.get(source.package.name, source.package))
        for source in image.sources
    )
    downloads = _downloads_of(cell, lock)
    return replace(
        image, base_digest=lock.bases.get(cell.base), sources=sources, downloads=downloads
    )


def _downloads_of(cell: Cell, lock: Lock) -> tuple[LockedDownload, ...]:
    origins = dict.fromkeys(each.origin for each in content_of(cell).downloads)
    return tuple(lock.downloads[origin] for origin in origins)


def _without_details(image: LockedImage, cell: Cell) -> LockedImage:
    bare = {each.name: SourcePackage(each.name, cuda=False) for each in content_of(cell).sources}
    sources = tuple(
        replace(source, package=bare.get(source.package.name, source.package))
        for source in image.sources
    )
    return replace(image, base_digest=None, sources=sources)


def _inputs(plan: Plan) -> dict[str, Inputs]:
    return {judgement.cell.id: inputs_of(judgement, plan.folder) for judgement in plan.images}
