"""What a matrix, or a project's own files, say about where packages come from and which win."""

from dataclasses import dataclass, fields, replace
from enum import StrEnum
from typing import Any, Final, Self

from imagebuild.model.origins import PYPI

# What starts the name of a source that the user named.
NAMED_INDEX: Final = "index-"
FLAT_INDEX: Final = "links-"


class ReferenceKind(StrEnum):
    """What a direct reference points at."""

    WHEEL = "wheel"
    ARCHIVE = "archive"
    GIT = "git"
    FOLDER = "folder"


@dataclass(frozen=True)
class DirectReference:
    """A package that is named by its place, as in `name @ https://...` or `-e ./folder`."""

    kind: ReferenceKind
    location: str  # an address, or a path relative to the matrix file
    name: str = ""  # if it is stated
    extras: tuple[str, ...] = ()
    marker: str = ""
    revision: str = ""  # a branch, a tag or a commit; empty for the default branch
    subdirectory: str = ""
    hashes: tuple[str, ...] = ()  # the file must have one of these

    @property
    def is_local(self) -> bool:
        """Whether it lies in the matrix's folder."""
        return "://" not in self.location


class IndexRole(StrEnum):
    """Which packages an index serves, beside those that are named for it. PyPI serves the rest."""

    EXPLICIT = "explicit"  # no others
    FIRST = "first"  # all that it has, before any other index is asked
    BEST = "best"  # those of which it has the newest release, among the indexes of this role
    DEFAULT = "default"  # all that it has
    EXTRA = "extra"  # those of which it has a release that fits


@dataclass(frozen=True)
class PackageIndex:
    """A package index that the user named."""

    name: str
    url: str  # for a flat one, also a folder relative to the matrix file. Empty for PyPI
    packages: tuple[str, ...] = ()
    role: IndexRole = IndexRole.EXPLICIT
    is_flat: bool = False  # one page of links, as pip's `--find-links` reads
    marker: str = ""  # where `packages` are named for it

    @property
    def source(self) -> str:
        """Its name in a lock and in the site settings."""
        if not self.url:
            return PYPI
        prefix = FLAT_INDEX if self.is_flat else NAMED_INDEX
        return f"{prefix}{self.name}"

    @property
    def is_local(self) -> bool:
        """Whether it is a folder of wheels."""
        return bool(self.url) and "://" not in self.url


DEFAULT_INDEX: Final = PackageIndex(PYPI, "")


@dataclass(frozen=True)
class PinnedFile:
    """A wheel or a source archive in another tool's lock."""

    filename: str
    sha256: str = ""  # if the lock has it
    location: str = ""  # an address, or a path relative to the matrix file, if the lock has it


@dataclass(frozen=True)
class Pin:
    """A package in another tool's lock: a release and its files, or else a reference."""

    name: str
    version: str = ""
    marker: str = ""
    index: PackageIndex | None = None  # if the lock says
    files: tuple[PinnedFile, ...] = ()  # those for Linux
    reference: DirectReference | None = None

    @property
    def line(self) -> str:
        """The pin as a requirement."""
        line = f"{self.name}=={self.version}" if self.version else self.name
        if self.marker:
            return f"{line}; {self.marker}"
        return line


@dataclass(frozen=True)
class Dependencies:
    """All that steers a resolution, beside the requirements by name."""

    references: tuple[DirectReference, ...] = ()
    indexes: tuple[PackageIndex, ...] = ()
    constraints: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    kept: tuple[Pin, ...] = ()  # the pins of another tool's lock, which hold wherever they fit
    hashes: tuple[tuple[str, str], ...] = ()  # a pin, and a SHA-256 that its file may have
    no_binary: tuple[str, ...] = ()
    build_requires: tuple[tuple[str, str], ...] = ()  # a package, and a requirement of its build
    exclude_newer: tuple[str, ...] = ()  # times in UTC, of which the earliest counts
    conda: tuple[str, ...] = ()  # specs for conda-forge
    environment: tuple[str, ...] = ()  # specs of a conda environment file, which PyPI may serve
    gaps: tuple[str, ...] = ()  # requirements that a package must not meet, from Poetry's `||`
    files: tuple[str, ...] = ()  # the pyproject.toml files and locks that all this was read from

    def __add__(self, later: Self) -> Self:
        """Join both in order, without repeats."""
        merged: dict[str, Any] = {
            each.name: tuple(dict.fromkeys(getattr(self, each.name) + getattr(later, each.name)))
            for each in fields(self)
        }
        return type(self)(**merged)

    def __bool__(self) -> bool:
        return any(vars(replace(self, files=())).values())

    @property
    def kept_lines(self) -> list[str]:
        """The versions in `kept`, as requirements."""
        return [pin.line for pin in self.kept if pin.version]
