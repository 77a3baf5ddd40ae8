"""Resolves the cells of a matrix that are missing from its lock, or stale."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from imagebuild.addons import content_of
from imagebuild.compat.judge import Judgement, Verdict
from imagebuild.compat.rules import framework_axis_findings
from imagebuild.matrix.plan import Plan, require_workable
from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.errors import FailedError, ImagebuildError, NetworkError
from imagebuild.model.locked import Inputs, Lock, LockedFile, LockedImage
from imagebuild.model.origins import PYPI
from imagebuild.model.versions import minor_of, starts_with
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.probe.nvidia import library_of
from imagebuild.resolve.image import SharedParts, lock_image
from imagebuild.resolve.newer import judge_from_wheels
from imagebuild.resolve.references import ReferenceReader
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.undeclared import NeedSupplier
from imagebuild.site.settings import Site
from imagebuild.util.tasks import checkpoint, run_all

_AT_ONCE = 4
_SECONDS_TO_STOP = 5  # for tasks to end the programs that they started


def resolve_matrix(
    plan: Plan,
    inputs: Mapping[str, Inputs],
    stale: Collection[str],
    previous: Lock,
    site: Site,
    notify: Callable[[str], None],
    resolver: Resolver | None = None,
) -> tuple[Lock, dict[str, ImagebuildError]]:
    """Return the plan's lock, and the errors of the cells that could not be resolved, by id.

    Cells that are not in `stale` keep their previous images.
    """
    images = {id_: image for id_, image in previous.images.items() if id_ not in stale}
    judgements = []
    for judgement in plan.images:
        if judgement.build is None and judgement.cell.id not in images:
            judgement = judge_from_wheels(judgement, site, notify)
        judgements.append(judgement)
    refused = tuple(each for each in judgements if each.verdict is Verdict.REFUSED)
    accepted = tuple(each for each in judgements if each.verdict is not Verdict.REFUSED)
    require_workable(replace(plan, images=accepted, dropped=refused + plan.dropped))
    dropped = {each.cell.id: each.errors for each in refused}

    groups: dict[tuple[str, str], list[Judgement]] = defaultdict(list)
    for judgement in sorted(accepted, key=_resolution_order):
        # These cells can share the layers of NVIDIA's libraries.
        groups[minor_of(judgement.cell.cuda), judgement.cell.platform].append(judgement)
    notes: list[str] = []
    for judgement in accepted:
        if judgement.cell.id in stale:
            notes += judgement.cell.content.notes
    for note in dict.fromkeys(notes):
        notify(note)
    resolver = resolver or Resolver(site, notify)
    # A cell may be resolved twice, and says each thing once.
    work = _MatrixResolver(plan, previous, images, replace(resolver, notify=cache(resolver.notify)))
    work.run(list(groups.values()))
    locked = {id_: each for id_, each in inputs.items() if id_ not in work.failures}
    return Lock(dict(sorted(images.items())), dropped, locked), work.failures


def without_pins(lock: Lock, names: Collection[str]) -> Lock:
    """Return a lock to resolve from, in which these packages have no version to keep."""

    def others(files: Iterable[LockedFile]) -> tuple[LockedFile, ...]:
        return tuple(file for file in files if file.name not in names)

    images = {}
    for id_, image in lock.images.items():
        sources = []
        for source in image.sources:
            if source.package.name not in names:
                sources.append(replace(source, build_wheels=others(source.build_wheels)))
        python = image.python if others(image.python) == image.python else ()
        images[id_] = replace(
            image, wheels=others(image.wheels), python=python, sources=tuple(sources)
        )
    return replace(lock, images=images)


def pin_bases(
    plan: Plan,
    before: Lock,
    stale: Collection[str],
    refresh: bool,
    site: Site,
    notify: Callable[[str], None],
) -> dict[str, str]:
    """Return each base's digest. A missing one is asked for if one of its cells is in `stale`."""
    cells = [judgement.cell for judgement in plan.images]
    changed = {cell.base for cell in cells if cell.id in stale}
    own = {cell.base: cell.own_base.digest for cell in cells if cell.own_base}
    digests = {}
    for base in sorted({cell.base for cell in cells}):
        digest = before.bases.get(base)
        reference = Reference.parse(base)
        if base in own:
            digest = own[base]
        elif reference.digest is None and (refresh or (digest is None and base in changed)):
            try:
                reference = reference.through(site.registry_mirror)
                found = Registry(reference, site).digest(reference.version)
                if not found:
                    raise NetworkError(f"{reference.registry} does not have it.")
                digest = found
            except NetworkError as error:
                outcome = "keeps its digest" if digest else "is not pinned by digest"
                notify(f"The base {base} {outcome}. {error.message}")
        if digest:
            digests[base] = digest
    return digests


@dataclass
class _MatrixResolver:
    """Resolves groups of cells side by side, and the cells of one group in order."""

    _plan: Plan
    _previous: Lock
    _images: dict[str, LockedImage]
    _resolver: Resolver

    def __post_init__(self) -> None:
        earlier = self._previous.images.values()
        self._parts = SharedParts(self._previous, self._resolver)
        self._references = ReferenceReader(self._plan.folder, self._resolver, earlier)
        self.failures: dict[str, ImagebuildError] = {}

    def run(self, groups: Sequence[Sequence[Judgement]]) -> None:
        run_all(self._resolve_group, groups, _AT_ONCE, grace=_SECONDS_TO_STOP)

    def _resolve_group(self, group: Sequence[Judgement]) -> None:
        for judgement in group:
            if judgement.cell.id not in self._images:
                checkpoint()
                try:
                    self._images[judgement.cell.id] = self._resolve(judgement, group)
                except (FailedError, NetworkError) as error:
                    if isinstance(error, NetworkError) and not _has_own_sources(judgement):
                        raise  # every other cell would wait for the same index in vain
                    self.failures[judgement.cell.id] = error

    def _resolve(self, judgement: Judgement, group: Sequence[Judgement]) -> LockedImage:
        cell = judgement.cell
        self._resolver.notify(f"Resolving {cell.id}")
        done = [(j.cell, self._images[j.cell.id]) for j in group if j.cell.id in self._images]
        preferred = _preferred_versions(cell, self._previous.images, done)

        def lock_again(with_needs: Cell, first: LockedImage) -> LockedImage:
            chosen = _versions(first)
            others = [pin for pin in preferred if pin[0] not in chosen]
            return self._lock(replace(judgement, cell=with_needs), (*chosen.items(), *others))

        image = self._lock(judgement, preferred)
        _warn_of_frameworks(cell, image, self._resolver.notify)
        supplier = NeedSupplier(cell, self._plan.folder, self._resolver, lock_again)
        return supplier.supply(image, self._previous.images.get(cell.id))

    def _lock(self, judgement: Judgement, preferred: Sequence[tuple[str, str]]) -> LockedImage:
        folder = self._plan.folder
        return lock_image(
            judgement, self._parts, preferred, folder, self._resolver, self._references
        )


def _warn_of_frameworks(cell: Cell, image: LockedImage, notify: Callable[[str], None]) -> None:
    """Warn of a framework that came as an ordinary package, though only through another one."""
    pins = tuple(f"{wheel.name}=={wheel.version}" for wheel in image.wheels)
    for finding in framework_axis_findings(cell.framework, pins):
        notify(f"warning: {cell.id}: {finding.message} {finding.remedy}")


def _has_own_sources(judgement: Judgement) -> bool:
    content = content_of(judgement.cell)
    build = judgement.build
    return bool(content.dependencies or content.sources or (build and build.source != PYPI))


def _resolution_order(judgement: Judgement) -> tuple[bool, bool]:
    """Return a sort key that puts the least free cells first, so that others can follow them."""
    build = judgement.build
    return not (build and build.cudnn.pinned), not judgement.cudnn_specifier


def _preferred_versions(
    cell: Cell, previous: Mapping[str, LockedImage], neighbours: Iterable[tuple[Cell, LockedImage]]
) -> tuple[tuple[str, str], ...]:
    """Return the names and versions that a cell should keep, or share with its neighbours.

    A name may come with several versions. The resolver takes the highest that fits.
    """
    if cell.id in previous:
        own = _versions(previous[cell.id])
    else:
        relatives = [image for image in previous.values() if _is_relative(image, cell)]
        own = _versions(relatives[0]) if relatives else {}
        own = {name: version for name, version in own.items() if not library_of(name)}
    shared = set()
    for neighbour, image in neighbours:
        for file in image.wheels:
            if file.name not in own and _is_shared(library_of(file.name), neighbour, cell):
                shared.add((file.name, file.version))
    return (*own.items(), *sorted(shared))


def _versions(image: LockedImage) -> dict[str, str]:
    tools: list[LockedFile] = []
    for source in image.sources:
        tools.extend(source.build_wheels)
    archives = [source.archive for source in image.sources if source.archive]
    return {file.name: file.version for file in (*tools, *archives, *image.wheels)}


def _is_relative(image: LockedImage, cell: Cell) -> bool:
    """Return True if the image has the cell's framework release and Python.

    A change of cuDNN or of add-ons gives a cell a new id, and should not upgrade the rest.
    """
    stack = image.stack
    same_release = (stack.framework, stack.version) == (cell.framework, cell.version)
    return same_release and starts_with(stack.python, minor_of(cell.python))


def _is_shared(library: str | None, neighbour: Cell, cell: Cell) -> bool:
    """Return True for NVIDIA's libraries, except a version that only the neighbour names."""
    if library in ("cudnn", "nccl"):
        return getattr(neighbour, library) in (AUTO, getattr(cell, library))
    return library is not None
