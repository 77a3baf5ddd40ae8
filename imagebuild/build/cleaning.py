"""Frees disk. It removes only what imagebuild made."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from imagebuild.backends import Backend
from imagebuild.build.bases import BOOTSTRAP_REPOSITORY
from imagebuild.build.order import stack_order
from imagebuild.build.stack import layer_key
from imagebuild.engine import ledger
from imagebuild.engine.bubblewrap.sandbox import Bubblewrap
from imagebuild.engine.bubblewrap.trees import remove_tree, trees_folder
from imagebuild.engine.client import Engine
from imagebuild.engine.containers import EngineSandbox
from imagebuild.fetch.downloads import cached_path
from imagebuild.model.claims import ID_LABEL, MADE_LABEL
from imagebuild.model.defaults import DEFAULT_REPOSITORY
from imagebuild.model.recipe import Recipe
from imagebuild.model.steps import Layer
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.listing import image_named, list_names
from imagebuild.oci.local import IMAGE_RECORD, StoredImages
from imagebuild.oci.store import Store
from imagebuild.oci.streams import hex_of
from imagebuild.util.files import cache_folder, remove_folder
from imagebuild.util.locks import leased

_BULKY_CACHES = ("downloads", "facts", "layers", "wheels")
_KEPT = ("containers", "locks", "made", "reports", "sifs")  # the first holds the user's own models
_BASE_NAMES = ("base-", "bootstrap-")  # how the store's names of bases start
_SYSTEM_REPOSITORY = "imagebuild-system"  # an engine may still hold such images of ours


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


def find_removable(images: Iterable[ImageInfo], scope: CleanScope) -> list[str]:
    """List the tags and ids that this scope covers, of an engine's images or the store's."""
    recorded = ledger.recorded()
    references = []
    for image in images:
        is_ours = image.id in recorded and scope.covers(image, ledger.matrix_of(image.id))
        references += references_to_remove(image, is_ours, scope)
    return references


def cache_folders(scope: CleanScope) -> list[Path]:
    """List the folders of the cache that this scope covers."""
    if scope.patterns:
        return []
    folders = (path for path in cache_folder().iterdir() if path.name not in _KEPT)
    return sorted(
        f for f in folders if f.is_dir() and (scope.everything or f.name in _BULKY_CACHES)
    )


def clean_cache(
    stored: StoredImages, references: Iterable[str], folders: Collection[Path], scope: CleanScope
) -> None:
    """Remove images of the store with their trees, and empty folders of all but what must stay."""
    before = _layers_of(stored.listed())
    for reference in references:
        stored.remove(reference)
    for diff_id in before - _layers_of(stored.listed()) - _base_layers(stored.store):
        remove_tree(stored.store, diff_id)
    staying = set() if scope.everything or not folders else _staying_paths(stored)
    holding = {parent for path in staying for parent in path.parents}
    waiting = list(folders)
    while waiting:
        path = waiting.pop()
        if path in holding:
            waiting += path.iterdir()
        elif path in staying:
            continue
        elif path.is_dir():
            remove_folder(path)
        else:
            path.unlink()


def _staying_paths(stored: StoredImages) -> set[Path]:
    """Return the files of the bases and of the images built here. A pulled image is a download."""
    store, recorded = stored.store, ledger.recorded()
    images = [image for image in stored.listed() if image.id in recorded]
    layers = _layers_of(images) | _base_layers(store)
    records = {IMAGE_RECORD + hex_of(image.id) for image in images}
    paths = {stored.tag_file(tag) for image in images for tag in image.tags}
    paths.update(trees_folder(store) / hex_of(diff_id) for diff_id in layers)
    for name in list_names(store):
        label = name.file.name
        if name.diff_id in layers or label in records or label.startswith(_BASE_NAMES):
            paths.update((name.file, *name.data))
            paths.update(cache_folder("downloads") / wheel.sha256 for wheel in name.wheels)
    if paths:  # without these, the engine would be sent its layers again
        paths.add(store.folder("engines"))
    return {path for path in paths if path.exists()}


def _layers_of(images: Iterable[ImageInfo]) -> set[str]:
    return {diff_id for image in images for diff_id in image.diff_ids}


def _base_layers(store: Store) -> set[str]:
    layers = set()
    for start in _BASE_NAMES:
        for name in list_names(store, f"{start}*"):
            if name.diff_id:
                layers.add(name.diff_id)
            elif image := image_named(name):
                layers.update(image.diff_ids)
    return layers


def remove_images(engine: Engine, references: Iterable[str], in_store: set[str]) -> list[str]:
    """Remove images and their build cache. Return those that stay because a container uses them.

    The ledger forgets the ids that are now neither in the engine nor `in_store`.
    """
    kept = [r for r in references if not engine.remove_image(r) and engine.find_image(r)]
    engine.prune_build_cache()
    for image_id in ledger.recorded() - in_store - set(engine.ids_labelled(MADE_LABEL)):
        ledger.forget(image_id)
    return kept


def free_image(backend: Backend, reference: str, recipe: Recipe, others: Iterable[Recipe]) -> None:
    """Remove one image, with the downloads that no run needs and the trees that no image needs.

    `others` are the recipes that this run has not finished.
    """
    with leased() as needed:
        for file in recipe.locked.wheels:
            if file.sha256 not in needed:
                cached_path(file.sha256, file.filename).unlink(missing_ok=True)
    if isinstance(backend.images, StoredImages):
        _free_stored(backend, backend.images, reference, others)
        return
    backend.images.remove(reference)
    if isinstance(backend.sandbox, EngineSandbox):
        large = _diff_ids(backend.store, recipe, stack_order(recipe.layers).below)
        backend.sandbox.unload(large - _stack_layers(backend.store, others))
    if backend.engine:
        backend.engine.prune_build_cache()


def _free_stored(
    backend: Backend, stored: StoredImages, reference: str, others: Iterable[Recipe]
) -> None:
    before = _layers_of(stored.listed())
    stored.remove(reference)
    needed = _layers_of(stored.listed()) | _base_layers(backend.store)
    needed |= _stack_layers(backend.store, others)
    sandbox = backend.sandbox
    assert isinstance(sandbox, Bubblewrap)
    # It also holds trees that are in no image, such as those in which a wheel was compiled.
    for diff_id in (before | sandbox.trees.release_all_but(needed)) - needed:
        remove_tree(backend.store, diff_id)


def _stack_layers(store: Store, recipes: Iterable[Recipe]) -> set[str]:
    """Return the diff ids of those layers of the recipes' stacks that have been made."""
    diff_ids = set()
    for recipe in recipes:
        diff_ids |= _diff_ids(store, recipe, stack_order(recipe.layers).layers)
    return diff_ids


def _diff_ids(store: Store, recipe: Recipe, layers: Iterable[Layer]) -> set[str]:
    diff_ids = set()
    for layer in layers:
        for name in list_names(store, layer_key(layer, recipe.cell.python)):
            if name.diff_id:
                diff_ids.add(name.diff_id)
    return diff_ids


def _is_in_scope(tag: str, name: str, scope: CleanScope) -> bool:
    repository, _, version = tag.rpartition(":")
    if repository in (BOOTSTRAP_REPOSITORY, _SYSTEM_REPOSITORY):
        return scope.everything
    return version == name and (scope.everything or repository == scope.repository)
