"""Runs other programs, and reads what they print."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from imagebuild.util.disks import full_disk_error, is_full_disk
from imagebuild.util.files import cache_path
from imagebuild.util.intact import is_intact
from imagebuild.util.tasks import checkpoint

_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_POLL_SECONDS = 0.1


def fetched_program(package: str, name: str) -> Path | None:
    """Return a program of a conda package, if imagebuild has fetched that and it is whole."""
    program = cache_path("tools", package, "bin", name)
    if os.access(program, os.X_OK) and is_intact(cache_path("tools", package)):
        return program
    return None


def capture(command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a program that has no input, and return its output as text. `options` are Popen's."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", **options}
    return subprocess.run(command, stdin=subprocess.DEVNULL, errors="replace", **options)


def run_program(
    command: Sequence[str | Path],
    environment: Mapping[str, str],
    *,
    folder: Path | None = None,
    stdin: str = "",
) -> subprocess.CompletedProcess[str]:
    """Run a program that can be cancelled, and hide logins in its errors. A full disk raises."""
    # A file, since `communicate` stops writing to a pipe once it has timed out.
    with tempfile.TemporaryFile() as given:
        given.write(stdin.encode())
        given.seek(0)
        child = subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=given,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    with child:
        try:
            stdout, stderr = _communicate(child)
        finally:
            child.kill()  # nothing, unless this task was interrupted or cancelled
    if child.returncode and is_full_disk(stderr):
        raise full_disk_error(cache_path())
    shown = _CREDENTIALS.sub("", stderr).strip()
    return subprocess.CompletedProcess(command, child.returncode, stdout, shown)


def _communicate(child: subprocess.Popen[str]) -> tuple[str, str]:
    while True:
        try:
            return child.communicate(timeout=_POLL_SECONDS)
        except subprocess.TimeoutExpired:
            checkpoint()
