from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagebuild.oci.reference import Reference, is_loopback

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("debian", Reference("docker.io", "library/debian")),
        ("debian:12-slim", Reference("docker.io", "library/debian", "12-slim")),
        ("index.docker.io/debian", Reference("docker.io", "library/debian")),
        ("nvidia/cuda:12.8.1-base", Reference("docker.io", "nvidia/cuda", "12.8.1-base")),
        ("localhost/a", Reference("localhost", "a")),
        ("localhost:5000", Reference("docker.io", "library/localhost", "5000")),
        ("[::1]:5000/a__b/c--d", Reference("[::1]:5000", "a__b/c--d")),
        (f"GHCR.io/acme/ml:A@{DIGEST}", Reference("ghcr.io", "acme/ml", "A", DIGEST)),
    ],
)
def test_references_are_read_as_docker_reads_them(text, expected):
    assert Reference.parse(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Acme/ml",
        "a:",
        "a:-b",
        "a:1+cu",
        "a:1\n",
        "a@sha256:1",
        "a//b",
        "a.io/../b",
        "-a",
        "a b",
        "https://a.io/b",
        "a.io:99999/b",
        "a" * 256,
        "a:" + "b" * 129,
        "me:pw@a.io/b",
    ],
)
def test_what_is_not_a_reference_is_refused(text):
    with pytest.raises(ValueError, match="is not an image reference"):
        Reference.parse(text)


@given(st.text("ab0.:/@-_[]\nK", max_size=12) | st.text())
def test_any_text_is_refused_or_survives_being_written(text):
    reference = None
    with suppress(ValueError):
        reference = Reference.parse(text)
    assert reference is None or Reference.parse(str(reference)) == reference


def test_a_mirror_stands_in_only_for_docker_hub():
    assert str(Reference.parse("debian:12").through("m.test/hub")) == "m.test/hub/library/debian:12"
    assert str(Reference.parse("ghcr.io/a/b").through("m.test")) == "ghcr.io/a/b"


def test_loopback_is_known_by_address_and_not_by_prefix():
    assert all(map(is_loopback, ["localhost:5000", "127.0.0.2", "[::1]:1", "[::1]"]))
    assert not any(map(is_loopback, ["127.0.0.1.example.test", "localhost.test", "192.0.2.1:80"]))
