"""A locked cell, ready to build."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from imagebuild.model.cell import Cell
from imagebuild.model.claims import Claims
from imagebuild.model.locked import LockedFile, LockedImage


class LayerKind(StrEnum):
    """What a layer's files are, which decides how and where they are installed."""

    NVIDIA = "nvidia"  # wheels unpacked in layout.NVIDIA_TARGET; their scripts are left out
    PYTHON = "python"  # conda packages installed in layout.PYTHON_PREFIX
    PACKAGES = "packages"  # wheels installed for that Python


@dataclass(frozen=True)
class Layer:
    """One file tree of the `stack` part. It depends on nothing but these files and the Python."""

    name: str
    kind: LayerKind
    files: tuple[LockedFile, ...]


@dataclass(frozen=True)
class ContextFile:
    """The contents and mode of a file that imagebuild generates or copies."""

    data: bytes
    executable: bool = False


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build one image: its build context, its layers and its labels."""

    cell: Cell
    locked: LockedImage
    base: str  # with its digest, where the lock has one
    layers: tuple[Layer, ...]  # lowest first
    claims: Claims
    context: Mapping[str, ContextFile]  # the Dockerfile and all that it reads, by relative path
    system_hash: str  # equal among recipes with the same `system` part

    @property
    def id(self) -> str:
        """The image's id."""
        return self.cell.id

    @property
    def hash(self) -> str:
        """The hash of the build context. An image whose label holds it is up to date."""
        return self.claims.recipe
