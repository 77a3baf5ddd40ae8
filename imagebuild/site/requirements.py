"""Python requirements: by name only, so that the lock can pin each from a named source."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imagebuild.model.errors import InputError
from imagebuild.site.files import read_text
from imagebuild.site.values import one_line, parse_local_path

_LONGEST = 1000
_MOST_FILES = 100
_ARCHIVE = re.compile(r"\.(whl|zip|tgz|tar(\.\w+)?)$", re.IGNORECASE)
_NESTED = re.compile(r"(?:-r|--requirement[ =])\s*(.+)")
_COMMENT = re.compile(r"(^|\s)#.*")
_FROM_SOURCE = "a Git commit or a folder goes under packages.source"
_HINTS = (
    (
        r"^(-i|-f|--(extra-)?index-url|--find-links|--trusted-host)",
        "mirrors go in the site settings",
    ),
    (r"^(-e|--editable|\.|/)|://", _FROM_SOURCE),
    (r"\s--hash", "leave out the hashes, since the lock records its own"),
    (r"(^|\s)-", "pip's options have no meaning here"),
    (r"^[<>=!~]", "quote a requirement that holds a comma"),
    (r"^[\w.-]+\s*=\s*\d", "write == for an exact version"),
    (r"", "write one such as numpy or numpy>=1.26"),
)


def parse_requirement(text: str) -> Requirement:
    """Parse a PEP 508 requirement. Raise ValueError if it is malformed or has an address."""
    if len(text) > _LONGEST:
        raise ValueError(f"a requirement has at most {_LONGEST} characters")
    try:
        requirement = Requirement(one_line(text.replace("\t", " ")))
    except (InvalidRequirement, RecursionError, SyntaxError):
        hint = next(hint for pattern, hint in _HINTS if re.search(pattern, text))
        raise ValueError(f"{text!r} is not a requirement; {hint}") from None
    if requirement.url or _ARCHIVE.search(requirement.name):
        raise ValueError(f"{text!r} names a file or an address; {_FROM_SOURCE}")
    if not re.fullmatch(r"[\w.*+!<>=~,-]*", str(requirement.specifier), re.ASCII):
        raise ValueError(f"{text!r} has a version that no package can have")
    if requirement.marker and re.search(r"[#$\\`]|\s-", str(requirement.marker)):
        raise ValueError(f"{text!r} has a marker with symbols that no platform's name has")
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def normalize_requirement(text: str) -> str:
    """Return a requirement in its canonical spelling."""
    return str(parse_requirement(text))


def read_requirements(text: str, folder: Path) -> tuple[str, ...]:
    """Return the requirements of a file and of those that it names with `-r`."""
    files = [parse_local_path(text, folder, "file")]
    found, faults = [], []
    for name in files:  # which grows
        for number, line in _logical_lines(folder / name):
            try:
                if nested := _NESTED.fullmatch(line):
                    beside = posixpath.join(posixpath.dirname(name), nested[1])
                    if (path := parse_local_path(beside, folder, "file")) not in files:
                        files.append(path)
                else:
                    found.append(normalize_requirement(line))
            except ValueError as error:
                faults.append(f"{name}:{number}: {error}")
        if len(files) > _MOST_FILES:
            raise ValueError(f"{text!r} names more files than the limit of {_MOST_FILES}")
    if faults:
        more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
        raise ValueError(". ".join(faults[:3]) + more)
    return tuple(found)


def _logical_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, without comments, joining those that end in a backslash."""
    try:
        lines = read_text(path).split("\n")
    except InputError as error:
        raise ValueError(error.message) from None
    parts: list[str] = []
    for number, line in enumerate([*lines, ""], start=1):
        parts.append(_COMMENT.sub("", line).strip())
        if not parts[-1].endswith("\\"):
            if whole := " ".join(part.removesuffix("\\").strip() for part in parts).strip():
                yield number - len(parts) + 1, whole
            parts = []
