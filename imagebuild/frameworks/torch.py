"""PyTorch. One CUDA variant of each release is on PyPI, and the others on PyTorch's index."""

from collections.abc import Mapping
from typing import ClassVar

from imagebuild.frameworks.framework import Build, Framework, VersionStamp


class Torch(Framework):
    """PyTorch, whose builds bring their own NVIDIA libraries."""

    name = "torch"
    title = "PyTorch"
    aliases = ("pytorch", "pt")
    project = "torch"
    oldest = "1.13"
    native_folder = "torch/lib"
    companions = ("torchvision", "torchaudio", "torchcodec")
    stamps: ClassVar[Mapping[str, VersionStamp]] = {
        "cuda": VersionStamp("torch/version.py", r"(?m)^cuda\b.*= '([\d.]+)'"),
        "cudnn": VersionStamp("torch/include/caffe2/core/macros.h", r'"CUDNN_VERSION", "([\d.]+)"'),
    }
    vendor = "pytorch"
    vendor_index = "https://download.pytorch.org/whl/cu{}"
    commands = ("torchrun",)

    def libraries(self, build: Build) -> dict[str, str]:
        return {}  # every build either pins its libraries or holds them

    def vendor_version(self, version: str, cuda: str) -> str:
        return f"{version}+cu{cuda.replace('.', '')}"
