"""Copies an image out of an engine, by reading what `docker save` would write as a stream."""

import json
import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

from imagebuild.engine.client import Engine
from imagebuild.model.errors import EngineError
from imagebuild.oci.image import Image, ImageInfo, StoredLayer
from imagebuild.oci.store import Store, TemporaryFile, media_type_of, unpacked, write_temporary
from imagebuild.oci.streams import (
    CHUNK,
    Hasher,
    as_stream,
    chunks_of,
    compressed,
    file_chunks,
    hex_of,
)


@dataclass(frozen=True)
class _Received:
    file: TemporaryFile
    tar_size: int | None = None  # known when we compressed it


def save_to_store(engine: Engine, image: ImageInfo, store: Store) -> Image:
    """Return an engine's image, after putting the layers that the store lacks in it."""
    layers: dict[str, StoredLayer] = {}
    known = set()
    for diff_id in image.diff_ids:
        if layer := store.find_layer(diff_id):
            layers[diff_id] = layer
            known |= {hex_of(diff_id), hex_of(layer.digest)}
    with store.scratch() as scratch:
        with engine.saved_image(image) as chunks:
            files = _read_archive(as_stream(chunks), known, scratch)
        try:
            manifest = json.loads(files["manifest.json"].file.path.read_bytes())[0]
            config = files[manifest["Config"]].file.path.read_bytes()
            for diff_id, name in zip(image.diff_ids, manifest["Layers"], strict=True):
                if diff_id not in layers:
                    received = files[name]
                    tar_size = received.tar_size or _unpacked_size(received.file.path)
                    layers[diff_id] = store.keep_layer(received.file, diff_id, tar_size)
        except (LookupError, TypeError, ValueError) as error:
            raise EngineError(
                f"The engine gave an incomplete copy of the image {image.id}.",
                "Build or pull the image again.",
            ) from error
    return Image(config, tuple(layers[diff_id] for diff_id in image.diff_ids))


def _unpacked_size(path: Path) -> int:
    return sum(map(len, unpacked(file_chunks(path), media_type_of(path))))


def _read_archive(stream: IO[bytes], known: set[str], scratch: Path) -> dict[str, _Received]:
    """Keep an archive's files, less the layers whose digests are known, by their paths."""
    files, links = {}, {}
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK) as archive:
        for entry in archive:
            folder, name = posixpath.split(entry.name)
            if entry.issym():  # a layer that the image has twice
                links[entry.name] = posixpath.normpath(posixpath.join(folder, entry.linkname))
            elif entry.isfile() and name.removesuffix(".tar") not in known:
                content = archive.extractfile(entry)
                assert content is not None
                files[entry.name] = _receive(chunks_of(content), known, scratch)
    for name, target in links.items():
        if target in files:
            files[name] = files[target]
    return files


def _receive(chunks: Iterator[bytes], known: set[str], scratch: Path) -> _Received:
    """Keep one file, compressed if it is a plain tar. The listing that would tell comes last."""
    head = next(chunks, b"")
    is_tar = head[257:262] == b"ustar" or head.startswith(bytes(tarfile.BLOCKSIZE))
    if not is_tar:
        return _Received(write_temporary(scratch, chain([head], chunks)))
    tar = Hasher()
    file = write_temporary(scratch, compressed(tar.passing(chain([head], chunks))))
    if hex_of(tar.digest) in known:  # Docker 20.10 does not name a layer by its digest
        file.path.unlink()
    return _Received(file, tar.size)
