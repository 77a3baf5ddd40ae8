"""The order of the `stack` layers. An engine shares a layer only if all below it are shared too."""

import re
from collections.abc import Iterator, Sequence

from imagebuild.frameworks.nvidia import HEADERS_ONLY, library_of
from imagebuild.model.locked import PYPI, LockedFile, LockedImage
from imagebuild.model.recipe import Layer, LayerKind
from imagebuild.model.sizes import MIB
from imagebuild.render.quoting import stage

_LARGE = 32 * MIB
_MOST_LARGE_PACKAGES = 60  # Docker's classic store stops at 125 layers

# Those that more frameworks use come first.
_CUDA_ORDER = ("cublas", "cufft", "curand", "cuda-nvrtc", "nvjitlink", "cusparse", "cusolver")
# These have axes of their own, so they vary more than the rest.
_OWN_AXIS = ("cudnn", "nccl")


def plan_layers(locked: LockedImage) -> tuple[Layer, ...]:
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

    rest = {_component(wheel): wheel for wheel in wheels}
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
        yield Layer(f"wheel-{stage(wheel.name)}", LayerKind.PACKAGES, (wheel,))
    yield Layer("packages", LayerKind.PACKAGES, tuple(w for w in wheels if w not in alone))


def _component(wheel: LockedFile) -> str:
    return re.sub(r"^nvidia-|-cu\d+$", "", wheel.name)
