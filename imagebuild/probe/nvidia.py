"""The names of NVIDIA's wheels, and of the libraries in them and in the driver."""

from __future__ import annotations

import re

# CUDA's own components lost their `-cu12` suffix in CUDA 13. These kept it.
SEPARATE = ("cudnn", "nccl", "cusparselt", "nvshmem")
COMPONENTS = (
    *("cublas", "cufft", "cufile", "curand", "cusolver", "cusparse", "npp", "nvjpeg", "nvtx"),
    *("cuda-cccl", "cuda-crt", "cuda-culibos", "cuda-cupti", "cuda-nvcc", "cuda-nvrtc"),
    *("cuda-profiler-api", "cuda-runtime", "nvfatbin", "nvjitlink", "nvptxcompiler", "nvvm"),
)
_WHEEL = re.compile(r"nvidia-(.+?)(?:-cu\d\d)?")
_SONAME = re.compile(r"lib(\w+)\.so\.(\d+)(?:\.\d+)*")
# The start of a soname, to the library's wheel. The first that fits counts.
_STEMS = {
    "cudart": "cuda-runtime",
    "cupti": "cuda-cupti",
    "nvrtc": "cuda-nvrtc",
    "nvToolsExt": "nvtx",
    "nvJitLink": "nvjitlink",
    "cusparseLt": "cusparselt",
    **{name: name for name in ("cublas", "cudnn", "cufft", "cufile", "curand", "cusolver")},
    **{name: name for name in ("cusparse", "nccl", "npp", "nvfatbin", "nvjpeg", "nvshmem")},
}
# The number in their sonames is CUDA's major. The others count by themselves.
_NUMBERED_AS_CUDA = ("cuda-runtime", "cublas", "cuda-nvrtc", "cuda-cupti", "nvjitlink", "npp")
_DRIVER = re.compile(r"lib(cuda|nvcuvid|nvoptix|nvidia-[\w-]+)\.so(\.\d+)*")


def library_of(name: str) -> str | None:
    """Return the NVIDIA library that a wheel of this name holds, or None for any other wheel."""
    match = _WHEEL.fullmatch(name)
    if match and match[1] in (*SEPARATE, *COMPONENTS):
        return match[1]
    return None


def library_with(soname: str) -> str | None:
    """Return the NVIDIA library whose wheel has this file: `cuda-runtime` for libcudart.so.12."""
    match = _SONAME.fullmatch(soname)
    if match is None or match[1].endswith("2k"):  # nvJPEG2000 is no part of CUDA
        return None
    return next((library for stem, library in _STEMS.items() if match[1].startswith(stem)), None)


def cuda_major_of(soname: str) -> int | None:
    """Return the CUDA major that a soname belongs to, or None if its name does not tell."""
    match = _SONAME.fullmatch(soname)
    if match and library_with(soname) in _NUMBERED_AS_CUDA:
        return int(match[2])
    return None


def is_driver_library(soname: str) -> bool:
    """Return True for a library that the container runtime brings from the host."""
    return _DRIVER.fullmatch(soname) is not None
