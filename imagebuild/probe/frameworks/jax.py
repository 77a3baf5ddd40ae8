"""JAX. Its CUDA support is a plug-in, which opens the libraries when it is asked their versions."""

from __future__ import annotations

import contextlib
import ctypes
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable

from .. import sums
from ..driver import nccl_all_reduce
from ..facts import CUDART, CUDNN, NCCL, BuildInfo
from ..libraries import Loaded, cuda_release, dotted, mapped_files

KERNEL_LIBRARIES = ("jax_plugins/xla_cuda*/xla_cuda_plugin.so", "jaxlib/xla_extension.so")
NATIVE_FOLDERS = ("jaxlib", "jax_cuda*_plugin", "jax_plugins/xla_cuda*")
OPTIONAL_LIBRARIES = ()
EXTRA_STEPS: dict[str, Callable[[], str]] = {}

_PLUGINS = ("jax_cuda13_plugin", "jax_cuda12_plugin", "jax_cuda11_plugin", "jaxlib.cuda")
_VERSION_CALLS = {
    CUDART: "cuda_runtime_get_version",
    CUDNN: "cudnn_get_version",
    "cublas": "cublas_get_version",
    "cufft": "cufft_get_version",
    "cusolver": "cusolver_get_version",
    "cusparse": "cusparse_get_version",
}


def build() -> BuildInfo:
    import jax

    versions = _versions()
    if versions is None:
        return BuildInfo(jax.__version__, cuda=None)
    cuda = cuda_release(versions.cuda_runtime_build_version())
    return BuildInfo(jax.__version__, cuda, dotted(versions.cudnn_build_version()))


def load_libraries() -> Loaded:
    import jax

    try:
        jax.devices()  # starts the plug-in, which gives up when it finds no GPU
    except RuntimeError as error:
        if "No visible GPU devices" not in str(error):  # old releases raise there
            raise
    versions = _versions()
    calls = {name: call for name, call in _VERSION_CALLS.items() if hasattr(versions, call)}
    for call in calls.values():
        with contextlib.suppress(RuntimeError):  # what is missing shows in the mapped files
            getattr(versions, call)()
    with contextlib.suppress(OSError):  # older plug-ins open it at the first collective
        ctypes.CDLL("libnccl.so.2")
    return Loaded(mapped_files(), opens=(*calls, NCCL))


def round_trip(array: Any) -> Any:
    import jax
    import numpy

    return numpy.asarray(jax.numpy.array(array))


def product(gpu: int | None) -> Any:
    matrix = _array(sums.MATRIX, gpu)
    return _numbers(matrix @ matrix, gpu)


def convolution(gpu: int | None) -> Any:
    import jax

    image, weights = _array([[sums.MATRIX]], gpu), _array([[sums.FILTER]], gpu)
    return _numbers(jax.lax.conv(image, weights, (1, 1), "VALID"), gpu)


def all_reduce(shares: list[list[float]]) -> Any:
    """XLA leaves NCCL out of a sum over one GPU, so this calls the library that JAX loaded."""
    return nccl_all_reduce(load_libraries(), shares)


def own_check() -> str:
    import jax

    return f"jax.devices('gpu') lists {len(jax.devices('gpu'))}"


def _versions() -> Any:
    for plugin in _PLUGINS:
        if find_spec(plugin) and find_spec(f"{plugin}._versions"):
            return import_module(f"{plugin}._versions")
    return None


def _array(values: Any, gpu: int | None) -> Any:
    import jax
    import numpy

    device = jax.devices("cpu")[0] if gpu is None else jax.devices("gpu")[gpu]
    return jax.device_put(numpy.array(values, dtype="float32"), device)


def _numbers(array: Any, gpu: int | None) -> Any:
    sums.expect_device(all(device.platform != "cpu" for device in array.devices()), gpu)
    return array.tolist()
