"""What a matrix, or a project's own files, say about where packages come from and which win."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, Final, Self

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
    """Which packages an index serves, beside those that are named for it."""

    EXPLICIT = "explicit"  # no others
    EXTRA = "extra"  # those that the default index lacks
    DEFAULT = "default"  # all that it has, apart from the GPU stack


@dataclass(frozen=True)
class PackageIndex:
    """A package index that the user named."""

    name: str
    url: str  # for a flat one, also a folder relative to the matrix file
    packages: tuple[str, ...] = ()
    role: IndexRole = IndexRole.EXPLICIT
    is_flat: bool = False  # one page of links, as pip's `--find-links` reads

    @property
    def source(self) -> str:
        """Its name in a lock and in the site settings."""
        return f"{FLAT_INDEX if self.is_flat else NAMED_INDEX}{self.name}"


@dataclass(frozen=True)
class Dependencies:
    """All that steers a resolution, beside the requirements by name."""

    references: tuple[DirectReference, ...] = ()
    indexes: tuple[PackageIndex, ...] = ()
    constraints: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()  # the pins of another tool's lock, which hold wherever they fit
    hashes: tuple[tuple[str, str], ...] = ()  # a pin, and a SHA-256 that its file may have
    no_binary: tuple[str, ...] = ()
    build_requires: tuple[tuple[str, str], ...] = ()  # a package, and a requirement of its build
    exclude_newer: tuple[str, ...] = ()  # times in UTC, of which the earliest counts
    conda: tuple[str, ...] = ()  # specs for conda-forge
    environment: tuple[str, ...] = ()  # specs of a conda environment file, which PyPI may serve

    def __add__(self, later: Self) -> Self:
        """Join both in order, without repeats."""
        merged: dict[str, Any] = {
            each.name: tuple(dict.fromkeys(getattr(self, each.name) + getattr(later, each.name)))
            for each in fields(self)
        }
        return type(self)(**merged)

    def __bool__(self) -> bool:
        return any(vars(self).values())
