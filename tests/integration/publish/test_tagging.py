"""The rules for tags, against a real registry, with images that are only labels."""

import json
import uuid

import pytest

from imagebuild.model.claims import to_labels
from imagebuild.model.errors import FailedError, InputError
from imagebuild.publish.tags import Tagger
from imagebuild.registry.manifests import OciImage
from imagebuild.registry.reference import Reference
from imagebuild.registry.repository import Registry
from imagebuild.site.settings import Site
from tests.support.recipes import made_up_recipe
from tests.support.registry import running_registry

RECIPE, TWIN = made_up_recipe(), made_up_recipe(cudnn="9.10")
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


def test_a_tag_that_is_too_long_stops_all_of_them(registry):
    with pytest.raises(InputError, match="128"):
        publish(registry, "a", "1.0.0-" + "x" * 110)
    assert registry.tags() == []
