"""Streams of bytes in chunks of bounded size, so that memory does not grow with a layer."""

import hashlib
import io
from collections.abc import Iterable, Iterator
from enum import StrEnum
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Final

from isal import igzip, isal_zlib

from imagebuild.model.sizes import MIB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from zstandard import ZstdCompressor

CHUNK: Final = MIB
# What unpacking a damaged stream raises. isal's stubs mistype its error.
FAULTS_OF_A_STREAM: Final[tuple[Any, ...]] = (EOFError, igzip.BadGzipFile, isal_zlib.error)
_GZIP_WINDOW: Final = 31
_FRAME_LOG: Final = 26  # 64 MiB. Twice that saves 1% more, and engines unpack it more slowly


class Effort(StrEnum):
    """What a layer is put in zstd for."""

    SMALL = "zstd"  # to be published
    QUICK = "quick-zstd"  # to be handed to containerd, which inflates gzip slowly


_ZSTD_SETTINGS: Final[dict[Effort, tuple[int, dict[str, Any]]]] = {
    # GPU libraries repeat themselves from far apart.
    Effort.SMALL: (3, {"window_log": _FRAME_LOG, "enable_ldm": True}),
    Effort.QUICK: (-5, {}),
}


class Hasher:
    """Counts and hashes the bytes that it is given."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        self.size = 0

    @property
    def digest(self) -> str:
        """The digest so far, as `sha256:HEX`."""
        return f"sha256:{self._hash.hexdigest()}"

    def add(self, chunk: bytes) -> None:
        """Count and hash one chunk."""
        self._hash.update(chunk)
        self.size += len(chunk)

    def passing(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the same chunks, counting and hashing each."""
        for chunk in chunks:
            self.add(chunk)
            yield chunk


def hex_of(digest: str) -> str:
    """Return a digest without its `sha256:` prefix."""
    return digest.removeprefix("sha256:")


def chunks_of(stream: IO[bytes] | io.BufferedIOBase, size: int = CHUNK) -> Iterator[bytes]:
    """Yield the rest of a stream in chunks."""
    return iter(lambda: stream.read(size), b"")


def file_chunks(path: Path) -> Iterator[bytes]:
    """Yield a file's content in chunks."""
    with path.open("rb") as stream:
        yield from chunks_of(stream)


def read_exactly(size: int, stream: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    """Yield the next `size` bytes of a stream. Raises EOFError if it has fewer."""
    while size > 0:
        chunk = stream.read(min(size, CHUNK))
        if not chunk:
            raise EOFError(f"the data ends {size} bytes early")
        size -= len(chunk)
        yield chunk


def coalesced(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the same bytes with small chunks joined. None is empty, which would end HTTP."""
    waiting: list[bytes] = []
    size = 0
    for chunk in chunks:
        waiting.append(chunk)
        size += len(chunk)
        if size >= CHUNK:
            yield b"".join(waiting)
            waiting, size = [], 0
    if size:
        yield b"".join(waiting)


def compressed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks as one gzip stream."""
    compressor = isal_zlib.compressobj(isal_zlib.ISAL_DEFAULT_COMPRESSION, wbits=_GZIP_WINDOW)
    for chunk in chunks:
        yield compressor.compress(chunk)
    yield compressor.flush()


def zstd_compressed(chunks: Iterable[bytes], effort: Effort = Effort.SMALL) -> Iterator[bytes]:
    """Yield the chunks in zstd, whose bytes do not depend on how they were cut."""
    compressor, stream = zstd_compressor(effort), as_stream(chunks)
    if effort is Effort.QUICK:
        return compressor.read_to_iter(stream, read_size=CHUNK, write_size=CHUNK)
    # No frame outgrows its window: past that, Docker copies the whole window for every MiB.
    return map(compressor.compress, chunks_of(stream, 2**_FRAME_LOG))


def zstd_compressor(effort: Effort) -> "ZstdCompressor":
    """Return a compressor with the settings for that effort."""
    import zstandard  # many builds never need it

    level, settings = _ZSTD_SETTINGS[effort]
    options = zstandard.ZstdCompressionParameters.from_level(level, **settings)
    return zstandard.ZstdCompressor(compression_params=options)


def inflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the content of a gzip stream, however many members it has."""
    with igzip.GzipFile(fileobj=as_stream(chunks), mode="rb") as stream:  # type: ignore[no-untyped-call]
        yield from chunks_of(stream)


def zstd_inflated(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the content of a zstd stream."""
    import zstandard

    reader = zstandard.ZstdDecompressor().stream_reader(as_stream(chunks), read_across_frames=True)
    try:
        yield from chunks_of(reader)
    except zstandard.ZstdError as error:
        raise EOFError(str(error)) from error


def as_stream(chunks: Iterable[bytes]) -> IO[bytes]:
    """Wrap chunks in a readable file object."""
    return io.BufferedReader(_ChunkReader(chunks))


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        target = memoryview(buffer)
        rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(target), len(rest))
        target[:size], self._rest = rest[:size], rest[size:]
        return size
