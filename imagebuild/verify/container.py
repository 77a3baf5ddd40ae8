"""Sends the probe into a container, with no mount and no copied file, and reads its facts."""

import base64
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Final

from pydantic import TypeAdapter

from imagebuild import probe
from imagebuild.engine.client import Engine
from imagebuild.engine.interface import ContainerSpec, GpuRoute, Image
from imagebuild.engine.sandbox import NotStartedError, Sandbox, run_sandboxed
from imagebuild.model.layout import ENTRYPOINT, LAUNCHED_VARIABLE
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.probe.facts import FACTS_PREFIX, REQUEST_VARIABLE, Facts, ProbeRequest
from imagebuild.verify.driver import DRIVER_FOLDER
from imagebuild.verify.evidence import ANY_UID, ProbeResult

_SOURCE: Final = Path(probe.__file__).parent
# Under a name of its own, in case the image has an imagebuild installed.
_PACKAGE: Final = "imagebuild_probe"
_SENT_IN_PARTS: Final = ("loaded", "copies", "extensions", "outcomes")


@dataclass(frozen=True)
class ProbeContainer:
    """The container in which the probe runs."""

    image: Image
    needs: RuntimeNeeds  # only its sizes count: a label grants no host IPC and no device
    confined: bool = True  # an arbitrary user on a read-only root, not the image's own user
    gpus: GpuRoute | None = None
    driver: Path | None = None  # a tar file of the user-mode driver, to lend to the container
    environment: Mapping[str, str] = field(default_factory=dict)


def run_probe(engine: Engine, container: ProbeContainer, request: ProbeRequest) -> ProbeResult:
    """Run the probe on the image's Python, and return its facts. Raises NotStartedError."""
    image, needs = container.image, container.needs
    variables = {LAUNCHED_VARIABLE: "1", **container.environment, **probe_environment(request)}
    if container.driver:  # last on the path, as a host's driver is
        folders = [image.environment.get("LD_LIBRARY_PATH"), DRIVER_FOLDER]
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    sandbox = Sandbox(
        request.seconds,
        needs.shm_size,
        uid=ANY_UID if container.confined else None,
        volumes={DRIVER_FOLDER: container.driver} if container.driver else {},
    )
    # Our entry point only prepares the user and goes on. Another might start a server.
    entrypoint = (ENTRYPOINT,) if image.entrypoint[:1] == (ENTRYPOINT,) else ()
    for python in ("python3", "python"):
        spec = ContainerSpec(
            image.id,
            (*entrypoint, python, *probe_arguments()),
            gpus=container.gpus,
            ulimits={"memlock": needs.memlock, "stack": needs.stack},
            environment=variables,
        )
        try:
            output = run_sandboxed(engine, spec, sandbox)
            return ProbeResult(read_facts(output.stdout), output.stderr, output.timed_out)
        except ValueError as error:
            return ProbeResult(error_output=f"Its answer cannot be read: {error}")
        except NotStartedError as refusal:
            if f'"{python}"' not in str(refusal) and f"`{python}`" not in str(refusal):
                raise
    return ProbeResult(error_output="There is no python3 or python on the image's PATH.")


def probe_arguments() -> list[str]:
    """Return the arguments that make `python` unpack the probe and start it."""
    return ["-c", (_SOURCE / "bootstrap.py").read_text()]


def probe_environment(request: ProbeRequest) -> dict[str, str]:
    """Return the variables that carry the probe's code and its request."""
    return {"IMAGEBUILD_PROBE": _packed_probe(), REQUEST_VARIABLE: json.dumps(asdict(request))}


@cache
def _packed_probe() -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", f"from {_PACKAGE}.main import main\nmain()\n")
        for file in sorted(_SOURCE.rglob("*.py")):
            archive.writestr(
                f"{_PACKAGE}/{file.relative_to(_SOURCE).as_posix()}", file.read_bytes()
            )
    return base64.b64encode(packed.getvalue()).decode()


def read_facts(output: str) -> Facts:
    """Parse the probe's output, less a last line that was cut short. Raises ValueError."""
    fields: dict[str, Any] = {name: {} for name in _SENT_IN_PARTS}
    try:
        for line in output.split("\n")[:-1]:
            if line.startswith(FACTS_PREFIX):
                for name, value in json.loads(line.removeprefix(FACTS_PREFIX)).items():
                    fields[name] = fields[name] | value if name in _SENT_IN_PARTS else value
    except (AttributeError, TypeError, RecursionError) as error:
        raise ValueError(f"the facts have the wrong shape: {error}") from error
    return _validator().validate_python(fields)


@cache
def _validator() -> TypeAdapter[Facts]:
    return TypeAdapter(Facts)
