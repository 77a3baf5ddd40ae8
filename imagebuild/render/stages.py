"""What goes into a recipe's steps: the stack's layers and pins, system packages and nvcc."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from urllib.parse import quote

from imagebuild.addons import addons_of, content_of, keeps_nvcc, needs_nvcc
from imagebuild.compat.bases import compiler_for, describe_base, nvcc_targets
from imagebuild.compat.gpus import find_gpu
from imagebuild.frameworks import FRAMEWORKS, index_address
from imagebuild.frameworks.framework import HEADERS_ONLY, library_name
from imagebuild.model.cell import Cell
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.dependencies import FLAT_INDEX
from imagebuild.model.layout import CUDA_HOME
from imagebuild.model.locked import LockedFile, LockedImage, SystemLibrary, UndeclaredNeed
from imagebuild.model.origins import CONDA_FORGE, DIRECT, PYPI
from imagebuild.model.recipe import ContextFile
from imagebuild.model.sizes import MIB
from imagebuild.model.steps import Layer, LayerKind
from imagebuild.model.versions import minor_of, numbers
from imagebuild.probe.nvidia import library_of

_LARGE = 32 * MIB
_MOST_LARGE_PACKAGES = 60  # Docker's classic store stops at 125 layers
_MOST_IN_A_LAYER = 250  # their files are open at once, and many hosts allow only 1,024

# Those that more frameworks use come first.
_CUDA_ORDER = ("cublas", "cufft", "curand", "cuda-nvrtc", "nvjitlink", "cusparse", "cusolver")
# These have axes of their own, so they vary more than the rest.
_OWN_AXIS = ("cudnn", "nccl")
_PYTHON_3_10 = (2, 35)  # the glibc of the first distributions that have it
SHARED_PACKAGES: Mapping[str, tuple[str, ...]] = {
    "apt": ("ca-certificates", "g++", "ibverbs-providers", "libgomp1", "libibverbs1", "librdmacm1"),
    "dnf": ("ca-certificates", "findutils", "gcc-c++", "libgomp", "libibverbs", "librdmacm"),
}
_SLIM_PACKAGES = {
    "apt": ("ca-certificates", "libatomic1", "libgomp1", "libstdc++6"),
    "dnf": ("ca-certificates", "findutils", "libatomic", "libgomp", "libstdc++"),
}
_COMPILER_PACKAGES = {"apt": "g++", "dnf": "gcc-c++"}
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
    alone = [w for w in by_size if w in large or (w.source != PYPI and not w.address)]
    for wheel in alone:
        yield Layer(f"wheel-{stage_name(wheel.name)}", LayerKind.PACKAGES, (wheel,))
    # A layer has one source, so that nothing else is ever asked of another index.
    for source in sorted({wheel.source for wheel in wheels}, key=lambda each: (each == PYPI, each)):
        name = "packages" if source == PYPI else f"from-{stage_name(source)}"
        rest = tuple(wheel for wheel in wheels if wheel.source == source and wheel not in alone)
        for start in range(0, len(rest), _MOST_IN_A_LAYER):
            part = rest[start : start + _MOST_IN_A_LAYER]
            yield Layer(f"{name}-{start}" if start else name, LayerKind.PACKAGES, part)


def pin_files(locked: LockedImage, layers: Iterable[Layer]) -> Mapping[str, ContextFile]:
    """Return the files under `pins/`, which list each stage's downloads with their hashes."""
    groups = {layer.name: layer.files for layer in layers}
    groups |= {
        "clients": locked.clients,
        "nvcc": locked.compiler,
        "forward-driver": locked.forward_driver,
    }
    for source in locked.sources:
        name = stage_name(source.package.name)
        archive = source.archive
        inside = source.package.subdirectory
        if archive and inside:
            archive = replace(archive, address=f"{archive.address}#subdirectory={inside}")
        groups[f"source-{name}"] = (archive,) if archive else ()
        groups[f"tools-{name}"] = source.build_wheels
    texts = {name: _pin_lines(files) for name, files in groups.items() if files}
    texts["constraints"] = "".join(f"{line}\n" for line in stack_constraints(locked))
    return {f"pins/{name}.txt": ContextFile(text.encode()) for name, text in texts.items()}


def stack_constraints(locked: LockedImage) -> list[str]:
    """Return pip constraints that hold the GPU stack, and bar what would write over its files."""
    framework = FRAMEWORKS[locked.stack.framework]
    versions = {**locked.base_packages, **{w.name: w.version for w in locked.wheels}}
    libraries = set(filter(None, map(library_of, versions)))
    own = []
    for name in versions:
        if any(fnmatchcase(name, each) for each in framework.parts):
            own.append(name)
    held = {name for name in versions if library_of(name)} | {*own, framework.project}
    other_cudas = set()
    for library in libraries:
        for major in ("11", "12", "13"):
            other_cudas.add(library_name(library, major))
    twins = {name for name, kept in locked.left_out if kept in held}
    barred = (other_cudas | twins | {*framework.rivals}) - versions.keys()
    constraints = [f"{name}=={versions[name]}" for name in held & versions.keys()]
    constraints += [f"{name}<0" for name in barred]
    if versions.get("numpy", "").startswith("1."):
        constraints.append("numpy<2")
    return sorted(constraints)


def is_local(file: LockedFile | None) -> bool:
    """Return True for a wheel or an archive from the matrix's folder."""
    return file is not None and file.address.startswith("file:")


def _pin_lines(files: Sequence[LockedFile]) -> str:
    options = "--no-index\n" if files[0].source.startswith(FLAT_INDEX) else ""
    return options + "".join(f"{_pin_line(file)}\n" for file in files)


def _pin_line(file: LockedFile) -> str:
    if file.source == CONDA_FORGE:
        return f"{file.sha256}  {file.filename}"
    if file.source == DIRECT:
        place, mark, inside = file.address.partition("#")
        address = (
            (f"file:///wheels/{quote(file.filename)}" if is_local(file) else place) + mark + inside
        )
        return f"{file.name} @ {address} --hash=sha256:{file.sha256}"
    return f"{file.name}=={file.version} --hash=sha256:{file.sha256}"


@dataclass(frozen=True)
class VendorIndex:
    """A vendor's or a user's package index, as a Dockerfile names it."""

    argument: str  # the build argument that names a mirror
    address: str
    variable: str = "PYTHON_INDEX"  # in which our scripts take it


def vendor_indexes(locked: LockedImage) -> dict[str, VendorIndex]:
    """Return the indexes beside PyPI that the image's files come from, by source name."""
    files = (*locked.wheels, *(source.archive for source in locked.sources if source.archive))
    indexes = {}
    for file in files:
        if file.source not in (PYPI, DIRECT):
            indexes[file.source] = VendorIndex(
                index_argument(file.source),
                file.address or index_address(file.source),
                "FIND_LINKS" if file.source.startswith(FLAT_INDEX) else "PYTHON_INDEX",
            )
    return indexes


def index_argument(source: str) -> str:
    """Return the build argument for a mirror of a vendor's index: `PYTORCH_CU126_INDEX`."""
    return f"{stage_name(source)}-index".replace("-", "_").upper()


def git_tags_argument(package: str) -> str:
    """Return the build argument for the tags that give a package its version: `GIT_TAGS_DEMO`."""
    return f"git-tags-{stage_name(package)}".replace("-", "_").upper()


def stage_name(name: str) -> str:
    """Return a package's name in a form that is safe in the name of a stage or a file."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


@dataclass(frozen=True)
class SystemPackages:
    """The system packages of an image, and how to install them on its base."""

    installer: str  # the script
    shared: tuple[str, ...]  # the same for every image on this base
    own: tuple[str, ...]  # this image's
    for_wheels: tuple[str, ...]  # those with the libraries and programs that its wheels need
    reasons: tuple[str, ...]  # for those, a sentence for each wheel
    needed_by: tuple[str, ...]  # those wheels
    may_have_user: bool  # the base may leave another user than root in force
    for_compiling: tuple[str, ...] = ()  # what a slim image has only where a package is compiled


def system_packages(cell: Cell, locked: LockedImage, compilers: tuple[str, ...]) -> SystemPackages:
    """Return the system packages that the cell's wheels, add-ons, compilers and user need."""
    base = describe_base(cell.system_base)
    family = "apt" if base.package_manager == "apt" else "dnf"
    shared, wanted = SHARED_PACKAGES[family], set(content_of(cell).apt)
    for_compiling: tuple[str, ...] = ()
    if cell.slim:
        shared, for_compiling = _SLIM_PACKAGES[family], (_COMPILER_PACKAGES[family], *compilers)
    else:
        wanted.update(compilers)
    for addon in addons_of(cell):
        wanted.update(addon.system_packages.get(family, ()))
    present = cell.own_base.system_packages if cell.own_base else {}
    for_wheels = sorted({each.package for each in _for_wheels(locked)} - {*present})
    sonames: dict[str, list[str]] = {}
    for library in locked.system_libraries:
        sonames.setdefault(library.needed_by, []).append(library.soname)
    reasons = [f"{name} links to {', '.join(sonames[name])}." for name in sorted(sonames)]
    reasons += [need.sentence for need in locked.system_needs]
    return SystemPackages(
        installer=f"install-{family}.sh",
        shared=() if cell.own_base and cell.slim == cell.own_base.is_slim else shared,
        own=tuple(sorted(wanted - {*shared, *present})),
        for_wheels=derived_names(f"install-{family}.sh", for_wheels),
        reasons=tuple(reasons),
        needed_by=tuple(sorted({each.needed_by for each in _for_wheels(locked)})),
        may_have_user=cell.base != DEFAULT_BASE,
        for_compiling=for_compiling,
    )


def _for_wheels(locked: LockedImage) -> list[SystemLibrary | UndeclaredNeed]:
    return [*locked.system_libraries, *locked.system_needs]


def derived_names(installer: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return an installer's arguments for packages that the lock, and not the user, has named."""
    if names and installer == "install-dnf.sh":
        # The names for dnf are guesses. Verification or the compile reports what is still missing.
        return ("--setopt=strict=0", *names)
    return tuple(names)


def fetch_base(cell: Cell) -> str | None:
    """Return another base for a Dockerfile's downloads, if the cell's cannot run the clients."""
    base = describe_base(cell.system_base)
    if base.package_manager == "apt" and (not base.known or numbers(base.glibc) >= _PYTHON_3_10):
        return None
    return DEFAULT_BASE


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
    if cell.own_base and cell.own_base.has_nvcc:
        environment = {}  # the base has set them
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
