"""Finds the causes of a failure in its log, and ranks them."""

import gzip
import io
import re
import string
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from imagebuild.explain.blocks import Block, read_blocks
from imagebuild.explain.pattern import Pattern, Vocabulary
from imagebuild.explain.signs import Diagnosis, Sign, SignTable, Strength, load_signs
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Cause, Finding, Severity

_GZIP = b"\x1f\x8b"
_REACH = 400  # how much of a line, on each side of a match, is read for its meaning
_QUOTED = 120  # and how much is quoted
_DIGITS = string.digits.encode()
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


@dataclass(frozen=True)
class _SignMatch:
    diagnosis: Diagnosis
    strength: Strength
    line: int
    quote: str


@dataclass(frozen=True)
class _LogMatches:
    matches: tuple[_SignMatch, ...]  # the first of each diagnosis and strength
    circumstances: frozenset[Pattern]


def explain_text(text: str) -> tuple[Finding, ...]:
    """Return the causes of a failure that a log's text shows, the likeliest first."""
    return _explain(io.BytesIO(text.encode(errors="replace")))


def explain_file(path: Path) -> tuple[Finding, ...]:
    """Return the causes that a log file shows. Raise InputError if it cannot be read."""
    try:
        with path.open("rb") as stream:
            return explain_stream(stream)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its owner."
        ) from error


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


def _explain(stream: io.BufferedIOBase) -> tuple[Finding, ...]:
    table = load_signs()
    return _rank_causes(_find_matches(read_blocks(stream), table), table)


def _find_matches(blocks: Iterable[Block], table: SignTable) -> _LogMatches:
    earliest: dict[tuple[Diagnosis, Strength], _SignMatch] = {}
    circumstances: set[Pattern] = set()
    for block in blocks:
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
                    earliest[diagnosis, strength] = _SignMatch(diagnosis, strength, line, quote)
    return _LogMatches(tuple(earliest.values()), frozenset(circumstances))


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
    lowest, highest = max(match.start() - _REACH, 0), match.end() + _REACH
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


def _rank_causes(evidence: _LogMatches, table: SignTable) -> tuple[Finding, ...]:
    """Return one finding for each cause: the strongest sign first, and of equals the earliest."""
    failed_otherwise = not evidence.circumstances.isdisjoint(table.other_failures)
    supported = [
        match
        for match in evidence.matches
        if _is_supported(match, evidence)
        and not (failed_otherwise and match.strength is Strength.NOTICE)
    ]
    order = {diagnosis: position for position, diagnosis in enumerate(table.diagnoses)}
    supported.sort(key=lambda each: (-each.strength, each.line, order[each.diagnosis]))
    findings: dict[Cause, Finding] = {}
    explained_lines = set()
    for match in supported:
        if match.strength >= Strength.LIKELY or match.line not in explained_lines:
            findings.setdefault(match.diagnosis.cause, _finding(match))
        explained_lines.add(match.line)
    return tuple(findings.values())


def _is_supported(match: _SignMatch, evidence: _LogMatches) -> bool:
    diagnosis, seen = match.diagnosis, evidence.circumstances
    supported = not diagnosis.needs or not seen.isdisjoint(diagnosis.needs)
    return supported and seen.isdisjoint(diagnosis.refuted_by)


def _finding(match: _SignMatch) -> Finding:
    diagnosis, sure = match.diagnosis, match.strength >= Strength.LIKELY
    summary = diagnosis.summary if sure else f"Possibly: {diagnosis.summary}"
    return Finding(
        cause=diagnosis.cause,
        severity=Severity.ERROR if sure else Severity.WARNING,
        message=f"{summary} Line {match.line}: {match.quote}",
        remedy=diagnosis.remedy,
    )
