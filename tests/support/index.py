"""A package index on loopback, in the plainest shape (PEP 503), over a folder of files."""

import base64
import hashlib
import json
import re
import ssl
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests
from packaging.utils import canonicalize_name
from pypi_simple import PYPI_SIMPLE_ENDPOINT

from tests.support.debian import archive_address

USER = "builder"


@dataclass
class Index:
    folder: Path
    password: str | None
    hashes: bool
    ranges: bool
    pass_on: bool
    root: str = ""
    ca: Path | None = None  # with `tls`: the certificate that a client must trust
    # For a file's name, what to do to its next downloads: "drop", "stall", "corrupt" or a status.
    faults: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)  # (method, path, Range header) of each request
    dates: dict = field(default_factory=dict)  # for a file's name, the day of its upload, or None
    pages: dict = field(default_factory=dict)  # for a path, the HTML to answer with
    closing: threading.Event = field(default_factory=threading.Event)

    @property
    def url(self):
        return f"{self.root}/simple/"

    @property
    def conda_url(self):
        """A mirror of conda-forge behind the same password and certificate. It redirects."""
        return f"{self.root}/conda-forge"

    @property
    def apt_url(self):
        """A mirror of Debian's archive. It relays, since apt follows no redirect out of TLS."""
        return f"{self.root}/debian"

    def downloads(self, filename):
        """The Range header (or None) of each request for a file's contents."""
        wanted = ("GET", f"/files/{filename}")
        return [part for method, path, part in self.requests if (method, path) == wanted]


@contextmanager
def serve_index(
    folder, *, password=None, tls=False, hashes=True, ranges=True, pass_on=True, host="127.0.0.1"
):
    """Serve `folder`. With `pass_on`, projects that it lacks are sent to the default index."""
    index = Index(Path(folder), password, hashes, ranges, pass_on)
    with tempfile.TemporaryDirectory() as keys, _Server((host, 0), _Handler) as server:
        server.index = index
        index.root = f"{'https' if tls else 'http'}://{host}:{server.server_port}"
        if tls:
            index.ca, context = _certify(Path(keys), host)
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield index
        finally:
            index.closing.set()
            server.shutdown()


def _certify(folder, host):
    def issue(name, *options):
        command = "openssl req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem", "-subj", f"/CN=test {name}"]
        subprocess.run(
            [*command.split(), *files, *options], cwd=folder, check=True, capture_output=True
        )

    issue("ca", "-addext", "keyUsage=critical,keyCertSign")
    issue(
        "server",
        *("-CA", "ca.pem", "-CAkey", "ca.key"),
        *("-addext", "basicConstraints=critical,CA:FALSE"),
        *("-addext", f"subjectAltName=IP:{host}"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    return folder / "ca.pem", context


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients hang up and refuse certificates on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        index, path = self.server.index, unquote(urlsplit(self.path).path)
        index.requests.append((self.command, path, self.headers["Range"]))
        area, _, name = path.strip("/").partition("/")
        secret = base64.b64encode(f"{USER}:{index.password}".encode()).decode()
        if index.password and self.headers["Authorization"] != f"Basic {secret}":
            self.answer(401, headers={"WWW-Authenticate": 'Basic realm="index"'})
        elif path in index.pages:
            self.answer(200, index.pages[path].encode(), {"Content-Type": "text/html"})
        elif area == "simple":
            self.send_project(index, name)
        elif area == "files" and name in {file.name for file in index.folder.iterdir()}:
            self.send_file(index, name)
        elif area in ("debian", "debian-security"):
            relayed = requests.get(urljoin(archive_address(), f"../{area}/{name}"), timeout=60)
            self.answer(relayed.status_code, relayed.content)
        elif area == "conda-forge":
            from rattler import Channel

            self.answer(302, headers={"Location": Channel("conda-forge").base_url + quote(name)})
        else:
            self.answer(404)

    def do_HEAD(self):
        self.do_GET()

    def send_project(self, index, name):
        links, dated = [], []
        for file in sorted(index.folder.iterdir()):
            if name in ("index.html", canonicalize_name(re.split(r"-\d", file.name)[0])):
                digest = hashlib.sha256(file.read_bytes()).hexdigest()
                address = f"/files/{quote(file.name)}" + f"#sha256={digest}" * index.hashes
                links.append(f'<a href="{address}">{file.name}</a><br>')
                day = index.dates.get(file.name, "2020-01-01")
                hashes = {"sha256": digest}
                dated.append({"filename": file.name, "url": address, "hashes": hashes})
                if day:
                    dated[-1]["upload-time"] = f"{day}T12:00:00Z"
        if links and index.dates:
            page = json.dumps({"meta": {"api-version": "1.1"}, "name": name, "files": dated})
            self.answer(200, page.encode(), {"Content-Type": "application/vnd.pypi.simple.v1+json"})
        elif links:
            page = f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>"
            self.answer(200, page.encode(), {"Content-Type": "text/html"})
        elif index.pass_on:
            self.answer(302, headers={"Location": f"{PYPI_SIMPLE_ENDPOINT}{quote(name)}/"})
        else:
            self.answer(404)

    def send_file(self, index, name):
        data = (index.folder / name).read_bytes()
        faults = index.faults.get(name) if self.command == "GET" else None
        fault = faults.pop(0) if faults else None
        if isinstance(fault, int):
            return self.answer(fault)
        if fault == "corrupt":
            data = data[:-1] + bytes([data[-1] ^ 1])
        status, headers = 200, {"Accept-Ranges": "bytes"} if index.ranges else {}
        part = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        if part and index.ranges:
            start = int(part[1]) if part[1] else max(0, len(data) - int(part[2]))
            end = min(int(part[2]) + 1, len(data)) if part[1] and part[2] else len(data)
            if start >= len(data):
                return self.answer(416)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
            status, data = 206, data[start:end]
        cut_short = fault in ("drop", "stall")
        self.answer(status, data, headers, len(data) // 2 if cut_short else None)
        if fault == "stall":
            index.closing.wait()
        self.close_connection |= cut_short
        return None

    def answer(self, status, body=b"", headers=None, only=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:only])

    def log_message(self, *_):
        pass
