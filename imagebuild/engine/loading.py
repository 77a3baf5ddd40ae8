"""Moves images into and out of an engine, never copying a layer that the other side has."""

import json
import posixpath
import secrets
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Final, Self

from imagebuild.engine.client import Engine
from imagebuild.engine.ledger import recorded, temporary_repository
from imagebuild.layers.loopback import loopback_registry
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import EngineError, ImagebuildError, InputError, NetworkError
from imagebuild.oci import store
from imagebuild.oci.archive import archive_chunks, manifest_blob
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.streams import (
    CHUNK,
    Effort,
    Hasher,
    as_stream,
    chunks_of,
    compressed,
    hex_of,
)
from imagebuild.registry.manifests import (
    LAYER_TYPE,
    ZSTD_TYPE,
    Blob,
    OciImage,
    RemoteImage,
    config_blob,
    digest_of,
)
from imagebuild.registry.repository import Registry
from imagebuild.site.locks import named_lock, turn_lock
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
        self._loader = _Loader(engine, site)
        self._can_pull = self._loader.inflates
        self._transfers = TaskGroup(_TRANSFERS)
        self._last = finished("")
        self._sent: Sequence[store.CachedLayer] = ()  # the layers of the last image

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # A transfer that went on would leave its tag behind. After Ctrl-C, exiting ends it.
        self._transfers.cancel(grace=None if isinstance(error, Exception) else 0)
        with suppress(ImagebuildError):  # an engine that is gone must not hide the first error
            self._loader.note_images_on(self._sent)
            while self._tags:
                self._engine.remove_image(self._tags.pop())

    def has(self, layers: Sequence[store.CachedLayer]) -> bool:
        """Return True if the engine had the last of these layers before this block."""
        return self._loader.has(layers)

    def feed(
        self, config: bytes, layers: Sequence[store.CachedLayer], then: Callable[[], object] = int
    ) -> Future[str]:
        """Start sending an image that extends the last one, and `then` call that. Give its tag."""
        last, shared = self._last, len(self._sent)

        def send() -> str:
            tag = f"{temporary_repository()}:{secrets.token_hex(8)}"
            self._tags.append(tag)
            if not (self._can_pull and self._pull(config, layers, tag)):
                self._can_pull = False
                self._loader.load(config, layers, tag, coming=shared, await_them=last.result)
            then()
            last.result()
            return tag

        self._last, self._sent = self._transfers.start(send), layers
        return self._last

    def _pull(self, config: bytes, layers: Sequence[store.CachedLayer], tag: str) -> bool:
        """Have the engine pull the image. Only then can a later push skip these layers."""
        image = OciImage(config, tuple(store.as_tar_blob(layer, self._site) for layer in layers))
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


def load_image(engine: Engine, image: "CachedImage", site: Site) -> ImageInfo:
    """Put an image of the cache in the engine, with no tag. Raises CannotSpliceError."""
    loaded = engine.image(_Loader(engine, site).load(image.config, image.layers, None))
    store.put_record(f"config-{hex_of(loaded.id)}", image.config)
    return loaded


class _Loader:
    """Loads images. Those of one build may overlap; another build waits for the same layers.

    containerd needs the very blob of a layer that an archive leaves out, but shows only diff ids.
    So the cache notes the blobs of each image that was loaded, and of those built on it.
    """

    def __init__(self, engine: Engine, site: Site) -> None:
        self._engine, self._site = engine, site
        self.inflates = engine.is_local and not engine.has_containerd_store
        self._turn = turn_lock("loading")
        self._choosing = threading.Lock()
        self._ids = set[str]()
        self._chains: list[tuple[str, ...]] = []
        self._held: dict[str, Blob] = {}  # by diff id
        self._blobs: dict[str, Blob] = {}  # likewise: those that this loader has named
        self._look()

    def has(self, layers: Sequence[store.CachedLayer]) -> bool:
        """Return True if the engine has the last of these layers, so an archive may omit it."""
        if self._engine.has_containerd_store:
            return layers[-1].diff_id in self._held
        ours = tuple(layer.diff_id for layer in layers)
        return any(chain[: len(ours)] == ours for chain in self._chains)

    def load(
        self,
        config: bytes,
        layers: Sequence[store.CachedLayer],
        tag: str | None,
        *,
        coming: int = 0,
        await_them: Callable[[], object] = int,
    ) -> str:
        """Load an image, and return its id. Its lowest layers are `coming` until `await_them`."""
        with self._turn:
            with self._choosing:
                if tag and not coming:  # another build may have had its turn meanwhile
                    self._look()
                depths = range(coming, len(layers))
                needed = [layers[n] for n in depths if not self.has(layers[: n + 1])]
                image = OciImage(config, tuple(map(self._blob, layers)))
            failure = self._send(image, needed, tag, await_them)
            if failure and len(needed) < len(layers):  # what held the rest may have been removed
                needed = list(layers)
                self._blobs |= {each.diff_id: store.as_blob(each, self._site) for each in layers}
                image = OciImage(config, tuple(map(self._blob, layers)))
                failure = self._send(image, needed, tag, await_them)
            for layer in needed:
                store.remove_file(store.zstd_name(layer.diff_id, Effort.QUICK))
            if failure:
                raise CannotSpliceError(
                    f"The engine did not take the spliced layers: {failure}",
                    "Build with --no-splice.",
                )
            if not self._engine.has_containerd_store:
                return digest_of(config)
            self._note(image_id := manifest_blob(image).digest, layers)
            return image_id

    def note_images_on(self, layers: Sequence[store.CachedLayer]) -> None:
        """Note the blobs of the images that have been built on these layers since the load."""
        diff_ids = tuple(layer.diff_id for layer in layers)
        if self._engine.has_containerd_store and diff_ids and self._blobs.keys() >= set(diff_ids):
            for image_id in set(self._engine.ids_labelled(f"{MADE_LABEL}=final")) - self._ids:
                image = self._engine.find_image(image_id)
                if image and image.diff_ids[: len(layers)] == diff_ids:
                    self._note(image_id, layers)

    def _look(self) -> None:
        self._ids = set(self._engine.ids_labelled(MADE_LABEL))
        if self._engine.has_containerd_store:
            self._held = {k: v for each in self._ids for k, v in _noted_blobs(each).items()}
        else:
            images = filter(None, map(self._engine.find_image, self._ids))
            self._chains = [image.diff_ids for image in images]

    def _blob(self, layer: store.CachedLayer) -> Blob:
        """Return the form in which this engine takes a layer soonest, or has it already."""
        if layer.diff_id not in self._blobs:
            if layer.diff_id in self._held:
                blob = self._held[layer.diff_id]
            elif self._engine.has_containerd_store and layer.wheels:
                blob = store.as_zstd_blob(layer, self._site, Effort.QUICK)
            else:
                blob = (store.as_tar_blob if self.inflates else store.as_blob)(layer, self._site)
            self._blobs[layer.diff_id] = blob
        return self._blobs[layer.diff_id]

    def _send(
        self,
        image: OciImage,
        needed: Sequence[store.CachedLayer],
        tag: str | None,
        wait: Callable[[], object],
    ) -> str | None:
        without = {blob.digest for blob in image.layers} - {self._blob(n).digest for n in needed}
        failure = self._engine.try_load(_ending_after(wait, archive_chunks(image, tag, without)))
        if failure and tag:
            self._engine.remove_image(tag)
        return failure

    def _note(self, image_id: str, layers: Sequence[store.CachedLayer]) -> None:
        blobs = {layer.diff_id: self._blobs[layer.diff_id] for layer in layers}
        _note_blobs(image_id, blobs)


def _note_blobs(image_id: str, blobs: Mapping[str, Blob]) -> None:
    listing = {diff_id: [b.digest, b.size, b.media_type] for diff_id, b in blobs.items()}
    store.put_record(f"blobs-{hex_of(image_id)}", json.dumps(listing).encode())


def _noted_blobs(image_id: str) -> dict[str, Blob]:
    """Return the blobs that containerd is known to hold for an image, by diff id."""
    listing = json.loads(store.get_record(f"blobs-{hex_of(image_id)}") or "{}")
    return {k: Blob(digest, size, _nothing, kind) for k, (digest, size, kind) in listing.items()}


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


@contextmanager
def temporarily_tagged(engine: Engine, image: ImageInfo, other: ImageInfo) -> Iterator[None]:
    """Give an image a tag for the block, without which it cannot be read cheaply."""
    tag = f"{temporary_repository()}:{secrets.token_hex(8)}"
    engine.tag(image.id, tag)
    try:
        yield
    finally:
        with suppress(ImagebuildError):
            engine.tag(other.id, tag)  # removing an image's only tag would remove the image
            engine.remove_image(tag)


def exported_image(engine: Engine, image_id: str, site: Site) -> OciImage:
    """Return a local image as blobs. A diff id always gives the same blob."""
    image = cached_image(engine, image_id)
    return OciImage(image.config, tuple(store.as_gzip_blob(layer, site) for layer in image.layers))


def fetched_image(registry: Registry, remote: RemoteImage) -> CachedImage:
    """Copy an image of a registry into the cache, downloading only the missing layers."""
    layers = []
    for diff_id, blob in zip(remote.diff_ids, remote.manifest.json()["layers"], strict=True):
        if (layer := store.find_layer(diff_id)) is None:
            with store.scratch_folder() as scratch:
                file = registry.download(blob["digest"], partial(store.write_temporary, scratch))
                layer = _checked(_keep_file(file, diff_id, None), registry.reference.name)
                store.save_layer(layer)
        layers.append(layer)
    return CachedImage(registry.small_blob(remote.config_digest), tuple(layers))


def _checked(layer: store.CachedLayer, origin: str) -> store.CachedLayer:
    """Return a layer with its tar's size. Raises NetworkError unless it has its diff id."""
    tar = Hasher()
    with suppress(OSError, EOFError):
        for chunk in store.tar_chunks(layer, Site()):
            tar.add(chunk)
    if tar.digest != layer.diff_id:
        raise NetworkError(f"{origin} holds another layer than {layer.diff_id}.")
    return replace(layer, tar_size=tar.size)


def cached_image(engine: Engine, reference: str) -> CachedImage:
    """Copy a local image into the cache, asking the engine only for the missing layers."""
    image = _cached_image(engine, reference, may_save=True)
    assert image is not None
    return image


def cheaply_cached_image(engine: Engine, reference: str) -> CachedImage | None:
    """Do as `cached_image`, unless the engine would have to send every layer."""
    return _cached_image(engine, reference, may_save=False)


def _cached_image(engine: Engine, reference: str, *, may_save: bool) -> CachedImage | None:
    image = engine.find_image(reference)
    if image is None:
        raise InputError(f"The engine has no image {reference}.", "Build it, or pull it.")
    name = f"config-{hex_of(image.id)}"
    with named_lock(name):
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
            if not (taken or may_save):
                return None
            config, layers = taken or _read_by_save(engine, image, known)
            known |= layers
            store.put_record(name, config)
    return CachedImage(config, tuple(known[diff_id] for diff_id in image.diff_ids))


@dataclass(frozen=True)
class _Received:
    file: store.TemporaryFile
    tar_size: int | None = None  # known when we compressed it


def _read_by_push(engine: Engine, image: ImageInfo, known: _Layers) -> tuple[bytes, _Layers] | None:
    """Get the config and new layers by a push to ourselves. None if the engine cannot."""
    with loopback_registry() as registry:
        for layer in known.values():  # a push only asks whether we have them
            registry.offered[layer.digest] = Blob(layer.digest, layer.size, _nothing)
            registry.offered[layer.diff_id] = Blob(layer.diff_id, layer.tar_size or 1, _nothing)
        registry.offered |= {blob.digest: blob for blob in _noted_blobs(image.id).values()}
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
            if engine.has_containerd_store and image.id in recorded():  # a pull may skip blobs
                listed = zip(image.diff_ids, manifest["layers"], strict=True)
                _note_blobs(
                    image.id,
                    {k: Blob(v["digest"], v["size"], _nothing, v["mediaType"]) for k, v in listed},
                )
            return config, _keep_new(image, known, names, taken)
        except (KeyError, ValueError):
            return None


def _read_by_save(engine: Engine, image: ImageInfo, known: _Layers) -> tuple[bytes, _Layers]:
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
    image: ImageInfo, known: _Layers, names: Sequence[str], taken: Mapping[str, _Received]
) -> _Layers:
    new = {}
    for diff_id, name in dict(zip(image.diff_ids, names, strict=True)).items():
        if diff_id not in known:
            new[diff_id] = _keep_file(taken[name].file, diff_id, taken[name].tar_size)
            store.save_layer(new[diff_id])
    return new


def _keep_file(file: store.TemporaryFile, diff_id: str, tar_size: int | None) -> store.CachedLayer:
    with file.path.open("rb") as stream:
        media_type = _COMPRESSIONS.get(stream.read(3), store.TAR_TYPE)
    store.keep(file)
    return store.CachedLayer.of_file(file, diff_id, tar_size, media_type)


def _nothing() -> Iterator[bytes]:
    return iter(())
