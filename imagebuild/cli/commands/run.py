import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from imagebuild.cli import runtime_options as options
from imagebuild.cli.options import MatrixFile
from imagebuild.cli.output import warn
from imagebuild.model.cell import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.needs import DeviceNeed

_GPU_NEEDS: dict[str | None, DeviceNeed | None] = {
    None: None,
    "auto": "auto",
    "all": "required",
    "none": "none",
}


def command(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[IMAGE] [-- COMMAND]",
            help="An id, a reference, or a framework such as torch to choose an image of.",
            show_default=False,
        ),
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(help="all, none, or indexes such as 0,2. Default: any there are.")
    ] = None,
    ports: Annotated[
        list[str] | None,
        typer.Option("--port", "--publish", "-p", help="PORT on loopback, or HOST:CONTAINER."),
    ] = None,
    mounts: options.Mounts = None,
    variables: Annotated[
        list[str] | None, typer.Option("--env", "-e", help="NAME=VALUE, or NAME to pass yours.")
    ] = None,
    workspace: Annotated[
        bool, typer.Option(help="Mount the current folder as the working folder, /workspace.")
    ] = True,
    user: Annotated[str | None, typer.Option(help="UID:GID to run as, in place of you.")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Run in the background.")] = False,
    name: Annotated[str | None, typer.Option(help="The container's name.")] = None,
    restart: Annotated[
        str | None, typer.Option(help="A policy such as unless-stopped. The container is kept.")
    ] = None,
    engine: Annotated[
        Literal["docker", "podman", "apptainer"] | None,
        typer.Option(envvar="IMAGEBUILD_ENGINE", help="Default: the first that answers."),
    ] = None,
    engine_flags: Annotated[
        list[str] | None,
        typer.Option(
            "--engine-flag", "-X", help="One more argument for the engine: -X --read-only"
        ),
    ] = None,
    shm_size: options.ShmSize = None,
    memlock: options.Memlock = None,
    ipc: options.IpcOption = None,
    infiniband: options.Infiniband = None,
    host_file: options.HostFile = None,
    force: Annotated[
        bool, typer.Option("--force", help="Start an image that this driver or GPU cannot run.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the command. Nothing is pulled.")
    ] = False,
    file: MatrixFile = DEFAULT_MATRIX,
) -> None:
    """Start an image with the shared memory, limits and GPUs that it needs.

    \b
    Examples:
      imagebuild run torch -- python train.py
      imagebuild run torch2.8.0-cuda12.8-py3.12 --gpus 0,1 -v /data:/data:ro -- python train.py
      imagebuild run ghcr.io/acme/ml:torch2.8.0-cuda12.8-py3.12 --dry-run
    """
    from imagebuild.launchers.launch import is_image_file
    from imagebuild.run.command import (
        RunCommand,
        check_hardware,
        exec_command,
        pull,
        with_chosen_gpus,
    )
    from imagebuild.run.host import HostEngine, describe_engine, engine_if_any, find_engine
    from imagebuild.run.naming import find_image
    from imagebuild.run.options import (
        RunOptions,
        parse_gpu_ids,
        parse_mount,
        parse_port,
        sized_to_host,
    )

    image, program_words = options.split_at_dashes(words)
    request = RunOptions(
        command=program_words,
        gpu_ids=parse_gpu_ids(gpus) if gpus is not None and gpus not in _GPU_NEEDS else (),
        ports=tuple(map(parse_port, ports or ())),
        mounts=tuple(map(parse_mount, mounts or ())),
        variables=tuple(variables or ()),
        workspace=str(Path.cwd()) if workspace else None,
        user=user,
        detach=detach,
        name=name,
        restart=restart,
        engine_flags=tuple(flag.removeprefix("=") for flag in engine_flags or ()),
    )
    for mount in () if dry_run else request.mounts:
        if not Path(mount.source).exists():
            raise InputError(f"There is no {mount.source} to mount.", "Create it, or fix the path.")

    host = with_chosen_gpus(options.host(host_file), request.gpu_ids)
    described = host.engine if dry_run and engine is None else None  # only a profile has one
    wanted = "apptainer" if image and is_image_file(image) else engine
    program = engine_if_any() if described else find_engine(wanted)
    judged_for = replace(host, gpus=()) if gpus == "none" else host
    candidate, stated = find_image(image, file, program, judged_for, force=force)
    if not candidate.is_local and program and not dry_run:
        check_hardware(candidate, judged_for, lambda _: None, force=force)
        candidate = pull(candidate, program)
    check_hardware(candidate, judged_for, warn, force=force)

    needs = options.chosen_needs(
        stated,
        candidate.claims,
        host.memory,
        shm_size=shm_size,
        memlock=memlock,
        ipc=ipc,
        gpus=_GPU_NEEDS.get(gpus, "required"),
        infiniband=infiniband,
    )
    needs = needs if shm_size else sized_to_host(needs, host.memory)
    if described is None and program:
        trial_image = candidate.reference if candidate.is_local else None
        wants_gpus = bool(judged_for.gpus) or needs.gpus == "required"
        described = describe_engine(program, trial_image, gpus=wants_gpus)
    traits = described or HostEngine("apptainer")
    start = RunCommand(candidate.reference, needs, request, host, traits, warn, dry_run)
    if dry_run:
        print(shlex.join(start.command(traits.name)))
    else:
        exec_command(start.command(program.name if program else traits.name))
