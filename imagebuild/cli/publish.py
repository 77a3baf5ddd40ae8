"""The commands that publish and export images."""

import shlex
import sys
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import imagebuild
from imagebuild.cli.app import AS_JSON, ENGINE, FILE, PATTERNS, argument, option, switch
from imagebuild.cli.output import TERMINAL, print_json, print_table, say
from imagebuild.engine.interface import BuildEngine
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.sizes import human_size


def push(
    patterns: list[str] | None = PATTERNS,
    file: Path = FILE,
    require_gpu: bool = switch("--require-gpu", "Move no tag until the GPU tier has passed."),
    hold: bool = switch("--hold", "Set only candidate-<id>. A later push moves the tags."),
    release: str | None = option(
        "Default: the matrix's. `none` sets no release tags.", metavar="VERSION"
    ),
    force: bool = switch("--force", "Push the local image even if its recipe is published."),
    take_over: bool = switch("--take-over", "Replace tags that another project holds."),
    engine: BuildEngine | None = ENGINE,
    as_json: bool = AS_JSON,
) -> None:
    """Publish verified images, each with its report and its SBOM. Tags move last.

    Example: imagebuild build && imagebuild push 'torch*'
    """
    pushed = imagebuild.Project.load(file, reporter=TERMINAL).push(
        *patterns or (),
        release=release,
        hold=hold,
        force=force,
        take_over=take_over,
        require_gpu=require_gpu,
        engine=engine,
    )
    results = [each.as_json() for each in pushed]
    if as_json:
        print_json({"images": results})
    else:
        _show_results(results)
    raise typer.Exit(FailedError.exit_status if any(each.error for each in pushed) else 0)


def promote(
    source: str = argument("A published image. With --release, it may be a whole repository."),
    destination: str | None = argument("The repository to copy it to. Default: its own.", None),
    release: str | None = option(
        "The release to take or, if the source lacks it, to make.", metavar="VERSION"
    ),
    require_gpu: bool = switch("--require-gpu", "Refuse an image that has not passed on a GPU."),
    take_over: bool = switch("--take-over", "Replace tags that another project holds."),
    no_signatures: bool = switch("--no-signatures", "Copy only the image, its report and SBOM."),
    file: Path = FILE,
    as_json: bool = AS_JSON,
) -> None:
    """Copy a published image with its evidence, or roll the moving tags back to it.

    It needs no engine and no matrix, and keeps the digest.

    \b
    Examples:
      imagebuild promote ghcr.io/acme/staging ghcr.io/acme/ml --release 1.5.0
      imagebuild promote ghcr.io/acme/ml --release 1.4.0
    """
    promoted = imagebuild.promote(
        source,
        destination,
        release=release,
        require_gpu=require_gpu,
        take_over=take_over,
        signatures=not no_signatures,
        file=file,
        reporter=TERMINAL,
    )
    results = [each.as_json() for each in promoted]
    if as_json:
        print_json({"images": results})
    else:
        _show_results(results)


def _show_results(results: list[dict[str, Any]]) -> None:
    rows = (
        [r["id"], r["status"], human_size(r.get("uploaded", 0)), " ".join(r.get("moved", ()))]
        for r in results
    )
    print_table(["IMAGE", "RESULT", "UPLOADED", "TAGS SET"], rows)


def sbom(
    image: str = argument("An id of the matrix, or any image."),
    platform: str | None = option("For a tag that serves two. Default: linux/amd64."),
    engine: BuildEngine | None = ENGINE,
    file: Path = FILE,
    as_json: bool = switch("--json", "It prints JSON anyway."),
) -> None:
    """Print an image's SBOM, as CycloneDX JSON. A published image is not pulled.

    Example: imagebuild sbom ghcr.io/acme/ml:torch2.8.0-cuda12.8-py3.12 | grype
    """
    print_json(
        imagebuild.sbom(image, platform=platform, engine=engine, file=file, reporter=TERMINAL)
    )


def login(
    folder: Path = argument("The folder to write. Point DOCKER_CONFIG at it afterwards."),
    file: Path = FILE,
) -> None:
    """Log a CI job in to the matrix's registry, and to its CI service's own.

    It reads IMAGEBUILD_REGISTRY_USER and IMAGEBUILD_REGISTRY_PASSWORD.

    Example: imagebuild login /tmp/logins && export DOCKER_CONFIG=/tmp/logins
    """
    for host in imagebuild.Project.load(file, reporter=TERMINAL).login(folder):
        say(f"Stored the login for {host}.")


def prune(
    file: Path = FILE,
    days: int = option(
        "Only images published more days ago.",
        "--older-than",
        default=14,
        min=0,
        max=36500,
        metavar="DAYS",
    ),
    delete: bool = switch("--delete", "Delete them. Without this, they are only listed."),
    as_json: bool = AS_JSON,
) -> None:
    """List or delete the repository's old candidates, pre-releases and unused leftovers.

    Example: imagebuild prune --older-than 30 --delete
    """
    project = imagebuild.Project.load(file, reporter=TERMINAL)
    expired = project.prune(older_than=timedelta(days=days), delete=delete)
    if as_json:
        print_json({"deleted": delete, "manifests": [asdict(each) for each in expired]})
    elif not expired:
        say("There is nothing to delete.")
    else:
        print_table(
            ["KIND", "DIGEST", "TAGS"], ([e.kind, e.digest, " ".join(e.tags)] for e in expired)
        )
        say(
            f"Deleted {len(expired)}." if delete else "Nothing was deleted. To do so, add --delete."
        )


def catalog(
    file: Path = FILE,
    output: Path | None = option(
        "The folder. Default: catalog/ beside the matrix.", "--output", "-o"
    ),
    as_json: bool = AS_JSON,
) -> None:
    """Write a page where people find the image for their GPU, and the same as JSON.

    Example: imagebuild push && imagebuild catalog --output site
    """
    document = imagebuild.Project.load(file, reporter=TERMINAL).catalog(output)
    if as_json:
        print_json(document)


def export(
    image: str = argument("An id of the matrix, or any image."),
    output: Path | None = option(
        "The file to write, or - for standard output.",
        "--output",
        "-o",
        show_default="TAG.tar or TAG.sif",
    ),
    kind: Annotated[
        Literal["oci", "sif"] | None,
        typer.Option("--format", case_sensitive=False, show_default="sif for *.sif, else oci"),
    ] = None,
    engine: BuildEngine | None = ENGINE,
    file: Path = FILE,
) -> None:
    """Write an image to one file, for a host with no network.

    Docker, Podman and Apptainer read the OCI archive. Apptainer runs the SIF as it is.

    Example: imagebuild export torch2.8.0-cuda12.8-py3.12 -o torch.sif
    """
    is_sif = kind == "sif" if kind else bool(output and output.suffix.lower() == ".sif")
    to_stdout = output == Path("-")
    if to_stdout and not is_sif and sys.stdout.isatty():
        raise InputError("Standard output is a terminal.", "Name a file, or add `| docker load`.")
    target = sys.stdout.buffer if to_stdout else output
    path = imagebuild.export(
        image,
        target,
        format="sif" if is_sif else "oci",
        engine=engine,
        file=file,
        reporter=TERMINAL,
    )
    if path:
        use = "apptainer run --nv" if is_sif else "docker load -i"
        size = human_size(path.stat().st_size)
        say(f"Wrote {path} ({size}). On the other host: {use} {shlex.quote(str(path))}")
