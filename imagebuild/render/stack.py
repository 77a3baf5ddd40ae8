"""The `stack` stage: the order of its layers, their pin files, and the indexes that they use."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from imagebuild.frameworks import index_address
from imagebuild.frameworks.nvidia import HEADERS_ONLY, library_of
from imagebuild.model.locked import CONDA_FORGE, PYPI, LockedFile, LockedImage
from imagebuild.model.recipe import ContextFile, Layer, LayerKind
from imagebuild.model.sizes import MIB
from imagebuild.render.quoting import stage_name

_LARGE = 32 * MIB
_MOST_LARGE_PACKAGES = 60  # Docker's classic store stops at 125 layers

# Those that more frameworks use come first.
_CUDA_ORDER = ("cublas", "cufft", "curand", "cuda-nvrtc", "nvjitlink", "cusparse", "cusolver")
# These have axes of their own, so they vary more than the rest.
_OWN_AXIS = ("cudnn", "nccl")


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
