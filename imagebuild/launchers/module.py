"""A module for Lmod or Environment Modules, whose commands run in the image through Apptainer.

The commands are scripts, since `srun` and `mpirun` cannot start a shell function.
"""

from imagebuild.launchers import apptainer
from imagebuild.launchers.launch import Launch
from imagebuild.launchers.text import from_template
from imagebuild.model.recipe import ContextFile

_COMMANDS = ("python", "python3", "pip")


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return the module files, and a wrapper script for each command."""
    commands = (*_COMMANDS, *launch.extra_commands)
    module, folder = f"modulefiles/{launch.name}", f"wrappers/{launch.name}"
    return {
        module: from_template("modulefile.tcl", launch, commands=commands),
        # Lmod reads Tcl too, but not from a path with a space.
        f"{module}.lua": from_template("modulefile.lua", launch, commands=commands),
        f"{folder}/in-image": apptainer.script(launch),
        **{
            f"{folder}/{command}": from_template("wrapper.sh", launch, command=command)
            for command in commands
        },
    }
