"""Reads an ELF library's sections, its links to other libraries, and its dynamic symbols."""

from __future__ import annotations

import io
import struct
from typing import BinaryIO, NamedTuple, Pattern

MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_FILE_HEADER = struct.Struct("<6s34xQ10xHHH")  # magic; section table's offset, step, count, names
_SECTION = struct.Struct("<II16xQQI20x")
_DYNAMIC_ENTRY = struct.Struct("<qQ")  # tag, value
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_DYNAMIC, _NO_BITS, _DYNAMIC_SYMBOLS = 6, 8, 11  # types of section
_NEEDED, _SONAME = 1, 14  # tags of dynamic entries
_GLOBAL = 1
_EXTENDED = 0xFFFF
_MAX_SECTIONS = 1 << 20


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


class ElfFile:
    """An open ELF file. Every method raises ValueError if the file is damaged."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size = stream.seek(0, io.SEEK_END)
        self._sections: list[_Section] = []
        self._names = b""
        magic, table, step, count, names = _FILE_HEADER.unpack(self.read(0, _FILE_HEADER.size))
        if magic != MAGIC:
            raise ValueError("not a 64-bit little-endian ELF file")
        if not table:
            return
        if count == 0 or names == _EXTENDED:  # too large for the header: see the first section
            first = _Section(*_SECTION.unpack(self.read(table, _SECTION.size)))
            count = count or first.size
            names = first.link if names == _EXTENDED else names
        if step != _SECTION.size or not names < count <= _MAX_SECTIONS:
            raise ValueError("the section table is damaged")
        rows = _SECTION.iter_unpack(self.read(table, count * step))
        self._sections = [_Section(*row) for row in rows]
        self._names = self._contents(self._sections[names])

    def read(self, offset: int, size: int) -> bytes:
        """Return exactly `size` bytes from `offset`."""
        if offset + size > self._size:
            raise ValueError("the file is cut short")
        self._stream.seek(offset)
        return self._stream.read(size)

    def section(self, name: str) -> range:
        """Return a section's byte range, which is empty if there is no such section."""
        for each in self._sections:
            if each.kind != _NO_BITS and self._names.startswith(name.encode() + b"\0", each.name):
                if each.offset + each.size > self._size:
                    raise ValueError(f"the section {name} ends outside the file")
                return range(each.offset, each.offset + each.size)
        return range(0)

    def links(self) -> tuple[str, list[str]]:
        """Return the library's soname, empty if it has none, and the libraries that it needs."""
        entries, strings = self._table(_DYNAMIC, _DYNAMIC_ENTRY)
        sonames = [_string(strings, value) for tag, value in entries if tag == _SONAME]
        needed = [_string(strings, value) for tag, value in entries if tag == _NEEDED]
        return "".join(sonames[:1]), needed

    def symbols(self, pattern: Pattern[bytes]) -> tuple[set[str], set[str]]:
        """Return the symbols that it cannot load without, and those that it defines.

        Only names that start with the pattern are returned.
        """
        entries, strings = self._table(_DYNAMIC_SYMBOLS, _SYMBOL)
        wanted = [entry for entry in entries if pattern.match(strings, entry[0])]
        needed = (name for name, info, section in wanted if not section and info >> 4 == _GLOBAL)
        defined = (name for name, _, section in wanted if section)
        return {_string(strings, n) for n in needed}, {_string(strings, n) for n in defined}

    def _table(self, kind: int, entry: struct.Struct) -> tuple[list[tuple[int, ...]], bytes]:
        """Return the entries of the section of this type, and the strings that they point into."""
        table = next((each for each in self._sections if each.kind == kind), None)
        if table is None:
            return [], b""
        if table.size % entry.size or table.link >= len(self._sections):
            raise ValueError("the section table is damaged")
        strings = self._contents(self._sections[table.link])
        return list(entry.iter_unpack(self._contents(table))), strings

    def _contents(self, section: _Section) -> bytes:
        return self.read(section.offset, section.size)


def _string(strings: bytes, offset: int) -> str:
    return strings[offset : strings.index(b"\0", offset)].decode(errors="replace")
