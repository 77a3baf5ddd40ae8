"""The results of commands, each kept under a hash of all its inputs.

They are kept in the store and in published images, whose history names the key of each such layer.
So a result reaches a registry only in an image that has passed, and goes when that image goes.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Final

from imagebuild.model.cell import Cell
from imagebuild.model.errors import NetworkError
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


class KeptResults:
    """Finds the results that one image's commands have given before, and keeps new ones.

    `renewed` is None unless the run refreshes. It then holds the keys that the run has made anew,
    and no other result of a command that used the network counts.
    """

    def __init__(
        self,
        store: Store,
        registry: Registry | None,
        cells: Sequence[Cell],
        notify: Callable[[str], None],
        *,
        is_publishing: bool = False,
        renewed: set[str] | None = None,
    ) -> None:
        """`cells` are this image's, and then the others of its matrix."""
        self._store = store
        self._registry = registry
        self._cells = cells
        self._notify = notify
        self._is_publishing = is_publishing
        self._renewed = renewed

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
        if may_vary and self._renewed is not None:
            return self._store.find_layer(key) if key in self._renewed else None
        # The published result comes first, so that all machines publish the same layer.
        if may_vary and self._is_publishing and (layer := self._fetch(key, self._in_own_image)):
            return layer
        return (
            self._store.find_layer(key)
            or self._fetch(key, self._in_own_image)
            or self._fetch(key, self._in_other_images)
        )

    def keep(self, key: str, layer: StoredLayer) -> None:
        """Keep a new result."""
        self._store.save_layer(layer, key)
        if self._renewed is None:
            return
        self._renewed.add(key)
        if key in self._in_own_image:  # until the next push, that must not come back
            _, outdated = self._in_own_image[key]
            if outdated != layer.diff_id:
                self._store.put_record(key_of("replaced", key, outdated), b"")

    def _fetch(self, key: str, published: _Published) -> StoredLayer | None:
        if self._registry is None or key not in published:
            return None
        image, diff_id = published[key]
        if self._store.find_file(key_of("replaced", key, diff_id)):
            return None
        kept = self._store.find_layer(key)
        if kept and kept.diff_id == diff_id:
            return kept
        try:
            layer = pull_layer(self._registry, image, self._store, diff_id)
        except NetworkError as error:
            self._notify(f"A published result is not used. {error.message}")
            return None
        self._notify(f"Reusing a layer of {self._registry.reference.name}@{image.digest}")
        self._store.save_layer(layer, key)
        return layer

    @cached_property
    def _in_own_image(self) -> _Published:
        if self._registry is None:
            return {}
        image_id = self._cells[0].id
        return self._results_in([image_id, candidate_tag(image_id)])

    @cached_property
    def _in_other_images(self) -> _Published:
        """Those of the matrix's other images, and of images that it had under other ids."""
        if self._registry is None:
            return {}
        own = self._cells[0]
        stem = own.id.partition("-py")[0]
        tags = [cell.id for cell in self._cells[1:] if cell.platform is own.platform]
        with suppress(NetworkError):
            tags = [tag for tag in self._registry.tags() if tag in tags or _is_id_on(stem, tag)]
        # The nearest come first: an id names the framework, the CUDA and the Python, in that order.
        tags = sorted(set(tags) - {own.id}, key=lambda tag: (-_shared_length(tag, own.id), tag))
        return self._results_in(tags[:_MOST_IMAGES_READ])

    def _results_in(self, tags: Iterable[str]) -> _Published:
        results: _Published = {}
        for found in run_all(self._read, tags, _PARALLEL_READS):
            results = found | results
        return results

    def _read(self, tag: str) -> _Published:
        registry = self._registry
        if registry is None:
            return {}
        try:
            image = registry.read_image(tag, self._cells[0].platform)
            if image is None:
                return {}
            with parsing("an image", registry.reference.registry):
                history = json.loads(registry.small_blob(image.config_digest)).get("history") or ()
                keys = [entry.get("comment") for entry in history if not entry.get("empty_layer")]
        except NetworkError as error:
            self._registry = None  # a registry that does not answer is slow to ask
            self._notify(f"No published results are used. {error.message}")
            return {}
        if not len(keys) == len(image.diff_ids) == len(image.manifest.json()["layers"]):
            return {}
        pairs = zip(keys, image.diff_ids, strict=True)
        return {str(key): (image, diff_id) for key, diff_id in pairs if key}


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
