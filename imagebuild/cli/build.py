"""The commands that lock, render, build, verify and clean images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import imagebuild
from imagebuild.cli.app import AS_JSON, ENGINE, FILE, PATTERNS, argument, option, switch
from imagebuild.cli.output import (
    TERMINAL,
    finding_lines,
    print_json,
    print_table,
    say,
    show_error,
    warn,
)
from imagebuild.engine.interface import BuildEngine
from imagebuild.model.claims import STAND_IN_BASES
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.finding import Cause
from imagebuild.model.report import Report, Tier
from imagebuild.model.sizes import human_size
from imagebuild.projects.outputs import remember
from imagebuild.util.files import write_atomically

if TYPE_CHECKING:
    from imagebuild.build.builder import BuildResult

_MOST_STALE_SHOWN = 10
_TEST_GPUS = option("The GPUs to test on: all, none, or indexes such as 0,2.", metavar="IDS")
_TIMEOUT = option("The time limit of the tests.", default=600, metavar="SECONDS", min=1, max=86400)


def lock(
    file: Path = FILE,
    check: bool = switch("--check", "Only say, offline, whether the lock is current."),
    upgrade: bool = switch("--upgrade", "Forget every pin, and take the newest that fit."),
    upgrade_packages: list[str] | None = option(
        "Forget the pin of one package or model. May be repeated.",
        "--upgrade-package",
        "-P",
        metavar="NAME",
    ),
    refresh_base: bool = switch("--refresh-base", "Pin each base's newest digest."),
) -> None:
    """Pin every file of every image, by hash, in a lock file beside the matrix.

    Only cells that are new or have changed are resolved, and they keep the pins that still fit.

    Examples:

        imagebuild lock

        imagebuild lock --check

        imagebuild lock --upgrade-package transformers

        imagebuild lock --upgrade -f images/matrix.yaml
    """
    if check and (upgrade or upgrade_packages or refresh_base):
        raise InputError(
            "--check changes nothing, so it cannot go with --upgrade or --refresh-base.",
            "Give one of them.",
        )
    project = imagebuild.Project.load(file, reporter=TERMINAL)
    locked = project.lock(
        check=check,
        upgrade=upgrade,
        upgrade_packages=upgrade_packages or (),
        refresh_base=refresh_base,
    )
    if check:
        say(f"{file.with_suffix('.lock')} is current.")
        return
    for id_, findings in locked.dropped.items():
        warn("\n".join([f"{id_} is dropped:", *(finding_lines(f, "  ") for f in findings)]))
    if dropped := project.plan().dropped:
        say(f"Cells that cannot work were left out ({len(dropped)}): see `imagebuild plan`.")
    rows = []
    for image in locked.images.values():
        stack = image.stack
        files = image.wheels + image.python + image.compiler + image.forward_driver
        size = human_size(sum(each.size for each in files))
        rows.append([image.id, stack.cuda, stack.cudnn, stack.nccl or "none", stack.python, size])
    print_table(["Image", "CUDA", "cuDNN", "NCCL", "Python", "Download"], rows)


def render(
    file: Path = FILE,
    check: bool = switch("--check", "Write nothing, and fail if a file is stale. Offline."),
) -> None:
    """Write each image's Dockerfile and launchers in dockerfiles/<id>/.

    Example: imagebuild render && docker build dockerfiles/torch2.8.0-cuda12.8-py3.12
    """
    stale = imagebuild.Project.load(file, reporter=TERMINAL).render(check=check)
    if stale and check:
        shown = "".join(f"\n  {path}" for path in stale[:_MOST_STALE_SHOWN])
        more = ""
        if len(stale) > _MOST_STALE_SHOWN:
            more = f"\n  and {len(stale) - _MOST_STALE_SHOWN} more"
        raise FailedError(f"These files are stale:{shown}{more}", "Run `imagebuild render`.")
    folder = file.parent / "dockerfiles"
    say(f"Wrote {folder}." if stale else f"{folder} is up to date.")


def build(
    patterns: list[str] | None = PATTERNS,
    file: Path = FILE,
    jobs: int = option("Images to build at once.", "--jobs", "-j", default=1, min=1),
    push: bool = switch("--push", "Publish each image that passes."),
    hold: bool = switch("--hold", "With --push: leave the public tags to a later `push`."),
    free: bool = switch("--free", "Remove each image once it is done."),
    force: bool = switch("--force", "Build images that are up to date too."),
    take_over: bool = switch("--take-over", "Replace tags that another project holds."),
    refresh: bool = switch(
        "--refresh", "Build all again on a fresh base, and run every command again."
    ),
    splice: bool = option(
        "Assemble the image, or have the engine build it.", "--splice/--no-splice", default=True
    ),
    builder: str | None = option("Hand the Dockerfiles to a buildx builder.", metavar="NAME"),
    require_gpu: bool = switch("--require-gpu", "Fail an image if the GPU tier cannot run."),
    gpus: str | None = _TEST_GPUS,
    timeout: int = _TIMEOUT,
    engine: BuildEngine | None = ENGINE,
    verbose: bool = switch("--verbose", "Show each line of the logs."),
    as_json: bool = AS_JSON,
) -> None:
    """Lock if needed, render, build and verify. An image gets its tag once it has passed.

    Example: imagebuild build 'torch2.8*' --push
    """
    from imagebuild.cli.progress import build_progress

    with build_progress(verbose) as reporter:
        results = imagebuild.Project.load(file, reporter=reporter).build(
            *patterns or (),
            push=push,
            hold=hold,
            jobs=jobs,
            free=free,
            force=force,
            take_over=take_over,
            refresh=refresh,
            splice=splice,
            builder=builder,
            require_gpu=require_gpu,
            gpu_ids=_gpu_ids(gpus, require_gpu),
            timeout=timeout,
            engine=engine,
        )
    if as_json:
        print_json({"images": [result.as_json() for result in results]})
    else:
        print_table(["image", "result", "size", "time", "notes"], map(_build_row, results))
        passed = next((result for result in results if not result.error), None)
        if passed and (push or not free):
            say(f"\n{_how_to_start(passed)}")
    _show_warnings(results)
    _show_failures(results)
    raise typer.Exit(max((r.error.exit_status for r in results if r.error), default=0))


def verify(
    image: str | None = argument("An id of the matrix, any image, or a SIF file.", None),
    here: bool = switch("--here", "Test the environment that this runs in, with no engine."),
    write_probe: Path | None = option(
        "Only write a script that gathers the facts where there is just Python.", metavar="FILE"
    ),
    facts: Path | None = option("Judge what that script printed.", metavar="FILE"),
    gpu: list[str] | None = option(
        "A card that it must have code for. May be repeated.", metavar="NAME"
    ),
    gpus: str | None = _TEST_GPUS,
    require_gpu: bool = switch("--require-gpu", "Fail if the GPU tier cannot run."),
    framework: str | None = option(
        "The one to test, in a foreign image that has several.", metavar="NAME"
    ),
    imports: list[str] | None = option(
        "A module that must import. May be repeated.", "--import", metavar="MODULE"
    ),
    excuse: list[str] | None = option("A package not to judge. May be repeated.", metavar="NAME"),
    skip: list[str] | None = option(
        "A check not to run, or a glob such as 'script:*'. May be repeated.", metavar="CHECK"
    ),
    timeout: int = _TIMEOUT,
    engine: BuildEngine | None = ENGINE,
    junit: Path | None = option("Also write the report as JUnit XML.", metavar="FILE"),
    as_json: bool = AS_JSON,
    file: Path = FILE,
) -> None:
    """Test an image in a container: what it really loads, and which GPUs it has code for.

    Examples:

    imagebuild verify torch2.8.0-cuda12.8-py3.12 --gpu H800

    imagebuild verify pytorch/pytorch:latest --require-gpu --junit report.xml

    srun --gres=gpu:1 imagebuild verify --here --import flash_attn
    """
    from imagebuild.inventory.naming import resolve_image
    from imagebuild.verification.junit import junit_xml

    demands: dict[str, Any] = {
        "gpus": gpu or (),
        "gpu_ids": _gpu_ids(gpus, require_gpu),
        "framework": framework,
        "imports": imports or (),
        "skip": skip or (),
        "timeout": timeout,
        "file": file,
    }
    if write_probe:
        imagebuild.write_probe(write_probe, image, **demands)
        say(f"Wrote {write_probe}. Where you want to test, run: python3 {write_probe} > facts.txt")
        say("Then judge the result here: imagebuild verify --facts facts.txt")
        return
    report = imagebuild.verify(
        image,
        here=here,
        facts=facts,
        require_gpu=require_gpu,
        excuse=excuse or (),
        engine=engine,
        reporter=TERMINAL,
        **demands,
    )
    reference = resolve_image(image, file).reference if image else report.image
    if as_json:
        print_json(report.as_json())
    else:
        _show_report(report, reference)
    if junit:
        write_atomically(junit, junit_xml(report, reference))
        remember([junit])
    raise typer.Exit(0 if report.passed else 1)


def shell(
    image: str = argument("An id of the matrix."),
    command: list[str] | None = argument("To run in place of the shell.", None, "[-- COMMAND]"),
    engine: BuildEngine | None = ENGINE,
    file: Path = FILE,
) -> None:
    """Open a shell in an image where its build failed or, if no step fails, at its end.

    Nothing that you change there is kept.

    Example: imagebuild shell torch2.8.0-cuda12.8-py3.12
    """
    project = imagebuild.Project.load(file, reporter=TERMINAL)
    raise typer.Exit(project.shell(image, command or (), engine=engine))


def clean(
    patterns: list[str] | None = PATTERNS,
    file: Path = FILE,
    everything: bool = switch("--all", "Other matrices' images, bases and fetched tools too."),
    dry_run: bool = switch("--dry-run", "Only list what would go."),
    engine: BuildEngine | None = ENGINE,
) -> None:
    """Remove this matrix's images, failed builds and cached downloads.

    With a pattern, only the matching images go. Nothing goes that imagebuild did not make here.

    Example: imagebuild clean 'tensorflow*'
    """
    imagebuild.clean(
        *patterns or (),
        everything=everything,
        dry_run=dry_run,
        engine=engine,
        file=file,
        reporter=TERMINAL,
    )


def _how_to_start(result: "BuildResult") -> str:
    from imagebuild.run.host import engine_if_any
    from imagebuild.run.stored import stored_images

    start = f"imagebuild run {result.id}"
    if result.reference in stored_images() and not engine_if_any(os.getenv("IMAGEBUILD_ENGINE")):
        return (
            f"Start one with: imagebuild export {result.id} --format sif && {start}\n"
            f"Or look inside with: imagebuild shell {result.id}"
        )
    return f"Start one with: {start}"


def _gpu_ids(text: str | None, required: bool) -> tuple[str, ...] | None:
    from imagebuild.run.options import parse_gpu_ids

    if text == "none" and required:
        raise InputError("--require-gpu cannot go with --gpus none.", "Give one of them.")
    if text == "none":
        return None
    if text is None or text == "all":
        return ()
    return parse_gpu_ids(text)


def _show_failures(results: Sequence["BuildResult"]) -> None:
    """Show each distinct error once: a dead network, say, fails many images alike."""
    shown: set[object] = set()
    for result in results:
        if not result.error:
            continue
        fault = (result.error.message, result.error.findings)
        if fault not in shown:
            shown.add(fault)
            say(f"\n{result.id}" + (f" (log: {result.log})" if result.log else ""))
            show_error(result.error)


def _show_warnings(results: Sequence["BuildResult"]) -> None:
    """Show each warning of verification once for all the images that passed with it."""
    images: dict[str, list[str]] = {}
    for result in results:
        if result.error or not result.report:
            continue
        for finding in result.report.findings:
            if finding.cause is not Cause.MEMLOCK_TOO_LOW:  # `run` and `doctor` tell of this host's
                images.setdefault(finding_lines(finding), []).append(result.id)
    for text, ids in images.items():
        warn(f"{', '.join(dict.fromkeys(ids))}: {text}")


def _build_row(result: "BuildResult") -> list[str]:
    return [
        result.reference,
        result.outcome.value,
        human_size(result.size) if result.size else "",
        f"{result.seconds:.0f} s" if result.seconds else "",
        "; ".join(_notes(result)),
    ]


def _notes(result: "BuildResult") -> list[str]:
    if result.error:
        return [result.error.message.splitlines()[0].rstrip(":")]
    notes = []
    if result.report:
        on_gpu = Tier.GPU in result.report.tiers_passed
        notes.append("verified on a GPU" if on_gpu else "verified, GPU tier skipped")
        if carried := sum(bool(check.carried_from) for check in result.report.checks):
            notes.append(f"{carried} checks carried over")
    if result.base_origin in STAND_IN_BASES:
        notes.append(f"{result.base_origin} base")
    if result.digest:
        sent = f"pushed {human_size(result.uploaded)}" if result.uploaded else "in the registry"
        notes.append(sent)
    return notes


def _show_report(report: Report, reference: str) -> None:
    print_table(
        ["check", "status", "detail"], [(c.name, c.status, c.detail) for c in report.checks]
    )
    for finding in report.findings:
        print(f"\n{finding.severity}: {finding_lines(finding)}")
    tiers = " and ".join(f"the {tier.replace('gpu', 'GPU')} tier" for tier in report.tiers_passed)
    print(f"\n{reference} " + (f"passed {tiers}." if report.passed else "failed."))
