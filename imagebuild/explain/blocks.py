"""Reads a log of any size and encoding as blocks of plain UTF-8."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from io import BufferedIOBase
from itertools import chain

from imagebuild.model.sizes import KIB, MIB
from imagebuild.site.files import NARROW_ENCODINGS, WIDE_ENCODINGS, encoding_of

BLOCK_SIZE = MIB
_OVERLAP = 2 * KIB  # more than any message, so that one cut in two is whole in the next block
_SAMPLE_SIZE = 4 * KIB

_DIGIT_RUN = re.compile(rb"[0-9]+")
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
    """About a megabyte of a log, as UTF-8 without colour codes."""

    data: bytes
    first_line: int  # the number of the line that `data` starts in


def read_blocks(stream: BufferedIOBase) -> Iterator[Block]:
    """Yield the log in blocks, each of which repeats the end of the one before it."""
    line, tail = 1, b""
    for piece in _cut_at_lines(_read_pieces(stream)):
        data = tail + _strip_decoration(_as_utf8(piece))
        yield Block(data, line)
        start = max(len(data) - _OVERLAP, 0)
        if start:  # repeat whole lines: a part of one may lack what marks it as harmless
            start = data.rfind(b"\n", max(start - _OVERLAP, 0), start) + 1 or start
        line += data.count(b"\n", 0, start)
        tail = data[start:]


def _read_pieces(stream: BufferedIOBase) -> Iterator[bytes]:
    """Read the log in pieces, converted to UTF-8 if it starts as UTF-16 or UTF-32."""
    head = stream.read(BLOCK_SIZE).removeprefix(codecs.BOM_UTF8)
    pieces = chain([head], iter(partial(stream.read, BLOCK_SIZE), b""))
    sample = head[: min(len(head) // 4 * 4, _SAMPLE_SIZE)]
    # Zero bytes alone may be the hole that rotating a log leaves.
    may_be_wide = b"\0" in sample and (b" " in sample or b"\n" in sample)
    if not may_be_wide or not (encoding := encoding_of(sample, WIDE_ENCODINGS)):
        return pieces
    return (text.encode() for text in codecs.iterdecode(pieces, encoding, errors="replace"))


def _cut_at_lines(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """End each piece at a line's end, or else at a space, which splits no character or code."""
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
    """Convert to UTF-8, line by line since programs with different encodings write to one log."""
    with suppress(UnicodeDecodeError):
        data.decode()
        return data
    cached_encoding_of = cache(partial(encoding_of, among=NARROW_ENCODINGS))

    def convert(line: bytes) -> bytes:
        # Without their digits, few of a log's lines differ, so few have to be guessed.
        encoding = cached_encoding_of(_DIGIT_RUN.sub(b"0", line))
        return line.decode(encoding or "utf_8", errors="replace").encode()

    lines = data.replace(b"\0", b"").split(b"\n")
    return b"\n".join(line if line.isascii() else convert(line) for line in lines)


def _strip_decoration(data: bytes) -> bytes:
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data.replace(b"\0", b""))
    if b"\\" in data or (b"^" in data and b"^[" in data) or (b"#" in data and b"#033" in data):
        data = _WRITTEN_COLOUR.sub(b"", data)
    for written, meant in _SPELLINGS:
        if written[:1] in data:  # the search for one byte is many times faster
            data = data.replace(written, meant)
    return data
