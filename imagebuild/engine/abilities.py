"""Finds out what an engine lets a container have, with trial containers of a local image.

No engine reports these things. A trial costs a third of a second, so its answer is cached until the
engine restarts.
"""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from imagebuild.engine.interface import (
    CDI_KIND,
    NVIDIA_RUNTIME,
    ContainerEngine,
    ContainerSpec,
    GpuRoute,
    is_snap,
)
from imagebuild.model.needs import OPEN_FILES, UNLIMITED
from imagebuild.model.sizes import KIB
from imagebuild.util.files import cache_folder, write_atomically

# An engine looks for the program last of all. So a trial that fails on this name had everything
# else granted, and has run nothing from an image that may be a stranger's.
_ABSENT: Final = "/proc/absent"
_NETWORK_FAULT = re.compile(r"network|bridge|veth|iptables|netavark|slirp|pasta", re.IGNORECASE)
_MEMLOCK_LINE = re.compile(r"^Max locked memory +\S+ +(unlimited|\d{1,19}) ", re.MULTILINE)
_OPEN_FILES_LINE = re.compile(r"^Max open files +(?P<soft>\d{1,19}) +(?P<hard>\d{1,19}) ", re.M)
_ALWAYS_ALLOWED_MEMLOCK: Final = 64 * KIB
_NO_LIMIT: Final = {"memlock": UNLIMITED}
_CDI_FOLDERS: Final = ("/etc/cdi", "/var/run/cdi")
_KEPT_SECONDS: Final = 6 * 3600  # a remote engine restarts unseen


def has_bridge(engine: ContainerEngine, image: str) -> bool:
    """Return True if a container on the default network can start and reach out."""

    def find_out() -> int | None:
        if engine.info.get("IPv4Forwarding") is False or not engine.has_default_network():
            return False
        said = _trial(engine, image, network=True)
        if _ABSENT in said:  # Docker 28 looks for the program before it joins the network
            said = _trial(engine, image, ("cat", "/proc/self/limits"), network=True)
            return not _NETWORK_FAULT.search(said)
        return False if _NETWORK_FAULT.search(said) else None

    return _cached_answer(engine, "bridge", find_out) != 0


def has_init(engine: ContainerEngine, image: str) -> bool:
    """Return True if `--init` works. Podman's init program is a package that may be missing."""

    def find_out() -> int:
        return "init binary" not in _trial(engine, image, init=True)

    return not engine.is_podman or bool(_cached_answer(engine, "init", find_out))


def memlock_ceiling(engine: ContainerEngine, image: str) -> int:
    """Return the highest memlock limit that a container gets, in bytes, or UNLIMITED."""

    def granted(ulimits: Mapping[str, int]) -> int | None:
        said = _trial(engine, image, ("cat", "/proc/self/limits"), ulimits=ulimits)
        if match := _MEMLOCK_LINE.search(said):
            return UNLIMITED if match[1] == "unlimited" else int(match[1])
        return None

    def find_out() -> int | None:
        # Read what was granted, since rootless Podman lowers the request without a word.
        asked = granted(_NO_LIMIT)
        return granted({}) if asked is None else asked

    ceiling = _cached_answer(engine, "memlock", find_out)
    if ceiling is None:  # the image has no `cat`
        refused = "rlimit" in _trial(engine, image, ulimits=_NO_LIMIT)
        return _ALWAYS_ALLOWED_MEMLOCK if refused else UNLIMITED
    return ceiling


def open_files_to_ask(engine: ContainerEngine, image: str) -> int | None:
    """Return the limit on open files to ask for, or None if the engine gives all that it can."""

    def find_out() -> int | None:
        said = _trial(engine, image, ("cat", "/proc/self/limits"))
        if match := _OPEN_FILES_LINE.search(said):
            wanted = min(int(match["hard"]), OPEN_FILES)
            return wanted if int(match["soft"]) < wanted else 0
        return None

    return _cached_answer(engine, "nofile", find_out) or None


@dataclass(frozen=True)
class GpuAccess:
    """How an engine gives out GPUs, if it does."""

    route: GpuRoute | None
    refusal: str = ""  # what it said, where NVIDIA's toolkit is installed and still no route works


def gpu_access(
    engine: ContainerEngine, image: str | None = None, ids: Sequence[str] = ()
) -> GpuAccess:
    """Find how the engine gives out these GPUs, or all.

    Only a trial tells: on WSL2 CDI has no device but `all`, and after an upgrade of the driver a
    listed device may not start. With no `image` to try, the engine's own word decides.
    """
    installed = _installed_routes(engine, ids)
    if image is None:
        return GpuAccess(installed[0] if installed else None)
    routes = [GpuRoute.CDI]
    if not engine.is_podman:  # Podman 4 takes --gpus and ignores it
        routes.append(GpuRoute.HOOK)
    if GpuRoute.RUNTIME in installed:
        routes.append(GpuRoute.RUNTIME)
    refusals = {}

    def find_out() -> int | None:
        for position, route in enumerate(routes):
            refusals[route] = _trial(engine, image, gpus=route, gpu_ids=ids)
            if _ABSENT in refusals[route]:
                return position
        return None  # which is not kept: installing the toolkit must take effect at once

    position = _cached_answer(engine, "-".join(["gpus", *routes, *ids]), find_out)
    if position is not None:
        return GpuAccess(routes[position])
    if not installed:
        return GpuAccess(None)
    return GpuAccess(None, " ".join(refusals[installed[0]].split()))


def gpu_route(engine: ContainerEngine, image: str | None = None) -> GpuRoute | None:
    """Return how the engine gives out all its GPUs, or None if it cannot."""
    return gpu_access(engine, image).route


def _installed_routes(engine: ContainerEngine, ids: Sequence[str]) -> list[GpuRoute]:
    """List the routes to these GPUs that show without a trial, the best first."""
    routes = []
    if set(ids or ["all"]) <= _cdi_gpus(engine.info, engine.is_podman):
        routes.append(GpuRoute.CDI)
    if engine.is_podman:
        return routes
    has_runtime = NVIDIA_RUNTIME in (engine.info.get("Runtimes") or ())
    if (has_runtime or shutil.which("nvidia-container-runtime-hook")) and not is_snap(engine.info):
        routes.append(GpuRoute.HOOK)
    if has_runtime:
        routes.append(GpuRoute.RUNTIME)
    return routes


def _cdi_gpus(info: Mapping[str, Any], podman: bool) -> set[str]:
    """Return the names, such as `0` and `all`, by which CDI knows the engine's GPUs."""
    names = set()
    for device in info.get("DiscoveredDevices") or ():  # from Docker's API 1.50
        kind, _, name = device.get("ID", "").partition("=")
        if kind == CDI_KIND:
            names.add(name)
    if names:
        return names
    for folder in _CDI_FOLDERS if podman else info.get("CDISpecDirs") or ():
        for file in Path(folder).glob("*"):
            if file.suffix in (".json", ".yaml"):
                names |= _gpus_specified_in(file)
    return names


def _gpus_specified_in(file: Path) -> set[str]:
    import yaml  # most starts have no such file to read

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
        data = file.read_bytes()
        document = json.loads(data) if file.suffix == ".json" else yaml.load(data, loader)
        if document["kind"] == CDI_KIND:
            return {str(device["name"]) for device in document["devices"]}
    return set()


def _trial(
    engine: ContainerEngine, image: str, command: tuple[str, ...] = (_ABSENT,), **settings: Any
) -> str:
    """Return what a trial container printed, or why the engine would not start it."""
    return engine.run_container(ContainerSpec(image, command, **settings))[1]


def _cached_answer(
    engine: ContainerEngine, question: str, find_out: Callable[[], int | None]
) -> int | None:
    """Return the cached answer to a question, or find it out. None is not cached."""
    name = f"{question}-{_engine_stamp(engine.info)}"
    with suppress(OSError, ValueError):
        kept = cache_folder("abilities") / name
        text = kept.read_text()
        # A record that was cut short has lost its newline.
        if time.time() - kept.stat().st_mtime < _KEPT_SECONDS and text.endswith("\n"):
            return int(text)
    answer = find_out()
    if answer is not None:
        with suppress(OSError):  # a read-only home only costs time
            write_atomically(cache_folder("abilities") / name, f"{answer:d}\n")
    return answer


def _engine_stamp(info: Mapping[str, Any]) -> str:
    """Return a key that differs between engines, and after a local one has restarted."""
    address = os.environ.get("DOCKER_HOST", "")
    parts = [address, *(info.get(key) for key in ("ID", "ServerVersion", "DockerRootDir"))]
    if "host" in info:  # Podman has no daemon: a container's limits come from the caller's
        parts += [info["host"]["hostname"], info["store"]["graphRoot"], info["version"]["Version"]]
        with suppress(OSError):
            parts.append(Path("/proc/self/limits").read_text())
    for made_at_start in (address.removeprefix("unix://"), "/var/run/docker.pid"):
        with suppress(OSError):
            parts.append(made_at_start and Path(made_at_start).stat().st_ctime_ns)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
