"""TensorFlow. Each release has one build, on PyPI.

Its `and-cuda` extra is read, not asked for: in 2.14 and 2.15.0 it also names TensorRT packages
that cannot be installed, and before 2.14 there is none.
"""

from collections.abc import Mapping
from typing import ClassVar

from imagebuild.frameworks.framework import Framework, VersionStamp
from imagebuild.model.cell import Platform

_HEADERS = "tensorflow/include/third_party/gpus"


class TensorFlow(Framework):
    """TensorFlow, whose NVIDIA libraries imagebuild adds."""

    name = "tensorflow"
    title = "TensorFlow"
    aliases = ("tf", "tensorflowandcuda")
    project = "tensorflow"
    oldest = "2.12"
    platforms = (Platform.AMD64,)
    native_folder = "tensorflow"
    components = (
        *("cublas", "cufft", "curand", "cusolver", "cusparse"),
        *("cuda-cupti", "cuda-nvcc", "cuda-nvrtc", "cuda-runtime"),
    )
    extras = ("and-cuda",)
    cpu_twins = r"tensorflow-(cpu(-aws)?|gpu|aarch64|rocm)|tf-nightly(-cpu)?|intel-tensorflow"
    stamps: ClassVar[Mapping[str, VersionStamp]] = {
        "cuda": VersionStamp(f"{_HEADERS}/cuda/cuda_config.h", r'TF_CUDA_VERSION "([\d.]+)"'),
        "cudnn": VersionStamp(
            f"{_HEADERS}/cudnn/*cudnn_version.h", r"CUDNN_MAJOR (\d+)\s+#define CUDNN_MINOR (\d+)"
        ),
    }
