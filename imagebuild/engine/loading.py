"""An engine's images. One goes in by a load that omits the layers that the engine has."""

import json
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Final

from imagebuild.engine import ledger
from imagebuild.engine.client import Engine
from imagebuild.engine.saving import save_to_store
from imagebuild.model.errors import EngineError, InputError
from imagebuild.oci.archive import archive_chunks, manifest_blob
from imagebuild.oci.image import TAR_TYPE, Image, ImageInfo, StoredLayer
from imagebuild.oci.manifests import Blob, Descriptor, OciImage, digest_of
from imagebuild.oci.store import Store, key_of, zstd_name
from imagebuild.oci.streams import Effort, hex_of
from imagebuild.util.files import write_atomically
from imagebuild.util.locks import named_lock, turn_lock
from imagebuild.util.tasks import checkpoint

_MOST_RECORDED: Final = 200  # images of one engine. The layers of an older one are sent again
_Blobs = dict[str, Descriptor]  # by the keys of `EngineImages.keys_of`


class NotLoadedError(EngineError):
    """The engine does not take an image's layers. Building the Dockerfile may still work."""


class EngineImages:
    """`LocalImages` in Docker or Podman. Threads may share it.

    No engine can be asked whether it has a layer. So the store records the layers of each image
    that went in or out, and the engine is asked whether it still has that image.
    """

    def __init__(self, engine: Engine, store: Store) -> None:
        self.engine = engine
        self.store = store
        self._turn = turn_lock("loading")
        self._planning = threading.Lock()
        self._arriving: dict[Future[None], _Blobs] = {}  # the loads that are under way
        self._expected: dict[tuple[str, ...], Future[None]] = {}

    def write(self, image: Image, tags: Sequence[str] = ()) -> ImageInfo:
        """Put the image in the engine, under these references. Raises NotLoadedError."""
        self.await_lower_layers(image)
        # A load that fails may leave a broken image under its tag, so the tags come afterwards.
        image_id = self.load(image)
        for reference in tags:
            self.tag(image_id, reference)
        ledger.save_size(image.info)
        return self._with_unpacked_size(self.engine.image(image_id))

    def find(self, reference: str) -> ImageInfo | None:
        """Return the image with this name or id, if there is one."""
        found = self.engine.find_image(reference)
        return found and self._with_unpacked_size(found)

    def _with_unpacked_size(self, image: ImageInfo) -> ImageInfo:
        """Give an image the size that it has in the store, since engines count differently."""
        return replace(image, size=ledger.find_size(image) or self.engine.unpacked_size(image))

    def read(self, image_id: str) -> Image:
        """Return an image with all its layers in the store. Only if one is missing is it saved."""
        info = self.engine.find_image(image_id)
        if info is None:
            if image := self.store.find_image(_config_name(image_id)):
                return image
            raise InputError(f"The engine has no image {image_id}.", "Build it, or pull it.")
        with named_lock(_config_name(info.id)):
            image = self.store.find_image(_config_name(info.id))
            # In containerd's store all platforms share an id, and the engine's own hides the rest.
            if image is None or info.architecture not in ("", image.info.architecture):
                image = save_to_store(self.engine, info, self.store)
                self.store.save_image(image, _config_name(info.id))
                if not self.engine.has_containerd_store:  # whose blobs may be any, or missing
                    blobs = map(_as_unpacked, image.layers)
                    self._record(info.id, dict(zip(self.keys_of(image), blobs, strict=True)))
        return image

    def tag(self, image_id: str, reference: str) -> None:
        """Give an image a name, taking that name from any other image."""
        self.engine.tag(image_id, reference)

    def remove(self, reference: str) -> bool:
        """Remove a name or an image. Return False if it is gone already, or still in use."""
        return self.engine.remove_image(reference)

    def pull(self, reference: str, platform: str) -> ImageInfo:
        """Have the engine fetch an image from its registry. Raises NetworkError."""
        return self.engine.pull(reference, platform)

    def expect(self, image: Image, load: Future[None]) -> None:
        """Note that a load of this image is queued, so that images above it wait for it."""
        self._expected[image.info.diff_ids] = load

    def await_lower_layers(self, image: Image) -> None:
        """Wait for the queued loads of an image's lower layers, except the last: it may overlap."""
        loads = []
        for diff_ids, load in list(self._expected.items()):
            if image.info.diff_ids[: len(diff_ids)] == diff_ids:
                loads.append(load)
        wait(loads[:-1])

    def keys_of(self, image: Image) -> list[str]:
        """Return a key for each layer, which is the same wherever the engine can reuse it."""
        if self.engine.has_containerd_store:  # it keeps the blob, and can unpack that anywhere
            return list(image.info.diff_ids)
        keys = [""]
        for layer in image.layers:
            keys.append(key_of("chain", keys[-1], layer.diff_id))
        return keys[1:]

    def held(self, keys: Collection[str]) -> _Blobs:
        """Return the blobs of images that the engine still has, and that hold any of these keys."""
        recorded, missing = self._recorded(), set(keys)
        held: _Blobs = {}
        newest_first = reversed(recorded)
        for image_id in sorted(newest_first, key=lambda each: len(missing - recorded[each].keys())):
            if missing.isdisjoint(recorded[image_id]):
                continue
            if self.engine.has_image(image_id):
                held = recorded[image_id] | held
                missing -= held.keys()
            else:
                self.forget([image_id])
        return held

    def load(self, image: Image, tag: str | None = None) -> str:
        """Load an image now, and return the engine's id for it. Raises NotLoadedError."""
        keys = self.keys_of(image)
        layers = dict(zip(keys, image.layers, strict=True))
        with ExitStack() as scope:
            done = scope.enter_context(self._under_way())
            with self._planning:
                arriving = dict(self._arriving)  # first, since a load is recorded before it ends
                held = self.held(keys)
                if any(layer.wheels and key not in held for key, layer in layers.items()):
                    scope.enter_context(self._turn)  # another run may be loading the same
                    held = self.held(keys)
                earlier = []
                for load, theirs in arriving.items():
                    if any(key in theirs and key not in held for key in keys):
                        earlier.append(load)
                        held = theirs | held
                blobs = {key: self._blob(layer, held.get(key)) for key, layer in layers.items()}
                self._arriving[done] = self._described(layers, blobs)
            sent = {blobs[key].digest for key in keys if key not in held}
            packed = OciImage(image.config, tuple(blobs[key] for key in keys))
            # A second load would give containerd's image a hidden name, which outlives its tags.
            if not (tag or sent or earlier) and self.engine.has_image(self._id_of(packed)):
                failure = None
            else:
                failure = self._send(packed, tag, sent, earlier)
            if failure and not held.keys().isdisjoint(keys):  # their image may have gone meanwhile
                blobs = {key: self.store.blob(layer) for key, layer in layers.items()}
                packed = OciImage(image.config, tuple(blobs[key] for key in keys))
                failure = self._send(packed, tag, {blob.digest for blob in packed.layers}, [])
            if failure:
                raise NotLoadedError(
                    f"The engine did not take the image's layers: {failure}",
                    "Build with --no-splice.",
                )
            image_id = self._id_of(packed)
            self.store.save_image(image, _config_name(image_id))
            self._record(image_id, self._described(layers, blobs))
            for layer in image.layers:
                self.store.remove_file(zstd_name(layer.diff_id, Effort.QUICK))
        return image_id

    def forget(self, image_ids: Collection[str]) -> None:
        """Drop the records of images that have left the engine."""
        with self._changing_records() as recorded:
            for image_id in image_ids:
                recorded.pop(image_id, None)

    @contextmanager
    def _under_way(self) -> Iterator[Future[None]]:
        done: Future[None] = Future()
        try:
            yield done
        finally:
            self._arriving.pop(done, None)
            done.set_result(None)

    def _blob(self, layer: StoredLayer, held: Descriptor | None) -> Blob:
        """Return the form in which the engine has a layer, or else takes it soonest."""
        if held:
            return Blob(held.digest, held.size, lambda: iter(()), held.media_type)
        if self.engine.has_containerd_store and layer.wheels:
            return self.store.zstd_blob(layer, Effort.QUICK)
        if self.engine.is_local and not self.engine.has_containerd_store:
            return self.store.tar_blob(layer)
        return self.store.blob(layer)

    def _described(self, layers: Mapping[str, StoredLayer], blobs: Mapping[str, Blob]) -> _Blobs:
        """Return how a later archive must name these layers, if it omits them."""
        if self.engine.has_containerd_store:
            return {key: Descriptor(b.digest, b.size, b.media_type) for key, b in blobs.items()}
        return {key: _as_unpacked(layer) for key, layer in layers.items()}

    def _send(
        self, image: OciImage, tag: str | None, sent: set[str], earlier: list[Future[None]]
    ) -> str | None:
        omitted = {blob.digest for blob in image.layers} - sent
        failure = self.engine.try_load(_ending_after(earlier, archive_chunks(image, tag, omitted)))
        if failure and self.engine.has_containerd_store:  # it keeps the broken image
            broken = self.engine.find_image(self._id_of(image))
            if broken and (tag or not broken.tags):
                self.engine.remove_image(tag or broken.id)
        return failure

    def _id_of(self, image: OciImage) -> str:
        if self.engine.has_containerd_store:
            return manifest_blob(image).digest
        return digest_of(image.config)

    @property
    def _records(self) -> Path:
        return self.store.folder("engines") / key_of("loaded", self.engine.identity)

    def _recorded(self) -> dict[str, _Blobs]:
        """Return the blobs of each recorded image by its id, the oldest first."""
        recorded = {}
        with suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            for image_id, blobs in json.loads(self._records.read_bytes()).items():
                recorded[image_id] = {key: Descriptor(*blob) for key, blob in blobs.items()}
        return recorded

    def _record(self, image_id: str, blobs: _Blobs) -> None:
        with self._changing_records() as recorded:
            recorded.pop(image_id, None)
            recorded[image_id] = blobs

    @contextmanager
    def _changing_records(self) -> Iterator[dict[str, _Blobs]]:
        with named_lock(self._records.name):
            recorded = self._recorded()
            yield recorded
            newest = dict(list(recorded.items())[-_MOST_RECORDED:])
            write_atomically(self._records, json.dumps(newest))


def _config_name(image_id: str) -> str:
    return f"config-{hex_of(image_id)}"


def _as_unpacked(layer: StoredLayer) -> Descriptor:
    """Describe a layer as its plain tar, by which Podman finds it however it came."""
    return Descriptor(layer.diff_id, layer.tar_size or layer.size, TAR_TYPE)


def _ending_after(loads: list[Future[None]], archive: Iterator[bytes]) -> Iterator[bytes]:
    """Hold back an archive's last chunk until these loads end: only then are layers sought."""
    for chunk, following in pairwise(chain(archive, [b""])):
        if not following:
            wait(loads)
        checkpoint()
        yield chunk
