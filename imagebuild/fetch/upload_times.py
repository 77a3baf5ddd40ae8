"""Finds when PyPI's files were uploaded, also through a mirror that does not say.

uv takes a file with no time for too new. It cannot be told the times, so it is given an index on
loopback that has the mirror's pages with the times filled in. The files still come from the mirror.
"""

import json
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from imagebuild.fetch.index import project_links
from imagebuild.fetch.names import index_url
from imagebuild.model.errors import NetworkError
from imagebuild.model.origins import PYPI
from imagebuild.site.settings import Site

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

_Links = Sequence["DistributionPackage"]
_LONG_AGO = "1970-01-01T00:00:00Z"
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class UploadTimes:
    """Reads the times that the site's mirror lacks from PyPI itself, once for each project."""

    site: Site
    _originals: dict[str, dict[str, "DistributionPackage"]] = field(default_factory=dict)
    _failures: list[NetworkError] = field(default_factory=list)

    def filled_in(self, name: str, links: _Links) -> _Links:
        """Return a project's links with all the times that are known. Raises NetworkError."""
        if all(link.upload_time for link in links):
            return links
        originals = self._read_originals(name)
        dated = []
        for link in links:
            original = originals.get(link.filename)
            if not link.upload_time and original and _may_be_same(link, original):
                link = replace(link, upload_time=original.upload_time)
            dated.append(link)
        return dated

    def _read_originals(self, name: str) -> dict[str, "DistributionPackage"]:
        origin = replace(self.site, python_index=self.site.upload_times)
        if index_url(PYPI, origin).rstrip("/") == index_url(PYPI, self.site).rstrip("/"):
            return {}
        if name not in self._originals and not self._failures:
            try:
                self._originals[name] = project_links(name, PYPI, origin)
            except NetworkError as error:
                self._failures.append(error)
        if name not in self._originals:
            raise NetworkError(
                "The mirror of PyPI does not say when its files were uploaded, and the times"
                f" cannot be read elsewhere. {self._failures[0].message}",
                "Name an index that gives them as `mirrors.upload_times` in the site settings, or"
                " lock on a machine that reaches PyPI. That lock then serves this mirror too.",
            )
        return self._originals[name]


def _may_be_same(one: "DistributionPackage", other: "DistributionPackage") -> bool:
    hashes = {one.digests.get("sha256"), other.digests.get("sha256")}
    return len(hashes - {None}) < 2


@contextmanager
def dated_index(links_of: Callable[[str], _Links]) -> Iterator[str]:
    """Serve each project's links on loopback, and yield the address. A file with no time is old.

    What `links_of` raises is raised when the block ends.
    """
    secret = secrets.token_hex(16)  # the mirror's pages are not for this machine's other users
    errors: list[Exception] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            given, _, name = self.path.strip("/").partition("/")
            links: _Links = ()
            try:
                if secrets.compare_digest(given.encode(), secret.encode()):
                    links = links_of(name)
            except Exception as error:  # of another thread
                errors.append(error)
            files = list(map(_as_json, links))
            page = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": files})
            self.send_response(HTTPStatus.OK if links else HTTPStatus.NOT_FOUND)
            self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page.encode())

        def log_message(self, *_: Any) -> None:
            pass

    with _QuietServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_SECONDS,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{secret}/"
        finally:
            server.shutdown()
            if errors:
                raise errors[0]


class _QuietServer(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_: Any) -> None:
        """Ignore uv hanging up on a page that it asked for ahead of need."""


def _as_json(link: "DistributionPackage") -> dict[str, object]:
    """Return a file as PEP 691 and PEP 700 describe it."""
    fields = {
        "filename": link.filename,
        "url": link.url,
        "hashes": link.digests,
        "requires-python": link.requires_python,
        "core-metadata": link.metadata_digests or bool(link.has_metadata),
        "yanked": link.is_yanked,
        "size": link.size,
        "upload-time": link.upload_time.isoformat() if link.upload_time else _LONG_AGO,
    }
    return {key: value for key, value in fields.items() if value is not None}
