"""What a project's README, Dockerfile and history suggest for the axes, without insisting."""

import re
from dataclasses import dataclass
from typing import Self

from imagebuild.frameworks import find_framework
from imagebuild.frameworks.framework import Framework

CUDA_LABEL = re.compile(r"(?:[+/.]|%2[Bb])cu(1\d)(\d)(?!\d)")  # +cu126, /whl/cu126


@dataclass(frozen=True)
class Hint:
    """A value, and the file that has it."""

    value: str
    source: str


@dataclass(frozen=True)
class Hints:
    """The versions that the project's authors use. Each gives way to what its packages need."""

    python: Hint | None = None
    cuda: Hint | None = None
    release: Hint | None = None  # a requirement of a framework

    def __or__(self, other: Self) -> Self:
        """Fill the gaps from other hints."""
        return type(self)(
            self.python or other.python, self.cuda or other.cuda, self.release or other.release
        )


def framework_of(package: str) -> Framework | None:
    """Return the framework that a package is, with or without its GPU code."""
    framework = find_framework(package)
    is_it = framework and package.removesuffix("-gpu") == framework.project.removesuffix("-gpu")
    if is_it and package:
        return framework
    return None
