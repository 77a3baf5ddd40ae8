"""Whether an image that exists is the one that a recipe would give."""

from collections.abc import Mapping

from imagebuild.model.claims import (
    BASE_ORIGIN_LABEL,
    BOOTSTRAPPED,
    RECIPE_LABEL,
)
from imagebuild.model.errors import NetworkError
from imagebuild.model.recipe import Recipe
from imagebuild.registry.reference import Reference
from imagebuild.registry.repository import Registry
from imagebuild.site.settings import Site

_pullable: dict[tuple[str, str | None], bool] = {}  # a dead registry is slow to ask


def is_up_to_date(labels: Mapping[str, str], recipe: Recipe, site: Site) -> bool:
    return labels.get(RECIPE_LABEL) == recipe.hash and has_right_base(labels, recipe, site)


def has_right_base(labels: Mapping[str, str], recipe: Recipe, site: Site) -> bool:
    """A bootstrapped base serves only where the real one cannot be pulled."""
    if labels.get(BASE_ORIGIN_LABEL) != BOOTSTRAPPED:
        return True
    key = (recipe.base, site.registry_mirror)
    if key not in _pullable:
        _pullable[key] = can_pull(recipe.base, site)
    return not _pullable[key]


def can_pull(base: str, site: Site) -> bool:
    reference = Reference.parse(base).through(site.registry_mirror)
    try:
        return Registry(reference, site).digest(reference.version) is not None
    except NetworkError:
        return False
