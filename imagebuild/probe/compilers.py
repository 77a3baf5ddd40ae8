"""Compiles GPU kernels without a GPU, with each compiler that frameworks use at run time."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable, Sequence

from . import facts, workload
from .driver import has_driver, run_kernel
from .libraries import find_library
from .steps import HostChannel, NotApplicableError, StepError, run_forked

_BASELINE = "80"  # every CUDA from 11.0 on compiles for it
_INVALID_OPTION = 5  # of nvrtcResult
_PTX_INPUT = 2  # of nvJitLinkInputType
_CUDA_SOURCE = 'extern "C" __global__ void square(float *x) { x[threadIdx.x] *= x[threadIdx.x]; }'
# `erf` comes from libdevice, which the compiler has to find and link.
_TRITON_SOURCE = """
import triton
import triton.language as tl
try:
    from triton.language.extra import libdevice
except ImportError:
    libdevice = getattr(tl, "math", None) or tl.libdevice

@triton.jit
def kernel(x):
    places = x + tl.arange(0, 16)
    tl.store(places, libdevice.erf(tl.load(places)))
"""
# XLA's description of a card. Only the compute capability changes what can be compiled.
_XLA_TARGET = """
gpu_device_info {
  cuda_compute_capability { major: %s minor: %s }
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1024
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 65536 shared_memory_per_core: 65536
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 16 fpus_per_core: 64 clock_rate_ghz: 1
  memory_bandwidth: 1000000000000 l2_cache_size: 4194304 device_memory_size: 8589934592
}
platform_name: "CUDA"
dnn_version_info { major: 9 }
device_description_str: "target"
"""
# Each makes cuDNN open one of its sub-libraries. The first four are cuDNN 9's.
_CUDNN_PARTS = ("Graph", "Ops", "Cnn", "Adv", "OpsInfer", "CnnInfer", "AdvInfer", "CnnTrain")
_Compiler = Callable[[str], object]  # given a target such as `90`


def compiler_steps(channel: HostChannel, targets: Sequence[str]) -> dict[str, Callable[[], str]]:
    """Return a step for each compiler that is installed, and one for cuDNN, by name."""

    def compile_all(name: str, compile_for: _Compiler) -> str:
        refused = {}
        for target in targets:
            try:
                run_forked(partial(compile_for, target))  # LLVM aborts on an unknown target
            except StepError as error:
                refused[target] = str(error)
        done = [target for target in targets if target not in refused]
        if not done:  # this tells a compiler that is broken from one that is too old
            compile_for(_BASELINE)
        channel.send(refused={name: refused})
        return f"compiled a kernel for {', '.join(f'sm_{t}' for t in done or [_BASELINE])}"

    def triton() -> str:
        return f"{compile_all(facts.TRITON, _triton_compiler())}, {_build_triton_launcher()}"

    steps: dict[str, Callable[[], str]] = {}
    if find_spec("triton"):
        steps[facts.TRITON] = triton
    if find_spec("jax_plugins"):
        steps[facts.XLA] = lambda: compile_all(facts.XLA, _xla_compiler())
    if _exports("nvrtc", "nvrtcGetCUBIN"):
        steps[facts.NVRTC] = lambda: compile_all(facts.NVRTC, _Nvrtc().compile_and_link)
    if _exports(facts.CUDNN, *(f"cudnn{part}VersionCheck" for part in _CUDNN_PARTS)):
        steps[facts.CUDNN_PARTS] = _load_cudnn_parts
    return steps


def _exports(library: str, *functions: str) -> bool:
    """Return True if a library has one of these functions. One that cannot load is tested too."""

    def look() -> bool:
        loaded = ctypes.CDLL(path)
        return any(hasattr(loaded, function) for function in functions)

    path = find_library(library)
    try:
        return path is not None and run_forked(look)
    except StepError:
        return True


def run_compiled_kernel(target: str) -> str:
    """Compile a kernel with NVRTC, run it on the first visible GPU, and check its result."""
    try:
        code = _Nvrtc().compile(_CUDA_SOURCE, [f"--gpu-architecture=sm_{target}"], "CUBIN")
    except _UnknownTargetError as refusal:
        raise NotApplicableError(str(refusal)) from refusal
    row = workload.MATRIX[0]
    workload.expect(run_kernel(code, b"square", row), [x * x for x in row])
    return "a kernel that NVRTC compiled gave the right result"


class _UnknownTargetError(StepError):
    """NVRTC is older or newer than the GPU that it was asked to compile for."""


class _Nvrtc:
    """NVIDIA's run-time compiler, and the linker that goes with it from CUDA 12 on."""

    def __init__(self) -> None:
        path = find_library("nvrtc")
        self._library = ctypes.CDLL(path)
        if path is None or not hasattr(self._library, "nvrtcGetCUBIN"):
            raise NotApplicableError("there is no NVRTC that makes machine code")

    def compile_and_link(self, target: str) -> None:
        """Compile a kernel with one of CUDA's headers to PTX, and link that to machine code."""
        runtime = find_library(facts.CUDART)
        headers = Path(runtime or "/", "../../include").resolve()
        has_header = (headers / "cuda_fp16.h").exists()
        source = _CUDA_SOURCE
        if has_header:
            source = "#include <cuda_fp16.h>\n" + source
        options = [f"--gpu-architecture=sm_{target}", f"-I{headers}"]
        ptx = self.compile(source, options, "PTX")
        linker = find_library("nvJitLink")
        try:
            if linker:
                _link(ctypes.CDLL(linker), ptx, target)
        except StepError as error:
            # The first releases link only where the driver starts. NVRTC then does it all.
            if not re.search("cuInit|libcuda|dlopen", str(error)):
                raise
            self.compile(source, options, "CUBIN")

    def compile(self, source: str, options: list[str], output: str) -> bytes:
        """Return the `PTX` or the `CUBIN` of CUDA source."""
        nvrtc = self._library
        program = ctypes.c_void_p()
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"k.cu", 0, None, None)
        status = nvrtc.nvrtcCompileProgram(program, len(options), _c_strings(options))
        if status:
            log = _read_result(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            kind = _UnknownTargetError if status == _INVALID_OPTION else StepError
            raise kind(log.rstrip(b"\0").decode(errors="replace").strip() or f"error {status}")
        return _read_result(nvrtc[f"nvrtcGet{output}Size"], nvrtc[f"nvrtcGet{output}"], program)


def _link(library: ctypes.CDLL, ptx: bytes, target: str) -> None:
    def function(name: str) -> Any:
        # Until CUDA 12.3, only names with a version are exported.
        names = (f"nvJitLink{name}", f"__nvJitLink{name}_12_0")
        return next(library[each] for each in names if hasattr(library, each))

    handle = ctypes.c_void_p()
    status = function("Create")(ctypes.byref(handle), 1, _c_strings([f"-arch=sm_{target}"]))
    status = status or function("AddData")(handle, _PTX_INPUT, ptx, ctypes.c_size_t(len(ptx)), b"k")
    status = status or function("Complete")(handle)
    if status:
        log = _read_result(function("GetErrorLogSize"), function("GetErrorLog"), handle)
        said = log.rstrip(b"\0").decode(errors="replace").strip()
        raise StepError(f"nvJitLink failed with error {status}: {said}")


def _read_result(get_size: Any, get: Any, handle: ctypes.c_void_p) -> bytes:
    size = ctypes.c_size_t()
    get_size(handle, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value or 1)
    get(handle, result)
    return result.raw


def _c_strings(texts: list[str]) -> Any:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def _triton_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", import_module("triton").__version__)[:2]))


def _triton_compiler() -> _Compiler:
    folder = tempfile.mkdtemp()
    os.environ["TRITON_CACHE_DIR"] = folder  # an earlier result would prove nothing
    triton = import_module("triton")
    version = _triton_version()
    if version < (2, 3):
        raise NotApplicableError(f"Triton {triton.__version__} compiles only where there is a GPU")
    _show_driver_to_triton()
    if version < (3, 0):  # it builds a launcher with each kernel, and asks the GPU's kind
        if not has_driver():
            raise NotApplicableError(f"Triton {triton.__version__} needs {facts.DRIVER_LIBRARY}")
        import_module("triton.runtime.driver").driver.binary_ext = "cubin"
    Path(folder, "imagebuild_kernel.py").write_text(_TRITON_SOURCE)  # Triton reads the source
    sys.path.append(folder)
    kernel = import_module("imagebuild_kernel").kernel

    def compile_for(target: str) -> None:
        card: Any = ("cuda", int(target))
        if version >= (3, 0):
            card = import_module("triton.backends.compiler").GPUTarget(*card, 32)
        signature = {"x" if version >= (3, 2) else 0: "*fp32"}
        triton.compile(triton.compiler.ASTSource(kernel, signature), target=card)

    return compile_for


def _show_driver_to_triton() -> None:
    """Point Triton at the lent driver's folder. Older releases ask only the loader's cache."""
    for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":"):
        if Path(folder, facts.DRIVER_LIBRARY).exists():
            os.environ.setdefault("TRITON_LIBCUDA_PATH", folder)


def _build_triton_launcher() -> str:
    """Build the C module with which Triton starts kernels. It needs gcc, Python.h and -lcuda."""
    if not has_driver():
        return f"but not its launcher, which needs {facts.DRIVER_LIBRARY}"
    is_new = _triton_version() >= (3, 0)
    import_module(
        "triton.backends.nvidia.driver" if is_new else "triton.runtime.driver"
    ).CudaUtils()
    return "and built its launcher"


def _xla_compiler() -> _Compiler:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # that check wants a device
    import jax
    from jax.experimental import topologies

    def device(target: str) -> Any:
        card = _XLA_TARGET % (target[:-1], target[-1])
        options = {"platform": "cuda", "target_config": card, "topology": "1x1x1"}
        return topologies.get_topology_desc(**options).devices[0]

    def compile_for(target: str) -> None:
        sharding = jax.sharding.SingleDeviceSharding(device(target))
        shape = jax.ShapeDtypeStruct((16,), "float32", sharding=sharding)
        try:
            jax.jit(jax.numpy.arcsinh).lower(shape).compile()  # it needs libdevice and ptxas
        except ValueError as error:
            # Having compiled, JAX 0.8 looks for the result's memory, which a described card lacks.
            if "Could not find memory addressable" not in str(error):
                raise

    try:
        run_forked(lambda: str(device(_BASELINE)))
    except StepError as error:
        if "No visible GPU devices" in str(error):
            message = f"JAX {jax.__version__} compiles only where there is a GPU"
            raise NotApplicableError(message) from error
    return compile_for


def _load_cudnn_parts() -> str:
    cudnn = ctypes.CDLL(find_library(facts.CUDNN))
    parts = [part for part in _CUDNN_PARTS if hasattr(cudnn, f"cudnn{part}VersionCheck")]
    for part in parts:
        status = cudnn[f"cudnn{part}VersionCheck"]()
        if status:
            raise StepError(f"cudnn{part}VersionCheck returned cuDNN's error {status}")
    return f"{len(parts)} sub-libraries load, and are of one version"
