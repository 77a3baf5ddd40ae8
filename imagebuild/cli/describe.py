"""The commands that describe a matrix or a combination, offline."""

import gc
import json
import shlex
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import imagebuild
from imagebuild.cli.options import AsJson, HostFile, MatrixFile, Pattern
from imagebuild.cli.output import TERMINAL, print_json, print_table, say, warn
from imagebuild.model.cell import AUTO, DEFAULT_BASE, DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.sizes import parse_size

if TYPE_CHECKING:
    from imagebuild.matrix.plan import Plan

_BEST = "Left out, the best is chosen."
Everything = Annotated[
    bool, typer.Option("--all", help="Show every reason and every dropped cell, not a summary.")
]


def init(
    file: MatrixFile = DEFAULT_MATRIX,
    ci: Annotated[
        Literal["github"] | None,
        typer.Option(help="Also write workflows that publish the images. A matrix may exist."),
    ] = None,
) -> None:
    """Write a starter matrix: PyTorch 2.8.0, CUDA 12.8 and Python 3.12. It never overwrites.

    Example: imagebuild init && imagebuild build
    """
    imagebuild.Project.init(file, ci=ci, reporter=TERMINAL)
    option = "" if file == DEFAULT_MATRIX else f" -f {shlex.quote(str(file))}"
    if ci:
        say(f"Next: `imagebuild render{option}`, then commit it all.")
    else:
        say(f"Next: `imagebuild plan{option}`, then `imagebuild build{option}`.")


def plan(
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
    project = imagebuild.Project.load(file, reporter=TERMINAL)
    for warning in project.plan().warnings:
        warn(warning)
    as_json = as_json or form == "json"
    if form == "github":
        try:
            budget = parse_size(disk)
        except ValueError as error:
            raise InputError(f"--disk: {error}.") from error
        jobs = project.jobs(pattern, disk=budget, changed=changed)
        print(json.dumps({"include": [job.as_json() for job in jobs]}))  # a step's output is a line
    elif changed:
        _show_changes(project.changes(pattern), project.plan(pattern), as_json)
    else:
        _show_plan(project.plan(pattern), as_json, everything)
        project.workable_plan().select(pattern)


def check(
    framework: Annotated[
        str, typer.Option(help="A framework, with a release or without: torch==2.8.0, torch.")
    ],
    cuda: Annotated[str | None, typer.Option(help=f"Such as 12.8, cu128 or 12. {_BEST}")] = None,
    python: Annotated[str | None, typer.Option(help=f"Such as 3.12. {_BEST}")] = None,
    cudnn: Annotated[str, typer.Option(help="Such as 9.12.")] = AUTO,
    nccl: Annotated[str, typer.Option(help="Such as 2.28.")] = AUTO,
    gpu: Annotated[
        list[str] | None, typer.Option(help="A card to serve: H800, 'RTX 4090', sm_90. Repeatable.")
    ] = None,
    driver: Annotated[str | None, typer.Option(help="The host's: 535.104.05, or 535.")] = None,
    base: Annotated[str, typer.Option(help="The base image.")] = DEFAULT_BASE,
    platform: Annotated[str, typer.Option(help="linux/amd64 or linux/arm64.")] = "linux/amd64",
    addon: Annotated[
        list[str] | None, typer.Option(help="An add-on, such as devel. Repeatable.")
    ] = None,
    host: HostFile = None,
    as_json: AsJson = False,
) -> None:
    """Say whether one combination can work, and if not, the nearest that can.

    It needs no matrix, engine or network. The exit status is 1 for a refusal.

    \b
    Examples:
      imagebuild check --framework torch==2.8.0 --cuda 12.8 --python 3.12 --gpu 'RTX 4090'
      imagebuild check --framework torch --gpu H800 --driver 535
    """
    from imagebuild.cli.judgements import show_alternatives, show_judgement

    advice = imagebuild.check(
        framework,
        cuda=cuda,
        python=python,
        cudnn=cudnn,
        nccl=nccl,
        gpus=gpu or (),
        driver=driver,
        base=base,
        platform=platform,
        addons=addon or (),
        host=host,
    )
    answer, refused = advice.answer, bool(advice.answer.errors)
    if as_json:
        others = [other.as_json() for other in advice.others]
        nearest, newer = (others, []) if refused else ([], others)
        print_json({**answer.as_json(), "nearest": nearest, "newer": newer})
    else:
        show_judgement(answer)
        show_alternatives("Nearest that work:" if refused else "Newer:", answer.cell, advice.others)
        if refused and not advice.others:
            print("\nNo release of this framework works with what must stay as it is.")
    raise typer.Exit(int(refused))


def schema() -> None:
    """Print the matrix file's JSON Schema, for editors.

    Example: imagebuild schema > matrix.schema.json
    """
    print_json(imagebuild.Project.schema())


def _show_plan(plan: "Plan", as_json: bool, everything: bool) -> None:
    from imagebuild.cli.judgements import show_dropped, show_images

    if as_json:  # a line for each cell: `indent` would take several times as long
        images, dropped = (
            ",".join(f"\n  {json.dumps(judgement.as_json())}" for judgement in judgements)
            for judgements in (plan.images, plan.dropped)
        )
        print(f'{{"images": [{images}\n], "dropped": [{dropped}\n]}}')
    elif plan.images or everything:  # otherwise the error says it all
        if plan.images:
            show_images(plan.images, everything=everything)
        show_dropped(plan.dropped, everything=everything)
        print(f"\n{len(plan.images)} to build, {len(plan.dropped)} dropped.")


def _show_changes(reasons: dict[str, tuple[str, ...]], plan: "Plan", as_json: bool) -> None:
    changed = {name: why for name, why in reasons.items() if why}
    if as_json:
        images = [
            j.as_json() | {"reasons": changed[j.cell.id]}
            for j in plan.images
            if j.cell.id in changed
        ]
        print_json({"images": images, "dropped": [each.as_json() for each in plan.dropped]})
        return
    if changed:
        print_table(["IMAGE", "WHY"], ([name, "; ".join(why)] for name, why in changed.items()))
        print()
    print(f"{len(changed)} to build, {len(reasons) - len(changed)} up to date.")
