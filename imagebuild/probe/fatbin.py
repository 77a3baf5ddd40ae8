"""Reads the GPU architectures of an ELF library from its fatbin headers."""

from __future__ import annotations

import struct
from collections import Counter
from typing import BinaryIO, Iterator, NamedTuple

from .elf import ElfFile

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
_PTX, _SASS = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}


class _Target(NamedTuple):
    kind: int
    architecture: int
    suffix: str


def read_gpu_code(stream: BinaryIO) -> tuple[list[str], list[str]]:
    """Return the SASS and the PTX targets that most kernels have, such as `80` and `90a`.

    Both are empty for a library with no GPU code. A bad file raises ValueError.

    Every fatbin needs an entry that suits the GPU, so a target that only a few of them have
    is of no use. In real libraries those have under 20% of the commonest target's count and
    the others over 70%, so the line is drawn at half.
    """
    elf = ElfFile(stream)
    section = elf.section(".nv_fatbin")
    fatbins = [set(_read_targets(elf, entries)) for entries in _fatbin_ranges(elf, section)]
    counts: Counter[_Target] = Counter()
    for targets in _without_fast_paths(fatbins):
        counts.update(targets)
    commonest = max(counts.values(), default=0)
    throughout = sorted(target for target, count in counts.items() if 2 * count > commonest)
    sass = []
    ptx = []
    for target in throughout:
        name = f"{target.architecture}{target.suffix}"
        if target.kind == _SASS:
            sass.append(name)
        elif target.kind == _PTX:
            ptx.append(name)
    return sass, ptx


def _without_fast_paths(fatbins: list[set[_Target]]) -> list[set[_Target]]:
    """Drop the optional fatbins that serve one GPU family, nearly half in ONNX Runtime 1.32.

    Keep them if they are nearly all, since the library was then built for that family.
    """
    general = []
    for targets in fatbins:
        if len({t.architecture // 10 for t in targets}) > 1:
            general.append(targets)
    if 4 * len(general) >= len(fatbins):
        return general
    return fatbins


def _fatbin_ranges(elf: ElfFile, section: range) -> Iterator[range]:
    offset = section.start
    while offset + _CONTAINER.size <= section.stop:
        header = elf.read(offset, _CONTAINER.size)
        if header[0] == 0:  # the linker pads between objects
            offset += len(header) - len(header.lstrip(b"\0"))
            continue
        magic, header_size, size = _CONTAINER.unpack(header)
        start = offset + header_size
        if magic != _MAGIC or header_size < _CONTAINER.size or start + size > section.stop:
            raise ValueError(f"the fatbin at byte {offset} is damaged")
        offset = start + size
        yield range(start, offset)


def _read_targets(elf: ElfFile, entries: range) -> Iterator[_Target]:
    offset = entries.start
    while offset < entries.stop:
        header = elf.read(offset, _ENTRY.size)
        kind, header_size, size, architecture, flags = _ENTRY.unpack(header)
        if header_size < _ENTRY.size or offset + header_size + size > entries.stop:
            raise ValueError(f"the fatbin entry at byte {offset} is damaged")
        if kind in (_PTX, _SASS):
            suffix = next((letter for flag, letter in _SUFFIXES.items() if flags & flag), "")
            yield _Target(kind, architecture, suffix)
        offset += header_size + size
