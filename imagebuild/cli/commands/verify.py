"""`imagebuild verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from imagebuild.cli.options import AsJson, MatrixFile
from imagebuild.cli.output import finding_lines, print_json, print_table, say
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError

if TYPE_CHECKING:
    from imagebuild.engine.client import Engine
    from imagebuild.model.report import Report


def command(
    image: Annotated[
        str, typer.Argument(help="An id of the matrix, or any image.", show_default=False)
    ],
    gpu: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A card that it must have code for. May be repeated."),
    ] = None,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Fail if the GPU tier cannot run.")
    ] = False,
    framework: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The one to test, in a foreign image that has several."),
    ] = None,
    timeout: Annotated[
        int, typer.Option(metavar="SECONDS", min=1, max=86400, help="The time limit.")
    ] = 600,
    junit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the report as JUnit XML.")
    ] = None,
    as_json: AsJson = False,
    file: MatrixFile = DEFAULT_MATRIX,
) -> None:
    """Test an image in a container: what it really loads, and which GPUs it has code for.

    Examples:

    imagebuild verify torch2.8.0-cuda12.8-py3.12 --gpu H800

    imagebuild verify pytorch/pytorch:latest --require-gpu --junit report.xml
    """
    from imagebuild.compat.gpus import find_gpu
    from imagebuild.engine.client import Engine
    from imagebuild.launchers.launch import is_image_file
    from imagebuild.run.naming import resolve_image
    from imagebuild.site.files import write_atomically
    from imagebuild.verify.junit import junit_xml
    from imagebuild.verify.verification import verify_image

    # Bad usage is told before the engine is asked anything.
    cards = [name for names in gpu or () for name in names.split(",") if find_gpu(name)]
    framework = framework and _framework_name(framework)
    reference = resolve_image(image, file).reference
    if is_image_file(reference):
        raise InputError(f"{image} is a file.", "Verify the image that it was exported from.")
    engine = Engine.connect()
    report = verify_image(
        engine,
        _at_hand(engine, reference),
        gpus=cards,
        require_gpu=require_gpu,
        timeout=timeout,
        framework=framework,
        notify=say,
    )
    if as_json:
        print_json(report.as_json())
    else:
        _show(report, reference)
    if junit:
        write_atomically(junit, junit_xml(report, reference))
    raise typer.Exit(0 if report.passed else 1)


def _at_hand(engine: "Engine", reference: str) -> str:
    """Pull it if need be. A name with no slash is a local one, as the default repository is."""
    from imagebuild.registry.reference import Reference
    from imagebuild.site.settings import load_site

    if "/" not in reference or engine.find_image(reference):
        return reference
    source = str(Reference.parse(reference).through(load_site().registry_mirror))
    say(f"Pulling {source}")
    return engine.pull(source, f"linux/{engine.architecture}").id


def _framework_name(spelling: str) -> str:
    from imagebuild.frameworks import FRAMEWORKS, find_framework

    framework = find_framework(spelling)
    if framework is None:
        raise InputError(
            f"{spelling!r} is not a framework.", f"Use one of {', '.join(FRAMEWORKS)}."
        )
    return framework.name


def _show(report: "Report", reference: str) -> None:
    print_table(
        ["check", "status", "detail"], [(c.name, c.status, c.detail) for c in report.checks]
    )
    for finding in report.findings:
        print(f"\n{finding.severity}: {finding_lines(finding)}")
    tiers = " and ".join(f"the {tier.replace('gpu', 'GPU')} tier" for tier in report.tiers_passed)
    print(f"\n{reference} " + (f"passed {tiers}." if report.passed else "failed."))
