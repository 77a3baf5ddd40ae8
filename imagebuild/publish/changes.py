"""Finds out which images must be built, and why."""

from collections.abc import Callable, Mapping, Sequence

from imagebuild.matrix.plan import Plan
from imagebuild.model.claims import Claims, from_labels
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import Recipe
from imagebuild.publish.freshness import Freshness
from imagebuild.publish.publisher import find_destination, local_images, published_images
from imagebuild.registry.connection import AccessError
from imagebuild.registry.repository import Registry
from imagebuild.site.settings import Site

_VERSIONS = {"cuda": "CUDA", "cudnn": "cuDNN", "nccl": "NCCL", "python": "Python"}
_PARTS = {
    "base": "the base image",
    "system": "the system packages",
    "nvidia": "the NVIDIA libraries",
    "python": "Python's own packages",
    "packages": "the Python packages",
    "content": "the matrix's own packages, files, steps or tests",
    "runtime": "the runtime needs",
    "targets": "the target GPUs",
}


def find_changes(
    plan: Plan, recipes: Sequence[Recipe], site: Site, *, count_local: bool
) -> dict[str, tuple[str, ...]]:
    """Return the reasons to build each recipe that has no up-to-date image, by id."""
    pending = {recipe.id: recipe for recipe in recipes}
    earlier: dict[str, Mapping[str, str]] = {}
    freshness = Freshness(site)

    def consider(found: Mapping[str, Mapping[str, str]]) -> None:
        for image_id, labels in found.items():
            earlier.setdefault(image_id, labels)
            if freshness.is_up_to_date(labels, pending[image_id]):
                del pending[image_id]

    if count_local:
        local = local_images(plan, [recipe.cell for recipe in recipes])
        consider({image_id: image.labels for image_id, image in local.items()})
    if destination := find_destination(plan, site):
        cells = [recipe.cell for recipe in pending.values()]
        remote = published_images(Registry(destination, site), cells)
        consider({image_id: image.labels for image_id, image in remote.items()})
    return {name: reasons(recipe.claims, earlier.get(name)) for name, recipe in pending.items()}


def reasons(now: Claims, labels: Mapping[str, str] | None) -> tuple[str, ...]:
    """Say why the image with these labels is out of date. No labels means that there is none."""
    if labels is None:
        return ("new",)
    try:
        before = from_labels(labels)
    except InputError:
        before = None
    if before is None:
        return ("its tag is on an image whose labels cannot be read",)
    if before.recipe == now.recipe:
        return ("it is on a bootstrapped base, and the real one can be pulled",)
    versions = [
        f"{title} {old} is now {new}"
        for key, title in _VERSIONS.items()
        if (old := getattr(before.stack, key)) != (new := getattr(now.stack, key)) and old and new
    ]
    parts = [name for name, value in now.inputs.items() if before.inputs.get(name) != value]
    if "base" in parts and "system" in parts:
        parts.remove("system")  # it includes the base
    changed = [f"{_PARTS.get(name, name)} changed" for name in parts]
    return (*versions, *changed) or ("the Dockerfile changed",)


def unpublished(
    plan: Plan, recipes: Sequence[Recipe], site: Site, warn: Callable[[str], None]
) -> Sequence[Recipe]:
    """Return the recipes that the registry lacks. A local image is of no use to a CI job."""
    try:
        changes = find_changes(plan, recipes, site, count_local=False)
    except AccessError as error:  # a reader may get this too for a repository that is not made yet
        warn(f"{error.message} Every image counts as changed.")
        return recipes
    return [recipe for recipe in recipes if recipe.id in changes]
