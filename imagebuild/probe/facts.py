"""The probe's request and the facts that it sends back. Only the host judges them."""

from __future__ import annotations

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

# The libraries that an image's tag names.
CUDART, CUDNN, NCCL = "cudart", "cudnn", "nccl"
DRIVER_LIBRARY = "libcuda.so.1"
# The states of an outcome. STARTED is sent first, so it stays if the step crashes or hangs.
STARTED, DONE, FAILED, SKIPPED = "started", "done", "failed", "skipped"
WRONG = "wrong"  # a computation ended, with a wrong result
NEEDS_DRIVER = "needs-driver"  # the step cannot run without the user-mode driver
# Each line that starts with this holds some fields of `Facts`, as JSON.
FACTS_PREFIX = "imagebuild-facts "
REQUEST_VARIABLE = "IMAGEBUILD_PROBE_REQUEST"

# The names of steps, as keys of `Facts.outcomes`. Extra steps and commands add their own.
IMPORT, LOAD, COMPUTATION, NUMPY = "import", "load", "computation", "numpy"
CRASH = "crash"  # how the framework's process died, which explains a step left at STARTED
TRITON, NVRTC, XLA, CUDNN_PARTS = "triton", "nvrtc", "xla", "cudnn-libraries"
COMPILED, IMPORTED = "compiled:", "import:"  # followed by the name of a package or a module
SCRIPT, PROGRAM = "script:", "program:"  # followed by a console script, and by a file or a module
CODE, SERVICE = "code", "service"
TURNED_OFF = "it is turned off"
# The outcomes of these on one GPU have keys that `on_gpu` makes.
GPU_READY = "gpu-ready"  # whether the card itself is free and sound
GPU_STEPS = ("gpu-framework", "gpu-matmul", "gpu-convolution", "gpu-jit")
ALL_REDUCE = "gpu-all-reduce"


def on_gpu(step: str, index: int) -> str:
    """Return the key of a step's outcome on one GPU."""
    return f"{step}:{index}"


def is_turned_off(check: str, globs: list[str]) -> bool:
    """Return True if a check's name matches one of the user's globs, in any case."""
    name = check.lower()
    return any(name == glob.lower() or fnmatchcase(name, glob.lower()) for glob in globs)


@dataclass(frozen=True)
class ProgramRequest:
    """What there is to try of the user's program."""

    folder: str = ""  # the project's, if the image has one
    changed: list[str] | None = None  # the only files to compile. None: all
    unimportable: list[str] = field(default_factory=list)  # packages to look for in its code
    command: list[str] = field(default_factory=list)
    health: list[str] = field(default_factory=list)  # the health check's command
    ports: list[int] = field(default_factory=list)  # of TCP
    patience: float = 0  # the seconds after which an idle server should be well
    most_seconds: float = 0  # to wait for a busy one


@dataclass(frozen=True)
class ProbeRequest:
    """What the host asks the probe to do."""

    seconds: float
    gpu: bool = False  # run the GPU tier, not the static one
    framework: str | None = None  # None: whichever is installed
    commands: dict[str, str] = field(default_factory=dict)  # shell commands, by step name
    compiled: dict[str, list[str]] = field(default_factory=dict)  # modules to import, by package
    packages: list[str] = field(default_factory=list)  # to import
    modules: list[str] = field(default_factory=list)  # likewise
    targets: list[str] = field(default_factory=list)  # GPU architectures to compile for, as `90`
    only: list[str] | None = None  # run just these imports, by step name, and the commands
    listed: list[str] = field(default_factory=list)  # those of `packages` that may share a process
    code_packages: list[str] = field(default_factory=list)  # those that are the project itself
    turned_off: list[str] = field(default_factory=list)  # globs, for checks that the probe names
    program: ProgramRequest | None = None  # try this, in place of a tier


@dataclass(frozen=True)
class Failure:
    """An exception that ended an import or the start of a script, or else a crash."""

    error: str  # the exception's name and message, or how the process ended
    log: str = ""
    place: str = ""  # the project's innermost file and line
    through: list[str] = field(default_factory=list)  # the packages whose code was running
    lacking: str = ""  # the package that lacks what was asked of it
    missing: str = ""  # the module that is not installed
    home: str = ""  # the project's folder that has that module, if one does
    is_about_code: bool = False  # some code is absent, unreadable or not Python
    is_in_package: bool = False  # it arose while a module that is not the project's was imported
    is_crash: bool = False
    doubt: str = ""  # why it may not happen in a real run


@dataclass(frozen=True)
class StepOutcome:
    """How one step of the probe ended."""

    state: str
    detail: str = ""
    log: str = ""  # the end of what a failed step printed
    failure: Failure | None = None  # of an import or a console script


@dataclass(frozen=True)
class SystemInfo:
    """The image's Python, user, root file system and C library."""

    python: str
    executable: str
    uid: int
    read_only_root: bool
    glibc: str
    markers: dict[str, str]  # the environment of PEP 508
    import_path: list[str] = field(default_factory=list)  # with the working folder
    modules: list[str] = field(default_factory=list)  # the top-level ones that every step has


@dataclass(frozen=True)
class PackageInfo:
    """An installed Python package, with its `Requires-Dist` lines and its console scripts."""

    name: str
    version: str
    requires: list[str] = field(default_factory=list)
    scripts: dict[str, str] = field(default_factory=dict)  # each one's module:function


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
class NativeLibrary:
    """One shared library of a package, and what it asks of the image around it."""

    path: str  # relative to site-packages
    soname: str = ""
    needs: list[str] = field(default_factory=list)  # the libraries that it links to
    symbols: list[str] = field(default_factory=list)  # those that it takes from a framework
    is_extension: bool = False  # Python imports it, so it is no plug-in
    needs_numpy_1: bool = False
    sass: list[str] = field(default_factory=list)
    ptx: list[str] = field(default_factory=list)
    # What one image lacks of that, also through the package's other libraries.
    unmet: list[str] = field(default_factory=list)
    missing_symbols: list[str] = field(default_factory=list)
    is_deleted: bool = False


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
class CodeReport:
    """The project's Python files that cannot be used."""

    files: int  # how many it has in all
    unreadable: list[str] = field(default_factory=list)
    invalid: dict[str, str] = field(default_factory=dict)  # with the syntax error of each


@dataclass(frozen=True)
class EntryTrial:
    """How the imports of one of the project's entries went."""

    source: str  # what names the entry
    is_main: bool
    was_tried: bool = False
    timed_out: bool = False
    failures: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class Absence:
    """A program or a script that a command needs, and that cannot be run."""

    name: str
    reason: str
    is_file: bool = False  # nothing is at this path, so a mount could supply it


@dataclass(frozen=True)
class ServerRun:
    """What became of the image's command."""

    is_well: bool = False
    ending: str = ""  # how it ended, if it did
    complaint: str = ""  # why it was not well when the wait ended
    has_had_its_time: bool = False  # it was idle by then, and past the time that it is given
    log: str = ""
    through: list[str] = field(default_factory=list)  # the packages in the log's tracebacks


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
    libraries: dict[str, list[NativeLibrary]] | None = None  # of every package beside the stack
    refused: dict[str, dict[str, str]] = field(default_factory=dict)  # by compiler, then target
    driver: DriverInfo | None = None
    outcomes: dict[str, StepOutcome] = field(default_factory=dict)
    own_modules: list[str] = field(default_factory=list)  # the top-level ones not from an index
    sought: dict[str, list[str]] = field(default_factory=dict)  # top-level modules, by step
    code: CodeReport | None = None
    importers: dict[str, str] | None = None  # where the project imports each package asked about
    entries: dict[str, EntryTrial] = field(default_factory=dict)  # by the name of the check
    absent: dict[str, Absence] = field(default_factory=dict)  # of "command" and of "health"
    server: ServerRun | None = None
    finished: bool = False
