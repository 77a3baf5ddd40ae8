"""Questions about images that exist or are locked: which there are, and what is in them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from imagebuild.backends import Backends
from imagebuild.inventory import changes, contents
from imagebuild.inventory.contents import Contents, Difference, Part
from imagebuild.inventory.naming import resolve_image
from imagebuild.inventory.reasons import reasons_for
from imagebuild.lock.lockfile import read_lock, versions_in
from imagebuild.lock.locking import current_lock, lock_path
from imagebuild.matrix.plan import Plan, load_plan
from imagebuild.model.claims import RECIPE_LABEL
from imagebuild.model.defaults import DEFAULT_MATRIX
from imagebuild.model.errors import EngineError, FailedError, InputError, NetworkError
from imagebuild.model.progress import SILENT, Reporter
from imagebuild.model.stack import Platform
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish import places
from imagebuild.publish.catalog import ExistingImage, existing_images
from imagebuild.render.recipes import recipes_for
from imagebuild.render.stages import SHARED_PACKAGES
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.wheel_contents import WheelReader
from imagebuild.site.settings import load_site
from imagebuild.util.locks import using_cache
from imagebuild.util.tasks import run_all
from imagebuild.util.yaml_tree import suggestion


@dataclass(frozen=True)
class ImageCopy:
    """An image on this machine or in the registry."""

    reference: str
    size: int  # on disk or, in the registry, to download
    tiers: tuple[str, ...]  # those that it has passed
    stale: tuple[str, ...]  # the reasons to build it again


@dataclass(frozen=True)
class ListedImage:
    """One image of a matrix, and where it exists."""

    id: str
    local: ImageCopy | None
    published: ImageCopy | None


def list_images(plan: Plan, pattern: str | None, reporter: Reporter) -> list[ListedImage]:
    """List a plan's images. A registry that does not answer only warns."""
    site = load_site()
    cells = [each.cell for each in plan.select(pattern)]
    try:
        recipes = {each.id: each for each in recipes_for(plan, current_lock(plan), pattern)}
    except FailedError:
        recipes = {}

    def copy(name: str, image_id: str, image: ExistingImage | None) -> ImageCopy | None:
        if image is None:
            return None
        stale: tuple[str, ...] = ("the lock is missing or stale",)
        if recipe := recipes.get(image_id):
            is_current = image.labels.get(RECIPE_LABEL) == recipe.hash
            stale = () if is_current else changes.reasons(recipe.claims, image.labels)
        tiers = image.report.tiers_passed if image.report and image.report.passed else ()
        return ImageCopy(f"{name}:{image_id}", image.size, tuple(map(str, tiers)), stale)

    local = existing_images(plan, cells, None, reporter.warning)
    remote = {}
    if destination := places.find_destination(plan, site):
        try:
            registry = Registry(destination, site, may_be_new=True)
            remote = existing_images(plan, cells, registry, reporter.warning)
        except NetworkError as error:
            reporter.warning(f"Only local images are listed. {error.message}")
    public = destination.name if destination else ""
    return [
        ListedImage(
            cell.id,
            copy(plan.repository, cell.id, local.get(cell.id)),
            copy(public, cell.id, remote.get(cell.id)),
        )
        for cell in cells
    ]


def why(plan: Plan, package: str, pattern: str | None, reporter: Reporter) -> dict[str, list[str]]:
    """Return the reasons for a package in each image that has it. Raises InputError if none has."""
    lock = current_lock(plan)
    reader = WheelReader(Resolver(load_site(), reporter.message))
    found = {}
    with using_cache(reporter.message):
        for cell in (each.cell for each in plan.select(pattern) if each.cell.id in lock.images):
            image = lock.images[cell.id]
            wheels = image.wheels if canonicalize_name(package) in versions_in(image) else ()
            listings = run_all(reader.listing, wheels, places.PARALLEL_READS)
            requires = {w.name: each.requires for w, each in zip(wheels, listings, strict=True)}
            reasons = reasons_for(package, cell, image, requires)
            if any(package in names for names in SHARED_PACKAGES.values()):
                reasons.append(f"Every image has {package}, for run-time compilers, RDMA or HTTPS.")
            if reasons:
                found[cell.id] = reasons
    if not found:
        known: set[str] = set()
        for locked in lock.images.values():
            known.update(versions_in(locked))
        raise InputError(
            f"The lock has no package {package}. The base and apt may bring others.",
            suggestion(package, known).capitalize(),
        )
    return found


def diff(
    old: str | Path,
    new: str | Path | None = None,
    *,
    file: str | Path = DEFAULT_MATRIX,
    reporter: Reporter = SILENT,
) -> list[Difference]:
    """Compare two lock files, or two images, by package and by the bytes to pull.

    An image is an id or a reference. With no `new`, a lock is compared with the matrix's own.
    Images that are the same are left out.
    """
    is_lock = [_is_lock(each) for each in (old, new) if each]
    if len(set(is_lock)) > 1 or not (new or is_lock[0]):
        raise InputError("Name two locks or two images.", "A lock alone is compared with yours.")
    if is_lock[0]:
        before = _locked(Path(old))
        after = _locked(Path(new or lock_path(load_plan(Path(file)))))
        if len(before) == len(after) == 1:  # then a changed id is the same image, upgraded
            before = dict(zip(after, before.values(), strict=True))
    else:
        before, after = ({str(new): _image(str(n), Path(file), reporter)} for n in (old, new))
        if before[str(new)].has_layers_of(after[str(new)]):  # however each was looked into
            return []
    found = (
        contents.compare(
            name, before.get(name, contents.NOTHING), after.get(name, contents.NOTHING)
        )
        for name in sorted({*before, *after})
    )
    return [each for each in found if each.packages or each.bytes_to_pull_classic]


def size(
    image: str | None = None, *, file: str | Path = DEFAULT_MATRIX, reporter: Reporter = SILENT
) -> Sequence[Part]:
    """List an image's layers by their size to download, the largest first.

    For an image of the matrix that is not built, the list is of its locked files.
    """
    reference, cell = resolve_image(image or "*", Path(file))
    plan = load_plan(Path(file)) if cell else None
    if cell and plan and not places.local_images(plan, [cell], load_site()):
        reporter.message(f"{cell.id} is not built here, so these are its locked downloads.")
        locked = current_lock(plan).images.get(cell.id)
        files = (*locked.wheels, *locked.python) if locked else ()
        parts = [Part(each.name, each.size, each.sha256) for each in files]
    else:
        parts = [*_image(reference, Path(file), reporter).layers]
    return sorted(parts, key=lambda part: -part.size)


def _is_lock(name: str | Path) -> bool:
    return str(name).endswith(".lock") or (Path(name).exists() and not Path(name).is_dir())


def _locked(path: Path) -> dict[str, Contents]:
    lock = read_lock(path)
    if lock is None:
        raise InputError(f"{path} does not exist.", "Name a lock file.")
    bases = {f"{name} (base)": digest[:19] for name, digest in lock.bases.items()}
    found = {name: contents.locked_contents(image) for name, image in lock.images.items()}
    return {
        name: Contents({**(each.packages or {}), **bases}, each.layers)
        for name, each in found.items()
    }


def _image(name: str, file: Path, reporter: Reporter) -> Contents:
    """Look inside the local image or, failing that, read the registry's."""
    reference, cell = resolve_image(name, file)
    site = load_site()
    notify = reporter.message
    with suppress(EngineError), using_cache(notify), Backends(None, site, notify) as backends:
        if local := backends.holding(reference):
            return contents.local_contents(*local)
    parsed = Reference.parse(reference)
    if "/" in reference:
        registry = Registry(parsed.through(site.registry_mirror), site)
        if remote := registry.read_image(parsed.version, cell.platform if cell else Platform.AMD64):
            found = contents.published_contents(registry, remote)
            if not found.packages:
                reporter.warning(f"{reference} has no SBOM. To see its packages, pull it.")
            return found
    raise InputError(f"There is no image {reference}.", "Check the name, or build it.")
