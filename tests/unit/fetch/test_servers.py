"""Sources as small servers on loopback."""

import subprocess
import tarfile
import threading
from base64 import b64encode
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from imagebuild.fetch.git import commit_archive
from imagebuild.fetch.index import project_links
from imagebuild.model.errors import NetworkError
from imagebuild.site.settings import Site

LOGIN = "Basic " + b64encode(b"ci:hunter2").decode()


class Handler(SimpleHTTPRequestHandler):
    """`/private` needs the login, and any other is refused everywhere."""

    def do_GET(self):
        given = self.headers["Authorization"]
        if given == LOGIN or (given is None and not self.path.startswith("/private")):
            super().do_GET()
        else:
            self.send_error(401)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def make_repository(folder):
    def git(*arguments):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        return subprocess.check_output(["git", *author, *arguments], cwd=folder, text=True).strip()

    folder.mkdir()
    (folder / "setup.py").write_text("setup()")
    git("init")
    git("add", "setup.py")
    git("commit", "-m", "Start")
    git("update-server-info")
    return git("rev-parse", "HEAD")


def site_with(password, folder, **settings):
    (folder / "logins").write_text(f"machine 127.0.0.1 login ci password {password}")
    return Site(netrc=folder / "logins", **settings)


@pytest.mark.parametrize(("name", "password"), [("private", "hunter2"), ("public", "for-an-index")])
def test_a_repository_gets_its_hosts_login_if_it_needs_one(server, tmp_path, name, password):
    commit, site = make_repository(tmp_path / name), site_with(password, tmp_path)
    with tarfile.open(commit_archive(f"{server}/{name}/.git", commit, tmp_path, site)) as archive:
        assert "tree/setup.py" in archive.getnames()


def test_a_git_mirror_gets_its_login(server, tmp_path):
    commit = make_repository(tmp_path / "private")
    site = site_with("hunter2", tmp_path, git_mirrors={f"{server}/gone/": f"{server}/private/"})
    assert commit_archive(f"{server}/gone/.git", commit, tmp_path, site).is_file()


def test_a_wrong_login_is_not_repeated(server, tmp_path):
    commit, site = make_repository(tmp_path / "private"), site_with("hunter3", tmp_path)
    with pytest.raises(NetworkError, match="could not be read") as caught:
        commit_archive(f"{server}/private/.git", commit, tmp_path, site)
    assert "hunter3" not in caught.value.message


def test_an_index_of_a_future_format_is_a_network_error(server, tmp_path):
    (tmp_path / "six").mkdir()
    (tmp_path / "six/index.html").write_text('<meta name="pypi:repository-version" content="9.0">')
    with pytest.raises(NetworkError, match="not a list of files"):
        project_links("six", "pypi", Site(python_index=server))


def test_a_truncated_archive_of_a_commit_is_made_again(server, tmp_path):
    commit = make_repository(tmp_path / "public")
    get = partial(commit_archive, f"{server}/public/.git", commit, tmp_path, Site())
    whole = get().read_bytes()
    get().write_bytes(whole[:700])

    assert get().read_bytes() == whole
