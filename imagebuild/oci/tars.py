"""Writes tar entries that hold nothing of the host: no owner, clock or folder order."""

import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Final

from imagebuild.oci.streams import file_chunks

END: Final = bytes(2 * tarfile.BLOCKSIZE)
PLAIN_MODE: Final = 0o644
EXECUTABLE_MODE: Final = 0o755
_MTIME: Final = 946_684_800  # the year 2000: tools that zip installed files refuse one before 1980


def file_header(path: str, size: int, mode: int = PLAIN_MODE) -> bytes:
    """Return the header of a file's entry."""
    return _header(path, tarfile.REGTYPE, mode, size=size)


def folder_header(path: str) -> bytes:
    """Return the entry of a folder."""
    return _header(path, tarfile.DIRTYPE, EXECUTABLE_MODE)


def padding(size: int) -> bytes:
    """Return the zeros that fill the last block of a file of this size."""
    return bytes(-size % tarfile.BLOCKSIZE)


def file_entry(
    path: str, size: int, content: Iterable[bytes], mode: int = PLAIN_MODE
) -> Iterator[bytes]:
    """Yield a file's whole entry."""
    yield file_header(path, size, mode)
    yield from content
    yield padding(size)


def link_header(path: str, target: str) -> bytes:
    """Return the entry of a symbolic link."""
    return _header(path, tarfile.SYMTYPE, 0o777, target=target)


def with_folders(entries: Iterable[tuple[str, Iterable[bytes]]], top: str = "") -> Iterator[bytes]:
    """Yield each path's entry, after those of its folders below `top`. No path comes twice."""
    written = {top}
    for path, entry in entries:
        for folder in reversed(PurePosixPath(path).parents[:-1]):
            if (name := str(folder)) not in written and not f"{top}/".startswith(f"{name}/"):
                written.add(name)
                yield folder_header(name)
        if path not in written:
            written.add(path)
            yield from entry


def tree_tar(root: Path) -> Iterator[bytes]:
    """Yield a whole tar file of what is under `root`. Files keep their modes."""
    yield from _tree_entries(root, root)
    yield END


def _tree_entries(folder: Path, root: Path) -> Iterator[bytes]:
    for path in sorted(folder.iterdir()):
        name = path.relative_to(root).as_posix()
        if path.is_symlink():
            yield link_header(name, os.readlink(path))  # noqa: PTH115 (a Path would tidy it)
        elif path.is_dir():
            yield folder_header(name)
            yield from _tree_entries(path, root)
        else:
            status = path.stat()
            yield from file_entry(name, status.st_size, file_chunks(path), status.st_mode & 0o777)


def _header(path: str, kind: bytes, mode: int, size: int = 0, target: str = "") -> bytes:
    entry = tarfile.TarInfo(path)
    entry.type, entry.mode, entry.size, entry.linkname = kind, mode, size, target
    entry.mtime = _MTIME
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
