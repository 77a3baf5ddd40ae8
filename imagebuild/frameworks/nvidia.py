"""How NVIDIA names the wheels of its libraries."""

import re
from typing import Final

from imagebuild.model.versions import numbers

# CUDA's own components lost their `-cu12` suffix in CUDA 13. These kept it.
SEPARATE: Final = ("cudnn", "nccl", "cusparselt", "nvshmem")
COMPONENTS: Final = (
    *("cublas", "cufft", "cufile", "curand", "cusolver", "cusparse", "npp", "nvjpeg", "nvtx"),
    *("cuda-cccl", "cuda-crt", "cuda-culibos", "cuda-cupti", "cuda-nvcc", "cuda-nvrtc"),
    *("cuda-profiler-api", "cuda-runtime", "nvfatbin", "nvjitlink", "nvptxcompiler", "nvvm"),
)

HEADERS_ONLY: Final = ("cuda-profiler-api",)  # only images that compile CUDA code get these
_NAME = re.compile(r"nvidia-(.+?)(?:-cu\d\d)?")


def library_name(library: str, cuda: str) -> str:
    """Return the name of a library's wheel: `cudnn` on CUDA 12.8 is `nvidia-cudnn-cu12`."""
    major = numbers(cuda)[0]
    suffix = f"-cu{major}" if major < 13 or library in SEPARATE else ""
    return f"nvidia-{library}{suffix}"


def library_of(name: str) -> str | None:
    """Return the NVIDIA library that a wheel of this name holds, or None for any other wheel."""
    match = _NAME.fullmatch(name)
    return match[1] if match and match[1] in (*SEPARATE, *COMPONENTS) else None
