"""Spark's settings for YARN and for Kubernetes, in one file: each ignores the other's."""

import re
from collections.abc import Iterator

from imagebuild.launchers.kubernetes import quantity
from imagebuild.launchers.launch import Launch
from imagebuild.launchers.text import from_template
from imagebuild.model.errors import InputError
from imagebuild.model.layout import NATIVE_LIBRARIES, PYTHON, SCRIPTS
from imagebuild.model.recipe import ContextFile

_GPU_SCRIPT = f"{SCRIPTS}/spark-find-gpus"  # from the spark add-on
_ROLES = ("driver", "executor")
# The job runs under its owner's uid, and Hadoop looks the name up.
_YARN_MOUNTS = ("/etc/passwd:/etc/passwd:ro", "/etc/group:/etc/group:ro")

Settings = Iterator[tuple[str, str]]


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `spark.conf`."""
    sections = {"common": _common, "gpus": _gpus, "yarn": _yarn, "kubernetes": _kubernetes}
    texts = {
        name: "\n".join(f"{key}={_property_value(value)}" for key, value in settings(launch))
        for name, settings in sections.items()
    }
    return {"spark.conf": from_template("spark.conf", launch, **texts)}


def _common(launch: Launch) -> Settings:
    yield "spark.pyspark.python", PYTHON
    for role in _ROLES:
        yield f"spark.{role}.extraJavaOptions", f"-Djava.library.path={NATIVE_LIBRARIES}"
        yield f"spark.{role}.extraLibraryPath", NATIVE_LIBRARIES
    for name, value in launch.variables:
        for prefix in ("executorEnv", "yarn.appMasterEnv", "kubernetes.driverEnv"):
            yield f"spark.{prefix}.{name}", value


def _gpus(launch: Launch) -> Settings:
    if launch.scheduled_gpus:
        yield "spark.executor.resource.gpu.amount", str(launch.scheduled_gpus)
        yield "spark.executor.resource.gpu.vendor", "nvidia.com"
        yield "spark.executor.resource.gpu.discoveryScript", _GPU_SCRIPT
    if launch.needs.gpus == "required":  # a local job would wait for its GPU for ever
        yield "spark.task.resource.gpu.amount", "1"


def _yarn(launch: Launch) -> Settings:
    mounts = [*_YARN_MOUNTS, *(["/dev/shm:/dev/shm:rw"] if launch.needs.ipc == "host" else [])]
    for mount in launch.mounts:
        if re.search("[,:]", mount.source + mount.target):
            raise InputError(
                f"YARN cannot mount {mount.source!r}: it has no way to quote a comma or a colon.",
                "Mount a folder with a plainer name.",
            )
        mounts.append(f"{mount.source}:{mount.target}:{'ro' if mount.read_only else 'rw'}")
    for role in ("yarn.appMasterEnv", "executorEnv"):
        prefix = f"spark.{role}.YARN_CONTAINER_RUNTIME"
        yield f"{prefix}_TYPE", "docker"
        yield f"{prefix}_DOCKER_IMAGE", launch.image
        yield f"{prefix}_DOCKER_MOUNTS", ",".join(mounts)


def _kubernetes(launch: Launch) -> Settings:
    yield "spark.kubernetes.container.image", launch.image
    for role in _ROLES:
        volumes = f"spark.kubernetes.{role}.volumes"
        yield f"{volumes}.emptyDir.shm.mount.path", "/dev/shm"
        yield f"{volumes}.emptyDir.shm.options.medium", "Memory"
        yield f"{volumes}.emptyDir.shm.options.sizeLimit", quantity(launch.needs.shm_size)
        for number, mount in enumerate(launch.mounts, start=1):
            volume = f"{volumes}.hostPath.mount-{number}"
            yield f"{volume}.mount.path", mount.target
            yield f"{volume}.mount.readOnly", str(mount.read_only).lower()
            yield f"{volume}.options.path", mount.source


def _property_value(text: str) -> str:
    """Escape text for a Java properties file, which Spark reads as UTF-8."""
    return re.sub(r"[\\\x00-\x1f]|^ ", lambda found: f"\\u{ord(found[0]):04x}", text)
