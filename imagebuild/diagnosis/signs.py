"""The messages that point to each cause, read from `data/`, and a quick way to match them.

Logs repeat themselves: without its digits, a megabyte has few different lines, and those have few
different words. A pattern is run only if all the words that it needs are among them, and then only
around the rarest.
"""

import re
import string
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from imagebuild.model.finding import Cause

_LETTERS = string.ascii_lowercase.encode() + bytes(range(0x80, 0x100))
_ONLY_LETTERS = bytes(byte if byte in _LETTERS else ord(" ") for byte in range(256))
_LONGEST_LINE = 400  # a longer one may hold several messages
_WORD_END = 40
_LONGEST_MESSAGE = 1500
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]])*\]")
_REPEATED = re.compile(rf"({_ESCAPE_OR_CLASS.pattern}|\.)([*+]?)")
_BOUNDS = {"": "", "*": "{0,240}", "+": "{1,240}"}
_INNERMOST_GROUP = re.compile(r"\((\?P<\w+>|\?<?[!=])?([^()]*)\)")
_OPTIONAL = re.compile(r"(@\d+;|.)(\?|\*|\{0)")
_NEEDED = re.compile(r"([a-z]{3,}|[^\x00-\x7f]+)|@(\d+);")

# The words that a pattern needs: alternatives, one of which must have all of its parts in the text.
Needs = tuple[tuple["bytes | Needs", ...], ...]
_FRAGMENT = re.compile(r"(?<!\?P)<([a-z_]+)>")


@dataclass(frozen=True)
class Pattern:
    """A regular expression in lower case, with two changes.

    A space matches any white space, so that a message may wrap there. And `*` and `+` repeat
    at most 240 times, `.*` as few as it can, so that an endless line takes linear time.
    """

    source: str

    @cached_property
    def regex(self) -> re.Pattern[bytes]:
        """The compiled expression, for a text in lower case."""
        text = self.source.replace(" ", r"\s{1,80}").replace(".*", ".*?")
        text = _REPEATED.sub(lambda part: part[1] + _BOUNDS[part[2]], text)
        return re.compile(text.encode(), re.MULTILINE)

    @cached_property
    def needs(self) -> Needs:
        """The words without which the pattern cannot match."""
        groups: list[Needs] = []

        def read(text: str) -> Needs:
            choices = []
            for choice in _OPTIONAL.sub("#", text).split("|"):
                parts: list[bytes | Needs] = []
                for word, group in _NEEDED.findall(choice):
                    parts.append(word.encode() or groups[int(group)])
                choices.append(tuple(parts))
            return tuple(choices)

        def set_aside(group: re.Match[str]) -> str:
            if (group[1] or "").endswith(("!", "=")):  # a lookahead or lookbehind
                return "#"
            groups.append(read(group[2]))
            return f"@{len(groups) - 1};"

        text = _ESCAPE_OR_CLASS.sub("#", self.source)
        while _INNERMOST_GROUP.search(text):
            text = _INNERMOST_GROUP.sub(set_aside, text)
        return read(text)


class Vocabulary:
    """The words of a lower-case text, without those that only its `harmless` lines have."""

    def __init__(self, text: bytes, harmless: Pattern) -> None:
        self._text = text
        self._count = cache(text.count)
        lines = set(text.translate(None, string.digits.encode()).split(b"\n"))
        self._index_words(lines)
        if self.allows(harmless):
            self._index_words(
                each
                for each in lines
                if len(each) > _LONGEST_LINE or b"\r" in each or not harmless.regex.search(each)
            )

    def _index_words(self, lines: Iterable[bytes]) -> None:
        words = set(b" ".join(lines).translate(_ONLY_LETTERS).split())
        # Of an endless run of letters, only the ends can belong to a message.
        ends = (
            word if len(word) < 2 * _WORD_END else word[:_WORD_END] + word[-_WORD_END:]
            for word in words
        )
        self._has = cache(b" ".join(ends).__contains__)

    def allows(self, pattern: Pattern) -> bool:
        """Return False only if the pattern cannot match the text."""
        return self._satisfies(pattern.needs)

    def matches(self, pattern: Pattern) -> Iterator[re.Match[bytes]]:
        """Yield the pattern's matches, searching only around its rarest words."""
        if self.allows(pattern):
            for start, end in self._spans_around(self._rarest_words(pattern.needs)):
                yield from pattern.regex.finditer(self._text, start, end)

    def _rarest_words(self, needs: Needs) -> set[bytes]:
        """Return words of which every match holds one. The empty word is everywhere."""
        words: set[bytes] = set()
        for parts in needs:
            if self._satisfies((parts,)):
                choices = ({p} if isinstance(p, bytes) else self._rarest_words(p) for p in parts)
                words |= min(choices, key=self._frequency, default={b""})
        return words

    def _frequency(self, words: set[bytes]) -> int:
        return sum(map(self._count, words))

    def _spans_around(self, words: set[bytes]) -> list[tuple[int, int]]:
        if self._frequency(words) * _LONGEST_MESSAGE > len(self._text):
            return [(0, len(self._text))]
        spans: list[tuple[int, int]] = []
        places = []
        for word in words:
            places += [match.start() for match in re.finditer(word, self._text)]
        for place in sorted(places):
            start = max(place - _LONGEST_MESSAGE, 0)
            if spans and start <= spans[-1][1]:
                start = spans.pop()[0]
            spans.append((start, place + _LONGEST_MESSAGE))
        return spans

    def _satisfies_part(self, part: "bytes | Needs") -> bool:
        if isinstance(part, bytes):
            return self._has(part)
        return self._satisfies(part)

    def _satisfies(self, needs: Needs) -> bool:
        return any(all(map(self._satisfies_part, parts)) for parts in needs)


class Strength(IntEnum):
    """How surely a message points to its cause."""

    NOTICE = 1  # programs often carry on after it
    POSSIBLE = 2  # a symptom that other causes share
    LIKELY = 3
    CERTAIN = 4  # the message names the cause


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """A cause with its explanation and remedy, and the conditions under which it applies."""

    cause: Cause
    summary: str
    remedy: str
    unless: Pattern | None  # on the same line, this means that the message is about something else
    needs: tuple[Pattern, ...]  # one of these must be somewhere in the log
    refuted_by: tuple[Pattern, ...]  # and none of these
    library: Pattern | None  # it applies if one of these libraries is missing


@dataclass(frozen=True, eq=False)
class Sign:
    """A log message that points to a diagnosis."""

    pattern: Pattern
    strength: Strength
    diagnosis: Diagnosis | None  # None if it depends on the library that the pattern captures


@dataclass(frozen=True)
class SignTable:
    """Every sign and diagnosis, and the patterns that weaken or excuse a match."""

    diagnoses: tuple[Diagnosis, ...]
    signs: tuple[Sign, ...]
    harmless_line: Pattern
    excusing_line: Pattern
    notice_line: Pattern
    warning_line: Pattern
    optional_library: Pattern
    other_failures: tuple[Pattern, ...]  # they show that the program outlived a mere notice

    @cached_property
    def circumstances(self) -> frozenset[Pattern]:
        """The patterns that are searched for only to support or refute a diagnosis."""
        own: list[Pattern] = []
        for diagnosis in self.diagnoses:
            own += diagnosis.needs + diagnosis.refuted_by
        return frozenset((*own, *self.other_failures))

    def diagnosis_for(self, library: bytes) -> Diagnosis | None:
        """Return the diagnosis for a missing library, or None if it is optional or unknown."""
        if self.optional_library.regex.match(library):
            return None
        fitting = (
            each for each in self.diagnoses if each.library and each.library.regex.match(library)
        )
        return next(fitting, None)


@cache
def load_signs() -> SignTable:
    """Return the table of signs, read once from the data files."""
    common = _read_data("common")
    fragments: dict[str, str] = common["fragments"]

    def pattern(text: str) -> Pattern:
        while _FRAGMENT.search(text):
            text = _FRAGMENT.sub(lambda name: fragments[name[1]], text)
        return Pattern(text)

    def any_of(texts: list[str] | None) -> Pattern | None:
        if not texts:
            return None
        return pattern("|".join(texts))

    def signs_in(table: Mapping[str, Any], diagnosis: Diagnosis | None) -> Iterator[Sign]:
        for strength in Strength:
            for text in table.get(strength.name.lower(), ()):
                yield Sign(pattern(text), strength, diagnosis)

    diagnoses = []
    signs = list(signs_in(common["missing_library"], None))
    tables = []
    for name in common["files"]:
        tables += _read_data(name)["diagnosis"]
    for table in tables:
        diagnosis = Diagnosis(
            cause=Cause(table["cause"]),
            summary=table["summary"],
            remedy=" ".join(table["remedy"].split()),
            unless=any_of(table.get("unless")),
            needs=tuple(map(pattern, table.get("needs", ()))),
            refuted_by=tuple(map(pattern, table.get("refuted_by", ()))),
            library=any_of(table.get("libraries")),
        )
        diagnoses.append(diagnosis)
        signs += signs_in(table, diagnosis)
    return SignTable(
        diagnoses=tuple(diagnoses),
        signs=tuple(signs),
        harmless_line=pattern("|".join(common["harmless_lines"])),
        excusing_line=pattern("|".join(common["excusing_lines"])),
        notice_line=pattern("|".join(common["notice_lines"])),
        warning_line=pattern("|".join(common["warning_lines"])),
        optional_library=pattern("<optional_library>"),
        other_failures=tuple(map(pattern, common["other_failures"])),
    )


def _read_data(name: str) -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("data", f"{name}.toml").read_text("utf-8"))
