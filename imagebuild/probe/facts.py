"""What the probe is asked, and what it answers. It judges nothing: the host does."""

from __future__ import annotations

from dataclasses import dataclass, field

# The libraries that an image's tag names.
CUDART, CUDNN, NCCL = "cudart", "cudnn", "nccl"
DRIVER_LIBRARY = "libcuda.so.1"
# The states of an outcome. STARTED is sent first, so it stays if the step crashes or hangs.
STARTED, DONE, FAILED, SKIPPED = "started", "done", "failed", "skipped"
NEEDS_DRIVER = "needs-driver"  # it can only be tried where the user-mode driver is
# Each line that starts with this holds some fields of `Facts`, as JSON.
MARK = "imagebuild-facts "
REQUEST_VARIABLE = "IMAGEBUILD_PROBE_REQUEST"

# Outcomes, by the name of their check. A framework's extra steps and the commands add more.
IMPORT, LOAD, COMPUTATION, NUMPY = "import", "load", "computation", "numpy"
CRASH = "crash"  # the framework's process died: it tells why a step is still STARTED
GPU_STEPS = ("gpu-framework", "gpu-matmul", "gpu-convolution", "gpu-all-reduce")
COMPILED = "compiled:"  # and a package's name


@dataclass(frozen=True)
class ProbeRequest:
    seconds: float
    gpu: bool = False  # which tier to run
    framework: str | None = None  # None: whichever is installed
    commands: dict[str, str] = field(default_factory=dict)  # for the shell, by outcome name
    compiled: dict[str, list[str]] = field(default_factory=dict)  # packages, to modules to import


@dataclass(frozen=True)
class StepOutcome:
    state: str
    detail: str = ""
    log: str = ""  # the end of what a failed step printed


@dataclass(frozen=True)
class SystemInfo:
    python: str
    executable: str
    uid: int
    read_only_root: bool
    glibc: str
    markers: dict[str, str]  # the environment of PEP 508


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    requires: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Limit:
    granted: int  # bytes; -1 is unlimited
    used: int
    error: str = ""


@dataclass(frozen=True)
class BuildInfo:
    """What the framework says that it was compiled with. Empty: it does not say."""

    version: str
    cuda: str | None  # None in a build for the CPU alone
    cudnn: str = ""
    nccl: str = ""


@dataclass(frozen=True)
class LoadedLibrary:
    path: str | None  # None when it is linked into the framework
    version: str  # empty when it would not tell


@dataclass(frozen=True)
class Unmet:
    user: str  # the file or the package that needs it
    library: str
    symbol_version: str = ""  # set when the library is there, but too old


@dataclass(frozen=True)
class Links:
    examined: int
    unmet: list[Unmet] = field(default_factory=list)
    deleted: list[Unmet] = field(default_factory=list)  # files that a package's record lists
    replaced: list[Unmet] = field(default_factory=list)  # NVIDIA's, with another size than listed


@dataclass(frozen=True)
class Kernels:
    library: str
    sass: list[str] = field(default_factory=list)
    ptx: list[str] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class Driver:
    offered: bool  # the runtime put in device nodes or nvidia-smi
    version: str = ""
    devices: list[Device] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class Facts:
    """A fact that the probe did not reach keeps its default."""

    system: SystemInfo | None = None
    framework: str | None = None
    packages: list[Package] | None = None
    shm: Limit | None = None
    memlock: Limit | None = None
    build: BuildInfo | None = None
    links: Links | None = None
    loaded: dict[str, list[LoadedLibrary]] = field(
        default_factory=dict
    )  # by CUDART, CUDNN and NCCL
    copies: dict[str, list[str]] = field(default_factory=dict)  # on the path, and not loaded
    kernels: Kernels | None = None
    extensions: dict[str, list[Kernels]] = field(default_factory=dict)  # by compiled package
    driver: Driver | None = None
    outcomes: dict[str, StepOutcome] = field(default_factory=dict)
    finished: bool = False
