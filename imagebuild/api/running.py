"""Starting images with their runtime needs, from a command line or from testcontainers."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.launchers.launch import Mount, cache_suffix, is_image_file
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import EngineError, InputError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.run.host import (
    EngineName,
    Host,
    HostEngine,
    describe_engine,
    find_engine,
    read_hardware,
)
from imagebuild.run.options import Caller, NeedOverrides, RunOptions, chosen_needs
from imagebuild.site.tasks import TaskGroup

if TYPE_CHECKING:
    from testcontainers.core.container import DockerContainer

    from imagebuild.run.command import RunCommand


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
) -> "RunCommand":
    """Find or choose an image, pull it, and return its start. `.arguments()` is the command line.

    `image` is an id, a reference, or a framework. With `dry_run`, nothing is pulled, and a missing
    device only warns. `show_pull` lets the engine print its progress.
    """
    _require_sources(() if dry_run else options.mounts)
    # An engine is slow to answer, so the imports, `nvidia-smi` and the settings do not wait for it.
    with TaskGroup(1) as tasks:
        wanted = "apptainer" if image and is_image_file(image) else engine
        answer = tasks.start(find_engine, wanted, image if image and ":" in image else None)
        from imagebuild.run.command import RunCommand, check_hardware, pull, with_chosen_gpus
        from imagebuild.run.host_files import HostFiles, with_authorities, with_own_home
        from imagebuild.run.naming import ImageFinder, is_third_party
        from imagebuild.run.staleness import is_stale
        from imagebuild.site.settings import site_authorities

        machine = with_chosen_gpus(_host_from(host), options.gpu_ids)
        described = machine.engine if dry_run and engine is None else None  # only a profile has one
        authorities = program = None
        with suppress(OSError):  # a read-only home
            authorities = None if described else site_authorities()
        with suppress(EngineError) if described else nullcontext():
            program = answer.result()
    visible = replace(machine, gpus=()) if needs.gpus == "none" else machine

    found, stated = ImageFinder(Path(file), program, visible, reporter, force).find(image)
    # With no name, an image of any repository may have been chosen for its id.
    is_foreign = not (stated and image) and is_third_party(found, Path(file))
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
        suffix = cache_suffix(found.reference) if is_foreign else ""
        files = HostFiles(program, found.local, options, Caller.current(), suffix)
        if not dry_run:
            files.give_new_volumes()
        if options.workspace or program.is_here:  # otherwise the engine may not see our files
            with suppress(OSError):  # a read-only home
                options = files.added(authorities)
    elif described is None:
        options = with_authorities(options, authorities)
        if is_foreign and not is_image_file(found.reference):
            options = with_own_home(options, found.reference)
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


def _host_from(profile: str | Path | None) -> Host:
    """Return the host that a profile describes, or else this host's hardware."""
    if profile is None:
        return read_hardware()
    from imagebuild.run.profile import read_profile

    return read_profile(Path(profile))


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
