"""The twin of `run.sh` for Podman, which takes GPUs through CDI and keeps the uid its own way."""

from imagebuild.launchers.launch import Launch
from imagebuild.launchers.text import from_template
from imagebuild.model.recipe import ContextFile


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `run-podman.sh`."""
    return {"run-podman.sh": from_template("run.sh", launch, engine="podman")}
