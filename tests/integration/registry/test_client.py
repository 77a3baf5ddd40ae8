import json
import os
import socket
import ssl
import subprocess
import tracemalloc
import uuid
from hashlib import sha256

import pytest

from imagebuild.model.errors import InputError, NetworkError
from imagebuild.model.report import Check, Report, Status
from imagebuild.model.sizes import MIB
from imagebuild.model.stack import Platform
from imagebuild.oci import connection
from imagebuild.oci.connection import AccessError
from imagebuild.oci.evidence import (
    REPORT_TYPE,
    SBOM_TYPE,
    attach,
    read_attachment,
    read_report,
)
from imagebuild.oci.manifests import LAYER_TYPE, Blob, OciImage, blob_of, digest_of, make_index
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.gateway import IDENTITY_TOKEN, gateway
from tests.support.registry import PASSWORD, USER, docker_login, running_registry
from tests.support.registry_profiles import whole_uploads_only
from tests.support.tools import free_port


@pytest.fixture(scope="module")
def open_registry():
    with running_registry() as registry:
        yield registry


@pytest.fixture(autouse=True)
def logins(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """The back-off's pauses, noted and not waited for."""
    noted = []
    monkeypatch.setattr(connection, "sleep", noted.append)
    return noted


def client(server, name=None, site=None):
    return Registry(Reference(server.host, name or f"t/{uuid.uuid4().hex}"), site or Site())


def again(registry):
    return Registry(registry.reference, Site())


def image(text="a", layers=(b"lower", b"upper")):
    config = json.dumps({"config": {"Labels": {"text": text}}}).encode()
    return OciImage(config, tuple(blob_of(data, LAYER_TYPE) for data in layers))


def push(registry, tag="v1", **options):
    manifest, _ = registry.upload_image(image(**options))
    registry.put_manifest(manifest, tag)
    return manifest


def test_an_image_is_read_back_without_its_layers(open_registry):
    with gateway(open_registry) as front:
        registry = client(front)
        assert (registry.tags(), registry.digest("v1"), registry.read_image("v1")) == (
            [],
            None,
            None,
        )
        manifest = push(registry)
        front.seen.clear()
        found = again(registry).read_image("v1")
    assert (found.labels, found.size, found.digest) == ({"text": "a"}, 10, manifest.digest)
    assert found.config_digest == digest_of(image().config)
    read = [path.rpartition("/")[2] for method, path, _ in front.seen if method == "GET"]
    assert read == ["", found.digest, found.config_digest]


def test_an_upload_sets_no_tag_and_sends_only_what_is_missing(open_registry):
    registry = client(open_registry)
    assert registry.upload_image(image())[1] == len(image().config) + 10
    assert registry.tags() == []
    assert again(registry).upload_image(image())[1] == 0
    assert again(registry).upload_image(image(layers=(b"lower", b"new", b"new")))[1] == 3


def test_a_large_blob_is_streamed(open_registry):
    chunk, count, whole = bytes(MIB), 48, sha256()
    for _ in range(count):
        whole.update(chunk)
    blob = Blob(
        f"sha256:{whole.hexdigest()}", count * MIB, lambda: (bytes(MIB) for _ in range(count))
    )
    registry = client(open_registry)
    registry.tags()
    tracemalloc.start()
    try:
        assert registry.upload(blob) == blob.size
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_an_index_gives_the_image_of_the_platform(open_registry):
    registry = client(open_registry)
    arm = push(registry, text="arm").descriptor | {
        "platform": {"os": "linux", "architecture": "arm64"}
    }
    index = make_index([arm])
    registry.put_manifest(index, "multi")
    assert registry.digest("multi") == index.digest
    assert registry.read_image("multi", Platform.ARM64).labels == {"text": "arm"}
    assert registry.read_image("multi", Platform.AMD64) is None


def test_basic_authentication(logins):
    with running_registry(password=True) as server:
        with pytest.raises(AccessError, match="without a login"):
            client(server).tags()
        docker_login(logins, server.host, "not-the-password")
        with pytest.raises(AccessError, match="with the stored login") as refusal:
            push(client(server))
        assert "not-the-password" not in f"{refusal.value.message} {refusal.value.remedy}"
        docker_login(logins, server.host, PASSWORD)
        push(registry := client(server))
        assert registry.tags() == ["v1"]


def test_tokens_are_widened_for_a_push_and_renewed_when_they_expire(open_registry, logins):
    with gateway(open_registry, tokens=True) as front:
        anonymous = client(front)
        assert anonymous.tags() == []
        with pytest.raises(AccessError, match="push to"):
            push(anonymous)
        docker_login(logins, front.host, PASSWORD)
        registry = client(front)
        assert registry.tags() == []

        def expire_once(method, path):
            if method == "PUT" and "uploads" in path:
                front.tokens.clear()
                front.intercept = lambda *_: None

        front.intercept = expire_once
        manifest = push(registry)
        assert registry.digest("v1") == manifest.digest
    assert {path for _, path, sent in front.seen if sent and "Basic" in sent} == {"/token"}


@pytest.mark.parametrize(("user", "secret"), [(USER, PASSWORD), ("<token>", IDENTITY_TOKEN)])
def test_a_credential_helper_is_asked(open_registry, logins, monkeypatch, user, secret):
    helper = logins / "docker-credential-tests"
    helper.write_text(f"#!/bin/sh\necho '{json.dumps({'Username': user, 'Secret': secret})}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{logins}{os.pathsep}{os.environ['PATH']}")
    with gateway(open_registry, tokens=True) as front:
        (logins / "config.json").write_text(json.dumps({"credHelpers": {front.host: "tests"}}))
        push(registry := client(front))
        assert registry.tags() == ["v1"]


@pytest.mark.filterwarnings("ignore:docker-credential")
@pytest.mark.parametrize(
    "text",
    ['{"auths": {"a": {"auth": "c2VjcmV0"}}}', '{"auths": secret', '{"credsStore": "absent"}'],
)
def test_a_broken_login_is_named_and_not_quoted(open_registry, logins, text):
    (logins / "config.json").write_text(text)
    with gateway(open_registry, tokens=True) as front, pytest.raises(InputError) as error:
        client(front).tags()
    assert "config.json" in error.value.message
    assert "secret" not in error.value.message


def test_the_login_does_not_follow_a_blob_to_another_server(open_registry, logins):
    with gateway(open_registry, tokens=True) as front, gateway(open_registry) as storage:
        docker_login(logins, front.host, PASSWORD)
        push(registry := client(front))
        front.intercept = lambda method, path: (
            "/blobs/" in path and (307, {"Location": f"http://{storage.host}{path}"}, b"")
        )
        assert registry.read_image("v1").labels == {"text": "a"}
    assert [sent for _, _, sent in storage.seen] == [None]


def test_passing_faults_are_retried_with_back_off(open_registry, pauses):
    faults = [(503, {}, b""), "drop", (429, {"Retry-After": "7"}, b"")]
    with gateway(open_registry) as front:
        front.intercept = lambda method, path: method == "PUT" and faults and faults.pop(0)
        push(registry := client(front))
        assert registry.read_image("v1").size == 10
    assert pauses == [0.25, 0.5, 7]


def test_a_lasting_fault_ends_in_an_error(open_registry, pauses):
    with gateway(open_registry) as front:
        front.intercept = lambda method, path: "tags" in path and (502, {}, b"")
        with pytest.raises(NetworkError, match="502"):
            client(front).tags()
    assert pauses == list(connection.PAUSES)


def test_an_absent_or_silent_registry_is_not_retried(pauses, monkeypatch):
    monkeypatch.setattr(connection, "_FIRST_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            with pytest.raises(NetworkError, match="does not answer"):
                Registry(Reference(f"127.0.0.1:{port}", "a"), Site()).tags()
    assert pauses == []


def test_tags_are_read_across_pages(open_registry):
    with gateway(open_registry, page_size=2) as front:
        manifest = push(registry := client(front), "a")
        for tag in "bcde":
            registry.put_manifest(manifest, tag)
        assert registry.tags() == list("abcde")
    assert sum(path.endswith("tags/list") for _, path, _ in front.seen) == 3


@pytest.mark.parametrize("api", [False, True], ids=["fallback tag", "referrers API"])
def test_the_latest_evidence_is_found_beside_the_unchanged_image(open_registry, api):
    first, second = (Report("x", (Check(name, Status.PASSED, ""),)) for name in "ab")
    with gateway(open_registry, referrers=api) as front:
        manifest = push(registry := client(front))
        assert read_report(registry, manifest.digest) is None
        assert attach(registry, manifest, {SBOM_TYPE: b"bill"}) > 0
        for report in (first, second):
            attach(registry, manifest, {REPORT_TYPE: json.dumps(report.as_json()).encode()})
        assert attach(again(registry), manifest, {SBOM_TYPE: b"bill"}) == 0
        assert read_report(registry, manifest.digest) == second
        assert read_attachment(registry, manifest.digest, SBOM_TYPE) == b"bill"
        assert registry.digest("v1") == manifest.digest
        assert (manifest.digest.replace(":", "-") in registry.tags()) is not api


@pytest.mark.parametrize(
    "body", [b"<html>", b"[]", b"7", b'{"config": {"digest": "../../x"}}', b'{"manifests": [1]}']
)
def test_a_malformed_manifest_is_an_error_of_ours(open_registry, body):
    with gateway(open_registry) as front:
        front.intercept = lambda method, path: (200, {}, body)
        with pytest.raises(NetworkError):
            client(front).read_image("v1")
    assert front.count("GET", "/") == 2  # the greeting and the manifest


def test_content_that_does_not_match_its_digest_is_refused(open_registry):
    with gateway(open_registry) as front:
        push(registry := client(front))
        front.intercept = lambda method, path: "/blobs/" in path and (200, {}, image("b").config)
        with pytest.raises(NetworkError, match="other content"):
            registry.read_image("v1")


def test_tls_needs_a_trusted_certificate(open_registry, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "ca.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with gateway(open_registry, tls=tls) as front:
        with pytest.raises(NetworkError, match="TLS"):
            client(front).tags()
        push(registry := client(front, site=Site(ca_bundle=certificate)))
        assert registry.tags() == ["v1"]


def test_plain_http_is_only_for_loopback(open_registry, monkeypatch):
    monkeypatch.setattr(connection, "is_loopback", lambda host: False)
    with pytest.raises(NetworkError, match="TLS"):
        client(open_registry).tags()


@pytest.mark.parametrize("takes_parts", [True, False])
def test_after_an_upload_is_cut_off_each_goes_alone_and_in_parts(open_registry, takes_parts):
    def limit(request):
        """Like GHCR's ten minutes, as a size. It also drops the second part once."""
        if request.method == "PATCH" and not takes_parts:
            return whole_uploads_only(request)
        cut = len(request.body) > 16 * MIB and (
            takes_parts or not request.gateway.count("PATCH", "/")
        )
        return (cut or (request.method == "PATCH" and front.count("PATCH", "/") == 2)) and "drop"

    data = os.urandom(MIB) * 40
    with gateway(open_registry, rules=[limit]) as front:
        registry = client(front)
        assert registry.upload(blob_of(data, LAYER_TYPE)) == len(data)
        assert registry.download(digest_of(data), b"".join) == data
    assert front.count("PATCH", "/") == (4 if takes_parts else 1)


def test_a_denied_manifest_in_a_readable_repository_is_not_taken_for_absent(open_registry):
    with gateway(open_registry) as front:
        push(first := client(front))
        front.intercept = lambda _, path: (
            "/manifests/" in path and (403, {}, b"policy <b>forbids</b>")
        )
        with pytest.raises(AccessError, match="403, policy forbids"):
            Registry(first.reference, Site(), to_push=True).digest("v1")
