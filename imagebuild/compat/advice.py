"""Suggests cells: the best one for a question with open axes, and the nearest to a refused one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from imagebuild.compat.bases import base_for, describe_base, devel_base
from imagebuild.compat.builds import SweepStatus, accepts, cuda_position, releases
from imagebuild.compat.cuda import toolkits
from imagebuild.compat.judge import Judgement, Verdict, judge
from imagebuild.compat.rules import OLDEST_PYTHON
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.finding import Cause
from imagebuild.model.origins import PYPI
from imagebuild.model.versions import minor_of, numbers

OPEN = ""  # as a cell's version, CUDA or Python: choose one. A CUDA may be a bare major
PREFERRED_PYTHON = "3.12"  # the most packages have wheels for it
_AXES = ("version", "cuda", "cudnn", "nccl", "python", "base")
_OLD_BASE = "ubuntu:20.04"
_CURED_BY_OLD_BASE = (Cause.GLIBC_TOO_NEW, Cause.NATIVE_LIBRARY_PATH)


@dataclass(frozen=True)
class Advice:
    """The best cell for a question, and other cells worth showing."""

    answer: Judgement
    others: tuple[Judgement, ...]  # if refused, the nearest; else newer ones that are less sure


def advise(question: Cell, variant: str | None = None) -> Advice:
    """Return the newest cell with the fewest findings. `variant` names one build by its CUDA."""
    base_cuda = minor_of(describe_base(question.base).cuda or "")
    question = replace(question, cuda=question.cuda or variant or base_cuda)
    judgements = []
    for judgement in _judgements(question, variant):
        judgements.append(judgement)
        if judgement.verdict is Verdict.OK and judgement.sweep is SweepStatus.PASSED:
            break
    answer = min(judgements, key=_judgement_rank)
    if answer.verdict is Verdict.REFUSED:
        return Advice(answer, nearest(answer.cell) or _unless_refused(judge(answer.cell)))
    working = [j for j in judgements if j.verdict is not Verdict.REFUSED]
    unaided = [j for j in working if not j.forward_driver]
    newer = {j.cell.version: j for j in (working[0], *unaided[:1])}
    newer.pop(answer.cell.version, None)
    return Advice(answer, tuple(newer.values()))


def _judgement_rank(judgement: Judgement) -> tuple[int, bool, bool, int, bool]:
    return (
        len(judgement.errors),
        judgement.build is None,
        judgement.forward_driver is not None,
        len(judgement.warnings),
        judgement.sweep is not SweepStatus.PASSED,
    )


def _unless_refused(judgement: Judgement) -> tuple[Judgement, ...]:
    """Return the judgement if it works, as it does when only the named variant was at fault."""
    if judgement.verdict in (Verdict.OK, Verdict.WARN):
        return (judgement,)
    return ()


def _judgements(question: Cell, variant: str | None) -> Iterator[Judgement]:
    """Yield judgements in order of preference: newest release, PyPI's build, newest CUDA."""
    known = releases(question.framework)
    for version in [question.version] if question.version else reversed(known):
        # A release that the data lacks is taken to be like the one before it.
        like = max((v for v in known if numbers(v) <= numbers(version)), key=numbers, default=None)
        builds = known[like or next(iter(known))]
        named = [b for b in builds if b.cuda == variant and version in known] or None
        for cuda in _cudas(question, builds):
            base = base_for(question.base, cuda, question.platform)
            python = question.python or _nearest_python(builds[0], PREFERRED_PYTHON)
            cell = replace(question, version=version, cuda=cuda, python=python, base=base)
            yield judge(cell, named)


def _cudas(question: Cell, builds: tuple[Build, ...]) -> list[str]:
    """List the CUDAs to try: the builds' own, then the others of their majors or the one asked."""
    if len(numbers(question.cuda)) > 1:
        return [question.cuda]
    ordered = sorted(builds, key=lambda b: (b.source == PYPI, numbers(b.cuda)), reverse=True)
    majors = set(numbers(question.cuda)) or {numbers(build.cuda)[0] for build in builds}
    cudas = [*(b.cuda for b in ordered), *map(minor_of, reversed(toolkits(question.platform)))]
    wanted = [cuda for cuda in dict.fromkeys(cudas) if numbers(cuda)[0] in majors]
    return wanted or [f"{question.cuda}.0"]


def nearest(cell: Cell, limit: int = 3) -> tuple[Judgement, ...]:
    """Return the working cells nearest to a refused one, and none if it is not refused.

    Those with the fewest changed axes come first, and each changes another set of axes.
    """
    if judge(cell).verdict is not Verdict.REFUSED:
        return ()
    found: dict[frozenset[str], Judgement] = {}
    for moved, cells in _neighbours(cell):
        if any(changes <= moved for changes in found):
            continue
        for working in filter(None, map(_repaired, cells)):
            changes = changed_axes(cell, working.cell)
            if changes not in found or _doubts(working) < _doubts(found[changes]):
                found[changes] = working
            if changes == moved and not any(_doubts(working)):
                break
    minimal = []
    for candidate in found:
        if not any(other < candidate for other in found):
            minimal.append(candidate)
    minimal.sort(key=lambda changes: (len(changes), _doubts(found[changes])))
    return tuple(found[changes] for changes in minimal[:limit])


def changed_axes(cell: Cell, other: Cell) -> frozenset[str]:
    """Return the names of the axes on which two cells differ."""
    return frozenset(axis for axis in _AXES if getattr(cell, axis) != getattr(other, axis))


def describe_alternative(cell: Cell, other: Judgement) -> str:
    """Describe a cell by its id and its changes: `torch2.0.0-cuda11.8-py3.10 (cuda 11.8)`."""
    changed = changed_axes(cell, other.cell)
    settings = []
    for axis in _AXES:
        if axis in changed:
            label = cell.framework if axis == "version" else axis
            settings.append(f"{label} {getattr(other.cell, axis)}")
    changes = ", ".join(settings)
    return f"{other.cell.id} ({changes or 'on the build that this CUDA chooses'})"


def _nearest_python(build: Build, python: str) -> str:
    """Return the build's Python that is nearest to this one, and the newer of two as near."""
    wanted = numbers(python)[1]
    offered = [p for p in build.pythons if numbers(p) >= numbers(OLDEST_PYTHON)]
    return min(reversed(offered), key=lambda p: abs(numbers(p)[1] - wanted), default=python)


def _doubts(judgement: Judgement) -> tuple[bool, bool]:
    """Return whether it may not exist or fit the GPUs, and whether its line is unproven.

    A cell with fewer doubts is worth a longer way along the same axes.
    """
    unsure = any(f.cause in (Cause.GPU_ARCH_UNSUPPORTED, Cause.NO_DATA) for f in judgement.findings)
    unsure = unsure or judgement.forward_driver is not None
    return unsure, judgement.sweep is not SweepStatus.PASSED


def _neighbours(cell: Cell) -> Iterator[tuple[frozenset[str], Iterator[Cell]]]:
    """Yield each choice of moving the release or the CUDA, with its cells, nearest first."""
    known = releases(cell.framework)
    order = sorted({*known, cell.version}, key=numbers)
    here = order.index(cell.version)
    steps = sorted(range(-here, len(order) - here), key=lambda step: (abs(step), -step))
    versions = [order[here + step] for step in steps if step]
    minors = {minor_of(release) for release in toolkits(cell.platform)} - {cell.cuda}

    def cudas(version: str) -> list[str]:
        """List the CUDAs that a release accepts, first those with a build of their own."""
        builds = [build for build in known.get(version, ()) if build.platform is cell.platform]
        exact = {build.cuda for build in builds}
        wanted = cuda_position(cell.cuda)
        served = []
        for minor in minors:
            if any(accepts(build, minor) for build in builds):
                served.append(minor)
        return sorted(served, key=lambda c: (c not in exact, abs(cuda_position(c) - wanted), c))

    def cells(versions: list[str], move_cuda: bool) -> Iterator[Cell]:
        for version in versions:
            for cuda in cudas(version) if move_cuda else [cell.cuda]:
                yield replace(cell, version=version, cuda=cuda)

    yield frozenset(), cells([cell.version], move_cuda=False)
    yield frozenset({"cuda"}), cells([cell.version], move_cuda=True)
    yield frozenset({"version"}), cells(versions, move_cuda=False)
    yield frozenset({"version", "cuda"}), cells(versions, move_cuda=True)


def _repaired(cell: Cell) -> Judgement | None:
    """Change the other axes that stand in the cell's way, and return it if it then works."""
    judgement = judge(cell)
    if judgement.build is None:
        return None
    for change in _repairs(cell, judgement.build):
        if judgement.verdict is not Verdict.REFUSED:
            break
        attempt = judge(replace(judgement.cell, **change))  # type: ignore[arg-type]
        if len(attempt.errors) < len(judgement.errors):
            judgement = attempt
    if judgement.verdict in (Verdict.OK, Verdict.WARN):
        return judgement
    return None


def _repairs(cell: Cell, build: Build) -> Iterator[dict[str, str]]:
    python = _nearest_python(build, cell.python)
    if python != minor_of(cell.python):
        yield {"python": python}
    yield from ({axis: AUTO} for axis in ("cudnn", "nccl") if getattr(cell, axis) != AUTO)
    if cell.own_base:
        return
    if cell.base != DEFAULT_BASE:
        yield {"base": DEFAULT_BASE}
    if any(finding.cause in _CURED_BY_OLD_BASE for finding in judge(cell).errors):
        yield {"base": _OLD_BASE}
    if cell.addons or cell.content.sources:
        yield {"base": devel_base(cell.cuda, cell.platform)}
