"""One point of the matrix, and its id."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Final

from imagebuild.model.content import Addon, Content
from imagebuild.model.finding import Cause
from imagebuild.model.needs import RuntimeNeeds

AUTO: Final = "auto"
DEFAULT_BASE: Final = "debian:12-slim"
DEFAULT_MATRIX: Final = Path("matrix.yaml")
DEFAULT_REPOSITORY: Final = "imagebuild"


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
        return "x86_64" if self is Platform.AMD64 else "aarch64"

    @property
    def conda_subdir(self) -> str:
        """The platform's folder in a conda channel."""
        return "linux-64" if self is Platform.AMD64 else "linux-aarch64"


@dataclass(frozen=True)
class Targets:
    """The hardware that an image must serve."""

    gpus: tuple[str, ...] = ()
    driver: str | None = None


@dataclass(frozen=True)
class Cell:
    """One point of the matrix: the versions and options that describe one image."""

    framework: str  # torch, tensorflow, paddle, jax or onnxruntime
    version: str  # at least three parts: 2.8.0
    cuda: str  # 12.8, or the patch release 12.8.1
    python: str  # 3.12, or the patch release 3.12.7
    cudnn: str = AUTO  # or the leading parts of a version: 9.12
    nccl: str = AUTO
    platform: Platform = Platform.AMD64
    base: str = DEFAULT_BASE
    name: str | None = None
    shared_addons: tuple[str, ...] = ()  # from the top of the matrix: not in the id
    own_addons: tuple[str, ...] = ()
    allow: frozenset[Cause] = frozenset()
    targets: Targets = Targets()
    needs: RuntimeNeeds = RuntimeNeeds()
    content: Content = Content()  # the user's own; `addons.content_of` adds the add-ons'
    required: bool = False  # named under `include`: a refusal is an error
    defined_addons: tuple[Addon, ...] = ()  # those of `addons` that the matrix itself defines

    @cached_property
    def id(self) -> str:
        """The image's id, such as `torch2.8.0-cuda12.8-py3.12`."""
        parts = [f"{self.framework}{self.version}", f"cuda{self.cuda}"]
        if self.cudnn != AUTO:
            parts.append(f"cudnn{self.cudnn}")
        if self.nccl != AUTO:
            parts.append(f"nccl{self.nccl}")
        parts += [f"py{self.python}", *sorted(self.own_addons)]
        if self.platform is not Platform.AMD64:
            parts.append(self.platform.architecture)
        if self.name:
            parts.append(self.name)
        return "-".join(parts)

    @property
    def addons(self) -> tuple[str, ...]:
        """The names of all the cell's add-ons, sorted."""
        return tuple(sorted({*self.shared_addons, *self.own_addons}))
