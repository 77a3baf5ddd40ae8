"""Finds the images that exist, here and in the registry, and says which are out of date and why."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from imagebuild.backends import Backends
from imagebuild.engine.interface import NO_ENGINE
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.claims import (
    BASE_ORIGIN_LABEL,
    RECIPE_LABEL,
    STAND_IN_BASES,
    UNCHECKED,
    Claims,
    readable_claims,
)
from imagebuild.model.errors import EngineError, InputError, NetworkError
from imagebuild.model.progress import SILENT
from imagebuild.model.recipe import Recipe
from imagebuild.model.stack import Platform
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.store import key_of
from imagebuild.registry.connection import AccessError
from imagebuild.registry.manifests import RemoteImage
from imagebuild.registry.reference import Reference
from imagebuild.registry.repository import Registry
from imagebuild.site.settings import Site
from imagebuild.site.tasks import run_all

PARALLEL_READS = 8
_VERSIONS = {"cuda": "CUDA", "cudnn": "cuDNN", "nccl": "NCCL", "python": "Python"}
_PARTS = {
    "project": "the project's code",
    "service": "how it starts",
    "base": "the base image",
    "system": "the system packages",
    "nvidia": "the NVIDIA libraries",
    "python": "Python's own packages",
    "packages": "the Python packages",
    "content": "the matrix's own packages, files, steps or tests",
    "runtime": "the runtime needs",
    "targets": "the target GPUs",
}


class Freshness:
    """Compares images with recipes. It asks about each base once, since a dead registry is slow."""

    def __init__(self, site: Site, backends: Backends | None = None) -> None:
        """With `backends`, a base also counts as found if it is on this machine."""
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
        backends, platform = self._backends, recipe.cell.platform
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
    freshness, other = Freshness(site), set[str]()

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
    return {
        name: (f"it is not published with {plan.compression}",)
        if name in other
        else reasons(recipe.claims, earlier.get(name))
        for name, recipe in pending.items()
    }


def reasons(now: Claims, labels: Mapping[str, str] | None) -> tuple[str, ...]:
    """Say why the image with these labels is out of date. No labels means that there is none."""
    if labels is None:
        return ("new",)
    before = readable_claims(labels)
    if before is None:
        return ("its tag is on an image whose labels cannot be read",)
    if before.recipe == now.recipe and labels.get(BASE_ORIGIN_LABEL) == UNCHECKED:
        return ("it is on a local image with its base's name, and the pinned one can be had",)
    if before.recipe == now.recipe:
        return ("it is on a bootstrapped base, and the real one can be pulled",)
    versions = [
        f"{title} {old} is now {new}"
        for key, title in _VERSIONS.items()
        if (old := getattr(before.stack, key)) != (new := getattr(now.stack, key)) and old and new
    ]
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


def find_destination(plan: Plan, site: Site) -> Reference | None:
    """Return the matrix's repository or, if that is only a local name, the site's."""
    for name in (plan.repository, site.repository):
        if name and "/" in name:
            try:
                return Reference.parse(name.lower())  # GitHub's owners may have capitals
            except ValueError as error:
                raise InputError(f"The repository {error}.") from error
    return None


def require_destination(plan: Plan, site: Site) -> Reference:
    """Return the repository to publish to. Raises InputError if there is none."""
    destination = find_destination(plan, site)
    if destination is None:
        raise InputError(
            f"The repository {plan.repository!r} is only a local name.",
            f"Write one such as `repository: ghcr.io/acme/ml` in {plan.file.name},"
            " or set IMAGEBUILD_REPOSITORY.",
        )
    return destination


def local_images(plan: Plan, cells: Sequence[Cell], site: Site) -> dict[str, ImageInfo]:
    """Return this machine's images of these cells, by id. A silent engine has none."""
    images = {}
    with suppress(EngineError), Backends(None, site, SILENT.message) as backends:
        for cell in cells:
            if found := backends.holding(f"{plan.repository}:{cell.id}"):
                images[cell.id] = found[1]
    return images


def published_images(
    registry: Registry, cells: Sequence[Cell], warn: Callable[[str], None] = SILENT.warning
) -> dict[str, RemoteImage]:
    """Return the registry's images of these cells, by id."""
    found = run_all(lambda cell: registry.read_image(cell.id, cell.platform), cells, PARALLEL_READS)
    if registry.denial:
        warn(f"{registry.denial.message} The repository counts as not made yet.")
    return {cell.id: image for cell, image in zip(cells, found, strict=True) if image}
