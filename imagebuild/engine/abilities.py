"""What an engine lets a container have. No engine reports it, so trial containers find out.

A trial costs a third of a second, so its answer is kept until the engine restarts.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from imagebuild.engine.program import EngineProgram
from imagebuild.model.needs import UNLIMITED
from imagebuild.model.sizes import KIB
from imagebuild.site.files import cache_folder, write_atomically

if TYPE_CHECKING:
    from docker.types import DeviceRequest

    from imagebuild.engine.client import Engine

AnyEngine: TypeAlias = "Engine | EngineProgram"

# An engine looks for the program last of all. So a trial that fails on this name had everything
# else granted, and has run nothing from an image that may be a stranger's.
_ABSENT: Final = "/proc/absent"
_NETWORK_FAULT = re.compile(r"network|bridge|veth|iptables|netavark|slirp|pasta", re.IGNORECASE)
_MEMLOCK_LINE = re.compile(r"^Max locked memory +\S+ +(unlimited|\d{1,19}) ", re.MULTILINE)
_ALWAYS_ALLOWED_MEMLOCK: Final = 64 * KIB
_CDI_FOLDERS: Final = ("/etc/cdi", "/var/run/cdi")
_KEPT_SECONDS: Final = 6 * 3600  # a remote engine restarts unseen


class GpuRoute(StrEnum):
    HOOK = "hook"  # --gpus
    CDI = "cdi"  # --device nvidia.com/gpu=...


def has_bridge(engine: AnyEngine, image: str) -> bool:
    """Whether a container on the default network can start and reach out. `image` is local."""

    def find_out() -> int | None:
        if engine.info.get("IPv4Forwarding") is False or not _lists_bridge(engine):
            return False
        said = _trial(engine, image, [_ABSENT], bridge=True)
        if _ABSENT in said:
            return True
        return False if _NETWORK_FAULT.search(said) else None

    return _cached_answer(engine, "bridge", find_out) != 0


def has_init(engine: EngineProgram, image: str) -> bool:
    """Docker brings its init program. Podman's, catatonit, is a package that may be missing."""

    def find_out() -> int:
        flags = ["--rm", "--pull=never", "--network=none", "--init", f"--entrypoint={_ABSENT}"]
        return "init binary" not in engine.call("run", *flags, image).stderr

    return not engine.is_podman or bool(_cached_answer(engine, "init", find_out))


def memlock_ceiling(engine: AnyEngine, image: str) -> int:
    """The highest memlock limit that a container gets: UNLIMITED, or bytes. `image` is local."""

    def granted(unlimited: bool) -> int | None:
        said = _trial(engine, image, ["cat", "/proc/self/limits"], unlimited=unlimited)
        if match := _MEMLOCK_LINE.search(said):
            return UNLIMITED if match[1] == "unlimited" else int(match[1])
        return None

    def find_out() -> int | None:
        # Read what was granted, since rootless Podman lowers the request without a word.
        asked = granted(unlimited=True)
        return granted(unlimited=False) if asked is None else asked

    ceiling = _cached_answer(engine, "memlock", find_out)
    if ceiling is None:  # the image has no `cat`
        refused = "rlimit" in _trial(engine, image, [_ABSENT], unlimited=True)
        return _ALWAYS_ALLOWED_MEMLOCK if refused else UNLIMITED
    return ceiling


def gpu_route(engine: AnyEngine, image: str | None = None) -> GpuRoute | None:
    """How this engine hands out GPUs. With a local `image`, a route that does not show is tried."""
    podman = "host" in engine.info or "BuildahVersion" in engine.info
    if _has_cdi_specification(engine.info, podman):
        return GpuRoute.CDI
    if not podman and (
        "nvidia" in (engine.info.get("Runtimes") or ())
        or shutil.which("nvidia-container-runtime-hook")
    ):
        return GpuRoute.HOOK
    if image is None:
        return None
    route = GpuRoute.CDI if podman else GpuRoute.HOOK  # Podman 4 takes --gpus and ignores it

    def find_out() -> int | None:
        # A refusal is not kept: installing the toolkit must take effect at once.
        return _ABSENT in _trial(engine, image, [_ABSENT], gpus=route) or None

    return route if _cached_answer(engine, "gpus", find_out) else None


def request_for_all_gpus(route: GpuRoute) -> "DeviceRequest":
    from docker.types import DeviceRequest

    if route is GpuRoute.CDI:
        return DeviceRequest(driver="cdi", device_ids=["nvidia.com/gpu=all"])
    return DeviceRequest(count=-1, capabilities=[["gpu"]])


def _has_cdi_specification(info: Mapping[str, Any], podman: bool) -> bool:
    for folder in _CDI_FOLDERS if podman else info.get("CDISpecDirs") or ():
        for file in Path(folder).glob("*"):
            with suppress(OSError):
                if b"nvidia.com/gpu" in file.read_bytes():
                    return True
    return False


def _lists_bridge(engine: AnyEngine) -> bool:
    """Docker started with --bridge=none runs containers without any network, and no error."""
    if isinstance(engine, EngineProgram):
        return engine.is_podman or engine.call("network", "inspect", "bridge").returncode == 0
    from imagebuild.engine.client import engine_errors

    with engine_errors():
        return any(network["Name"] in ("bridge", "podman") for network in engine.api.networks())


def _trial(
    engine: AnyEngine,
    image: str,
    command: list[str],
    *,
    bridge: bool = False,
    unlimited: bool = False,
    gpus: GpuRoute | None = None,
) -> str:
    """What a container printed, or why the engine would not start it."""
    if isinstance(engine, EngineProgram):
        flags = ["--rm", "--pull=never", f"--entrypoint={command[0]}"]
        flags += [] if bridge else ["--network=none"]
        flags += ["--ulimit=memlock=-1"] if unlimited else []
        if gpus:
            flags.append("--gpus=all" if gpus is GpuRoute.HOOK else "--device=nvidia.com/gpu=all")
        answer = engine.call("run", *flags, image, *command[1:])
        return answer.stdout + answer.stderr

    from docker.errors import APIError
    from docker.types import LogConfig, Ulimit

    from imagebuild.engine.client import engine_errors

    with engine_errors():
        settings = engine.api.create_host_config(
            network_mode="default" if bridge else "none",
            ulimits=[Ulimit(name="memlock", soft=-1, hard=-1)] if unlimited else None,
            device_requests=[request_for_all_gpus(gpus)] if gpus else None,
            log_config=LogConfig(type="json-file"),
        )
        container = engine.api.create_container(image, entrypoint=command, host_config=settings)
        try:
            engine.api.start(container)
            engine.api.wait(container)
            return bytes(engine.api.logs(container)).decode(errors="replace")
        except APIError as error:
            return str(error.explanation)
        finally:
            engine.api.remove_container(container, force=True, v=True)


def _cached_answer(
    engine: AnyEngine, question: str, find_out: Callable[[], int | None]
) -> int | None:
    """An answer of None means that the trial showed nothing, and is not kept."""
    name = f"{question}-{_engine_stamp(engine.info)}"
    with suppress(OSError, ValueError):
        kept = cache_folder("abilities") / name
        if time.time() - kept.stat().st_mtime < _KEPT_SECONDS:
            return int(kept.read_text())
    answer = find_out()
    if answer is not None:
        with suppress(OSError):  # a read-only home only costs time
            write_atomically(cache_folder("abilities") / name, str(int(answer)))
    return answer


def _engine_stamp(info: Mapping[str, Any]) -> str:
    """Differs between engines, and after a local one has restarted."""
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
