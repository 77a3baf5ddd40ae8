"""The launchers that are shell scripts: for Docker, Podman, Apptainer, Slurm and modules."""

import re
import shlex

from imagebuild.launchers.launch import (
    Launch,
    Mount,
    apptainer_flags,
    apptainer_source,
    is_image_file,
    sif_link_name,
)
from imagebuild.launchers.text import from_template
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile

_COMMANDS = ("python", "python3", "pip")
_HERE = '"$(dirname "$0")"'


def _docker(launch: Launch) -> dict[str, ContextFile]:
    """Return `run.sh`, which needs Docker and nothing else."""
    return {"run.sh": from_template("run.sh", launch, engine="docker")}


def _podman(launch: Launch) -> dict[str, ContextFile]:
    """Return `run-podman.sh`, which takes GPUs through CDI and keeps the uid in its own way."""
    return {"run-podman.sh": from_template("run.sh", launch, engine="podman")}


def _apptainer(launch: Launch) -> dict[str, ContextFile]:
    """Return `run-apptainer.sh`. Apptainer's containers inherit the caller's limits."""
    return {
        "run-apptainer.sh": _through_apptainer(
            "apptainer.sh", launch, f"{_HERE}/../..", as_built=True
        )
    }


def _slurm(launch: Launch) -> dict[str, ContextFile]:
    """Return `job.sbatch`, which starts the image on each node through Apptainer or Pyxis."""
    if not launch.pyxis:
        # Slurm runs a copy of the script, which cannot tell where it came from.
        return {"job.sbatch": _through_apptainer("slurm.sh", launch, '"${SLURM_SUBMIT_DIR:-.}"')}
    source = _enroot_name(launch.image)
    mounts = "".join(map(_pyxis_mount, launch.host_mounts))
    return {"job.sbatch": from_template("slurm.sh", launch, source=source, mounts=mounts)}


def _through_apptainer(
    template: str, launch: Launch, to_matrix: str, as_built: bool = False
) -> ContextFile:
    """Render a script. `to_matrix` leads from a rendered one to its matrix's folder.

    Unless the image starts `as_built`, the arguments bypass the matrix's `entrypoint`.
    """
    beside = ""
    if launch.matrix_folder:
        folder = to_matrix if launch.matrix_folder == "." else shlex.quote(launch.matrix_folder)
        beside = folder + shlex.quote(f"/{launch.image.rpartition(':')[2]}.sif")
    return from_template(
        template,
        launch,
        source=apptainer_source(launch.image),
        flags=apptainer_flags(launch),
        sif_link="" if is_image_file(launch.image) else sif_link_name(launch.image),
        sif_beside=beside,
        bypasses=bool(launch.service.entrypoint) and not as_built,
    )


def _enroot_name(image: str) -> str:
    """Put `#` between the registry and the repository, as Enroot before 4.0 requires."""
    if is_image_file(image):
        return image
    return re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", image)


def _pyxis_mount(mount: Mount) -> str:
    for path in (mount.source, mount.target):
        if re.search(r"[,:\s]", path):
            raise InputError(
                f"Pyxis cannot mount {path!r}: it has no way to quote a comma, a colon or a space.",
                "Mount a link with a plainer name, or use Apptainer.",
            )
    mode = ":ro" if mount.read_only else ""
    return f",{mount.source}:{mount.target}{mode}"


def _module(launch: Launch) -> dict[str, ContextFile]:
    """Return the module files, and a script for each command: `srun` cannot start a function."""
    commands = (*_COMMANDS, *launch.extra_commands)
    module = f"modulefiles/{launch.name}"
    folder = f"wrappers/{launch.name}"
    return {
        module: from_template("modulefile.tcl", launch, commands=commands),
        # Lmod reads Tcl too, but not from a path with a space.
        f"{module}.lua": from_template("modulefile.lua", launch, commands=commands),
        f"{folder}/in-image": _through_apptainer("apptainer.sh", launch, f"{_HERE}/../../../.."),
        **{
            f"{folder}/{command}": from_template("wrapper.sh", launch, command=command)
            for command in commands
        },
    }


LAUNCHERS = {
    "docker": _docker,
    "podman": _podman,
    "apptainer": _apptainer,
    "slurm": _slurm,
    "module": _module,
}
