"""A front for the real registry, with what Debian's lacks, and with the habits of hosted ones."""

import http.client
import json
import secrets
import threading
from base64 import b64encode
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.registry import PASSWORD, USER

IDENTITY_TOKEN = "refresh-me"
_OWN_HEADERS = ("connection", "content-length", "transfer-encoding")


def basic(password):
    return "Basic " + b64encode(f"{USER}:{password}".encode()).decode()


def refusal(status, code, message, **more):
    return status, {}, json.dumps({"errors": [{"code": code, "message": message, **more}]}).encode()


@dataclass(frozen=True)
class Request:
    """What a rule of `registry_profiles` is asked about."""

    gateway: "Gateway"
    method: str
    path: str
    body: bytes

    @property
    def manifest(self):
        """The manifest or index that is being stored, if one is."""
        is_put = self.method == "PUT" and "/manifests/" in self.path
        return json.loads(self.body) if is_put else None

    @property
    def overwrites_a_tag(self):
        return self.manifest and self.gateway.tags.get(self.path, self.body) != self.body


class Gateway(ThreadingHTTPServer):
    """`intercept(method, path)` may return (status, headers, body), or "drop"."""

    def __init__(self, upstream, tokens, page_size, referrers, rules):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.upstream = upstream
        self.tokens = {} if tokens else None  # to their scopes
        self.is_basic = tokens == "basic"
        self.page_size = page_size
        self.referrers = {} if referrers else None
        self.intercept = lambda method, path: None
        self.rules = rules  # each may answer a `Request` in the registry's place
        self.password = PASSWORD
        self.seen = []  # (method, path, Authorization)
        self.tags = {}  # the manifest that was last stored under each path
        self.has_blobs = False

    @property
    def login(self):
        return basic(self.password)

    def count(self, method, part):
        return sum(each == method and part in path for each, path, _ in self.seen)

    def handle_error(self, *_):
        """A dead registry shows as a dropped connection."""


@contextmanager
def gateway(registry, *, tokens=False, page_size=None, referrers=False, rules=(), tls=None):
    """With `tokens` it wants a login for a bearer token, and with "basic", in every request."""
    with Gateway(registry.host, tokens, page_size, referrers, rules) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    default_request_version = "HTTP/1.0"  # so that an engine that tries TLS sees what answers

    def handle_any(self):
        server, path = self.server, urlsplit(self.path).path
        server.seen.append((self.command, path, self.headers.get("Authorization")))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        answer = (
            server.intercept(self.command, path)
            or self.guard(path)
            or self.judge(path)
            or self.serve(path)
        )
        if answer == "drop":
            return
        status, headers, body = answer
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if "Content-Length" not in headers:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any  # noqa: N815

    def guard(self, path):
        tokens = self.server.tokens
        if tokens is None:
            return None
        if self.server.is_basic:
            return self.check_login()
        if path == "/token":
            return self.issue_token()
        scope = tokens.get(self.headers.get("Authorization", "").removeprefix("Bearer "), "")
        if ("pull" if self.command in ("GET", "HEAD") else "push") in scope:
            return None
        challenge = f'Bearer realm="http://{self.server.host}/token",service="tests"'
        return 401, {"WWW-Authenticate": challenge}, b""

    def check_login(self):
        """As ECR does, which gives no challenge for an expired login (rules_img#715)."""
        if (given := self.headers.get("Authorization")) is None:
            return 401, {"WWW-Authenticate": 'Basic realm="tests"'}, b"Not Authorized"
        expired = refusal(403, "DENIED", "Your authorization token has expired.")
        return None if given == self.server.login else expired

    def judge(self, path):
        request = Request(self.server, self.command, path, self.body)
        return next(filter(None, (rule(request) for rule in self.server.rules)), None)

    def issue_token(self):
        asked = parse_qs(self.body.decode() or urlsplit(self.path).query)
        login = self.headers.get("Authorization")
        if login not in (None, self.server.login) or asked["service"] != ["tests"]:
            return 401, {}, b""
        known = login or asked.get("refresh_token") == [IDENTITY_TOKEN]
        token = secrets.token_hex()
        self.server.tokens[token] = asked["scope"][0].rpartition(":")[2] if known else "pull"
        return 200, {}, json.dumps({"access_token" if self.body else "token": token}).encode()

    def serve(self, path):
        referrers = self.server.referrers
        if referrers is not None and "/referrers/" in path:
            listed = referrers.get(path.rpartition("/")[2], [])
            return 200, {}, json.dumps({"manifests": listed}).encode()
        status, headers, body = self.forward()
        if status == 201:
            self.server.has_blobs = True
            if "/manifests/" in path:
                self.server.tags[path] = self.body
        if self.server.page_size and path.endswith("/tags/list") and status == 200:
            return self.page(path, json.loads(body)["tags"])
        if referrers is not None and "/manifests/" in path and b'"subject"' in self.body:
            manifest = json.loads(self.body)
            entry = {key: manifest[key] for key in ("artifactType", "annotations")}
            headers["OCI-Subject"] = subject = manifest["subject"]["digest"]
            referrers.setdefault(subject, []).append({**entry, "digest": path.rpartition("/")[2]})
        return status, headers, body

    def page(self, path, tags):
        [last] = parse_qs(urlsplit(self.path).query).get("last", [""])
        page = sorted(tag for tag in tags if tag > last)[: self.server.page_size]
        link = {"Link": f'<{path}?last={page[-1]}>; rel="next"'} if max(tags) > page[-1] else {}
        return 200, link, json.dumps({"tags": page}).encode()

    def forward(self):
        connection = http.client.HTTPConnection(self.server.upstream)
        scheme = "https" if hasattr(self.connection, "cipher") else "http"
        headers = {name: ", ".join(self.headers.get_all(name)) for name in self.headers}
        headers["X-Forwarded-Proto"] = scheme
        connection.request(self.command, self.path, self.body, headers)
        response = connection.getresponse()
        kept = {k: v for k, v in response.getheaders() if k.lower() not in _OWN_HEADERS}
        if self.command == "HEAD":
            kept["Content-Length"] = response.getheader("Content-Length", "0")
        return response.status, kept, response.read()

    def log_message(self, *_):
        pass
