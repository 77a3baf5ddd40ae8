import json
import netrc
import os
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from imagebuild.model.errors import InputError
from imagebuild.site.certificates import certificates_in
from imagebuild.site.network import child_environment, hide_mirror_paths
from imagebuild.site.settings import Site, load_site

SETTINGS = """\
version: 1
repository: registry.example.com/ML
mirrors:
  registry: https://hub.example.com/cache/
  apt: http://apt.example.com/debian
  python: https://ci:hunter2%40x@py.example.com/simple/
  conda: https://token@conda.example.com/conda-forge
  vendors: {pytorch-cu126: "https://ci:${TOKEN}@torch.example.com/cu126"}
  git: {"https://github.com/": "https://ci:hunter2@git.example.com/github/"}
proxies: {https: "me:hunter2@proxy.example.com:3128", no_proxy: [localhost, .example.com]}
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """A user with no settings at all."""
    for name in [name for name in os.environ if not name.startswith(("PATH", "PYT"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TOKEN", 'a "b" #c')
    return tmp_path


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def settings(home):
    return lambda text: write(home / ".config/imagebuild/settings.yaml", text) or load_site()


def test_credentials_leave_the_addresses_for_a_private_netrc(settings):
    site = settings(SETTINGS)
    assert site.repository == "registry.example.com/ml"
    assert site.registry_mirror == "hub.example.com/cache"
    assert site.python_index == "https://py.example.com/simple"
    assert site.vendor_indexes == {"pytorch-cu126": "https://torch.example.com/cu126"}
    assert site.git_mirrors == {"https://github.com/": "https://git.example.com/github/"}
    assert site.proxies == {
        "https_proxy": "http://proxy.example.com:3128",
        "no_proxy": "localhost,.example.com",
    }
    assert "hunter2" not in repr(site)
    assert site.netrc.stat().st_mode & 0o777 == 0o600
    assert netrc.netrc(site.netrc).hosts == {
        "py.example.com": ("ci", "", "hunter2@x"),
        "conda.example.com": ("token", "", ""),
        "torch.example.com": ("ci", "", 'a "b" #c'),
        "git.example.com": ("ci", "", "hunter2"),
    }


def test_the_netrc_is_gone_when_the_process_ends_and_no_heavy_library_was_loaded(monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://ci:hunter2@py.example.com/simple")
    code = (
        "import sys; from imagebuild.site.settings import load_site; print(load_site().netrc);"
        "assert not {'pydantic', 'requests', 'yaml'} & set(sys.modules)"
    )
    path = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert path.endswith(".netrc")
    assert not Path(path).exists()


def test_the_users_netrc_gives_only_the_mirrors_logins_unless_it_is_named(settings, home):
    machines = ("apt.example.com", "py.example.com", "other.example")
    entries = [f"machine {host} login own password own" for host in machines]
    write(home / ".netrc", "\n".join([*entries, "default login any password any"]))
    assert load_site().netrc is None
    hosts = netrc.netrc(settings(SETTINGS).netrc).hosts
    assert (hosts["apt.example.com"][0], hosts["py.example.com"][0]) == ("own", "ci")
    assert "other.example" not in hosts
    assert tuple(netrc.netrc(settings("netrc: ~/.netrc").netrc).hosts) == machines


def test_children_get_the_mirrors_and_the_proxys_login(settings, monkeypatch):
    monkeypatch.setenv("UV_INDEX_URL", "https://other.example.com/simple")
    environment = child_environment(settings(SETTINGS))
    assert environment["UV_DEFAULT_INDEX"] == "https://py.example.com/simple"
    assert "UV_INDEX_URL" not in environment
    assert environment["HTTPS_PROXY"] == "http://me:hunter2@proxy.example.com:3128"
    command = ["git", "ls-remote", "--get-url", "https://github.com/a/b"]  # asks no server
    address = subprocess.check_output(command, env=environment, text=True)
    assert address == "https://git.example.com/github/a/b\n"


def test_an_at_sign_that_is_no_secret_stays(settings):
    feed, git = "https://a.example/feed@Local/simple", "ssh://git@a.example/"
    site = settings(f"mirrors: {{python: '{feed}', git: {{'ssh://git@b.example/': '{git}'}}}}")
    assert (site.python_index, *site.git_mirrors.values()) == (feed, git)


def test_the_strongest_source_wins(settings, home, monkeypatch):
    def index():
        return load_site().python_index.split("/")[2]

    write(home / ".config/pip/pip.conf", "[global]\nindex_url = https://pip-file/simple")
    assert index() == "pip-file"
    write(home / ".config/uv/uv.toml", '[[index]]\nurl = "https://uv-file/"\ndefault = true')
    assert index() == "uv-file"
    monkeypatch.setenv("PIP_INDEX_URL", "https://pip-variable/")
    assert index() == "pip-variable"
    monkeypatch.setenv("UV_DEFAULT_INDEX", "name=https://uv-variable/")
    assert index() == "uv-variable"
    settings("mirrors: {python: https://our-file/}")
    assert index() == "our-file"
    monkeypatch.setenv("IMAGEBUILD_PYTHON_INDEX", "https://our-variable/")
    assert index() == "our-variable"


@pytest.mark.parametrize(
    "condarc",
    [
        "channel_alias: https://m.example/",
        "custom_channels: {conda-forge: https://m.example}",
        "channels: [defaults, https://m.example/conda-forge/]",
        "mirrored_channels: {conda-forge: [https://m.example/conda-forge]}",
    ],
)
def test_condas_mirror_is_honoured(home, condarc):
    write(home / ".condarc", condarc)
    assert load_site().conda_channel == "https://m.example/conda-forge"


def test_dockers_proxies_are_honoured_and_other_tools_broken_files_passed_over(home):
    write(home / ".config/uv/uv.toml", "[[")
    write(home / ".condarc", "- just\n- a list")
    proxies = {"default": {"httpProxy": "http://proxy.example:80", "noProxy": "a,b"}}
    write(home / ".docker/config.json", json.dumps({"proxies": proxies}))
    assert load_site().proxies == {"http_proxy": "http://proxy.example:80", "no_proxy": "a,b"}


@pytest.mark.parametrize("form", ["pem", "der"])
def test_the_bundle_has_the_hosts_authorities_and_the_sites_but_no_key(settings, home, form):
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=x"
    both = subprocess.run(
        [*command.split(), "-keyout", "-"], capture_output=True, check=True
    ).stdout
    (home / "ca").write_bytes(both)
    (own,) = certificates_in(home / "ca")
    if form == "der":
        (home / "ca").write_bytes(ssl.PEM_cert_to_DER_cert(own))
    hosts = certificates_in(load_site().ca_bundle)
    bundle = settings("ca: ~/ca").ca_bundle
    assert set(certificates_in(bundle)) == {*hosts, own}
    assert "PRIVATE KEY" not in bundle.read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("mirors: {python: https://u:hunter2@a.example}", ":1: 'mirors' is not a key here"),
        ("version: 1\nmirrors: {python: u:hunter2@a.example}", ":2: mirrors.python: expected an"),
        ("mirrors: {python: 'https://u:hunter2/x@a.example'}", "write / as %2F"),
        ("mirrors: {python: 'https://u:12/hunter2@a.example/simple'}", "write / as %2F"),
        ("mirrors: {conda: 'https://to/hunter2@a.example'}", "write / as %2F"),
        ("proxies: {http: 'u:/hunter2@proxy:3128'}", "write / as %2F"),
        ("mirrors: {git: {'https://a.example/': 'ssh://u:hunter2@b.example/'}}", "use a key"),
        ("mirrors: {git: {'https://hunter2@a.example/': 'https://b.example/'}}", "a login belongs"),
        ("mirrors: {python: 'https://u:${NONE}@a.example'}", "NONE is not set"),
        ("mirrors: {apt: 'https://u:hunter2@a.example/$(id)'}", "no spaces, quotes"),
        ("mirrors: {vendors: {pytorch: 'https://a.example'}}", "pytorch-cu126"),
        ("mirrors: {vendors: {torch-cu126: 'https://a.example'}}", "pytorch-cu126"),
        ("mirrors: {git: {'u:hunter2@a.example': x}}", "expected an address"),
        ("mirrors: {apt: 'http://a:hunter2@h', conda: 'http://b:c@h'}", "two different logins"),
        ("mirrors:\n\tpython: https://u:hunter2@a.example", ":2: this line is not YAML"),
        ("ca: none.pem", "there is no file"),
        ("ca: settings.yaml", "no readable certificate"),
        ("netrc: settings.yaml  # hunter2", "as a netrc file"),
    ],
)
def test_a_fault_is_named_without_the_password(settings, text, expected):
    with pytest.raises(InputError) as caught:
        settings(text)
    assert expected in caught.value.message
    assert "hunter2" not in caught.value.message


def test_a_named_file_must_exist(monkeypatch, home):
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(home / "none.yaml"))
    with pytest.raises(InputError, match="No such file"):
        load_site()


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("at `http://m:1/TOKEN/simple/six/` failed", "at `http://m:1/***` failed"),
        ("(http://m:1/TOKEN.a/f/six-1.whl)", "(http://m:1/***/six-1.whl)"),
        ("http://other/a/b", "http://other/a/b"),
    ],
)
def test_a_mirrors_path_is_hidden_in_a_tools_output(said, shown):
    assert hide_mirror_paths(said, Site(python_index="http://m:1/TOKEN/simple")) == shown


def test_a_mirror_of_downloads_gives_its_login_to_the_netrc(tmp_path, monkeypatch):
    mirrors = "{downloads: {'https://models.example': 'https://me:s3cret@near.example/models'}}"
    (tmp_path / "downloads.yaml").write_text(f"version: 1\nmirrors: {mirrors}\n")
    monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(tmp_path / "downloads.yaml"))

    site = load_site()

    assert site.download_mirrors == {"https://models.example": "https://near.example/models"}
    assert "near.example login me password s3cret" in site.netrc.read_text()
