"""One module for each runtime. Each has `files(launch)`, a pure function of the launch."""

from collections.abc import Mapping
from importlib import import_module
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
    files: Mapping[str, ContextFile] = import_module(f"{__name__}.{runtime}").files(launch)
    return files
