"""The probe's entry: it reads the request, and gathers the facts of one tier."""

from __future__ import annotations

import json
import os
import select
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

from .facts import REQUEST_VARIABLE, ProbeRequest
from .frameworks import NAMES, framework_probe
from .steps import Channel

_GRACE_SECONDS = 10  # the host keeps the time limit; this is for a connection that hangs


def main() -> None:
    request = ProbeRequest(**json.loads(os.environ.pop(REQUEST_VARIABLE)))
    found = _find_framework([request.framework] if request.framework else list(NAMES))
    if sys.argv[1:] == ["--detect"]:
        sys.exit(found is None)

    from . import gpu_tier, static_tier

    threading.Thread(target=_end_with_host, args=[request.seconds], daemon=True).start()
    channel = Channel()
    if not request.gpu:
        static_tier.gather(channel, request, found)
    elif found:
        gpu_tier.gather(channel, found[0])
    channel.send(finished=True)
    os._exit(0)


def _find_framework(names: list[str]) -> tuple[str, Path] | None:
    """A framework's name and site-packages. Of several, one with GPU kernels comes first."""
    specs = ((name, find_spec(name)) for name in names)
    found = [(name, Path(spec.origin).parents[1]) for name, spec in specs if spec and spec.origin]
    for name, site in found:
        if any(any(site.glob(pattern)) for pattern in framework_probe(name).KERNEL_LIBRARIES):
            return name, site
    return found[0] if found else None


def _end_with_host(seconds: float) -> None:
    """The host sends nothing, so standard input wakes this only by closing: the host is gone.

    The probe is the container's first process. Its end ends the others, and the engine then
    removes the container.
    """
    select.select([0], [], [], seconds + _GRACE_SECONDS)
    os._exit(1)
