"""The probe's request and the facts that it sends back. Only the host judges them."""

from __future__ import annotations

from dataclasses import dataclass, field

# The libraries that an image's tag names.
CUDART, CUDNN, NCCL = "cudart", "cudnn", "nccl"
DRIVER_LIBRARY = "libcuda.so.1"
# The states of an outcome. STARTED is sent first, so it stays if the step crashes or hangs.
STARTED, DONE, FAILED, SKIPPED = "started", "done", "failed", "skipped"
NEEDS_DRIVER = "needs-driver"  # the step cannot run without the user-mode driver
# Each line that starts with this holds some fields of `Facts`, as JSON.
FACTS_PREFIX = "imagebuild-facts "
REQUEST_VARIABLE = "IMAGEBUILD_PROBE_REQUEST"

# The names of steps, as keys of `Facts.outcomes`. Extra steps and commands add their own.
IMPORT, LOAD, COMPUTATION, NUMPY = "import", "load", "computation", "numpy"
CRASH = "crash"  # how the framework's process died, which explains a step left at STARTED
GPU_STEPS = ("gpu-framework", "gpu-matmul", "gpu-convolution", "gpu-all-reduce")
COMPILED = "compiled:"  # followed by a package's name


@dataclass(frozen=True)
class ProbeRequest:
    """What the host asks the probe to do."""

    seconds: float
    gpu: bool = False  # run the GPU tier, not the static one
    framework: str | None = None  # None: whichever is installed
    commands: dict[str, str] = field(default_factory=dict)  # shell commands, by step name
    compiled: dict[str, list[str]] = field(default_factory=dict)  # modules to import, by package


@dataclass(frozen=True)
class StepOutcome:
    """How one step of the probe ended."""

    state: str
    detail: str = ""
    log: str = ""  # the end of what a failed step printed


@dataclass(frozen=True)
class SystemInfo:
    """The image's Python, user, root file system and C library."""

    python: str
    executable: str
    uid: int
    read_only_root: bool
    glibc: str
    markers: dict[str, str]  # the environment of PEP 508


@dataclass(frozen=True)
class PackageInfo:
    """An installed Python package, with its `Requires-Dist` lines."""

    name: str
    version: str
    requires: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class MemoryLimit:
    """A limit on shared or locked memory, and the result of using that memory."""

    granted: int  # bytes; -1 is unlimited
    used: int
    error: str = ""


@dataclass(frozen=True)
class BuildInfo:
    """The versions that the framework says it was compiled with, each empty if it does not say."""

    version: str
    cuda: str | None  # None in a build for the CPU alone
    cudnn: str = ""
    nccl: str = ""


@dataclass(frozen=True)
class LoadedLibrary:
    """One copy of the CUDA runtime, cuDNN or NCCL that the framework uses."""

    path: str | None  # None when it is linked into the framework
    version: str  # empty when it cannot be determined


@dataclass(frozen=True)
class NativeDependency:
    """A native library that a file or a package needs."""

    user: str  # the file or the package that needs it
    library: str
    symbol_version: str = ""  # set when the library is there, but too old


@dataclass(frozen=True)
class LinkReport:
    """The missing and altered libraries found by examining the framework's and NVIDIA's files."""

    examined: int
    unmet: list[NativeDependency] = field(default_factory=list)
    deleted: list[NativeDependency] = field(default_factory=list)  # listed in a RECORD, but absent
    replaced: list[NativeDependency] = field(default_factory=list)  # NVIDIA's, of another size


@dataclass(frozen=True)
class KernelTargets:
    """The GPU architectures that one library has code for."""

    library: str
    sass: list[str] = field(default_factory=list)
    ptx: list[str] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU's name and compute capability."""

    name: str
    capability: tuple[int, int]


@dataclass(frozen=True)
class DriverInfo:
    """The NVIDIA driver and its GPUs, as the container sees them."""

    offered: bool  # the container runtime provided device nodes or nvidia-smi
    version: str = ""
    devices: list[DeviceInfo] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class Facts:
    """Everything that the probe found. A fact that it did not reach keeps its default."""

    system: SystemInfo | None = None
    framework: str | None = None
    packages: list[PackageInfo] | None = None
    shm: MemoryLimit | None = None
    memlock: MemoryLimit | None = None
    build: BuildInfo | None = None
    links: LinkReport | None = None
    loaded: dict[str, list[LoadedLibrary]] = field(default_factory=dict)  # by library, as CUDNN
    copies: dict[str, list[str]] = field(default_factory=dict)  # on the path, and not loaded
    kernels: KernelTargets | None = None
    extensions: dict[str, list[KernelTargets]] = field(default_factory=dict)  # by compiled package
    driver: DriverInfo | None = None
    outcomes: dict[str, StepOutcome] = field(default_factory=dict)
    finished: bool = False
