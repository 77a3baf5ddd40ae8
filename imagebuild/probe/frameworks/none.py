"""No framework. NVIDIA's libraries are opened by name, as CuPy or a compiled program opens them."""

from __future__ import annotations

import ctypes
from typing import Any, Callable

from .. import workload
from ..driver import DeviceBuffer, DriverApi, nccl_all_reduce
from ..facts import CUDART, CUDNN, NCCL, BuildInfo
from ..libraries import LoadResult, find_library, mapped_files, open_by_name
from ..steps import NotApplicableError, StepError

MODULE = ""
SYMBOLS = ""
KERNEL_LIBRARIES = ()
NATIVE_FOLDERS = ()
OPTIONAL_LIBRARIES = ()
EXTRA_STEPS: dict[str, Callable[[], str]] = {}

_OPENED = (CUDART, CUDNN, NCCL, "cublas", "cufft", "curand", "cusolver", "cusparse", "nvrtc")
_NO_FRAMEWORK = "there is no framework"


def build_info() -> BuildInfo:
    return BuildInfo("", cuda="")


def load_libraries() -> LoadResult:
    open_by_name(_OPENED)
    return LoadResult(mapped_files(), opens=_OPENED)


def round_trip(array: Any) -> Any:
    raise NotApplicableError(_NO_FRAMEWORK)


def product(gpu: int | None) -> Any:
    if gpu is None:
        raise NotApplicableError(_NO_FRAMEWORK)
    cuda = DriverApi()
    side = workload.SIDE
    numbers = []
    for row in workload.MATRIX:
        numbers.extend(row)
    matrix = DeviceBuffer(cuda, gpu, numbers)
    result = DeviceBuffer(cuda, gpu, numbers)
    one = ctypes.byref(ctypes.c_float(1))
    zero = ctypes.byref(ctypes.c_float(0))
    # cuBLAS reads and writes the transpose, whose square is the transpose of the square.
    factor = (matrix.memory, side)
    shape = (0, 0, side, side, side)
    handle = _create_handle("cublas", "cublasCreate_v2")
    arguments = (handle, *shape, one, *factor, *factor, zero, result.memory, side)
    _call("cublas", "cublasSgemm_v2", *arguments)
    return result.read()


def convolution(gpu: int | None) -> Any:
    raise NotApplicableError(_NO_FRAMEWORK)


def all_reduce(shares: list[list[float]]) -> Any:
    return nccl_all_reduce(load_libraries(), shares)


def check_gpu() -> str:
    _call(CUDART, "cudaFree", None)  # the usual way to start the runtime
    _create_handle(CUDNN, "cudnnCreate")
    return "the CUDA runtime and cuDNN start"


def _create_handle(library: str, function: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _call(library, function, ctypes.byref(handle))
    return handle


def _call(library: str, function: str, *arguments: Any) -> None:
    status = ctypes.CDLL(find_library(library))[function](*arguments)
    if status:
        raise StepError(f"{function} failed with error {status}")
