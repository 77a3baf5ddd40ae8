"""A Kubernetes Job, with a memory volume on /dev/shm."""

import re

from imagebuild.launchers.launch import HOME, Launch
from imagebuild.launchers.text import yaml_file
from imagebuild.model.needs import UNLIMITED
from imagebuild.model.recipe import ContextFile
from imagebuild.model.sizes import flag_size

_GPU = "nvidia.com/gpu"
_LONGEST_NAME = 63

_COMMENT = """\
A Job that runs {name}. Written by imagebuild.

  kubectl apply -f kubernetes.yaml

What /dev/shm holds counts toward the pod's memory. A pod cannot set ulimits, so the site must
put these in containerd's systemd unit on each node:
  LimitMEMLOCK={memlock}
  LimitSTACK={stack}
Add `runtimeClassName: nvidia` where that is not the default runtime.
For InfiniBand, add the site's device resource to `limits`, such as rdma/hca_shared_devices_a.
"""


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `kubernetes.yaml`."""
    needs = launch.needs
    memlock = "infinity" if needs.memlock == UNLIMITED else needs.memlock
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": _dns_label(launch.name)},
        "spec": {"backoffLimit": 0, "template": {"spec": _pod(launch)}},
    }
    comment = _COMMENT.format(name=launch.name, memlock=memlock, stack=needs.stack)
    return {"kubernetes.yaml": yaml_file(comment, job)}


def quantity(size: int) -> str:
    """Return a size in Kubernetes' units, such as `8Gi`. It would read `8m` as thousandths."""
    return re.sub("[gmk]", lambda unit: f"{unit[0].upper()}i", flag_size(size))


def _pod(launch: Launch) -> dict[str, object]:
    pod: dict[str, object] = {"restartPolicy": "Never"}
    volumes: list[dict[str, object]] = []
    mounts: list[dict[str, object]] = []
    if launch.needs.ipc == "host":
        pod["hostIPC"] = True
    else:
        memory = {"medium": "Memory", "sizeLimit": quantity(launch.needs.shm_size)}
        volumes.append({"name": "shm", "emptyDir": memory})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    for number, mount in enumerate(launch.mounts, start=1):
        name = f"mount-{number}"
        volumes.append({"name": name, "hostPath": {"path": mount.source}})
        mounts.append({"name": name, "mountPath": mount.target, "readOnly": mount.read_only})
    if launch.scheduled_gpus:
        pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    return pod | {"containers": [_container(launch) | {"volumeMounts": mounts}], "volumes": volumes}


def _container(launch: Launch) -> dict[str, object]:
    container: dict[str, object] = {"name": "main", "image": launch.image}
    variables = {"HOME": HOME, "USER": "user"}
    if launch.command:
        container["args"] = [_literal(word) for word in launch.command]
    if launch.scheduled_gpus:
        container["resources"] = {"limits": {_GPU: launch.scheduled_gpus}}
    else:  # or the image's own setting would show it every GPU of the node
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    if launch.needs.infiniband == "required":  # not by default: the baseline profile refuses it
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    variables |= launch.variables
    container["env"] = [{"name": name, "value": _literal(text)} for name, text in variables.items()]
    return container


def _literal(text: str) -> str:
    """Escape `$(NAME)` and `$$`, which the kubelet would expand. It leaves any other `$` alone."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _dns_label(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())[:_LONGEST_NAME].strip("-") or "job"
