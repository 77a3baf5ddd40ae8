"""Applies the site's settings to this process's requests and to its child processes."""

import os
import re
import ssl
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any
from urllib.parse import quote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import should_bypass_proxies

from imagebuild.model.errors import NetworkError
from imagebuild.site.addresses import Login, host_of, read_netrc
from imagebuild.site.settings import Site
from imagebuild.site.tool_settings import CA_VARIABLES

_REASON = re.compile(r"\[(?:Errno -?\d+|SSL[^\]]*)\] ([^\"'()]+)")
HOW_TO_LOG_IN = (
    "Check the credentials in the site settings or in ~/.netrc. An index that a project names also"
    " takes UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD."
)
_CHECK_THE_NETWORK = "Check the network. Mirrors, proxies and a CA go in the site settings."


def session(
    site: Site, *, retries: int = 3, timeout: tuple[float, float] = (10, 60)
) -> requests.Session:
    """Return an HTTP session with the site's proxies, CA and logins.

    `timeout` is the seconds to connect and to wait for a byte. A request may name its own.
    """
    client = _Session(_logins(site))
    client.trust_env = False  # the site has read the environment already
    client.verify = str(site.ca_bundle) if site.ca_bundle else True
    client.headers["User-Agent"] = "imagebuild"
    adapter = _Adapter(_proxies_with_logins(site), retries, timeout)
    client.mount("http://", adapter)
    client.mount("https://", adapter)
    return client


def child_environment(site: Site, *, git_repository: str = "") -> dict[str, str]:
    """Return this process's environment, with what uv, pip, rattler, git and apt need.

    It holds secrets: git gets the logins of its mirrors, and that of `git_repository`.
    """
    environment = dict(os.environ, GIT_TERMINAL_PROMPT="0")
    for name, address in _proxies_with_logins(site).items():
        environment[name] = environment[name.upper()] = address
    if site.ca_bundle:
        environment |= dict.fromkeys((*CA_VARIABLES, "GIT_SSL_CAINFO"), str(site.ca_bundle))
    if netrc := site.host_netrc or site.netrc:
        environment["NETRC"] = str(netrc)
    if site.python_index:
        environment.pop("UV_INDEX_URL", None)
        environment["UV_DEFAULT_INDEX"] = environment["PIP_INDEX_URL"] = site.python_index
    if site.conda_channel:
        environment["CONDA_CHANNEL"] = site.conda_channel
    count = os.environ.get("GIT_CONFIG_COUNT", "")
    first_free = int(count) if count.isdigit() else 0
    for number, (key, value) in enumerate(_git_settings(site, git_repository), first_free):
        environment[f"GIT_CONFIG_KEY_{number}"] = key
        environment[f"GIT_CONFIG_VALUE_{number}"] = value
        environment["GIT_CONFIG_COUNT"] = str(number + 1)
    return environment


def hide_mirror_paths(text: str, site: Site) -> str:
    """Return a tool's output without the paths of the site's mirrors, which may hold a token."""
    servers = {"://".join(urlsplit(each)[:2]) for each in site.mirrors if each.startswith("http")}
    for server in servers:
        text = re.sub(
            rf"(?<={re.escape(server)}/)[^\s`'\"()]+?(?=/[^/\s]+\.\w+\b(?!/)|[\s`'\"()]|$)",
            "***",
            text,
        )
    return text


@contextmanager
def network_errors(what: str) -> Iterator[None]:
    """Turn a failed request into a NetworkError. `what` is a noun: "the index", "numpy's wheel"."""
    try:
        yield
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        reason, remedy = _diagnose(error)
        address = getattr(getattr(error, "request", None), "url", None)
        place = f" at {host_of(address)}" if address else ""
        raise NetworkError(f"Cannot reach {what}{place}: {reason}.", remedy) from error


def _diagnose(error: Exception) -> tuple[str, str]:
    """Return a reason and a remedy, never the error's text: a signed address in it is a secret."""
    match = _REASON.search(str(error))
    detail = match[1].strip() if match else None
    if isinstance(error, requests.HTTPError) and error.response is not None:
        answer = f"it answered {error.response.status_code} {error.response.reason}"
        if error.response.status_code in (401, 403, 407):
            return answer, HOW_TO_LOG_IN
        return answer, "Try again later. If it is a mirror, check its address in the site settings."
    if isinstance(error, requests.exceptions.SSLError):
        remedy = "Behind a TLS proxy or a private mirror, name its CA as `ca` in the site settings."
        return detail or "the TLS handshake failed", remedy
    if isinstance(error, requests.exceptions.ProxyError):
        return "the proxy refused or did not answer", "Check the proxy's address and credentials."
    if isinstance(error, requests.exceptions.InvalidSchema) and "SOCKS" in str(error):
        return "the proxy is a SOCKS one", "Install `requests[socks]`, or name an HTTP proxy."
    if isinstance(error, requests.Timeout) or "timed out" in str(error):
        return "it did not answer in time", _CHECK_THE_NETWORK
    return detail or "the connection broke, or the answer made no sense", _CHECK_THE_NETWORK


def _logins(site: Site) -> dict[str, Login]:
    if netrc := site.host_netrc or site.netrc:
        return read_netrc(netrc)
    return {}


def _basic_authorization(login: Login) -> str:
    return "Basic " + b64encode(f"{login.user}:{login.password}".encode()).decode()


def _proxies_with_logins(site: Site) -> dict[str, str]:
    proxies = dict(site.proxies)
    for name, login in site.proxy_logins.items():
        written = f"{quote(login.user, safe='')}:{quote(login.password, safe='')}"
        proxies[name] = proxies[name].replace("://", f"://{written}@", 1)
    return proxies


def _git_settings(site: Site, repository: str) -> Iterator[tuple[str, str]]:
    for original, mirror in site.git_mirrors.items():
        yield f"url.{mirror}.insteadOf", original
    # git reads no netrc but the one at home.
    logins = _logins(site)
    addresses = map(urlsplit, (*site.git_mirrors.values(), repository))
    for server in dict.fromkeys(f"{each.scheme}://{each.netloc}" for each in addresses):
        if server.startswith("http"):
            login = logins.get(host_of(server))
            if login:
                yield f"http.{server}.extraHeader", f"Authorization: {_basic_authorization(login)}"


class _Session(requests.Session):
    """Gives each host its own login, after a redirect too, unless the caller has authorised."""

    def __init__(self, logins: Mapping[str, Login]) -> None:
        super().__init__()
        self._logins = logins

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if login := self._logins.get(host_of(request.url or "")):
            request.headers.setdefault("Authorization", _basic_authorization(login))
        return super().send(request, **options)


@cache
def _tls_context(bundle: str) -> ssl.SSLContext:
    """Return the context that trusts a bundle. Reading one takes longer than a small download."""
    context = urllib3.util.create_urllib3_context()
    context.load_verify_locations(bundle)
    return context


class _Adapter(HTTPAdapter):
    def __init__(
        self, proxies: Mapping[str, str], retries: int, timeout: tuple[float, float]
    ) -> None:
        policy = urllib3.Retry(
            total=retries,
            other=0,  # a refused certificate will be refused again
            backoff_factor=0.25,
            status_forcelist=(429, 500, 502, 503, 504),
            allowed_methods=("GET", "HEAD"),
            raise_on_status=False,
            respect_retry_after_header=False,  # it may ask for hours
        )
        super().__init__(max_retries=policy, pool_maxsize=32)
        self._proxies = proxies
        self._timeout = timeout

    def build_connection_pool_key_attributes(
        self, request: requests.PreparedRequest, verify: Any, cert: Any = None
    ) -> Any:
        host, pool = super().build_connection_pool_key_attributes(request, verify, cert)
        # A proxy's own TLS does not take a context, so then each connection reads the bundle.
        if host["scheme"] == "https" and not self._proxies and "ca_certs" in pool:
            pool["ssl_context"] = _tls_context(str(pool.pop("ca_certs")))
        return host, pool

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        if conn.conn_kw.get("ssl_context") is None:
            super().cert_verify(conn, url, verify, cert)  # type: ignore[no-untyped-call]

    def send(self, request: requests.PreparedRequest, *_: Any, **options: Any) -> requests.Response:
        address = request.url or ""
        scheme = address.partition(":")[0]
        proxy = self._proxies.get(f"{scheme}_proxy")
        if proxy and not should_bypass_proxies(address, self._proxies.get("no_proxy")):
            options["proxies"] = {scheme: proxy}
        options["timeout"] = options.get("timeout") or self._timeout
        return super().send(request, **options)
