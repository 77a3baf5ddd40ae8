"""The NVIDIA driver's own view of the GPUs, which no framework can blur."""

from __future__ import annotations

import contextlib
import ctypes
import re
import shutil
from pathlib import Path
from typing import Any

from .facts import DRIVER_LIBRARY, Device, Driver
from .steps import StepError, isolated

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


class Cuda:
    """The driver API. A call that fails raises StepError, in the driver's words."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(DRIVER_LIBRARY)
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: Any) -> None:
        status = getattr(self._library, function)(*arguments)
        if status != 0:
            name, text = ctypes.c_char_p(), ctypes.c_char_p()
            self._library.cuGetErrorName(status, ctypes.byref(name))
            self._library.cuGetErrorString(status, ctypes.byref(text))
            words = b": ".join(part for part in (name.value, text.value) if part).decode()
            raise StepError(f"{function} failed with error {status}: {words}")

    def number(self, function: str, *arguments: Any) -> int:
        """Call a function that answers through its first argument."""
        answer = ctypes.c_int()
        self.call(function, ctypes.byref(answer), *arguments)
        return answer.value


def has_driver() -> bool:
    """Return True if the loader finds the user-mode driver, with or without a GPU behind it."""
    try:
        return isolated(lambda: bool(ctypes.CDLL(DRIVER_LIBRARY)))
    except StepError:
        return False


def describe_driver() -> Driver:
    offered = any(Path("/dev").glob("nvidia[0-9]*")) or shutil.which("nvidia-smi") is not None
    try:
        # A process that has started CUDA cannot fork one that uses it.
        return Driver(offered, _version(), isolated(_devices))
    except StepError as error:
        return Driver(offered, _version(), error=str(error))


def _devices() -> list[Device]:
    cuda = Cuda()
    devices = []
    for index in range(cuda.number("cuDeviceGetCount")):
        device = cuda.number("cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        cuda.call("cuDeviceGetName", name, len(name), device)
        major = cuda.number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = cuda.number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        devices.append(Device(name.value.decode(errors="replace"), (major, minor)))
    return devices


def _version() -> str:
    with contextlib.suppress(OSError):
        found = re.search(r" (\d{3}\.[\d.]+) ", Path("/proc/driver/nvidia/version").read_text())
        if found:
            return found[1]
    return ""
