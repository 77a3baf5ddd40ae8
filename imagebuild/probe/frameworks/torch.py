"""PyTorch. It links to its CUDA libraries, so importing it loads them."""

from __future__ import annotations

import os
import re
import shutil
from typing import Any

from .. import workload
from ..facts import CUDART, CUDNN, NCCL, BuildInfo
from ..libraries import LoadResult, dotted_version, library_files, mapped_files
from ..steps import NotApplicableError, StepError

MODULE = "torch"
SYMBOLS = r"_Z[A-Z]*(2at|3c10|4c10d|5torch|6caffe2)|(aoti_)?torch_"
KERNEL_LIBRARIES = ("torch/lib/libtorch_cuda_cu.so", "torch/lib/libtorch_cuda.so")
NATIVE_FOLDERS = ("torch",)
OPTIONAL_LIBRARIES = ("_nccl_ep.*",)  # expert parallelism, whose library torch does not require

_CANNOT_COMPILE = re.compile(r"(not yet|not) supported.*(compile|Python)|Python.*not yet supported")


def build_info() -> BuildInfo:
    import torch

    version = str(torch.__version__)
    if not torch.version.cuda or not torch.backends.cuda.is_built():
        return BuildInfo(version, cuda=None)
    has_cudnn = hasattr(torch._C, "_cudnn")
    has_nccl = hasattr(torch._C, "_nccl_version")
    nccl = torch.cuda.nccl.version() if has_nccl else ()
    return BuildInfo(
        version,
        cuda=torch.version.cuda,
        cudnn=dotted_version(torch._C._cudnn.getCompileVersion()) if has_cudnn else "",
        nccl=dotted_version(nccl if isinstance(nccl, int) else nccl[:3]),
    )


def load_libraries() -> LoadResult:
    built = build_info()
    # Older builds bundle the runtime that compiled them, and CUDA 11's does not tell its version.
    files = [path for path in mapped_files() if "/torch/lib/libcudart-" not in path]
    versions = {CUDART: built.cuda, CUDNN: built.cudnn, NCCL: built.nccl}
    # The import succeeded, so a library that it was compiled with and did not load is linked in.
    inside = {kind: v for kind, v in versions.items() if v and not library_files(files, kind)}
    return LoadResult(files, linked_in=inside)


def round_trip(array: Any) -> Any:
    import torch

    return torch.from_numpy(array).clone().numpy()


def product(gpu: int | None) -> Any:
    matrix = _tensor(workload.MATRIX, gpu)
    return _to_list(matrix @ matrix, gpu)


def convolution(gpu: int | None) -> Any:
    import torch

    image = _tensor([[workload.MATRIX]], gpu)
    weights = _tensor([[workload.FILTER]], gpu)
    if gpu is not None and not torch.backends.cudnn.is_acceptable(image):
        raise StepError("PyTorch would not use cuDNN for it")
    return _to_list(torch.nn.functional.conv2d(image, weights), gpu)


def all_reduce(shares: list[list[float]]) -> Any:
    import torch

    tensors = [_tensor(share, gpu) for gpu, share in enumerate(shares)]
    torch.cuda.nccl.all_reduce(tensors)
    return [_to_list(tensor, gpu) for gpu, tensor in enumerate(tensors)]


def check_gpu() -> str:
    import torch

    torch.cuda.init()  # unlike `is_available`, it says why not
    if not torch.cuda.is_available():
        raise StepError("torch.cuda.is_available() is False")
    return f"torch.cuda.is_available(), with cuDNN {dotted_version(torch.backends.cudnn.version())}"


def _try_torch_compile() -> str:
    import torch

    if not hasattr(torch, "compile"):
        raise NotApplicableError(f"torch {torch.__version__} has no torch.compile")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # one kernel needs no pool of workers
    try:
        compiled = torch.compile(lambda x: x * x + 1)
    except RuntimeError as error:
        if _CANNOT_COMPILE.search(str(error)):
            raise NotApplicableError(str(error)) from error
        raise
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise StepError(f"there is no C++ compiler: {compiler} is not on the PATH")
    _skip_inductor_warm_up()
    row = workload.MATRIX[0]
    workload.expect(compiled(_tensor(row, None)).tolist(), [x * x + 1 for x in row])
    return f"a function compiled with {compiler} gave the right result on the CPU"


def _skip_inductor_warm_up() -> None:
    """Turn off probing of vector instruction sets and precompiled headers, the slowest parts."""
    try:
        from torch._inductor import config
    except ImportError:
        return
    for owner, setting in ((config.cpp, "vec_isa_ok"), (config, "cpp_cache_precompile_headers")):
        if hasattr(owner, setting):
            setattr(owner, setting, False)


def _tensor(values: Any, gpu: int | None) -> Any:
    import torch

    return torch.tensor(values, device="cpu" if gpu is None else f"cuda:{gpu}")


def _to_list(tensor: Any, gpu: int | None) -> Any:
    workload.expect_device(tensor.is_cuda, gpu)
    return tensor.tolist()


EXTRA_STEPS = {"torch.compile": _try_torch_compile}  # last, because it needs the function
