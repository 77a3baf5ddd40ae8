"""The launchers. For each runtime there is `RUNTIME_files(launch)`, a pure function."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Final

if TYPE_CHECKING:
    from imagebuild.launchers.launch import Launch
    from imagebuild.model.recipe import ContextFile

RUNTIMES: Final = (
    *("docker", "podman", "compose", "kubernetes"),
    *("apptainer", "slurm", "module", "spark"),
)


def launcher_files(runtime: str, launch: "Launch") -> Mapping[str, "ContextFile"]:
    """Return a runtime's launcher files by path, the main one first. No two runtimes share one."""
    from imagebuild.launchers import orchestrators, scripts  # `run` does without their templates

    return dict((vars(scripts) | vars(orchestrators))[f"{runtime}_files"](launch))
