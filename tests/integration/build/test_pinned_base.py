"""An image on a stand-in for its pinned base is out of date once the pin can be had."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from imagebuild.inventory.changes import reasons
from imagebuild.model.claims import BASE_ORIGIN_LABEL, to_labels
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.freshness import Freshness
from imagebuild.site.settings import Site
from tests.support.backends import backends_on, obtain_base
from tests.support.gateway import gateway
from tests.support.recipes import made_up_recipe
from tests.support.registry import running_registry
from tests.support.small_image import load, small_image


@pytest.fixture
def front(engine):
    with running_registry() as server, gateway(server) as running:
        yield running


def test_a_namesake_serves_only_until_the_pin_can_be_had(front, engine, request):
    request.addfinalizer((scope := ExitStack()).close)
    backends = scope.enter_context(backends_on(engine))
    name = f"{front.host}/base:1"
    pinned, _ = Registry(Reference.parse(name), Site()).upload_image(small_image())
    recipe = replace(made_up_recipe(), base=f"{name}@{pinned.digest}")
    load(small_image(recipe.claims), name)
    request.addfinalizer(lambda: engine.remove_image(name))

    def labels_of_a_build():
        base = obtain_base(backends, recipe.base, Site())
        return to_labels(recipe.claims) | {BASE_ORIGIN_LABEL: base.origin}

    def is_up_to_date(labels):
        return Freshness(Site(), backends).is_up_to_date(labels, recipe)

    def gone(method, path):
        return "manifests" in path and (404, {}, b"")

    front.intercept = gone
    on_namesake = labels_of_a_build()
    assert is_up_to_date(on_namesake)

    front.intercept = lambda method, path: None
    assert not is_up_to_date(on_namesake)
    assert "the pinned one can be had" in reasons(recipe.claims, on_namesake)[0]
    assert is_up_to_date(labels_of_a_build())

    front.intercept = gone  # this machine has the pin by now
    assert not is_up_to_date(on_namesake)
