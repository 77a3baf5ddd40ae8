"""Parses YAML into dicts, lists and text, keeping the line of every entry.

No scalar is converted, so `3.10` is never `3.1` and `no` is never False. The tree is built from
the parser's events, which lets the limits stop a file before it has used time or memory.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Final

import yaml

from imagebuild.model.errors import InputError
from imagebuild.util.files import HOW_TO_CONVERT, UNDECODED

DEPTH_LIMIT: Final = 32
VALUE_LIMIT: Final = 500_000  # counted with every alias expanded
TEXT_LIMIT: Final = 32_000_000  # characters, likewise

_MOST_SHOWN = 50
_LONGEST_MESSAGE = 400
# A password may hold a slash. After a host and a path, an @ starts a Git revision.
_LOGIN = re.compile(
    r"(?<=://)(?!([\w-]+(\.[\w-]+)+(:\d+)?)?/)\S*@|[^\s'\"/:@]+:[^\s/@]+@(?!sha256:)"
)

# Only white space, or the fence that came along from a web page.
_BLANK_LINE = re.compile(r"^([ \t\xa0\u3000]+|```\w*)$", re.MULTILINE)
_INDENT = re.compile(r"^[ \xa0]+", re.MULTILINE)
_TYPOS = (
    (re.compile(r"^ *(- *)?\t"), "it is indented with a tab; YAML allows only spaces"),
    (re.compile(r"^ *\u3000"), "it is indented with a full-width space; use plain spaces"),
    (re.compile(r"^[\w\s-]+\uff1a"), "it has a full-width colon; use `: `"),
    (re.compile(r"^(<{7}|={7}|>{7})"), "it holds a merge conflict; resolve it"),
    (re.compile(r"^\s*[\w-]+:[^\s]"), "a key needs a space after its colon"),
    (re.compile(r"^\s*[\w-]+\s*="), "write `key: value`, not `key = value`"),
)
_TOO_DEEP = f"nested deeper than the limit of {DEPTH_LIMIT}"
_NOT_UTF8 = f"this line has bytes that are not UTF-8. {HOW_TO_CONVERT}"
_NULL = re.compile(r"|~|null|Null|NULL")
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|merge)")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True, order=True)
class Problem:
    """Something that is wrong in a file, with its line."""

    line: int
    message: str


class YamlMapping(dict[str, "YamlValue"]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


class YamlList(list["YamlValue"]):
    """A list that knows the line of each item."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[int] = []


YamlValue = YamlMapping | YamlList | str | None


@dataclass(frozen=True)
class YamlTree:
    """A parsed YAML document."""

    root: YamlValue
    problems: tuple[Problem, ...]  # those that do not stop the reading, such as a repeated key


class YamlSyntaxError(ValueError):
    """The text is not YAML, or is past a limit."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.problem = Problem(line, message)


def parse_yaml(text: str) -> YamlTree:
    """Parse one YAML document. Raise YamlSyntaxError if it is broken or past a limit."""
    text = _clean_pasted_text(text)
    try:
        return _TreeBuilder(text).document()
    except yaml.YAMLError as error:
        problem = _syntax_problem(error, text)
        too_deep = "nesting depth" in str(error)  # libyaml reads ahead, and meets its own limit
        raise YamlSyntaxError(problem.line, _TOO_DEEP if too_deep else problem.message) from None


def file_error(path: Path, problems: Iterable[Problem], remedy: str = "") -> InputError:
    """Return one error that lists every problem as `file:line: message`, in the file's order."""
    ordered = sorted(set(problems))
    lines = [f"{path}:{each.line}: {_safe_to_show(each.message)}" for each in ordered[:_MOST_SHOWN]]
    if len(ordered) > _MOST_SHOWN:
        lines.append(f"and {len(ordered) - _MOST_SHOWN} more")
    if len(lines) > 1:
        lines.insert(0, f"{path} has {len(ordered)} problems:")
    return InputError("\n  ".join(lines), remedy)


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the advice for an unknown word: the closest known one, or else all of them."""
    choices = list(known)
    close = get_close_matches(word[:100], choices, n=1)
    if close:
        return f"did you mean {close[0]!r}?"
    return f"use one of: {', '.join(choices)}"


def typo_in(line: str) -> str | None:
    """Return a description of the common typing mistake in a line, or None."""
    return next((message for pattern, message in _TYPOS if pattern.search(line)), None)


def _safe_to_show(message: str) -> str:
    """Shorten a message and hide its passwords, since it may quote any value."""
    if len(message) > _LONGEST_MESSAGE:
        # Whole words only, so that no cut falls between a password and its `@`.
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half].rpartition(' ')[0]} ... {message[-half:].partition(' ')[2]}"
    return _LOGIN.sub("***@", message)


def _clean_pasted_text(text: str) -> str:
    """Replace the stray characters of pasted text that have one meaning. Line numbers stay."""
    text = _BLANK_LINE.sub("", text).removesuffix("\x1a")
    if "\xa0" in text:  # a web page's indentation
        text = _INDENT.sub(lambda indent: " " * len(indent[0]), text).replace(":\xa0", ": ")
    return text


def _syntax_problem(error: yaml.YAMLError, text: str) -> Problem:
    """Describe a parser's error without quoting the line, which may hold a password."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        bad = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, bad.start() if bad else 0) + 1
        return Problem(line, "this line holds a control character; remove it")
    lines = text.rstrip("\n").split("\n")
    found = min(error.problem_mark.line, len(lines) - 1)
    began = min(error.context_mark.line, found) if error.context_mark else found
    # The parser often notices a typo only on the line after it.
    for number in (found, began, max(found - 1, 0)):
        if typo := typo_in(lines[number][:200]):
            return Problem(number + 1, f"this line is not YAML: {typo}")
    context = error.context or ""
    if "flow" in context or "quoted scalar" in context:
        return Problem(
            began + 1,
            f"a bracket or quote that opens here is not closed as YAML expects ({error.problem}); "
            "close it, and quote any item that holds [ ] { } or `: `",
        )
    return Problem(
        (began if "simple key" in context else found) + 1,
        f"this line is not YAML ({error.problem}); check its indentation, "
        "and quote a value that holds `: ` or starts with a symbol",
    )


@dataclass(frozen=True)
class _Anchor:
    value: YamlValue
    values: int
    characters: int


class _TreeBuilder:
    def __init__(self, text: str) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(text, Loader=_LOADER)
        self._lines = text.split("\n")
        self._anchors: dict[str, _Anchor] = {}
        self._problems: list[Problem] = []
        self._values = 0
        self._characters = 0

    def document(self) -> YamlTree:
        root: YamlValue = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._value(event, depth=0)
                if value is not None and root is not None:
                    raise YamlSyntaxError(
                        _line(event), "a second document starts here; remove the `---` above it"
                    )
                root = root if value is None else value
        return YamlTree(root, tuple(self._problems))

    def _value(self, event: yaml.Event, depth: int) -> YamlValue:
        assert isinstance(event, yaml.NodeEvent)
        if depth > DEPTH_LIMIT:
            raise YamlSyntaxError(_line(event), _TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        tag = getattr(event, "tag", None)
        if tag and not _STANDARD_TAG.fullmatch(tag):
            raise YamlSyntaxError(
                _line(event), f"the tag {tag!r} has no meaning here; quote text that starts with !"
            )
        values = self._values
        characters = self._characters
        value: YamlValue
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value))
            if UNDECODED in event.value:
                self._problems.append(Problem(self._undecoded_line(event), _NOT_UTF8))
            value = None if not event.style and _NULL.fullmatch(event.value) else event.value
        else:
            self._count(event, 1, 0)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = self._items(depth + 1) if is_list else self._entries(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value, self._values - values, self._characters - characters
            )
        return value

    def _undecoded_line(self, event: yaml.ScalarEvent) -> int:
        """Return the first line of a value that has bytes that are not UTF-8."""
        for number in range(_line(event), len(self._lines) + 1):
            if UNDECODED in self._lines[number - 1]:
                return number
        return _line(event)

    def _alias(self, event: yaml.AliasEvent) -> YamlValue:
        anchored = self._anchors.get(event.anchor or "")
        if anchored is None:
            raise YamlSyntaxError(
                _line(event),
                f"*{event.anchor} names no anchor that ends above it; "
                "quote text that starts with *",
            )
        self._count(event, anchored.values, anchored.characters)
        return anchored.value

    def _count(self, event: yaml.Event, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > VALUE_LIMIT or self._characters > TEXT_LIMIT:
            raise YamlSyntaxError(
                _line(event),
                f"with its aliases expanded, the file passes the limit of {VALUE_LIMIT:,} values "
                f"or {TEXT_LIMIT:,} characters",
            )

    def _children(self) -> Iterator[yaml.Event]:
        event = next(self._events)
        while not isinstance(event, yaml.CollectionEndEvent):
            yield event
            event = next(self._events)

    def _items(self, depth: int) -> YamlList:
        items = YamlList()
        for event in self._children():
            value = self._value(event, depth)
            if value is not None:  # a bare `-` lists nothing
                items.append(value)
                items.lines.append(_line(event))
        return items

    def _entries(self, depth: int) -> YamlMapping:
        entries = YamlMapping()
        merged = list[YamlMapping]()
        for event in self._children():
            key = self._value(event, depth)
            value = self._value(next(self._events), depth)
            if key == "<<":
                merged += self._merge_sources(value, _line(event))
            elif not isinstance(key, str):
                message = "a key must be text; quote a value that starts with { or ["
                self._problems.append(Problem(_line(event), message))
            elif key in entries:
                message = f"{key!r} is already set on line {entries.lines[key]}; keep one of them"
                self._problems.append(Problem(_line(event), message))
            else:
                entries[key] = value
                entries.lines[key] = _line(event)
        for source in merged:
            for key in [key for key in source if key not in entries]:
                entries[key] = source[key]
                entries.lines[key] = source.lines[key]
        return entries

    def _merge_sources(self, value: YamlValue, line: int) -> list[YamlMapping]:
        sources = value if isinstance(value, YamlList) else [value]
        if not all(isinstance(source, YamlMapping) for source in sources):
            self._problems.append(Problem(line, "`<<` merges mappings only, as in `<<: *common`"))
        return [source for source in sources if isinstance(source, YamlMapping)]


def _line(event: yaml.Event) -> int:
    if event.start_mark:
        return event.start_mark.line + 1
    return 1
