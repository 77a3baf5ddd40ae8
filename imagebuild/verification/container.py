"""Runs the probe in a container, with NVIDIA's driver library lent to it, and reads its facts.

Some frameworks cannot be imported without `libcuda.so.1`, and some crash. With no GPU behind it,
the real library reports that there is no device, as it does on a host whose GPUs are hidden.
"""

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
from imagebuild.engine.sandbox import Command, NoSuchProgramError, Sandbox
from imagebuild.fetch import conda
from imagebuild.model.errors import OutsideError
from imagebuild.model.layout import ENTRYPOINT, LAUNCHED_VARIABLE
from imagebuild.model.locked import LockedFile
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.origins import CONDA_FORGE
from imagebuild.oci.image import ImageInfo
from imagebuild.probe.facts import (
    DRIVER_LIBRARY,
    FACTS_PREFIX,
    REQUEST_VARIABLE,
    Facts,
    ProbeRequest,
)
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, scratch_folder
from imagebuild.util.intact import keep_intact
from imagebuild.verification.evidence import ProbeResult

_SOURCE: Final = Path(probe.__file__).parent
# Under a name of its own, in case the image has an imagebuild installed.
_PACKAGE: Final = "imagebuild_probe"
_SENT_IN_PARTS: Final = (
    "loaded",
    "copies",
    "extensions",
    "refused",
    "outcomes",
    "sought",
    "entries",
)

NO_GPU: Final = {
    "NVIDIA_VISIBLE_DEVICES": "void",  # even where `nvidia` is the default runtime
    "CUDA_VISIBLE_DEVICES": "",  # or Paddle takes a driver with no device for a fault
}
GPU_SETTINGS: Final = {
    "NCCL_DEBUG": "WARN",
    "NCCL_SOCKET_IFNAME": "lo",
    # Leave the GPUs' memory to whatever else runs on them.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}

# In the container. It is a mount, so nothing of it reaches the image.
DRIVER_FOLDER: Final = "/opt/imagebuild-driver"
# By the image's architecture.
DRIVER_PACKAGES: Final = {
    "amd64": LockedFile(
        name="cuda-compat-impl",
        version="595.45.04",
        filename="linux-64/cuda-compat-impl-595.45.04-h676940d_0.conda",
        sha256="501d1ba0dff19f595f5f5de5d7683b0741aa2e33097310bb53043d7ba0f0b549",
        size=41281310,
        source=CONDA_FORGE,
    )
}


@dataclass(frozen=True)
class ProbeContainer:
    """The container in which the probe runs."""

    image: ImageInfo
    needs: RuntimeNeeds  # only its sizes count: a label grants no host IPC and no device
    uid: int | None  # on a read-only root. None: the image's own user, on a writable one
    gpu_ids: tuple[str, ...] | None = None  # empty: all
    driver: Path | None = None  # a folder with the user-mode driver, to lend to the container
    environment: Mapping[str, str] = field(default_factory=dict)


def run_probe(sandbox: Sandbox, container: ProbeContainer, request: ProbeRequest) -> ProbeResult:
    """Run the probe on the image's Python, and return its facts. Raises NotStartedError."""
    image = container.image
    needs = container.needs
    variables = {LAUNCHED_VARIABLE: "1", **container.environment, **probe_environment(request)}
    mounts = {}
    if container.driver:  # last on the path, as a host's driver is
        mounts[DRIVER_FOLDER] = container.driver
        folders = [image.environment.get("LD_LIBRARY_PATH"), DRIVER_FOLDER]
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    # Our entry point only prepares the user and goes on. Another might start a server.
    entrypoint = (ENTRYPOINT,) if image.entrypoint[:1] == (ENTRYPOINT,) else ()
    for python in ("python3", "python"):
        command = Command(
            (*entrypoint, python, *probe_arguments()),
            variables,
            user=None if container.uid is None else f"{container.uid}:{container.uid}",
            mounts=mounts,
            read_only=container.uid is not None,
            seconds=request.seconds,
            shm_size=needs.shm_size,
            ulimits={"memlock": needs.memlock, "stack": needs.stack},
            gpu_ids=container.gpu_ids,
            holds_input=True,
        )
        try:
            outcome = sandbox.run(image, command)
            return ProbeResult(read_facts(outcome.stdout), outcome.stderr, outcome.timed_out)
        except ValueError as error:
            return ProbeResult(error_output=f"Its answer cannot be read: {error}")
        except NoSuchProgramError:
            if entrypoint:
                raise
    return ProbeResult(error_output="There is no python3 or python on the image's PATH.")


def probe_arguments() -> list[str]:
    """Return the arguments that make `python` unpack the probe and start it."""
    return ["-c", (_SOURCE / "bootstrap.py").read_text()]


def probe_environment(request: ProbeRequest) -> dict[str, str]:
    """Return the variables that carry the probe's code and its request."""
    return {"IMAGEBUILD_PROBE": _packed_probe(), REQUEST_VARIABLE: json.dumps(asdict(request))}


def probe_sources() -> dict[str, str]:
    """Return the text of each of the probe's files, by its path."""
    files = sorted(_SOURCE.rglob("*.py"))
    return {str(file.relative_to(_SOURCE)): file.read_text(encoding="utf-8") for file in files}


@cache
def _packed_probe() -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", f"from {_PACKAGE}.main import main\nmain()\n")
        for name, text in probe_sources().items():
            archive.writestr(f"{_PACKAGE}/{name}", text)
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
    return facts_from(fields)


def facts_from(fields: Mapping[str, Any]) -> Facts:
    """Check the types of facts that were read as JSON. Raises ValueError."""
    return _validator().validate_python(fields)


@cache
def _validator() -> TypeAdapter[Facts]:
    return TypeAdapter(Facts)


def driver_folder(architecture: str, site: Site) -> Path:
    """Return a folder with the driver library and its links. Only the first call downloads.

    Raise ImagebuildError if the package is unknown or cannot be fetched.
    """
    if architecture not in DRIVER_PACKAGES:
        raise OutsideError(f"imagebuild knows no package of it for {architecture}.")
    package = DRIVER_PACKAGES[architecture]
    folder = cache_folder("tools") / f"driver-{package.sha256[:16]}"
    return keep_intact(folder, lambda: _unpack_driver(package, folder, site))


def _unpack_driver(package: LockedFile, folder: Path, site: Site) -> None:
    with scratch_folder(folder.parent) as scratch:
        prefix = scratch / "prefix"
        libraries = scratch / "libraries"
        conda.install([package], prefix, DRIVER_FOLDER, site)
        libraries.mkdir()
        for path in next(prefix.rglob(DRIVER_LIBRARY)).parent.glob("libcuda.so*"):
            path.rename(libraries / path.name)
        for path in (libraries, *libraries.iterdir()):
            path.chmod(0o755)
        libraries.rename(folder)
