"""Each kind of file that users write is read alike however it was saved."""

import json
import os
import ssl
from dataclasses import replace
from datetime import date

import pytest

from imagebuild.diagnosis.reader import explain_file
from imagebuild.lock.lockfile import read_lock
from imagebuild.matrix.expand import load_matrix
from imagebuild.model.cell import Content
from imagebuild.model.errors import InputError
from imagebuild.publish.scanning import parse_exceptions
from imagebuild.render.recipes import make_recipe
from imagebuild.run.profile import read_profile
from imagebuild.site.addresses import read_netrc
from imagebuild.site.certificates import certificates_in
from imagebuild.site.credentials import find_credentials
from imagebuild.site.settings import load_site
from imagebuild.util.files import read_text
from tests.support.cli import ROOT
from tests.support.recipes import made_up_recipe
from tests.support.release import FOLDER, LOG

RELEASE = FOLDER / "360230c"
CA = (RELEASE / "site/ca.pem").read_text()
MATRIX = "matrix: {framework: torch==2.8.0, cuda: 12.8, python: 3.12}\nenv: {CITY: VALUE}\n"
INDEX = "https://me:VALUE@py.example.com/simple"
COMMENT = "# COMMENT\n"


def index_and_login(path):
    site = load_site()
    return site.python_index, site.netrc.read_text()


def dockerfile_code(path):
    cell = replace(made_up_recipe().cell, content=Content(templates=(path.name,)))
    recipe = make_recipe(read_lock(ROOT / "matrix.lock").images[cell.id], cell, path.parent)
    lines = recipe.context["Dockerfile"].data.decode().split("\n")
    return [line for line in lines if line.startswith("ENV CITY")]


# By the file's path from the home folder: its text, and what reads it. JSON has no comments.
KINDS = {
    "matrix.yaml": (COMMENT + MATRIX, lambda path: load_matrix(path).cells),
    "matrix.lock": ((ROOT / "matrix.lock").read_text(), read_lock),
    "host.json": ((RELEASE / "host.json").read_text(), read_profile),
    "blocks.j2": (
        f"{{# COMMENT #}}\n{{% block extra %}}\n{COMMENT}ENV CITY=VALUE\n{{% endblock %}}\n",
        dockerfile_code,
    ),
    "accepted.txt": (
        "CVE-2026-1234  # COMMENT\n",
        lambda path: parse_exceptions(read_text(path), path, date(2026, 1, 1)),
    ),
    "job.log": (COMMENT + LOG, explain_file),
    "netrc": (
        f"machine a login b password c\n\n{COMMENT}machine d login e password VALUE # COMMENT\n",
        read_netrc,
    ),
    "ca.pem": (COMMENT + CA, certificates_in),
    ".config/imagebuild/settings.yaml": (
        f"{COMMENT}mirrors:\n  python: {INDEX}\n",
        index_and_login,
    ),
    ".config/pip/pip.conf": (f"[global]\n{COMMENT}index-url = {INDEX}\n", index_and_login),
    ".config/uv/uv.toml": (f'{COMMENT}index-url = "{INDEX}"\n', index_and_login),
    ".condarc": (
        f"{COMMENT}channel_alias: https://c.example\n",
        lambda _: load_site().conda_channel,
    ),
    ".docker/config.json": (
        json.dumps({"auths": {"r.example": {"auth": "YTpi"}}}, indent=1),
        lambda _: find_credentials("r.example"),
    ),
}
FORMS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cp1252": lambda text: text.replace("COMMENT", "für Köln").encode("cp1252"),
    "shift-jis": lambda text: text.replace("COMMENT", "設定 の 表").encode("shift_jis"),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    for name in [name for name in os.environ if not name.startswith(("PATH", "PYT"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def saved_and_read(name, data):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
        return KINDS[name][1](tmp_path / name)

    return saved_and_read


@pytest.mark.parametrize("name", KINDS)
def test_every_form_gives_what_the_clean_file_does(read, name):
    text = KINDS[name][0]
    clean = read(name, text.encode())
    assert clean
    for form, save in FORMS.items():
        assert read(name, save(text)) == clean, form


@pytest.mark.parametrize("name", [name for name in KINDS if "VALUE" in KINDS[name][0]])
def test_a_value_in_a_legacy_encoding_is_refused_with_its_line(read, name):
    text = KINDS[name][0]
    line = text.count("\n", 0, text.index("VALUE")) + 1
    with pytest.raises(InputError, match=f"{name}:{line}: ") as refusal:
        read(name, text.replace("VALUE", "Köln").encode("cp1252"))
    assert "iconv" in refusal.value.message + refusal.value.remedy


def test_a_login_that_is_not_used_may_be_in_any_encoding(tmp_path):
    text = "machine a login b password c\nmachine d login e password Köln\n"
    (tmp_path / "netrc").write_text(text, encoding="cp1252")
    assert [*read_netrc(tmp_path / "netrc", {"a"})] == ["a"]


def test_a_damaged_certificate_is_not_passed_over(read):
    with pytest.raises(InputError, match="a damaged one"):
        read("ca.pem", CA.encode() + CA.replace("\n", "\n\xa0", 1).encode("cp1252"))


def test_the_bundle_holds_all_that_the_hosts_openssl_trusts(read):
    hosts = ssl.create_default_context().get_ca_certs(binary_form=True)
    ours = ssl.create_default_context(cafile=load_site().ca_bundle).get_ca_certs(binary_form=True)
    assert ours
    assert set(hosts) <= set(ours)
