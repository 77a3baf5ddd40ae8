"""Holds a cell to the sources and files that its project's own lock names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from packaging.requirements import Requirement
from packaging.version import Version

from imagebuild.model.dependencies import (
    DEFAULT_INDEX,
    DirectReference,
    IndexRole,
    PackageIndex,
    Pin,
    ReferenceKind,
)
from imagebuild.model.errors import FailedError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import PYPI
from imagebuild.projects.packages.listing import parse_address
from imagebuild.resolve import reconcile
from imagebuild.resolve.request import Resolution, TargetSystem, UnsolvableError
from imagebuild.resolve.resolver import Resolver
from imagebuild.site.addresses import split_login
from imagebuild.util.tasks import run_all

_AT_ONCE = 8


@dataclass
class PinSources:
    """Where the packages of a project's lock come from."""

    indexes: dict[str, PackageIndex] = field(default_factory=dict)  # by the package's name
    references: list[DirectReference] = field(default_factory=list)  # files that no index lists

    @property
    def undeclared(self) -> list[PackageIndex]:
        """The indexes that only the lock names."""
        named = dict.fromkeys(self.indexes.values())
        return [each for each in named if each.url and each.role is not IndexRole.EXPLICIT]


@dataclass(frozen=True)
class PinLocator:
    """Finds the sources of a lock's packages for one system."""

    system: TargetSystem
    resolver: Resolver

    def locate(self, pins: Mapping[str, Pin]) -> PinSources:
        """Return each package's index or, if no index lists its file, that file's address."""
        found = PinSources()
        for name, source in zip(pins, run_all(self._source, pins.values(), _AT_ONCE), strict=True):
            if isinstance(source, PackageIndex):
                found.indexes[name] = source
            else:
                found.references.append(source)
        return found

    def _source(self, pin: Pin) -> PackageIndex | DirectReference:
        index = pin.index
        if index and self._is_default(index):
            return DEFAULT_INDEX
        # A vendor's index has copies of PyPI's files, and those are better taken from there.
        if index is None or reconcile.vendor_of(index.url):
            if self._is_on_pypi(pin) or not (index or pin.files):
                return DEFAULT_INDEX
        elif any(file.location for file in pin.files):
            listed = self.resolver.releases(pin.name, index.source, index.url)
            if Version(pin.version) not in listed:
                index = None
        return index or self._by_address(pin)

    def _is_default(self, index: PackageIndex) -> bool:
        """Return True for PyPI, and for this site's mirror of it, which no lock should name."""
        mirror = split_login(self.resolver.site.python_index or "")[0].rstrip("/")
        is_mirror = index.role is not IndexRole.EXPLICIT and index.url.rstrip("/") == mirror
        return is_mirror or reconcile.is_pypi(index)

    def _is_on_pypi(self, pin: Pin) -> bool:
        """Return True if PyPI has the very file that the lock names."""
        links = self.resolver.releases(pin.name).get(Version(pin.version), ())
        digests = {link.filename: link.digests.get("sha256") for link in links}
        for file in pin.files:
            if file.filename in digests:
                if file.sha256 == digests[file.filename]:
                    return True
                if pin.index and not file.sha256:
                    return True
        return False

    def _by_address(self, pin: Pin) -> DirectReference:
        files = {file.filename: file for file in pin.files}
        archives = [name for name in files if not name.endswith(".whl")]
        if filename := self.system.best_wheel(files):
            kind = ReferenceKind.WHEEL
        elif archives:
            kind = ReferenceKind.ARCHIVE
            filename = archives[0]
        else:
            raise UnsolvableError(
                f"The project's lock has no file of {pin.name} for Python {self.system.python} on"
                f" {self.system.uv_platform}, and names no index that has another."
            )
        file = files[filename]
        try:
            location = parse_address(file.location) if "://" in file.location else file.location
        except ValueError as error:
            raise UnsolvableError(f"The address of {filename} cannot be used: {error}.") from error
        return DirectReference(kind, location, pin.name, hashes=tuple(filter(None, [file.sha256])))


def applying_pins(
    pins: Iterable[Pin], system: TargetSystem, lines: Iterable[str]
) -> dict[str, Pin]:
    """Return each package's pin on a system. Of several, it is one that `lines` allow."""
    wanted = {each.name: each.specifier for each in system.needed(lines)}
    found: dict[str, Pin] = {}
    for pin in pins:
        if pin.reference or not system.needs(Requirement(pin.line)):
            continue
        is_allowed = pin.name not in wanted or wanted[pin.name].contains(pin.version, True)
        if is_allowed or pin.name not in found:
            found[pin.name] = pin
    return found


def only_as_archives(pins: Mapping[str, Pin]) -> list[str]:
    """Return the packages of which the lock has a source archive, and no wheel for Linux."""
    names = []
    for name, pin in pins.items():
        if pin.files and not any(file.filename.endswith(".whl") for file in pin.files):
            names.append(name)
    return names


def is_other_file(pin: Pin, file: LockedFile, system: TargetSystem) -> bool:
    """Return True for a file of the pinned release that stands in for one that the lock lists."""
    if Version(file.version) != Version(pin.version):
        return False
    hashes = {each.filename: each.sha256 for each in pin.files}
    if file.filename in hashes:
        return hashes[file.filename] not in ("", file.sha256)
    if file.sha256 in hashes.values():
        return False
    if file.filename.endswith(".whl"):
        return system.best_wheel(hashes) is not None
    return any(not name.endswith(".whl") for name in hashes)


def check_files(
    pins: Mapping[str, Pin], resolution: Resolution, system: TargetSystem, ours: Collection[str]
) -> list[str]:
    """Raise FailedError if a file is not the lock's. Name those that the lock knows no hash of.

    The axes choose the source of the packages in `ours`, which may be another than the lock's.
    """
    unlisted = []
    for name in sorted(pins.keys() & resolution.keys()):
        pin = pins[name]
        file = resolution[name]
        if name in ours and not (
            file.source == PYPI and pin.index and reconcile.is_pypi(pin.index)
        ):
            continue
        if is_other_file(pin, file, system):
            raise FailedError(
                f"{file.filename} from {file.source} has the hash {file.sha256}, and the project's"
                " lock names another file.",
                "Find out why it changed. To accept it, upgrade the package in the project's lock.",
            )
        if file.version == pin.version and all(file.filename != e.filename for e in pin.files):
            unlisted.append(name)
    return unlisted


def as_explicit(indexes: Mapping[str, PackageIndex]) -> dict[str, PackageIndex]:
    """Return the placements in a form that no other index can take over."""
    return {name: replace(index, role=IndexRole.EXPLICIT) for name, index in indexes.items()}
