"""TensorFlow. It opens its CUDA libraries only once it has seen a GPU, unless it is told to."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Any, Callable

from .. import libraries, workload
from ..facts import CUDART, CUDNN, NCCL, BuildInfo
from ..libraries import CUDNN_MACROS, LoadResult, header_version, library_files, mapped_files
from ..steps import StepError

MODULE = "tensorflow"
SYMBOLS = r"_Z[A-Z]*10tensorflow"
KERNEL_LIBRARIES = (
    "tensorflow/libtensorflow_cc.so.2",
    "tensorflow/python/_pywrap_tensorflow_internal.so",
)
NATIVE_FOLDERS = ("tensorflow",)
OPTIONAL_LIBRARIES = ()
EXTRA_STEPS: dict[str, Callable[[], str]] = {}

_OPENED = (CUDART, "cublas", "cublasLt", "cufft", "cusolver", "cusparse", CUDNN)
# What TensorFlow calls before it registers a GPU. The function has moved between namespaces.
_TRY_TO_OPEN = (
    "_ZN3tsl8internal9DsoLoader22TryDlopenCUDALibrariesEv",
    "_ZN15stream_executor8internal9DsoLoader22TryDlopenCUDALibrariesEv",
)


def build_info() -> BuildInfo:
    import tensorflow as tf

    if not tf.test.is_built_with_cuda():
        return BuildInfo(tf.__version__, cuda=None)
    info = tf.sysconfig.get_build_info()
    headers = Path(tf.sysconfig.get_include(), "third_party/gpus")
    config = headers / "cuda/cuda_config.h"
    cuda = info.get("cuda_version") or header_version(config, "TF_CUDA_VERSION")
    # `info` has only cuDNN's major.
    cudnn = header_version(headers / "cudnn/include/cudnn_version.h", CUDNN_MACROS)
    return BuildInfo(tf.__version__, str(cuda), cudnn or str(info.get("cudnn_version", "")))


def load_libraries() -> LoadResult:
    cores = [path for path in mapped_files() if re.search(r"/libtensorflow_\w+\.so", path)]
    handles = [ctypes.CDLL(path) for path in cores]
    openers = []
    for handle in handles:
        for name in _TRY_TO_OPEN:
            if hasattr(handle, name):
                openers.append(getattr(handle, name))
    if openers:
        status = ctypes.create_string_buffer(64)  # room for the C++ object that it returns
        openers[0](status)
    else:
        libraries.open_by_name(_OPENED)
    # ncclGetVersion belongs to a linked-in NCCL, or to a stub that loads the real one and calls it.
    exporters = [path for path, handle in zip(cores, handles) if hasattr(handle, "ncclGetVersion")]
    nccl = libraries.ask_version(NCCL, exporters[0]) if exporters else _unexported_nccl()
    files = mapped_files()
    inside = {NCCL: nccl} if nccl and not library_files(files, NCCL) else {}
    return LoadResult(files, linked_in=inside, opens=_OPENED)


def round_trip(array: Any) -> Any:
    import tensorflow as tf

    return tf.identity(tf.constant(array)).numpy()


def product(gpu: int | None) -> Any:
    import tensorflow as tf

    with _device(gpu):
        matrix = tf.constant(workload.MATRIX)
        return _to_list(tf.matmul(matrix, matrix), gpu)


def convolution(gpu: int | None) -> Any:
    import tensorflow as tf

    with _device(gpu):
        image = tf.reshape(tf.constant(workload.MATRIX), [1, workload.SIDE, workload.SIDE, 1])
        weights = tf.reshape(tf.constant(workload.FILTER), [3, 3, 1, 1])
        return _to_list(tf.nn.conv2d(image, weights, strides=1, padding="VALID"), gpu)


def all_reduce(shares: list[list[float]]) -> Any:
    import tensorflow as tf

    group = {"reduction": "sum", "num_devices": len(shares), "shared_name": "verify"}

    def reduce() -> list[Any]:
        results = []
        for gpu, share in enumerate(shares):
            with _device(gpu):
                results.append(tf.raw_ops.NcclAllReduce(input=tf.constant(share), **group))
        return results

    # Each rank waits for the others, so they must run as one graph. The op has no CPU kernel.
    return [result.numpy().tolist() for result in tf.function(reduce, autograph=False)()]


def check_gpu() -> str:
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        raise StepError("tf.config.list_physical_devices('GPU') is empty")
    return f"tf.config.list_physical_devices('GPU') lists {len(gpus)}"


def _unexported_nccl() -> str:
    """Return the version of a NCCL that is linked in without its symbols, as before 2.16."""
    for path in mapped_files():
        if path.endswith(KERNEL_LIBRARIES):
            with Path(path).open("rb") as library:
                version = libraries.linked_in_nccl(library.fileno())
            if version:
                return version
    return ""


def _device(gpu: int | None) -> Any:
    import tensorflow as tf

    tf.config.set_soft_device_placement(False)
    return tf.device("/CPU:0" if gpu is None else f"/GPU:{gpu}")


def _to_list(tensor: Any, gpu: int | None) -> Any:
    workload.expect_device("GPU" in tensor.device, gpu)
    return tensor.numpy().tolist()
