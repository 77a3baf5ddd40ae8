"""The matrix, judged: which images will be built, and why the other cells will not."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path

from imagebuild.compat.advice import describe_alternative, nearest
from imagebuild.compat.judge import Judgement, Verdict, judge
from imagebuild.matrix.expand import Matrix, load_matrix
from imagebuild.matrix.tags import filled_tags, tag_faults
from imagebuild.model.defaults import Compression
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.scan import ScanPolicy

_MOST_EXPLAINED = 5


@dataclass(frozen=True)
class Plan:
    """A matrix whose cells are judged: the images to build, and the dropped cells."""

    file: Path
    repository: str
    release: str | None
    launchers: tuple[str, ...]
    images: tuple[Judgement, ...]  # sorted by id, as is `dropped`
    dropped: tuple[Judgement, ...]
    warnings: tuple[str, ...] = ()  # about the file, not about a cell
    compression: Compression = "gzip"
    scan: ScanPolicy | None = None

    @property
    def folder(self) -> Path:
        """The folder that the matrix's paths are relative to."""
        return self.file.absolute().parent

    def narrowed(self, pattern: str | None) -> "Plan":
        """Return the plan with only the cells that match a glob. Raise InputError if none do."""
        if pattern is None:
            return self
        images = _matching(self.images, pattern)
        dropped = _matching(self.dropped, pattern)
        if not images and not dropped:
            raise InputError(
                f"No image of {self.file} matches {pattern!r}.", _suggestion(pattern, self.images)
            )
        return replace(self, images=images, dropped=dropped)

    def select(self, pattern: str | None) -> tuple[Judgement, ...]:
        """Return the images whose id matches a glob. Raise FailedError if all are dropped."""
        narrowed = self.narrowed(pattern)
        if not narrowed.images:
            raise _refusal(f"Every cell that matches {pattern!r} is refused.", narrowed.dropped)
        return narrowed.images


def load_plan(file: Path) -> Plan:
    """Read a matrix file and judge its cells. Raise FailedError as `require_workable` does."""
    plan = judge_matrix(load_matrix(file))
    require_workable(plan)
    return plan


def judge_matrix(matrix: Matrix) -> Plan:
    """Judge every cell, and return the plan even if it has nothing to build."""
    # Judging can move a cell to a neighbouring patch release, and so onto another cell's id.
    by_id: dict[str, Judgement] = {}
    for cell in matrix.cells:
        judgement = judge(cell)
        earlier = by_id.get(judgement.cell.id)
        if earlier and earlier.cell.required and cell.required and earlier.cell != judgement.cell:
            raise InputError(
                f"Two different `include` entries of {matrix.file} both become {earlier.cell.id}.",
                "Give one of them a `name`.",
            )
        # A required cell wins, and among equals, the one that had this id before it was judged.
        if not earlier or (cell.required, judgement.cell == cell) > (earlier.cell.required, False):
            by_id[judgement.cell.id] = judgement
    ordered = [_with_filled_tags(by_id[name], matrix.release) for name in sorted(by_id)]
    images = tuple(each for each in ordered if each.verdict is not Verdict.REFUSED)
    if fault := next(tag_faults(each.cell for each in images), None):
        raise InputError(
            f"{matrix.file}: {fault}",
            "Change `tags`. To tell images apart, use a placeholder such as {cuda} or {id}, or"
            " give the tag to one image under `overrides`.",
        )
    return Plan(
        file=matrix.file,
        repository=matrix.repository,
        release=matrix.release,
        launchers=matrix.launchers,
        images=images,
        dropped=tuple(each for each in ordered if each.verdict is Verdict.REFUSED),
        warnings=matrix.warnings,
        compression=matrix.compression,
        scan=matrix.scan,
    )


def _with_filled_tags(judgement: Judgement, release: str | None) -> Judgement:
    cell = judgement.cell
    if not cell.tags:
        return judgement
    return replace(judgement, cell=replace(cell, tags=filled_tags(cell.tags, cell, release)))


def require_workable(plan: Plan) -> None:
    """Raise FailedError if an `include` entry is refused, or if nothing is left to build."""
    if required := [each for each in plan.dropped if each.cell.required]:
        raise _refusal(f"{plan.file} names under `include` what cannot work.", required)
    if plan.dropped and not plan.images:
        raise _refusal(f"No cell of {plan.file} can work.", plan.dropped)
    if not plan.images:
        raise FailedError(f"`exclude` removes every cell of {plan.file}.", "Remove an entry of it.")


def _refusal(message: str, refused: Sequence[Judgement]) -> FailedError:
    """Return an error that explains the refused cells that are closest to working."""
    shown = sorted(refused, key=lambda each: len(each.errors))[:_MOST_EXPLAINED]
    findings = []
    for judgement in shown:
        for finding in judgement.errors:
            findings.append(replace(finding, message=f"{judgement.cell.id}: {finding.message}"))
    lines = [f"And {len(refused) - len(shown)} more."] if len(refused) > len(shown) else []
    for each in shown:
        if working := [describe_alternative(each.cell, near) for near in nearest(each.cell)]:
            lines.append(f"Nearest to {each.cell.id}: {', '.join(working)}")
    lines.append("To overrule a cause, name it under `allow`.")
    return FailedError(message, "\n".join(lines), findings)


def _matching(judgements: Iterable[Judgement], pattern: str) -> tuple[Judgement, ...]:
    return tuple(each for each in judgements if fnmatchcase(each.cell.id, pattern.lower()))


def _suggestion(pattern: str, images: Sequence[Judgement]) -> str:
    if _matching(images, f"*{pattern}*"):
        return f"A pattern must match the whole id: try '*{pattern}*'."
    close = get_close_matches(pattern[:200], [each.cell.id for each in images[:2000]], n=3)
    if close:
        return f"Did you mean {' or '.join(close)}?"
    return "`imagebuild plan` lists the ids."
