"""PaddlePaddle. It opens each CUDA library at its first use, and aborts if one is missing."""

from __future__ import annotations

import contextlib
import ctypes
import re
from functools import partial
from typing import Any, Callable

from .. import workload
from ..driver import nccl_all_reduce
from ..facts import CUDART, CUDNN, NCCL, BuildInfo
from ..libraries import LoadResult, library_files, mapped_files, open_by_name
from ..steps import StepError, run_forked

MODULE = "paddle"
SYMBOLS = ""
KERNEL_LIBRARIES = (
    "paddle/libs/libphi_gpu.so",
    "paddle/libs/libphi_kernel_gpu.so",
    "paddle/libs/libphi.so",
    "paddle/*/libpaddle.so",
    "paddle/fluid/core_avx.so",
)
NATIVE_FOLDERS = ("paddle",)
OPTIONAL_LIBRARIES = ()
EXTRA_STEPS: dict[str, Callable[[], str]] = {}

_CORE = r"/(libphi\w*|libpaddle|core_avx)\.so"
# Each library, and the function in `phi::dynload` that opens it.
_OPENERS = {
    CUDNN: "GetCUDNNDsoHandle",
    NCCL: "GetNCCLDsoHandle",
    "cublas": "GetCublasDsoHandle",
    "cublasLt": "GetCublasLtDsoHandle",
    "cufft": "GetCUFFTDsoHandle",
    "curand": "GetCurandDsoHandle",
    "cusolver": "GetCusolverDsoHandle",
    "cusparse": "GetCusparseDsoHandle",
    "nvrtc": "GetNVRTCDsoHandle",
}


def build_info() -> BuildInfo:
    import paddle

    if not paddle.is_compiled_with_cuda():
        return BuildInfo(paddle.__version__, cuda=None)
    return BuildInfo(paddle.__version__, paddle.version.cuda(), paddle.version.cudnn())


def load_libraries() -> LoadResult:
    files = mapped_files()
    cores = [ctypes.CDLL(path) for path in files if re.search(_CORE, path)]
    for library in _OPENERS:
        with contextlib.suppress(StepError):  # what is missing shows in the mapped files
            files += run_forked(partial(_open_library, cores, library))
    inside = {} if library_files(files, CUDART) else {CUDART: build_info().cuda or ""}
    return LoadResult(sorted(set(files)), linked_in=inside, opens=tuple(_OPENERS))


def round_trip(array: Any) -> Any:
    return _tensor(array, None).clone().numpy()


def product(gpu: int | None) -> Any:
    import paddle

    matrix = _tensor(workload.MATRIX, gpu)
    return _to_list(paddle.matmul(matrix, matrix), gpu)


def convolution(gpu: int | None) -> Any:
    import paddle

    image = _tensor([[workload.MATRIX]], gpu)
    weights = _tensor([[workload.FILTER]], gpu)
    return _to_list(paddle.nn.functional.conv2d(image, weights), gpu)


def all_reduce(shares: list[list[float]]) -> Any:
    """Call the NCCL that Paddle opens directly, since Paddle's collectives need a launcher."""
    return nccl_all_reduce(load_libraries(), shares)


def check_gpu() -> str:
    import paddle

    # run_check() also passes on the CPU.
    if not paddle.device.cuda.device_count():
        raise StepError("paddle.device.cuda.device_count() is 0")
    paddle.utils.run_check()
    return "paddle.utils.run_check() passed"


def _open_library(cores: list[ctypes.CDLL], library: str) -> list[str]:
    function = _OPENERS[library]
    symbol = f"_ZN3phi7dynload{len(function)}{function}Ev"
    openers = [getattr(core, symbol) for core in cores if hasattr(core, symbol)]
    if openers:
        openers[0]()
    else:
        open_by_name([library])
    return mapped_files()


def _tensor(values: Any, gpu: int | None) -> Any:
    import paddle

    paddle.set_device("cpu" if gpu is None else f"gpu:{gpu}")
    return paddle.to_tensor(values, dtype="float32")


def _to_list(tensor: Any, gpu: int | None) -> Any:
    workload.expect_device(tensor.place.is_gpu_place(), gpu)
    return tensor.tolist()
