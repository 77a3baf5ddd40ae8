"""The site's session, against servers on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from imagebuild.model.errors import NetworkError
from imagebuild.site.addresses import Login, write_netrc
from imagebuild.site.network import network_errors, session
from imagebuild.site.settings import Site, load_site
from tests.support.index import USER, serve_index


def fetch(site, address, **options):
    with network_errors("the file"):
        response = session(site, **options).get(address)
        response.raise_for_status()
        return response.text


@contextmanager
def recording_server(redirect=None):
    """It answers as a proxy or as an origin, and keeps what it was asked."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers))
            self.send_response(302 if redirect else 200)
            self.send_header("Location", redirect or "")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.whl").write_text("content")
    return tmp_path


def test_a_mirror_with_a_password_and_a_private_ca(folder, monkeypatch):
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(folder / "settings.yaml"))
    with serve_index(folder, password="hunter2", tls=True, pass_on=False) as index:
        address = f"{index.root}/files/a.whl"
        with pytest.raises(NetworkError, match="certificate") as caught:
            fetch(Site(), address)
        assert "`ca`" in caught.value.remedy
        with pytest.raises(NetworkError, match="401"):
            fetch(Site(ca_bundle=index.ca), address)
        mirror = index.url.replace("://", f"://{USER}:hunter2@")
        (folder / "settings.yaml").write_text(f"ca: {index.ca}\nmirrors:\n  python: {mirror}")
        assert fetch(load_site(), address) == "content"


def test_a_passing_fault_is_retried_and_silence_is_not_waited_for(folder):
    with serve_index(folder, pass_on=False) as index:
        index.faults["a.whl"] = [503]
        assert fetch(Site(), f"{index.root}/files/a.whl") == "content"
        index.faults["a.whl"] = ["stall"]
        with pytest.raises(NetworkError, match="in time"):
            fetch(Site(), f"{index.root}/files/a.whl", retries=0, timeout=(5, 0.2))


def test_a_login_does_not_follow_a_redirect_to_another_host():
    site = Site(netrc=write_netrc({"127.0.0.1": Login("a", "b")}))
    with (
        recording_server() as (target, at_target),
        recording_server(target.replace("127.0.0.1", "localhost")) as (origin, at_origin),
    ):
        fetch(site, origin)
    assert at_origin[0][1]["Authorization"] == "Basic YTpi"
    assert "Authorization" not in at_target[0][1]


def test_requests_go_through_the_proxy_with_its_login_unless_exempt():
    with recording_server() as (proxy, at_proxy), recording_server() as (origin, at_origin):
        logins = {"http_proxy": Login("a", "b")}
        fetch(Site(proxies={"http_proxy": proxy}, proxy_logins=logins), f"{origin}/far")
        fetch(Site(proxies={"http_proxy": proxy, "no_proxy": "127.0.0.1"}), f"{origin}/near")
    ((path, headers),) = at_proxy
    assert (path, headers["Proxy-Authorization"]) == (f"{origin}/far", "Basic YTpi")
    assert [path for path, _ in at_origin] == ["/near"]
