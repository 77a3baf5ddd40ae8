"""What a project's file asks for, and the requirement lines that all kinds of file are made of."""

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from imagebuild.model.dependencies import (
    Dependencies,
    DirectReference,
    PackageIndex,
    Pin,
    ReferenceKind,
)
from imagebuild.model.errors import InputError
from imagebuild.projects import values
from imagebuild.site.addresses import check_address
from imagebuild.util.files import HOW_TO_CONVERT, UNDECODED, read_text

_NAMED = re.compile(r"([\w.-]+\s*(?:\[[^\]]*\])?)\s*@\s*(.+)")
_PLACE = re.compile(r"[\w+]+://|file:|git\+|\.{1,2}($|[/\\\[])|[\w.-]*[/\\]|\$\{")
_ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.(gz|bz2|xz))?)$", re.IGNORECASE)
_HERE = re.compile(r"^(file:(///)?)?(\$\{PROJECT_ROOT\}|\{root:uri\})/?|^file:(?!/)")
_LOGIN = re.compile(r"(?<=://)[^/]*@")
_REVISION = re.compile(r"\w[\w./+-]{0,200}", re.ASCII)


@dataclass(frozen=True)
class Listing:
    """The packages that a file asks for, and how they are to be resolved."""

    requirements: tuple[str, ...] = ()
    dependencies: Dependencies = Dependencies()
    notes: tuple[str, ...] = ()
    python: tuple[str, ...] = ()  # specifiers, for `init`
    cuda: tuple[str, ...] = ()  # releases that it names outright, for `init`
    included: tuple[str, ...] = ()  # the requirements files that it was read from, for `init`

    @classmethod
    def of(cls, wanted: str | DirectReference) -> Self:
        """Return the listing of one package."""
        if isinstance(wanted, str):
            return cls((wanted,))
        return cls(dependencies=Dependencies(references=(wanted,)))

    @classmethod
    def steering(cls, **options: Any) -> Self:
        """Return a listing that has only these fields of `Dependencies`."""
        return cls(dependencies=Dependencies(**{k: tuple(v) for k, v in options.items()}))

    def __add__(self, later: Self) -> Self:
        return type(self)(**{k: v + getattr(later, k) for k, v in vars(self).items()})

    def moved(self, old: Path, new: Path) -> Self:
        """Return the listing with its paths, which start at `old`, starting at `new`."""
        if old == new:
            return self

        def path(place: str) -> str:
            if not place or "://" in place:
                return place
            return os.path.relpath(old / place, new)

        def reference(each: DirectReference) -> DirectReference:
            return replace(each, location=path(each.location))

        def index(each: PackageIndex) -> PackageIndex:
            return replace(each, url=path(each.url))

        def pin(each: Pin) -> Pin:
            return replace(
                each,
                index=each.index and index(each.index),
                files=tuple(replace(file, location=path(file.location)) for file in each.files),
                reference=each.reference and reference(each.reference),
            )

        before = self.dependencies
        after = replace(
            before,
            references=tuple(map(reference, before.references)),
            indexes=tuple(map(index, before.indexes)),
            kept=tuple(map(pin, before.kept)),
            files=tuple(map(path, before.files)),
        )
        return replace(self, dependencies=after)


def joined(listings: Iterable[Listing]) -> Listing:
    """Return all that the listings ask for."""
    return sum(listings, Listing())


def text_in(folder: Path, path: str, limit: int | None = None) -> str:
    """Return the text of a project's file."""
    try:
        if limit:
            return read_text(folder / path, limit)
        return read_text(folder / path)
    except InputError as error:
        raise as_fault(error) from None


def as_fault(error: InputError) -> ValueError:
    """Return a file's error as the readers raise it, with the way to convert it if that is due."""
    text = error.message
    if error.remedy == HOW_TO_CONVERT:
        text += f" {error.remedy}"
    return ValueError(text.rstrip("."))


def check_encoding(value: str) -> None:
    """Raise ValueError if a line's value had bytes that are not UTF-8."""
    if UNDECODED in value:
        raise ValueError(f"this line has bytes that are not UTF-8. {HOW_TO_CONVERT.rstrip('.')}")


def parse_package(text: str, folder: Path, home: str = "") -> str | DirectReference:
    """Parse a requirement by name, by address or by path. A path starts at `folder / home`."""
    body, _, marker = (part.strip() for part in text.partition(";"))
    named = _NAMED.fullmatch(body)
    title, place = named.groups() if named else ("", body)
    if not (named or _PLACE.match(place) or place.endswith(".whl") or _ARCHIVE.search(place)):
        return values.normalize_requirement(text)
    place, _, fragment = place.partition("#")
    details = dict(parse_qsl(fragment))
    place, extras = re.fullmatch(r"(.*?)(\[[\w\s,.-]*\])?", place, re.DOTALL).groups("")  # type: ignore[union-attr]
    title = title or details.get("egg", "")
    condition = f";{marker}" if marker else ""
    stated = values.parse_requirement(f"{title or 'x'}{extras}{condition}")
    reference = locate(place, folder, home)
    return replace(
        reference,
        name=reference.name or (stated.name if title else ""),
        extras=tuple(sorted(stated.extras)),
        marker=str(stated.marker or ""),
        subdirectory=parse_subdirectory(details.get("subdirectory", "")),
        hashes=(details["sha256"].lower(),) if "sha256" in details else (),
    )


def locate(place: str, folder: Path, home: str = "") -> DirectReference:
    """Return a reference to the repository, the file or the folder at an address or a path."""
    if place.startswith(("git+", "git://")):
        address = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", place.removeprefix("git+"))
        address = address if address.startswith("ssh://") else without_login(address)
        server, path = re.fullmatch(r"((?:\w+://)?[^/]*)(.*)", address, re.DOTALL).groups()  # type: ignore[union-attr]
        path, _, revision = path.partition("@")
        location = values.parse_git_address(server + path, folder)
        return DirectReference(ReferenceKind.GIT, location, revision=parse_revision(revision))
    place = _HERE.sub("./", place)
    if re.match(r"(hg|svn|bzr)\+", place):
        raise ValueError("only Git repositories can be read; put a copy beside the matrix file")
    if "://" in place and not place.startswith("file:"):
        location = parse_address(place)
        filename = unquote(posixpath.basename(urlsplit(location).path))
    else:
        location = _local_path(place, folder, home, "file or folder")
        filename = posixpath.basename(location)
        if (folder / location).is_dir():
            return DirectReference(ReferenceKind.FOLDER, location)
    if not filename.endswith(".whl"):
        return DirectReference(ReferenceKind.ARCHIVE, location)
    try:
        return DirectReference(ReferenceKind.WHEEL, location, parse_wheel_filename(filename)[0])
    except InvalidWheelFilename:
        raise ValueError(f"{filename!r} is not a wheel's whole name; do not rename it") from None


def parse_address(text: str) -> str:
    """Return a web address with no login. The site settings hold those."""
    address, mark, query = without_login(text).partition("?")
    if "${" in address + query:
        raise ValueError("a lock cannot depend on a variable; write the address out")
    if not re.fullmatch(r"[\w.~%+=&-]*", query, re.ASCII):
        raise ValueError("the address has symbols after its ? that must be written with %")
    return check_address(address, ("https", "http")) + mark + query


def without_login(address: str) -> str:
    """Return an address without its `user:password@`."""
    return _LOGIN.sub("", address, count=1)


def login_notes(path: str, text: str) -> tuple[str, ...]:
    """Return a note if a file has a login in a web address."""
    if not re.search(r"(?m)^[^#\n]*https?://[^/\s]+@", text):
        return ()
    return (f"{path}: a login in an address is left out. Put it in the site settings' `netrc`.",)


def parse_revision(text: str) -> str:
    """Return the name of a branch, a tag or a commit, or nothing."""
    if text and not _REVISION.fullmatch(text):
        raise ValueError(f"{text[:80]!r} is not a branch, a tag or a commit")
    return text


def parse_subdirectory(text: str) -> str:
    """Return a path inside a repository or an archive, or nothing."""
    path = text.strip("/")
    if not re.fullmatch(r"[\w./-]*", path, re.ASCII) or ".." in path.split("/"):
        raise ValueError(f"{text[:80]!r} is not a folder inside the package's files")
    if path == ".":
        return ""
    return path


def parse_index_place(text: str, folder: Path, home: str = "") -> str:
    """Return an index's address, or the path of a folder of wheels."""
    if "://" in text and not text.startswith("file:"):
        return parse_address(text)
    return _local_path(_HERE.sub("./", text), folder, home, "folder")


def _local_path(place: str, folder: Path, home: str, kind: values.PathKind) -> str:
    path = unquote(urlsplit(place).path) if place.startswith("file:") else place
    if Path(path).is_relative_to(folder):
        path = str(Path(path).relative_to(folder))
        home = ""
    return values.parse_local_path(posixpath.join(home, path), folder, kind)


def index_name(place: str) -> str:
    """Return a name for an index that has none. It is the same for the same address."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"^\w+://", "", place.lower()))
    return "-".join(words)[:100].rstrip("-") or "folder"


def package_name(requirement: str) -> str:
    """Return the name in a requirement that has its canonical spelling."""
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0]
