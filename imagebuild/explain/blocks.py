"""A log of any size and encoding, as blocks of plain UTF-8."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from itertools import chain

from imagebuild.model.sizes import KIB, MIB
from imagebuild.site.files import decode_unmarked, marked_encoding

BLOCK_SIZE = MIB
_OVERLAP = 2 * KIB  # more than any message, so that one cut in two is whole in the next block

_COLOUR = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)"
)
# As JSON logs, notebooks and pasted terminals spell the same things.
_WRITTEN_COLOUR = re.compile(rb"(?:\\u001[bB]|\\x1[bB]|\\033|\^\[|#033)\[[0-9;]{0,40}[mK]")
_SPELLINGS = (
    (b"\0", b""),  # left where a shell appended UTF-16 to a plain file
    (b"\r\n", b"\n"),
    (b"\xc2\xa0", b" "),
    (b"\\u003c", b"<"),
    (b"\\u003e", b">"),
    (b"\\u0027", b"'"),
    (b'\\"', b'"'),
)


@dataclass(frozen=True)
class Block:
    data: bytes
    first_line: int  # the number of the line that `data` starts in


def read_blocks(stream: BufferedIOBase) -> Iterator[Block]:
    """Each block repeats the end of the one before it."""
    line, tail = 1, b""
    for piece in _whole_lines(_without_wide_encodings(stream)):
        data = tail + _plain(_as_utf8(piece))
        yield Block(data, line)
        start = max(len(data) - _OVERLAP, 0)
        if start:  # a part of a line has lost what marks it as harmless
            start = data.rfind(b"\n", max(start - _OVERLAP, 0), start) + 1 or start
        line += data.count(b"\n", 0, start)
        tail = data[start:]


def _without_wide_encodings(stream: BufferedIOBase) -> Iterator[bytes]:
    head = stream.read(BLOCK_SIZE)
    pieces = chain([head], iter(partial(stream.read, BLOCK_SIZE), b""))
    encoding = marked_encoding(head)
    if encoding is None or encoding == "utf-8-sig":
        return chain([next(pieces).removeprefix(codecs.BOM_UTF8)], pieces)
    return (text.encode() for text in codecs.iterdecode(pieces, encoding, errors="replace"))


def _whole_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A line longer than a block is cut at a space, which is inside no character or colour code."""
    rest = b""
    for piece in pieces:
        data = rest + piece
        if len(data) < BLOCK_SIZE:
            rest = data
            continue
        half = len(data) // 2
        end = data.rfind(b"\n", half) + 1 or data.rfind(b" ", half) + 1 or len(data)
        yield data[:end]
        rest = data[end:]
    if rest:
        yield rest


def _as_utf8(data: bytes) -> bytes:
    """Line by line if need be: programs with different encodings write to one log."""
    try:
        data.decode()
    except UnicodeDecodeError:
        lines = data.split(b"\n")
        return b"\n".join(
            each if each.isascii() else decode_unmarked(each).encode() for each in lines
        )
    return data


def _plain(data: bytes) -> bytes:
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data.replace(b"\0", b""))
    if b"\\" in data or (b"^" in data and b"^[" in data) or (b"#" in data and b"#033" in data):
        data = _WRITTEN_COLOUR.sub(b"", data)
    for written, meant in _SPELLINGS:
        if written[:1] in data:  # the search for one byte is many times faster
            data = data.replace(written, meant)
    return data
