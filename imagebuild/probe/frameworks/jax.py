"""JAX. Its CUDA support is a plug-in, which opens the libraries when it is asked their versions."""

from __future__ import annotations

import contextlib
import ctypes
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Callable

from .. import workload
from ..driver import nccl_all_reduce
from ..facts import CUDART, CUDNN, NCCL, BuildInfo
from ..libraries import LoadResult, cuda_release, dotted_version, mapped_files

MODULE = "jax"
SYMBOLS = ""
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


def build_info() -> BuildInfo:
    import jax

    versions = _versions_module()
    if versions is None:
        return BuildInfo(jax.__version__, cuda=None)
    cuda = cuda_release(versions.cuda_runtime_build_version())
    return BuildInfo(jax.__version__, cuda, dotted_version(versions.cudnn_build_version()))


def load_libraries() -> LoadResult:
    import jax

    try:
        jax.devices()  # starts the plug-in, which gives up when it finds no GPU
    except RuntimeError as error:
        if "No visible GPU devices" not in str(error):  # old releases raise there
            raise
    versions = _versions_module()
    calls = {name: call for name, call in _VERSION_CALLS.items() if hasattr(versions, call)}
    for call in calls.values():
        with contextlib.suppress(RuntimeError):  # what is missing shows in the mapped files
            getattr(versions, call)()
    with contextlib.suppress(OSError):  # older plug-ins open it at the first collective
        ctypes.CDLL("libnccl.so.2")
    return LoadResult(mapped_files(), opens=(*calls, NCCL))


def round_trip(array: Any) -> Any:
    import jax
    import numpy

    return numpy.asarray(jax.numpy.array(array))


def product(gpu: int | None) -> Any:
    matrix = _array(workload.MATRIX, gpu)
    return _to_list(matrix @ matrix, gpu)


def convolution(gpu: int | None) -> Any:
    import jax

    image = _array([[workload.MATRIX]], gpu)
    weights = _array([[workload.FILTER]], gpu)
    return _to_list(jax.lax.conv(image, weights, (1, 1), "VALID"), gpu)


def all_reduce(shares: list[list[float]]) -> Any:
    """Call the NCCL that JAX loaded directly, since XLA skips NCCL in a sum over one GPU."""
    return nccl_all_reduce(load_libraries(), shares)


def check_gpu() -> str:
    import jax

    return f"jax.devices('gpu') lists {len(jax.devices('gpu'))}"


def _versions_module() -> Any:
    """Return the CUDA plug-in's module of version functions, or None in a CPU build."""
    for plugin in _PLUGINS:
        if find_spec(plugin) and find_spec(f"{plugin}._versions"):
            return import_module(f"{plugin}._versions")
    return None


def _array(values: Any, gpu: int | None) -> Any:
    import jax
    import numpy

    device = jax.devices("cpu")[0] if gpu is None else jax.devices("gpu")[gpu]
    return jax.device_put(numpy.array(values, dtype="float32"), device)


def _to_list(array: Any, gpu: int | None) -> Any:
    workload.expect_device(all(device.platform != "cpu" for device in array.devices()), gpu)
    return array.tolist()
