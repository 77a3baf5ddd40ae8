"""Decides whether an existing image is the one that a recipe would give."""

from collections.abc import Mapping
from functools import cache

from imagebuild.model.claims import BASE_ORIGIN_LABEL, BOOTSTRAPPED, RECIPE_LABEL
from imagebuild.model.errors import NetworkError
from imagebuild.model.recipe import Recipe
from imagebuild.registry.reference import Reference
from imagebuild.registry.repository import Registry
from imagebuild.site.settings import Site


class Freshness:
    """Compares images with recipes. It asks about each base once, since a dead registry is slow."""

    def __init__(self, site: Site) -> None:
        self._can_pull = cache(lambda base: can_pull(base, site))

    def is_up_to_date(self, labels: Mapping[str, str], recipe: Recipe) -> bool:
        """Return True if the image with these labels need not be built again."""
        return labels.get(RECIPE_LABEL) == recipe.hash and self.has_right_base(labels, recipe)

    def has_right_base(self, labels: Mapping[str, str], recipe: Recipe) -> bool:
        """Return False for an image on a bootstrapped base, where the real one can be pulled."""
        return labels.get(BASE_ORIGIN_LABEL) != BOOTSTRAPPED or not self._can_pull(recipe.base)


def can_pull(base: str, site: Site) -> bool:
    """Return True if the base's registry, or the site's mirror of it, has that image."""
    reference = Reference.parse(base).through(site.registry_mirror)
    try:
        return Registry(reference, site).digest(reference.version) is not None
    except NetworkError:
        return False
