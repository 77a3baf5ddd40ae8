"""A registry inside this process, which lasts for one transfer with the engine.

It listens on loopback, and answers only under a repository name that cannot be guessed.
"""

import hmac
import secrets
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import chain
from pathlib import Path
from typing import Any, Final
from urllib.parse import parse_qs

from imagebuild.engine.ledger import temporary_repository
from imagebuild.layers import store
from imagebuild.layers.streams import read_exactly
from imagebuild.model.errors import ImagebuildError
from imagebuild.registry.manifests import Blob

_TLS_HANDSHAKE: Final = b"\x16"
_UNKNOWN: Final = b'{"errors":[{"code":"BLOB_UNKNOWN","message":"blob unknown to registry"}]}'


class LoopbackRegistry(socketserver.ThreadingTCPServer):
    """Serves the blobs in `offered`, and puts those that are pushed in `received`."""

    daemon_threads = True

    def __init__(self, scratch: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scratch = scratch
        self.name = f"{temporary_repository()}-{secrets.token_hex(16)}"
        self.repository = f"127.0.0.1:{self.server_address[1]}/{self.name}"
        self.offered: dict[str, Blob] = {}  # blobs and manifests, by digest or tag
        self.received: dict[str, store.TemporaryFile] = {}  # likewise
        self.failure: Exception | None = None
        self._connections: list[socket.socket] = []

    def get_request(self) -> tuple[socket.socket, Any]:
        """Accept a connection, and remember it."""
        connection, address = super().get_request()
        self._connections.append(connection)
        return connection, address

    def server_close(self) -> None:
        """Hang up too. An engine keeps its connections open, and each has a thread here."""
        for connection in self._connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def raise_failure(self) -> None:
        """Raise our own error, if any: it says more than the engine's report of it."""
        if self.failure:
            raise self.failure


@contextmanager
def loopback_registry() -> Iterator[LoopbackRegistry]:
    """Run a registry for the length of the block."""
    with store.scratch_folder() as scratch, LoopbackRegistry(scratch) as registry:
        threading.Thread(target=registry.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield registry
        finally:
            registry.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: LoopbackRegistry

    def handle(self) -> None:
        try:
            # Engines try HTTPS first, and change to HTTP when that is what answers.
            if self.rfile.peek(1)[:1] == _TLS_HANDSHAKE:  # type: ignore[attr-defined]
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()
        except (ConnectionError, EOFError):
            pass  # the engine hung up, and reports that itself
        except (ImagebuildError, OSError) as error:
            self.server.failure = error

    def _answer(self) -> None:
        path, _, query = self.path.partition("?")
        name, _, rest = path.removeprefix("/v2/").partition("/")
        if path == "/v2/":
            self._reply(HTTPStatus.OK)
        elif self.server.failure or not hmac.compare_digest(
            name.encode(), self.server.name.encode()
        ):
            self._refuse()
        elif self.command in ("GET", "HEAD"):
            self._send(rest.rpartition("/")[2])
        else:
            self._receive(rest, query)

    do_GET = do_HEAD = do_POST = do_PATCH = do_PUT = _answer  # noqa: N815

    def _send(self, key: str) -> None:
        if blob := self.server.offered.get(key):
            headers = {"Content-Type": blob.media_type, "Docker-Content-Digest": blob.digest}
            chunks = blob.read() if self.command == "GET" else iter(())
            try:
                first = next(chunks, b"")  # a wheel that is gone from the cache is fetched here
            except ImagebuildError as error:
                self.server.failure = error
                self._refuse()
                return
            self._reply(HTTPStatus.OK, headers, blob.size)
            self.wfile.writelines(chain([first], chunks))
        elif self.command == "HEAD" and (file := self.server.received.get(key)):
            self._reply(HTTPStatus.OK, {"Docker-Content-Digest": file.digest}, file.size)
        else:
            self._refuse()

    def _refuse(self) -> None:
        """Answer 404, which engines take as final. They retry most other errors for a minute."""
        headers = {"Content-Type": "application/json", "Connection": "close"}
        self._reply(HTTPStatus.NOT_FOUND, headers, len(_UNKNOWN))
        self.wfile.write(b"" if self.command == "HEAD" else _UNKNOWN)

    def _receive(self, path: str, query: str) -> None:
        """Store an upload. Engines send a blob in one request, so this needs no state."""
        file = store.write_temporary(self.server.scratch, self._body())
        self.server.received[file.digest] = file
        headers = {"Location": f"/v2/{self.server.name}/blobs/uploads/one"}
        if path.startswith("manifests/"):
            self.server.received[path.removeprefix("manifests/")] = file
        if self.command == "PUT":
            named = parse_qs(query).get("digest", [file.digest])
            self._reply(HTTPStatus.CREATED, headers | {"Docker-Content-Digest": named[0]})
        else:
            self._reply(HTTPStatus.ACCEPTED, headers | {"Range": f"0-{max(file.size - 1, 0)}"})

    def _body(self) -> Iterator[bytes]:
        if self.headers["Transfer-Encoding"] != "chunked":
            yield from read_exactly(int(self.headers["Content-Length"] or 0), self.rfile)
            return
        size = -1
        while size:
            line = self.rfile.readline()
            if not line:
                raise EOFError
            size = int(line, 16)
            yield from read_exactly(size, self.rfile)
            self.rfile.readline()

    def _reply(
        self, status: HTTPStatus, headers: dict[str, str] | None = None, length: int = 0
    ) -> None:
        self.send_response(status)
        self.send_header("Docker-Distribution-API-Version", "registry/2.0")
        self.send_header("Content-Length", str(length))
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since every path holds the secret name."""
