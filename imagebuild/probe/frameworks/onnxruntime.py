"""ONNX Runtime. A session loads the CUDA provider, and falls back to the CPU if it cannot."""

from __future__ import annotations

import re
import traceback
from pathlib import Path
from typing import Any, Callable

from .. import workload
from ..driver import has_driver
from ..facts import CUDNN, BuildInfo
from ..libraries import LoadResult, library_files, mapped_files, open_by_name
from ..steps import NeedsDriverError, NotApplicableError, StepError

MODULE = "onnxruntime"
SYMBOLS = ""
KERNEL_LIBRARIES = ("onnxruntime/capi/libonnxruntime_providers_cuda.so",)
NATIVE_FOLDERS = ("onnxruntime",)
OPTIONAL_LIBRARIES = ("libonnxruntime_providers_tensorrt.so", "libonnxruntime_providers_nv_*.so")
EXTRA_STEPS: dict[str, Callable[[], str]] = {}
_CUDA = "CUDAExecutionProvider"
_IR_VERSION = 7
_OPSET = 13
_FLOAT = 1


def build_info() -> BuildInfo:
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        return BuildInfo(onnxruntime.__version__, cuda=None)
    files = Path(onnxruntime.__file__).parent.glob("capi/*_info.py")
    cuda = re.search(r"cuda_version = .([\d.]+)", "".join(file.read_text() for file in files))
    return BuildInfo(onnxruntime.__version__, cuda=cuda[1] if cuda else "")


def load_libraries() -> LoadResult:
    if not has_driver():  # some releases link to it, and others crash without it
        raise NeedsDriverError
    try:
        _session("Identity", 1, gpu=0)
    except Exception:  # with no GPU it fails, after it has loaded the provider
        traceback.print_exc()
    # Newer releases open cuDNN only at the first operator that uses it.
    if any(path.endswith(KERNEL_LIBRARIES) for path in mapped_files()):
        open_by_name(kind for kind in [CUDNN] if not library_files(mapped_files(), kind))
    return LoadResult(mapped_files())


def round_trip(array: Any) -> Any:
    return _run_operator("Identity", [array], None)


def product(gpu: int | None) -> Any:
    return _run_operator("MatMul", [workload.MATRIX, workload.MATRIX], gpu).tolist()


def convolution(gpu: int | None) -> Any:
    return _run_operator("Conv", [[[workload.MATRIX]], [[workload.FILTER]]], gpu).tolist()


def all_reduce(shares: list[list[float]]) -> Any:
    raise NotApplicableError("ONNX Runtime uses no NCCL")


def check_gpu() -> str:
    _session("MatMul", 2, gpu=0)
    return f"a session runs on {_CUDA}"


def _session(operator: str, inputs: int, gpu: int | None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        providers = [(_CUDA, {"device_id": gpu})]
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = _one_node_model(operator, inputs)
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=0)
    session.disable_fallback()  # older releases ignore `enable_fallback`
    if gpu is not None and _CUDA not in session.get_providers():
        raise StepError(f"it fell back to the CPU: the session has no {_CUDA}")
    return session


def _run_operator(operator: str, inputs: list[Any], gpu: int | None) -> Any:
    import numpy

    session = _session(operator, len(inputs), gpu)
    arrays = (numpy.array(values, dtype="float32") for values in inputs)
    return session.run(None, {slot.name: a for slot, a in zip(session.get_inputs(), arrays)})[0]


def _one_node_model(operator: str, inputs: int) -> bytes:
    """Encode a model of one operator on float tensors of any shape. Field numbers: onnx.proto."""
    names = [f"x{position}" for position in range(inputs)]
    node = _protobuf(*((1, name) for name in names), (2, "y"), (4, operator))
    graph = _protobuf(
        (1, node), (2, operator), *((11, _tensor(name)) for name in names), (12, _tensor("y"))
    )
    return _protobuf((1, _IR_VERSION), (7, graph), (8, _protobuf((2, _OPSET))))


def _tensor(name: str) -> bytes:
    return _protobuf((1, name), (2, _protobuf((1, _protobuf((1, _FLOAT))))))


def _protobuf(*fields: tuple[int, int | str | bytes]) -> bytes:
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += _varint(number << 3) + _varint(value)
        else:
            data = value.encode() if isinstance(value, str) else value
            encoded += _varint(number << 3 | 2) + _varint(len(data)) + data
    return encoded


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
