"""The layer cache. Each file in it is named by its digest, and checked before use."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Final, Self

from imagebuild.layers.streams import (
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
from imagebuild.model.locked import LockedFile
from imagebuild.registry.manifests import LAYER_TYPE, ZSTD_TYPE, Blob
from imagebuild.registry.reference import DIGEST
from imagebuild.site import files
from imagebuild.site.files import cache_folder, file_digest, write_atomically
from imagebuild.site.locks import named_lock
from imagebuild.site.settings import Site
from imagebuild.sources.downloads import fetch_file

FORMAT: Final = 1  # also changes when the same wheels would give other bytes
TAR_TYPE: Final = "application/vnd.oci.image.layer.v1.tar"

# A file's position, an offset and a length. File 0 is the layer's own, and the wheels follow.
Piece = Sequence[int]


@dataclass(frozen=True)
class TemporaryFile:
    """A file in a scratch folder, which goes away with that unless it is kept."""

    path: Path
    digest: str
    size: int


def scratch_folder() -> AbstractContextManager[Path]:
    """Make a temporary folder on the cache's file system."""
    return files.scratch_folder(cache_folder("layers"))


def write_temporary(scratch: Path, chunks: Iterable[bytes]) -> TemporaryFile:
    """Write chunks to a new file in a scratch folder, hashing them on the way."""
    hasher = Hasher()
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as stream:
        stream.writelines(hasher.passing(chunks))
    return TemporaryFile(Path(stream.name), hasher.digest, hasher.size)


def keep(file: TemporaryFile, name: str | None = None) -> None:
    """Move a temporary file into the cache, under its digest and perhaps a name."""
    file.path.chmod(0o644)
    file_digest(file.path.replace(path_of(file.digest)), known=hex_of(file.digest))
    if name:
        write_atomically(_folder("names") / name, file.digest)


def path_of(digest: str) -> Path:
    """Return where the cache keeps the file with this digest."""
    return _folder("data") / hex_of(digest)


def holds(digest: str) -> bool:
    """Return True if the cache has this file, and it is neither truncated nor corrupt."""
    path = path_of(digest)
    return bool(DIGEST.fullmatch(digest)) and path.exists() and file_digest(path) == hex_of(digest)


def put_record(name: str, data: bytes) -> None:
    """Store a small document under a name."""
    with scratch_folder() as scratch:
        keep(write_temporary(scratch, [data]), name)


def get_record(name: str) -> bytes | None:
    """Return the document stored under a name, unless it is missing or damaged."""
    path = find_file(name)
    return path.read_bytes() if path else None


def find_file(name: str) -> Path | None:
    """Return the file stored under a name, unless it is missing or damaged."""
    digest = _digest_named(name)
    return path_of(digest) if holds(digest) else None


def remove_file(name: str) -> None:
    """Remove the file stored under a name, if there is one."""
    if DIGEST.fullmatch(digest := _digest_named(name)):
        path_of(digest).unlink(missing_ok=True)


def _digest_named(name: str) -> str:
    try:
        return (_folder("names") / name).read_text(errors="replace")
    except FileNotFoundError:
        return ""


def key_of(kind: str, *inputs: object) -> str:
    """Return a name for something of that kind, which depends on nothing but these inputs."""
    return f"{kind}-{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()}"


def _folder(name: str) -> Path:
    return cache_folder("layers", f"v{FORMAT}", name)


@dataclass(frozen=True)
class CachedLayer:
    """A layer in the cache: a file of its own and, if it was spliced, ranges of cached wheels."""

    diff_id: str
    digest: str
    size: int
    own_file: str  # its digest in the store
    pieces: Sequence[Piece] = field(repr=False)
    wheels: tuple[LockedFile, ...] = ()
    tar_size: int | None = None  # not known for a layer that an engine compressed
    media_type: str = LAYER_TYPE

    @classmethod
    def of_file(cls, file: TemporaryFile, diff_id: str, size: int | None, kind: str) -> Self:
        """Describe a layer that is one whole file, given its size as a tar and its media type."""
        whole = [(0, 0, file.size)]
        return cls(diff_id, file.digest, file.size, file.digest, whole, (), size, kind)


def save_layer(layer: CachedLayer, *other_names: str) -> None:
    """Record a layer under its diff id, and under any other names."""
    # `asdict` would copy each of some 30,000 pieces.
    record = json.dumps(vars(layer), default=asdict).encode()
    for name in (hex_of(layer.diff_id), *other_names):
        put_record(name, record)


def find_layer(name: str) -> CachedLayer | None:
    """Return the layer with this diff id or name. A damaged layer counts as missing."""
    record = get_record(hex_of(name))
    if record is None:
        return None
    values = json.loads(record)
    values["wheels"] = tuple(LockedFile(**wheel) for wheel in values["wheels"])
    layer = CachedLayer(**values)
    return layer if holds(layer.own_file) else None


def as_blob(layer: CachedLayer, site: Site) -> Blob:
    """Return the layer's compressed bytes as a blob, which fetches missing wheels when read."""

    def read() -> Iterator[bytes]:
        wheels = [fetch_file(wheel, site) for wheel in layer.wheels]
        yield from read_pieces(layer.pieces, [path_of(layer.own_file), *wheels])

    return Blob(layer.digest, layer.size, read, layer.media_type)


def as_gzip_blob(layer: CachedLayer, site: Site) -> Blob:
    """Return the layer in gzip. One that was read from an engine may have come in another form."""
    is_gzip = layer.media_type == LAYER_TYPE
    return as_blob(layer if is_gzip else keep_tar(tar_chunks(layer, site)), site)


def as_tar_blob(layer: CachedLayer, site: Site) -> Blob:
    """Return the layer uncompressed if possible: isal inflates far faster than an engine."""
    if layer.tar_size is None:
        return as_blob(layer, site)
    return Blob(layer.diff_id, layer.tar_size, lambda: tar_chunks(layer, site), TAR_TYPE)


def as_zstd_blob(layer: CachedLayer, site: Site, effort: Effort = Effort.SMALL) -> Blob:
    """Return the layer in zstd, with the same diff id. It is compressed once, and kept."""
    if layer.media_type == ZSTD_TYPE:
        return as_blob(layer, site)
    name = zstd_name(layer.diff_id, effort)
    with named_lock(name):
        if (path := find_file(name)) is None:
            with scratch_folder() as scratch:
                file = write_temporary(scratch, zstd_compressed(tar_chunks(layer, site), effort))
                keep(file, name)
            path = path_of(file.digest)
    return Blob(f"sha256:{path.name}", path.stat().st_size, lambda: file_chunks(path), ZSTD_TYPE)


def zstd_name(diff_id: str, effort: Effort) -> str:
    """Return the name under which a layer's zstd is kept."""
    return f"{effort}-of-{hex_of(diff_id)}"


def tar_chunks(layer: CachedLayer, site: Site) -> Iterator[bytes]:
    """Yield the layer as a plain tar, however the cache holds it."""
    chunks = as_blob(layer, site).read()
    if layer.media_type == ZSTD_TYPE:
        return zstd_inflated(chunks)
    return chunks if layer.media_type == TAR_TYPE else inflated(chunks)


def keep_tar(chunks: Iterable[bytes], *names: str) -> CachedLayer:
    """Compress a tar file, and record it as a layer under its diff id and any other names."""
    tar = Hasher()
    with scratch_folder() as scratch:
        keep(file := write_temporary(scratch, compressed(tar.passing(coalesced(chunks)))))
    layer = CachedLayer.of_file(file, tar.digest, tar.size, LAYER_TYPE)
    save_layer(layer, *names)
    return layer


def read_pieces(pieces: Sequence[Piece], paths: Sequence[Path]) -> Iterator[bytes]:
    """Yield the given ranges of the files, in order."""
    with ExitStack() as opened:
        streams = [opened.enter_context(path.open("rb")) for path in paths]

        def read() -> Iterator[bytes]:
            for position, offset, length in pieces:
                streams[position].seek(offset)
                yield from read_exactly(length, streams[position])

        yield from coalesced(read())
