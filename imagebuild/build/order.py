"""Decides which wheels share a spliced layer, and in which order an image's layers lie.

Large layers rest on the base alone, so that they are the same whoever builds the image. The system
packages come next. Small wheels come last, spread so that adding one changes little.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from imagebuild.model.locked import LockedFile
from imagebuild.model.sizes import MIB
from imagebuild.model.steps import Layer, LayerKind

_LARGE: Final = 32 * MIB
_ALONE: Final = 3 * MIB
# Docker's classic store stops at 125 layers, and each bucket has another for its bytecode.
_MOST_ALONE: Final = 40
_BUCKETS: Final = 12


@dataclass(frozen=True)
class StackOrder:
    """The layers that are spliced, lowest first."""

    below: tuple[Layer, ...]  # the system packages
    above: tuple[Layer, ...]
    bytecode: tuple[tuple[Layer, ...], ...]  # for each layer of bytecode, the layers that it serves

    @property
    def layers(self) -> tuple[Layer, ...]:
        """All the layers that are made from downloads."""
        return self.below + self.above


def stack_order(layers: Sequence[Layer]) -> StackOrder:
    """Regroup the layers of a Dockerfile for splicing. They hold the same files."""
    fixed = [layer for layer in layers if layer.kind is not LayerKind.PACKAGES]
    wheels = [file for layer in layers if layer not in fixed for file in layer.files]
    alone = sorted((w for w in wheels if w.size >= _ALONE), key=lambda w: -w.size)[:_MOST_ALONE]
    large = [_layer(f"wheel-{w.name}", w) for w in alone if w.size >= _LARGE]
    medium = [_layer(f"wheel-{w.name}", w) for w in alone if w.size < _LARGE]
    by_bucket: dict[int, list[LockedFile]] = {}
    for wheel in sorted(set(wheels) - set(alone), key=lambda wheel: wheel.name):
        by_bucket.setdefault(zlib.crc32(wheel.name.encode()) % _BUCKETS, []).append(wheel)
    small = [_layer(f"packages-{n}", *by_bucket[n]) for n in sorted(by_bucket)]
    python = [layer for layer in fixed if layer.kind is LayerKind.PYTHON]
    groups = [python, large, medium, *([layer] for layer in small)]
    return StackOrder((*fixed, *large), (*medium, *small), tuple(map(tuple, filter(None, groups))))


def _layer(name: str, *wheels: LockedFile) -> Layer:
    return Layer(name, LayerKind.PACKAGES, wheels)


def soonest_first(layers: Sequence[Layer]) -> list[Layer]:
    """Order layers for making: those that have bytecode to compile, and then NVIDIA's.

    In each part the largest come first, so that no long one is left for the end.
    """

    def rank(layer: Layer) -> tuple[bool, int]:
        return layer.kind is LayerKind.NVIDIA, -sum(file.size for file in layer.files)

    return sorted(layers, key=rank)
