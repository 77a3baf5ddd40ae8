"""Working on published images with no matrix: promoting them, and reading their SBOMs."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from imagebuild.backends import Backends
from imagebuild.compat.spellings import parse_platform
from imagebuild.engine.interface import BuildEngine
from imagebuild.inventory.naming import in_matrix, is_bare, resolve_image
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.model.claims import RECIPE_LABEL
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import EngineError, FailedError, InputError, NetworkError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.model.recipe import Recipe
from imagebuild.model.stack import Platform
from imagebuild.oci.connection import parsing
from imagebuild.oci.evidence import SBOM_TYPE, read_attachment
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.promotion import Promoted, Promoter, PromotionOptions
from imagebuild.publish.sbom import list_system_packages, make_sbom, surveyed_sbom
from imagebuild.publish.tags import chosen_release
from imagebuild.render.recipes import recipes_for
from imagebuild.site.settings import Site, load_site
from imagebuild.util.locks import using_cache


def promote(
    source: str,
    destination: str | None = None,
    *,
    release: str | None = None,
    require_gpu: bool = False,
    take_over: bool = False,
    signatures: bool = True,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> list[Promoted]:
    """Copy a published image that has passed, with its evidence, and move the tags to it.

    With no `destination`, the tags of its own repository move, which rolls them back. `source` is
    a reference, an id of the matrix, or with `release` a whole repository.
    """
    site = load_site()
    if is_bare(source):
        source = _published_name(resolve_image(source, Path(file)).reference, site) or source
    origin = _in_registry(source)
    target = Reference(origin.registry, origin.repository)
    if destination is not None:
        target = _in_registry(destination)
    if target.digest:
        raise InputError(
            f"{destination} has a digest.", "Name a repository, with or without a tag."
        )
    options = PromotionOptions(chosen_release(None, release), require_gpu, take_over, signatures)
    with using_cache(reporter.message):
        return Promoter(origin, target, options, site, reporter).promote()


def sbom(
    image: str,
    *,
    platform: str | None = None,
    engine: BuildEngine | None = None,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> dict[str, Any]:
    """Return an image's SBOM, in CycloneDX. A published image is not pulled.

    An id means this machine's image if there is one, and a reference means the registry's.
    `platform` chooses under a tag that serves two.
    """
    reference, cell = resolve_image(image, Path(file))
    wanted = cell.platform if cell else None
    if platform:
        try:
            wanted = parse_platform(platform)
        except ValueError as error:
            raise InputError(f"{error}.") from None
    site = load_site()
    published = _published_name(reference, site) if is_bare(image) or "/" in image else None
    document = None
    if is_bare(image):
        document = _local_sbom(reference, Path(file), engine, site, reporter)
    fault: NetworkError | None = None
    if document is None and published:
        try:
            document = _published_sbom(Reference.parse(published), wanted, site)
        except NetworkError as error:
            fault = error
    if document is None and not is_bare(image):
        document = _local_sbom(reference, Path(file), engine, site, reporter)
        if document and fault:
            reporter.warning(f"This is of the local image. {fault.message}")
    if document is None:
        raise fault or InputError(
            f"No SBOM of {published or reference} is published, and this machine lacks the image.",
            "Check the name. Build or pull the image to have it looked into.",
        )
    return document


def _published_name(reference: str, site: Site) -> str | None:
    """Return an image's name in its registry. One with a local name goes to the site's."""
    if "/" in reference:
        return reference
    if site.repository and ":" in reference:
        return f"{site.repository.lower()}:{reference.rpartition(':')[2]}"
    return None


def _in_registry(name: str) -> Reference:
    """Parse a name. A local one is refused, so that a slip never reaches Docker Hub."""
    remedy = "Name a repository in a registry, such as ghcr.io/acme/ml."
    if "/" not in name:
        raise InputError(f"{name!r} is only a local name.", remedy)
    try:
        return Reference.parse(name)
    except ValueError as error:
        raise InputError(f"{error}.", remedy) from None


def _published_sbom(
    reference: Reference, platform: Platform | None, site: Site
) -> dict[str, Any] | None:
    registry = Registry(reference.through(site.registry_mirror), site)
    remote = registry.read_image(reference.version, platform or Platform.AMD64)
    if remote is None:
        return None
    if platform and remote.architecture != platform.architecture:
        raise InputError(f"{reference} is not for {platform}.", "Leave --platform out.")
    document = read_attachment(registry, remote.digest, SBOM_TYPE)
    if document is None:
        return None
    with parsing("an SBOM", reference.registry):
        return dict(json.loads(document))


def _local_sbom(
    reference: str, file: Path, engine: BuildEngine | None, site: Site, reporter: Reporter
) -> dict[str, Any] | None:
    """Return what a push would attach to a local image or, with no recipe, what is found in it."""
    with using_cache(reporter.message), Backends(engine, site, reporter.message) as backends:
        found = None
        with suppress(EngineError):
            found = backends.holding(reference)
        if found is None:
            return None
        backend, info = found
        recipe = _current_recipe(reference, file)
        if recipe and recipe.hash == info.labels.get(RECIPE_LABEL):
            system = list_system_packages(backend, backend.images.read(info.id), info)
            return dict(json.loads(make_sbom(recipe, info.id, system)))
        reporter.warning(
            f"No current lock describes {reference}, so this lists what is found in it,"
            " with no hashes."
        )
        return dict(json.loads(surveyed_sbom(backend, info, reference)))


def _current_recipe(reference: str, file: Path) -> Recipe | None:
    with suppress(FailedError):  # the lock is stale
        if named := in_matrix(reference, file):
            plan = load_plan(file)
            for recipe in recipes_for(plan, current_lock(plan), named[1].id):
                return recipe
    return None
