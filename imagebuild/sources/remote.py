"""Looking into a file on an index without downloading it."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import requests

from imagebuild.model.errors import NetworkError
from imagebuild.site.network import network_errors
from imagebuild.site.settings import Site
from imagebuild.sources.downloads import cached_path, fetch_unpinned
from imagebuild.sources.index import open_session

_UNCOMPRESSED = {"Accept-Encoding": "identity"}
_READ_AHEAD = 1 << 18


def remote_size(url: str, filename: str, site: Site) -> int | None:
    """Return the size of a file on an index, or None if the server does not say."""
    with network_errors(filename), open_session(url, site) as http:
        return _first_byte(http, url)[0]


@contextmanager
def remote_wheel(url: str, filename: str, site: Site) -> Iterator[zipfile.ZipFile]:
    """Open a wheel on an index. Only the parts read are fetched, if the server serves ranges."""
    with network_errors(filename), open_session(url, site) as http:
        size, has_ranges = _first_byte(http, url)
        if size is not None and has_ranges:
            stream = io.BufferedReader(_RangeReader(http, url, size), _READ_AHEAD)
        else:
            stream = cached_path(fetch_unpinned(url, filename, site)[0], filename).open("rb")  # type: ignore[assignment]
        try:
            with stream, zipfile.ZipFile(stream) as wheel:
                yield wheel
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise NetworkError(
                f"{filename} is not a whole wheel: {error}.",
                "Run the command again, and check the mirror in the site settings.",
            ) from error


def _first_byte(http: requests.Session, url: str) -> tuple[int | None, bool]:
    """Return the size, and whether ranges are served. Some indexes refuse HEAD, so this GETs."""
    with http.get(url, headers=_UNCOMPRESSED | {"Range": "bytes=0-0"}, stream=True) as response:
        response.raise_for_status()
        has_ranges = response.status_code == requests.codes.partial_content
        stated = response.headers.get("Content-Range" if has_ranges else "Content-Length", "")
    size = stated.rpartition("/")[2]
    return int(size) if size.isascii() and size.isdigit() else None, has_ranges


class _RangeReader(io.RawIOBase):
    def __init__(self, http: requests.Session, url: str, size: int) -> None:
        self._http, self._url, self._size = http, url, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        wanted = {"Range": f"bytes={self._position}-{end - 1}"}
        response = self._http.get(self._url, headers=_UNCOMPRESSED | wanted)
        response.raise_for_status()
        if len(response.content) != end - self._position:
            raise EOFError("the server sent another part than was asked for")
        buffer[: len(response.content)] = response.content
        self._position = end
        return len(response.content)
