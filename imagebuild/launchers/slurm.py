"""A batch script that starts the image on each node, through Apptainer or Pyxis."""

import re

from imagebuild.launchers import apptainer
from imagebuild.launchers.launch import Launch, Mount, is_image_file
from imagebuild.launchers.text import from_template
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `job.sbatch`."""
    if launch.pyxis:
        mounts = "".join(f",{_pyxis_mount(mount)}" for mount in launch.mounts)
        script = from_template("slurm.sh", launch, source=_enroot_name(launch.image), mounts=mounts)
    else:
        source, flags = apptainer.source(launch.image), apptainer.flags(launch)
        script = from_template("slurm.sh", launch, source=source, flags=flags)
    return {"job.sbatch": script}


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
    return f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}"
