import http.client

import pytest

from imagebuild.layers.loopback import loopback_registry
from imagebuild.registry.manifests import blob_of

BLOB = blob_of(b"a layer", "application/octet-stream")


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with loopback_registry() as registry:
        registry.offered[BLOB.digest] = BLOB
        yield registry


def ask(registry, method, path, body=None):
    connection = http.client.HTTPConnection(*registry.server_address, timeout=10)
    try:
        connection.request(method, path, body)
        answer = connection.getresponse()
        return answer.status, answer.read()
    finally:
        connection.close()


def test_it_serves_and_takes_blobs_only_under_its_secret_name(registry):
    assert registry.server_address[0] == "127.0.0.1"
    assert ask(registry, "GET", f"/v2/{registry.name}/blobs/{BLOB.digest}") == (200, b"a layer")

    for name in ("imagebuild-stack", registry.name[:-1], "_catalog", "%ff"):
        assert ask(registry, "GET", f"/v2/{name}/blobs/{BLOB.digest}")[0] == 404
        assert ask(registry, "PUT", f"/v2/{name}/manifests/image")[0] == 404
    assert (registry.received, registry.failure) == ({}, None)
