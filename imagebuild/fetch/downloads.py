"""Fetches files from their sources: whole, into a cache keyed by hash, or only the parts read."""

import hashlib
import io
import os
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import requests

from imagebuild.fetch.index import file_url, open_session
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.site.network import network_errors
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, write_atomically
from imagebuild.util.locks import named_lock
from imagebuild.util.tasks import checkpoint

_BLOCK = 1 << 20
_FRUITLESS_ATTEMPTS = 3
_OnBytes = Callable[[int], None] | None
_UNCOMPRESSED = {"Accept-Encoding": "identity"}
_READ_AHEAD = 1 << 18


def fetch_file(
    file: LockedFile,
    site: Site,
    on_bytes: _OnBytes = None,
    url: str | None = None,
    headers: Mapping[str, str] | None = None,
    title: str = "",
) -> Path:
    """Return the file's path in the cache, with its hash checked, and download it if need be.

    `on_bytes` is told the size of each piece downloaded. `url` saves asking the index for it.
    Messages call the file by its `title`, if it has one.
    """
    title = title or file.filename
    path = cached_path(file.sha256, file.filename)
    with named_lock("download", file.sha256):
        if _is_whole(path, file):
            os.utime(path.parent)  # for the cache's size limit
            return path
        path.unlink(missing_ok=True)
        url = url or file_url(file, site)
        partial = path.parent / ".partial"
        # What an earlier run left may be what is wrong, so a resumed download gets a second try.
        for _ in range(2 if partial.exists() else 1):
            with network_errors(title), open_session(url, site) as http:
                http.headers.update(headers or {})
                sha256 = _download(http, url, partial, file.size, on_bytes)
            if sha256 == file.sha256:
                partial.replace(path)
                _mark_checked(path)
                return path
            partial.unlink()
    raise NetworkError(
        f"{title} from {file.source} has the hash {sha256}, not the locked {file.sha256}.",
        "Run the command again. If this repeats, the source or its mirror serves another file"
        " than was locked: find out why before you run `imagebuild lock --upgrade`.",
    )


def fetch_unpinned(
    url: str, filename: str, site: Site, headers: Mapping[str, str] | None = None, title: str = ""
) -> tuple[str, int]:
    """Download a file whose index states no hash, keep it, and return its hash and size."""
    partial = cache_folder("downloads") / f".{hashlib.sha256(url.encode()).hexdigest()}.partial"
    with named_lock(partial.name):
        partial.unlink(missing_ok=True)  # with no hash, an earlier run's bytes cannot be trusted
        with network_errors(title or filename), open_session(url, site) as http:
            http.headers.update(headers or {})
            sha256 = _download(http, url, partial, sys.maxsize, None)
        size = partial.stat().st_size
        partial.replace(cached_path(sha256, filename))
    return sha256, size


def cached_path(sha256: str, filename: str) -> Path:
    """Return a file's path in the cache. Installers read its name, so the hash names its folder."""
    return cache_folder("downloads", sha256) / PurePosixPath(filename).name


def _is_whole(path: Path, file: LockedFile) -> bool:
    """Return True if the file has its locked hash. It is hashed again only after it has changed."""
    if not path.is_file():
        return False
    mark = path.parent / ".checked"
    if not (mark.exists() and mark.read_bytes() == _identity(path)):
        with path.open("rb") as stream:
            if hashlib.file_digest(stream, "sha256").hexdigest() != file.sha256:
                return False
        _mark_checked(path)
    return True


def _mark_checked(path: Path) -> None:
    write_atomically(path.parent / ".checked", _identity(path))


def _identity(path: Path) -> bytes:
    status = path.stat()
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}".encode()


def _download(
    http: requests.Session, url: str, partial: Path, size: int, on_bytes: _OnBytes
) -> str:
    """Complete `partial`, and return its SHA-256. It stops as soon as it has more than `size`."""
    with partial.open("a+b") as stream:
        transfer = _Transfer(stream, size, on_bytes)
        failures = 0
        while stream.tell() < size:
            before = transfer.furthest
            try:
                transfer.resume(http, url)
                break
            except _BrokenOffError as broken:
                failures = 0 if transfer.furthest > before else failures + 1
                if failures == _FRUITLESS_ATTEMPTS:
                    raise broken.cause from None
        return transfer.digest.hexdigest()


class _BrokenOffError(Exception):
    """A response broke off midway. The session itself retries those that never begin."""

    def __init__(self, cause: requests.RequestException) -> None:
        self.cause = cause


class _Transfer:
    def __init__(self, stream: BinaryIO, size: int, on_bytes: _OnBytes) -> None:
        self.stream = stream
        self.size = size
        self.on_bytes = on_bytes
        self.digest = hashlib.sha256()
        self.furthest = 0
        stream.seek(0)
        while block := stream.read(_BLOCK):
            self._count(block)

    def resume(self, http: requests.Session, url: str) -> None:
        start = self.stream.tell()
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with http.get(url, headers=headers, stream=True) as response:
            if start and response.status_code == requests.codes.range_not_satisfiable:
                return  # the file is shorter than expected, as its hash will show
            response.raise_for_status()
            if response.status_code != requests.codes.partial_content:
                self.stream.seek(0)
                self.stream.truncate()
                self.digest = hashlib.sha256()
            try:
                for block in response.iter_content(_BLOCK):
                    self.stream.write(block)
                    self._count(block)
                    if self.furthest > self.size:
                        return
            except requests.RequestException as error:
                raise _BrokenOffError(error) from error

    def _count(self, block: bytes) -> None:
        checkpoint()
        self.digest.update(block)
        position = self.stream.tell()
        if position > self.furthest:
            if self.on_bytes:
                self.on_bytes(position - self.furthest)
            self.furthest = position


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
        self._http = http
        self._url = url
        self._size = size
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
