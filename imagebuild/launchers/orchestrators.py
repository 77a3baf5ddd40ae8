"""The launchers that are settings for an orchestrator: Compose, editors, Kubernetes and Spark."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace

from imagebuild.launchers.launch import (
    HOME,
    WORKSPACE,
    Launch,
    Mount,
    last_mounts,
    memory_flags,
    parents_in_home,
    repository_of,
)
from imagebuild.launchers.text import from_template, yaml_file
from imagebuild.model.errors import InputError
from imagebuild.model.layout import (
    CACHE_VARIABLES,
    LAUNCHED_VARIABLE,
    NATIVE_LIBRARIES,
    PORTS_VARIABLE,
    PYTHON,
    SCRIPTS,
    SHARED_CACHE,
)
from imagebuild.model.needs import OPEN_FILES, UNLIMITED, RuntimeNeeds
from imagebuild.model.recipe import ContextFile
from imagebuild.model.service import HealthCheck
from imagebuild.model.sizes import flag_size

_COMPOSE_COMMENT = """\
Starts {name} with what it needs. Written by imagebuild.

  {command}

Compose cannot ask the engine what it allows. If the start fails with
  "error setting rlimit type 8": lower memlock to the engine's ceiling, in bytes
  "could not select device driver": install the NVIDIA Container Toolkit, or remove `deploy`
  an error about the network: add `network_mode: host`
For "Too many open files", add `nofile: {nofile}` to `ulimits`. imagebuild's images need none.
"""
_COMPOSE_RUN = (
    "IMAGEBUILD_USER=$(id -u):$(id -g) docker compose run --rm --service-ports main COMMAND"
)
_INFINIBAND_COMMENT = "For InfiniBand, add `devices: [/dev/infiniband]` and `cap_add: [IPC_LOCK]`."
_CACHE_VOLUME = "imagebuild-cache"
_CACHE_MOUNT = Mount(_CACHE_VOLUME, SHARED_CACHE, is_volume=True)
_GPU = "nvidia.com/gpu"
_LONGEST_NAME = 63
_JOB_COMMENT = """\
A {kind} that runs {name}. Written by imagebuild.

  kubectl apply -f kubernetes.yaml

What /dev/shm holds counts toward the pod's memory. A pod cannot set ulimits, so the site must
put these in containerd's systemd unit on each node:
  LimitMEMLOCK={memlock}
  LimitSTACK={stack}
  LimitNOFILE={nofile}
Add `runtimeClassName: nvidia` where that is not the default runtime.
For InfiniBand, add the site's device resource to `limits`, such as rdma/hca_shared_devices_a.
"""
_GPU_SCRIPT = f"{SCRIPTS}/spark-find-gpus"  # from the spark add-on
_ROLES = ("driver", "executor")
# The job runs under its owner's uid, and Hadoop looks the name up.
_YARN_MOUNTS = ("/etc/passwd:/etc/passwd:ro", "/etc/group:/etc/group:ro")
Settings = Iterator[tuple[str, str]]


def _compose(launch: Launch) -> dict[str, ContextFile]:
    """Return `compose.yaml`, with one service."""
    comment = _COMPOSE_COMMENT.format(
        name=launch.name,
        command="docker compose up --detach" if launch.is_server else _COMPOSE_RUN,
        nofile=OPEN_FILES,
    )
    if launch.needs.infiniband == "auto":
        comment += _INFINIBAND_COMMENT
    # With a name, a volume is the same one in every project.
    volumes = {m.source: {"name": m.source} for m in launch.mounts if m.is_volume}
    volumes[_CACHE_VOLUME] = {"name": f"{_cache_volume(launch)}-${{USER:-user}}"}
    document = {"services": {"main": _compose_service(launch)}, "volumes": volumes}
    return {"compose.yaml": yaml_file(comment, document)}


def _cache_volume(launch: Launch) -> str:
    if not launch.is_third_party:
        return _CACHE_VOLUME
    repository = repository_of(launch.image).encode(errors="replace")
    return f"{_CACHE_VOLUME}-{hashlib.sha256(repository).hexdigest()[:16]}"


def _compose_memory(needs: RuntimeNeeds) -> dict[str, object]:
    """Return a service's settings for shared memory, locked memory and the stack."""
    ulimits = {"memlock": needs.memlock, "stack": needs.stack}
    if needs.ipc == "host":
        return {"ipc": "host", "ulimits": ulimits}
    return {"shm_size": flag_size(needs.shm_size), "ulimits": ulimits}


def _compose_service(launch: Launch) -> dict[str, object]:
    needs = launch.needs
    variables = {"HOME": HOME, "USER": "user", LAUNCHED_VARIABLE: "1"}
    if needs.gpus == "none":
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    ports = launch.ports or tuple(f"{p.partition('/')[0]}:{p}" for p in launch.service.ports)
    if ports:
        variables[PORTS_VARIABLE] = " ".join(ports)
    variables |= {name: _for_compose(value) for name, value in launch.variables}
    mounts = [*map(_compose_volume, last_mounts(_CACHE_MOUNT, *launch.mounts))]
    writable = [f"{_for_compose(each)}:exec,mode=1777" for each in parents_in_home(launch.mounts)]
    service: dict[str, object] = {"image": _for_compose(launch.image)}
    if launch.command:
        service["command"] = [_for_compose(word) for word in launch.command]
    service |= {
        "init": True,
        "user": "${IMAGEBUILD_USER:-}",
        "working_dir": WORKSPACE,
        "environment": variables | dict.fromkeys(launch.passed),
        "volumes": [{"type": "bind", "source": "${PWD:-.}", "target": WORKSPACE}, *mounts],
    }
    if ports:
        service["ports"] = list(ports)
    if writable:
        service["tmpfs"] = writable
    service |= _compose_memory(needs)
    if launch.service.entrypoint or (launch.service.command and not launch.command):
        service["working_dir"] = _for_compose(launch.service.working_dir or WORKSPACE)
    if launch.is_server:  # it has its own user and code, and its health check is in the image
        del service["user"], service["working_dir"]
        service["volumes"] = mounts
        service["restart"] = "unless-stopped"
    if needs.infiniband == "required":
        service |= {"devices": ["/dev/infiniband"], "cap_add": ["IPC_LOCK"]}
    if needs.gpus != "none":
        gpus = {"driver": "nvidia", "count": launch.gpu_count or "all", "capabilities": ["gpu"]}
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}}
    return service


def _compose_volume(mount: Mount) -> dict[str, object]:
    return {
        "type": "volume" if mount.is_volume else "bind",
        "source": re.sub(r"^\./", "../../", _for_compose(mount.source)),  # from dockerfiles/ID/
        "target": _for_compose(mount.target),
        "read_only": mount.read_only,
    }


def _for_compose(text: str) -> str:
    return text.replace("$", "$$")


def _devcontainer(launch: Launch) -> dict[str, ContextFile]:
    """Return `devcontainer.json`. An editor skips the entry point, so this sets what that would."""
    needs = launch.needs
    variables = {LAUNCHED_VARIABLE: "1", "XDG_CACHE_HOME": SHARED_CACHE}
    variables |= {name: f"{SHARED_CACHE}/{folder}" for name, folder in CACHE_VARIABLES.items()}
    if needs.gpus == "none":
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    run_arguments = memory_flags(needs)
    if needs.infiniband == "required":
        run_arguments += ["--device", "/dev/infiniband", "--cap-add", "IPC_LOCK"]
    cache = replace(_CACHE_MOUNT, source=f"{_cache_volume(launch)}-${{localEnv:USER}}")
    inner_ports = (port.rpartition(":")[2] for port in (*launch.ports, *launch.service.ports))
    document = {
        "name": launch.name,
        "image": launch.image,
        "init": True,
        "runArgs": run_arguments,
        "hostRequirements": {"gpu": "optional" if needs.gpus == "auto" else needs.gpus != "none"},
        "workspaceMount": f"type=bind,source=${{localWorkspaceFolder}},target={WORKSPACE}",
        "workspaceFolder": WORKSPACE,
        "mounts": [_for_editor(m).option for m in last_mounts(cache, *launch.mounts)],
        "containerEnv": variables | dict(launch.variables),
        "remoteEnv": {name: f"${{localEnv:{name}}}" for name in launch.passed},
        "forwardPorts": sorted({int(port) for port in inner_ports if port.isdecimal()}),
        "customizations": {
            "vscode": {"settings": {"python.defaultInterpreterPath": PYTHON}},
            "imagebuild": {"note": "Written by imagebuild."},
        },
    }
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    return {"devcontainer.json": ContextFile(text.encode(errors="surrogateescape"))}


def _for_editor(mount: Mount) -> Mount:
    start, slash, rest = mount.source.partition("/")
    anchor = {".": "${localWorkspaceFolder}", "~": "${localEnv:HOME}"}.get(start, start)
    return replace(mount, source=anchor + slash + rest)


def _kubernetes(launch: Launch) -> dict[str, ContextFile]:
    """Return `kubernetes.yaml`: a Job or a Deployment, with a memory volume on /dev/shm."""
    needs = launch.needs
    memlock = "infinity" if needs.memlock == UNLIMITED else needs.memlock
    job: dict[str, object] = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": _dns_label(launch.name)},
        "spec": {"backoffLimit": 0, "template": {"spec": _pod(launch)}},
    }
    documents = _deployment(launch) if launch.is_server else [job]
    kind = documents[0]["kind"]
    limits = {"memlock": memlock, "stack": needs.stack, "nofile": OPEN_FILES}
    comment = _JOB_COMMENT.format(kind=kind, name=launch.name, **limits)
    return {"kubernetes.yaml": yaml_file(comment, *documents)}


def _deployment(launch: Launch) -> list[dict[str, object]]:
    """Return a Deployment and, if the image has ports, the Service in front of it."""
    name = _service_name(launch)
    labels = {"app.kubernetes.io/name": name}
    pod = _pod(launch) | {"restartPolicy": "Always"}
    template = {"metadata": {"labels": dict(labels)}, "spec": pod}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    ports = [{"name": f"{p.lower()}-{n}", "port": n, "protocol": p} for n, p in _ports(launch)]
    # Unlike a Deployment's name, a Service's must start with a letter.
    front = {"name": name if name[0].isalpha() else _dns_label(f"s-{name}")}
    service = {"metadata": front, "spec": {"selector": dict(labels), "ports": ports}}
    documents: list[dict[str, object]] = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}
    ]
    if ports:
        documents.append({"apiVersion": "v1", "kind": "Service", **service})
    return documents


def _service_name(launch: Launch) -> str:
    """Return a Deployment's name. It starts with the repository's, since services share ids."""
    repository = repository_of(launch.image).rpartition("/")[2]
    if launch.has_own_name or launch.name.startswith(f"{repository}-"):
        return _dns_label(launch.name)
    whole = f"{repository}-{launch.name}"
    if len(whole) <= _LONGEST_NAME:
        return _dns_label(whole)
    # What tells two images apart may be at the very end.
    mark = hashlib.sha256(whole.encode(errors="replace")).hexdigest()[:8]
    return _dns_label(f"{whole[: _LONGEST_NAME - len(mark) - 1]}-{mark}")


def _ports(launch: Launch) -> list[tuple[int, str]]:
    parts = (port.partition("/") for port in launch.service.ports)
    return [(int(number), protocol.upper() or "TCP") for number, _, protocol in parts]


def _probes(check: HealthCheck) -> dict[str, object]:
    """Return a health check as probes with Docker's defaults. Kubernetes ignores the image's."""
    period = check.interval or 30
    retries = check.retries or 3

    def probe(failures: int) -> dict[str, object]:
        return {
            "exec": {"command": [_for_kubelet(word) for word in check.test]},
            "periodSeconds": period,
            "timeoutSeconds": check.timeout or 30,
            "failureThreshold": failures,
        }

    return {
        "startupProbe": probe(retries + math.ceil(check.start_period / period)),
        "readinessProbe": probe(retries),
        "livenessProbe": probe(retries),
    }


def _quantity(size: int) -> str:
    """Return a size in Kubernetes' units, such as `8Gi`. It would read `8m` as thousandths."""
    return re.sub("[gmk]", lambda unit: f"{unit[0].upper()}i", flag_size(size))


def _pod(launch: Launch) -> dict[str, object]:
    pod: dict[str, object] = {"restartPolicy": "Never"}
    volumes: list[dict[str, object]] = []
    mounts: list[dict[str, object]] = []
    if launch.needs.ipc == "host":
        pod["hostIPC"] = True
    else:
        memory = {"medium": "Memory", "sizeLimit": _quantity(launch.needs.shm_size)}
        volumes.append({"name": "shm", "emptyDir": memory})
        mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    usable = (mount for mount in launch.mounts if mount.is_volume or mount in launch.host_mounts)
    for number, mount in enumerate(usable, start=1):
        name = f"mount-{number}"
        if mount.is_volume:
            claim = {"claimName": _dns_label(mount.source)}
            volumes.append({"name": name, "persistentVolumeClaim": claim})
        else:
            volumes.append({"name": name, "hostPath": {"path": mount.source}})
        mounts.append({"name": name, "mountPath": mount.target, "readOnly": mount.read_only})
    if launch.scheduled_gpus:
        pod["tolerations"] = [{"key": _GPU, "operator": "Exists", "effect": "NoSchedule"}]
    return pod | {"containers": [_container(launch) | {"volumeMounts": mounts}], "volumes": volumes}


def _container(launch: Launch) -> dict[str, object]:
    container: dict[str, object] = {"name": "main", "image": launch.image}
    variables = {"HOME": HOME, "USER": "user"}
    if launch.command:
        container["args"] = [_for_kubelet(word) for word in launch.command]
    if launch.scheduled_gpus:
        container["resources"] = {"limits": {_GPU: launch.scheduled_gpus}}
    else:  # or the image's own setting would show it every GPU of the node
        variables["NVIDIA_VISIBLE_DEVICES"] = "void"
    if launch.needs.infiniband == "required":  # not by default: the baseline profile refuses it
        container["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    if ports := _ports(launch):
        variables[PORTS_VARIABLE] = " ".join(launch.service.ports)
        container["ports"] = [{"containerPort": number, "protocol": kind} for number, kind in ports]
    if launch.service.healthcheck:
        container |= _probes(launch.service.healthcheck)
    variables |= launch.variables
    container["env"] = [
        {"name": name, "value": _for_kubelet(text)} for name, text in variables.items()
    ]
    return container


def _for_kubelet(text: str) -> str:
    """Escape `$(NAME)` and `$$`, which the kubelet would expand. It leaves any other `$` alone."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def _dns_label(name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", name.lower())[:_LONGEST_NAME].strip("-") or "job"


def _spark(launch: Launch) -> dict[str, ContextFile]:
    """Return `spark.conf`, for both YARN and Kubernetes: each ignores the other's settings."""
    sections = {
        "common": _spark_common,
        "gpus": _spark_gpus,
        "yarn": _spark_on_yarn,
        "kubernetes": _spark_on_kubernetes,
    }
    texts = {}
    for name, settings in sections.items():
        texts[name] = "\n".join(
            f"{key}={_property_value(value)}" for key, value in settings(launch)
        )
    return {"spark.conf": from_template("spark.conf", launch, **texts)}


def _spark_common(launch: Launch) -> Settings:
    yield "spark.pyspark.python", PYTHON
    for role in _ROLES:
        yield f"spark.{role}.extraJavaOptions", f"-Djava.library.path={NATIVE_LIBRARIES}"
        yield f"spark.{role}.extraLibraryPath", NATIVE_LIBRARIES
    for name, value in launch.variables:
        for prefix in ("executorEnv", "yarn.appMasterEnv", "kubernetes.driverEnv"):
            yield f"spark.{prefix}.{name}", value


def _spark_gpus(launch: Launch) -> Settings:
    if launch.scheduled_gpus:
        yield "spark.executor.resource.gpu.amount", str(launch.scheduled_gpus)
        yield "spark.executor.resource.gpu.vendor", "nvidia.com"
        yield "spark.executor.resource.gpu.discoveryScript", _GPU_SCRIPT
    if launch.needs.gpus == "required":  # a local job would wait for its GPU for ever
        yield "spark.task.resource.gpu.amount", "1"


def _spark_on_yarn(launch: Launch) -> Settings:
    mounts = list(_YARN_MOUNTS)
    if launch.needs.ipc == "host":
        mounts.append("/dev/shm:/dev/shm:rw")
    for mount in launch.host_mounts:
        if re.search("[,:]", mount.source + mount.target):
            raise InputError(
                f"YARN cannot mount {mount.source!r}: it has no way to quote a comma or a colon.",
                "Mount a folder with a plainer name.",
            )
        mode = "ro" if mount.read_only else "rw"
        mounts.append(f"{mount.source}:{mount.target}:{mode}")
    for role in ("yarn.appMasterEnv", "executorEnv"):
        prefix = f"spark.{role}.YARN_CONTAINER_RUNTIME"
        yield f"{prefix}_TYPE", "docker"
        yield f"{prefix}_DOCKER_IMAGE", launch.image
        yield f"{prefix}_DOCKER_MOUNTS", ",".join(mounts)


def _spark_on_kubernetes(launch: Launch) -> Settings:
    yield "spark.kubernetes.container.image", launch.image
    for role in _ROLES:
        volumes = f"spark.kubernetes.{role}.volumes"
        yield f"{volumes}.emptyDir.shm.mount.path", "/dev/shm"
        yield f"{volumes}.emptyDir.shm.options.medium", "Memory"
        yield f"{volumes}.emptyDir.shm.options.sizeLimit", _quantity(launch.needs.shm_size)
        for number, mount in enumerate(launch.host_mounts, start=1):
            volume = f"{volumes}.hostPath.mount-{number}"
            yield f"{volume}.mount.path", mount.target
            yield f"{volume}.mount.readOnly", str(mount.read_only).lower()
            yield f"{volume}.options.path", mount.source


def _property_value(text: str) -> str:
    """Escape text for a Java properties file, which Spark reads as UTF-8."""
    return re.sub(r"[\\\x00-\x1f]|^ ", lambda found: f"\\u{ord(found[0]):04x}", text)


LAUNCHERS = {
    "compose": _compose,
    "devcontainer": _devcontainer,
    "kubernetes": _kubernetes,
    "spark": _spark,
}
