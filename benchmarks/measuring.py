"""Clocks."""

import os
import re
import select
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from imagebuild.model.sizes import KIB

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Timing:
    seconds: float
    busy_seconds: float  # of all the machine's cores: the engine and the registry count
    peak_memory: int  # of the command's own process
    output: str
    peak_disk: int  # the most by which the folder's file system grew


def timed(command: Sequence[object], folder: Path, env: Mapping[str, str]) -> Timing:
    """Raises RuntimeError if the command fails: a failure has no time worth reporting."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        busy, started, peak = _busy_seconds(), time.monotonic(), 0
        used, peak_disk = shutil.disk_usage(folder).used, 0
        with subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
        ) as process:
            ended = os.pidfd_open(process.pid)
            try:
                while not select.select([ended], [], [], _POLL_SECONDS)[0]:
                    peak = max(peak, _peak_memory(process.pid))
                    peak_disk = max(peak_disk, shutil.disk_usage(folder).used - used)
            except BaseException:
                process.terminate()
                raise
            finally:
                os.close(ended)
        seconds, busy = time.monotonic() - started, _busy_seconds() - busy
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-4000:]}")
        return Timing(seconds, busy, peak, output.read(), peak_disk)


def median_seconds(
    command: Sequence[object], folder: Path, env: Mapping[str, str], runs: int = 5
) -> float:
    return statistics.median(timed(command, folder, env).seconds for _ in range(runs))


def _peak_memory(pid: int) -> int:
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * KIB
    return 0


def _busy_seconds() -> float:
    user, nice, system, _, _, hard, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + hard + soft) / os.sysconf("SC_CLK_TCK")
