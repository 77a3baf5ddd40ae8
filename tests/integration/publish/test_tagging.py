"""The rules for tags, against a real registry, with images that are only labels."""

import json
import uuid

import pytest

from imagebuild.model.claims import ID_LABEL, to_labels
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.stack import Platform
from imagebuild.oci.manifests import OciImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.tags import Tagger
from imagebuild.run.host import Host
from imagebuild.run.search import IMAGE_ID, remote_images
from imagebuild.site.settings import Site
from tests.support.gateway import gateway
from tests.support.labelled import store
from tests.support.recipes import made_up_recipe
from tests.support.registry import running_registry

RECIPE, TWIN = made_up_recipe(), made_up_recipe(cudnn="9.10")
ARM = made_up_recipe(platform=Platform.ARM64)
ID = RECIPE.id
FULL = "torch2.8.0-cuda12.8.1-cudnn9.10.2.21-nccl2.27.3-py3.12.15"


@pytest.fixture(scope="module")
def server():
    with running_registry() as running:
        yield running


@pytest.fixture
def registry(server):
    return Registry(Reference(server.host, uuid.uuid4().hex), Site())


def publish(registry, content, release=None, recipe=RECIPE):
    config = {"config": {"Labels": to_labels(recipe.claims) | {"content": content}}}
    manifest, _ = registry.upload_image(OciImage(json.dumps(config).encode(), ()))
    tagger = Tagger(registry, release, {RECIPE.id, TWIN.id})
    return tagger.apply(manifest, tagger.tags_for(recipe, manifest.digest))


def contents(registry):
    return {
        tag.removeprefix(ID): registry.read_image(tag).labels["content"] for tag in registry.tags()
    }


def test_a_release_gets_its_family_and_a_second_run_moves_nothing(registry):
    assert publish(registry, "a", "1.4.0") == (ID, FULL, f"{ID}-1.4.0", f"{ID}-1.4", f"{ID}-1")
    assert publish(registry, "a", "1.4.0") == ()
    assert publish(registry, "a", "1.5.0") == (f"{ID}-1.5.0", f"{ID}-1.5")
    assert f"{ID}-1" in publish(registry, "b", "1.6.0")


def test_an_exact_release_is_never_overwritten(registry):
    publish(registry, "a", "1.4.0")
    with pytest.raises(FailedError, match="other content"):
        publish(registry, "b", "1.4.0")
    assert set(contents(registry).values()) == {"a"}


def test_a_backport_and_a_pre_release_leave_the_newer_family_alone(registry):
    publish(registry, "current", "1.4.0")
    publish(registry, "backport", "1.3.1")
    publish(registry, "trial", "1.5.0-rc.1")
    assert {tag: content for tag, content in contents(registry).items() if tag[:1] == "-"} == {
        **dict.fromkeys(["-1.4.0", "-1.4", "-1"], "current"),
        **dict.fromkeys(["-1.3.1", "-1.3"], "backport"),
        "-1.5.0-rc.1": "trial",
    }


def test_two_cells_with_the_same_versions_do_not_fight_over_the_full_tag(registry):
    publish(registry, "a")
    assert publish(registry, "twin", recipe=TWIN) == (TWIN.id,)
    assert publish(registry, "b") == (ID, FULL)


def test_the_full_tag_stays_with_another_matrixs_cell(registry):
    publish(registry, "theirs", recipe=TWIN)
    digest = store(registry, RECIPE).digest
    assert Tagger(registry, None, {ID}, lambda labels: True).tags_for(RECIPE, digest) == (ID,)
    assert Tagger(registry, None, {ID}, lambda labels: False).tags_for(RECIPE, digest) == (ID, FULL)


def test_a_users_own_tag_cannot_overwrite_a_release(registry):
    publish(registry, "a", "1.4.0")
    with pytest.raises(FailedError, match="other content"):
        Tagger(registry, None, {ID}).tags_for(
            RECIPE, store(registry, RECIPE).digest, [f"{ID}-1.4.0"]
        )


def test_a_tag_that_is_too_long_stops_all_of_them(registry):
    with pytest.raises(InputError, match="128"):
        publish(registry, "a", "1.0.0-" + "x" * 110)
    assert registry.tags() == []


@pytest.mark.parametrize(
    "order", [(RECIPE, ARM), (ARM, RECIPE)], ids=["amd64 first", "arm64 first"]
)
def test_both_platforms_share_a_tag_once_both_have_passed(registry, order):
    def job(recipe, release="1.4.0", **labels):
        own = Registry(registry.reference, Site())
        manifest, tagger = store(own, recipe, **labels), Tagger(own, release, {ID, ARM.id})
        return tagger.apply(manifest, tagger.tags_for(recipe, manifest.digest), recipe.cell)

    def served(tag):
        return [registry.read_image(tag, each).labels[ID_LABEL] for each in Platform]

    job(order[0])
    assert "manifests" not in registry.manifest(order[0].id).json()
    job(order[1])
    assert [served(ID + end) for end in ("", "-1.4.0", "-1")] == [[ID, ARM.id]] * 3
    assert "manifests" not in registry.manifest(ARM.id).json()
    assert (job(RECIPE), job(ARM)) == ((), ())

    released = registry.digest(f"{ID}-1.4.0")
    job(ARM, None, created="2030-01-01")
    assert registry.read_image(ID, Platform.ARM64).digest == registry.digest(ARM.id)
    job(RECIPE, None, created="2030-01-01")
    assert (served(ID), registry.digest(f"{ID}-1.4.0")) == ([ID, ARM.id], released)
    with pytest.raises(FailedError, match="other content"):
        job(RECIPE, created="2030-01-01")


def test_choosing_an_image_costs_the_same_however_many_old_tags_there_are(server):
    def requests():
        front.seen.clear()
        [found] = remote_images(registry.reference.name, IMAGE_ID.fullmatch, Host(()))
        assert found.is_verified
        return len(front.seen)

    with gateway(server) as front:
        store(registry := Registry(Reference(front.host, "old-tags"), Site()), RECIPE, ID)
        few = requests()
        old = [
            tag
            for n in range(750)
            for tag in (
                f"{ID}-1.{n}.0",
                f"{ID}-1.{n}.0-rc.1",
                f"{FULL}{n}",
                f"torch1.{n}.0-cuda11.8-py3.9",
            )
        ]
        listing = 200, {}, json.dumps({"tags": [ID, *old]}).encode()
        front.intercept = lambda _, path: path.endswith("tags/list") and listing
        assert requests() == few
