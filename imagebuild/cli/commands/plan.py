"""`imagebuild plan`."""

import gc
import json
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from imagebuild.cli.options import AsJson, MatrixFile, Pattern
from imagebuild.cli.output import warn
from imagebuild.model.cell import DEFAULT_MATRIX

if TYPE_CHECKING:
    from imagebuild.matrix.plan import Plan

Everything = Annotated[
    bool, typer.Option("--all", help="Show every reason and every dropped cell, not a summary.")
]


def command(
    pattern: Pattern = None,
    file: MatrixFile = DEFAULT_MATRIX,
    as_json: AsJson = False,
    everything: Everything = False,
    changed: Annotated[
        bool,
        typer.Option("--changed", help="Only what the engine and the registry lack, and why."),
    ] = False,
    form: Annotated[
        Literal["text", "json", "github"],
        typer.Option("--format", help="`github` prints a job matrix for GitHub Actions."),
    ] = "text",
    disk: Annotated[str, typer.Option(metavar="SIZE", help="Each job's disk budget.")] = "13g",
) -> None:
    """Expand the matrix and judge each cell, offline: what will be built, and what cannot work.

    \b
    Examples:
      imagebuild plan 'torch*-cuda12.8-*'
      imagebuild plan --changed --format github
    """
    gc.disable()  # the cells all live to the end, so looking for garbage among them is wasted time
    from imagebuild.matrix.expand import load_matrix
    from imagebuild.matrix.plan import judge_matrix, require_workable

    whole = judge_matrix(load_matrix(file))
    for warning in whole.warnings:
        warn(warning)
    as_json = as_json or form == "json"
    if changed or form == "github":
        from imagebuild.cli.work import show_changes, show_jobs

        require_workable(whole)
        if form == "github":
            show_jobs(whole, pattern, disk, changed=changed)
        else:
            show_changes(whole, pattern, as_json=as_json)
        return
    plan = whole.narrowed(pattern)
    if as_json:
        _print_json(plan)
    elif plan.images or everything:  # otherwise the error says it all
        _show(plan, everything)
    require_workable(whole)
    whole.select(pattern)


def _show(plan: "Plan", everything: bool) -> None:
    from imagebuild.cli.judgements import show_dropped, show_images

    if plan.images:
        show_images(plan.images, everything=everything)
    show_dropped(plan.dropped, everything=everything)
    print(f"\n{len(plan.images)} to build, {len(plan.dropped)} dropped.")


def _print_json(plan: "Plan") -> None:
    """A line for each cell: `indent` would take `json` several times as long."""
    images, dropped = (
        ",".join(f"\n  {json.dumps(judgement.as_json())}" for judgement in judgements)
        for judgements in (plan.images, plan.dropped)
    )
    print(f'{{"images": [{images}\n], "dropped": [{dropped}\n]}}')
