"""ONNX Runtime. PyPI has the build for one CUDA major; Microsoft's feeds have the others.

The feeds use PyPI's version numbers, so only the index tells the builds apart.
"""

from collections.abc import Mapping
from typing import ClassVar

from imagebuild.frameworks.framework import Framework, VersionStamp
from imagebuild.model.versions import numbers


class OnnxRuntime(Framework):
    """ONNX Runtime, which has one build for each CUDA major."""

    name = "onnxruntime"
    title = "ONNX Runtime"
    aliases = ("ort",)
    project = "onnxruntime-gpu"
    oldest = "1.16"
    native_folder = "onnxruntime/capi"
    components = ("cublas", "cufft", "curand", "cuda-nvrtc", "cuda-runtime")
    uses_nccl = False
    extras = ("cuda", "cudnn")
    stamps: ClassVar[Mapping[str, VersionStamp]] = {
        "cuda": VersionStamp("onnxruntime/capi/*_info.py", r"(?m)^cuda_version = '([\d.]+)'"),
    }
    vendor = "onnxruntime"
    vendor_index = (
        "https://aiinfra.pkgs.visualstudio.com/PublicPackages/_packaging"
        "/onnxruntime-cuda-{}/pypi/simple/"
    )
    cpu_twins = r"onnxruntime(-(openvino|qnn|rocm|training(-cpu)?))?|ort-nightly(-gpu)?"

    def vendor_source(self, cuda: str) -> str:
        return f"{self.vendor}-cu{numbers(cuda)[0]}"
