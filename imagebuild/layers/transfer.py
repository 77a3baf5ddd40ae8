"""Moves images into and out of an engine, never copying a layer that the other side has."""

import json
import posixpath
import secrets
import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Final, Self

from filelock import FileLock

from imagebuild.engine.client import Engine
from imagebuild.engine.interface import Image
from imagebuild.engine.ledger import temporary_repository
from imagebuild.layers import store
from imagebuild.layers.archive import archive_chunks, manifest_blob
from imagebuild.layers.loopback import loopback_registry
from imagebuild.layers.streams import CHUNK, Hasher, as_stream, chunks_of, compressed, hex_of
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import EngineError, ImagebuildError, InputError
from imagebuild.registry.manifests import (
    LAYER_TYPE,
    ZSTD_TYPE,
    Blob,
    OciImage,
    config_blob,
    digest_of,
)
from imagebuild.site.settings import Site
from imagebuild.site.tasks import TaskGroup, finished

_TRANSFERS: Final = 2  # one being unpacked, and the next arriving
_COMPRESSIONS: Final = {b"\x1f\x8b\x08": LAYER_TYPE, b"\x28\xb5\x2f": ZSTD_TYPE}
_Layers = Mapping[str, store.CachedLayer]  # by diff id


class Feeder:
    """Sends an engine a growing image, under temporary tags that last as long as its block."""

    def __init__(self, engine: Engine, site: Site) -> None:
        self._engine, self._site = engine, site
        self._tags: list[str] = []
        # containerd stores blobs as they come, and loads them with no second copy.
        self._inflate = engine.is_local and not engine.has_containerd_store
        self._can_pull = self._inflate
        self._loader = _Loader(engine)
        self._transfers = TaskGroup(_TRANSFERS)
        self._last = finished("")
        self._depth = 0  # of the last image

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # A transfer that went on would leave its tag behind. After Ctrl-C, exiting ends it.
        self._transfers.cancel(grace=None if isinstance(error, Exception) else 0)
        with suppress(ImagebuildError):  # an engine that is gone must not hide the first error
            while self._tags:
                self._engine.remove_image(self._tags.pop())

    def feed(self, config: bytes, layers: Sequence[store.CachedLayer]) -> Future[str]:
        """Start sending an image that extends the last one. The future gives its tag."""
        self._last = self._transfers.start(self._send, config, layers, self._last, self._depth)
        self._depth = len(layers)
        return self._last

    def _send(
        self, config: bytes, layers: Sequence[store.CachedLayer], last: Future[str], shared: int
    ) -> str:
        to_blob = store.as_tar_blob if self._inflate else store.as_blob
        image = OciImage(config, tuple(to_blob(layer, self._site) for layer in layers))
        tag = f"{temporary_repository()}:{secrets.token_hex(8)}"
        self._tags.append(tag)
        if not (self._can_pull and self._pull(image, tag)):
            self._can_pull = False
            self._loader.load(image, layers, tag, coming=shared, await_them=last.result)
        return tag

    def _pull(self, image: OciImage, tag: str) -> bool:
        """Have the engine pull the image. Only then can a later push skip these layers."""
        manifest = manifest_blob(image)
        with loopback_registry() as registry:
            registry.offered = {b.digest: b for b in (manifest, config_blob(image), *image.layers)}
            registry.offered["stack"] = manifest
            pulled = f"{registry.repository}:stack"
            self._tags.append(pulled)
            failure = self._engine.try_pull(pulled)
            registry.raise_failure()
        if failure is None:
            self._engine.tag(pulled, tag)
        return failure is None


class CannotSpliceError(EngineError):
    """The engine does not take our layers. Building the Dockerfile may still work."""


class _Loader:
    """Loads images. Those of one build may overlap; another build waits for the same layers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._turn = FileLock(store.lock_file("loading"), thread_local=False)

    def load(
        self,
        image: OciImage,
        layers: Sequence[store.CachedLayer],
        tag: str,
        *,
        coming: int,
        await_them: Callable[[], object],
    ) -> None:
        """Load an image whose lowest `coming` layers arrive by the time `await_them` returns."""

        def send(without: set[str]) -> str | None:
            chunks = _ending_after(await_them, archive_chunks(image, tag, without))
            return self._engine.try_load(chunks)

        with self._turn:
            held = [True] * coming + self._held(layers)[coming:]
            needed = {
                b.digest for b, is_held in zip(image.layers, held, strict=True) if not is_held
            }
            without = {blob.digest for blob in image.layers} - needed
            failure = send(without)
            if failure and without:  # the image that held them may have just been removed
                self._engine.remove_image(tag)
                failure = send(set())
            if failure:
                raise CannotSpliceError(
                    f"The engine did not take the spliced layers: {failure}",
                    "Build with --no-splice.",
                )
            for layer in layers[coming:]:
                if layer.wheels:
                    store.put_record(self._receipt(layer), b"")

    def _receipt(self, layer: store.CachedLayer) -> str:
        """Return the name of the cache's note that this engine was once given this blob."""
        return "sent-" + hex_of(digest_of(f"{self._engine.info.get('ID')} {layer.digest}".encode()))

    def _held(self, layers: Sequence[store.CachedLayer]) -> list[bool]:
        """Say for each layer whether the engine has it, so that an archive may leave it out."""
        images = self._engine.images_labelled(MADE_LABEL)
        if self._engine.has_containerd_store:
            # It needs the very blob, but shows only diff ids. An image that was pulled or copied
            # may hold the layer in another compression, and then a build on top would fail.
            known = {diff_id for image in images for diff_id in image.diff_ids}
            return [
                layer.diff_id in known and store.get_record(self._receipt(layer)) is not None
                for layer in layers
            ]
        ours = tuple(layer.diff_id for layer in layers)
        return [
            any(image.diff_ids[:depth] == ours[:depth] for image in images)
            for depth in range(1, len(ours) + 1)
        ]


def _ending_after(wait: Callable[[], object], chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Hold back an archive's last chunk until `wait` returns: only then are layers sought."""
    for chunk, following in pairwise(chain(chunks, [b""])):
        if not following:
            wait()
        yield chunk


@dataclass(frozen=True)
class CachedImage:
    """An image whose config and layers are all in the cache."""

    config: bytes
    layers: tuple[store.CachedLayer, ...]


def exported_image(engine: Engine, image_id: str, site: Site) -> OciImage:
    """Return a local image as blobs. A diff id always gives the same blob."""
    image = cached_image(engine, image_id)
    return OciImage(image.config, tuple(store.as_blob(layer, site) for layer in image.layers))


def cached_image(engine: Engine, reference: str) -> CachedImage:
    """Copy a local image into the cache, asking the engine only for the missing layers."""
    image = engine.find_image(reference)
    if image is None:
        raise InputError(f"The engine has no image {reference}.", "Build it, or pull it.")
    name = f"config-{hex_of(image.id)}"
    with FileLock(store.lock_file(name)):
        known = {
            diff_id: layer for diff_id in image.diff_ids if (layer := store.find_layer(diff_id))
        }
        config = store.get_record(name)
        if config is None or known.keys() != set(image.diff_ids):
            # A push skips the spliced layers, but compresses the others far slower than we do.
            # It needs a tag, and removing an image's only tag would remove the image.
            is_spliced = any(layer.wheels for layer in known.values())
            can_push = is_spliced and bool(image.tags) and engine.is_local
            taken = _read_by_push(engine, image, known) if can_push else None
            config, layers = taken or _read_by_save(engine, image, known)
            known |= layers
            store.put_record(name, config)
    return CachedImage(config, tuple(known[diff_id] for diff_id in image.diff_ids))


@dataclass(frozen=True)
class _Received:
    file: store.TemporaryFile
    tar_size: int | None = None  # known when we compressed it


def _read_by_push(engine: Engine, image: Image, known: _Layers) -> tuple[bytes, _Layers] | None:
    """Get the config and new layers by a push to ourselves. None if the engine cannot."""
    with loopback_registry() as registry:
        for layer in known.values():  # a push only asks whether we have them
            registry.offered[layer.digest] = Blob(layer.digest, layer.size, _nothing)
            registry.offered[layer.diff_id] = Blob(layer.diff_id, layer.tar_size or 1, _nothing)
        tag = f"{registry.repository}:image"
        try:
            engine.tag(image.id, tag)
            failure = engine.try_push(tag)
        finally:
            engine.remove_image(tag)
        registry.raise_failure()
        if failure:
            return None
        received = registry.received
        try:
            manifest = json.loads(received["image"].path.read_bytes())
            if "manifests" in manifest:  # an index: the image comes before its attestations
                first = manifest["manifests"][0]["digest"]
                manifest = json.loads(received[first].path.read_bytes())
            config = received[manifest["config"]["digest"]].path.read_bytes()
            taken = {digest: _Received(file) for digest, file in received.items()}
            names = [layer["digest"] for layer in manifest["layers"]]
            return config, _keep_new(image, known, names, taken)
        except (KeyError, ValueError):
            return None


def _read_by_save(engine: Engine, image: Image, known: _Layers) -> tuple[bytes, _Layers]:
    """Get the config and new layers from `docker save`."""
    skipped = {hex_of(name) for layer in known.values() for name in (layer.diff_id, layer.digest)}
    with store.scratch_folder() as scratch:
        with engine.saved_image(image.id) as chunks:
            taken = _read_archive(as_stream(chunks), skipped, scratch)
        try:
            manifest = json.loads(taken["manifest.json"].file.path.read_bytes())[0]
            config = taken[manifest["Config"]].file.path.read_bytes()
            return config, _keep_new(image, known, manifest["Layers"], taken)
        except (LookupError, TypeError, ValueError) as error:
            raise EngineError(
                f"The engine gave an incomplete copy of the image {image.id}.",
                "Build or pull the image again.",
            ) from error


def _read_archive(stream: IO[bytes], skipped: set[str], scratch: Path) -> dict[str, _Received]:
    """Store an archive's files. Its listing comes last, so their first bytes tell their kind."""
    taken, links = {}, {}
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as archive:
        for entry in archive:
            folder, name = posixpath.split(entry.name)
            if entry.issym():  # a layer that the image has twice
                links[entry.name] = posixpath.normpath(posixpath.join(folder, entry.linkname))
            elif entry.isfile() and name.removesuffix(".tar") not in skipped:
                content = archive.extractfile(entry)
                assert content is not None
                taken[entry.name] = _receive(chunks_of(content), scratch)
    return taken | {name: taken[target] for name, target in links.items() if target in taken}


def _receive(chunks: Iterator[bytes], scratch: Path) -> _Received:
    head = next(chunks, b"")
    is_tar = head[257:262] == b"ustar" or head.startswith(bytes(tarfile.BLOCKSIZE))
    if not is_tar:
        return _Received(store.write_temporary(scratch, chain([head], chunks)))
    tar = Hasher()
    file = store.write_temporary(scratch, compressed(tar.passing(chain([head], chunks))))
    return _Received(file, tar.size)


def _keep_new(
    image: Image, known: _Layers, names: Sequence[str], taken: Mapping[str, _Received]
) -> _Layers:
    new = {}
    for diff_id, name in dict(zip(image.diff_ids, names, strict=True)).items():
        if diff_id not in known:
            file = taken[name].file
            with file.path.open("rb") as stream:
                media_type = _COMPRESSIONS.get(stream.read(3), store.TAR_TYPE)
            store.keep(file)
            new[diff_id] = store.CachedLayer.of_file(
                file, diff_id, taken[name].tar_size, media_type
            )
            store.save_layer(new[diff_id])
    return new


def _nothing() -> Iterator[bytes]:
    return iter(())
