"""Authenticated requests to one repository of a registry, with retries."""

import base64
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import sleep
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests

from imagebuild.model.errors import NetworkError
from imagebuild.model.sizes import MIB, human_size
from imagebuild.oci.reference import DOCKER_HUB, Reference, is_loopback
from imagebuild.site.credentials import Credentials, find_credentials
from imagebuild.site.network import session
from imagebuild.site.settings import Site

LARGEST_RESPONSE = 32 * MIB
LARGEST_REASON = 600  # characters
PAUSES = (0.25, 0.5, 1.0, 2.0, 4.0)  # seconds
LONGEST_PAUSE = 60.0
READ, WRITE, DELETE = "pull", "pull,push", "pull,push,delete"  # what a token is asked for
_Result = TypeVar("_Result")
_Sink = Callable[[Iterable[bytes]], object]
_MARKUP = re.compile(r"</?[A-Za-z!][^<>]*>")
_PARAMETER = re.compile(r'\b(\w+)=(?:"([^"]*)"|([^,\s]*))')

# Seconds to connect and to wait for a byte. A registry may hash a whole layer before it answers.
_FIRST_TIMEOUT = (4, 6)
_READ_TIMEOUT = (10, 30)
_WRITE_TIMEOUT = (120, 600)
_DOCKER_CERTIFICATES = Path("/etc/docker/certs.d")


class TransientError(NetworkError):
    """A fault that may pass: a dropped connection, a 429 or a 5xx."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message, "Run the command again: it goes on from where it stopped.")
        self.retry_after = retry_after


class RequestRefusedError(NetworkError):
    """The registry understood a request, and will not carry it out."""


class AccessError(RequestRefusedError):
    """The registry wants a login, or refused the one that it got."""


class DeniedError(AccessError):
    """The registry knows who asks, and says no. Some say so of a repository that is not there."""


@dataclass(frozen=True)
class Response:
    """A registry's answer, with its whole body in memory."""

    url: str = field(repr=False)  # an upload's address holds a signed state
    status: int
    headers: Mapping[str, str]
    body: bytes = field(repr=False)
    next_page: str | None

    @classmethod
    def read(cls, response: requests.Response, sink: _Sink | None = None) -> "Response":
        """Read and close a streamed response. Raise NetworkError if it is too large.

        If it is a success and there is a `sink`, the body goes there instead.
        """
        body = bytearray()
        with response:
            chunks = response.iter_content(MIB)
            if sink and response.ok:
                sink(chunks)
            for chunk in chunks:
                body += chunk
                if len(body) > LARGEST_RESPONSE:
                    raise NetworkError(
                        f"{urlsplit(response.url).netloc} sent a document of more than"
                        f" {human_size(LARGEST_RESPONSE)}."
                    )
        link = response.links.get("next", {}).get("url")
        next_page = urljoin(response.url, link) if link else None
        return cls(response.url, response.status_code, response.headers, bytes(body), next_page)

    @property
    def ok(self) -> bool:
        """Whether the status is a success."""
        return 200 <= self.status < 300

    @property
    def retry_after(self) -> float:
        """The seconds that the registry asks us to wait, or 0."""
        seconds = self.headers.get("Retry-After", "")
        return float(seconds) if seconds.isdecimal() else 0.0

    @property
    def reason(self) -> str:
        """The status, with the registry's own words if it gave any."""
        words = self.body.decode(errors="replace")
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            parts = (
                each.get(key) for each in self._errors for key in ("code", "message", "detail")
            )
            texts = [part if isinstance(part, str) else json.dumps(part) for part in parts if part]
            words = ": ".join(dict.fromkeys(texts)) or words
        words = " ".join(_MARKUP.sub(" ", words[: LARGEST_REASON * 10]).split())[:LARGEST_REASON]
        return f"{self.status}, {words}" if words else str(self.status)

    @property
    def refuses_access(self) -> bool:
        """Whether another login might help. ECR's public registry says so with a 400."""
        denied = self.status == 400 and any(e.get("code") == "DENIED" for e in self._errors)
        return denied or self.status in (401, 403)

    @property
    def _errors(self) -> list[Mapping[str, Any]]:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            return [dict(each) for each in self.json()["errors"]]
        return []

    def json(self) -> Any:
        """Return the body, parsed as JSON."""
        return json.loads(self.body)


class Connection:
    """An HTTP connection to one repository that logs in on demand. Threads may share it."""

    def __init__(
        self, reference: Reference, site: Site, actions: str, also_reads: str = ""
    ) -> None:
        """`also_reads` is another repository of the registry, for which tokens must serve too."""
        self._also_reads = also_reads
        self._reference = reference
        self._host = reference.registry
        if is_loopback(self._host):
            site = replace(site, proxies={}, proxy_logins={})
        # The session could not replay a streamed body, so retrying is done here.
        self._session = session(site, retries=0, timeout=_READ_TIMEOUT)
        self._lock = threading.RLock()
        self._origin = ""
        self._actions = actions
        self._challenge = ""  # the registry's last WWW-Authenticate header
        self._authorization = ""
        self._credentials: Credentials | None = None

    def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> Response:
        """Send a request as `attempt` does, and repeat it after a transient fault."""
        return with_retries(lambda: self.attempt(method, path, headers, body))

    def attempt(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: Iterable[bytes] | bytes | None = None,
        **options: Any,
    ) -> Response:
        """Send one request. `path` is relative to the repository, or a URL from the registry.

        `options` are those of requests, and `sink`, which takes the body of a success.
        """
        url = urljoin(f"{self._find_origin()}/v2/{self._reference.repository}/", path)
        writes = method not in ("GET", "HEAD")
        if writes and self._actions == READ:
            self._actions = WRITE
        timeout = _WRITE_TIMEOUT if writes else _READ_TIMEOUT
        options |= {"headers": headers, "data": body, "timeout": timeout}
        sent = self._authorization_for(url)
        answer = self._send(method, url, sent, **options)
        if (
            answer.refuses_access
            and self._is_same_origin(answer.url)
            and self._log_in(answer, sent)
        ):
            answer = self._send(method, url, self._authorization_for(url), **options)
        if answer.refuses_access:
            raise self._access_error(answer)
        return answer

    def _find_origin(self) -> str:
        """Return the scheme and host. It does not retry, so an absent registry shows at once."""
        with self._lock:
            if not self._origin:
                host = "registry-1.docker.io" if self._host == DOCKER_HUB else self._host
                plain = is_loopback(host) and self._speaks_plain_http()
                origin = f"{'http' if plain else 'https'}://{host}"
                if not plain:
                    self._ping(origin)
                self._origin = origin
            return self._origin

    def _speaks_plain_http(self) -> bool:
        try:
            return self._ping(f"http://{self._host}") != 400  # what a TLS server answers
        except NetworkError as error:
            if "timed out" in str(error.__cause__):
                raise
            return False

    def _ping(self, origin: str) -> int:
        try:
            return self._exchange("GET", f"{origin}/v2/", "", timeout=_FIRST_TIMEOUT).status
        except requests.exceptions.SSLError as error:
            raise NetworkError(
                f"No trusted TLS connection to the registry {self._host} could be made.",
                "Name its CA in the site settings. Plain HTTP is only used on loopback.",
            ) from error
        except requests.RequestException as error:
            raise NetworkError(
                f"The registry {self._host} does not answer.",
                "Check its name, the network and the proxy settings.",
            ) from error

    def _send(self, method: str, url: str, authorization: str, **options: Any) -> Response:
        with parsing("an address", self._host):
            place = urlsplit(url)
        if place.scheme != "https" and not (is_loopback(place.netloc) and is_loopback(self._host)):
            raise NetworkError(
                f"{self._host} points to {place.hostname} over plain HTTP, which is not safe.",
                "Have the registry give HTTPS addresses.",
            )
        try:
            answer = self._exchange(method, url, authorization, **options)
        except requests.RequestException as error:
            raise TransientError(f"The registry {self._host} stopped answering.") from error
        if answer.status in (408, 429) or answer.status >= 500:
            message = f"The registry {self._host} is busy or failing ({answer.reason})."
            raise TransientError(message, answer.retry_after)
        return answer

    def _exchange(self, method: str, url: str, authorization: str, **options: Any) -> Response:
        headers = dict(options.pop("headers", None) or {})
        if authorization:
            headers["Authorization"] = authorization
        ca = _DOCKER_CERTIFICATES / self._host / "ca.crt"
        if urlsplit(url).netloc == self._host and os.access(ca, os.R_OK):
            options["verify"] = str(ca)
        sink = options.pop("sink", None)
        response = self._session.request(method, url, headers=headers, stream=True, **options)
        return Response.read(response, sink)

    def _is_same_origin(self, url: str) -> bool:
        return url.startswith((f"{self._origin}/", f"{self._origin}:443/"))

    def _authorization_for(self, url: str) -> str:
        return self._authorization if self._is_same_origin(url) else ""

    def _log_in(self, refusal: Response, stale: str) -> bool:
        """Get a new authorization, and return True if a request is worth sending again."""
        with self._lock:
            if self._authorization != stale:  # another thread has just logged in
                return True
            self._challenge = refusal.headers.get("WWW-Authenticate") or self._challenge
            # Asked each time, since what a credential helper gave may have expired.
            self._credentials = find_credentials(self._host)
            scheme, _, parameters = self._challenge.partition(" ")
            if scheme.lower() == "bearer":
                found = _PARAMETER.findall(parameters)
                challenge = {key.lower(): quoted or bare for key, quoted, bare in found}
                self._authorization = f"Bearer {self._fetch_token(challenge)}"
                return True
            self._authorization = self._basic_authorization() if scheme else ""
            return self._authorization != stale

    def _access_error(self, answer: Response) -> AccessError:
        action = {READ: "read", WRITE: "push to", DELETE: "delete from"}[self._actions]
        who = "with the stored login" if self._credentials else "without a login"
        message = (
            f"The registry refused to let imagebuild {action} {self._reference.name} {who}"
            f" ({answer.reason})."
        )
        is_denial = answer.status != 401 or "insufficient_scope" in answer.headers.get(
            "WWW-Authenticate", ""
        )
        if is_denial and self._credentials:
            remedy = "Check what this user may do there, and the repository's quota and tag rules."
        else:
            remedy = f"Run `docker login {self._host}`, as a user who may {action} it."
        return (DeniedError if is_denial else AccessError)(message, remedy)

    def _fetch_token(self, challenge: Mapping[str, str]) -> str:
        realm, credentials = challenge.get("realm", ""), self._credentials
        scopes = [f"repository:{self._reference.repository}:{self._actions}"]
        if self._also_reads:
            scopes.append(f"repository:{self._also_reads}:{READ}")
        wanted = {"service": challenge.get("service"), "scope": scopes}
        if credentials and credentials.identity_token:
            grant = {"grant_type": "refresh_token", "refresh_token": credentials.identity_token}
            form = {**wanted, **grant, "scope": " ".join(scopes), "client_id": "imagebuild"}
            answer = self._send("POST", realm, "", data=form, allow_redirects=False)
        else:
            answer = self._send("GET", realm, self._basic_authorization(), params=wanted)
        if not answer.ok:
            raise self._access_error(answer)
        with parsing("a token", self._host):
            issued = answer.json()
            token: str = issued.get("token") or issued["access_token"]
            if not (token.isascii() and token.isprintable()):
                raise ValueError("it would not fit in a header")
        return token

    def _basic_authorization(self) -> str:
        if self._credentials is None:
            return ""
        pair = f"{self._credentials.username}:{self._credentials.password}"
        return f"Basic {base64.b64encode(pair.encode()).decode()}"


def with_retries(attempt: Callable[[], _Result]) -> _Result:
    """Call `attempt`, and again after a growing pause while it raises TransientError."""
    for pause in PAUSES:
        try:
            return attempt()
        except TransientError as error:
            sleep(min(max(pause, error.retry_after), LONGEST_PAUSE))
    return attempt()


@contextmanager
def parsing(what: str, registry: str) -> Iterator[None]:
    """Raise NetworkError if the block fails on a malformed document. `what` is a noun."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise NetworkError(
            f"{registry} sent something that is not {what}.",
            "Check that this address is a container registry, and that no proxy answers for it.",
        ) from None
