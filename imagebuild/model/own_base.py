"""A published imagebuild image that another is built on, as far as a plan and a lock need it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Final

from imagebuild.model.claims import PREFIX, Claims, from_labels
from imagebuild.model.stack import Platform

# On an image that is built on another of ours: the name of the plain base below them all.
SYSTEM_LABEL: Final = f"{PREFIX}base.system"
_AXES = re.compile(
    r"cuda(?P<cuda>[\d.]+)(-cudnn(?P<cudnn>[\d.]+))?(-nccl(?P<nccl>[\d.]+))?-py(?P<python>[\d.]+)"
)
_COMPILERS: Final = frozenset({"g++", "gcc-c++"})


@dataclass(frozen=True)
class OwnBase:
    """What an image's labels and its SBOM say. Each mapping of packages gives their versions."""

    name: str  # as the matrix has it
    platform: Platform
    digest: str
    system: str  # the plain base below it, whose name tells the distribution
    labels: Mapping[str, str] = field(hash=False)
    packages: Mapping[str, str] = field(hash=False)  # Python's
    not_from_pypi: tuple[str, ...]  # those that it compiled, or took from another place
    conda_packages: Mapping[str, str] = field(hash=False)
    system_packages: Mapping[str, str] = field(hash=False)
    has_nvcc: bool = False
    size: int = 0  # of its compressed layers

    @property
    def key(self) -> str:
        """Its name in a lock."""
        return base_key(self.name, self.platform)

    @cached_property
    def claims(self) -> Claims:
        """Its labels, read. Raises InputError or ValueError if they are damaged."""
        claims = from_labels(self.labels)
        if claims is None or not _AXES.search(claims.id):
            raise ValueError("its labels name no stack")
        return claims

    @property
    def axes(self) -> dict[str, str]:
        """The values of `cuda` and `python`, and of `cudnn` and `nccl` if its matrix named them."""
        match = _AXES.search(self.claims.id)
        assert match is not None
        return {axis: value for axis, value in match.groupdict().items() if value}

    @property
    def is_slim(self) -> bool:
        """Whether it lacks a compiler."""
        return _COMPILERS.isdisjoint(self.system_packages)


def base_key(name: str, platform: Platform) -> str:
    """Return the name under which a lock holds a base's image for one platform."""
    return f"{name} {platform}"
