import pytest

from imagebuild.build.cleaning import CleanScope, references_to_remove
from imagebuild.oci.image import ImageInfo

ID = "torch2.8.0-cuda12.8-py3.12"
HERE, EVERYTHING = (
    CleanScope("acme", "imagebuild-stack-a"),
    CleanScope("acme", "imagebuild-stack-a", everything=True),
)


def image(*tags, name=ID):
    return ImageInfo("sha256:1", tags, {"imagebuild.id": name} if name else {}, (), 0, "amd64")


@pytest.mark.parametrize(
    ("found", "scope", "removed"),
    [
        (image(f"acme:{ID}"), HERE, [f"acme:{ID}"]),
        (image(f"acme:{ID}", "acme:mine", "mine:1"), EVERYTHING, [f"acme:{ID}"]),
        (image(), HERE, ["sha256:1"]),
        (image(f"other:{ID}"), HERE, []),
        (image(f"other:{ID}"), EVERYTHING, [f"other:{ID}"]),
        (image(f"acme:{ID}"), CleanScope("acme", "imagebuild-stack-a", ("jax*",)), []),
        (image("imagebuild-system:1", name=None), HERE, []),
        (image("imagebuild-system:1", name=None), EVERYTHING, ["imagebuild-system:1"]),
    ],
)
def test_of_an_image_made_here_only_our_tags_in_scope_go(found, scope, removed):
    assert references_to_remove(found, True, scope) == removed


@pytest.mark.parametrize("found", [image(f"acme:{ID}"), image()])
def test_an_image_that_only_inherits_our_labels_stays(found):
    assert references_to_remove(found, False, EVERYTHING) == []


def test_what_a_killed_build_left_goes_and_another_users_build_is_left_alone():
    found = image("imagebuild-stack-a:1", "imagebuild-stack-b:1", name=None)
    assert references_to_remove(found, False, HERE) == ["imagebuild-stack-a:1"]


def test_another_matrix_with_the_default_repository_keeps_its_images(tmp_path):
    scope = CleanScope("imagebuild", "", matrix=tmp_path / "matrix.yaml", ids={ID})
    assert scope.covers(image(), tmp_path / "matrix.yaml")
    assert not scope.covers(image(), tmp_path / "other/matrix.yaml")
    assert scope.covers(image(), None)  # built by a release that kept no such record
    assert not scope.covers(image(name="jax0.7.2-cuda12.8-py3.12"), None)
