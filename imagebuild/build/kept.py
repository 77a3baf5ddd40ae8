"""The results of commands, each kept under a hash of all its inputs.

They are kept in the store and in published images, whose history names the key of each such layer.
So a result reaches a registry only in an image that has passed, and goes when that image goes.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Final

from imagebuild.model.cell import Cell
from imagebuild.model.errors import NetworkError
from imagebuild.model.stack import Platform
from imagebuild.oci.connection import parsing
from imagebuild.oci.image import StoredLayer
from imagebuild.oci.manifests import RemoteImage
from imagebuild.oci.pulling import pull_layer
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import Store, key_of
from imagebuild.publish.tags import candidate_tag
from imagebuild.util.locks import named_lock
from imagebuild.util.tasks import run_all

_MOST_IMAGES_READ: Final = 12  # Docker Hub counts each as a pull
_PARALLEL_READS: Final = 6

_Published = dict[str, tuple[RemoteImage, str]]  # by key, an image and the diff id of its layer


class PublishedResults:
    """The results in the images of one repository. The builds of a run share it."""

    def __init__(self, registry: Registry, notify: Callable[[str], None]) -> None:
        self.registry = registry
        self._notify = notify
        self._answers = True  # one that does not is slow to ask
        self._by_tag: dict[str, _Published] = {}

    def of_image(self, cell: Cell) -> _Published:
        """Return the results in a cell's own image, and in its candidate."""
        return self._results_in([cell.id, candidate_tag(cell.id)], cell)

    def near(self, cell: Cell, matrix: Sequence[Cell]) -> _Published:
        """Return those in the matrix's other images, and in the cell's under other ids."""
        stem = cell.id.partition("-py")[0]
        tags = [other.id for other in matrix if other.platform is cell.platform]
        if self._answers:
            with suppress(NetworkError):
                tags = [tag for tag in self.registry.tags() if tag in tags or _is_id_on(stem, tag)]
        # The nearest come first: an id names the framework, the CUDA and the Python, in that order.
        tags = sorted(set(tags) - {cell.id}, key=lambda tag: (-_shared_length(tag, cell.id), tag))
        return self._results_in(tags[:_MOST_IMAGES_READ], cell)

    def _results_in(self, tags: Sequence[str], cell: Cell) -> _Published:
        def read(tag: str) -> None:
            self._by_tag[tag] = self._read(tag, cell.platform)

        unread = [tag for tag in tags if tag not in self._by_tag]
        try:
            run_all(read, unread if self._answers else (), _PARALLEL_READS)
        except NetworkError as error:
            self._answers = False
            self._notify(f"No published results are used. {error.message}")
        results: _Published = {}
        for tag in reversed(tags):
            results |= self._by_tag.get(tag, {})
        return results

    def _read(self, tag: str, platform: Platform) -> _Published:
        image = self.registry.read_image(tag, platform)
        if image is None:
            return {}
        with parsing("an image", self.registry.reference.registry):
            history = json.loads(self.registry.small_blob(image.config_digest)).get("history") or ()
            keys = [entry.get("comment") for entry in history if not entry.get("empty_layer")]
        if not len(keys) == len(image.diff_ids) == len(image.manifest.json()["layers"]):
            return {}
        pairs = zip(keys, image.diff_ids, strict=True)
        return {str(key): (image, diff_id) for key, diff_id in pairs if key}


@dataclass(frozen=True)
class KeptResults:
    """Finds the results that one cell's commands have given before, and keeps new ones."""

    store: Store
    notify: Callable[[str], None]
    cell: Cell | None = None
    matrix: Sequence[Cell] = ()
    published: PublishedResults | None = None
    is_publishing: bool = False
    # None unless the run refreshes. It then holds the keys that the run has made anew, and no
    # other result of a command that had the network counts.
    renewed: set[str] | None = None

    def result(self, key: str, make: Callable[[], StoredLayer], *, may_vary: bool) -> StoredLayer:
        """Return the result with this key, which is made only if no one has kept it."""
        with named_lock(key):
            layer = self.find(key, may_vary=may_vary)
            if layer is None:
                layer = make()
                self.keep(key, layer)
            return layer

    def find(self, key: str, *, may_vary: bool) -> StoredLayer | None:
        """Return the result with this key. One that `may_vary` differs from run to run."""
        if may_vary and self.renewed is not None:
            return self.store.find_layer(key) if key in self.renewed else None
        # The published result comes first, so that all machines publish the same layer.
        if may_vary and self.is_publishing and (layer := self._fetch(key, self._in_own_image)):
            return layer
        return (
            self.store.find_layer(key)
            or self._fetch(key, self._in_own_image)
            or self._fetch(key, self._in_other_images)
        )

    def keep(self, key: str, layer: StoredLayer) -> None:
        """Keep a new result."""
        self.store.save_layer(layer, key)
        if self.renewed is None:
            return
        self.renewed.add(key)
        if key in self._in_own_image:  # until the next push, that must not come back
            _, outdated = self._in_own_image[key]
            if outdated != layer.diff_id:
                self.store.put_record(key_of("replaced", key, outdated), b"")

    def _fetch(self, key: str, published: _Published) -> StoredLayer | None:
        if self.published is None or key not in published:
            return None
        image, diff_id = published[key]
        if self.store.find_file(key_of("replaced", key, diff_id)):
            return None
        kept = self.store.find_layer(key)
        if kept and kept.diff_id == diff_id:
            return kept
        try:
            layer = pull_layer(self.published.registry, image, self.store, diff_id)
        except NetworkError as error:
            self.notify(f"A published result is not used. {error.message}")
            return None
        self.notify(f"Reusing a layer of {self.published.registry.reference.name}@{image.digest}")
        self.store.save_layer(layer, key)
        return layer

    @cached_property
    def _in_own_image(self) -> _Published:
        if self.published is None or self.cell is None:
            return {}
        return self.published.of_image(self.cell)

    @cached_property
    def _in_other_images(self) -> _Published:
        if self.published is None or self.cell is None:
            return {}
        return self.published.near(self.cell, self.matrix)


def _is_id_on(stem: str, tag: str) -> bool:
    """Return True for the id of an image of this stack, but not for the tags of its releases."""
    if not tag.startswith(f"{stem}-py"):
        return False
    return not any(part[:1].isdigit() for part in tag.removeprefix(stem).split("-"))


def _shared_length(one: str, other: str) -> int:
    length = 0
    for ours, theirs in zip(one, other, strict=False):
        if ours != theirs:
            break
        length += 1
    return length
