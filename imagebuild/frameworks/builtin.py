"""The frameworks: how each is packaged, and what it needs beside it."""

from imagebuild.frameworks.framework import Build, Framework, Packaging, Stamp, library_name
from imagebuild.model.stack import NO_FRAMEWORK, Platform
from imagebuild.model.versions import numbers

_TF_HEADERS = "tensorflow/include/third_party/gpus"

# These releases of JAX changed only the Python package, and kept the earlier plugin.
_JAX_PLUGINS = {"0.4.37": "0.4.36", "0.5.2": "0.5.1"}


class Torch(Framework):
    """PyTorch. One CUDA variant of each release is on PyPI, and the others on PyTorch's index."""

    name = "torch"
    title = "PyTorch"
    aliases = ("pytorch", "pt")
    project = "torch"
    parts = ("triton", "pytorch-triton")
    oldest = "1.13"
    native_folder = "torch/lib"
    companions = ("torchvision", "torchaudio", "torchcodec")
    stamps = (
        Stamp("cuda", "torch/version.py", r"(?m)^cuda\b.*= '([\d.]+)'"),
        Stamp("cudnn", "torch/include/caffe2/core/macros.h", r'"CUDNN_VERSION", "([\d.]+)"'),
    )
    vendor = "pytorch"
    vendor_index = "https://download.pytorch.org/whl/cu{}"
    commands = ("torchrun",)
    precedence = 3
    variables_for = (("keras", "KERAS_BACKEND", "torch"),)

    def libraries(self, build: Build) -> dict[str, str]:
        return {}  # every build either pins its libraries or holds them

    def vendor_version(self, version: str, cuda: str) -> str:
        return f"{version}+cu{cuda.replace('.', '')}"


class TensorFlow(Framework):
    """TensorFlow. Each release has one build, on PyPI.

    Its `and-cuda` extra is read, not asked for: in 2.14 and 2.15.0 it also names TensorRT packages
    that cannot be installed, and before 2.14 there is none.
    """

    name = "tensorflow"
    title = "TensorFlow"
    aliases = ("tf", "tensorflowandcuda")
    project = "tensorflow"
    rivals = ("tensorflow-cpu", "tf-nightly")
    oldest = "2.12"
    platforms = (Platform.AMD64,)
    native_folder = "tensorflow"
    components = (
        *("cublas", "cufft", "curand", "cusolver", "cusparse"),
        *("cuda-cupti", "cuda-nvcc", "cuda-nvrtc", "cuda-runtime"),
    )
    extras = ("and-cuda",)
    stamps = (
        Stamp("cuda", f"{_TF_HEADERS}/cuda/cuda_config.h", r'TF_CUDA_VERSION "([\d.]+)"'),
        Stamp(
            "cudnn",
            f"{_TF_HEADERS}/cudnn/*cudnn_version.h",
            r"CUDNN_MAJOR (\d+)\s+#define CUDNN_MINOR (\d+)",
        ),
    )


class Jax(Framework):
    """JAX. `jax` and `jaxlib` are for the CPU; a plugin for each CUDA major holds the GPU code."""

    name = "jax"
    title = "JAX"
    aliases = ("jaxlib", "jaxcuda", "jaxcuda12", "jaxcuda13")
    project = "jax"
    parts = ("jaxlib", "jax-cuda*")
    oldest = "0.4.25"
    native_folder = "jaxlib"
    components = ("cuda-nvrtc",)  # cuDNN compiles kernels with it; older releases leave it out
    old_index = "https://storage.googleapis.com/jax-releases/"
    declares_cuda_minor = False
    precedence = 2  # its projects often have TensorFlow too, to read data
    variables_for = (("keras", "KERAS_BACKEND", "jax"),)

    def distributions(self, build: Build) -> tuple[str, ...]:
        plugin = f"jax-cuda{numbers(build.cuda)[0]}"
        return ("jax", "jaxlib", f"{plugin}-plugin", f"{plugin}-pjrt")

    def own_requirements(self, build: Build) -> tuple[str, ...]:
        """List each wheel, since the extras of old releases name wheels that PyPI lacks."""
        version = _JAX_PLUGINS.get(build.version, build.version)
        _, *native = self.distributions(build)
        return (f"jax=={build.version}", *(f"{name}=={version}" for name in native))

    def packagings(self, version: str) -> tuple[Packaging, ...]:
        packagings = []
        for major in (11, 12, 13):
            packagings.append(
                Packaging(
                    f"jax-cuda{major}-plugin",
                    _JAX_PLUGINS.get(version, version),
                    extras=("with-cuda", "cuda11-pip" if major == 11 else f"cuda{major}"),
                    kernels=f"jax-cuda{major}-pjrt",
                )
            )
        return tuple(packagings)


class Paddle(Framework):
    """PaddlePaddle. PyPI has one build of each 2.x release; Paddle's index has the rest and 3.x."""

    name = "paddle"
    title = "PaddlePaddle"
    aliases = ("paddlepaddle",)
    project = "paddlepaddle-gpu"
    rivals = ("paddlepaddle",)
    oldest = "2.3"
    platforms = (Platform.AMD64,)
    native_folder = "paddle/libs"
    components = (
        *("cublas", "cufft", "curand", "cusolver", "cusparse", "nvtx"),
        *("cuda-cupti", "cuda-nvrtc", "cuda-runtime"),
    )
    stamps = (
        Stamp("cuda", "paddle/version/__init__.py", r"(?m)^cuda_version\s*= '([\d.]+)'"),
        Stamp("cudnn", "paddle/version/__init__.py", r"(?m)^cudnn_version\s*= '([\d.]+)'"),
    )
    vendor = "paddle"
    vendor_index = "https://www.paddlepaddle.org.cn/packages/stable/cu{}/"

    def libraries(self, build: Build) -> dict[str, str]:
        return {} if numbers(build.version) >= (3,) else super().libraries(build)  # 3.x pins

    def vendor_version(self, version: str, cuda: str) -> str:
        if numbers(version) >= (3,):
            return version
        return f"{version}.post{cuda.replace('.', '')}"


class OnnxRuntime(Framework):
    """ONNX Runtime. PyPI has the build for one CUDA major; Microsoft's feeds have the others.

    The feeds use PyPI's version numbers, so only the index tells the builds apart.
    """

    name = "onnxruntime"
    title = "ONNX Runtime"
    aliases = ("ort",)
    project = "onnxruntime-gpu"
    rivals = ("onnxruntime",)
    oldest = "1.16"
    native_folder = "onnxruntime/capi"
    components = ("cublas", "cufft", "curand", "cuda-nvrtc", "cuda-runtime")
    uses_nccl = False
    precedence = 0
    extras = ("cuda", "cudnn")
    stamps = (Stamp("cuda", "onnxruntime/capi/*_info.py", r"(?m)^cuda_version = '([\d.]+)'"),)
    vendor = "onnxruntime"
    vendor_index = (
        "https://aiinfra.pkgs.visualstudio.com/PublicPackages/_packaging"
        "/onnxruntime-cuda-{}/pypi/simple/"
    )

    def vendor_source(self, cuda: str) -> str:
        return f"{self.vendor}-cu{numbers(cuda)[0]}"


class NoFramework(Framework):
    """CUDA, cuDNN, NCCL and Python alone. Its one release has no number, and fits every CUDA."""

    name = NO_FRAMEWORK
    title = "No framework"
    aliases = ("cuda",)
    project = ""
    oldest = ""
    native_folder = "nvidia"
    components = (
        *("cublas", "cufft", "curand", "cusolver", "cusparse", "nvtx"),
        *("cuda-cupti", "cuda-nvrtc", "cuda-runtime"),
    )

    def distributions(self, build: Build) -> tuple[str, ...]:
        return ()

    def requirements(self, build: Build) -> tuple[str, ...]:
        libraries = (*self.components, "cudnn", "nccl")
        return tuple(sorted(library_name(library, build.cuda) for library in libraries))
