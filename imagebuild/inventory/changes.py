"""Says which of a matrix's images are out of date, and why."""

from collections.abc import Callable, Mapping, Sequence

from imagebuild.backends import Backends
from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import (
    BASE_ORIGIN_LABEL,
    UNCHECKED,
    Claims,
    readable_claims,
)
from imagebuild.model.recipe import Recipe
from imagebuild.oci.connection import AccessError
from imagebuild.oci.registry import Registry
from imagebuild.publish.freshness import Freshness
from imagebuild.publish.places import find_destination, local_images, published_images
from imagebuild.site.settings import Site

_VERSIONS = {"cuda": "CUDA", "cudnn": "cuDNN", "nccl": "NCCL", "python": "Python"}
_PARTS = {
    "project": "the project's code",
    "service": "how it starts",
    "base": "the base image",
    "system": "the system packages",
    "nvidia": "the NVIDIA libraries",
    "python": "Python's own packages",
    "packages": "the Python packages",
    "downloads": "the models and downloads",
    "content": "the matrix's own packages, files, steps or tests",
    "runtime": "the runtime needs",
    "targets": "the target GPUs",
}


def find_changes(
    plan: Plan,
    recipes: Sequence[Recipe],
    site: Site,
    warn: Callable[[str], None],
    *,
    count_local: bool,
) -> dict[str, tuple[str, ...]]:
    """Return the reasons to build each recipe that has no up-to-date image, by id."""
    pending = {recipe.id: recipe for recipe in recipes}
    earlier: dict[str, Mapping[str, str]] = {}
    freshness = Freshness(site)
    other = set[str]()

    def consider(found: Mapping[str, Mapping[str, str]]) -> None:
        for image_id, labels in found.items():
            earlier.setdefault(image_id, labels)
            if freshness.is_up_to_date(labels, pending[image_id]):
                del pending[image_id]

    if count_local:
        local = local_images(plan, [recipe.cell for recipe in recipes], site)
        freshness = Freshness(site, Backends(None, site, warn) if local else None)
        consider({image_id: image.labels for image_id, image in local.items()})
    if destination := find_destination(plan, site):
        cells = [recipe.cell for recipe in pending.values()]
        remote = published_images(Registry(destination, site, may_be_new=True), cells, warn)
        other = {id_ for id_, image in remote.items() if image.compression != plan.compression}
        consider({id_: image.labels for id_, image in remote.items() if id_ not in other})
    changes: dict[str, tuple[str, ...]] = {}
    for name, recipe in pending.items():
        if name in other:
            changes[name] = (f"it is not published with {plan.compression}",)
        else:
            changes[name] = reasons(recipe.claims, earlier.get(name))
    return changes


def reasons(now: Claims, labels: Mapping[str, str] | None) -> tuple[str, ...]:
    """Return why the image with these labels is out of date. No labels means no image."""
    if labels is None:
        return ("new",)
    before = readable_claims(labels)
    if before is None:
        return ("its tag is on an image whose labels cannot be read",)
    if before.recipe == now.recipe and labels.get(BASE_ORIGIN_LABEL) == UNCHECKED:
        return ("it is on a local image with its base's name, and the pinned one can be had",)
    if before.recipe == now.recipe:
        return ("it is on a bootstrapped base, and the real one can be pulled",)
    versions = []
    for key, title in _VERSIONS.items():
        old = getattr(before.stack, key)
        new = getattr(now.stack, key)
        if old and new and old != new:
            versions.append(f"{title} {old} is now {new}")
    parts = [name for name, value in now.inputs.items() if before.inputs.get(name) != value]
    if len(parts) == len(now.inputs):  # not one is equal, so they were hashed in another way
        return (*versions, "another release of imagebuild built it")
    if "base" in parts and "system" in parts:
        parts.remove("system")  # it includes the base
    changed = [f"{_PARTS.get(name, name)} changed" for name in parts]
    return (*versions, *changed) or ("the Dockerfile changed",)


def unpublished(
    plan: Plan, recipes: Sequence[Recipe], site: Site, warn: Callable[[str], None]
) -> Sequence[Recipe]:
    """Return the recipes that the registry lacks. A local image is of no use to a CI job."""
    try:
        changes = find_changes(plan, recipes, site, warn, count_local=False)
    except AccessError as error:  # a pull request from a fork has no login
        warn(f"{error.message} Every image counts as changed.")
        return recipes
    return [recipe for recipe in recipes if recipe.id in changes]
