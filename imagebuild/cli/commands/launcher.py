import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from imagebuild.cli import runtime_options as options
from imagebuild.cli.options import MatrixFile
from imagebuild.cli.output import say, warn
from imagebuild.launchers import RUNTIMES, launcher_files
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.needs import DeviceNeed, RuntimeNeeds

if TYPE_CHECKING:
    from imagebuild.model.recipe import ContextFile
    from imagebuild.run.search import FoundImage

_SLURM = "Slurm"
_RUN_IMAGE_FILES = ("apptainer", "slurm", "module")
_MARK = b"Written by imagebuild"


def command(
    words: Annotated[
        list[str],
        typer.Argument(metavar="IMAGE [-- COMMAND]", help="An id, a reference or a framework."),
    ],
    runtime: Annotated[
        str,
        typer.Option(
            "--for", help=f"One of: {', '.join(RUNTIMES)}.", autocompletion=lambda: list(RUNTIMES)
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the files into this folder.")
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(help="How many on each node, or all, or none.")
    ] = None,
    mounts: options.Mounts = None,
    variables: Annotated[list[str] | None, typer.Option("--env", "-e", help="NAME=VALUE.")] = None,
    name: Annotated[str | None, typer.Option(help="The name of the job or the module.")] = None,
    location: Annotated[
        str | None,
        typer.Option("--image", help="The image's name where it will run, or a SIF file there."),
    ] = None,
    nodes: Annotated[int, typer.Option(min=1, help="How many.", rich_help_panel=_SLURM)] = 1,
    torchrun: Annotated[
        bool | None,
        typer.Option(
            help="One process for each GPU. Default: for PyTorch on several nodes.",
            rich_help_panel=_SLURM,
        ),
    ] = None,
    srun: Annotated[
        str, typer.Option(help="The site's name for it, such as yhrun.", rich_help_panel=_SLURM)
    ] = "srun",
    through: Annotated[
        Literal["apptainer", "pyxis"],
        typer.Option(help="What starts the container.", rich_help_panel=_SLURM),
    ] = "apptainer",
    shm_size: options.ShmSize = None,
    memlock: options.Memlock = None,
    ipc: options.IpcOption = None,
    infiniband: options.Infiniband = None,
    host_file: options.HostFile = None,
    file: MatrixFile = DEFAULT_MATRIX,
) -> None:
    """Print a launcher that starts an image right in another runtime.

    \b
    Examples:
      imagebuild launcher torch2.8.0-cuda12.8-py3.12 --for kubernetes --gpus 2 -- python train.py
      imagebuild launcher torch --host node.json --for slurm --nodes 4 --gpus 8 > job.sbatch
      imagebuild launcher torch2.8.0-cuda12.8-py3.12 --for module --image /apps/torch.sif -o /apps
    """
    from imagebuild.launchers.launch import Launch, is_image_file
    from imagebuild.run.options import parse_mount

    image, program_words = options.split_at_dashes(words)
    if image is None:
        raise InputError("No image is named.", "Write: imagebuild launcher IMAGE --for RUNTIME")
    if runtime not in RUNTIMES:
        raise InputError(
            f"There is no launcher for {runtime!r}.", f"Choose: {', '.join(RUNTIMES)}."
        )
    if runtime != "slurm" and (nodes, torchrun, srun, through) != (1, None, "srun", "apptainer"):
        raise InputError("--nodes, --torchrun, --srun and --through are for Slurm only.")
    if runtime in ("module", "spark") and program_words:
        raise InputError(f"A launcher for {runtime} holds no command.", "Give it when you run.")
    if is_image_file(location or image) and runtime not in _RUN_IMAGE_FILES:
        raise InputError(
            f"A launcher for {runtime} cannot start the file {location or image}.",
            "Give the image's name in a registry with --image.",
        )
    gpu_need, gpu_count = _gpus(gpus)
    candidate, stated = _find(image, file, host_file)
    needs = options.chosen_needs(
        stated,
        candidate.claims,
        None,
        shm_size=shm_size,
        memlock=memlock,
        ipc=ipc,
        gpus=gpu_need,
        infiniband=infiniband,
    )
    launch = Launch(
        image=location or candidate.reference,
        name=name or _name_of(candidate.reference),
        needs=needs,
        command=program_words,
        mounts=tuple(map(parse_mount, mounts or ())),
        variables=tuple(map(_variable, variables or ())),
        gpu_count=gpu_count,
        nodes=nodes,
        torchrun=(nodes > 1 and _may_have_torchrun(candidate)) if torchrun is None else torchrun,
        srun=srun,
        pyxis=through == "pyxis",
    )
    files = launcher_files(runtime, launch)
    if output is not None:
        _write(files, output)
        return
    main, *others = files.values()
    sys.stdout.buffer.write(main.data)
    if others:
        warn(f"This launcher has {len(others)} more files. Write them all with --output FOLDER.")


def _find(
    image: str, file: Path, host_file: Path | None
) -> tuple["FoundImage", RuntimeNeeds | None]:
    """This host's GPUs play no part: the launcher is for another."""
    from imagebuild.run.command import check_hardware
    from imagebuild.run.host import engine_if_any
    from imagebuild.run.naming import find_image, ids_of_framework, in_matrix
    from imagebuild.run.search import FoundImage

    if not ids_of_framework(image) and (named := in_matrix(image, file)):
        reference, cell = named
        if host_file:
            _warn_if_unfit(cell.id, file, host_file)
        return FoundImage(reference), cell.needs
    host = options.host(host_file)
    host = host if host_file else replace(host, gpus=())
    candidate, stated = find_image(image, file, engine_if_any(), host, force=False)
    check_hardware(candidate, host, warn, force=True)
    return candidate, stated


def _warn_if_unfit(id_: str, file: Path, host_file: Path) -> None:
    from imagebuild.matrix.plan import load_plan
    from imagebuild.run.fitness import judge_for_host

    for image in judge_for_host(options.host(host_file), load_plan(file)):
        if image.id == id_ and image.verdict != "ok":
            warn(image.reason)


def _may_have_torchrun(candidate: "FoundImage") -> bool:
    """Of a foreign image nothing is known, so it may."""
    from imagebuild.run.search import IMAGE_ID

    id_ = IMAGE_ID.fullmatch(
        candidate.claims.id if candidate.claims else _name_of(candidate.reference)
    )
    return id_ is None or id_["framework"] == "torch"


def _gpus(text: str | None) -> tuple[DeviceNeed | None, int | None]:
    if text is None:
        return None, None
    if text in ("none", "0"):
        return "none", None
    if text == "all":
        return "required", None
    if not re.fullmatch("[1-9][0-9]{0,2}", text):
        raise InputError(f"--gpus takes a count here, not {text!r}.", "Write 2, all or none.")
    return "required", int(text)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"The variable {name!r} has no value.", "Write NAME=VALUE.")
    return name, value


def _name_of(reference: str) -> str:
    """The tag if it is an id, and else the last part of the name with its tag."""
    from imagebuild.run.search import IMAGE_ID

    last = reference.partition("@")[0].rpartition("/")[2].removesuffix(".sif")
    tag = last.rpartition(":")[2]
    return (
        tag
        if IMAGE_ID.fullmatch(tag)
        else re.sub("[^A-Za-z0-9_.]+", "-", last).strip(".-")[:100] or "job"
    )


def _write(files: Mapping[str, "ContextFile"], folder: Path) -> None:
    from imagebuild.site.files import write_atomically

    for name in files:
        if (folder / name).exists() and _MARK not in (folder / name).read_bytes():
            raise InputError(
                f"{folder / name} is there already, and imagebuild did not write it.",
                "Move it, or choose another folder.",
            )
    for name, content in files.items():
        write_atomically(folder / name, content.data, executable=content.executable)
        say(f"Wrote {folder / name}")
