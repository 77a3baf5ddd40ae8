"""A made-up torch 2.8.0 and its NVIDIA wheels: the real names, versions and pins, in 60 KB.

The libraries are real ELF files that link to each other as the real ones do, and answer the
version calls. The Python package, `fake_torch_package.py`, has only what verification uses.
"""

import random
import tempfile
from pathlib import Path

from tests.support.native import compile_library, fatbin
from tests.support.wheels import make_wheel

VERSION = "2.8.0"
SASS = ("70", "75", "80", "86", "90", "100", "120")
# The middle of each wheel's name, to its version and its libraries.
PINNED = {
    "cublas": ("12.8.4.1", "libcublas.so.12"),
    "cuda-cupti": ("12.8.90", "libcupti.so.12"),
    "cuda-nvrtc": ("12.8.93", "libnvrtc.so.12"),
    "cuda-runtime": ("12.8.90", "libcudart.so.12"),
    "cudnn": ("9.10.2.21", "libcudnn.so.9"),
    "cufft": ("11.3.3.83", "libcufft.so.11"),
    "cufile": ("1.13.1.3", "libcufile.so.0"),
    "curand": ("10.3.9.90", "libcurand.so.10"),
    "cusolver": ("11.7.3.90", "libcusolver.so.11"),
    "cusparse": ("12.5.8.93", "libcusparse.so.12"),
    "cusparselt": ("0.7.1", "libcusparseLt.so.0"),
    "nccl": ("2.27.3", "libnccl.so.2"),
    "nvjitlink": ("12.8.93", "libnvJitLink.so.12"),
    "nvtx": ("12.8.90", "libnvToolsExt.so.1"),
}
NEWER = (("cudnn", "9.12.0.46"), ("nccl", "2.28.9"))
PACKAGE = Path(__file__).with_name("fake_torch_package.py")

_KERNELS = "int ncclCommWindowRegister(void); int start(void) { return ncclCommWindowRegister(); }"


def write_stack(folder, pythons=("3.12", "3.11"), padding=0):
    """Write the wheels into `folder`, and return their paths. NumPy is not among them.

    `padding` adds that many bytes, which do not compress, to cuBLAS, cuDNN and NCCL.
    """
    wheels = []
    with tempfile.TemporaryDirectory() as scratch:
        site = Path(scratch)
        releases = [*NEWER, *((name, version) for name, (version, _) in PINNED.items())]
        for name, version in releases:
            library = write_nvidia_library(site / library_path(name), name, version)
            home = Path(library_path(name)).parents[1]
            files = {library_path(name): library.read_bytes(), f"{home}/__init__.py": ""}
            if padding and name in ("cublas", "cudnn", "nccl"):
                files[f"{home}/padding"] = random.Random(version).randbytes(padding)
            tag = "py3-none-manylinux_2_27_x86_64"
            wheels.append(make_wheel(folder, f"nvidia-{name}-cu12", version, files, tag=tag))
        files = {
            "torch/__init__.py": PACKAGE.read_text(),
            "torch/version.py": version_file(),
            "torch/lib/libtorch_cuda.so": _write_kernels(site).read_bytes(),
        }
    marker = 'platform_system == "Linux" and platform_machine == "x86_64"'
    pins = [f"nvidia-{name}-cu12=={version}; {marker}" for name, (version, _) in PINNED.items()]
    for python in pythons:
        abi = "cp" + python.replace(".", "")
        tag = f"{abi}-{abi}-manylinux_2_28_x86_64"
        wheels.append(make_wheel(folder, "torch", VERSION, files, requires=pins, tag=tag))
    return wheels


def version_file(cuda="12.8", numpy=2):
    """`cuda=None` makes it a CPU build. `numpy` is the major that it was compiled against."""
    variant = "cu" + cuda.replace(".", "") if cuda else "cpu"
    return f"__version__ = '{VERSION}+{variant}'\ncuda = {cuda!r}\nnumpy = {numpy}\n"


def library_path(name):
    """Relative to site-packages. cuSPARSELt is outside `nvidia`, as it was before 0.7."""
    folder = name if name == "cusparselt" else f"nvidia/{name.replace('-', '_')}"
    return f"{folder}/lib/{PINNED[name][1]}"


def write_nvidia_library(path, name, version):
    major, minor, patch = map(int, version.split(".")[:3])
    scale = 1000 if name == "cudnn" and major < 9 else 10000
    number = major * scale + minor * 100 + patch
    source = {
        "cuda-runtime": (
            f"int cudaRuntimeGetVersion(int *v) {{ *v = {major * 1000 + minor * 10}; return 0; }}"
        ),
        "cudnn": f"unsigned long cudnnGetVersion(void) {{ return {number}; }}",
        "nccl": f"int ncclGetVersion(int *v) {{ *v = {number}; return 0; }}",
    }.get(name, "")
    if name == "nccl" and minor >= 27:
        source += "int ncclCommWindowRegister(void) { return 0; }"
    return compile_library(path, source)


def _write_kernels(site):
    paths = [Path(library_path(name)) for name in PINNED]
    return compile_library(
        site / "torch/lib/libtorch_cuda.so",
        _KERNELS,
        needs=[site / path for path in paths],
        runpath=[f"$ORIGIN/../../{path.parent}" for path in paths],
        gpu_code=fatbin(SASS) * 5 + fatbin(["89", "90a"]),
    )
