"""The host's NVIDIA devices and driver, for a sandbox that has no NVIDIA Container Toolkit."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from imagebuild.util.programs import capture

DRIVER_FOLDER: Final = "/usr/local/nvidia"  # in the image. NVIDIA's own images look there too
_LIBRARIES: Final = f"{DRIVER_FOLDER}/lib64"
_PROGRAMS: Final = f"{DRIVER_FOLDER}/bin"
_CUDA: Final = "libcuda.so.1"
# What the toolkit gives for `compute,utility,video`. A CUDA toolkit's libraries are the image's.
_DRIVER_LIBRARY: Final = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|dxcore|nvidia-(ml|cfg|nscq|opencl|gpucomp|ptxjitcompiler"
    r"|fatbinaryloader|allocator|compiler|pkcs11[\w-]*|nvvm\d*|tileiras|encode|opticalflow))"
    r"\.so[.\d]*"
)
_LISTED_LIBRARY: Final = re.compile(r"^\s+(\S+) \(libc6,(?:x86-64|AArch64).*\) => (.+)$", re.M)
_SYSTEM_PATH: Final = "/usr/sbin:/sbin:/usr/bin:/bin:/usr/lib/wsl/lib"
_WSL_DRIVERS: Final = Path("/usr/lib/wsl/drivers")  # its libcuda loads the rest from here
DEVICES: Path = Path("/dev")


@dataclass(frozen=True)
class HostGpus:
    """What a command needs of the host to use its GPUs. Each maps paths in the image to files."""

    devices: Mapping[str, Path]
    files: Mapping[str, Path]

    @property
    def why_none(self) -> str:
        """Why no GPU can be given, or nothing if one can."""
        if not {"/dev/nvidiactl", "/dev/dxg"} & self.devices.keys():
            return "this host has no NVIDIA device in /dev"
        if f"{_LIBRARIES}/{_CUDA}" not in self.files:
            return f"this host has no {_CUDA}, which comes with NVIDIA's driver"
        if not {"/dev/nvidia-uvm", "/dev/dxg"} & self.devices.keys():
            return "this host has no /dev/nvidia-uvm yet, which `nvidia-modprobe -u -c 0` makes"
        return ""


def find_host_gpus() -> HostGpus:
    """Find the devices, and the driver's files where the host's own programs would find them."""
    devices = {}
    for device in [*DEVICES.glob("nvidia*"), *DEVICES.glob("dxg")]:
        devices[f"/dev/{device.name}"] = device
    files = {}
    for name, library in _driver_libraries().items():
        files[f"{_LIBRARIES}/{name}"] = library
    if program := shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_SYSTEM_PATH):
        files[f"{_PROGRAMS}/nvidia-smi"] = Path(program)
    if "/dev/dxg" in devices and _WSL_DRIVERS.is_dir():
        files[str(_WSL_DRIVERS)] = _WSL_DRIVERS
    return HostGpus(devices, files)


def gpu_environment(environment: Mapping[str, str], ids: Sequence[str]) -> dict[str, str]:
    """Return the variables with which a command finds the driver, and sees only these GPUs."""
    variables = {}
    for name, folder in (("LD_LIBRARY_PATH", _LIBRARIES), ("PATH", _PROGRAMS)):
        folders = list(filter(None, environment.get(name, "").split(":")))
        if folder not in folders:
            variables[name] = ":".join([*folders, folder])
    if ids:
        variables["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # as nvidia-smi and the engines count
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
    return variables


def _driver_libraries() -> dict[str, Path]:
    """Return the driver's libraries by name: from the library path, or else the loader's cache."""
    candidates: list[Path] = []
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        if Path(folder).name != "stubs":  # a toolkit's, which are only for linking
            candidates += sorted(Path(folder).absolute().glob("lib*.so*"))
    if ldconfig := shutil.which("ldconfig", path=_SYSTEM_PATH):
        for _, path in _LISTED_LIBRARY.findall(capture([ldconfig, "-p"]).stdout):
            candidates.append(Path(path))
    libraries: dict[str, Path] = {}
    for path in candidates:
        if _DRIVER_LIBRARY.fullmatch(path.name) and path.is_file():
            libraries.setdefault(path.name, path)
    return libraries
