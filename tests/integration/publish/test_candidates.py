"""What `push` and the job plan decide from the registry alone. The images are only labels."""

import json
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from imagebuild.backends import Backends
from imagebuild.compat.judge import judge
from imagebuild.inventory.changes import unpublished
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import to_labels
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.report import Check, Report, Status, Tier
from imagebuild.oci.manifests import CREATED, OciImage
from imagebuild.publish.publisher import Publisher, Pusher
from imagebuild.publish.tags import candidate_tag
from imagebuild.site.settings import Site
from tests.support.gateway import gateway
from tests.support.recipes import made_up_recipe
from tests.support.registry import running_registry

RECIPE = made_up_recipe()
CANDIDATE = candidate_tag(RECIPE.id)


@pytest.fixture(scope="module")
def server():
    with running_registry() as running:
        yield running


@pytest.fixture
def publisher(server):
    return Publisher(plan_for(f"{server.host}/{uuid.uuid4().hex}"), no_backend(), Site(), print)


def plan_for(repository):
    return Plan(Path("matrix.yaml"), repository, None, (), (judge(RECIPE.cell),), ())


def no_backend():
    """Moving tags needs neither an engine nor a sandbox."""
    return SimpleNamespace(store=None)


def report(gpu):
    return Report("", (Check("a", Status.PASSED, ""), Check("b", gpu, "", Tier.GPU)))


def store(publisher, tag, gpu=Status.SKIPPED, created="2026-01-01"):
    config = {"config": {"Labels": to_labels(RECIPE.claims) | {CREATED: created}}}
    manifest, _ = publisher.registry.upload_image(OciImage(json.dumps(config).encode(), ()))
    publisher.attach_report(manifest, report(gpu))
    publisher.registry.put_manifest(manifest, tag)
    return manifest


def test_a_candidate_that_passed_on_a_gpu_gets_its_tags_anywhere(publisher):
    manifest = store(publisher, CANDIDATE, gpu=Status.PASSED)
    publisher.attach_report(manifest, report(Status.SKIPPED))  # this must not replace the better
    Pusher(publisher, "", no_backend(), Site(), print, require_gpu=True).push(RECIPE)
    assert publisher.registry.digest(RECIPE.id) == manifest.digest


def test_a_failure_on_a_gpu_is_not_cleared_without_one(publisher, engine, monkeypatch):
    monkeypatch.setattr("imagebuild.backends.gpu_route", lambda engine: None)
    store(publisher, CANDIDATE, gpu=Status.FAILED)
    with pytest.raises(FailedError, match="GPU tier"):
        Pusher(publisher, "", Backends(None, Site(), print), Site(), print).push(RECIPE)
    assert publisher.registry.digest(RECIPE.id) is None


@pytest.mark.parametrize(("created", "wins"), [("2026-02-01", True), ("2025-12-01", False)])
def test_a_candidate_replaces_the_same_recipe_only_if_it_is_newer(publisher, created, wins):
    public, candidate = store(publisher, RECIPE.id), store(publisher, CANDIDATE, created=created)
    Pusher(publisher, "", no_backend(), Site(), print).push(RECIPE)
    assert publisher.registry.digest(RECIPE.id) == (candidate if wins else public).digest


def test_a_repository_that_cannot_be_read_yet_does_not_stop_the_first_run(server, capsys):
    with gateway(server) as front:
        front.intercept = lambda method, path: (403, {}, b"")
        assert unpublished(plan_for(f"{front.host}/new"), [RECIPE], Site(), print) == [RECIPE]
    assert "counts as not made yet" in capsys.readouterr().out


def test_a_local_name_is_not_pushed_to():
    with pytest.raises(InputError, match="only a local name"):
        Publisher(plan_for("imagebuild"), no_backend(), Site(), print)
