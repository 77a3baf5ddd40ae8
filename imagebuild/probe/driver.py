"""Calls NVIDIA's driver and NCCL through their C interfaces, without a framework."""

from __future__ import annotations

import contextlib
import ctypes
import re
import shutil
from pathlib import Path
from typing import Any, Callable

from .facts import DRIVER_LIBRARY, NCCL, DeviceInfo, DriverInfo
from .libraries import LoadResult, library_files
from .steps import NeedsDriverError, StepError, run_forked

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_FLOAT32, _SUM = 7, 0  # of ncclDataType_t and ncclRedOp_t
_ENOUGH_MEMORY = 1 << 30  # for a framework's context and its libraries' workspaces


def has_driver() -> bool:
    """Return True if the loader finds the user-mode driver, with or without a GPU behind it."""
    try:
        return run_forked(lambda: bool(ctypes.CDLL(DRIVER_LIBRARY)))
    except StepError:
        return False


def has_device() -> bool:
    """Return True if there is a GPU's device node, of Linux or of WSL2."""
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists()


def lacks_driver(error: str) -> bool:
    """Return True if an error comes from there being no user-mode driver."""
    return f"{DRIVER_LIBRARY}: cannot open" in error and not has_driver()


def needing_driver(step: Callable[[], str]) -> str:
    """Run a step that imports native code. Raise NeedsDriverError if it misses the driver."""
    try:
        return step()
    except Exception as error:
        if lacks_driver(str(error)):
            raise NeedsDriverError from error
        raise


def check_card() -> str:
    """Raise StepError unless the first visible GPU takes a context and has memory to spare."""
    cuda = DriverApi()
    free = ctypes.c_size_t()
    total = ctypes.c_size_t()
    DeviceBuffer(cuda, 0, [0.0])
    cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    if free.value < min(_ENOUGH_MEMORY, total.value // 2):
        raise StepError(f"only {free.value >> 20} of its {total.value >> 20} MiB are free")
    return f"{free.value >> 20} MiB are free"


def run_kernel(code: bytes, name: bytes, numbers: list[float]) -> list[float]:
    """Run a kernel on the first visible GPU, with a thread for each number, and return them."""
    cuda = DriverApi()
    module = ctypes.c_void_p()
    function = ctypes.c_void_p()
    buffer = DeviceBuffer(cuda, 0, numbers)
    cuda.call("cuModuleLoadData", ctypes.byref(module), code)
    cuda.call("cuModuleGetFunction", ctypes.byref(function), module, name)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer.memory))
    grid = (1, 1, 1)
    block = (len(numbers), 1, 1)
    cuda.call("cuLaunchKernel", function, *grid, *block, 0, None, parameters, None)
    return buffer.read()


def describe_driver() -> DriverInfo:
    """Return the driver's version and its GPUs, or the error that kept them from being listed."""
    offered = has_device() or shutil.which("nvidia-smi") is not None
    try:
        # A process that has started CUDA cannot fork one that uses it.
        return DriverInfo(offered, _kernel_driver_version(), run_forked(_list_devices))
    except StepError as error:
        return DriverInfo(offered, _kernel_driver_version(), error=str(error))


def nccl_all_reduce(loaded: LoadResult, shares: list[list[float]]) -> list[list[float]]:
    """Sum `shares`, one for each GPU, with the loaded NCCL, and return what each GPU then holds."""
    paths = library_files(loaded.files, NCCL)
    if not paths:
        raise StepError("the framework finds no libnccl.so.2")
    cuda = DriverApi()
    library = ctypes.CDLL(paths[0])
    library.ncclGetErrorString.restype = ctypes.c_char_p

    def nccl(function: str, *arguments: Any) -> None:
        status = getattr(library, function)(*arguments)
        if status != 0:
            raise StepError(f"{function} failed: {library.ncclGetErrorString(status).decode()}")

    ranks = [DeviceBuffer(cuda, index, share) for index, share in enumerate(shares)]
    communicators = (ctypes.c_void_p * len(ranks))()
    nccl("ncclCommInitAll", communicators, len(ranks), None)
    nccl("ncclGroupStart")
    for rank, communicator in zip(ranks, communicators):
        rank.select()
        count = ctypes.c_size_t(len(rank.numbers))
        handle = ctypes.c_void_p(communicator)
        nccl("ncclAllReduce", rank.memory, rank.memory, count, _FLOAT32, _SUM, handle, None)
    nccl("ncclGroupEnd")
    return [rank.read() for rank in ranks]


def _list_devices() -> list[DeviceInfo]:
    cuda = DriverApi()
    devices = []
    for index in range(cuda.query_int("cuDeviceGetCount")):
        device = cuda.query_int("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        cuda.call("cuDeviceGetName", name, len(name), device)
        major = cuda.query_int("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = cuda.query_int("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        devices.append(DeviceInfo(name.value.decode(errors="replace"), (major, minor)))
    return devices


def _kernel_driver_version() -> str:
    with contextlib.suppress(OSError):
        found = re.search(r" (\d{3}\.[\d.]+) ", Path("/proc/driver/nvidia/version").read_text())
        if found:
            return found[1]
    return ""


class DriverApi:
    """CUDA's driver API. A call that fails raises StepError with the driver's own message."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(DRIVER_LIBRARY)
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: Any) -> None:
        """Call one of the driver's functions by its name."""
        status = getattr(self._library, function)(*arguments)
        if status != 0:
            name = ctypes.c_char_p()
            text = ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            self._library.cuGetErrorString(status, ctypes.byref(text))
            words = b": ".join(part for part in (name.value, text.value) if part).decode()
            raise StepError(f"{function} failed with error {status}: {words}")

    def query_int(self, function: str, *arguments: Any) -> int:
        """Call a function that writes an integer to its first argument, and return that."""
        answer = ctypes.c_int()
        self.call(function, ctypes.byref(answer), *arguments)
        return answer.value


class DeviceBuffer:
    """Numbers in one GPU's memory. The process is about to end, so nothing is freed."""

    def __init__(self, cuda: DriverApi, index: int, share: list[float]) -> None:
        self.numbers = (ctypes.c_float * len(share))(*share)
        self.memory = ctypes.c_void_p()
        self._cuda = cuda
        self._size = ctypes.c_size_t(ctypes.sizeof(self.numbers))
        self._context = ctypes.c_void_p()
        device = cuda.query_int("cuDeviceGet", index)
        cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), device)
        self.select()
        cuda.call("cuMemAlloc_v2", ctypes.byref(self.memory), self._size)
        cuda.call("cuMemcpyHtoD_v2", self.memory, self.numbers, self._size)
        cuda.call("cuCtxSynchronize")

    def select(self) -> None:
        self._cuda.call("cuCtxSetCurrent", self._context)

    def read(self) -> list[float]:
        self.select()
        self._cuda.call("cuCtxSynchronize")
        self._cuda.call("cuMemcpyDtoH_v2", self.numbers, self.memory, self._size)
        return list(self.numbers)
