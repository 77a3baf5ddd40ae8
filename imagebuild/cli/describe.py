"""The commands that describe a matrix or a combination, offline."""

import gc
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import typer

import imagebuild
from imagebuild.cli.app import AS_JSON, FILE, HOST, argument, option, switch
from imagebuild.cli.output import (
    TERMINAL,
    finding_lines,
    print_json,
    print_table,
    printable,
    say,
    warn,
)
from imagebuild.compat.advice import describe_alternative, nearest
from imagebuild.compat.builds import sweep_result
from imagebuild.compat.judge import Judgement, Verdict
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.defaults import DEFAULT_BASE, DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Finding
from imagebuild.model.origins import PYPI
from imagebuild.model.sizes import parse_size

if TYPE_CHECKING:
    from imagebuild.matrix.plan import Plan

_BEST = "Left out, the best is chosen."
MOST_REASONS = 12
MOST_IDS = 3


def init(
    file: Path = FILE,
    from_file: Path | None = option(
        "Only this file's packages, with no code.", "--from", metavar="FILE"
    ),
    package: list[str] | None = option("Only this package. Repeatable.", metavar="NAME"),
    gpu: list[str] | None = option("A card to serve: H800, 'RTX 4090', sm_90. Repeatable."),
    driver: str | None = option("The oldest among the hosts: 535.104.05, or 535."),
    ci: Literal["github", "gitlab"] | None = option(
        "Also write workflows that publish the images. A matrix may exist."
    ),
) -> None:
    """Write a matrix for the project in this folder, or else a starter. It never overwrites.

    \b
    Examples:
      imagebuild init && imagebuild build
      imagebuild init --package vllm --gpu H100 --driver 550
    """
    imagebuild.Project.init(
        file,
        from_file=from_file,
        packages=package or (),
        gpus=gpu or (),
        driver=driver,
        ci=ci,
        reporter=TERMINAL,
    )
    flag = "" if file == DEFAULT_MATRIX else f" -f {shlex.quote(str(file))}"
    if ci:
        say(f"Next: `imagebuild render{flag}`, then commit it all.")
    else:
        say(f"Next: `imagebuild plan{flag}`, then `imagebuild build{flag}`.")


def plan(
    pattern: str | None = argument("A glob over image ids, such as 'torch*'.", None),
    file: Path = FILE,
    as_json: bool = AS_JSON,
    everything: bool = switch("--all", "Show every reason and every dropped cell, not a summary."),
    changed: bool = switch("--changed", "Only what the engine and the registry lack, and why."),
    form: Literal["text", "json", "github", "gitlab"] = option(
        "`github` prints a job matrix, and `gitlab` a child pipeline.", "--format", default="text"
    ),
    disk: str = option("Each job's disk budget.", default="13g", metavar="SIZE"),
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
    if form in ("github", "gitlab"):
        from imagebuild.scaffold.ci import gitlab_jobs

        try:
            budget = parse_size(disk)
        except ValueError as error:
            raise InputError(f"--disk: {error}.") from error
        jobs = project.jobs(pattern, disk=budget, changed=changed)
        if form == "gitlab":
            print_json(gitlab_jobs(jobs))  # JSON is YAML too
        else:  # a step's output is one line
            print(json.dumps({"include": [job.as_json() for job in jobs]}))
    elif changed:
        _show_changes(project.changes(pattern), project.plan(pattern), as_json)
    else:
        _show_plan(project.plan(pattern), as_json, everything)
        project.workable_plan().select(pattern)


def check(
    framework: str = option(
        "A framework, with a release or without: torch==2.8.0, torch.", default=...
    ),
    cuda: str | None = option(f"Such as 12.8, cu128 or 12. {_BEST}"),
    python: str | None = option(f"Such as 3.12. {_BEST}"),
    cudnn: str = option("Such as 9.12.", default=AUTO),
    nccl: str = option("Such as 2.28.", default=AUTO),
    gpu: list[str] | None = option("A card to serve: H800, 'RTX 4090', sm_90. Repeatable."),
    driver: str | None = option("The host's: 535.104.05, or 535."),
    base: str = option("The base image.", default=DEFAULT_BASE),
    platform: str = option("linux/amd64 or linux/arm64.", default="linux/amd64"),
    addon: list[str] | None = option("An add-on, such as devel. Repeatable."),
    host: Path | None = HOST,
    as_json: bool = AS_JSON,
) -> None:
    """Say whether one combination can work, and if not, the nearest that can.

    It needs no matrix, engine or network. The exit status is 1 for a refusal.

    \b
    Examples:
      imagebuild check --framework torch==2.8.0 --cuda 12.8 --python 3.12 --gpu 'RTX 4090'
      imagebuild check --framework torch --gpu H800 --driver 535
    """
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
    answer = advice.answer
    refused = bool(advice.answer.errors)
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


def _json_lines(judgements: "Sequence[Judgement]") -> str:
    """Return the items of a JSON list, one on each line. `indent` takes several times as long."""
    return ",".join(f"\n  {json.dumps(judgement.as_json())}" for judgement in judgements)


def _show_plan(plan: "Plan", as_json: bool, everything: bool) -> None:
    if as_json:
        images = _json_lines(plan.images)
        dropped = _json_lines(plan.dropped)
        print(f'{{"images": [{images}\n], "dropped": [{dropped}\n]}}')
    elif plan.images or everything:  # otherwise the error says it all
        if plan.images:
            show_images(plan.images, everything=everything)
        show_dropped(plan.dropped, everything=everything)
        print(f"\n{len(plan.images)} to build, {len(plan.dropped)} dropped.")


def _show_changes(reasons: dict[str, tuple[str, ...]], plan: "Plan", as_json: bool) -> None:
    changed = {name: why for name, why in reasons.items() if why}
    if as_json:
        images = []
        for judgement in plan.images:
            if judgement.cell.id in changed:
                images.append(judgement.as_json() | {"reasons": changed[judgement.cell.id]})
        print_json({"images": images, "dropped": [each.as_json() for each in plan.dropped]})
        return
    if changed:
        print_table(["IMAGE", "WHY"], ([name, "; ".join(why)] for name, why in changed.items()))
        print()
    print(f"{len(changed)} to build, {len(reasons) - len(changed)} up to date.")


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
        warns = f"; warns of {causes}" if causes else ""
        print(printable(f"  {describe_alternative(cell, other)}{warns}"))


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
    """Print each finding once, with the cells that have it and the nearest that works."""
    if groups:
        print(f"\n{title}")
    ordered = sorted(groups, key=lambda finding: -len(groups[finding]))
    shown = ordered if everything else ordered[:MOST_REASONS]
    for finding in shown:
        members = groups[finding]
        shown_members = members if everything else members[:MOST_IDS]
        ids = [member.cell.id for member in shown_members]
        more = f" and {len(members) - len(ids)} more" if len(members) > len(ids) else ""
        print(finding_lines(finding, "  "))
        print(printable(f"    {', '.join(ids)}{more}"))
        for other in nearest(members[0].cell, limit=1):
            of = " to the first" if len(members) > 1 else ""
            print(printable(f"    Nearest{of}: {describe_alternative(members[0].cell, other)}"))
    if rest := ordered[len(shown) :]:
        cells: set[str] = set()
        for hidden in rest:
            cells.update(member.cell.id for member in groups[hidden])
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
    if count == 1:
        return "1 cell"
    return f"{count} cells"
