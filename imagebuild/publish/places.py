"""Where a matrix's images are: on this machine, and in its repository."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from imagebuild.backends import Backends
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.errors import EngineError, InputError
from imagebuild.model.progress import SILENT
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.manifests import RemoteImage
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from imagebuild.util.tasks import run_all

PARALLEL_READS = 8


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
