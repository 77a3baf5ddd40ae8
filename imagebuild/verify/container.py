"""Runs the probe once in a container with no network, and reads its answer."""

import base64
import io
import json
import threading
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Final

from docker.errors import APIError
from docker.types import LogConfig, Ulimit
from docker.utils.socket import STDOUT, frames_iter
from pydantic import TypeAdapter

from imagebuild import probe
from imagebuild.engine.abilities import GpuRoute, request_for_all_gpus
from imagebuild.engine.client import Engine, engine_errors
from imagebuild.model import layout
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import MIB
from imagebuild.probe.facts import MARK, REQUEST_VARIABLE, Facts, ProbeRequest
from imagebuild.verify.driver import DRIVER_FOLDER
from imagebuild.verify.evidence import ANY_UID, ProbeResult

LABEL: Final = f"{MADE_LABEL}=verification"
_MOST_OUTPUT: Final = 16 * MIB
_NEVER_STARTED_SECONDS: Final = 600
_SOURCE: Final = Path(probe.__file__).parent
# Under a name of its own, in case the image has an imagebuild installed.
_PACKAGE: Final = "imagebuild_probe"
_SENT_IN_PARTS: Final = ("loaded", "copies", "extensions", "outcomes")


@dataclass(frozen=True)
class ProbeContainer:
    image_id: str
    needs: RuntimeNeeds  # only its sizes count: a label grants no host IPC and no device
    confined: bool = True  # an arbitrary user on a read-only root, not the image's own user
    gpus: GpuRoute | None = None
    driver: Path | None = None  # a tar file of the user-mode driver, to lend to the container
    environment: Mapping[str, str] = field(default_factory=dict)


class NotStartedError(Exception):
    """The engine would not start the container."""


def run_probe(engine: Engine, launch: ProbeContainer, request: ProbeRequest) -> ProbeResult:
    with engine_errors():
        _remove_never_started(engine)
        config = engine.api.inspect_image(launch.image_id)["Config"]
        if launch.driver:
            path = _library_path(config.get("Env") or [])
            launch = replace(launch, environment={**launch.environment, "LD_LIBRARY_PATH": path})
        own = config.get("Entrypoint") or []
        # Ours only prepares the user and goes on. Another might start a server.
        entrypoint = [layout.ENTRYPOINT] if own[:1] == [layout.ENTRYPOINT] else []
        for python in ("python3", "python"):
            try:
                return _run(engine, launch, request, [*entrypoint, python])
            except NotStartedError as refusal:
                if f'"{python}"' not in str(refusal) and f"`{python}`" not in str(refusal):
                    raise
    return ProbeResult(trouble="There is no python3 or python on the image's PATH.")


def _library_path(variables: list[str]) -> str:
    """Return the image's library path with the driver's folder last, as a host's driver is."""
    own = dict(each.partition("=")[::2] for each in variables).get("LD_LIBRARY_PATH")
    return f"{own}:{DRIVER_FOLDER}" if own else DRIVER_FOLDER


def _run(
    engine: Engine, launch: ProbeContainer, request: ProbeRequest, program: list[str]
) -> ProbeResult:
    timed_out = threading.Event()
    with _created(engine, launch, request, program) as container:

        def stop() -> None:
            timed_out.set()
            with suppress(OSError):  # the SDK's errors are all of this kind
                engine.api.kill(container)

        timer = threading.Timer(request.seconds, stop)
        timer.daemon = True
        with _started(engine, container) as connection:
            try:
                timer.start()
                output, errors = _read(connection)
            finally:
                timer.cancel()
    try:
        return ProbeResult(read_facts(output), errors, timed_out.is_set())
    except ValueError as error:
        return ProbeResult(trouble=f"Its answer cannot be read: {error}")


@contextmanager
def _started(engine: Engine, container: str) -> Iterator[Any]:
    """The connection to its streams, made first so that nothing is missed."""
    streams = dict.fromkeys(["stdin", "stdout", "stderr", "stream"], 1)
    with ExitStack() as scope:
        try:  # Docker refuses at the start, and Podman already at the connection
            connection = scope.enter_context(closing(engine.api.attach_socket(container, streams)))
            engine.api.start(container)
        except APIError as error:
            raise NotStartedError(error.explanation) from error
        yield connection


def _read(connection: Any) -> tuple[str, str]:
    output, errors = bytearray(), bytearray()
    with suppress(ConnectionError):  # if the engine has gone, removing the container says so
        for stream, data in frames_iter(connection, tty=False):
            (output if stream == STDOUT else errors).extend(data)
            if len(output) + len(errors) > _MOST_OUTPUT:
                break
    return output.decode(errors="replace"), errors.decode(errors="replace").strip()


@contextmanager
def _created(
    engine: Engine, launch: ProbeContainer, request: ProbeRequest, program: list[str]
) -> Iterator[str]:
    limits = {"memlock": launch.needs.memlock, "stack": launch.needs.stack}
    settings = engine.api.create_host_config(
        # The probe ends when its standard input closes, as it does if this process is killed.
        auto_remove=True,
        network_mode="none",
        ipc_mode="private",
        read_only=launch.confined,
        tmpfs={"/tmp": "rw,exec,mode=1777"},
        security_opt=["no-new-privileges"],
        shm_size=launch.needs.shm_size,
        ulimits=[Ulimit(name=name, soft=size, hard=size) for name, size in limits.items()],
        device_requests=[request_for_all_gpus(launch.gpus)] if launch.gpus else None,
        log_config=LogConfig(type="none"),
    )
    container: str = engine.api.create_container(
        launch.image_id,
        entrypoint=program,
        command=probe_arguments(),
        user=f"{ANY_UID}:{ANY_UID}" if launch.confined else None,
        hostname="localhost",  # with no network no other name resolves, and Java and MPI ask
        environment={
            layout.LAUNCHED_VARIABLE: "1",
            **launch.environment,
            **probe_environment(request),
        },
        stdin_open=True,
        volumes=[DRIVER_FOLDER] if launch.driver else None,
        labels=dict([LABEL.split("=")]),
        healthcheck={"Test": ["NONE"]},
        host_config=settings,
        use_config_proxy=False,
    )["Id"]
    try:
        if launch.driver:  # sent, not mounted: the engine may be on another machine
            with launch.driver.open("rb") as archive:
                engine.api.put_archive(container, DRIVER_FOLDER, archive)
        yield container
    finally:
        _remove(engine, container)


def _remove(engine: Engine, container: str) -> None:
    try:
        engine.api.remove_container(container, force=True, v=True)
    except APIError:  # the engine is removing it, or has done
        with suppress(APIError):
            engine.api.wait(container, condition="removed", timeout=60)


def _remove_never_started(engine: Engine) -> None:
    """A run that was killed between making its container and starting it leaves one."""
    for container in engine.api.containers(all=True, filters={"label": LABEL, "status": "created"}):
        if time.time() - container["Created"] > _NEVER_STARTED_SECONDS:
            _remove(engine, container["Id"])


def probe_arguments() -> list[str]:
    return ["-c", (_SOURCE / "bootstrap.py").read_text()]


def probe_environment(request: ProbeRequest) -> dict[str, str]:
    return {"IMAGEBUILD_PROBE": _archive(), REQUEST_VARIABLE: json.dumps(asdict(request))}


@cache
def _archive() -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", f"from {_PACKAGE}.main import main\nmain()\n")
        for file in sorted(_SOURCE.rglob("*.py")):
            archive.writestr(
                f"{_PACKAGE}/{file.relative_to(_SOURCE).as_posix()}", file.read_bytes()
            )
    return base64.b64encode(packed.getvalue()).decode()


def read_facts(output: str) -> Facts:
    """Raises ValueError for what the probe cannot have written. A line cut short is left out."""
    fields: dict[str, Any] = {name: {} for name in _SENT_IN_PARTS}
    try:
        for line in output.split("\n")[:-1]:
            if line.startswith(MARK):
                for name, value in json.loads(line.removeprefix(MARK)).items():
                    fields[name] = fields[name] | value if name in _SENT_IN_PARTS else value
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError(f"the facts have the wrong shape: {error}") from error
    return _validator().validate_python(fields)


@cache
def _validator() -> TypeAdapter[Facts]:
    return TypeAdapter(Facts)
