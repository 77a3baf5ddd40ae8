"""Reads a `.dockerignore` as BuildKit does.

The Docker SDK's matcher gives other answers, so this one is held to a real build by a test.
"""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Final, Self

from imagebuild.model.errors import InputError
from imagebuild.util.files import check_decoded, read_text

DOCKERIGNORE: Final = ".dockerignore"
ANY_NAME: Final = "\N{REPLACEMENT CHARACTER}"  # a name that only a wildcard matches
_TOKEN = re.compile(r"\*\*/?|\\.|.", re.DOTALL)
_WILDCARD = re.compile(r"[*?\[\]\\]")
_NAMED_CLASSES = {
    "[:alnum:]": "A-Za-z0-9",
    "[:alpha:]": "A-Za-z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "A-Fa-f0-9",
}


@dataclass(frozen=True)
class DockerPattern:
    """One line of a `.dockerignore`."""

    glob: str
    is_exception: bool
    regex: re.Pattern[str]

    @classmethod
    def parse(cls, line: str) -> Self:
        """Read a line that is not blank. Raise ValueError if it is malformed."""
        glob = line.strip().removeprefix("!").strip()
        if not glob:
            raise ValueError("`!` needs a pattern after it")
        glob = posixpath.normpath(glob).lstrip("/") or "/"
        try:
            regex = re.compile(_as_regex(glob))
        except re.error:
            raise ValueError(f"{glob!r} is not a pattern") from None
        return cls(glob, line.strip().startswith("!"), regex)

    def __str__(self) -> str:
        if self.is_exception:
            return f"!{self.glob}"
        return self.glob


@dataclass(frozen=True)
class Verdict:
    """Whether a path is ignored, and the patterns that count as matched for all that is in it."""

    is_ignored: bool = False
    matched: frozenset[int] = frozenset()


@dataclass(frozen=True)
class DockerIgnore:
    """The patterns of a `.dockerignore`. Paths start at its folder."""

    patterns: tuple[DockerPattern, ...] = ()

    @classmethod
    def of(cls, lines: Iterable[str]) -> Self:
        """Read patterns that are known to be well formed."""
        return cls(tuple(map(DockerPattern.parse, lines)))

    @classmethod
    def read(cls, file: Path) -> Self:
        """Read a file. One that does not exist ignores nothing."""
        if not file.is_file():
            return cls()
        patterns = []
        for number, line in enumerate(read_text(file).split("\n"), start=1):
            if line.strip() and not line.startswith("#"):
                check_decoded(line, file, number)
                try:
                    patterns.append(DockerPattern.parse(line))
                except ValueError as error:
                    raise InputError(f"{file}:{number}: {error}.", "Mend that line.") from None
        return cls(tuple(patterns))

    def ignores(self, path: str) -> bool:
        """Return True if a path is left out."""
        return bool(self.patterns) and self._verdict(path).is_ignored

    def may_reach_into(self, folder: str) -> bool:
        """Return True if an exception might match something in an ignored folder."""
        for pattern in self.patterns:
            start = _WILDCARD.split(pattern.glob)[0]
            is_above = start != pattern.glob and f"{folder}/".startswith(start)
            if pattern.is_exception and (is_above or start.startswith(f"{folder}/")):
                return True
        return False

    def enters(self, folder: str) -> bool:
        """Return True if BuildKit looks inside an ignored folder.

        It takes `!a/*/**` for the plain path `a`, so alone that reaches no folder below `a`.
        """
        paths = self._exception_paths
        if any(map(_WILDCARD.search, paths)):
            return self.may_reach_into(folder)
        return any(f"{path}/".startswith(f"{folder}/") for path in paths)

    def sparing(self, folder: str) -> "DockerIgnore":
        """Drop the patterns that match a folder, one above it, or whatever is in it."""
        anything = f"{folder}/{ANY_NAME}"
        kept = (each for each in self.patterns if not DockerIgnore((each,)).ignores(anything))
        return DockerIgnore(tuple(kept))

    def _verdict(self, path: str) -> Verdict:
        folder = path.rpartition("/")[0]
        if folder not in self._folders:
            self._folders[folder] = self._verdict(folder)
        above = self._folders[folder]
        if not self._any_pattern.fullmatch(path):
            return above
        is_ignored = False
        matched = set(above.matched)
        for position, pattern in enumerate(self.patterns):
            # BuildKit does not try a pattern that would change nothing, so such a pattern is not
            # handed down to what is in the folder either.
            if pattern.is_exception == is_ignored and pattern.regex.fullmatch(path):
                matched.add(position)
            if position in matched:
                is_ignored = not pattern.is_exception
        return Verdict(is_ignored, frozenset(matched))

    @cached_property
    def _exception_paths(self) -> list[str]:
        globs = (each.glob for each in self.patterns if each.is_exception)
        return [glob.removesuffix("/**").removesuffix("/*") for glob in globs]

    @cached_property
    def _folders(self) -> dict[str, Verdict]:
        return {"": Verdict()}

    @cached_property
    def _any_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(each.regex.pattern for each in self.patterns))


def literal(path: str) -> str:
    """Return the pattern for one path. What a line cannot hold becomes a wildcard."""
    escaped = re.sub(r"[*?\[\]\\^]|^[!#]", r"\\\g<0>", path)
    return re.sub(r"[\n\r\ud800-\udfff]|^\s|\s$", "?", escaped)


def without_named_classes(glob: str) -> str:
    """Spell out classes such as `[[:digit:]]`, which Python's regular expressions lack."""
    for name, characters in _NAMED_CLASSES.items():
        glob = glob.replace(name, characters)
    return glob


def _as_regex(glob: str) -> str:
    if not _WILDCARD.search(glob):
        return re.escape(glob)
    if re.fullmatch(r"\*\*[^/*?\[\]\\][^*?\[\]\\]*", glob):  # such as `**.log`
        return "(?s:.*)" + re.escape(glob[2:])
    tokens = _TOKEN.findall(without_named_classes(glob))
    parts = []
    for position, token in enumerate(tokens, start=1):
        if token.startswith("**"):
            parts.append("(?s:.*)" if position == len(tokens) else "(?s:.*/)?")
        elif token == "*":
            parts.append("[^/]*")
        elif token == "?":
            parts.append("[^/]")
        elif token in ".+()|{}$":
            parts.append(f"\\{token}")
        else:
            parts.append(token)
    return "".join(parts)
