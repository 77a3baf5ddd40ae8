"""The probe's entry point."""

from __future__ import annotations

import json
import os
import select
import sys
import sysconfig
import threading
from importlib.util import find_spec
from pathlib import Path

from .facts import REQUEST_VARIABLE, ProbeRequest, ProgramRequest
from .frameworks import FRAMEWORK_NAMES, framework_probe
from .steps import HostChannel

_GRACE_SECONDS = 10  # the host enforces the time limit; this covers a connection that hangs


def main() -> None:
    """Run the requested tier. With `--detect`, only exit with 0 if this Python has a framework."""
    fields = json.loads(os.environ.pop(REQUEST_VARIABLE))
    if fields["program"]:
        fields["program"] = ProgramRequest(**fields["program"])
    request = ProbeRequest(**fields)
    found = _find_framework([request.framework] if request.framework else list(FRAMEWORK_NAMES))
    if sys.argv[1:] == ["--detect"]:
        sys.exit(found is None)

    from .gpu import gpu_tier
    from .program import program_tier
    from .static import repeat_steps, static_tier

    threading.Thread(target=_exit_with_host, args=[request.seconds], daemon=True).start()
    channel = HostChannel()
    if request.program:
        program_tier(channel, request, request.program)
    elif request.only is not None:
        repeat_steps(channel, request)
    elif not request.gpu:
        static_tier(channel, request, found)
    elif found:
        gpu_tier(channel, request, found[0])
    channel.send(finished=True)
    os._exit(0)


def _find_framework(names: list[str]) -> tuple[str, Path] | None:
    """Return an installed framework's name and site-packages, preferring one with GPU kernels."""
    if len(names) == 1 and not framework_probe(names[0]).MODULE:
        return names[0], Path(sysconfig.get_path("purelib"))
    specs = ((name, find_spec(name)) for name in names if framework_probe(name).MODULE)
    found = [(name, Path(spec.origin).parents[1]) for name, spec in specs if spec and spec.origin]
    for name, site in found:
        if any(any(site.glob(pattern)) for pattern in framework_probe(name).KERNEL_LIBRARIES):
            return name, site
    if not found:
        return None
    return found[0]


def _exit_with_host(seconds: float) -> None:
    """Exit when the host closes standard input, to which it never writes, or time runs out.

    The probe is the container's first process, so the others end with it, and the engine then
    removes the container.
    """
    select.select([0], [], [], seconds + _GRACE_SECONDS)
    os._exit(1)
