"""Prints judgements for people."""

from collections.abc import Sequence

from imagebuild.cli.output import finding_lines, print_table, printable
from imagebuild.compat.advice import AXES, changed_axes, nearest
from imagebuild.compat.judge import Judgement, Verdict
from imagebuild.compat.sweep import sweep_result
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import Cell
from imagebuild.model.finding import Finding
from imagebuild.model.locked import PYPI

MOST_REASONS = 12
MOST_IDS = 3


def show_judgement(judgement: Judgement) -> None:
    """Print one cell in full: its verdict, what it would hold, and every finding."""
    print(printable(f"{judgement.cell.id}: {judgement.verdict}"))
    build = judgement.build
    if build and judgement.verdict is not Verdict.REFUSED:
        origin = "PyPI" if build.source == PYPI else f"{build.source} (known from its documents)"
        rows = {
            "build": f"for CUDA {build.cuda}, from {origin}",
            "cuDNN": judgement.cudnn,
            "NCCL": judgement.nccl,
            "GPU code": str(build.gpu_code),
            "driver": judgement.lowest_driver and f"{judgement.lowest_driver} or later",
            "sweep": _sweep(build),
        }
        print("\n".join(f"  {title:<9}{text}" for title, text in rows.items() if text))
    for finding in judgement.findings:
        print(_finding(finding, "  "))


def show_alternatives(title: str, cell: Cell, others: Sequence[Judgement]) -> None:
    """Print other cells under a title, each with what differs from `cell`."""
    if others:
        print(f"\n{title}")
    for other in others:
        causes = ", ".join(dict.fromkeys(finding.cause for finding in other.findings))
        print(
            printable(f"  {_alternative(cell, other)}" + (f"; warns of {causes}" if causes else ""))
        )


def _alternative(cell: Cell, other: Judgement) -> str:
    """Describe a cell by its id and its changes: `torch2.0.0-cuda11.8-py3.10 (cuda 11.8)`."""
    changed = changed_axes(cell, other.cell)
    changes = ", ".join(
        f"{cell.framework if axis == 'version' else axis} {getattr(other.cell, axis)}"
        for axis in AXES
        if axis in changed
    )
    return f"{other.cell.id} ({changes or 'on the build that this CUDA chooses'})"


def show_images(images: Sequence[Judgement], *, everything: bool = False) -> None:
    """Print a table of the cells that will be built, then each distinct warning once."""
    print_table(
        ("IMAGE", "VERDICT", "BUILD", "CUDNN", "NCCL", "DRIVER", "SWEEP"), map(_row, images)
    )
    groups: dict[Finding, list[Judgement]] = {}
    for image in images:
        for finding in image.findings:
            groups.setdefault(finding, []).append(image)
    _show_groups("Warnings:", groups, everything)


def show_dropped(dropped: Sequence[Judgement], *, everything: bool = False) -> None:
    """Print the refused cells grouped by their first reason, so that hundreds fit a screen."""
    groups: dict[Finding, list[Judgement]] = {}
    for judgement in dropped:
        groups.setdefault(judgement.findings[0], []).append(judgement)
    _show_groups(f"Dropped {_cells(len(dropped))}:", groups, everything)


def _show_groups(title: str, groups: dict[Finding, list[Judgement]], everything: bool) -> None:
    if groups:
        print(f"\n{title}")
    ordered = sorted(groups, key=lambda finding: -len(groups[finding]))
    shown = ordered if everything else ordered[:MOST_REASONS]
    for finding in shown:
        members = groups[finding]
        ids = [member.cell.id for member in (members if everything else members[:MOST_IDS])]
        more = f" and {len(members) - len(ids)} more" if len(members) > len(ids) else ""
        print(finding_lines(finding, "  "))
        print(printable(f"    {', '.join(ids)}{more}"))
        for other in nearest(members[0].cell, limit=1):
            of = " to the first" if len(members) > 1 else ""
            print(printable(f"    Nearest{of}: {_alternative(members[0].cell, other)}"))
    if rest := ordered[len(shown) :]:
        cells = {member.cell.id for finding in rest for member in groups[finding]}
        causes = ", ".join(sorted({finding.cause for finding in rest}))
        print(f"  {len(rest)} more reasons, for {_cells(len(cells))}: {causes}. --all shows them.")


def _sweep(build: Build) -> str:
    if result := sweep_result(build):
        return f"{result.status}: {result.id}, on {result.date}"
    return "untested: no image of this release line has been built"


def _row(image: Judgement) -> tuple[str, ...]:
    build = f"{image.build.source} (CUDA {image.build.cuda})" if image.build else None
    values = (build, image.cudnn, image.nccl, image.lowest_driver, image.sweep.value)
    return (image.cell.id, image.verdict.value, *(value or "-" for value in values))


def _finding(finding: Finding, indent: str) -> str:
    return f"{indent}{finding.severity}, {finding_lines(finding, indent).lstrip()}"


def _cells(count: int) -> str:
    return f"{count} cell{'' if count == 1 else 's'}"
