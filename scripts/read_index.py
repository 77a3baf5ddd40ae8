"""The default package index, as the scripts that refresh the compatibility data read it."""

import io
import json
import zipfile
from collections.abc import Callable, Sequence
from email.parser import HeaderParser
from functools import cache
from typing import Any

import requests
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, PyPISimple

from imagebuild.util.files import cache_folder, write_atomically

TIMEOUT = 180
BLOCK = 256 * 1024


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Compute a value once and keep it on disk, since a published file never changes."""
    path = cache_folder("wheel-facts") / f"{key}.json"
    if not path.exists():
        write_atomically(path, json.dumps(compute()))
    return json.loads(path.read_text())


class RemoteFile(io.RawIOBase):
    """A file read by range requests. Reading straight on keeps to one response."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size = url, size
        self._position = 0
        self._response: requests.Response | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position != self._position:
            self._hang_up()
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if self._response is None:
            headers = {"Range": f"bytes={self._position}-{self._size - 1}"}
            self._response = requests.get(self._url, headers=headers, stream=True, timeout=TIMEOUT)
            if self._response.status_code != requests.codes.partial_content:
                raise OSError(f"a range of {self._url} gave status {self._response.status_code}")
        count = self._response.raw.readinto(buffer)
        self._position += count
        return count

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None


@cache
def _wheels(project: str) -> dict[str, DistributionPackage]:
    with PyPISimple() as client:
        packages = client.get_project_page(project, timeout=TIMEOUT).packages
    return {p.filename: p for p in packages if p.package_type == "wheel" and not p.is_yanked}


def _is_final(version: str) -> bool:
    try:
        return not Version(version).is_prerelease
    except InvalidVersion:
        return False


class DefaultIndex:
    """The wheels of the default index that are not yanked, as a `WheelIndex`."""

    def versions(self, project: str) -> list[str]:
        """Return the project's final releases, oldest first."""
        found = {wheel.version or "" for wheel in _wheels(project).values()}
        return sorted(filter(_is_final, found), key=Version)

    def filenames(self, project: str, version: str) -> Sequence[str]:
        return [name for name, wheel in _wheels(project).items() if wheel.version == version]

    def requirements(self, project: str, filename: str) -> Sequence[str]:
        def read() -> list[str]:
            response = requests.get(_wheels(project)[filename].metadata_url, timeout=TIMEOUT)
            text = response.content if response.ok else self._metadata(project, filename)
            return HeaderParser().parsestr(text.decode()).get_all("Requires-Dist", [])

        return remembered(f"{filename}.requirements", read)

    def open(self, project: str, filename: str) -> zipfile.ZipFile:
        """Open a wheel without downloading it."""
        wheel = _wheels(project)[filename]
        size = wheel.size or int(
            requests.head(wheel.url, timeout=TIMEOUT).headers["Content-Length"]
        )
        return zipfile.ZipFile(io.BufferedReader(RemoteFile(wheel.url, size), BLOCK))

    def _metadata(self, project: str, filename: str) -> bytes:
        with self.open(project, filename) as archive:
            return archive.read(next(n for n in archive.namelist() if n.endswith("-info/METADATA")))
