"""Finds the causes of a failure in a log of any size and encoding, and ranks them."""

import gzip
import io
import re
import string
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from pathlib import Path

import webencodings

from imagebuild.diagnosis import providers
from imagebuild.diagnosis.signs import (
    Diagnosis,
    Pattern,
    Sign,
    SignTable,
    Strength,
    Vocabulary,
    load_signs,
)
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.sizes import KIB, MIB
from imagebuild.util.files import open_input

_GZIP = b"\x1f\x8b"
_REACH = 400  # how much of a line, on each side of a match, is read for its meaning
_QUOTED = 120  # and how much is quoted
_DIGITS = string.digits.encode()
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")
BLOCK_SIZE = MIB
_OVERLAP = 2 * KIB  # more than any message, so that one cut in two is whole in the next block
_COLOUR = re.compile(
    rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|\(B)"
)
# As JSON logs, notebooks and pasted terminals spell the same things.
_WRITTEN_COLOUR = re.compile(rb"(?:\\u001[bB]|\\x1[bB]|\\033|\^\[|#033)\[[0-9;]{0,40}[mK]")
_SPELLINGS = (
    (b"\0", b""),  # left by UTF-16 with no BOM, as where a shell appended it to a plain file
    (b"\r\n", b"\n"),
    (b"\xc2\xa0", b" "),
    (b"\\u003c", b"<"),
    (b"\\u003e", b">"),
    (b"\\u0027", b"'"),
    (b'\\"', b'"'),
)
_PROVIDERS = {
    "program": providers.package_with_program,
    "header": providers.package_with_header,
    "module": providers.package_with_module,
    "link": providers.package_to_link,
}


@dataclass(frozen=True)
class Block:
    """About a megabyte of a log, as UTF-8 without colour codes."""

    data: bytes
    first_line: int  # the number of the line that `data` starts in


@dataclass(frozen=True)
class _SignMatch:
    diagnosis: Diagnosis
    strength: Strength
    line: int
    quote: str
    provider: str  # a sentence on the package that has what is missing, or ""


def explain_text(text: str) -> tuple[Finding, ...]:
    """Return the causes of a failure that a log's text shows, the likeliest first."""
    return _explain(io.BytesIO(text.encode(errors="replace")))


def explain_file(path: Path) -> tuple[Finding, ...]:
    """Return the causes that a log file shows. Raise InputError if it cannot be read."""
    with open_input(path) as stream:
        return explain_stream(stream)


def explain_stream(stream: io.BufferedReader) -> tuple[Finding, ...]:
    """Return the causes that a stream of log shows. It may be gzipped, as rotated logs are."""
    if not stream.peek(len(_GZIP)).startswith(_GZIP):
        return _explain(stream)
    try:
        return _explain(gzip.GzipFile(fileobj=stream))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(
            f"The log is gzipped, but damaged: {error}.", "Pipe in what `zcat` can still read."
        ) from error


def _explain(stream: BufferedIOBase) -> tuple[Finding, ...]:
    """Rank the first match of each diagnosis and strength."""
    table = load_signs()
    earliest: dict[tuple[Diagnosis, Strength], _SignMatch] = {}
    circumstances: set[Pattern] = set()
    for block in read_blocks(stream):
        text = block.data.lower()
        vocabulary = Vocabulary(text, table.harmless_line)
        for pattern in table.circumstances - circumstances:
            if any(vocabulary.matches(pattern)):
                circumstances.add(pattern)
        settled = set(earliest)  # in an earlier block, so nothing here can come before them
        for sign in table.signs:
            if (sign.diagnosis, sign.strength) in settled:
                continue
            found = _first_matches(sign, vocabulary.matches(sign.pattern), table)
            for (diagnosis, strength), match in found.items():
                line = block.first_line + text.count(b"\n", 0, match.start())
                earlier = earliest.get((diagnosis, strength))
                if earlier is None or line < earlier.line:
                    quote = _quote(block.data, match)
                    earliest[diagnosis, strength] = _SignMatch(
                        diagnosis, strength, line, quote, _name_provider(block.data, match)
                    )
    return _rank_causes(earliest.values(), circumstances, table)


def _first_matches(
    sign: Sign, matches: Iterable[re.Match[bytes]], table: SignTable
) -> dict[tuple[Diagnosis, Strength], re.Match[bytes]]:
    """Return the sign's first match for each diagnosis and strength, judged by its whole line."""
    found: dict[tuple[Diagnosis, Strength], re.Match[bytes]] = {}
    seen_shapes = set()
    for match in matches:
        line = match.string[slice(*_line_around(match.string, match))]
        shape = match[0].translate(None, _DIGITS), line.translate(None, _DIGITS)
        if shape in seen_shapes:
            continue
        seen_shapes.add(shape)
        diagnosis = sign.diagnosis or table.diagnosis_for(match["library"])
        if diagnosis is None or _is_excused(line, sign, diagnosis, table):
            continue
        strength = Strength.NOTICE if _is_notice(line, sign, table) else sign.strength
        found.setdefault((diagnosis, strength), match)
        if sign.diagnosis and strength is sign.strength:
            break
    return found


def _is_excused(line: bytes, sign: Sign, diagnosis: Diagnosis, table: SignTable) -> bool:
    excuses = [table.harmless_line, diagnosis.unless]
    if sign.strength is Strength.POSSIBLE:
        excuses.append(table.excusing_line)
    return any(excuse and excuse.regex.search(line) for excuse in excuses)


def _is_notice(line: bytes, sign: Sign, table: SignTable) -> bool:
    if sign.strength is Strength.POSSIBLE and table.warning_line.regex.search(line):
        return True
    return table.notice_line.regex.search(line) is not None


def _line_around(data: bytes, match: re.Match[bytes]) -> tuple[int, int]:
    """Return where the match's line starts and ends. A carriage return ends a line too."""
    lowest = max(match.start() - _REACH, 0)
    highest = match.end() + _REACH
    starts = [data.rfind(mark, lowest, match.start()) + 1 for mark in (b"\n", b"\r")]
    ends = [data.find(mark, match.end(), highest) for mark in (b"\n", b"\r")]
    return max(lowest, *starts), min((end for end in ends if end >= 0), default=highest)


def _quote(data: bytes, match: re.Match[bytes]) -> str:
    start, end = _line_around(data, match)
    before, found, after = (
        _LOGIN.sub("***@", part.decode(errors="ignore"))
        for part in (
            data[start : match.start()],
            data[slice(*match.span())],
            data[match.end() : end],
        )
    )
    before = before if len(before) <= _QUOTED else f"...{before[-_QUOTED:]}"
    after = after if len(after) <= _QUOTED else f"{after[:_QUOTED]}..."
    return "".join(filter(str.isprintable, " ".join(f"{before}{found}{after}".split())))


def _name_provider(data: bytes, match: re.Match[bytes]) -> str:
    """Return a sentence on the system package that has what the match names, or ""."""
    for group, find_package in _PROVIDERS.items():
        if match.groupdict().get(group):
            name = data[slice(*match.span(group))].decode()  # in its own case
            if package := find_package(name) or find_package(name.lower()):
                return f"Add {package} to `packages.apt`: on Debian and Ubuntu, it has {name}."
    return ""


def _rank_causes(
    matches: Iterable[_SignMatch], seen: set[Pattern], table: SignTable
) -> tuple[Finding, ...]:
    """Return one finding for each cause: the strongest sign first, and of equals the earliest."""
    failed_otherwise = not seen.isdisjoint(table.other_failures)
    supported = []
    for candidate in matches:
        needs = candidate.diagnosis.needs
        lacks_support = needs and seen.isdisjoint(needs)
        is_refuted = not seen.isdisjoint(candidate.diagnosis.refuted_by)
        is_outweighed = failed_otherwise and candidate.strength is Strength.NOTICE
        if not (lacks_support or is_refuted or is_outweighed):
            supported.append(candidate)
    order = {diagnosis: position for position, diagnosis in enumerate(table.diagnoses)}
    supported.sort(key=lambda each: (-each.strength, each.line, order[each.diagnosis]))
    findings: dict[Cause, Finding] = {}
    explained_lines = set()
    for match in supported:
        if match.strength >= Strength.LIKELY or match.line not in explained_lines:
            findings.setdefault(match.diagnosis.cause, _finding(match))
        explained_lines.add(match.line)
    return tuple(findings.values())


def _finding(match: _SignMatch) -> Finding:
    diagnosis = match.diagnosis
    sure = match.strength >= Strength.LIKELY
    summary = diagnosis.summary if sure else f"Possibly: {diagnosis.summary}"
    return Finding(
        cause=diagnosis.cause,
        severity=Severity.ERROR if sure else Severity.WARNING,
        message=f"{summary} Line {match.line}: {match.quote}",
        remedy=match.provider or diagnosis.remedy,
    )


def read_blocks(stream: BufferedIOBase) -> Iterator[Block]:
    """Yield the log in blocks, each of which repeats the end of the one before it."""
    line = 1
    tail = b""
    for piece in _cut_at_lines(_read_pieces(stream)):
        data = tail + _strip_decoration(piece)
        yield Block(data, line)
        start = max(len(data) - _OVERLAP, 0)
        if start:  # repeat whole lines: a part of one may lack what marks it as harmless
            start = data.rfind(b"\n", max(start - _OVERLAP, 0), start) + 1 or start
        line += data.count(b"\n", 0, start)
        tail = data[start:]


def _read_pieces(stream: BufferedIOBase) -> Iterator[bytes]:
    """Read the log in pieces of UTF-8. A BOM decides its encoding, and other bytes are replaced."""
    pieces = iter(partial(stream.read, BLOCK_SIZE), b"")
    texts, _ = webencodings.iter_decode(pieces, webencodings.UTF8)
    for text in texts:
        yield text.encode()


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


def _strip_decoration(data: bytes) -> bytes:
    if b"\x1b" in data:
        data = _COLOUR.sub(b"", data.replace(b"\0", b""))
    if b"\\" in data or (b"^" in data and b"^[" in data) or (b"#" in data and b"#033" in data):
        data = _WRITTEN_COLOUR.sub(b"", data)
    for written, meant in _SPELLINGS:
        if written[:1] in data:  # the search for one byte is many times faster
            data = data.replace(written, meant)
    return data
