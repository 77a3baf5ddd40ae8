"""PaddlePaddle. PyPI has one build of each 2.x release; Paddle's index has the rest, and 3.x."""

from collections.abc import Mapping
from typing import ClassVar

from imagebuild.frameworks.framework import Build, Framework, VersionStamp
from imagebuild.model.cell import Platform
from imagebuild.model.versions import numbers


class Paddle(Framework):
    """PaddlePaddle, which pins its own NVIDIA libraries from 3.0 on."""

    name = "paddle"
    title = "PaddlePaddle"
    aliases = ("paddlepaddle",)
    project = "paddlepaddle-gpu"
    oldest = "2.3"
    platforms = (Platform.AMD64,)
    native_folder = "paddle/libs"
    system_packages: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "apt": ("libgomp1",),
        "dnf": ("libgomp",),
    }
    components = (
        *("cublas", "cufft", "curand", "cusolver", "cusparse", "nvtx"),
        *("cuda-cupti", "cuda-nvrtc", "cuda-runtime"),
    )
    stamps: ClassVar[Mapping[str, VersionStamp]] = {
        "cuda": VersionStamp("paddle/version/__init__.py", r"(?m)^cuda_version\s*= '([\d.]+)'"),
        "cudnn": VersionStamp("paddle/version/__init__.py", r"(?m)^cudnn_version\s*= '([\d.]+)'"),
    }
    vendor = "paddle"
    vendor_index = "https://www.paddlepaddle.org.cn/packages/stable/cu{}/"
    cpu_twins = r"paddlepaddle"

    def libraries(self, build: Build) -> dict[str, str]:
        return {} if _pins_libraries(build.version) else super().libraries(build)

    def vendor_version(self, version: str, cuda: str) -> str:
        return version if _pins_libraries(version) else f"{version}.post{cuda.replace('.', '')}"


def _pins_libraries(version: str) -> bool:
    return numbers(version) >= (3,)
