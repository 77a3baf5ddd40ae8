"""What imagebuild asks of any engine, whether it is reached through its API or its command."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Final, Literal, Protocol

from imagebuild.model.errors import EngineError
from imagebuild.oci.image import ImageInfo

BuildEngine = Literal["docker", "podman", "none"]
NO_ENGINE: Final = "none"
CDI_KIND: Final = "nvidia.com/gpu"
NVIDIA_RUNTIME: Final = "nvidia"
VISIBLE_GPUS: Final = "NVIDIA_VISIBLE_DEVICES"


class GpuRoute(StrEnum):
    """How an engine gives GPUs to a container, the best first. `run.sh` has the same order."""

    CDI = "cdi"
    HOOK = "hook"  # its containers can lose their GPUs
    RUNTIME = "runtime"  # all that Docker's snap and Jetson boards may have

    def flags(self, ids: Sequence[str] = ()) -> list[str]:
        """Return the flags that ask the engine's command for these GPUs, or for all."""
        if self is GpuRoute.HOOK:  # Docker reads this value as CSV, and a bare number as a count
            return ["--gpus", f'"device={",".join(ids)}"' if ids else "all"]
        flags = []
        if self is GpuRoute.RUNTIME:
            flags += ["--runtime", NVIDIA_RUNTIME]
        else:
            for name in _cdi_names(ids):
                flags += ["--device", name]
        for name, value in self.variables(ids).items():
            flags += ["--env", f"{name}={value}"]
        return flags

    def host_settings(self, ids: Sequence[str] = ()) -> dict[str, Any]:
        """Return the same request as the Docker SDK takes it. It goes with `variables`."""
        if self is GpuRoute.RUNTIME:
            return {"runtime": NVIDIA_RUNTIME}
        request: dict[str, Any] = {"Capabilities": [["gpu"]], "Count": -1}
        if self is GpuRoute.CDI:
            request = {"Driver": "cdi", "DeviceIDs": _cdi_names(ids)}
        elif ids:
            request = {"Capabilities": [["gpu"]], "DeviceIDs": list(ids)}
        return {"device_requests": [request]}

    def variables(self, ids: Sequence[str] = ()) -> dict[str, str]:
        """Return the variables that a container needs for these GPUs, and for no others."""
        if self is GpuRoute.HOOK:
            return {}
        if self is GpuRoute.CDI:  # images say `all`, which a default NVIDIA runtime would act on
            return {VISIBLE_GPUS: "void"}
        return {VISIBLE_GPUS: ",".join(ids) or "all"}


def _cdi_names(ids: Sequence[str]) -> list[str]:
    return [f"{CDI_KIND}={each}" for each in ids or ["all"]]


@dataclass(frozen=True)
class ContainerSpec:
    """A short-lived container that runs one program in place of the image's entry point."""

    image: str
    command: tuple[str, ...]
    network: bool = False
    init: bool = False
    gpus: GpuRoute | None = None
    gpu_ids: Sequence[str] = ()  # empty: all
    ulimits: Mapping[str, int] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


class ContainerEngine(Protocol):
    """Docker or Podman. `client.Engine` adds what only building and publishing need."""

    @property
    def info(self) -> Mapping[str, Any]:
        """The engine's description of itself, as `docker info` gives it."""

    @property
    def is_podman(self) -> bool:
        """Whether it is Podman, even under the name `docker` or on Docker's socket."""

    def has_default_network(self) -> bool:
        """Return False for an engine that runs containers with no network, and gives no error."""

    def find_image(self, reference: str) -> ImageInfo | None:
        """Return the local image with this name or id, if there is one."""

    def images_labelled(self, label: str) -> list[ImageInfo]:
        """List the images that have a label, given as `name` or `name=value`, newest first."""

    def run_container(self, spec: ContainerSpec) -> tuple[bool, str]:
        """Run a container of a local image. Return whether it succeeded, and what it printed.

        If the engine refuses to start it, the text is the engine's reason.
        """


def is_hollow(details: Mapping[str, Any]) -> bool:
    """Return True if an image's inspection lacks its settings, which a container of it shows.

    containerd does not fetch a layer that it has unpacked from another blob, and Docker then shows
    almost nothing of the image (moby/moby#49473).
    """
    return not details.get("Architecture")


def with_settings_of(container: Mapping[str, Any], details: Mapping[str, Any]) -> dict[str, Any]:
    """Return an image's inspection, completed by that of a container that was made from it."""
    platform = (container.get("ImageManifestDescriptor") or {}).get("platform") or {}
    architecture = platform.get("architecture", "")
    return {**details, "Config": container["Config"], "Architecture": architecture}


def uses_containerd_store(info: Mapping[str, Any]) -> bool:
    """Return True if an engine that describes itself so keeps images in containerd's store."""
    return ["driver-type", "io.containerd.snapshotter.v1"] in (info.get("DriverStatus") or [])


def is_snap(info: Mapping[str, Any]) -> bool:
    """Return True if an engine that describes itself so is Ubuntu's confined snap of Docker."""
    # Its daemon sees the snap's base in place of the host's system.
    is_on_core = str(info.get("OperatingSystem")).startswith("Ubuntu Core")
    return is_on_core or str(info.get("DockerRootDir")).startswith("/var/snap/")


def no_engine_error(reason: str) -> EngineError:
    """Make the error for an engine that does not answer, given what its client said."""
    if "paramiko" in reason:
        return EngineError("An engine over SSH needs one more package.", "pip install paramiko")
    if "Credentials store" in reason or "docker-credential-" in reason:
        remedy = "Check `credsStore` and `credHelpers` in Docker's config.json."
        return EngineError("Docker's credential helper is missing, or failed.", remedy)
    if "permission denied" in reason.lower():
        return EngineError(
            "This user may not use the container engine.",
            "Add the user to the `docker` group, or use a rootless engine.",
        )
    return EngineError(
        "No container engine answers.",
        "Start Docker, install Podman, or point DOCKER_HOST at a running engine.",
    )


def host_architecture() -> str:
    """Return this machine's processor as images name it, such as `amd64`."""
    machine = os.uname().machine
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(machine, machine)
