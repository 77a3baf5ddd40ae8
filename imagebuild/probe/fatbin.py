"""Reads the GPU architectures of an ELF library from its fatbin headers."""

from __future__ import annotations

import io
import struct
from collections import Counter
from typing import BinaryIO, Iterator, NamedTuple

_MAGIC = 0xBA55ED50
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header size, payload size, architecture, flags
_PTX, _SASS = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_ELF_MAGIC = b"\x7fELF\x02\x01"
_FILE_HEADER = struct.Struct("<6s34xQ10xHHH")  # magic; section table's offset, step, count, names
_SECTION = struct.Struct("<II16xQQI20x")  # name, type, offset, size, link
_NO_BITS = 8
_EXTENDED = 0xFFFF
_MAX_SECTIONS = 1 << 20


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
    section = _find_section(stream, ".nv_fatbin")
    fatbins = [set(_read_targets(stream, entries)) for entries in _fatbin_ranges(stream, section)]
    counts = Counter(target for targets in _without_fast_paths(fatbins) for target in targets)
    commonest = max(counts.values(), default=0)
    throughout = sorted(target for target, count in counts.items() if 2 * count > commonest)
    sass, ptx = (
        [f"{target.architecture}{target.suffix}" for target in throughout if target.kind == kind]
        for kind in (_SASS, _PTX)
    )
    return sass, ptx


def _without_fast_paths(fatbins: list[set[_Target]]) -> list[set[_Target]]:
    """Drop the optional fatbins that serve one GPU family, nearly half in ONNX Runtime 1.32.

    Keep them if they are nearly all, since the library was then built for that family.
    """
    general = [targets for targets in fatbins if len({t.architecture // 10 for t in targets}) > 1]
    return general if 4 * len(general) >= len(fatbins) else fatbins


def _fatbin_ranges(stream: BinaryIO, section: range) -> Iterator[range]:
    offset = section.start
    while offset + _CONTAINER.size <= section.stop:
        header = _read_at(stream, offset, _CONTAINER.size)
        if header[0] == 0:  # the linker pads between objects
            offset += len(header) - len(header.lstrip(b"\0"))
            continue
        magic, header_size, size = _CONTAINER.unpack(header)
        start = offset + header_size
        if magic != _MAGIC or header_size < _CONTAINER.size or start + size > section.stop:
            raise ValueError(f"the fatbin at byte {offset} is damaged")
        offset = start + size
        yield range(start, offset)


def _read_targets(stream: BinaryIO, entries: range) -> Iterator[_Target]:
    offset = entries.start
    while offset < entries.stop:
        header = _read_at(stream, offset, _ENTRY.size)
        kind, header_size, size, architecture, flags = _ENTRY.unpack(header)
        if header_size < _ENTRY.size or offset + header_size + size > entries.stop:
            raise ValueError(f"the fatbin entry at byte {offset} is damaged")
        if kind in (_PTX, _SASS):
            suffix = next((letter for flag, letter in _SUFFIXES.items() if flags & flag), "")
            yield _Target(kind, architecture, suffix)
        offset += header_size + size


def _find_section(stream: BinaryIO, name: str) -> range:
    """Return a section's byte range, empty if there is none. Raise ValueError for a bad file."""
    header = _read_at(stream, 0, _FILE_HEADER.size)
    magic, table, step, count, names_index = _FILE_HEADER.unpack(header)
    if magic != _ELF_MAGIC:
        raise ValueError("not a 64-bit little-endian ELF file")
    if not table:
        return range(0)
    file_size = stream.seek(0, io.SEEK_END)

    def read_inside(offset: int, size: int) -> bytes:
        if offset + size > file_size:
            raise ValueError("the file is cut short")
        return _read_at(stream, offset, size)

    if count == 0 or names_index == _EXTENDED:  # too large for the header: see the first section
        _, _, _, size, link = _SECTION.unpack(read_inside(table, _SECTION.size))
        count, names_index = count or size, link if names_index == _EXTENDED else names_index
    if step != _SECTION.size or not names_index < count <= _MAX_SECTIONS:
        raise ValueError("the section table is damaged")
    sections = list(_SECTION.iter_unpack(read_inside(table, count * step)))
    names = read_inside(*sections[names_index][2:4])
    for name_offset, kind, offset, size, _ in sections:
        if kind != _NO_BITS and names.startswith(name.encode() + b"\0", name_offset):
            if offset + size > file_size:
                raise ValueError(f"the section {name} ends outside the file")
            return range(offset, offset + size)
    return range(0)


def _read_at(stream: BinaryIO, offset: int, size: int) -> bytes:
    stream.seek(offset)
    data = stream.read(size)
    if len(data) != size:
        raise ValueError("the file is cut short")
    return data
