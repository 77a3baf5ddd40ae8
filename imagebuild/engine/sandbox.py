"""Runs a program from an image that is not trusted, in a container that cannot outlive us."""

import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from docker.errors import APIError
from docker.utils.socket import STDOUT, frames_iter

from imagebuild.engine.client import Engine, engine_errors
from imagebuild.engine.interface import ContainerSpec
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.sizes import MIB

LABEL: Final = f"{MADE_LABEL}=verification"
_MOST_OUTPUT: Final = 16 * MIB
_NEVER_STARTED_SECONDS: Final = 600


@dataclass(frozen=True)
class Sandbox:
    """What a sandboxed container gets beyond its `ContainerSpec`."""

    seconds: float
    shm_size: int
    uid: int | None  # on a read-only root. None: the image's own user, on a writable one
    volumes: Mapping[str, Path] = field(default_factory=dict)  # folders, to tar files to fill them


@dataclass(frozen=True)
class SandboxOutput:
    """What a sandboxed program printed, and whether its time ran out."""

    stdout: str
    stderr: str
    timed_out: bool


class NotStartedError(Exception):
    """The engine would not start the container."""


def run_sandboxed(engine: Engine, spec: ContainerSpec, sandbox: Sandbox) -> SandboxOutput:
    """Run a container to its end or its time limit. Raises NotStartedError.

    Its standard input stays open until this process ends, so the program can tell if we are killed.
    """
    _remove_never_started(engine)
    host_settings = {
        "auto_remove": True,
        "ipc_mode": "private",
        "read_only": sandbox.uid is not None,
        "tmpfs": {"/tmp": "rw,exec,mode=1777"},
        "security_opt": ["no-new-privileges"],
        "shm_size": sandbox.shm_size,
        "log_config": {"type": "none"},
    }
    with engine.created_container(
        spec,
        host_settings,
        user=None if sandbox.uid is None else f"{sandbox.uid}:{sandbox.uid}",
        hostname="localhost",  # with no network no other name resolves, and Java and MPI ask
        stdin_open=True,
        volumes=list(sandbox.volumes) or None,
        labels=dict([LABEL.split("=")]),
        healthcheck={"Test": ["NONE"]},
        use_config_proxy=False,
    ) as container:
        for folder, archive in sandbox.volumes.items():
            with archive.open("rb") as stream:  # sent, since the engine may be on another machine
                engine.api.put_archive(container, folder, stream)
        return _run_attached(engine, container, sandbox.seconds)


def _run_attached(engine: Engine, container: str, seconds: float) -> SandboxOutput:
    timed_out = threading.Event()

    def stop() -> None:
        timed_out.set()
        with suppress(OSError):  # the SDK's errors are all of this kind
            engine.api.kill(container)

    timer = threading.Timer(seconds, stop)
    timer.daemon = True
    streams = dict.fromkeys(["stdin", "stdout", "stderr", "stream"], 1)
    with ExitStack() as scope:
        try:  # Docker refuses at the start, and Podman already at the connection
            connection = scope.enter_context(closing(engine.api.attach_socket(container, streams)))
            engine.api.start(container)
        except APIError as error:
            raise NotStartedError(error.explanation) from error
        scope.callback(timer.cancel)
        timer.start()
        return SandboxOutput(*_read_streams(connection), timed_out.is_set())


def _read_streams(connection: Any) -> tuple[str, str]:
    output, errors = bytearray(), bytearray()
    with suppress(ConnectionError):  # if the engine has gone, removing the container says so
        for stream, data in frames_iter(connection, tty=False):
            (output if stream == STDOUT else errors).extend(data)
            if len(output) + len(errors) > _MOST_OUTPUT:
                break
    return output.decode(errors="replace"), errors.decode(errors="replace").strip()


def _remove_never_started(engine: Engine) -> None:
    """Remove the containers of runs that were killed between creating and starting them."""
    with engine_errors():
        for each in engine.api.containers(all=True, filters={"label": LABEL, "status": "created"}):
            if time.time() - each["Created"] > _NEVER_STARTED_SECONDS:
                engine.remove_container(each["Id"])
