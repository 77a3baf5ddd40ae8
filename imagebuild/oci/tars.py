"""Writes tar entries that hold nothing of the host: no clock, user name or folder order."""

import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from imagebuild.oci.streams import file_chunks

END: Final = bytes(2 * tarfile.BLOCKSIZE)
PLAIN_MODE: Final = 0o644
EXECUTABLE_MODE: Final = 0o755
MTIME: Final = 946_684_800  # the year 2000: tools that zip installed files refuse one before 1980


@dataclass(frozen=True)
class Entry:
    """A file, a folder or a link, as a layer is to hold it."""

    path: str  # from the root, with no slash at either end
    kind: bytes  # as `tarfile` names it
    mode: int
    uid: int = 0
    gid: int = 0
    size: int = 0
    target: str = ""  # of a symbolic link
    content: Callable[[], Iterable[bytes]] = field(default=tuple, compare=False)
    shared_as: str = ""  # equal among the names of one file, if it has several
    attributes: tuple[tuple[str, str], ...] = ()  # extended ones, as PAX headers

    @property
    def is_folder(self) -> bool:
        """Whether it is a folder."""
        return self.kind == tarfile.DIRTYPE


def tar_of(entries: Iterable[Entry]) -> Iterator[bytes]:
    """Yield a whole tar file of the entries, in their order."""
    first_names: dict[str, str] = {}
    for entry in entries:
        header = tarfile.TarInfo(entry.path)
        header.mode, header.uid, header.gid = entry.mode, entry.uid, entry.gid
        header.mtime, header.pax_headers = MTIME, dict(entry.attributes)
        if entry.shared_as in first_names:
            header.type, header.linkname = tarfile.LNKTYPE, first_names[entry.shared_as]
            yield _as_bytes(header)
            continue
        if entry.shared_as:
            first_names[entry.shared_as] = entry.path
        header.type, header.size, header.linkname = entry.kind, entry.size, entry.target
        yield _as_bytes(header)
        yield from entry.content()
        yield padding(entry.size)
    yield END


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
    entry.mtime = MTIME
    return _as_bytes(entry)


def _as_bytes(header: tarfile.TarInfo) -> bytes:
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
