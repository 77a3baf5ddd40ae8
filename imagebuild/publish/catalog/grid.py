"""The whole matrix as a table: a row for each framework release, a column for each CUDA."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from imagebuild.compat.sweep import SweepStatus
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.matrix.plan import Plan
from imagebuild.model.finding import Finding, Severity
from imagebuild.model.versions import numbers


@dataclass(frozen=True)
class Square:
    id: str
    label: str  # what its row and column do not say: py3.12
    state: Literal["listed", "missing", "dropped"]
    reasons: tuple[Finding, ...]
    sweep: SweepStatus


@dataclass(frozen=True)
class Grid:
    columns: list[str]
    rows: dict[str, dict[str, list[Square]]]  # by title, then by column


def make_grid(plan: Plan, listed: Collection[str]) -> Grid:
    dropped = {judgement.cell.id for judgement in plan.dropped}
    rows: dict[str, dict[str, list[Square]]] = defaultdict(lambda: defaultdict(list))
    judgements = sorted(
        (*plan.images, *plan.dropped),
        key=lambda each: (
            each.cell.framework,
            numbers(each.cell.version),
            numbers(each.cell.python),
        ),
    )
    for judgement in judgements:
        cell = judgement.cell
        square = Square(
            id=cell.id,
            label=cell.id.partition(f"-cuda{cell.cuda}-")[2],
            state="dropped" if cell.id in dropped else "listed" if cell.id in listed else "missing",
            reasons=tuple(f for f in judgement.findings if f.severity is Severity.ERROR),
            sweep=judgement.sweep,
        )
        rows[f"{FRAMEWORKS[cell.framework].title} {cell.version}"][cell.cuda].append(square)
    return Grid(sorted({each.cell.cuda for each in judgements}, key=numbers), rows)
