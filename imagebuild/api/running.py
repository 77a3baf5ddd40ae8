"""Starting images with their runtime needs: here, from testcontainers, or through a launcher."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from imagebuild.launchers import RUNTIMES, launcher_files
from imagebuild.launchers.launch import Launch, Mount, is_image_file
from imagebuild.model.cell import DEFAULT_MATRIX, Service
from imagebuild.model.errors import InputError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.run.command import RunCommand, check_hardware, pull, with_chosen_gpus
from imagebuild.run.host import (
    EngineName,
    Host,
    HostEngine,
    describe_engine,
    engine_if_any,
    find_engine,
    read_hardware,
)
from imagebuild.run.host_files import HostFiles, with_authorities
from imagebuild.run.naming import ImageFinder, Stated, ids_of_framework, in_matrix
from imagebuild.run.options import Caller, NeedOverrides, RunOptions, chosen_needs
from imagebuild.run.search import IMAGE_ID, FoundImage
from imagebuild.run.staleness import is_stale
from imagebuild.site.files import write_atomically
from imagebuild.site.settings import site_authorities

if TYPE_CHECKING:
    from testcontainers.core.container import DockerContainer

    from imagebuild.model.recipe import ContextFile

_RUNTIMES_FOR_FILES = ("apptainer", "slurm", "module")
_OUR_MARK = b"Written by imagebuild"


def run_command(
    image: str | None = None,
    options: RunOptions = RunOptions(),
    needs: NeedOverrides = NeedOverrides(),
    *,
    engine: EngineName | None = None,
    host: str | Path | None = None,
    force: bool = False,
    dry_run: bool = False,
    show_pull: bool = False,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> RunCommand:
    """Find or choose an image, pull it, and return its start. `.arguments()` is the command line.

    `image` is an id, a reference, or a framework. With `dry_run`, nothing is pulled, and a missing
    device only warns. `show_pull` lets the engine print its progress.
    """
    _require_sources(() if dry_run else options.mounts)
    machine = with_chosen_gpus(_host(host), options.gpu_ids)
    described = machine.engine if dry_run and engine is None else None  # only a profile has one
    wanted = "apptainer" if image and is_image_file(image) else engine
    program = engine_if_any() if described else find_engine(wanted)
    visible = replace(machine, gpus=()) if needs.gpus == "none" else machine

    found, stated = ImageFinder(Path(file), program, visible, reporter, force).find(image)
    if stated:
        options = options.with_defaults(stated.run, Path(file).parent)
        _require_sources(() if dry_run else options.mounts)
        if found.claims and is_stale(found.claims, Path(file)):
            reporter.warning(
                f"{found.reference} is stale: the matrix, its files or imagebuild have changed"
                f" since it was built. To update it, run: imagebuild build {found.claims.id}"
            )
    if not found.is_local and program and not dry_run:
        check_hardware(found, visible, SILENT.warning, force=force)  # before gigabytes are pulled
        found = pull(found, program, reporter.message, show_progress=show_pull)
    check_hardware(found, visible, reporter.warning, force=force)
    chosen = chosen_needs(
        needs, stated and stated.needs, found.claims, machine.memory, reporter.warning
    )
    if found.claims and found.claims.service.command and not (options.command or options.workdir):
        options = replace(options, workdir=found.claims.service.working_dir or None)
    if described is None and program:
        wants_gpus = bool(visible.gpus) or chosen.gpus == "required"
        local_image = found.reference if found.is_local else None
        described = describe_engine(program, local_image, gpus=wants_gpus)
        files = HostFiles(program, found.local, options, Caller.current())
        if not dry_run:
            files.give_new_volumes()
        if options.workspace or program.is_here:  # otherwise the engine may not see our files
            with suppress(OSError):  # a read-only home
                options = files.added()
    elif described is None:
        options = with_authorities(options, site_authorities())
    return RunCommand(
        found.reference,
        chosen,
        options,
        machine,
        described or HostEngine("apptainer"),
        reporter.warning,
        dry_run,
        program=program.name if program and not dry_run else None,
        image_user=found.local.user if found.local else "",
    )


def _require_sources(mounts: Sequence[Mount]) -> None:
    for mount in mounts:
        if not (mount.is_volume or Path(mount.source).exists()):
            raise InputError(f"There is no {mount.source} to mount.", "Create it, or fix the path.")


def container(
    image: str | None = None,
    needs: NeedOverrides = NeedOverrides(),
    *,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> "DockerContainer":
    """Return a testcontainers container with the image's shared memory, limits and GPUs.

    With no command, it waits for calls of `exec`. It needs `imagebuild[testcontainers]`.
    """
    try:
        from imagebuild.run.testcontainer import NeedsContainer
    except ModuleNotFoundError as error:
        remedy = "Run: pip install 'imagebuild[testcontainers]'"
        raise InputError(f"`container` needs the package {error.name}.", remedy) from error
    return NeedsContainer(run_command(image, needs=needs, file=file, reporter=reporter))


def launcher(
    image: str,
    runtime: str,
    needs: NeedOverrides = NeedOverrides(),
    *,
    command: Sequence[str] = (),
    mounts: Sequence[Mount] = (),
    variables: Sequence[tuple[str, str]] = (),
    ports: Sequence[str] = (),
    name: str | None = None,
    location: str | None = None,
    gpu_count: int | None = None,
    nodes: int = 1,
    torchrun: bool | None = None,
    srun: str = "srun",
    through: Literal["apptainer", "pyxis"] = "apptainer",
    host: str | Path | None = None,
    output: str | Path | None = None,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> Mapping[str, "ContextFile"]:
    """Return the files that start an image in another runtime, and write them if `output` is given.

    `location` is the image's name, or its SIF file, where it will run.
    """
    from imagebuild.frameworks import commands_for

    if runtime not in RUNTIMES:
        raise InputError(
            f"There is no launcher for {runtime!r}.", f"Choose: {', '.join(RUNTIMES)}."
        )
    if runtime != "slurm" and (nodes, torchrun, srun, through) != (1, None, "srun", "apptainer"):
        raise InputError("--nodes, --torchrun, --srun and --through are for Slurm only.")
    if runtime in ("module", "spark") and command:
        raise InputError(f"A launcher for {runtime} holds no command.", "Give it when you run.")
    if is_image_file(location or image) and runtime not in _RUNTIMES_FOR_FILES:
        raise InputError(
            f"A launcher for {runtime} cannot start the file {location or image}.",
            "Give the image's name in a registry with --image.",
        )
    found, stated = _find_for_elsewhere(image, Path(file), host, reporter)
    name = name or _job_name(found.reference)
    if torchrun is None:  # for PyTorch images, and third-party images whose framework is unknown
        id_ = found.claims.id if found.claims else _job_name(found.reference)
        torchrun = nodes > 1 and ("torchrun" in commands_for(id_) or not IMAGE_ID.fullmatch(id_))
    launch = Launch(
        image=location or found.reference,
        name=name,
        needs=chosen_needs(needs, stated and stated.needs, found.claims, None, reporter.warning),
        command=tuple(command),
        mounts=tuple(mounts),
        variables=tuple(variables),
        gpu_count=gpu_count,
        nodes=nodes,
        torchrun=torchrun,
        srun=srun,
        pyxis=through == "pyxis",
        extra_commands=commands_for(name),
        service=_service_of(image, found, Path(file)),
        ports=tuple(ports),
    )
    if stated:
        launch = launch.with_defaults(stated.run, Path(file).parent)
    if runtime in (*_RUNTIMES_FOR_FILES, "spark"):
        for volume in (mount for mount in launch.mounts if mount.is_volume):
            reporter.warning(f"{runtime} has no named volumes, so {volume.source} is left out.")
    files = launcher_files(runtime, launch)
    if output is not None:
        _write_launcher(files, Path(output), reporter)
    return files


def _host(profile: str | Path | None) -> Host:
    """Return the host that a profile describes, or else this host's hardware."""
    if profile is None:
        return read_hardware()
    from imagebuild.run.profile import read_profile

    return read_profile(Path(profile))


def _find_for_elsewhere(
    image: str, file: Path, profile: str | Path | None, reporter: Reporter
) -> tuple[FoundImage, Stated | None]:
    """Find an image for the host in the profile. This host's own GPUs play no part."""
    if not ids_of_framework(image) and (named := in_matrix(image, file)):
        reference, cell = named
        if profile:
            from imagebuild.api.advice import doctor

            for fit in doctor(host=profile, file=file).images:
                if fit.id == cell.id and fit.verdict != "ok":
                    reporter.warning(fit.reason)
        return FoundImage(reference), Stated(cell.needs, cell.run)
    host = _host(profile) if profile else replace(_host(None), gpus=())
    found, stated = ImageFinder(file, engine_if_any(), host, reporter).find(image)
    check_hardware(found, host, reporter.warning, force=True)
    return found, stated


def _service_of(image: str, found: FoundImage, file: Path) -> Service:
    if found.claims:
        return found.claims.service
    named = None if ids_of_framework(image) else in_matrix(image, file)
    return named[1].start if named else Service()


def _job_name(reference: str) -> str:
    """Return the image's tag if that is an id, and else the last part of its name with the tag."""
    last = reference.partition("@")[0].rpartition("/")[2].removesuffix(".sif")
    if IMAGE_ID.fullmatch(tag := last.rpartition(":")[2]):
        return tag
    return re.sub("[^A-Za-z0-9_.]+", "-", last).strip(".-")[:100] or "job"


def _write_launcher(files: Mapping[str, "ContextFile"], folder: Path, reporter: Reporter) -> None:
    for path in (folder / name for name in files):
        if path.exists() and _OUR_MARK not in path.read_bytes():
            raise InputError(
                f"{path} is there already, and imagebuild did not write it.",
                "Move it, or choose another folder.",
            )
    for name, content in files.items():
        write_atomically(folder / name, content.data, executable=content.executable)
        reporter.message(f"Wrote {folder / name}")
