"""A Compose file with one service."""

from imagebuild.launchers.launch import HOME, WORKSPACE, Launch, Mount
from imagebuild.launchers.text import yaml_file
from imagebuild.model.layout import LAUNCHED_VARIABLE
from imagebuild.model.recipe import ContextFile
from imagebuild.model.sizes import flag_size

_COMMENT = """\
Starts {name} with what it needs. Written by imagebuild.

  IMAGEBUILD_USER=$(id -u):$(id -g) docker compose run --rm main COMMAND

Compose cannot ask the engine what it allows. If the start fails with
  "error setting rlimit type 8": lower memlock to the engine's ceiling, in bytes
  "could not select device driver": install the NVIDIA Container Toolkit, or remove `deploy`
  an error about the network: add `network_mode: host`
"""
_INFINIBAND_COMMENT = "For InfiniBand, add `devices: [/dev/infiniband]` and `cap_add: [IPC_LOCK]`."


def files(launch: Launch) -> dict[str, ContextFile]:
    """Return `compose.yaml`."""
    comment = _COMMENT.format(name=launch.name)
    if launch.needs.infiniband == "auto":
        comment += _INFINIBAND_COMMENT
    return {"compose.yaml": yaml_file(comment, {"services": {"main": _service(launch)}})}


def _service(launch: Launch) -> dict[str, object]:
    needs = launch.needs
    variables = {"HOME": HOME, "USER": "user", LAUNCHED_VARIABLE: "1"}
    if needs.gpus == "none":
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    service: dict[str, object] = {"image": _literal(launch.image)}
    if launch.command:
        service["command"] = [_literal(word) for word in launch.command]
    service |= {
        "init": True,
        "user": "${IMAGEBUILD_USER:-}",
        "working_dir": WORKSPACE,
        "environment": variables | {name: _literal(value) for name, value in launch.variables},
        "volumes": [
            {"type": "bind", "source": "${PWD:-.}", "target": WORKSPACE},
            *map(_volume, launch.mounts),
        ],
        **({"ipc": "host"} if needs.ipc == "host" else {"shm_size": flag_size(needs.shm_size)}),
        "ulimits": {"memlock": needs.memlock, "stack": needs.stack},
    }
    if needs.infiniband == "required":
        service |= {"devices": ["/dev/infiniband"], "cap_add": ["IPC_LOCK"]}
    if needs.gpus != "none":
        gpus = {"driver": "nvidia", "count": launch.gpu_count or "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    return service


def _volume(mount: Mount) -> dict[str, object]:
    return {
        "type": "bind",
        "source": _literal(mount.source),
        "target": _literal(mount.target),
        "read_only": mount.read_only,
    }


def _literal(text: str) -> str:
    return text.replace("$", "$$")
