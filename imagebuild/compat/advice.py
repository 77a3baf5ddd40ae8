"""Fills in the axes that a question leaves out, with the values that work best."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from imagebuild.compat.bases import base_for, describe_base
from imagebuild.compat.catalogue import releases
from imagebuild.compat.judge import judge
from imagebuild.compat.judgement import Judgement, Verdict
from imagebuild.compat.nearest import nearest, nearest_python
from imagebuild.compat.nvidia_wheels import toolkits
from imagebuild.compat.sweep import SweepStatus
from imagebuild.frameworks.build import Build
from imagebuild.model.cell import Cell
from imagebuild.model.locked import PYPI
from imagebuild.model.versions import minor_of, numbers

OPEN = ""  # as a cell's version, CUDA or Python: choose one. A CUDA may be a bare major
PREFERRED_PYTHON = "3.12"  # the most packages have wheels for it


@dataclass(frozen=True)
class Advice:
    answer: Judgement
    others: tuple[Judgement, ...]  # if refused, the nearest; else a newer one that is less sure


def advise(question: Cell, variant: str | None = None) -> Advice:
    """The newest of the cells with the fewest faults. `variant` names one build by its CUDA."""
    base_cuda = minor_of(describe_base(question.base).cuda or "")
    question = replace(question, cuda=question.cuda or variant or base_cuda)
    judgements = []
    for judgement in _judgements(question, variant):
        judgements.append(judgement)
        if judgement.verdict is Verdict.OK and judgement.sweep is SweepStatus.PASSED:
            break
    answer = min(judgements, key=_faults)
    if answer.verdict is Verdict.REFUSED:
        return Advice(answer, nearest(answer.cell) or _unless_refused(judge(answer.cell)))
    newest = next(j for j in judgements if j.verdict is not Verdict.REFUSED)
    return Advice(answer, (newest,) if newest.cell.version != answer.cell.version else ())


def _faults(judgement: Judgement) -> tuple[int, bool, int, bool]:
    unproven = judgement.sweep is not SweepStatus.PASSED
    return len(judgement.errors), judgement.build is None, len(judgement.warnings), unproven


def _unless_refused(judgement: Judgement) -> tuple[Judgement, ...]:
    """Only the named variant was at fault: the same cell works on the build that CUDA chooses."""
    return (judgement,) if judgement.verdict in (Verdict.OK, Verdict.WARN) else ()


def _judgements(question: Cell, variant: str | None) -> Iterator[Judgement]:
    """In order of preference: the newest release, then PyPI's build, then the newest CUDA."""
    known = releases(question.framework)
    for version in [question.version] if question.version else reversed(known):
        # A release that the data lacks is taken to be like the one before it.
        like = max((v for v in known if numbers(v) <= numbers(version)), key=numbers, default=None)
        builds = known[like or next(iter(known))]
        named = [b for b in builds if b.cuda == variant and version in known] or None
        for cuda in _cudas(question, builds):
            base = base_for(question.base, cuda, question.platform)
            python = question.python or nearest_python(builds[0], PREFERRED_PYTHON)
            cell = replace(question, version=version, cuda=cuda, python=python, base=base)
            yield judge(cell, named)


def _cudas(question: Cell, builds: tuple[Build, ...]) -> list[str]:
    """The builds' own CUDAs, then the others of those majors, or of the one asked for."""
    if len(numbers(question.cuda)) > 1:
        return [question.cuda]
    ordered = sorted(builds, key=lambda b: (b.source == PYPI, numbers(b.cuda)), reverse=True)
    majors = set(numbers(question.cuda)) or {numbers(build.cuda)[0] for build in builds}
    cudas = [*(b.cuda for b in ordered), *map(minor_of, reversed(toolkits(question.platform)))]
    wanted = [cuda for cuda in dict.fromkeys(cudas) if numbers(cuda)[0] in majors]
    return wanted or [f"{question.cuda}.0"]
