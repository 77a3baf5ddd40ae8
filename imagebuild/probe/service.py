"""Looks for the programs of the image's command and health check, and starts a server."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Sequence

from .command_lines import SHELLS, commands_of
from .facts import Absence, ProgramRequest, ServerRun
from .steps import describe_exit, log_tail
from .system import installed_packages, owners_of

_POLL_SECONDS = 0.2
_IDLE_SECONDS = 3
_SETTLING_SECONDS = 20
_IDLE_TICKS = 30  # of a hundred each second
_HEALTH_SECONDS = 30  # for one run of the check
# After one of these, a shell may find other programs and files than we would.
_CHANGES_THE_SHELL = ("cd", ".", "source", "eval", "if", "for", "while", "until", "case", "{", "[[")
_BUILT_IN = ("set", "exit", "trap", "ulimit", "umask", "unset", "wait", "command", "type", ":", "!")


def find_absence(words: Sequence[str]) -> Absence | None:
    """Return the program or the script that a command needs first, if the image lacks it."""
    if "PATH=" in " ".join(words):
        return None
    for command in commands_of(words):
        program, arguments = command.words[0], command.words[1:]
        if program in _CHANGES_THE_SHELL or re.search(r"^[-~]|[$`*]", program):
            return None
        if program in _BUILT_IN:
            continue
        absence = _unrunnable(program)
        if absence:
            return absence
        is_interpreter = command.program in SHELLS or command.program.startswith("python")
        script = next((word for word in arguments if word not in ("-u", "-e", "-x")), "")
        is_script = is_interpreter and re.fullmatch(r"[\w./-]+\.(py|sh)", script)
        if is_script and not os.access(script, os.F_OK):
            return Absence(os.path.abspath(script), "does not exist", is_file=True)  # noqa: PTH100
        return None  # what follows may be an alternative, or be made by this one
    return None


def _unrunnable(program: str) -> Absence | None:
    found = shutil.which(program)
    if found is None and "/" not in program:
        return Absence(program, "is not on the PATH")
    if found is None:
        path = os.path.abspath(program)  # noqa: PTH100
        if os.access(path, os.F_OK):
            return Absence(path, "is not executable")
        return Absence(path, "does not exist", is_file=True)
    with suppress(OSError), Path(found).open("rb") as stream:
        line = stream.readline(200).decode(errors="replace")
        if line.startswith("#!") and line.endswith("\r\n"):
            return Absence(found, "has the line ends of Windows")
        interpreter = re.match(r"#!\s*(\S+)", line)
        if interpreter and not shutil.which(interpreter[1]):
            return Absence(found, f"needs {interpreter[1]}, which does not exist")
    return None


def run_server(request: ProgramRequest) -> ServerRun:
    """Start the image's command, and wait until it is well, has ended, or has had its time."""
    with tempfile.TemporaryFile() as log:
        try:
            server = subprocess.Popen(
                request.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                env={"PYTHONUNBUFFERED": "1", **os.environ},
            )
        except (OSError, ValueError) as error:
            return ServerRun(ending=describe_exit(126), log=str(error))
        try:
            return _watch(server, request, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def _watch(server: subprocess.Popen[bytes], request: ProgramRequest, log: IO[bytes]) -> ServerRun:
    start = busy_at = unwell_at = time.monotonic()
    ticks = 0
    was_unwell = False
    while True:
        complaint = _complaint(request)
        status = server.poll()
        if status is not None:
            tail = log_tail(log.fileno())
            return ServerRun(ending=describe_exit(status), log=tail, through=_packages_in(tail))
        now = time.monotonic()
        used, is_running = _activity(server.pid)
        if is_running or abs(used - ticks) > _IDLE_TICKS:
            ticks, busy_at = used, now
        is_idle = now - busy_at > _IDLE_SECONDS
        is_late = now - start > request.most_seconds
        # A port may be open before the application has loaded, and a check that has always passed
        # may not look at the server at all. Either could still fail.
        has_settled = is_idle or is_late or now - unwell_at > _SETTLING_SECONDS
        if not complaint and (has_settled or (was_unwell and request.health)):
            return ServerRun(is_well=True)
        has_had_its_time = is_idle and now - start > request.patience
        if has_had_its_time or is_late:
            tail = log_tail(log.fileno())
            return ServerRun(complaint=complaint, has_had_its_time=has_had_its_time, log=tail)
        if complaint:
            was_unwell, unwell_at = True, now
        time.sleep(_POLL_SECONDS + (now - start) / 20)


def _packages_in(log: str) -> list[str]:
    """Return the packages that a log's tracebacks go through, the innermost last."""
    files = re.findall(r'File "([^"]+)"', log)
    owners = owners_of(files, installed_packages())
    return [owners[file] for file in files if file in owners]


def _complaint(request: ProgramRequest) -> str:
    """Return why the server is not well yet: by its health check, or else by its ports."""
    if request.health:
        with tempfile.TemporaryFile() as log:
            try:
                status = subprocess.call(
                    request.health,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=_HEALTH_SECONDS,
                )
            except (OSError, ValueError, subprocess.TimeoutExpired) as error:
                return str(error)
            if status:
                return f"{describe_exit(status)}\n{log_tail(log.fileno())}"
        return ""
    if _listens(request.ports):
        return ""
    return f"nothing listens on port {' or '.join(map(str, request.ports))}"


def _listens(ports: Sequence[int]) -> bool:
    for port in ports:
        with suppress(OSError, OverflowError), socket.create_connection(("localhost", port), 1):
            return True
    return False


def _activity(session: int) -> tuple[int, bool]:
    """Return the processor time that a session's processes have used, and whether one is busy."""
    ticks, is_running = 0, False
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError, IndexError):
            fields = path.read_text().rpartition(")")[2].split()
            if int(fields[3]) == session:
                ticks += sum(map(int, fields[11:15]))
                is_running = is_running or fields[0] in "RD"
    return ticks, is_running
