"""The command lines of the user's steps and of compiling, for the assembler and the Dockerfile."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Final

from imagebuild.model import layout
from imagebuild.model.cell import ShellStep
from imagebuild.model.steps import (
    OUTPUT_FOLDER,
    SCRIPT_FOLDER,
    SOURCE_FOLDER,
    CompilePackage,
    GiveGitTags,
    RunCommand,
)

SHELL: Final = ("/bin/sh", "-c")
_ONLINE: Final = "online.sh"
_WITH_SECRETS: Final = "with_secrets.py"


def users_command(step: ShellStep, secrets: tuple[str, ...]) -> RunCommand:
    """Return the command that runs one of the user's steps."""
    arguments, scripts = [f"{SCRIPT_FOLDER}/{_ONLINE}"], [_ONLINE]
    if secrets:
        arguments += _python(_WITH_SECRETS, "/", ",".join(secrets))
        scripts.append(_WITH_SECRETS)
    arguments += ["sh", "-ec", step.run]
    return RunCommand(
        step.run, tuple(arguments), tuple(scripts), is_users=True, user=step.user, secrets=secrets
    )


def compile_command(step: CompilePackage, for_archive: Sequence[str] = ()) -> RunCommand:
    """Return the command that compiles a package. `for_archive` tells pip where an archive is."""
    arguments: list[str] = []
    scripts: list[str] = []
    if step.archive:
        arguments.append(f"{SCRIPT_FOLDER}/{_ONLINE}")
        scripts.append(_ONLINE)
    if step.secrets:
        arguments += _python(_WITH_SECRETS, OUTPUT_FOLDER, ",".join(step.secrets))
        scripts.append(_WITH_SECRETS)
    if step.is_in_project:
        arguments += _python("record_built.py")
        scripts += ["record_built.py", "find_built.py"]
    for earlier in step.setup:
        if isinstance(earlier, GiveGitTags):
            arguments += [f"{SCRIPT_FOLDER}/stand-in-git.sh", earlier.variable]
            scripts.append("stand-in-git.sh")
    arguments.append(f"{SCRIPT_FOLDER}/compile-wheel.sh")
    scripts.append("compile-wheel.sh")
    if step.archive:
        arguments += for_archive
    else:
        arguments.append("--no-index")
        if step.is_in_project:
            arguments.append("--ignore-requires-python")
        arguments.append(str(PurePosixPath(SOURCE_FOLDER, step.subdirectory)))
    title = f"compiling {step.package}"
    return RunCommand(title, tuple(arguments), tuple(scripts), secrets=step.secrets)


def _python(script: str, *arguments: str) -> list[str]:
    return [layout.PYTHON, "-I", "-S", "-B", f"{SCRIPT_FOLDER}/{script}", *arguments]
