"""The stack that an image's framework runs on: the platform, the GPU code and the versions."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Final

NO_FRAMEWORK: Final = "none"


class Platform(StrEnum):
    """An operating system and CPU architecture that an image is built for."""

    AMD64 = "linux/amd64"
    ARM64 = "linux/arm64"

    @property
    def architecture(self) -> str:
        """The CPU's name in OCI and Debian: `amd64` or `arm64`."""
        return self.value.removeprefix("linux/")

    @property
    def machine(self) -> str:
        """The CPU's name in `uname` and in wheel tags: `x86_64` or `aarch64`."""
        if self is Platform.AMD64:
            return "x86_64"
        return "aarch64"

    def markers(self, python: str) -> dict[str, str]:
        """Return the environment that a requirement's marker sees in an image with this Python."""
        return {
            "implementation_name": "cpython",
            "os_name": "posix",
            "platform_machine": self.machine,
            "platform_python_implementation": "CPython",
            "platform_system": "Linux",
            "python_full_version": python,
            "python_version": ".".join(python.split(".")[:2]),
            "sys_platform": "linux",
        }

    @property
    def conda_subdir(self) -> str:
        """The platform's folder in a conda channel."""
        if self is Platform.AMD64:
            return "linux-64"
        return "linux-aarch64"


@dataclass(frozen=True)
class GpuCode:
    """The targets of machine code and of PTX, in rising order and with no prefix: `80`, `90a`."""

    sass: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "GpuCode":
        """Parse text such as `sm_80 sm_90 compute_90`, which is what `str` returns."""
        words = text.split()
        return cls(
            sass=tuple(word.removeprefix("sm_") for word in words if word.startswith("sm_")),
            ptx=tuple(w.removeprefix("compute_") for w in words if w.startswith("compute_")),
        )

    def __str__(self) -> str:
        return " ".join([*(f"sm_{t}" for t in self.sass), *(f"compute_{t}" for t in self.ptx)])

    def __bool__(self) -> bool:
        return bool(self.sass or self.ptx)


@dataclass(frozen=True)
class ForwardDriver:
    """NVIDIA's forward-compatibility driver in an image, which stands in for an older host's."""

    version: str  # 590.48.01
    branches: tuple[str, ...]  # of the hosts' drivers that it serves, and that need it: 535

    @classmethod
    def parse(cls, text: str) -> "ForwardDriver | None":
        """Parse what `str` returns, such as `590.48.01 for 535 550`. An empty text is None."""
        if not text:
            return None
        if not re.fullmatch(r"[0-9]{3,4}(\.[0-9]{1,4}){1,2} for( [0-9]{3,4}){1,50}", text):
            raise ValueError(
                f"{text[:80]!r} does not name a driver and the branches that it serves"
            )
        version, _, *branches = text.split()
        return cls(version, tuple(branches))

    def stands_in_for(self, driver: str | None) -> bool:
        """Return True if the image turns it on under this driver of a host."""
        return (driver or "").partition(".")[0] in self.branches

    def __str__(self) -> str:
        return f"{self.version} for {' '.join(self.branches)}"


@dataclass(frozen=True)
class Stack:
    """The versions that the framework will really use."""

    framework: str
    version: str  # the release, with no variant: 2.8.0
    variant: str  # the CUDA that this build was compiled with: 12.8
    cuda: str  # the release of the libraries: 12.8.1
    cudnn: str  # 9.10.2.21
    nccl: str | None  # None when the framework uses none
    python: str  # 3.12.15
    linked_in: tuple[str, ...] = ()  # those of cudart, cudnn and nccl that the build has its own of
    gpu_code: GpuCode = GpuCode()  # empty when not known
    lowest_driver: str = ""
    forward_driver: ForwardDriver | None = None
