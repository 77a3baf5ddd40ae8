"""A script for Apptainer, which has no flags for limits: its containers inherit the caller's."""

from imagebuild.launchers.launch import Launch, is_image_file
from imagebuild.launchers.text import from_template
from imagebuild.model.recipe import ContextFile


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `run-apptainer.sh`."""
    return {"run-apptainer.sh": script(launch)}


def script(launch: Launch) -> ContextFile:
    """Return a script that starts the image with Apptainer."""
    return from_template("apptainer.sh", launch, source=source(launch.image), flags=flags(launch))


def source(image: str) -> str:
    """Return the image as Apptainer names it: a file's path, or a `docker://` reference."""
    return image if is_image_file(image) else f"docker://{image}"


def flags(launch: Launch) -> list[str]:
    """Return Apptainer's flags. `--no-eval` stops a shell from expanding the user's text again."""
    gpus = [] if launch.needs.gpus == "none" else ["--nv"]
    return ["--no-eval", *gpus, *(word for m in launch.mounts for word in ("--mount", m.option))]
