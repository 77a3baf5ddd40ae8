"""Uploads images of the store to a registry."""

import threading
from collections.abc import Callable, Iterable, Sequence

from imagebuild.model.defaults import Compression
from imagebuild.oci.image import Image, StoredLayer
from imagebuild.oci.manifests import (
    LAYER_TYPE,
    ZSTD_TYPE,
    Blob,
    Descriptor,
    Manifest,
    OciImage,
    RemoteImage,
)
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import Store
from imagebuild.util.tasks import run_all

_COMPRESSORS = 2  # each holds a window of 128 MiB


class RegistryDestination:
    """A destination: a repository. Threads may share it.

    A compressor's output may differ between machines. So where a known image of the repository has
    a layer already, that very blob is named again. `published` gives more, for zstd.
    """

    def __init__(
        self,
        registry: Registry,
        store: Store,
        compression: Compression,
        published: Callable[[], Iterable[RemoteImage]],
    ) -> None:
        self._registry = registry
        self._store = store
        self._media_type = ZSTD_TYPE if compression == "zstd" else LAYER_TYPE
        self._published = published
        self._held: dict[str, Descriptor] = {}  # by diff id
        self._has_read = False
        self._reading = threading.Lock()
        self._sent_early: dict[str, int] = {}  # by digest

    def note(self, image: RemoteImage) -> None:
        """Remember the blobs of one of the repository's images."""
        for diff_id, blob in image.blobs.items():
            if blob.media_type == self._media_type:
                self._held.setdefault(diff_id, blob)

    def upload_layer(self, layer: StoredLayer) -> int:
        """Upload one layer ahead of its image, and return the bytes sent."""
        blob = self._blob_of(layer)
        sent = self._registry.upload(blob)
        if sent:
            self._sent_early[blob.digest] = sent
        return sent

    def write(self, image: Image, tags: Sequence[str] = ()) -> tuple[Manifest, int]:
        """Store an image by digest and under any tags. Return its manifest and the bytes sent."""
        blobs = run_all(self._blob_of, image.layers, _COMPRESSORS)
        manifest, sent = self._registry.upload_image(OciImage(image.config, tuple(blobs)))
        for tag in tags:
            self._registry.put_manifest(manifest, tag)
        return manifest, sent + sum(self._sent_early.pop(blob.digest, 0) for blob in blobs)

    def _blob_of(self, layer: StoredLayer) -> Blob:
        # A spliced layer's gzip is the same everywhere.
        is_spliced = bool(layer.wheels) and self._media_type == LAYER_TYPE
        held = None if is_spliced else self._held_blob(layer)
        if held:
            return Blob(
                held.digest, held.size, lambda: self._own_blob(layer).read(), held.media_type
            )
        return self._own_blob(layer)

    def _own_blob(self, layer: StoredLayer) -> Blob:
        if self._media_type == ZSTD_TYPE:
            return self._store.zstd_blob(layer)
        return self._store.gzip_blob(layer)

    def _held_blob(self, layer: StoredLayer) -> Descriptor | None:
        with self._reading:
            # Compressing in zstd takes longer than reading every manifest.
            if self._media_type == ZSTD_TYPE and not self._has_read:
                for image in self._published():
                    self.note(image)
                self._has_read = True
        return self._held.get(layer.diff_id)
