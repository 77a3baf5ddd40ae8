"""Starting images with their runtime needs, from a command line or from testcontainers."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from imagebuild.engine.interface import NO_ENGINE
from imagebuild.launchers.launch import Mount, cache_suffix, is_image_file
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import EngineError, InputError
from imagebuild.model.layout import ENTRYPOINT
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.run.host import (
    Host,
    HostEngine,
    RunEngine,
    describe_engine,
    engine_if_any,
    find_engine,
    read_hardware,
)
from imagebuild.run.options import Caller, NeedOverrides, RunOptions, chosen_needs
from imagebuild.util.tasks import TaskGroup

if TYPE_CHECKING:
    from testcontainers.core.container import DockerContainer

    from imagebuild.engine.program import EngineProgram
    from imagebuild.model.service import Service
    from imagebuild.run.command import RunCommand
    from imagebuild.run.search import FoundImage


def run_command(
    image: str | None = None,
    options: RunOptions = RunOptions(),
    needs: NeedOverrides = NeedOverrides(),
    *,
    engine: RunEngine | None = None,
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
        from imagebuild.inventory.naming import ImageFinder, is_third_party
        from imagebuild.run.command import RunCommand, check_hardware, with_chosen_gpus
        from imagebuild.run.host_files import HostFiles, is_news, with_authorities, with_own_home
        from imagebuild.run.sifs import path_to_start
        from imagebuild.site.settings import site_authorities

        machine = with_chosen_gpus(_host_from(host), options.gpu_ids)
        # Only a profile describes an engine.
        described = machine.engine if dry_run and engine in (None, NO_ENGINE) else None
        authorities = program = None
        with suppress(OSError):  # a read-only home
            authorities = None if described else site_authorities()
        with suppress(EngineError) if described else _suggesting_engineless_runs():
            program = answer.result()
    visible = replace(machine, gpus=()) if needs.gpus == "none" else machine

    found, stated = ImageFinder(Path(file), program, visible, reporter, force).find(image)
    # With no name, an image of any repository may have been chosen for its id.
    is_foreign = not (stated and image) and is_third_party(found, Path(file))
    if stated:
        options = options.with_defaults(stated.run, Path(file).parent)
        _require_sources(() if dry_run else options.mounts)
    _warn_if_stale(found, Path(file) if stated else None, engine, reporter)
    if not found.is_local and program and not dry_run:
        check_hardware(found, visible, SILENT.warning, force=force)  # before gigabytes are pulled
        found = _fetched(found, program, reporter, show_pull)
    check_hardware(found, visible, reporter.warning, force=force)
    chosen = chosen_needs(
        needs, stated and stated.needs, found.claims, machine.memory, reporter.warning
    )
    if found.claims:
        options = _fitted_to(found.claims.service, options)
    if described is None and program:
        wants_gpus = bool(visible.gpus) or chosen.gpus == "required"
        local_image = found.reference if found.is_local else None
        described = describe_engine(program, local_image, gpus=wants_gpus, gpu_ids=options.gpu_ids)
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
    described = described or HostEngine("apptainer")
    sif = found.sif if described.name == "apptainer" else None
    return RunCommand(
        path_to_start(found.reference, sif) if sif else found.reference,
        chosen,
        options,
        machine,
        described,
        reporter.warning,
        dry_run,
        program=program.name if program and not dry_run else None,
        image_user=found.local.user if found.local else "",
        is_news=(lambda _: True) if dry_run else is_news,
    )


def _fitted_to(service: "Service", options: RunOptions) -> RunOptions:
    """Return the options for one of our images, whose own program starts in its own folder."""
    if options.entrypoint is not None:  # it replaces the matrix's, and ours stays in front
        program = (options.entrypoint,) if options.entrypoint else ()
        command = (*program, *options.command) or ("bash",)
        return replace(options, entrypoint=ENTRYPOINT, command=command)
    is_own_program = service.entrypoint or (service.command and not options.command)
    if is_own_program and not options.workdir:
        return replace(options, workdir=service.working_dir or None)
    return options


@contextmanager
def _suggesting_engineless_runs() -> Iterator[None]:
    """Extend an engine's error with how to start the images that were built without one."""
    try:
        yield
    except EngineError as error:
        from imagebuild.run.stored import stored_images

        if not stored_images():
            raise
        raise EngineError(
            error.message,
            f"{error.remedy} Or make a SIF with `imagebuild export ID --format sif`, which fetches"
            " Apptainer, or open `imagebuild shell ID`.",
        ) from None


def _warn_if_stale(
    found: "FoundImage", matrix: Path | None, engine: RunEngine | None, reporter: Reporter
) -> None:
    """Warn if an image is behind its matrix, or a SIF is behind the local image of its name."""
    from imagebuild.run.sifs import is_behind
    from imagebuild.run.staleness import is_stale
    from imagebuild.run.stored import stored_images

    name = found.claims.id if matrix and found.claims else found.reference
    export = shlex.join(["imagebuild", "export", name, "--format", "sif", "-o", str(found.sif)])
    if matrix and found.claims and is_stale(found.claims, matrix):
        remedy = f"imagebuild build {name}"
        if found.sif:
            remedy += f" && {export}"
        reporter.warning(
            f"{found.sif or found.reference} is stale: the matrix, its files or imagebuild have"
            f" changed since it was built. To update it, run: {remedy}"
        )
    elif found.sif:
        local = stored_images().get(found.reference)
        # Unless Apptainer was asked for, no other engine has answered.
        if local is None and engine:
            other = engine_if_any()
            if other:
                local = other.find_image(found.reference)
        if local and is_behind(found, local):
            reporter.warning(
                f"{found.sif} is stale: it does not hold the {found.reference} that was last built"
                f" here. To update it, run: {export}"
            )


def _fetched(
    found: "FoundImage", program: "EngineProgram", reporter: Reporter, show_pull: bool
) -> "FoundImage":
    """Get an image into the engine, from the store or from its registry."""
    from imagebuild.run.command import pull

    if found.is_stored:
        return _loaded(found, program, reporter)
    return pull(found, program, reporter.message, show_progress=show_pull)


def _loaded(found: "FoundImage", program: "EngineProgram", reporter: Reporter) -> "FoundImage":
    """Load an image of the store into the engine. It takes no name from another project."""
    from imagebuild.backends import Backends
    from imagebuild.engine import ledger
    from imagebuild.model.claims import PROJECT_LABEL
    from imagebuild.run.search import from_local_image
    from imagebuild.site.settings import load_site
    from imagebuild.util.locks import image_lock, using_cache

    reference = found.reference
    notify = reporter.message
    backends = Backends("podman" if program.is_podman else "docker", load_site(), notify)
    with using_cache(notify), image_lock(reference, notify), backends:
        notify(f"Loading {reference} into the engine")
        image = backends.without_engine.images.read(found.ids[0])
        images = backends.default().images
        matrix = ledger.matrix_of(image.id)
        holder = images.find(reference)
        is_free = (
            holder is None
            or holder.labels.get(PROJECT_LABEL) == image.info.labels.get(PROJECT_LABEL)
            or (holder.id in ledger.recorded() and ledger.matrix_of(holder.id) == matrix)
        )
        loaded = images.write(image, [reference] if is_free else [])
        ledger.record(loaded.id, matrix)
        if found.report:
            ledger.save_report(replace(found.report, image=loaded.id))
    return from_local_image(reference if is_free else loaded.id, loaded)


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

    With no command, it waits for calls of `exec`. It needs the package testcontainers.
    """
    try:
        from imagebuild.run.testcontainer import NeedsContainer
    except ModuleNotFoundError as error:
        remedy = "Run: pip install testcontainers"
        raise InputError(f"`container` needs the package {error.name}.", remedy) from error
    return NeedsContainer(run_command(image, needs=needs, file=file, reporter=reporter))
