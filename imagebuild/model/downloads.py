"""Files that an image takes from elsewhere: an address, Hugging Face's hub or another image."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Final, NamedTuple

HUB_SCHEME: Final = "hf://"
DEFAULT_REVISION: Final = "main"
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_HUB_ADDRESS = re.compile(
    rf"{HUB_SCHEME}(?:(?P<kind>model|dataset|space)s/)?(?P<name>{_NAME}(?:/{_NAME})?)"
    rf"(?:@(?P<revision>refs/(?:pr|convert)/{_NAME}|{_NAME}))?/?",
    re.ASCII,
)


class OriginKind(StrEnum):
    """The kinds of places that files come from."""

    ADDRESS = "address"
    HUB = "hub"
    IMAGE = "image"


class HubRepository(NamedTuple):
    """A revision of a repository on Hugging Face's hub."""

    kind: str  # model, dataset or space
    name: str
    revision: str

    @classmethod
    def parse(cls, address: str) -> "HubRepository":
        """Read `hf://ORG/REPO@REVISION`, or raise ValueError."""
        match = _HUB_ADDRESS.fullmatch(address)
        if match is None or ".." in address or "--" in match["name"]:
            raise ValueError(
                f"write {HUB_SCHEME}ORG/REPO, perhaps with @REVISION, and name the files that you"
                " want under `include`"
            )
        return cls(match["kind"] or "model", match["name"], match["revision"] or DEFAULT_REVISION)

    @property
    def path(self) -> str:
        """Its path on the hub."""
        if self.kind == "model":
            return self.name
        return f"{self.kind}s/{self.name}"

    @property
    def cache_folder(self) -> str:
        """Its folder in the cache of Hugging Face's libraries."""
        return "--".join([f"{self.kind}s", *self.name.split("/")])

    def __str__(self) -> str:
        return f"{HUB_SCHEME}{self.path}@{self.revision}"


@dataclass(frozen=True, order=True)
class Origin:
    """What the lock pins of a download: its place, and which files are wanted."""

    kind: OriginKind
    address: str  # or an image's name
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    sha256: str = ""  # if the user states it

    @property
    def repository(self) -> HubRepository:
        """The repository, if it is on the hub."""
        return HubRepository.parse(self.address)

    @property
    def name(self) -> str:
        """What `lock --upgrade-package` calls it."""
        if self.kind is OriginKind.HUB:
            return self.repository.name
        return self.address


@dataclass(frozen=True)
class Download:
    """An entry of `files` that is not beside the matrix."""

    origin: Origin
    destination: str  # absolute. Empty for the cache of Hugging Face's libraries
    path: str = ""  # in the other image, or the name that an address ends with
    mode: int = 0o644  # of a file from an address


@dataclass(frozen=True)
class PinnedFile:
    """One file of a download."""

    path: str  # in its repository. A file at an address has none
    sha256: str
    size: int


@dataclass(frozen=True)
class LockedDownload:
    """An origin, pinned."""

    origin: Origin
    revision: str = ""  # a repository's commit, or an image's digest
    files: tuple[PinnedFile, ...] = ()

    @property
    def size(self) -> int:
        """The bytes of all its files."""
        return sum(file.size for file in self.files)

    @property
    def version(self) -> str:
        """A short name for what is pinned."""
        return (self.revision.removeprefix("sha256:") or self.files[0].sha256)[:12]

    def only(self, files: tuple[PinnedFile, ...]) -> "LockedDownload":
        """Return a part of it. The patterns are dropped, so that they count in no hash."""
        return replace(self, origin=Origin(self.origin.kind, self.origin.address), files=files)


def checked_path(path: str) -> str:
    """Return the path of a repository's file. Raise ValueError if an image cannot hold it."""
    for name in path.split("/"):
        if name in ("", ".", "..") or name.startswith(".wh.") or not name.isprintable():
            raise ValueError(f"an image cannot hold a file named {path[:200]!r}")
    return path
