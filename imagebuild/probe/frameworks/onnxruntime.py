"""ONNX Runtime. A session opens the CUDA provider, and goes on with the CPU if it cannot."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import Any, Callable

from .. import sums
from ..driver import has_driver
from ..facts import CUDNN, Build
from ..libraries import Loaded, mapped_files, of_kind, open_by_name
from ..onnx_model import one_node_model
from ..steps import NeedsDriverError, NotApplicableError, StepError

KERNEL_LIBRARIES = ("onnxruntime/capi/libonnxruntime_providers_cuda.so",)
NATIVE_FOLDERS = ("onnxruntime",)
OPTIONAL_LIBRARIES = ("libonnxruntime_providers_tensorrt.so", "libonnxruntime_providers_nv_*.so")
EXTRA_STEPS: dict[str, Callable[[], str]] = {}

_CUDA = "CUDAExecutionProvider"


def build() -> Build:
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        return Build(onnxruntime.__version__, cuda=None)
    files = Path(onnxruntime.__file__).parent.glob("capi/*_info.py")
    cuda = re.search(r"cuda_version = .([\d.]+)", "".join(file.read_text() for file in files))
    return Build(onnxruntime.__version__, cuda=cuda[1] if cuda else "")


def load_libraries() -> Loaded:
    if not has_driver():  # some releases link to it, and others crash without it
        raise NeedsDriverError
    try:
        _session("Identity", 1, gpu=0)
    except Exception:  # with no GPU it fails, after it has loaded the provider
        traceback.print_exc()
    # Newer releases open cuDNN only at the first operator that uses it.
    if any(path.endswith(KERNEL_LIBRARIES) for path in mapped_files()):
        open_by_name(kind for kind in [CUDNN] if not of_kind(mapped_files(), kind))
    return Loaded(mapped_files())


def round_trip(array: Any) -> Any:
    return _run("Identity", [array], None)


def product(gpu: int | None) -> Any:
    return _run("MatMul", [sums.MATRIX, sums.MATRIX], gpu).tolist()


def convolution(gpu: int | None) -> Any:
    return _run("Conv", [[[sums.MATRIX]], [[sums.FILTER]]], gpu).tolist()


def all_reduce(shares: list[list[float]]) -> Any:
    raise NotApplicableError("ONNX Runtime uses no NCCL")


def own_check() -> str:
    _session("MatMul", 2, gpu=0)
    return f"a session runs on {_CUDA}"


def _session(operator: str, inputs: int, gpu: int | None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        providers = [(_CUDA, {"device_id": gpu})]
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = one_node_model(operator, inputs)
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)
    session.disable_fallback()  # older releases know no such argument
    if gpu is not None and _CUDA not in session.get_providers():
        raise StepError(f"it fell back to the CPU: the session has no {_CUDA}")
    return session


def _run(operator: str, inputs: list[Any], gpu: int | None) -> Any:
    import numpy

    session = _session(operator, len(inputs), gpu)
    arrays = (numpy.array(values, dtype="float32") for values in inputs)
    return session.run(None, {slot.name: a for slot, a in zip(session.get_inputs(), arrays)})[0]
