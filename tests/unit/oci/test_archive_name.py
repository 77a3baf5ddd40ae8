import pytest

from imagebuild.oci.archive import archive_name

PINNED = f"debian@sha256:{'0' * 64}"


@pytest.mark.parametrize(
    ("reference", "tags", "name"),
    [
        ("ml:a", ["ghcr.io/acme/ml:a", "ml:a"], "ml:a"),
        ("mine", ["another:1", "mine:latest"], "mine:latest"),
        ("ml:a", ["localhost/another:1", "localhost/ml:a"], "localhost/ml:a"),
        ("docker.io/library/debian:12", ["another:1", "debian:12"], "debian:12"),
        ("0123456789ab", ["another:1"], "another:1"),
        ("0123456789ab", [], None),
        (PINNED, [PINNED], None),
    ],
)
def test_an_archive_loads_under_the_tag_that_was_asked_for(reference, tags, name):
    assert archive_name(reference, tags) == name
