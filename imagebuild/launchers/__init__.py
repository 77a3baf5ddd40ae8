"""The launchers: for each runtime, a pure function from a launch to the files that start it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from imagebuild.launchers.launch import Launch
    from imagebuild.model.recipe import ContextFile

RUNTIMES: Final = (
    *("docker", "podman", "compose", "devcontainer", "kubernetes"),
    *("apptainer", "slurm", "module", "spark"),
)


def launcher_files(runtime: str, launch: "Launch") -> Mapping[str, "ContextFile"]:
    """Return a runtime's launcher files by path, the main one first. No two runtimes share one."""
    from imagebuild.launchers import orchestrators, scripts  # `run` does without their templates

    return (scripts.LAUNCHERS | orchestrators.LAUNCHERS)[runtime](launch)
