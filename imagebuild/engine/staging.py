"""Gives an engine the images of a build that is under way, under temporary tags."""

import json
import secrets
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import IO, Final

from imagebuild.engine.ledger import temporary_repository
from imagebuild.engine.loading import EngineImages
from imagebuild.engine.sandbox import Intake
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import ImagebuildError
from imagebuild.model.sizes import MIB
from imagebuild.oci.image import Image, ImageInfo, StoredLayer
from imagebuild.oci.store import Store, TemporaryFile, zstd_name
from imagebuild.oci.streams import Effort, Hasher, zstd_compressor
from imagebuild.util.tasks import TaskGroup

# An engine that is given much at once spends the processor and the disk on storing it, and
# only then on unpacking, which it does on one core.
_STEP: Final = 200 * MIB
_TRANSFERS: Final = 2  # one being unpacked, and the next arriving
_DATE: Final = "2000-01-01T00:00:00Z"


class Staging:
    """The temporary images of one sandbox."""

    def __init__(self, images: EngineImages) -> None:
        self._images = images
        self._transfers = TaskGroup(_TRANSFERS)
        self._guard = Lock()
        self._queued: set[str] = set()  # the keys of the layers that a step has taken
        self._held: set[str] = set()  # and of those that the engine was seen to have
        self._tags: dict[str, set[str]] = {}  # each with its image's diff ids
        self._loaded: dict[str, ImageInfo] = {}  # by the id of the image in the store
        self._ids: list[str] = []

    def prepare(self, image: Image) -> None:
        """Queue a load for each whole step of an image's layers that none has taken yet."""
        keys, size = self._images.keys_of(image), 0
        with self._guard:
            for count, layer in enumerate(image.layers, 1):
                if keys[count - 1] not in self._queued:
                    size += layer.size
                if size >= _STEP:
                    step = _temporary_copy(replace(image, layers=image.layers[:count]))
                    self._images.expect(step, self._transfers.start(self._load_step, step))
                    self._queued.update(keys[:count])
                    size = 0

    def load(self, image: Image) -> ImageInfo:
        """Load a copy of an image, and return the image's description under the copy's id."""
        if image.id not in self._loaded:
            self.prepare(image)
            self._images.await_lower_layers(image)
            self._loaded[image.id] = replace(image.info, id=self._load(_temporary_copy(image)))
        return self._loaded[image.id]

    def remove(self, *, at_once: bool) -> None:
        """Stop loading, and remove the images. Unless `at_once`, wait for a load under way."""
        self._transfers.cancel(grace=0 if at_once else None)
        with suppress(ImagebuildError):  # an engine that is gone must not hide the first error
            while self._tags:
                self._images.engine.remove_image(self._tags.popitem()[0], keep_parents=True)
        if self._ids:
            self._images.forget(self._ids)

    def remove_images_with(self, diff_ids: Set[str]) -> None:
        """Remove the images that hold any of these layers, which no later image may need."""
        for tag, layers in reversed(list(self._tags.items())):
            if layers & diff_ids:
                self._images.engine.remove_image(tag, keep_parents=True)
                del self._tags[tag]

    def _load_step(self, step: Image) -> None:
        """Load a step, unless the engine has it. If that fails, the image's own load says so."""
        keys = self._images.keys_of(step)
        if not self._held.issuperset(keys):
            self._held.update(self._images.held(keys))
        if not self._held.issuperset(keys):
            self._load(step)

    def _load(self, copy: Image) -> str:
        tag = f"{temporary_repository()}:{secrets.token_hex(8)}"
        self._tags[tag] = {layer.diff_id for layer in copy.layers}
        image_id = self._images.load(copy, tag)
        self._ids.append(image_id)
        return image_id


def _temporary_copy(image: Image) -> Image:
    """Return an image of these layers that `clean` can find, and that nobody else has.

    With a history of its own it has an id of its own, so removing it removes no other image.
    """
    config = json.loads(image.config)
    config["rootfs"]["diff_ids"] = [layer.diff_id for layer in image.layers]
    config["history"] = [{"created": _DATE, "comment": secrets.token_hex(8)}] * len(image.layers)
    settings = config["config"] = config.get("config") or {}
    settings["Labels"] = (settings.get("Labels") or {}) | {MADE_LABEL: "stack"}
    settings.pop("Volumes", None)  # what a command wrote in one would not be kept
    return Image(json.dumps(config).encode(), image.layers)


@contextmanager
def layer_intake(images: EngineImages) -> Iterator[Intake]:
    """Yield an intake for one layer. Only containerd's store needs another form than ours."""
    if not images.engine.has_containerd_store:
        yield _NoIntake()
        return
    with images.store.scratch() as scratch, (scratch / "layer").open("wb") as stream:
        yield _ZstdIntake(images.store, stream)


class _NoIntake:
    def write(self, chunk: bytes) -> None:
        pass

    def finish(self, layer: StoredLayer) -> None:
        pass


class _ZstdIntake:
    def __init__(self, store: Store, stream: IO[bytes]) -> None:
        self._store = store
        self._stream = stream
        self._compressor = zstd_compressor(Effort.QUICK).compressobj()
        self._packed = Hasher()

    def write(self, chunk: bytes) -> None:
        self._stream.writelines(self._packed.passing([self._compressor.compress(chunk)]))

    def finish(self, layer: StoredLayer) -> None:
        self._stream.writelines(self._packed.passing([self._compressor.flush()]))
        self._stream.close()
        file = TemporaryFile(Path(self._stream.name), self._packed.digest, self._packed.size)
        self._store.keep(file, zstd_name(layer.diff_id, Effort.QUICK))
