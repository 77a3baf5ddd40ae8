"""What `doctor` finds out: the state of a host, and which images of a matrix it can run."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from imagebuild.launchers.launch import SNAP_FOLDERS
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, Finding, Severity, error, errors_among, warning
from imagebuild.model.needs import UNLIMITED, RuntimeNeeds
from imagebuild.model.sizes import GIB, human_size
from imagebuild.run.host import Host, describe_gpus
from imagebuild.run.search import findings_on, gpus_of

if TYPE_CHECKING:
    from imagebuild.matrix.plan import Plan

_ROOM_FOR_AN_IMAGE = 20 * GIB  # about 7 GiB, with its download beside it, and one to spare
_ROUTES = {"cdi": "CDI", "hook": "NVIDIA's hook", "runtime": "NVIDIA's runtime"}
SNAP_REMEDY = "Work in your home folder, or install Docker with apt."
TOOLKIT_REMEDY = (
    "Install the NVIDIA Container Toolkit. Then run `nvidia-ctk runtime configure` and restart "
    "Docker or, for Podman, `nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`."
)
ZSTD_REMEDY = "Use Docker 23 or later, Podman or Apptainer, or publish with `compression: gzip`."
IGZIP_MESSAGE = "This engine's containerd unpacks gzip layers slowly, because it finds no igzip."
IGZIP_REMEDY = "Install the package `isal`, and restart containerd and Docker."
MEMLOCK_REMEDY = (
    "InfiniBand needs more. Set LimitMEMLOCK=infinity in the systemd unit of the engine or of "
    "slurmd, or `memlock unlimited` in /etc/security/limits.conf."
)


@dataclass(frozen=True)
class Topic:
    """One thing that was checked, with a finding if it needs attention."""

    name: str
    summary: str
    finding: Finding | None = None

    @property
    def status(self) -> str:
        """One of `ok`, `unknown`, `warn` and `failed`."""
        if self.finding is None:
            if self.summary.startswith("unknown"):
                return "unknown"
            return "ok"
        if self.finding.is_error:
            return "failed"
        return "warn"


@dataclass(frozen=True)
class HostFit:
    """How well one image suits a host."""

    id: str
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> str:
        """One of `ok`, `warn` and `refused`."""
        if errors_among(self.findings):
            return "refused"
        if self.findings:
            return "warn"
        return "ok"

    @property
    def reason(self) -> str:
        """The messages of its worst findings."""
        return " ".join(each.message for each in errors_among(self.findings) or self.findings)

    def as_json(self) -> dict[str, Any]:
        """Return it as `doctor --json` prints it."""
        findings = [finding.as_json() for finding in self.findings]
        return {"id": self.id, "verdict": self.verdict, "findings": findings}


@dataclass(frozen=True)
class HostReport:
    """What `doctor` found out about a host."""

    host: Host
    topics: tuple[Topic, ...]
    images: tuple[HostFit, ...] = ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings of all the topics, each once."""
        return tuple(dict.fromkeys(topic.finding for topic in self.topics if topic.finding))

    def as_json(self) -> dict[str, Any]:
        """Return it as a host profile, which `--host` can read."""
        return self.host.as_profile() | {
            "findings": [finding.as_json() for finding in self.findings],
            "images": [image.as_json() for image in self.images],
        }


def judge_for_host(host: Host, plan: "Plan") -> list[HostFit]:
    """Judge each image by its lock or, with none, as if it were built for this host."""
    from imagebuild.compat.gpus import target_name
    from imagebuild.compat.judge import judge
    from imagebuild.lock.locking import current_lock
    from imagebuild.model.cell import Cell, Targets

    try:
        locked = current_lock(plan).images
    except FailedError:
        locked = {}

    def findings(cell: Cell) -> tuple[Finding, ...]:
        if cell.platform is not host.platform:
            message = f"It is for {cell.platform}, and the host is {host.platform}."
            return (error(Cause.NO_SOURCE, message, "Use the host's platform."),)
        if plan.compression == "zstd" and host.engine and not host.engine.pulls_zstd:
            message = f"It is published with zstd, which Docker {host.engine.version} cannot pull."
            return (warning(Cause.NO_ENGINE, message, ZSTD_REMEDY),)
        if not host.gpus:
            message = "With no GPU, it runs on the CPU only."
            return (warning(Cause.NO_GPU_ACCESS, message, ""),)
        if cell.id in locked:
            return findings_on(host, locked[cell.id].stack)
        targets = Targets(tuple(map(target_name, gpus_of(host))), host.driver)
        return judge(replace(cell, targets=targets, allow=frozenset())).findings

    return [HostFit(each.cell.id, findings(each.cell)) for each in plan.images]


def diagnose(host: Host) -> tuple[Topic, ...]:
    """Check the host's engine, sandbox, driver, GPUs, limits, network and disk."""
    topics = (
        *(_engine, _sandbox, _gpu_access, _driver, _gpus),
        *(_fabric, _shm, _memlock, _infiniband, _disk),
    )
    return tuple(topic(host) for topic in topics)


def _engine(host: Host) -> Topic:
    engine = host.engine
    if engine is None:
        if host.has_sandbox:
            summary = "none: images run as SIF files, and `export` fetches Apptainer"
            if host.engine_problem:
                summary += f". {host.engine_problem.partition('. ')[0]}"
            return Topic("engine", summary)
        message = host.engine_problem or "No container engine is installed."
        remedy = "Running needs Docker, Podman or Apptainer. `export` fetches Apptainer for a SIF."
        return Topic("engine", "none", warning(Cause.NO_ENGINE, message, remedy))
    parts = [f"{engine.name} {engine.version}".strip()]
    parts += ["rootless"] if engine.rootless else []
    parts += [] if engine.pulls_zstd else ["pulls no images in zstd"]
    parts += ["no bridge: containers share the host's network"] if engine.bridge is False else []
    if engine.snap:
        message = f"Docker's snap can mount only what is in {', '.join(SNAP_FOLDERS)}."
        note = Finding(Cause.NO_ENGINE, Severity.NOTE, message, SNAP_REMEDY)
        return Topic("engine", ", ".join([*parts, "a snap"]), note)
    if engine.lacks_igzip:
        note = Finding(Cause.SLOW_UNPACKING, Severity.NOTE, IGZIP_MESSAGE, IGZIP_REMEDY)
        return Topic("engine", ", ".join([*parts, "no igzip"]), note)
    return Topic("engine", ", ".join(parts))


def _sandbox(host: Host) -> Topic:
    name = "sandbox"
    if host.has_sandbox:
        return Topic(name, "bubblewrap works: this host can build with no engine")
    if host.has_sandbox is None:
        problem = (host.sandbox_problem or "not tried").splitlines()[0]
        return Topic(name, f"unknown: {problem}")
    can_build = host.engine and host.engine.name != "apptainer"
    severity = Severity.NOTE if can_build else Severity.WARNING
    message = "This host cannot build with no engine."
    finding = Finding(Cause.NO_ENGINE, severity, message, host.sandbox_problem or "")
    return Topic(name, "none: builds need Docker or Podman", finding)


def _gpu_access(host: Host) -> Topic:
    name = "toolkit"
    if host.engine is None or host.engine.name == "apptainer":
        return Topic(name, "not needed by Apptainer" if host.engine else "unknown: no engine")
    if host.engine.gpu_route:
        return Topic(name, _ROUTES[host.engine.gpu_route])
    message = f"{host.engine.name.capitalize()} cannot give a GPU to a container."
    if host.engine.gpu_refusal:
        message += f" It said: {host.engine.gpu_refusal}"
    return Topic(name, "none", warning(Cause.NO_GPU_ACCESS, message, TOOLKIT_REMEDY))


def _driver(host: Host) -> Topic:
    if host.driver_problem is None:
        return Topic("driver", host.driver or "none", _gpus(host).finding)
    if "mismatch" in host.driver_problem:
        remedy = "The driver was upgraded while in use: reboot."
    else:
        remedy = "Check that the `nvidia` kernel module is loaded. In a batch job, ask for a GPU."
    message = f"nvidia-smi fails: {host.driver_problem}"
    return Topic("driver", "failing", error(Cause.NO_GPU_ACCESS, message, remedy))


def _gpus(host: Host) -> Topic:
    if host.gpus:
        return Topic("GPUs", describe_gpus(host))
    remedy = "If it has one, install NVIDIA's driver. On a cluster, run this in a job with a GPU."
    message = "This host shows no NVIDIA GPU, so images run on the CPU."
    return Topic("GPUs", "none", warning(Cause.NO_GPU_ACCESS, message, remedy))


def _fabric(host: Host) -> Topic:
    name = "fabric manager"
    if host.fabric_manager != "stopped":
        return Topic(name, (host.fabric_manager or "unknown").replace("-", " "))
    message = "These GPUs are joined by NVSwitch, and CUDA cannot start without the fabric manager."
    remedy = "Install the driver's own version of it, then: systemctl start nvidia-fabricmanager"
    return Topic(name, "stopped", error(Cause.FABRIC_MANAGER, message, remedy))


def _shm(host: Host) -> Topic:
    wanted = RuntimeNeeds().shm_size
    if host.shm_size is None or host.shm_size >= wanted:
        return Topic("/dev/shm", _size(host.shm_size))
    if host.engine and host.engine.name != "apptainer":
        return Topic("/dev/shm", f"{_size(host.shm_size)}; containers get their own")
    message = f"Apptainer and Pyxis use the host's /dev/shm, which has {_size(host.shm_size)}."
    remedy = f"As root: mount -o remount,size={wanted // GIB}g /dev/shm"
    return Topic("/dev/shm", _size(host.shm_size), warning(Cause.SHM_TOO_SMALL, message, remedy))


def _memlock(host: Host) -> Topic:
    ceiling = host.memlock
    place = "for this user"
    if host.engine and host.engine.memlock is not None:
        ceiling = host.engine.memlock
        place = "in containers"
    elif host.engine and host.engine.name == "docker" and not host.engine.rootless:
        place += " (the engine's ceiling shows once an image is here)"
    summary = f"{_size(ceiling)} {place}"
    if ceiling in (None, UNLIMITED):
        return Topic("memlock", summary)
    severity = Severity.WARNING if host.infiniband else Severity.NOTE
    message = f"Locked memory is limited to {summary}."
    return Topic(
        "memlock", summary, Finding(Cause.MEMLOCK_TOO_LOW, severity, message, MEMLOCK_REMEDY)
    )


def _infiniband(host: Host) -> Topic:
    names = [device.rpartition("/")[2] for device in host.infiniband]
    if not names or any(name.startswith("uverbs") for name in names):
        return Topic("InfiniBand", " ".join(names) or "none: nodes talk over TCP")
    message = "There is an InfiniBand card, but no uverbs device, so NCCL falls back to TCP."
    remedy = "As root: modprobe ib_uverbs rdma_ucm"
    return Topic("InfiniBand", " ".join(names), warning(Cause.CHECK_FAILED, message, remedy))


def _disk(host: Host) -> Topic:
    if host.disk_free is None:
        return Topic("disk", "unknown")
    summary = f"{_size(host.disk_free)} free"
    if host.disk_free >= _ROOM_FOR_AN_IMAGE:
        return Topic("disk", summary)
    message = f"Only {summary} where images are kept, and one takes about 7 GiB."
    remedy = "Free some space: `imagebuild clean` is a start."
    return Topic("disk", summary, warning(Cause.DISK_FULL, message, remedy))


def _size(size: int | None) -> str:
    if size is None:
        return "unknown"
    if size == UNLIMITED:
        return "unlimited"
    return human_size(size)
