"""What goes into a Dockerfile's stages: the stack's layers and pins, system packages and nvcc."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from imagebuild.addons import addons_of, content_of, keeps_nvcc, needs_nvcc
from imagebuild.compat.bases import compiler_for, describe_base, nvcc_targets
from imagebuild.compat.gpus import find_gpu
from imagebuild.frameworks import index_address
from imagebuild.frameworks.framework import HEADERS_ONLY
from imagebuild.model.cell import DEFAULT_BASE, Cell
from imagebuild.model.layout import CUDA_HOME
from imagebuild.model.locked import CONDA_FORGE, PYPI, LockedFile, LockedImage
from imagebuild.model.recipe import ContextFile, Layer, LayerKind
from imagebuild.model.sizes import MIB
from imagebuild.model.versions import minor_of, numbers
from imagebuild.probe.nvidia import library_of

_LARGE = 32 * MIB
_MOST_LARGE_PACKAGES = 60  # Docker's classic store stops at 125 layers

# Those that more frameworks use come first.
_CUDA_ORDER = ("cublas", "cufft", "curand", "cuda-nvrtc", "nvjitlink", "cusparse", "cusolver")
# These have axes of their own, so they vary more than the rest.
_OWN_AXIS = ("cudnn", "nccl")
_PYTHON_3_10 = (2, 35)  # the glibc of the first distributions that have it
SHARED_PACKAGES = {
    "apt": ("ca-certificates", "g++", "ibverbs-providers", "libgomp1", "libibverbs1", "librdmacm1"),
    "dnf": ("ca-certificates", "findutils", "gcc-c++", "libgomp", "libibverbs", "librdmacm"),
}
_BASE_CUDA_HOME = "/usr/local/cuda"


def plan_layers(locked: LockedImage) -> tuple[Layer, ...]:
    """Split an image's locked files into layers, with the most widely shared ones first."""
    wheels = sorted(locked.wheels, key=lambda wheel: wheel.name)
    # Headers go with the small packages, so that images with and without them share the rest.
    shared = [wheel for wheel in wheels if library_of(wheel.name) not in (None, *HEADERS_ONLY)]
    layers = (
        *_nvidia_layers(shared),
        Layer("python", LayerKind.PYTHON, locked.python),
        *_package_layers([wheel for wheel in wheels if wheel not in shared]),
    )
    return tuple(layer for layer in layers if layer.files)


def _nvidia_layers(wheels: Sequence[LockedFile]) -> Iterator[Layer]:
    def layer(name: str, *files: LockedFile) -> Layer:
        return Layer(name, LayerKind.NVIDIA, files)

    rest = {library_of(wheel.name) or wheel.name: wheel for wheel in wheels}
    first = [layer(name, rest.pop(name)) for name in _CUDA_ORDER if name in rest]
    last = [layer(name, rest.pop(name)) for name in _OWN_AXIS if name in rest]
    yield from first
    yield from (layer(name, wheel) for name, wheel in rest.items() if wheel.size >= _LARGE)
    yield layer("cuda-small", *(wheel for wheel in rest.values() if wheel.size < _LARGE))
    yield from last


def _package_layers(wheels: Sequence[LockedFile]) -> Iterator[Layer]:
    by_size = sorted(wheels, key=lambda wheel: -wheel.size)
    large = [wheel for wheel in by_size if wheel.size >= _LARGE][:_MOST_LARGE_PACKAGES]
    # A layer has one source, so that nothing else is ever asked of a vendor's index.
    alone = [wheel for wheel in by_size if wheel in large or wheel.source != PYPI]
    for wheel in alone:
        yield Layer(f"wheel-{stage_name(wheel.name)}", LayerKind.PACKAGES, (wheel,))
    yield Layer("packages", LayerKind.PACKAGES, tuple(w for w in wheels if w not in alone))


def pin_files(locked: LockedImage, layers: Iterable[Layer]) -> Mapping[str, ContextFile]:
    """Return the files under `pins/`, which list each stage's downloads with their hashes."""
    groups = {layer.name: layer.files for layer in layers}
    groups |= {"clients": locked.clients, "nvcc": locked.compiler}
    for source in locked.sources:
        name = stage_name(source.package.name)
        groups[f"source-{name}"] = (source.archive,) if source.archive else ()
        groups[f"tools-{name}"] = source.build_wheels
    return {
        f"pins/{name}.txt": ContextFile("".join(f"{_pin_line(file)}\n" for file in files).encode())
        for name, files in groups.items()
        if files
    }


def _pin_line(file: LockedFile) -> str:
    if file.source == CONDA_FORGE:
        return f"{file.sha256}  {file.filename}"
    return f"{file.name}=={file.version} --hash=sha256:{file.sha256}"


@dataclass(frozen=True)
class VendorIndex:
    """A framework vendor's package index, as a Dockerfile names it."""

    argument: str  # the build argument that names a mirror
    address: str


def vendor_indexes(wheels: Iterable[LockedFile]) -> dict[str, VendorIndex]:
    """Return the vendors' indexes that the wheels come from, by source name."""
    return {
        source: VendorIndex(index_argument(source), index_address(source))
        for source in {wheel.source for wheel in wheels} - {PYPI}
    }


def index_argument(source: str) -> str:
    """Return the build argument for a mirror of a vendor's index: `PYTORCH_CU126_INDEX`."""
    return f"{stage_name(source)}-index".replace("-", "_").upper()


def stage_name(name: str) -> str:
    """Return a package's name in a form that is safe in the name of a stage or a file."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


@dataclass(frozen=True)
class SystemPackages:
    """The system packages of an image, and how to install them on its base."""

    installer: str  # the script
    shared: tuple[str, ...]  # the same for every image on this base
    own: tuple[str, ...]  # this image's
    for_wheels: tuple[str, ...]  # those with the libraries that its wheels link to
    reasons: tuple[str, ...]  # for those, a sentence for each wheel
    may_have_user: bool  # the base may leave another user than root in force
    fetch_base: str | None  # where the base itself cannot run the download clients


def system_packages(cell: Cell, locked: LockedImage, compilers: tuple[str, ...]) -> SystemPackages:
    """Return the system packages that the cell's wheels, add-ons, compilers and user need."""
    base = describe_base(cell.base)
    family = "apt" if base.package_manager == "apt" else "dnf"
    runs_clients = family == "apt" and (not base.known or numbers(base.glibc) >= _PYTHON_3_10)
    wanted = (
        *(name for addon in addons_of(cell) for name in addon.system_packages.get(family, ())),
        *compilers,
        *content_of(cell).apt,
    )
    for_wheels = sorted({library.package for library in locked.system_libraries})
    sonames: dict[str, list[str]] = {}
    for library in locked.system_libraries:
        sonames.setdefault(library.needed_by, []).append(library.soname)
    return SystemPackages(
        installer=f"install-{family}.sh",
        shared=SHARED_PACKAGES[family],
        own=tuple(sorted(set(wanted) - set(SHARED_PACKAGES[family]))),
        # The names for dnf are guesses. Verification reports a library that is still missing.
        for_wheels=("--setopt=strict=0",) * bool(family == "dnf" and for_wheels) + (*for_wheels,),
        reasons=tuple(f"{name} links to {', '.join(sonames[name])}." for name in sorted(sonames)),
        may_have_user=cell.base != DEFAULT_BASE,
        fetch_base=None if runs_clients else DEFAULT_BASE,
    )


@dataclass(frozen=True)
class CompilerSettings:
    """The packages and variables with which an image compiles CUDA code."""

    kept: bool = False  # in the final image, not only in builder stages
    system_packages: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    # TORCH_CUDA_ARCH_LIST. It is no part of `environment`, since it would overrule a real GPU.
    torch_targets: str = ""


def compiler_settings(cell: Cell, locked: LockedImage) -> CompilerSettings:
    """Return the cell's compiler settings, which are empty if it needs no nvcc."""
    if not needs_nvcc(cell):
        return CompilerSettings()
    compiler = compiler_for(cell)
    environment = {"CUDA_HOME": CUDA_HOME if locked.compiler else _BASE_CUDA_HOME}
    if compiler.system_packages:
        environment |= {"CC": compiler.cc, "CXX": compiler.cxx, "NVCC_CCBIN": compiler.cxx}
    # With no GPU to ask, build tools cannot choose architectures by themselves. PyTorch also
    # refuses those that are newer than the CUDA that it was compiled with.
    oldest = min(minor_of(cell.cuda), locked.stack.variant, key=numbers)
    targets = nvcc_targets(_capabilities(cell, locked), oldest)
    if targets:
        environment["CUDAARCHS"] = ";".join(re.sub(r"\D", "", target) for target in targets)
    return CompilerSettings(
        keeps_nvcc(cell), compiler.system_packages, environment, ";".join(targets)
    )


def _capabilities(cell: Cell, locked: LockedImage) -> set[tuple[int, int]]:
    """Return the compute capabilities of the target GPUs, or else those of the framework."""
    targeted = {find_gpu(name).capability for name in cell.targets.gpus}
    return targeted or {divmod(numbers(t)[0], 10) for t in locked.stack.gpu_code.sass}
