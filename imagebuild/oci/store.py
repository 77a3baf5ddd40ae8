"""The store of layers and small records. Each file is named by its digest, and checked before use.

A file's modification time says when it was last used, so that the least used can be dropped.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Final

from imagebuild.model.locked import LockedFile
from imagebuild.oci.image import TAR_TYPE, Image, StoredLayer
from imagebuild.oci.manifests import LAYER_TYPE, ZSTD_TYPE, Blob, OciImage
from imagebuild.oci.reference import DIGEST
from imagebuild.oci.streams import (
    Effort,
    Hasher,
    coalesced,
    compressed,
    file_chunks,
    hex_of,
    inflated,
    read_exactly,
    zstd_compressed,
    zstd_inflated,
)
from imagebuild.util.files import cache_folder, file_digest, scratch_folder, write_atomically
from imagebuild.util.locks import named_lock

FORMAT: Final = 1  # also changes when the same wheels would give other bytes
_COMPRESSIONS: Final = {b"\x1f\x8b\x08": LAYER_TYPE, b"\x28\xb5\x2f": ZSTD_TYPE}


@dataclass(frozen=True)
class TemporaryFile:
    """A file in a scratch folder, which goes away with that unless it is kept."""

    path: Path
    digest: str
    size: int


def write_temporary(scratch: Path, chunks: Iterable[bytes]) -> TemporaryFile:
    """Write chunks to a new file in a scratch folder, hashing them on the way."""
    hasher = Hasher()
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as stream:
        stream.writelines(hasher.passing(chunks))
    return TemporaryFile(Path(stream.name), hasher.digest, hasher.size)


def key_of(kind: str, *inputs: object) -> str:
    """Return a name for something of that kind, which depends on nothing but these inputs."""
    text = json.dumps(inputs, sort_keys=True)
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()}"


def zstd_name(diff_id: str, effort: Effort) -> str:
    """Return the name under which a layer's zstd is kept."""
    return f"{effort}-of-{hex_of(diff_id)}"


class Store:
    """The store in the user's cache. Any number of threads and runs may share it.

    A spliced layer refers to ranges of wheels, so `fetch_wheel` must give the path of one.
    """

    def __init__(self, fetch_wheel: Callable[[LockedFile], Path]) -> None:
        self._fetch_wheel = fetch_wheel
        self._root = cache_folder("layers")

    def folder(self, name: str) -> Path:
        """Return a folder of the store, and create it if it is missing."""
        folder = self._root / f"v{FORMAT}" / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def scratch(self) -> AbstractContextManager[Path]:
        """Make a temporary folder on the store's file system."""
        self._root.mkdir(parents=True, exist_ok=True)
        return scratch_folder(self._root)

    def keep(self, file: TemporaryFile, name: str | None = None) -> None:
        """Move a temporary file into the store, under its digest and perhaps a name."""
        file.path.chmod(0o644)
        file_digest(file.path.replace(self.path_of(file.digest)), known=hex_of(file.digest))
        if name:
            write_atomically(self.folder("names") / name, file.digest)

    def path_of(self, digest: str) -> Path:
        """Return where the store keeps the file with this digest."""
        return self.folder("data") / hex_of(digest)

    def holds(self, digest: str) -> bool:
        """Return True if the store has this file, and it is neither truncated nor corrupt."""
        if not DIGEST.fullmatch(digest):
            return False
        path = self.path_of(digest)
        return path.exists() and file_digest(path) == hex_of(digest)

    def put_record(self, name: str, data: bytes) -> None:
        """Store a small document under a name."""
        with self.scratch() as scratch:
            self.keep(write_temporary(scratch, [data]), name)

    def get_record(self, name: str) -> bytes | None:
        """Return the document stored under a name, unless it is missing or damaged."""
        path = self.find_file(name)
        return path.read_bytes() if path else None

    def find_file(self, name: str) -> Path | None:
        """Return the file stored under a name, unless it is missing or damaged."""
        digest = self._digest_named(name)
        if not self.holds(digest):
            return None
        with suppress(OSError):
            os.utime(self.folder("names") / name)
        return self.path_of(digest)

    def remove_file(self, name: str) -> None:
        """Remove the file stored under a name, if there is one."""
        digest = self._digest_named(name)
        if DIGEST.fullmatch(digest):
            self.path_of(digest).unlink(missing_ok=True)

    def _digest_named(self, name: str) -> str:
        try:
            return (self.folder("names") / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def save_layer(self, layer: StoredLayer, *other_names: str) -> None:
        """Record a layer under its diff id, and under any other names."""
        # `asdict` would copy each of some 30,000 pieces.
        record = json.dumps(vars(layer), default=asdict).encode()
        for name in (hex_of(layer.diff_id), *other_names):
            self.put_record(name, record)

    def find_layer(self, name: str) -> StoredLayer | None:
        """Return the layer with this diff id or name. A damaged layer counts as missing."""
        record = self.get_record(hex_of(name))
        if record is None:
            return None
        values = json.loads(record)
        values["wheels"] = tuple(LockedFile(**wheel) for wheel in values["wheels"])
        layer = StoredLayer(**values)
        return layer if self.holds(layer.own_file) else None

    def has_layer(self, diff_id: str) -> bool:
        """Return True if a layer has been recorded. It may still prove to be damaged."""
        return bool(self._digest_named(hex_of(diff_id)))

    def keep_tar(self, chunks: Iterable[bytes], *names: str) -> StoredLayer:
        """Compress a tar file, and record it as a layer under its diff id and any other names."""
        tar = Hasher()
        with self.scratch() as scratch:
            file = write_temporary(scratch, compressed(tar.passing(coalesced(chunks))))
            return self.keep_layer(file, tar.digest, tar.size, *names)

    def keep_layer(
        self, file: TemporaryFile, diff_id: str, tar_size: int | None, *names: str
    ) -> StoredLayer:
        """Record a file in gzip, zstd or plain tar as the layer with this diff id."""
        media_type = media_type_of(file.path)
        self.keep(file)
        whole = [(0, 0, file.size)]
        layer = StoredLayer(
            diff_id, file.digest, file.size, file.digest, whole, (), tar_size, media_type
        )
        self.save_layer(layer, *names)
        return layer

    def save_image(self, image: Image, name: str) -> None:
        """Record an image, whose layers are in the store, under a name."""
        self.put_record(name, image.config)

    def find_image(self, name: str) -> Image | None:
        """Return the image recorded under a name, unless any part of it is missing or damaged."""
        config = self.get_record(name)
        if config is None:
            return None
        layers = []
        for diff_id in json.loads(config)["rootfs"]["diff_ids"]:
            layer = self.find_layer(diff_id)
            if layer is None:
                return None
            layers.append(layer)
        return Image(config, tuple(layers))

    def blob(self, layer: StoredLayer) -> Blob:
        """Return the layer's stored bytes as a blob, which fetches missing wheels when read."""

        def read() -> Iterator[bytes]:
            wheels = [self._fetch_wheel(wheel) for wheel in layer.wheels]
            yield from read_pieces(layer.pieces, [self.path_of(layer.own_file), *wheels])

        return Blob(layer.digest, layer.size, read, layer.media_type)

    def gzip_blob(self, layer: StoredLayer) -> Blob:
        """Return the layer in gzip. One from an engine or a registry may have another form."""
        if layer.media_type != LAYER_TYPE:
            layer = self.keep_tar(self.tar_chunks(layer))
        return self.blob(layer)

    def tar_blob(self, layer: StoredLayer) -> Blob:
        """Return the layer uncompressed if possible: isal inflates far faster than an engine."""
        if layer.tar_size is None:
            return self.blob(layer)
        return Blob(layer.diff_id, layer.tar_size, lambda: self.tar_chunks(layer), TAR_TYPE)

    def zstd_blob(self, layer: StoredLayer, effort: Effort = Effort.SMALL) -> Blob:
        """Return the layer in zstd, with the same diff id. It is compressed once, and kept."""
        if layer.media_type == ZSTD_TYPE:
            return self.blob(layer)
        name = zstd_name(layer.diff_id, effort)
        with named_lock(name):
            path = self.find_file(name)
            if path is None:
                with self.scratch() as scratch:
                    chunks = zstd_compressed(self.tar_chunks(layer), effort)
                    file = write_temporary(scratch, chunks)
                    self.keep(file, name)
                path = self.path_of(file.digest)
        size = path.stat().st_size
        return Blob(f"sha256:{path.name}", size, lambda: file_chunks(path), ZSTD_TYPE)

    def tar_chunks(self, layer: StoredLayer) -> Iterator[bytes]:
        """Yield the layer as a plain tar, however the store holds it."""
        return unpacked(self.blob(layer).read(), layer.media_type)

    def in_gzip(self, image: Image) -> OciImage:
        """Return an image as blobs that every engine reads. A diff id always gives the same one."""
        return OciImage(image.config, tuple(self.gzip_blob(layer) for layer in image.layers))


def offline_store() -> Store:
    """Return the store for a caller that reads no layer, and so needs no wheel fetched."""
    return Store(lambda wheel: Path(wheel.filename))


def media_type_of(path: Path) -> str:
    """Return the media type of a layer's file, which its first bytes tell."""
    with path.open("rb") as stream:
        return _COMPRESSIONS.get(stream.read(3), TAR_TYPE)


def unpacked(chunks: Iterator[bytes], media_type: str) -> Iterator[bytes]:
    """Yield a layer of this media type as a plain tar."""
    if media_type == ZSTD_TYPE:
        return zstd_inflated(chunks)
    if media_type == TAR_TYPE:
        return chunks
    return inflated(chunks)


def read_pieces(pieces: Sequence[Sequence[int]], paths: Sequence[Path]) -> Iterator[bytes]:
    """Yield the given ranges of the files, in order."""
    with ExitStack() as opened:
        streams = [opened.enter_context(path.open("rb")) for path in paths]

        def read() -> Iterator[bytes]:
            for position, offset, length in pieces:
                streams[position].seek(offset)
                yield from read_exactly(length, streams[position])

        yield from coalesced(read())
