"""Describes a host: its GPUs, limits and engine. None means that a value is not known."""

import os
import re
import resource
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

from imagebuild.engine import abilities
from imagebuild.engine.interface import NO_ENGINE, GpuRoute, is_snap
from imagebuild.engine.program import EngineProgram
from imagebuild.model.errors import EngineError
from imagebuild.model.needs import UNLIMITED
from imagebuild.model.stack import Platform
from imagebuild.model.versions import numbers
from imagebuild.util.programs import capture, fetched_program
from imagebuild.util.tasks import TaskGroup

PROFILE_FORMAT = 1
EngineName = Literal["docker", "podman", "apptainer"]
RunEngine = Literal["docker", "podman", "apptainer", "none"]  # what a user may ask `run` for
# GPUs joined by NVSwitch do not initialise until this service runs.
FabricManager = Literal["not-needed", "running", "stopped"]
_TIMEOUT_SECONDS = 30  # with no persistence daemon, eight GPUs take several seconds
_ROW = re.compile(
    r"(?P<index>\d{1,4}) ?, ?(?P<name>.{1,200}?) ?, ?(?P<driver>\d{3,4}(?:\.\d{1,4}){1,2})"
    r"(?: ?, ?(?:(?P<capability>\d{1,2}\.\d)|\[?[A-Za-z/ ]{1,40}\]?))?",
    re.ASCII,
)
_FABRIC_STATE = re.compile(r"^ *Fabric\n *State *: *(.*)", re.MULTILINE)


@dataclass(frozen=True)
class HostGpu:
    """One GPU of a host."""

    index: int
    name: str
    capability: str | None = None  # 9.0


@dataclass(frozen=True)
class HostEngine:
    """A host's container engine, and what it lets a container have."""

    name: EngineName
    version: str = ""
    rootless: bool = False
    keep_id: bool = False  # rootless, and able to show the caller's uid in a container
    gpu_route: GpuRoute | None = None
    memlock: int | None = None  # the highest limit that a container gets
    bridge: bool | None = None
    init: bool | None = None  # whether it has a program for --init
    lacks_igzip: bool = False  # it has containerd's store, which would unpack gzip sooner with it
    nofile: int | None = None  # the limit on open files to ask for, where it gives fewer unasked
    gpu_refusal: str = ""  # what it said, if it has NVIDIA's toolkit and gives no GPU
    snap: bool = False  # it is Ubuntu's confined package

    @property
    def pulls_zstd(self) -> bool:
        """Whether it can pull layers in zstd, as Docker can from 23 on."""
        return self.name != "docker" or not self.version or numbers(self.version) >= (23,)


@dataclass(frozen=True)
class Host:
    """A machine that may run images. Sizes are in bytes."""

    gpus: tuple[HostGpu, ...]
    driver: str | None = None
    driver_problem: str | None = None  # what nvidia-smi said, where it failed
    fabric_manager: FabricManager | None = None
    platform: Platform = Platform.AMD64
    memory: int | None = None
    shm_size: int | None = None
    memlock: int | None = None  # the hard limit outside any container
    infiniband: tuple[str, ...] = ()  # device files
    disk_free: int | None = None  # where images are kept
    engine: HostEngine | None = None
    engine_problem: str | None = None
    has_sandbox: bool | None = None  # whether it can build with no engine
    sandbox_problem: str | None = None  # why not, and the remedy; or why that is not known

    def as_profile(self) -> dict[str, Any]:
        """Return the host as the JSON document that `--host` reads."""
        return {"format": PROFILE_FORMAT, **asdict(self)}


def list_gpus() -> Host:
    """Return a host with only the GPUs and the driver, as `nvidia-smi` reports them."""
    if not shutil.which("nvidia-smi"):
        return Host(())
    fields = "index,name,driver_version"
    said = _nvidia_smi(f"--query-gpu={fields},compute_cap", "--format=csv,noheader")
    if "not a valid field" in said:  # an old driver: the name has to do
        said = _nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader")
    return parse_listing(said)


def parse_listing(text: str) -> Host:
    """Parse the output of `nvidia-smi`. If no line names a GPU, the first is the problem."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    rows = []
    for line in lines:
        if row := _ROW.fullmatch(line):
            rows.append(row)
    if not rows:
        return Host((), driver_problem=lines[0][:300] if lines else "nvidia-smi printed nothing")
    gpus = (HostGpu(int(row["index"]), row["name"], row["capability"]) for row in rows)
    return Host(tuple(gpus), rows[0]["driver"])


def fabric_states() -> set[str]:
    """Return the NVSwitch fabric's states, such as `Completed`. Older GPUs report none."""
    return {state.strip() for state in _FABRIC_STATE.findall(_nvidia_smi("-q"))} - {"N/A"}


def _nvidia_smi(*arguments: str) -> str:
    try:
        answer = capture(["nvidia-smi", *arguments], timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"nvidia-smi did not answer in {_TIMEOUT_SECONDS} seconds"
    except OSError as error:
        return f"nvidia-smi does not start: {error.strerror}"
    return f"{answer.stdout}\n{answer.stderr}"


def read_hardware() -> Host:
    """Describe this host's GPUs, memory and limits. It is quick, and needs no engine."""
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    return replace(
        list_gpus(),
        platform=Platform.ARM64 if os.uname().machine in ("aarch64", "arm64") else Platform.AMD64,
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        shm_size=shutil.disk_usage("/dev/shm").total if Path("/dev/shm").is_dir() else None,
        memlock=UNLIMITED if memlock == resource.RLIM_INFINITY else memlock,
        infiniband=tuple(
            str(path) for path in sorted(Path("/dev/infiniband").glob("*")) if path.is_char_device()
        ),
    )


def read_host() -> Host:
    """Describe this host in full, with its engine, disk and fabric manager."""
    from imagebuild.model.claims import FORMAT_LABEL  # `run` asks the engine before it loads this

    host = read_hardware()
    host = replace(host, fabric_manager=_fabric_manager(host), disk_free=_free_space("~"))
    try:
        program = find_engine()
        if program is None:
            return replace(host, engine=HostEngine("apptainer"))
        images = program.images_labelled(FORMAT_LABEL)
        engine = describe_engine(program, images[0].id if images else None, gpus=bool(host.gpus))
        return replace(host, engine=engine, disk_free=_free_space(program.storage_folder))
    except EngineError as error:
        return replace(host, engine_problem=f"{error.message} {error.remedy}")


def find_engine(wanted: str | None = None, reference: str | None = None) -> EngineProgram | None:
    """Return the first of Docker and Podman that answers, or None if Apptainer is the engine.

    An image's `reference` is looked up meanwhile, so that the engine has that answer ready.
    If `none` is wanted, Apptainer comes first.
    """
    has_apptainer = shutil.which("apptainer") or fetched_program("apptainer", "apptainer")
    if wanted in ("apptainer", NO_ENGINE) and has_apptainer:
        return None
    if wanted == NO_ENGINE:
        wanted = None
    silent: list[EngineError] = []
    for name in filter(shutil.which, [wanted] if wanted else _usual_engines()):
        program = EngineProgram(name)
        try:
            with TaskGroup(1) as tasks:
                lookup = tasks.start(program.find_image, reference) if reference else None
                if program.info:
                    if lookup:
                        lookup.result()
                    return program
        except EngineError as error:
            silent.append(error)
    if has_apptainer and wanted is None:
        return None
    if silent:
        raise silent[0]
    raise EngineError(
        f"{wanted} is not installed." if wanted else "No container engine is installed.",
        "Install Docker, Podman or Apptainer, or put it on PATH.",
    )


def _usual_engines() -> list[str]:
    """List the engines to try. As in a build, DOCKER_HOST rules out Podman, and nothing else."""
    if os.environ.get("DOCKER_HOST") and shutil.which("docker"):
        return ["docker"]
    return ["docker", "podman"]


def engine_if_any(wanted: str | None = None) -> EngineProgram | None:
    """Return Docker or Podman if one answers, for a command that can do without."""
    with suppress(EngineError):
        return find_engine(wanted)
    return None


def describe_engine(
    program: EngineProgram, image: str | None, *, gpus: bool, gpu_ids: tuple[str, ...] = ()
) -> HostEngine:
    """Describe an engine. Without a local `image` to try, some abilities stay unknown."""
    access = abilities.gpu_access(program, image if gpus else None, gpu_ids)
    return HostEngine(
        name="podman" if program.is_podman else "docker",
        version=program.version,
        rootless=program.is_rootless,
        keep_id=program.can_keep_id,
        gpu_route=access.route,
        gpu_refusal=access.refusal,
        snap=is_snap(program.info),
        memlock=abilities.memlock_ceiling(program, image) if image else None,
        bridge=abilities.has_bridge(program, image) if image else None,
        init=abilities.has_init(program, image) if image else None,
        lacks_igzip=program.lacks_igzip,
        nofile=abilities.open_files_to_ask(program, image) if image else None,
    )


def _fabric_manager(host: Host) -> FabricManager:
    if host.gpus:
        states = fabric_states()
        if states:
            if states == {"Completed"}:
                return "running"
            return "stopped"
    if not any(Path("/proc/driver/nvidia-nvswitch/devices").glob("*")):
        return "not-needed"
    for name in Path("/proc").glob("[0-9]*/comm"):
        with suppress(OSError):  # the process has just ended
            if name.read_bytes().startswith(b"nv-fabricman"):
                return "running"
    return "stopped"


def _free_space(folder: str) -> int | None:
    """Return a folder's free bytes, asking its parent if this user may not look inside."""
    path = Path(os.path.expanduser(folder))  # noqa: PTH111 - Path's raises for a nameless uid
    for place in (path, path.parent):
        with suppress(OSError):
            return shutil.disk_usage(place).free
    return None


def describe_gpus(host: Host) -> str:
    """Summarise the host's GPUs, as in `8 x H800 (9.0)`."""
    kinds = Counter((gpu.name, gpu.capability or "unknown") for gpu in host.gpus)
    return ", ".join(f"{count} x {name} ({code})" for (name, code), count in kinds.items())
