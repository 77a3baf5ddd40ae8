"""Matrices of one Git repository know each other's images."""

from pathlib import Path

import pytest

from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import PROJECT_LABEL
from imagebuild.model.errors import FailedError
from imagebuild.publish.ownership import Ownership, source_address
from tests.support.git import commit, git

FILES = ("matrix.yaml", "serve.yaml", "api/matrix.yaml")


def owner(file):
    return Ownership(Plan(file, "ghcr.io/acme/ml", None, (), (), ()))


@pytest.mark.parametrize("theirs", FILES)
@pytest.mark.parametrize("ours", FILES)
def test_a_neighbours_image_is_known_by_its_matrix(tmp_path, ours, theirs):
    commit(tmp_path, dict.fromkeys(FILES, ""))
    labels = {PROJECT_LABEL: owner(tmp_path / theirs).label}
    expected = None if ours == theirs else Path(theirs)
    assert owner(tmp_path / ours).neighbour_of(labels) == expected
    assert owner(tmp_path / ours).is_foreign(labels) == bool(expected)


def test_a_matrix_keeps_its_images_when_its_file_is_renamed(tmp_path):
    commit(tmp_path, dict.fromkeys(FILES, ""))
    labels = {PROJECT_LABEL: owner(tmp_path / "serve.yaml").label}
    with pytest.raises(FailedError, match=r"built for serve\.yaml") as refusal:
        owner(tmp_path / "new.yaml").require_own("a:b", labels, [])
    assert "`name`" in refusal.value.remedy
    git(tmp_path, "mv", "serve.yaml", "new.yaml")
    assert not owner(tmp_path / "new.yaml").is_foreign(labels)


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ("git@example.org:Acme/ml.git", "https://example.org/Acme/ml"),
        ("ssh://git@example.org:2222/acme/team/ml.git/", "https://example.org/acme/team/ml"),
        ("https://ci:s3cret@example.org:8443/acme/ml", "https://example.org:8443/acme/ml"),
        ("https://example.org/acme/ml.git?token=s3cret", "https://example.org/acme/ml"),
        ("https://ci:s3/cret@example.org/acme/ml", ""),
        ("work-alias:acme/ml", ""),
        ("/srv/git/ml", ""),
        ("file:///srv/git/ml", ""),
    ],
)
def test_the_source_is_a_web_address_with_no_login(tmp_path, origin, source):
    git(tmp_path, "init", "--quiet")
    git(tmp_path, "remote", "add", "origin", origin)
    assert source_address(tmp_path) == source
