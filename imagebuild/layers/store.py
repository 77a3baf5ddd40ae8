"""The layer cache. Each file in it is named by its digest, and checked before use."""

import hashlib
import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Final, Self

from filelock import FileLock

from imagebuild.layers.streams import (
    Hasher,
    coalesced,
    file_chunks,
    hex_of,
    inflated,
    read_exactly,
    zstd_compressed,
)
from imagebuild.model.locked import LockedFile
from imagebuild.registry.manifests import LAYER_TYPE, ZSTD_TYPE, Blob
from imagebuild.site.files import cache_folder, write_atomically
from imagebuild.site.settings import Site
from imagebuild.sources.downloads import fetch_file

FORMAT: Final = 1  # also changes when the same wheels would give other bytes
_DIGEST: Final = re.compile(r"sha256:[0-9a-f]{64}")
TAR_TYPE: Final = "application/vnd.oci.image.layer.v1.tar"

# A file's position, an offset and a length. File 0 is the layer's own, and the wheels follow.
Piece = Sequence[int]


@dataclass(frozen=True)
class TemporaryFile:
    """A file in a scratch folder, which goes away with that unless it is kept."""

    path: Path
    digest: str
    size: int


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a temporary folder on the cache's file system."""
    with tempfile.TemporaryDirectory(dir=cache_folder("layers"), prefix=".imagebuild-") as name:
        yield Path(name)


def write_temporary(scratch: Path, chunks: Iterable[bytes]) -> TemporaryFile:
    """Write chunks to a new file in a scratch folder, hashing them on the way."""
    hasher = Hasher()
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as stream:
        stream.writelines(hasher.passing(chunks))
    return TemporaryFile(Path(stream.name), hasher.digest, hasher.size)


def keep(file: TemporaryFile) -> None:
    """Move a temporary file into the cache, under its digest."""
    file.path.chmod(0o644)
    file.path.replace(path_of(file.digest))


def path_of(digest: str) -> Path:
    """Return where the cache keeps the file with this digest."""
    return _folder("data") / hex_of(digest)


def holds(digest: str) -> bool:
    """Return True if the cache has this file, and it is neither truncated nor corrupt."""
    if not _DIGEST.fullmatch(digest):
        return False
    try:
        with path_of(digest).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == hex_of(digest)
    except FileNotFoundError:
        return False


def put_record(name: str, data: bytes) -> None:
    """Store a small document under a name."""
    with scratch_folder() as scratch:
        file = write_temporary(scratch, [data])
        keep(file)
    write_atomically(_folder("names") / name, file.digest)


def get_record(name: str) -> bytes | None:
    """Return the document stored under a name, unless it is missing or damaged."""
    try:
        digest = (_folder("names") / name).read_text(errors="replace")
    except FileNotFoundError:
        return None
    return path_of(digest).read_bytes() if holds(digest) else None


def lock_file(name: str) -> Path:
    """Return the path of the lock for work on the thing with this name."""
    return _folder("locks") / name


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


def as_tar_blob(layer: CachedLayer, site: Site) -> Blob:
    """Return the layer uncompressed if possible: isal inflates far faster than an engine."""
    blob = as_blob(layer, site)
    if layer.tar_size is None:
        return blob
    return Blob(layer.diff_id, layer.tar_size, lambda: inflated(blob.read()), TAR_TYPE)


def as_zstd_blob(layer: CachedLayer, site: Site) -> Blob:
    """Return the layer in zstd, with the same diff id. It is compressed once, and kept."""
    if layer.media_type == ZSTD_TYPE:
        return as_blob(layer, site)
    name = f"zstd-{hex_of(layer.diff_id)}"
    with FileLock(lock_file(name)):
        digest = (get_record(name) or b"").decode()
        if not holds(digest):
            chunks = as_blob(layer, site).read()
            with scratch_folder() as scratch:
                tar = chunks if layer.media_type == TAR_TYPE else inflated(chunks)
                keep(file := write_temporary(scratch, zstd_compressed(tar)))
            put_record(name, (digest := file.digest).encode())
    path = path_of(digest)
    return Blob(digest, path.stat().st_size, lambda: file_chunks(path), ZSTD_TYPE)


def read_pieces(pieces: Sequence[Piece], files: Sequence[Path]) -> Iterator[bytes]:
    """Yield the given ranges of the files, in order."""
    with ExitStack() as opened:
        streams = [opened.enter_context(file.open("rb")) for file in files]

        def read() -> Iterator[bytes]:
            for position, offset, length in pieces:
                streams[position].seek(offset)
                yield from read_exactly(length, streams[position])

        yield from coalesced(read())
