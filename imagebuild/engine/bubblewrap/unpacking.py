"""Writes a layer's tar out as a folder that overlayfs takes, while the tar is still arriving.

The tar may be a stranger's. Each file is created in a folder that this tar made, and no link is
followed on the host. `tarfile` would need a thread and a copy of every byte, since it pulls.
"""

import os
import posixpath
import shutil
import stat
import struct
import tarfile
from collections.abc import Callable, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from imagebuild.engine.bubblewrap.overlay import (
    CAPABILITY,
    OPAQUE,
    PAX_CAPABILITY,
    RECORDED_CAPABILITY,
    WHITEOUT_PREFIX,
    Overlay,
)
from imagebuild.engine.bubblewrap.owners import Owner, record_owner
from imagebuild.model.sizes import MIB

_BLOCK: Final = tarfile.BLOCKSIZE
_EMPTY_BLOCK: Final = bytes(_BLOCK)
# Name, mode, uid, gid, size, time, type, link, magic and the name's prefix.
_HEADER: Final = struct.Struct("100s8s8s8s12s12s8xc100s6s82x155s12x")
_LONG_NAMES: Final = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_EXTENSIONS: Final = (tarfile.XHDTYPE, tarfile.XGLTYPE, *_LONG_NAMES)
_FILES: Final = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_DEVICES: Final = (tarfile.CHRTYPE, tarfile.BLKTYPE)
_OPAQUE_MARK: Final = ".wh..wh..opq"
_NEW_FILE: Final = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
_ROOT: Final = (0, 0)

_Reading = Generator[None, None, None]  # pauses whenever it needs the next chunk


class BadLayerError(ValueError):
    """A tar is damaged, or asks for what no layer may."""


@dataclass(frozen=True, slots=True)
class _Entry:
    path: str  # from the root, with a leading slash. The root's is empty
    kind: bytes
    mode: int
    owner: Owner
    size: int
    mtime: float
    link: str
    capability: bytes | None


class Unpacker:
    """Fills a new folder from the chunks of a tar. It raises BadLayerError and OSError.

    Without `real_owners`, the owners of files are recorded in attributes.
    """

    def __init__(self, root: Path, real_owners: bool) -> None:
        root.mkdir()
        root.chmod(0o755)
        self._root = str(root)
        self._real_owners = real_owners
        # The real folders so far. Their modes are set last, since a mode may forbid writing.
        self._folders: dict[str, _Entry | None] = {"": None}
        self._whiteouts: list[str] = []
        self._unread = memoryview(b"")
        self._is_between_entries = True
        self._reading = self._read_entries()

    def write(self, chunk: bytes) -> None:
        """Take the next bytes of the tar."""
        self._unread = memoryview(chunk)
        try:
            next(self._reading, None)
        except (ValueError, OverflowError) as error:
            raise BadLayerError(str(error)) from error

    def finish(self) -> None:
        """Complete the folder, once the whole tar has been written."""
        if not self._is_between_entries:
            raise BadLayerError("it ends in the middle of an entry")
        for path in self._whiteouts:
            self._white_out(path)
        for path in sorted(self._folders, reverse=True):
            if entry := self._folders[path]:
                self._describe(self._root + path, entry)
            else:
                Path(self._root + path).chmod(0o755)

    def close(self) -> None:
        """Close the file that was being written, if there is one."""
        self._reading.close()

    def _read_entries(self) -> _Reading:
        extended: dict[str, bytes] = {}
        while True:
            while not self._unread:
                yield
            self._is_between_entries = False
            header = bytearray()
            yield from self._pass_on(_BLOCK, header.extend)
            if header == _EMPTY_BLOCK:
                self._is_between_entries = True
                return
            kind = bytes(header[156:157])
            if kind in _EXTENSIONS:
                size = _number(bytes(header[124:136]))
                if size > MIB:
                    raise ValueError("an entry's description is larger than a MiB")
                text = bytearray()
                yield from self._pass_on(size, text.extend)
                extended.update(_extension(kind, bytes(text)))
            else:
                entry = _entry(header, extended)
                size, extended = entry.size, {}
                yield from self._create(entry)
                self._is_between_entries = True  # some writers leave out the last padding
            yield from self._pass_on(-size % _BLOCK, len)

    def _pass_on(self, size: int, take: Callable[[memoryview], object]) -> _Reading:
        """Give the next `size` bytes to a function, in as many parts as they come in."""
        while size:
            while not self._unread:
                yield
            part, self._unread = self._unread[:size], self._unread[size:]
            take(part)
            size -= len(part)

    def _create(self, entry: _Entry) -> _Reading:
        if entry.path.rpartition("/")[2].startswith(WHITEOUT_PREFIX):
            self._whiteouts.append(entry.path)
            yield from self._pass_on(entry.size, len)
        elif entry.kind == tarfile.DIRTYPE:
            self._create_folder(entry)
        elif entry.kind in _FILES:
            descriptor = os.open(self._vacated(entry.path), _NEW_FILE, 0o600)
            try:
                yield from self._pass_on(entry.size, lambda part: _write_all(descriptor, part))
                self._describe(descriptor, entry)
            finally:
                os.close(descriptor)
        elif entry.kind == tarfile.LNKTYPE:
            self._create_hard_link(entry)
        elif entry.kind in (tarfile.SYMTYPE, tarfile.FIFOTYPE):
            self._create_special(entry)
        elif entry.kind not in _DEVICES:  # a command gets its devices from the sandbox
            raise ValueError(f"{entry.path} is of the unknown type {entry.kind!r}")

    def _create_folder(self, entry: _Entry) -> None:
        path = entry.path
        if path not in self._folders:
            path = self._real_path(path)
        if path not in self._folders:
            Path(self._vacated(path)).mkdir(0o700)
        self._folders[path] = entry

    def _create_hard_link(self, entry: _Entry) -> None:
        place = self._vacated(entry.path)
        target = self._root + self._real_path(_clean(entry.link))
        try:
            os.link(target, place, follow_symlinks=False)
        except (FileNotFoundError, PermissionError) as error:
            message = f"{entry.path} is a hard link to {entry.link}, which is no file of this layer"
            raise ValueError(message) from error

    def _create_special(self, entry: _Entry) -> None:
        place = Path(self._vacated(entry.path))
        if entry.kind == tarfile.SYMTYPE:
            place.symlink_to(entry.link)
        else:
            os.mkfifo(place)
            place.chmod(entry.mode)
        if self._real_owners:
            os.chown(place, *entry.owner, follow_symlinks=False)
        os.utime(place, (entry.mtime, entry.mtime), follow_symlinks=False)

    def _describe(self, file: int | str, entry: _Entry) -> None:
        """Give a plain file or a folder its owner, capabilities, mode and time, in that order."""
        if self._real_owners:
            os.chown(file, *entry.owner)
        elif entry.owner != _ROOT:
            record_owner(file, entry.owner)
        if entry.capability:
            name = CAPABILITY if self._real_owners else RECORDED_CAPABILITY
            os.setxattr(file, name, entry.capability)
        os.chmod(file, entry.mode)  # noqa: PTH101 (it may be a descriptor)
        os.utime(file, (entry.mtime, entry.mtime))

    def _white_out(self, mark: str) -> None:
        """Hide what lower layers have at a place. What this layer has there stays."""
        folder, _, name = self._real_path(mark).rpartition("/")
        if name == _OPAQUE_MARK:
            os.setxattr(self._root + folder, OPAQUE, b"y")
            return
        name = name.removeprefix(WHITEOUT_PREFIX)
        if name in ("", ".", ".."):
            raise BadLayerError(f"{mark} is a whiteout of no file")
        place = f"{self._root}{folder}/{name}"
        if f"{folder}/{name}" in self._folders:
            os.setxattr(place, OPAQUE, b"y")
        elif not os.path.lexists(place):
            os.mknod(place, stat.S_IFCHR, 0)

    def _vacated(self, path: str) -> str:
        """Return a path's place on the host, with its folders made and any earlier entry gone."""
        if not path:
            raise ValueError("its root is no folder")
        path = self._real_path(path)
        place = self._root + path
        if path in self._folders:
            shutil.rmtree(place)
            for folder in list(self._folders):
                if f"{folder}/".startswith(f"{path}/"):
                    del self._folders[folder]
        elif os.access(place, os.F_OK, follow_symlinks=False):
            Path(place).unlink()
        return place

    def _real_path(self, path: str) -> str:
        """Return a path whose folders are real ones. Missing ones are made."""
        folder, _, name = path.rpartition("/")
        if folder in self._folders:
            return path
        real = ""
        for part in filter(None, Overlay([Path(self._root)]).resolve(folder).split("/")):
            real += f"/{part}"
            if real not in self._folders:
                if os.path.lexists(self._root + real):
                    raise BadLayerError(f"{path} is inside {real}, which is no folder")
                Path(self._root + real).mkdir(0o700)
                self._folders[real] = None
        return f"{real}/{name}"


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def _entry(header: bytearray, extended: dict[str, bytes]) -> _Entry:
    name, mode, uid, gid, size, mtime, kind, link, magic, prefix = _HEADER.unpack(header)
    name = _until_zero(name)
    if magic == b"ustar\0" and prefix[0]:
        name = _until_zero(prefix) + b"/" + name
    name = extended.get("path", name)
    if any(key.startswith("GNU.sparse.") for key in extended):
        raise ValueError(f"{os.fsdecode(name)} is a sparse file")
    if kind == tarfile.AREGTYPE and name.endswith(b"/"):
        kind = tarfile.DIRTYPE
    length = int(extended.get("size") or _number(size)) if kind in _FILES else 0
    if length < 0:
        raise ValueError(f"{os.fsdecode(name)} has a negative size")
    return _Entry(
        _clean(os.fsdecode(name)),
        kind,
        stat.S_IMODE(_number(mode)),
        (int(extended.get("uid") or _number(uid)), int(extended.get("gid") or _number(gid))),
        length,
        float(extended.get("mtime") or _number(mtime)),
        os.fsdecode(extended.get("linkpath") or _until_zero(link)),
        extended.get(PAX_CAPABILITY),
    )


def _extension(kind: bytes, text: bytes) -> dict[str, bytes]:
    """Return what an entry of GNU's or of POSIX's says about the next one."""
    if kind in _LONG_NAMES:
        return {_LONG_NAMES[kind]: _until_zero(text)}
    values = {}
    while text and kind == tarfile.XHDTYPE:  # engines ignore the global ones
        length = int(text.partition(b" ")[0])
        if not 0 < length <= len(text):
            raise ValueError("an entry's description is damaged")
        key, _, value = text[: length - 1].partition(b" ")[2].partition(b"=")
        values[os.fsdecode(key)] = value
        text = text[length:]
    return values


def _clean(name: str) -> str:
    path = posixpath.normpath(name.lstrip("/"))
    if path == ".." or path.startswith("../"):
        raise ValueError(f"{name} is outside the image")
    return "" if path == "." else f"/{path}"


def _until_zero(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for large numbers
        return int.from_bytes(field[1:])
    if field[0] == 0xFF:  # and for a time before 1970
        return 0
    digits = _until_zero(field).strip() or b"0"
    if not digits.isdigit():
        raise ValueError("it is not a tar file, or a damaged one")
    return int(digits, 8)
