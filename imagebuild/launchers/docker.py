"""`run.sh`: a script that needs Docker and nothing else."""

from imagebuild.launchers.launch import Launch
from imagebuild.launchers.text import from_template
from imagebuild.model.recipe import ContextFile


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `run.sh`."""
    return {"run.sh": from_template("run.sh", launch, engine="docker")}
