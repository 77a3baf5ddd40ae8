"""Tells whether an image is up to date with its recipe."""

from collections.abc import Mapping
from functools import cache

from imagebuild.backends import Backends
from imagebuild.engine.interface import NO_ENGINE
from imagebuild.model.claims import (
    BASE_ORIGIN_LABEL,
    RECIPE_LABEL,
    STAND_IN_BASES,
)
from imagebuild.model.errors import NetworkError
from imagebuild.model.recipe import Recipe
from imagebuild.model.stack import Platform
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import key_of
from imagebuild.site.settings import Site


class Freshness:
    """Compares images with recipes. It asks about each base once, since a dead registry is slow."""

    def __init__(self, site: Site, backends: Backends | None = None) -> None:
        """Look for bases in their registries and, with `backends`, on this machine too."""
        self._site = site
        self._backends = backends
        self._can_pull = cache(lambda base: can_pull(base, site))

    def is_up_to_date(self, labels: Mapping[str, str], recipe: Recipe) -> bool:
        """Return True if the image with these labels need not be built again."""
        return labels.get(RECIPE_LABEL) == recipe.hash and self.has_right_base(labels, recipe)

    def has_right_base(self, labels: Mapping[str, str], recipe: Recipe) -> bool:
        """Return False for an image on a stand-in for its base, once the real one can be had."""
        if labels.get(BASE_ORIGIN_LABEL) not in STAND_IN_BASES:
            return True
        return not (self._is_here(recipe) or self._can_pull(recipe.base))

    def _is_here(self, recipe: Recipe) -> bool:
        backends = self._backends
        platform = recipe.cell.platform
        if backends is None:
            return False
        if backends.store.find_image(base_record(recipe.base, platform)):
            return True
        engine = None if backends.name == NO_ENGINE else backends.with_engine
        mirrored = Reference.parse(recipe.base).through(self._site.registry_mirror)
        for name in (recipe.base, str(mirrored)):
            image = engine.images.find(name) if engine else None
            if image and image.architecture == platform.architecture:
                return True
        return False


def base_record(base: str, platform: Platform) -> str:
    """Return the name under which the store keeps a base that has been pulled."""
    return key_of("base", base, platform)


def can_pull(base: str, site: Site) -> bool:
    """Return True if the base's registry, or the site's mirror of it, has that image."""
    reference = Reference.parse(base).through(site.registry_mirror)
    try:
        return Registry(reference, site).digest(reference.version) is not None
    except NetworkError:
        return False
