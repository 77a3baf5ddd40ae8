"""Reads the packages of other tools' locks, each with its source and its files' hashes."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from imagebuild.model.dependencies import (
    DEFAULT_INDEX,
    DirectReference,
    IndexRole,
    PackageIndex,
    Pin,
    PinnedFile,
)
from imagebuild.projects import values
from imagebuild.projects.packages.listing import (
    Listing,
    index_name,
    joined,
    locate,
    parse_index_place,
    parse_revision,
    parse_subdirectory,
    without_login,
)
from imagebuild.projects.packages.tables import (
    Table,
    all_of,
    requirement_line,
    table_at,
    with_choices,
)
from imagebuild.projects.packages.uv_project import NO_HASH


@dataclass(frozen=True)
class PinReader:
    """Reads one lock, which lies in `folder / home`."""

    folder: Path
    home: str
    declared: Sequence[PackageIndex] = ()  # by the lock's project
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()

    def pylock(self, lock: Table) -> list[Pin]:
        """Return the packages of a `pylock.toml`."""
        groups = self.groups or lock.get("default-groups", ())
        pins = []
        for package in lock.get("packages", ()):
            marker = with_choices(package.get("marker", ""), self.extras, groups)
            pins.append(self._from_pylock(package, marker))
        return pins

    def poetry(self, lock: Table, wanted: Iterable[str]) -> list[Pin]:
        """Return the packages of a `poetry.lock` that those named in `wanted` may need."""
        packages = lock.get("package", [])
        needed = _reachable(packages, wanted)
        counts = Counter(package["name"] for package in packages)
        pins = []
        for package in packages:
            if canonicalize_name(package["name"]) not in needed:
                continue
            files = package.get("files") or table_at(lock, "metadata.files").get(package["name"])
            for marker in self._poetry_markers(package, counts[package["name"]] > 1):
                pins.append(self._from_poetry(package, files or (), marker))
        return pins

    def _from_pylock(self, package: Table, marker: str) -> Pin:
        name = values.parse_package_name(package["name"])
        if place := package.get("vcs") or package.get("directory") or package.get("archive"):
            address = place.get("url") or place["path"]
            if "vcs" in package:
                address = f"{place.get('type', 'git')}+{address}"
            sha256 = _sha256(place.get("hashes", {}).get("sha256", ""))
            reference = self._reference(name, address, marker, place, place.get("commit-id", ""))
            return _direct(reference, [sha256])
        files = []
        for file in filter(None, (*package.get("wheels", ()), package.get("sdist"))):
            place = without_login(file.get("url") or file["path"])
            # uv's `name` is a normalised one, which the index does not know the file by.
            filename = posixpath.basename(unquote(urlsplit(place).path))
            if not filename.endswith((".whl", ".tar.gz", ".zip")):
                filename = file.get("name", filename)
            if _is_for_linux(filename):
                if "://" not in place or place.startswith("file:"):
                    place = locate(place, self.folder, self.home).location
                sha256 = _sha256(file.get("hashes", {}).get("sha256", ""))
                files.append(PinnedFile(filename, sha256, place))
        index = self._index(package["index"]) if "index" in package else None
        return Pin(name, str(Version(package["version"])), all_of(marker), index, tuple(files))

    def _from_poetry(self, package: Table, listed: Iterable[Table], marker: str) -> Pin:
        name = values.parse_package_name(package["name"])
        source = package.get("source", {})
        files = []
        for file in listed:
            kind, _, digest = file["hash"].partition(":")
            if _is_for_linux(file["file"]):
                files.append(PinnedFile(file["file"], _sha256(digest if kind == "sha256" else "")))
        index = DEFAULT_INDEX
        if source.get("type") in ("git", "directory", "file", "url"):
            address = f"git+{source['url']}" if source["type"] == "git" else source["url"]
            commit = source.get("resolved_reference", "")
            reference = self._reference(name, address, marker, source, commit)
            return _direct(reference, (file.sha256 for file in files))
        if "url" in source:
            index = self._index(source["url"])
        return Pin(name, str(Version(package["version"])), all_of(marker), index, tuple(files))

    def _poetry_markers(self, package: Table, has_other_versions: bool) -> list[str]:
        """Return a marker for each way in which the chosen groups install a package."""
        if "groups" not in package:  # Poetry 1 records neither groups nor markers
            return [_python_marker(package) if has_other_versions else ""]
        given = package.get("markers", "")
        markers = []
        for group in package["groups"]:
            if canonicalize_name(group) in ("main", *self.groups):
                marker = given.get(group, "") if isinstance(given, dict) else given
                markers.append(with_choices(marker, self.extras))
        return markers

    def _reference(
        self, name: str, address: str, marker: str, place: Table, commit: str
    ) -> DirectReference:
        return replace(
            locate(address, self.folder, self.home),
            name=name,
            marker=marker,
            revision=parse_revision(commit),
            subdirectory=parse_subdirectory(place.get("subdirectory", "")),
        )

    def _index(self, address: str) -> PackageIndex:
        """Return the index at an address, under the name that the project gives it."""
        place = parse_index_place(address, self.folder, self.home)
        for index in self.declared:
            if index.url.rstrip("/") == place.rstrip("/"):
                return replace(index, packages=(), role=IndexRole.EXPLICIT, marker="")
        is_flat = "://" not in place or place.endswith(".html")
        # A release that the lock lacks may need more packages from there.
        return PackageIndex(index_name(place), place, (), IndexRole.EXTRA, is_flat)


def read_pylock(path: str, lock: Table, reader: PinReader) -> Listing:
    """Return a `pylock.toml`, which lists all that is installed and has no other requirements."""
    _validate(path, lock)
    found = [Listing(python=(lock.get("requires-python", ""),))]
    known = [*lock.get("extras", ()), *lock.get("dependency-groups", ())]
    known += lock.get("default-groups", ())
    for name in (*reader.extras, *reader.groups):
        if canonicalize_name(name) not in map(canonicalize_name, known):
            found.append(Listing(notes=(f"warning: {path} has no extra or group named {name}.",)))
    pins = reader.pylock(lock)
    for pin in pins:
        found.append(Listing.of(pin.reference or requirement_line(pin.name, "", pin.marker)))
    return joined(found) + Listing.steering(kept=pins, files=[path])


def _validate(path: str, lock: Table) -> None:
    """Raise ValueError if a `pylock.toml` breaks its standard, apart from lacking hashes."""
    from packaging.pylock import Pylock, PylockValidationError

    packages = []
    for package in lock.get("packages", ()):
        for file in (*package.get("wheels", ()), package.get("sdist"), package.get("archive")):
            if file and not file.get("hashes"):
                file["hashes"] = {"sha256": NO_HASH}
        if package.keys() & {"wheels", "vcs", "directory", "archive"}:
            # Old releases have archives whose names the standard refuses.
            packages.append({key: value for key, value in package.items() if key != "sdist"})
    try:
        Pylock.from_dict({"created-by": "", **lock, "packages": packages})
    except PylockValidationError as error:
        raise ValueError(f"{path} is not a valid lock: {error}") from None


def _direct(reference: DirectReference, hashes: Iterable[str]) -> Pin:
    reference = replace(reference, hashes=tuple(filter(None, hashes)))
    return Pin(reference.name, marker=all_of(reference.marker), reference=reference)


def _reachable(packages: Sequence[Table], wanted: Iterable[str]) -> Collection[str]:
    needs: dict[str, list[str]] = {}
    for package in packages:
        own = needs.setdefault(canonicalize_name(package["name"]), [])
        own += map(canonicalize_name, package.get("dependencies", ()))
    found = set()
    waiting = list(wanted)
    while waiting:
        name = waiting.pop()
        if name not in found:
            found.add(name)
            waiting += needs.get(name, ())
    return found


def _python_marker(package: Table) -> str:
    from poetry.core.constraints.version import parse_constraint
    from poetry.core.packages.utils.utils import create_nested_marker

    versions = parse_constraint(package.get("python-versions", "*"))
    marker = create_nested_marker("python_version", versions)
    return marker and str(Marker(marker))


def _is_for_linux(filename: str) -> bool:
    platform = filename.rpartition("-")[2]
    return not filename.endswith(".whl") or "linux" in platform or platform == "any.whl"


def _sha256(digest: str) -> str:
    if digest == NO_HASH:
        return ""
    return digest.lower()
