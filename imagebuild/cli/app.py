"""The command line's entry, and the options that its commands share."""

import atexit
import errno
import gc
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import Any, NoReturn

import typer

from imagebuild.cli.output import show_error
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import DiskError, ImagebuildError, InputError
from imagebuild.projects.outputs import remembering_streams
from imagebuild.util.disks import full_disk_error, is_full
from imagebuild.util.files import cache_path, sweep_scratch

# Each panel of the help is a module of this package, with a function for each command.
COMMANDS = {
    "Describe": ("init", "plan", "check", "schema"),
    "Build": ("lock", "render", "build", "verify", "shell", "clean"),
    "Inspect": ("list", "diff", "why", "size"),
    "Publish": ("push", "promote", "sbom", "login", "prune", "catalog", "export"),
    "Run": ("run", "launcher", "doctor", "explain"),
}
_FUNCTIONS = {"list": "list_images"}


def option(help: str, *flags: str, default: object = None, panel: str = "", **more: Any) -> Any:
    """Declare a command's option. Its flag is the parameter's name, unless `flags` are given."""
    return typer.Option(default, *flags, help=help, rich_help_panel=panel or None, **more)


def switch(flag: str, help: str) -> Any:
    """Declare an option that is off unless it is given."""
    return option(help, flag, default=False)


def argument(help: str, default: object = ..., metavar: str | None = None) -> Any:
    """Declare a command's argument, which is required unless it has a default."""
    return typer.Argument(default, help=help, metavar=metavar, show_default=False)


FILE = option(
    "The matrix file. Results are written beside it.", "--file", "-f", default=DEFAULT_MATRIX
)
AS_JSON = switch("--json", "Print JSON on standard output.")
HOST = option("Judge for the host that `doctor --json` described in this file.", "--host")
ENGINE = option("Default: Docker if it answers, else Podman, and else none.", "--engine")
PATTERNS = argument("Globs over image ids, such as 'torch*'.", None, "[PATTERN]...")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"imagebuild {version('imagebuild')}")
        raise typer.Exit


def _root(
    version: bool = option("Print the version.", "--version", callback=_show_version),
) -> None:
    """Build, verify, publish and run GPU container images from a version matrix.

    Start with: imagebuild init && imagebuild build
    """


def create_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """Make the command line. To start sooner, it has only the command in `arguments`, if any."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    panels = {}
    for panel, names in COMMANDS.items():
        for command_name in names:
            panels[command_name] = panel
    for name in [name for name in arguments[:1] if name in panels] or panels:
        module = import_module(f"imagebuild.cli.{panels[name].lower()}")
        app.command(name, rich_help_panel=panels[name])(getattr(module, _FUNCTIONS.get(name, name)))
    return app


def main() -> None:
    """Run the command line, and turn each error into a message and an exit status."""
    gc.set_threshold(50_000)  # most of a short command is imports, which leave no garbage
    # Being terminated unwinds like Ctrl-C, so that containers and temporary files are removed.
    for each in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(each) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        _run_program()
    except SystemExit as ending:
        if isinstance(ending.code, int) and threading.active_count() > 1:
            _exit_at_once(ending.code)
        raise
    finally:
        gc.freeze()  # or Python searches every object for garbage on its way out


def _run_program() -> None:
    try:
        with suppress(OSError):  # a read-only system may have no temporary folder
            sweep_scratch(None)
        # What `run` prints is the output of the user's program.
        with nullcontext() if sys.argv[1:2] == ["run"] else remembering_streams():
            _run_command()
    except OSError as error:
        _stop(_from_os_error(error))


def _exit_at_once(status: int) -> NoReturn:
    """Clean up and exit, without freeing the memory that a cancelled task's C code may be using."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _run_command() -> None:
    try:
        create_app(sys.argv[1:])(prog_name="imagebuild")
    except ImagebuildError as error:
        _stop(error)


def _from_os_error(error: OSError) -> ImagebuildError:
    if is_full(error):
        return full_disk_error(cache_path(), error.filename2 or error.filename)
    place = os.fsdecode(error.filename) if error.filename else "a file"
    kind = InputError if error.errno in (errno.ENOENT, errno.EISDIR, errno.ENOTDIR) else DiskError
    return kind(f"Cannot use {place}: {error.strerror or error}.", "Check the path and its owner.")


def _stop(error: ImagebuildError) -> NoReturn:
    show_error(error)
    sys.exit(error.exit_status)
