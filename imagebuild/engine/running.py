"""One container of an engine: its start, its streams, and further programs in it."""

import re
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final

import requests
from docker.errors import APIError, create_api_error_from_http_exception
from docker.utils.socket import STDOUT, frames_iter

from imagebuild.engine.client import Engine
from imagebuild.engine.sandbox import NoSuchProgramError, NotStartedError, OnLine, Outcome
from imagebuild.model.sizes import MIB
from imagebuild.util.tasks import checkpoint

KILLED: Final = 137
_MOST_OUTPUT: Final = 16 * MIB
_POLL_SECONDS: Final = 0.02
_FRAME: Final = struct.Struct(">BxxxL")  # which stream, and how many bytes follow
_NOT_FOUND = re.compile(r"not found|no such file", re.IGNORECASE)
# Whatever the image's variables say, its tools are then the system's, and always print alike.
_TOOL_VARIABLES: Final = ["PATH=/usr/bin:/bin", "LC_ALL=C", "TZ=UTC0", "TAR_OPTIONS="]


@dataclass(frozen=True)
class Container:
    """A container that has been created."""

    engine: Engine
    id: str
    program: str  # that of its first process
    holds_input: bool
    is_removed_at_end: bool  # by the engine, even if we have been killed

    @contextmanager
    def started(self) -> Iterator[Any]:
        """Start it, and yield the connection to its streams. Raises NotStartedError."""
        api = self.engine.api
        streams = {"stdin": int(self.holds_input), "stdout": 1, "stderr": 1, "stream": 1}
        with ExitStack() as scope:
            try:  # Docker refuses at the start, and Podman already at the connection
                connection = api.attach_socket(self.id, streams)
                scope.callback(_hang_up, connection)
                api.start(self.id)
            except APIError as error:
                raise _refusal(str(error.explanation), self.program) from error
            yield connection

    def run(self, seconds: float | None) -> Outcome:
        """Start it, and wait for its end or that of its time. Raises NotStartedError."""
        output, errors = bytearray(), bytearray()
        with ExitStack() as scope:
            if self.is_removed_at_end:  # its status then goes with it, so this is asked first
                ended = scope.enter_context(
                    self._post(f"containers/{self.id}/wait?condition=removed")
                )
            connection = scope.enter_context(self.started())
            timed_out = scope.enter_context(self.time_limit(seconds))
            with suppress(ConnectionError):  # if the engine has gone, the wait says so
                for stream, data in frames_iter(connection, tty=False):
                    (output if stream == STDOUT else errors).extend(data)
                    if len(output) + len(errors) > _MOST_OUTPUT:
                        _hang_up(connection)
                        self._kill()
                        break
            if not self.is_removed_at_end:
                ended = scope.enter_context(self._post(f"containers/{self.id}/wait"))
            status = ended.json()["StatusCode"]
        return Outcome(status, _text(output), _text(errors), timed_out.is_set())

    @contextmanager
    def time_limit(self, seconds: float | None) -> Iterator[threading.Event]:
        """Kill it if the block lasts too long. Yield the event of that."""
        timed_out = threading.Event()

        def stop() -> None:
            timed_out.set()
            self._kill()

        timer = threading.Timer(seconds or 0, stop)
        timer.daemon = True
        if seconds is not None:
            timer.start()
        try:
            yield timed_out
        except APIError:
            if not timed_out.is_set():  # or else the container has just gone
                raise
        finally:
            timer.cancel()

    def execute(self, arguments: Sequence[str], on_line: OnLine) -> int:
        """Run another program in it as its own user, and return the status."""
        process = self.engine.api.exec_create(self.id, list(arguments))["Id"]
        rest = b""
        for _, data in self._frames(process):
            *lines, rest = (rest + data).split(b"\n")
            if len(rest) > MIB:  # a progress bar may never end its line
                lines, rest = [*lines, rest], b""
            for line in lines:
                on_line(_text(line))
        if rest:
            on_line(_text(rest))
        return self._status(process)

    def has_program(self, name: str) -> bool:
        """Return True if its shell finds a program of this name."""
        return self.execute(["/bin/sh", "-c", 'command -v "$1"', "sh", name], lambda _: None) == 0

    def output_of(self, script: str) -> Iterator[bytes]:
        """Run a shell script in it as root, and yield the output. Raises ScriptError."""
        process = self.engine.api.exec_create(
            self.id, ["/bin/sh", "-c", script], user="0:0", environment=_TOOL_VARIABLES
        )["Id"]
        errors = bytearray()
        for stream, data in self._frames(process):
            if stream == STDOUT:
                yield data
            else:
                errors.extend(data)
        if status := self._status(process):
            raise ScriptError(status, _text(errors).strip()[-500:])

    def _frames(self, process: str) -> Iterator[tuple[int, bytes]]:
        # The SDK reads below the response's buffer, and so loses what came with the headers.
        with self._post(f"exec/{process}/start", {"Detach": False, "Tty": False}) as response:
            while len(header := response.raw.read(_FRAME.size)) == _FRAME.size:
                checkpoint()
                stream, size = _FRAME.unpack(header)
                yield stream, response.raw.read(size)

    def _status(self, process: str) -> int:
        """Return a program's status, which the engine may learn after its output has ended."""
        while (details := self.engine.api.exec_inspect(process))["Running"]:
            checkpoint()
            time.sleep(_POLL_SECONDS)
        return int(details["ExitCode"])

    def _post(self, path: str, body: object = None) -> requests.Response:
        """Send a request, and return as soon as the answer begins. That has no time limit."""
        api = self.engine.api
        address = f"{api.base_url}/v{api.api_version}/{path}"
        response = api.post(address, json=body, stream=True, timeout=None)
        try:
            response.raise_for_status()
        except requests.HTTPError as error:
            create_api_error_from_http_exception(error)
        return response

    def _kill(self) -> None:
        with suppress(OSError):  # the SDK's errors are all of this kind
            self.engine.api.kill(self.id)


class ScriptError(Exception):
    """A script of ours failed in a container."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(said or f"status {status}")
        self.status = status


def _refusal(reason: str, program: str) -> NotStartedError:
    """Make the error for a container that would not start. runc and crun quote a missing name."""
    is_named = f'"{program}"' in reason or f"`{program}`" in reason
    if is_named and _NOT_FOUND.search(reason):
        return NoSuchProgramError(reason)
    return NotStartedError(reason)


def _hang_up(connection: Any) -> None:
    """Close an attachment. Docker cannot kill a container whose output nobody reads."""
    if getattr(connection, "closed", False):
        return
    with suppress(OSError):  # the SDK gives a socket or a file over one, and keeps the socket open
        getattr(connection, "_sock", connection).shutdown(socket.SHUT_RDWR)
    connection.close()


def _text(data: bytes | bytearray) -> str:
    return data.decode(errors="replace")
