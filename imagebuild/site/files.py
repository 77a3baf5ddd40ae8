"""Reading users' text files, writing files atomically, and where the cache is."""

import codecs
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Final

from imagebuild.model.errors import InputError
from imagebuild.model.sizes import MIB, human_size

SIZE_LIMIT: Final = 4 * MIB
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What Windows editors write in China, then in the West. Latin-1 reads any bytes at all.
_UNMARKED = ("utf-8", "gb18030", "cp1252", "latin-1")


def cache_folder(*parts: str) -> Path:
    """A folder of ours under `XDG_CACHE_HOME`, made if it is missing."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = root.absolute().joinpath("imagebuild", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def atomic_writer(path: Path, *, executable: bool = False) -> Iterator[BinaryIO]:
    """A stream that becomes `path` if the block ends well, and leaves no trace if it does not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".imagebuild-", suffix=".tmp")
    temporary = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            yield stream
        temporary.chmod(0o755 if executable else 0o644)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: str | bytes, *, executable: bool = False) -> None:
    with atomic_writer(path, executable=executable) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a file's first bytes give away, by a BOM or by UTF-16's zero bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    if odd.count(0) > len(odd) / 3 + even.count(0):
        return "utf-16-le"
    if even.count(0) > len(even) / 3 + odd.count(0):
        return "utf-16-be"
    return None


def decode_unmarked(data: bytes) -> str:
    for encoding in _UNMARKED[:-1]:
        try:
            return data.decode(encoding)
        except UnicodeDecodeError:
            continue
    return data.decode(_UNMARKED[-1])


def decode(data: bytes) -> str:
    """The text, with `\\n` for each line ending. ValueError if the bytes are not text."""
    encoding = marked_encoding(data)
    try:
        text = data.decode(encoding) if encoding else decode_unmarked(data)
    except UnicodeDecodeError:
        raise ValueError(f"it starts as {encoding}, but is cut short or damaged") from None
    if "\0" in text:
        raise ValueError("it is not a text file")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = SIZE_LIMIT) -> str:
    """A user's file as text. InputError if it is missing, too large or not text."""
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its owner."
        ) from error
    if len(data) > limit:
        raise InputError(
            f"{path} is larger than the limit of {human_size(limit)}.",
            "Check that it is the file you meant.",
        )
    try:
        return decode(data)
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}.", "Save it as UTF-8 text.") from error
