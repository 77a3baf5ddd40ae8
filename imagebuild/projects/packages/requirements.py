"""Reads requirements files, with pip's options."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from imagebuild.model.dependencies import DirectReference, IndexRole, PackageIndex
from imagebuild.projects import values
from imagebuild.projects.packages.listing import (
    Listing,
    check_encoding,
    index_name,
    joined,
    login_notes,
    package_name,
    parse_index_place,
    parse_package,
    text_in,
)

_MOST_FILES = 100
_MOST_SHOWN = 3
_BUILD_FILES = ("pyproject.toml", "setup.py")
_COMMENT = re.compile(r"(^|\s)#.*")
_FIRST_OPTION = re.compile(r"(?:^|\s)(?=--?[A-Za-z])")
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-C": "--config-settings",
}
_ROLES = {
    "--index-url": IndexRole.DEFAULT,
    "--extra-index-url": IndexRole.EXTRA,
    "--find-links": IndexRole.EXTRA,
}
# Options that an image has no use for, each with whether it takes a value.
_HARMLESS = {
    **dict.fromkeys(("--trusted-host", "--only-binary", "--use-feature", "--use-deprecated"), True),
    **dict.fromkeys(("--config-settings", "--global-option", "--install-option"), True),
    **dict.fromkeys(("--pre", "--prefer-binary", "--require-hashes", "--no-index"), False),
    **dict.fromkeys(("--no-build-isolation", "--no-cache-dir", "--upgrade", "-U"), False),
}
_WITH_VALUE = {*_LONG_NAMES.values(), *_ROLES, "--hash", "--no-binary"}


def read_requirements(path: str, folder: Path) -> Listing:
    """Return what a requirements file asks for, with the files that it names."""
    return read_lines(path, logical_lines(text_in(folder, path)), folder)


def read_lines(path: str, lines: Iterable[tuple[int, str]], folder: Path) -> Listing:
    """Return what these numbered lines of a file ask for."""
    reader = _Reader(folder)
    listing = reader.read(path, lines)
    if faults := reader.faults:
        more = ""
        if len(faults) > _MOST_SHOWN:
            more = f" (and {len(faults) - _MOST_SHOWN} more)"
        raise ValueError(". ".join(faults[:_MOST_SHOWN]) + more)
    return with_own_packages(listing)


def with_own_packages(listing: Listing) -> Listing:
    """Assign a file's packages to each extra index that it names, as its author meant."""
    names = tuple(sorted(set(map(package_name, listing.requirements))))
    indexes = []
    for index in listing.dependencies.indexes:
        if index.role not in (IndexRole.EXPLICIT, IndexRole.DEFAULT):
            index = replace(index, packages=names)
        indexes.append(index)
    return replace(listing, dependencies=replace(listing.dependencies, indexes=tuple(indexes)))


def logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, without comments, joining those that end in a backslash."""
    parts: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], start=1):
        parts.append(_COMMENT.sub("", line).strip())
        if not parts[-1].endswith("\\"):
            if whole := " ".join(part.removesuffix("\\").strip() for part in parts).strip():
                yield number - len(parts) + 1, whole
            parts = []


@dataclass
class _Reader:
    folder: Path
    faults: list[str] = field(default_factory=list)
    seen: set[tuple[str, str]] = field(default_factory=set)

    def read(self, path: str, lines: Iterable[tuple[int, str]]) -> Listing:
        found = []
        for number, line in lines:
            try:
                listing = self._line(path, line)
            except ValueError as error:
                self.faults.append(f"{path}:{number}: {error}")
            else:
                found.append(listing + Listing(notes=login_notes(path, line)))
        return joined(found) + Listing(included=(path,))

    def _line(self, path: str, line: str) -> Listing:
        check_encoding(line)
        package, *rest = _FIRST_OPTION.split(line, maxsplit=1)
        options = list(_options(rest[0])) if rest else []
        editable = [value for option, value in options if option == "--editable"]
        text = editable[0] if editable else package
        found = [self._option(path, *each) for each in options]
        if not text.strip():
            return joined(found)
        wanted = self._package(path, text.strip())
        is_here = isinstance(wanted, DirectReference) and wanted.location == "."
        if is_here and not any((self.folder / name).exists() for name in _BUILD_FILES):
            return Listing(notes=(f"{path}: this folder is no package, so it is not installed.",))
        hashes = [v.lower().removeprefix("sha256:") for o, v in options if o == "--hash"]
        hashes = [each for each in hashes if ":" not in each]  # the lock knows only SHA-256
        if isinstance(wanted, DirectReference):
            return joined([Listing.of(replace(wanted, hashes=(*wanted.hashes, *hashes))), *found])
        pin = f"{package_name(wanted)}{values.parse_requirement(wanted).specifier}"
        return joined(
            [Listing.of(wanted), Listing.steering(hashes=((pin, h) for h in hashes)), *found]
        )

    def _package(self, path: str, text: str) -> str | DirectReference:
        """Parse a package. pip's paths start where it runs: at the top, or else beside the file."""
        try:
            return parse_package(text, self.folder)
        except ValueError:
            return parse_package(text, self.folder, posixpath.dirname(path))

    def _option(self, path: str, option: str, value: str) -> Listing:
        if option in ("--requirement", "--constraint"):
            return self._nested(option, posixpath.join(posixpath.dirname(path), value), value)
        if option in _ROLES:
            place = parse_index_place(value, self.folder, posixpath.dirname(path))
            is_flat = option == "--find-links"
            index = PackageIndex(index_name(place), place, (), _ROLES[option], is_flat)
            return Listing.steering(indexes=[index])
        if option == "--no-binary" and ":" not in value:
            return Listing.steering(no_binary=map(values.parse_package_name, value.split(",")))
        if option in ("--editable", "--hash"):
            return Listing()
        return Listing(notes=(f"{path}: {option} has no effect here.",))

    def _nested(self, option: str, place: str, written: str) -> Listing:
        if "://" in written:
            raise ValueError("a lock cannot depend on a file at an address; keep a copy of it here")
        path = values.parse_local_path(place, self.folder, "file")
        if (option, path) in self.seen:
            return Listing()
        self.seen.add((option, path))
        if len(self.seen) > _MOST_FILES:
            raise ValueError(f"it names more files than the limit of {_MOST_FILES}")
        listing = self.read(path, logical_lines(text_in(self.folder, path)))
        if option == "--requirement":
            return listing
        constraints = (re.sub(r"\[.*?\]", "", line) for line in listing.requirements)
        return replace(listing, requirements=()) + Listing.steering(constraints=constraints)


def _options(text: str) -> Iterator[tuple[str, str]]:
    """Yield each option by its long name, with its value."""
    words = shlex.split(text.replace("\\", "/"))  # a backslash here is part of a Windows path
    while words:
        word = words.pop(0)
        if word.startswith("--"):
            option, _, value = word.partition("=")
        else:
            option = _LONG_NAMES.get(word[:2], word)
            value = word[2:]
        if option not in _WITH_VALUE and option not in _HARMLESS:
            raise ValueError(f"{option[:60]!r} is not an option of a requirements file")
        takes_rest = option in ("--editable", "--requirement", "--constraint")  # it may have spaces
        while words and (
            not words[0].startswith("-")
            if takes_rest
            else not value and _HARMLESS.get(option, True)
        ):
            value = f"{value} {words.pop(0)}".strip()
        if not value and _HARMLESS.get(option, True):
            raise ValueError(f"{option} needs a value")
        yield option, value
