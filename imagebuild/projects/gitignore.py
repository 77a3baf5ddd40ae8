"""Reads `.gitignore` files, for the folders that Git cannot be asked about."""

import codecs
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Final

from pathspec import PathSpec

from imagebuild.projects.dockerignore import ANY_NAME, DockerPattern, literal, without_named_classes
from imagebuild.util.files import check_decoded, open_input, read_text

GITIGNORE: Final = ".gitignore"

# pathspec lets a folder's pattern match all that is in it. With this after both the pattern and
# the path, only the path itself can match, as in Git.
_END: Final = "/\0"


@dataclass(frozen=True)
class GitPattern:
    """One line of an ignore file."""

    home: str  # the absolute path of the folder that it applies to, with a last slash
    glob: str  # from there, with no `!` and no slash at either end
    is_exception: bool
    is_for_folders: bool
    regex: re.Pattern[str]

    def matches(self, path: str, is_folder: bool) -> bool:
        """Return True if it matches this absolute path itself."""
        if not path.startswith(self.home) or (self.is_for_folders and not is_folder):
            return False
        return bool(self.regex.match(path[len(self.home) :] + _END))


@dataclass(frozen=True)
class GitIgnore:
    """The patterns of some ignore files, the weakest first."""

    patterns: tuple[GitPattern, ...] = ()

    def with_file(self, file: Path, home: Path | None = None) -> "GitIgnore":
        """Add the patterns of a file, if it exists. By default they apply to its own folder."""
        if not file.is_file() or (file.is_symlink() and home is None):  # Git follows no such link
            return self
        folder = f"{home or file.parent}".rstrip("/") + "/"
        parsed = (_parse(line, folder) for line in _pattern_lines(file))
        return GitIgnore((*self.patterns, *filter(None, parsed)))

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """Return what the last matching pattern says, whatever holds for the folders above."""
        text = str(path)
        for pattern in reversed(self.patterns):
            if pattern.matches(text, is_folder):
                return not pattern.is_exception
        return False

    def ignores_with_parents(self, path: Path, is_folder: bool) -> bool:
        """Return True if a path, or any folder above it, is ignored."""
        if not self.patterns:
            return False
        return self.ignores(path, is_folder) or any(self.ignores(p, True) for p in path.parents)

    def sparing(self, folder: Path) -> "GitIgnore":
        """Drop the patterns that match whatever is in a folder."""
        anything = f"{folder}/{ANY_NAME}"
        return GitIgnore(tuple(p for p in self.patterns if not p.matches(anything, True)))

    def docker_patterns(self, context: Path) -> list[str]:
        """Return Docker's patterns for what these ignore in a build context, less any exception."""
        found = []
        for pattern in self.patterns:
            glob = _from_context(pattern, context)
            if glob and not pattern.is_exception:
                glob = re.sub(r"^[!#]", r"\\\g<0>", without_named_classes(glob))
                with suppress(ValueError):  # what Docker cannot read is left out by name
                    found.append(str(DockerPattern.parse(glob.replace("[!", "[^"))))
        return found


def is_misread_by_git(file: Path) -> bool:
    """Return True for an ignore file in UTF-16, or with lines that end in a carriage return alone.

    Git finds no pattern in one. Raise InputError for a file whose patterns nobody can be sure of.
    """
    if not file.is_file() or not _pattern_lines(file):
        return False
    with open_input(file) as stream:
        data = stream.read()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return is_utf16 or (b"\r" in data and b"\n" not in data)


def _pattern_lines(file: Path) -> list[str]:
    lines = []
    for number, line in enumerate(read_text(file).split("\n"), start=1):
        if line and not line.startswith("#"):
            check_decoded(line, file, number)
            lines.append(line)
    return lines


def _from_context(pattern: GitPattern, context: Path) -> str | None:
    home = PurePosixPath(pattern.home)
    if home.is_relative_to(context):
        return f"{literal(str(home.relative_to(context)))}/{pattern.glob}".removeprefix("./")
    if not context.is_relative_to(home):
        return None
    if pattern.glob.startswith("**/"):
        return pattern.glob
    start = f"{context.relative_to(home)}/"
    if pattern.glob.startswith(start):
        return pattern.glob.removeprefix(start)
    return None


def _parse(line: str, home: str) -> GitPattern | None:
    line = re.sub(r"(?<!\\) +$", "", line)
    glob = line.removeprefix("!").removesuffix("/")
    if not glob.strip("/"):
        return None
    if "/" not in glob:
        glob = f"**/{glob}"
    glob = glob.removeprefix("/")
    if glob == "**" or glob.endswith("/**"):
        glob += "/*"
    try:
        spec = PathSpec.from_lines("gitignore", [f"/{without_named_classes(glob)}{_END}"])
    except (ValueError, re.error):  # Git passes over a malformed pattern too
        return None
    for compiled in spec.patterns:
        if compiled.regex:
            return GitPattern(home, glob, line.startswith("!"), line.endswith("/"), compiled.regex)
    return None
