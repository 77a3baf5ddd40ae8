"""The commands that start images, and those that find out what is wrong."""

import atexit
import os
import re
import shlex
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NoReturn

import typer

import imagebuild
from imagebuild.cli.app import AS_JSON, FILE, HOST, argument, option, switch
from imagebuild.cli.output import TERMINAL, finding_lines, print_json, print_table, warn
from imagebuild.launchers import RUNTIMES
from imagebuild.launchers.launch import parse_mount, parse_port
from imagebuild.model.errors import InputError
from imagebuild.model.finding import errors_among
from imagebuild.model.needs import DeviceNeed, Ipc
from imagebuild.run.host import RunEngine

_NEEDS = "The image's needs"
_SLURM = "Slurm"
_GPU_NEEDS: dict[str, DeviceNeed] = {"auto": "auto", "all": "required", "none": "none"}
_PORTS = option("PORT on loopback, or HOST:CONTAINER.", "--port", "--publish", "-p")
_MOUNTS = option(
    "PATH:/TARGET or VOLUME:/TARGET, with :ro for read-only.", "--mount", "--volume", "-v"
)
_SHM_SIZE = option("The size of /dev/shm, such as 16g.", panel=_NEEDS)
_MEMLOCK = option("A size, or unlimited.", panel=_NEEDS)
_IPC = option("host shares the host's /dev/shm, whatever its size.", panel=_NEEDS)
_INFINIBAND = option("auto uses the devices if there are any.", panel=_NEEDS)


def run(
    words: list[str] | None = argument(
        "An id, a reference, or a framework such as torch to choose an image of.",
        default=None,
        metavar="[IMAGE] [-- COMMAND]",
    ),
    gpus: str | None = option("all, none, or indexes such as 0,2. Default: any there are."),
    ports: list[str] | None = _PORTS,
    mounts: list[str] | None = _MOUNTS,
    variables: list[str] | None = option("NAME=VALUE, or NAME to pass yours.", "--env", "-e"),
    workspace: bool = option(
        "Mount the current folder as the working folder, /workspace.", default=True
    ),
    cache: bool = option(
        "Keep models, pip's downloads and compiled kernels between runs.",
        default=True,
        envvar="IMAGEBUILD_CACHE",
    ),
    user: str | None = option("UID:GID to run as, in place of you."),
    entrypoint: str | None = option("A program in place of the image's entry point, or ''."),
    detach: bool = option("Run in the background.", "--detach", "-d", default=False),
    name: str | None = option("The container's name."),
    restart: str | None = option("A policy such as unless-stopped. The container is kept."),
    engine: RunEngine | None = option(
        "Default: the first that answers. none prefers Apptainer.",
        envvar="IMAGEBUILD_ENGINE",
    ),
    engine_flags: list[str] | None = option(
        "One more argument for the engine: -X --read-only", "--engine-flag", "-X"
    ),
    shm_size: str | None = _SHM_SIZE,
    memlock: str | None = _MEMLOCK,
    ipc: Ipc | None = _IPC,
    infiniband: DeviceNeed | None = _INFINIBAND,
    host_file: Path | None = HOST,
    force: bool = switch("--force", "Start an image that this driver or GPU cannot run."),
    dry_run: bool = switch("--dry-run", "Print the command. Nothing is pulled."),
    file: Path = FILE,
) -> None:
    """Start an image with the shared memory, limits and GPUs that it needs.

    \b
    Examples:
      imagebuild run torch -- python train.py
      imagebuild run torch2.8.0-cuda12.8-py3.12 --gpus 0,1 -v /data:/data:ro -- python train.py
      imagebuild run ghcr.io/acme/ml:torch2.8.0-cuda12.8-py3.12 --dry-run
    """
    from imagebuild.run.options import parse_gpu_ids

    image, command = _split_at_dashes(words)
    options = imagebuild.RunOptions(
        command=command,
        gpu_ids=parse_gpu_ids(gpus) if gpus is not None and gpus not in _GPU_NEEDS else (),
        ports=tuple(map(parse_port, ports or ())),
        mounts=tuple(map(parse_mount, mounts or ())),
        variables=tuple(variables or ()),
        workspace=str(Path.cwd()) if workspace else None,
        user=user,
        entrypoint=entrypoint,
        cache=cache,
        detach=detach,
        name=name,
        restart=restart,
        engine_flags=tuple(flag.removeprefix("=") for flag in engine_flags or ()),
    )
    gpu_need = None if gpus is None else _GPU_NEEDS.get(gpus, "required")
    arguments = imagebuild.run_command(
        image,
        options,
        imagebuild.NeedOverrides(shm_size, memlock, ipc, gpu_need, infiniband),
        engine=engine,
        host=host_file,
        force=force,
        dry_run=dry_run,
        show_pull=True,
        file=file,
        reporter=TERMINAL,
    ).arguments()
    if dry_run:
        print(shlex.join(arguments))
    else:
        _exec(arguments)


def launcher(
    words: list[str] = argument("An id, a reference or a framework.", metavar="IMAGE [-- COMMAND]"),
    runtime: str = option(
        f"One of: {', '.join(RUNTIMES)}.",
        "--for",
        default=...,
        autocompletion=lambda: list(RUNTIMES),
    ),
    output: Path | None = option("Write the files into this folder.", "--output", "-o"),
    gpus: str | None = option("How many on each node, or all, or none."),
    mounts: list[str] | None = _MOUNTS,
    variables: list[str] | None = option("NAME=VALUE.", "--env", "-e"),
    ports: list[str] | None = _PORTS,
    name: str | None = option("The name of the job or the module."),
    location: str | None = option(
        "The image's name where it will run, or a SIF file there.", "--image"
    ),
    nodes: int = option("How many.", default=1, min=1, panel=_SLURM),
    torchrun: bool | None = option(
        "One process for each GPU. Default: for PyTorch on several nodes.", panel=_SLURM
    ),
    srun: str = option("The site's name for it, such as yhrun.", default="srun", panel=_SLURM),
    through: Literal["apptainer", "pyxis"] = option(
        "What starts the container.", default="apptainer", panel=_SLURM
    ),
    shm_size: str | None = _SHM_SIZE,
    memlock: str | None = _MEMLOCK,
    ipc: Ipc | None = _IPC,
    infiniband: DeviceNeed | None = _INFINIBAND,
    host_file: Path | None = HOST,
    file: Path = FILE,
) -> None:
    """Print a launcher that starts an image right in another runtime.

    \b
    Examples:
      imagebuild launcher torch2.8.0-cuda12.8-py3.12 --for kubernetes --gpus 2 -- python train.py
      imagebuild launcher torch --host node.json --for slurm --nodes 4 --gpus 8 > job.sbatch
      imagebuild launcher torch2.8.0-cuda12.8-py3.12 --for module --image /apps/torch.sif -o /apps
    """
    image, command = _split_at_dashes(words)
    if image is None:
        raise InputError("No image is named.", "Write: imagebuild launcher IMAGE --for RUNTIME")
    gpu_need, gpu_count = _parse_gpu_count(gpus)
    main, *others = imagebuild.launcher(
        image,
        runtime,
        imagebuild.NeedOverrides(shm_size, memlock, ipc, gpu_need, infiniband),
        command=command,
        mounts=[parse_mount(text) for text in mounts or ()],
        variables=[_parse_variable(text) for text in variables or ()],
        ports=[parse_port(text) for text in ports or ()],
        name=name,
        location=location,
        gpu_count=gpu_count,
        nodes=nodes,
        torchrun=torchrun,
        srun=srun,
        through=through,
        host=host_file,
        output=output,
        file=file,
        reporter=TERMINAL,
    ).values()
    if output is None:
        sys.stdout.buffer.write(main.data)
        if others:
            warn(
                f"This launcher has {len(others)} more files. Write them all with --output FOLDER."
            )


def doctor(host_file: Path | None = HOST, as_json: bool = AS_JSON, file: Path = FILE) -> None:
    """Describe and check this host, and say which images of the matrix it can run.

    It needs no engine and no root. It exits with 1 if the host's GPUs cannot work.

    \b
    Examples:
      imagebuild doctor
      srun --gres=gpu:1 imagebuild doctor --json > node.json
      imagebuild doctor --host node.json
    """
    report = imagebuild.doctor(host=host_file, file=file)
    if as_json:
        print_json(report.as_json())
    else:
        topics = [(topic.name, topic.status, topic.summary) for topic in report.topics]
        print_table(["Topic", "Status", "Found"], topics)
        for finding in report.findings:
            print(f"\n{finding_lines(finding)}")
        if images := report.images:
            print()
            print_table(["Image", "Here", "Why"], [(i.id, i.verdict, i.reason) for i in images])
    raise typer.Exit(1 if errors_among(report.findings) else 0)


def explain(
    log: Path | None = argument("A log file. Default: standard input.", None),
    as_json: bool = AS_JSON,
) -> None:
    """Name the cause of a failure from its log, with the telling line and the remedy.

    Example: python train.py 2>&1 | imagebuild explain
    """
    if log is not None and str(log) != "-":
        findings = imagebuild.explain(log)
    elif sys.stdin is None or (log is None and sys.stdin.isatty()):
        raise InputError(
            "There is no log to read.", "Name a file, pipe one in, or paste after `-`."
        )
    else:
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            findings = imagebuild.explain(stream)
    if as_json:
        print_json({"findings": [finding.as_json() for finding in findings]})
    elif findings:
        print("\n\n".join(map(finding_lines, findings)))
    else:
        print("No known cause. Check that the log includes standard error (2>&1).")


def _split_at_dashes(words: Sequence[str] | None) -> tuple[str | None, tuple[str, ...]]:
    """Split the words into the image and the command. The parser has dropped the `--`."""
    after = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    if not words or len(words) == after:
        return None, tuple(words or ())
    return words[0], tuple(words[1:])


def _parse_gpu_count(text: str | None) -> tuple[DeviceNeed | None, int | None]:
    if text is None:
        return None, None
    if text in ("none", "0"):
        return "none", None
    if text == "all":
        return "required", None
    if not re.fullmatch("[1-9][0-9]{0,2}", text):
        raise InputError(f"--gpus takes a count here, not {text!r}.", "Write 2, all or none.")
    return "required", int(text)


def _parse_variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"The variable {name!r} has no value.", "Write NAME=VALUE.")
    return name, value


def _exec(command: list[str]) -> NoReturn:
    """Replace this process, so that signals, the terminal and the exit status are the engine's."""
    atexit._run_exitfuncs()  # exec would skip them, and leave temporary credentials behind
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)
