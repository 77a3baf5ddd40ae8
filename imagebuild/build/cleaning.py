"""Frees disk. It removes only what imagebuild made."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from imagebuild.backends import Backend
from imagebuild.build.bases import BOOTSTRAP_REPOSITORY
from imagebuild.engine import ledger
from imagebuild.engine.client import Engine
from imagebuild.model.claims import ID_LABEL, MADE_LABEL
from imagebuild.model.defaults import DEFAULT_REPOSITORY
from imagebuild.model.recipe import Recipe
from imagebuild.oci.image import ImageInfo
from imagebuild.site.files import cache_folder
from imagebuild.site.locks import leased
from imagebuild.sources.downloads import cached_path

_BULKY_CACHES = ("downloads", "facts", "layers", "wheels")
_KEPT = ("containers", "locks", "made", "reports")  # the first holds the user's own models


@dataclass(frozen=True)
class CleanScope:
    """What one run of `clean` may remove."""

    repository: str | None  # the matrix's, if there is one
    temporary: str  # what our passing tags have in their names
    patterns: tuple[str, ...] = ()
    everything: bool = False  # other matrices' images, the bases and the fetched tools too
    matrix: Path | None = None
    ids: Collection[str] = ()  # of the matrix's images

    def covers(self, image: ImageInfo, built_for: Path | None) -> bool:
        """Return False for an image of another matrix, which may share the repository's name."""
        if self.everything or self.matrix is None or ID_LABEL not in image.labels:
            return True
        if built_for:
            return built_for == self.matrix.resolve()
        return self.repository != DEFAULT_REPOSITORY or image.labels[ID_LABEL] in self.ids


def references_to_remove(image: ImageInfo, is_recorded: bool, scope: CleanScope) -> list[str]:
    """List our own tags of an image, or its id if it has none. A user's tag keeps it."""
    leftovers = [tag for tag in image.tags if scope.temporary in tag]  # of a killed build
    name = image.labels.get(ID_LABEL, "")
    is_chosen = not scope.patterns or any(fnmatchcase(name, each) for each in scope.patterns)
    if not (is_recorded and is_chosen):
        return leftovers
    if not image.tags:
        return [image.id]
    return leftovers + [tag for tag in image.tags if _is_in_scope(tag, name, scope)]


def find_removable(engine: Engine, scope: CleanScope) -> list[str]:
    """List the tags and ids in the engine that this scope covers."""
    recorded = ledger.recorded()
    return [
        reference
        for image in engine.images_labelled(MADE_LABEL)
        for reference in references_to_remove(
            image, image.id in recorded and scope.covers(image, ledger.matrix_of(image.id)), scope
        )
    ]


def cache_folders(scope: CleanScope) -> list[Path]:
    """List the folders of the cache that this scope covers."""
    if scope.patterns:
        return []
    folders = (path for path in cache_folder().iterdir() if path.name not in _KEPT)
    return sorted(
        f for f in folders if f.is_dir() and (scope.everything or f.name in _BULKY_CACHES)
    )


def remove_images(engine: Engine, references: Iterable[str]) -> list[str]:
    """Remove images and their build cache. Return those that stay because a container uses them."""
    kept = [r for r in references if not engine.remove_image(r) and engine.find_image(r)]
    engine.prune_build_cache()
    for image_id in ledger.recorded() - set(engine.ids_labelled(MADE_LABEL)):
        ledger.forget(image_id)
    return kept


def free_image(backend: Backend, reference: str, recipe: Recipe) -> None:
    """Remove one image, and those of its downloads that no run still needs."""
    with leased() as needed:
        for file in recipe.locked.wheels:
            if file.sha256 not in needed:
                cached_path(file.sha256, file.filename).unlink(missing_ok=True)
    backend.images.remove(reference)
    if backend.engine:
        backend.engine.prune_build_cache()


def _is_in_scope(tag: str, name: str, scope: CleanScope) -> bool:
    repository, _, version = tag.rpartition(":")
    if repository == BOOTSTRAP_REPOSITORY:
        return scope.everything
    return version == name and (scope.everything or repository == scope.repository)
