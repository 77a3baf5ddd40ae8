"""Writing the files that start an image, with its runtime needs, in another runtime."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from imagebuild.inventory.naming import (
    ImageFinder,
    Stated,
    ids_of_framework,
    in_matrix,
    is_third_party,
)
from imagebuild.launchers import RUNTIMES, launcher_files
from imagebuild.launchers.launch import Launch, Mount, is_image_file
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import InputError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.model.recipe import ContextFile
from imagebuild.model.service import Service
from imagebuild.run.command import check_hardware
from imagebuild.run.host import engine_if_any, read_hardware
from imagebuild.run.options import NeedOverrides, chosen_needs
from imagebuild.run.profile import read_profile
from imagebuild.run.search import IMAGE_ID, FoundImage
from imagebuild.util.files import write_atomically

_RUNTIMES_FOR_FILES = ("apptainer", "slurm", "module")
_OUR_MARK = b"Written by imagebuild"


@dataclass(frozen=True)
class _LauncherOptions:
    """The arguments of `launcher` that decide what its files hold."""

    image: str
    runtime: str
    needs: NeedOverrides
    command: tuple[str, ...]
    mounts: tuple[Mount, ...]
    variables: tuple[tuple[str, str], ...]
    ports: tuple[str, ...]
    name: str | None
    location: str | None
    gpu_count: int | None
    nodes: int
    torchrun: bool | None
    srun: str
    through: Literal["apptainer", "pyxis"]
    host: str | Path | None
    file: Path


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
) -> Mapping[str, ContextFile]:
    """Return the files that start an image in another runtime, and write them if `output` is given.

    `location` is the image's name, or its SIF file, where it will run.
    """
    options = _LauncherOptions(
        image=image,
        runtime=runtime,
        needs=needs,
        command=tuple(command),
        mounts=tuple(mounts),
        variables=tuple(variables),
        ports=tuple(ports),
        name=name,
        location=location,
        gpu_count=gpu_count,
        nodes=nodes,
        torchrun=torchrun,
        srun=srun,
        through=through,
        host=host,
        file=Path(file),
    )
    _check_options(options)
    files = launcher_files(runtime, _plan_launch(options, reporter))
    if output is not None:
        _write_launcher(files, Path(output), reporter)
    return files


def _check_options(options: _LauncherOptions) -> None:
    """Raise InputError if the runtime is unknown, or cannot do what the other options ask."""
    runtime = options.runtime
    if runtime not in RUNTIMES:
        raise InputError(
            f"There is no launcher for {runtime!r}.", f"Choose: {', '.join(RUNTIMES)}."
        )
    for_slurm = (options.nodes, options.torchrun, options.srun, options.through)
    if runtime != "slurm" and for_slurm != (1, None, "srun", "apptainer"):
        raise InputError("--nodes, --torchrun, --srun and --through are for Slurm only.")
    if runtime in ("module", "spark") and options.command:
        raise InputError(f"A launcher for {runtime} holds no command.", "Give it when you run.")
    location = options.location or options.image
    if is_image_file(location) and runtime not in _RUNTIMES_FOR_FILES:
        raise InputError(
            f"A launcher for {runtime} cannot start the file {location}.",
            "Give the image's name in a registry with --image.",
        )


def _plan_launch(options: _LauncherOptions, reporter: Reporter) -> Launch:
    """Find the image, and return how to start it, with the matrix's defaults filled in."""
    from imagebuild.frameworks import commands_for

    found, stated = _find_for_elsewhere(options.image, options.file, options.host, reporter)
    name = options.name or _job_name(found.reference)
    id_ = found.claims.id if found.claims else _job_name(found.reference)
    torchrun = options.torchrun
    if torchrun is None:  # for PyTorch images, and third-party images whose framework is unknown
        may_be_pytorch = "torchrun" in commands_for(id_) or not IMAGE_ID.fullmatch(id_)
        torchrun = options.nodes > 1 and may_be_pytorch
    stated_needs = stated.needs if stated else None
    launch = Launch(
        image=options.location or found.reference,
        name=name,
        needs=chosen_needs(options.needs, stated_needs, found.claims, None, reporter.warning),
        command=options.command,
        mounts=options.mounts,
        variables=options.variables,
        gpu_count=options.gpu_count,
        nodes=options.nodes,
        torchrun=torchrun,
        srun=options.srun,
        pyxis=options.through == "pyxis",
        extra_commands=commands_for(id_) or commands_for(name),
        service=_service_of(options.image, found, options.file),
        ports=options.ports,
        is_third_party=not stated and is_third_party(found, options.file),
        has_own_name=bool(options.name),
        needs_zstd=found.needs_zstd or bool(stated and _compression(options.file) == "zstd"),
    )
    if launch.pyxis and launch.needs_zstd and not is_image_file(launch.image):
        reporter.warning(f"{launch.image} uses zstd, which Enroot imports only from 4.0.")
    if stated:
        launch = launch.with_defaults(stated.run, options.file.parent)
    if options.runtime in (*_RUNTIMES_FOR_FILES, "spark"):
        for mount in launch.mounts:
            if mount.is_volume:
                reporter.warning(
                    f"{options.runtime} has no named volumes, so {mount.source} is left out."
                )
    return launch


def _find_for_elsewhere(
    image: str, file: Path, profile: str | Path | None, reporter: Reporter
) -> tuple[FoundImage, Stated | None]:
    """Find an image for the host in the profile. This host's own GPUs play no part."""
    if not ids_of_framework(image):
        named = in_matrix(image, file)
        if named:
            reference, cell = named
            if profile:
                from imagebuild.api.advice import doctor

                for fit in doctor(host=profile, file=file).images:
                    if fit.id == cell.id and fit.verdict != "ok":
                        reporter.warning(fit.reason)
            return FoundImage(reference), Stated(cell.needs, cell.run)
    host = read_profile(Path(profile)) if profile else replace(read_hardware(), gpus=())
    found, stated = ImageFinder(file, engine_if_any(), host, reporter).find(image)
    check_hardware(found, host, reporter.warning, force=True)
    return found, stated


def _compression(matrix: Path) -> str:
    from imagebuild.matrix.expand import load_matrix

    return load_matrix(matrix).compression


def _service_of(image: str, found: FoundImage, file: Path) -> Service:
    if found.claims:
        return found.claims.service
    named = None if ids_of_framework(image) else in_matrix(image, file)
    if named:
        return named[1].start
    return Service()


def _job_name(reference: str) -> str:
    """Return the image's tag if that is an id, and else the last part of its name with the tag."""
    last = reference.partition("@")[0].rpartition("/")[2].removesuffix(".sif")
    tag = last.rpartition(":")[2]
    if IMAGE_ID.fullmatch(tag):
        return tag
    return re.sub("[^A-Za-z0-9_.]+", "-", last).strip(".-")[:100] or "job"


def _write_launcher(files: Mapping[str, ContextFile], folder: Path, reporter: Reporter) -> None:
    for path in (folder / name for name in files):
        if path.exists() and _OUR_MARK not in path.read_bytes():
            raise InputError(
                f"{path} is there already, and imagebuild did not write it.",
                "Move it, or choose another folder.",
            )
    for name, content in files.items():
        write_atomically(folder / name, content.data, executable=content.executable)
        reporter.message(f"Wrote {folder / name}")
