"""A stand-in for Hugging Face's hub on loopback, whose branches can move and which wants a token.

The acceptance test of a team's job uses the real hub.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "acme/tiny"


@dataclass
class Hub:
    token: str | None
    url: str = ""
    commits: dict = field(default_factory=dict)  # the files of each, by path
    main: str = ""
    downloads: list = field(default_factory=list)  # (path, Range header) of each
    drops: set = field(default_factory=set)  # the paths whose next download breaks off

    def commit(self, files):
        """A file that ends in .bin is in LFS, so the hub lists its hash."""
        self.main = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    @property
    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": self.token or ""}


@contextmanager
def serve_hub(token=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(token, f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, address = self.server.hub, unquote(urlsplit(self.path).path)
        asked = re.fullmatch(rf"(?:/api/models)?/{REPOSITORY}/(\w+)/([^/]+)/?(.*)", address)
        if not asked or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.answer(401, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = asked.groups()
        commit = hub.main if revision == "main" else revision
        if commit not in hub.commits:
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "revision":
            return self.answer(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        if action == "tree":
            return self.answer(200, json.dumps([_listed(*each) for each in files.items()]).encode())
        hub.downloads.append((path, part := self.headers["Range"]))
        start = int(re.search(r"\d+", part)[0]) if part else 0
        data = files[path]
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if part else {}
        only = len(data) // 2 if path in hub.drops else None
        hub.drops.discard(path)
        return self.answer(206 if part else 200, data[start:], headers, only)

    def answer(self, status, body=b"", headers=None, only=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:only])

    def log_message(self, *_):
        pass


def _listed(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if path.endswith(".bin"):
        sha256 = hashlib.sha256(data).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 130}
    return entry
