import json
from base64 import b64encode

import pytest

from imagebuild.site.credentials import Credentials, find_credentials
from tests.support.registry import docker_login


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))


def log_in(path, name):
    path.write_text(json.dumps({"auths": {name: {"auth": b64encode(b"me:pass:word").decode()}}}))


@pytest.mark.parametrize(
    ("stored", "asked"),
    [("https://index.docker.io/v1/", "docker.io"), ("https://r.test:5000", "r.test:5000")],
)
@pytest.mark.parametrize("file", ["config.json", "auth.json"])
def test_a_login_is_found_for_its_registry_alone(tmp_path, file, stored, asked):
    log_in(tmp_path / file, stored)
    assert find_credentials(asked) == Credentials("me", "pass:word")
    assert find_credentials("r.test") is None


def test_a_password_is_not_shown():
    assert "secret" not in repr(Credentials("me", "secret", "secret"))


def test_the_login_of_dockers_snap_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("DOCKER_CONFIG", raising=False)
    (tmp_path / "snap/docker/current").mkdir(parents=True)
    docker_login(tmp_path / "snap/docker/current/.docker", "registry.example", "of the snap")

    assert find_credentials("registry.example").password == "of the snap"
