"""A failure in the registry holds back tags, by whichever way an image is published."""

from pathlib import Path
from unittest.mock import Mock

import pytest

from imagebuild.compat.judge import judge
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import to_labels
from imagebuild.model.errors import FailedError
from imagebuild.model.report import Check, Report, Status, Tier
from imagebuild.oci.manifests import CONFIG_TYPE, RemoteImage, blob_of, make_manifest
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish import publisher as publishing
from imagebuild.site.settings import Site
from tests.support.recipes import made_up_recipe

RECIPE = made_up_recipe()
IMAGE = RemoteImage(make_manifest(blob_of(b"{}", CONFIG_TYPE), []), "", to_labels(RECIPE.claims), 0)
REPOSITORY = "localhost/ml"


def report(gpu):
    return Report("", (Check("a", Status.PASSED, ""), Check("b", gpu, "", Tier.GPU)))


@pytest.fixture
def attach(monkeypatch):
    monkeypatch.setattr(publishing, "attach", Mock(return_value=1))
    return publishing.attach


@pytest.fixture
def publisher(monkeypatch):
    """Its registry has the image under its id alone, with a report of a failure on a GPU."""
    registry = Mock(Registry, reference=Reference.parse(REPOSITORY))
    registry.read_image.side_effect = lambda tag, *_: IMAGE if tag == RECIPE.id else None
    registry.digest.side_effect = {RECIPE.id: IMAGE.digest}.get
    registry.tags.return_value = [RECIPE.id]
    monkeypatch.setattr(publishing, "read_report", Mock(return_value=report(Status.FAILED)))
    monkeypatch.setattr(publishing, "Registry", Mock(return_value=registry))
    plan = Plan(Path("matrix.yaml"), REPOSITORY, "1.4.0", (), (judge(RECIPE.cell),), ())
    return publishing.Publisher(plan, Mock(), Site(), print)


def test_a_build_gives_no_more_tags_to_an_image_that_has_since_failed(publisher):
    with pytest.raises(FailedError, match="no more tags"):
        publisher.add_missing_tags(RECIPE)
    publisher.registry.put_manifest.assert_not_called()

    publishing.read_report.return_value = report(Status.SKIPPED)
    assert f"{RECIPE.id}-1.4.0" in publisher.add_missing_tags(RECIPE).moved


def test_only_a_pass_on_a_gpu_replaces_a_failure_on_one(publisher, attach):
    with pytest.raises(FailedError, match="failed on a GPU"):
        publisher.attach_report(IMAGE.manifest, report(Status.SKIPPED))
    attach.assert_not_called()

    publisher.attach_report(IMAGE.manifest, report(Status.PASSED))
    attach.assert_called_once()
