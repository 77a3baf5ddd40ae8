"""Reads what is inside a wheel, fetching as little as it can. Answers are kept by its hash."""

import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from email.parser import BytesHeaderParser
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from packaging.specifiers import SpecifierSet

from imagebuild.fetch.downloads import cached_path, fetch_file, remote_wheel
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.model.sizes import MIB, human_size
from imagebuild.probe.binaries import read_library
from imagebuild.probe.facts import NativeLibrary
from imagebuild.probe.system import is_library
from imagebuild.resolve.request import TargetSystem, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.util.files import cache_folder, write_atomically
from imagebuild.util.tasks import checkpoint

_FORMAT = 1  # raise it when a wheel is read in another way
_SMALL = 2 * MIB  # fetching it whole takes no longer than asking for its parts
_WORTH_A_WORD = 50 * MIB
_ONE_RELEASE = re.compile(r"==(?!\d+\.\*)\d")  # not `==2.*`


@dataclass(frozen=True)
class WheelListing:
    """A wheel's requirements, and the modules and libraries that it installs."""

    requires: list[str]
    files: Mapping[str, int]  # the CRC of each, by its path in site-packages
    native_size: int  # of its libraries, compressed
    system: TargetSystem | None = None  # on which its requirements' markers are judged

    @property
    def libraries(self) -> list[str]:
        """The paths of its shared libraries."""
        if self.native_size:
            return [path for path in self.files if is_library(path)]
        return []

    @cached_property
    def bounds(self) -> dict[str, str]:
        """The versions that it takes of each package that it requires here without an extra."""
        assert self.system is not None
        found: dict[str, SpecifierSet] = {}
        for requirement in self.system.needed(self.requires):
            name = name_of(requirement.name)
            found[name] = found.get(name, SpecifierSet()) & requirement.specifier
        # Upper bounds and exclusions come last.
        return {
            name: ",".join(sorted(map(str, terms), key=lambda term: term[0] in "<!"))
            for name, terms in found.items()
        }

    @property
    def pinned(self) -> list[str]:
        """The packages of which it takes only one release, or the patches of one."""
        return [name for name, bound in self.bounds.items() if _ONE_RELEASE.search(bound)]

    def caps(self, name: str) -> bool:
        """Return True if it refuses later releases of a package."""
        return re.search("==|~=|<", self.bounds.get(name, "")) is not None


class WheelReader:
    """Answers questions about the wheels that a resolver has chosen."""

    def __init__(self, resolver: Resolver, system: TargetSystem | None = None) -> None:
        self._resolver = resolver
        self._system = system
        self._listings: dict[str, WheelListing] = {}
        self._known: dict[str, Any] = {}

    def listing(self, wheel: LockedFile) -> WheelListing:
        """Return what the end of a wheel tells: its table of contents and its metadata."""

        def read() -> object:
            with self._opened(wheel, whole=wheel.size < _SMALL) as archive:
                listing = _read_listing(archive)
            return {key: getattr(listing, key) for key in ("requires", "files", "native_size")}

        if wheel.sha256 not in self._listings:
            facts = self._cached(f"{wheel.sha256}.listing", read)
            self._listings[wheel.sha256] = WheelListing(**facts, system=self._system)
        return self._listings[wheel.sha256]

    def libraries(self, wheel: LockedFile) -> list[NativeLibrary]:
        """Return a wheel's native libraries, with what they need."""
        if not self.listing(wheel).native_size:
            return []
        rows = self._cached(f"{wheel.sha256}.libraries", lambda: self._read_binaries(wheel)[0])
        return [NativeLibrary(**row) for row in rows]

    def symbols(self, wheel: LockedFile) -> list[str]:
        """Return the symbols that a wheel's libraries define in a framework's namespaces."""
        if not self.listing(wheel).native_size:
            return []
        names: list[str] = self._cached(
            f"{wheel.sha256}.symbols", lambda: self._read_binaries(wheel)[1]
        )
        return names

    def _read_binaries(self, wheel: LockedFile) -> tuple[list[dict[str, Any]], list[str]]:
        """Read the libraries and their symbols in one pass, and keep both."""
        size = self.listing(wheel).native_size
        if size >= _WORTH_A_WORD:
            self._resolver.notify(f"Reading {wheel.filename} ({human_size(size)})")
        rows = []
        symbols = set()
        # If that is most of the wheel, the whole goes in the cache, where the build will find it.
        with self._opened(wheel, whole=2 * size > wheel.size) as archive:
            for member in archive.infolist():
                if not is_library(member.filename):
                    continue
                checkpoint()
                with tempfile.TemporaryFile(dir=cache_folder()) as copy, suppress(ValueError):
                    shutil.copyfileobj(archive.open(member), copy, MIB)
                    library, defined = read_library(copy, _installed_path(member.filename))
                    rows.append(asdict(library))
                    symbols |= defined
        self._keep(f"{wheel.sha256}.libraries", rows)
        self._keep(f"{wheel.sha256}.symbols", sorted(symbols))
        return rows, sorted(symbols)

    @contextmanager
    def _opened(self, wheel: LockedFile, *, whole: bool) -> Iterator[zipfile.ZipFile]:
        site = self._resolver.site
        url = self._resolver.url_of(wheel)
        if not whole and not cached_path(wheel.sha256, wheel.filename).exists():
            with remote_wheel(url, wheel.filename, site) as archive:
                yield archive
            return
        try:
            with zipfile.ZipFile(fetch_file(wheel, site, url=url)) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error) as error:
            raise NetworkError(
                f"{wheel.filename} is not a sound wheel: {error}.", "Choose another release."
            ) from error

    def _cached(self, name: str, read: Callable[[], object]) -> Any:
        if name not in self._known:
            try:
                path = cache_folder("wheels") / f"{name}.{_FORMAT}.json"
                self._known[name] = json.loads(path.read_bytes())
            except (FileNotFoundError, ValueError):
                self._keep(name, read())
        return self._known[name]

    def _keep(self, name: str, answer: object) -> None:
        self._known[name] = answer
        write_atomically(cache_folder("wheels") / f"{name}.{_FORMAT}.json", json.dumps(answer))


def _read_listing(archive: zipfile.ZipFile) -> WheelListing:
    requires: list[str] = []
    for name in archive.namelist():
        if fnmatchcase(name, "*.dist-info/METADATA") and name.count("/") == 1:
            with archive.open(name) as stream:
                headers = BytesHeaderParser().parsebytes(stream.read(4 * MIB))
            requires = [str(line) for line in headers.get_all("Requires-Dist", [])]
    native = [member for member in archive.infolist() if is_library(member.filename)]
    modules = [member for member in archive.infolist() if member.filename.endswith(".py")]
    files = {_installed_path(member.filename): member.CRC for member in (*modules, *native)}
    return WheelListing(requires, files, sum(member.compress_size for member in native))


def _installed_path(name: str) -> str:
    """Return where a wheel's member goes, relative to site-packages."""
    first, _, rest = name.partition("/")
    scheme, _, inside = rest.partition("/")
    if first.endswith(".data") and scheme in ("purelib", "platlib"):
        return inside
    return name
