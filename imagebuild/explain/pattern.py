"""Patterns of messages, and a cheap test of whether one can match at all.

Logs repeat themselves: without its digits, a megabyte has few different lines, and those have few
different words. A pattern is run only if all the words that it needs are among them, and then only
around the rarest.
"""

import re
import string
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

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
            return tuple(
                tuple(
                    word.encode() or groups[int(group)] for word, group in _NEEDED.findall(choice)
                )
                for choice in _OPTIONAL.sub("#", text).split("|")
            )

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
        self._text, self._count = text, cache(text.count)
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
        places = (each.start() for word in words for each in re.finditer(word, self._text))
        for place in sorted(places):
            start = max(place - _LONGEST_MESSAGE, 0)
            if spans and start <= spans[-1][1]:
                start = spans.pop()[0]
            spans.append((start, place + _LONGEST_MESSAGE))
        return spans

    def _satisfies(self, needs: Needs) -> bool:
        return any(
            all(
                self._has(part) if isinstance(part, bytes) else self._satisfies(part)
                for part in parts
            )
            for parts in needs
        )
