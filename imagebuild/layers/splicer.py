"""Turns wheels into one gzip layer whose compressed bytes are the wheels' own.

What is written here is stored, not deflated, so that no compressor's version is in the digest.
"""

import configparser
import csv
import errno
import lzma
import posixpath
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Final
from zipfile import ZipInfo

from installer.records import InvalidRecordEntry
from isal import igzip_lib, isal_zlib

from imagebuild.layers import tars
from imagebuild.layers.streams import Hasher, read_exactly
from imagebuild.layers.wheel import (
    InstalledFile,
    InstallScheme,
    checked_content,
    installed_tree,
    read_member,
    seek_data,
)

_GZIP_HEADER: Final = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # deflate; no name, time or OS
_GZIP_TRAILER: Final = struct.Struct("<II")  # the CRC, and the size modulo 2**32
_STORED_BLOCK: Final = struct.Struct("<BHH")  # whether it is the last, its length, and the inverse
_LARGEST_BLOCK: Final = 0xFFFF
_FAULTS_OF_A_WHEEL: Final[tuple[Any, ...]] = (  # isal's stubs mistype its error
    AssertionError,  # how `installer` refuses an entry point
    EOFError,
    InvalidRecordEntry,
    OverflowError,
    NotImplementedError,  # a newer version of zip
    ValueError,
    configparser.Error,
    csv.Error,
    igzip_lib.IsalError,
    lzma.LZMAError,
    zipfile.BadZipFile,
)


class MemberWriter:
    """Writes a gzip file of many members, some of which are ranges of a wheel.

    Only the bytes that no wheel holds go to `own`, and `pieces` says how to assemble the whole.
    """

    def __init__(self, own: IO[bytes]) -> None:
        self.pieces: list[list[int]] = []
        self.own, self.gzip, self.content = Hasher(), Hasher(), Hasher()
        self._stream = own
        self._waiting = bytearray()

    def add(self, chunks: Iterable[bytes]) -> None:
        """Append bytes of our own."""
        for chunk in self.content.passing(chunks):
            self._waiting += chunk
            while len(self._waiting) >= _LARGEST_BLOCK:
                self.flush()

    def add_deflated(self, member: ZipInfo, archive: IO[bytes], position: int) -> None:
        """Append a zip member's deflate stream as it is, inflating it only to check it."""
        self.flush()
        self._write(_GZIP_HEADER)
        start = seek_data(member, archive)
        deflated = self.gzip.passing(read_exactly(member.compress_size, archive))
        for chunk in checked_content(member, deflated):
            self.content.add(chunk)
        self.pieces.append([position, start, member.compress_size])
        self._write(_GZIP_TRAILER.pack(member.CRC, member.file_size % 2**32))

    def flush(self) -> None:
        """Write our waiting bytes as one gzip member."""
        if block := bytes(self._waiting[:_LARGEST_BLOCK]):
            del self._waiting[:_LARGEST_BLOCK]
            header = _GZIP_HEADER + _STORED_BLOCK.pack(1, len(block), len(block) ^ 0xFFFF)
            self._write(header + block + _GZIP_TRAILER.pack(isal_zlib.crc32(block), len(block)))

    def _write(self, data: bytes) -> None:
        if not self.pieces or self.pieces[-1][0] != 0:
            self.pieces.append([0, self.own.size, 0])
        self.pieces[-1][2] += len(data)
        self._stream.write(data)
        self.own.add(data)
        self.gzip.add(data)


@dataclass(frozen=True)
class _OpenWheel:
    name: str
    position: int  # among the files that the pieces refer to
    stream: IO[bytes]


_Entries = dict[str, tuple[_OpenWheel, InstalledFile] | None]  # by path; None is a folder


def splice(wheels: Mapping[str, Path], destination: InstallScheme, own: IO[bytes]) -> MemberWriter:
    """Make one layer of wheels, given by file name. Raises ValueError, naming a bad wheel."""
    writer = MemberWriter(own)
    with ExitStack() as opened:
        entries: _Entries = {}
        for position, (name, file) in enumerate(wheels.items(), start=1):
            stream = opened.enter_context(file.open("rb"))
            with _naming_wheel(name):
                _add_wheel(entries, _OpenWheel(name, position, stream), destination)
        for path in sorted(entries, key=lambda path: path.split("/")):
            if entry := entries[path]:
                with _naming_wheel(entry[0].name):
                    _write_file(writer, path, *entry)
            else:
                writer.add([tars.folder_header(path)])
    writer.add([tars.END])
    writer.flush()
    return writer


def _add_wheel(entries: _Entries, wheel: _OpenWheel, destination: InstallScheme) -> None:
    """Add a wheel's files. They replace an earlier wheel's, as engines refuse a repeated path."""
    for path, file in installed_tree(wheel.stream, destination).items():
        if file is not None and path in entries and entries[path] is None:
            raise ValueError(f"{path!r} would be both a file and a folder")
        folder = path if file is None else posixpath.dirname(path)
        while folder and folder not in entries:
            entries[folder] = None
            folder = posixpath.dirname(folder)
        if entries.get(folder) is not None:
            raise ValueError(f"{folder!r} would be both a file and a folder")
        if file is not None:
            entries[path] = (wheel, file)


def _write_file(writer: MemberWriter, path: str, wheel: _OpenWheel, file: InstalledFile) -> None:
    mode = tars.EXECUTABLE_MODE if file.executable else tars.PLAIN_MODE
    writer.add([tars.file_header(path, file.size, mode)])
    if isinstance(file.content, bytes):
        writer.add([file.content])
    elif file.content.compress_type == zipfile.ZIP_DEFLATED and file.size:
        writer.add_deflated(file.content, wheel.stream, wheel.position)
    else:
        writer.add(read_member(file.content, wheel.stream))
    writer.add([tars.padding(file.size)])


@contextmanager
def _naming_wheel(name: str) -> Iterator[None]:
    try:
        yield
    except _FAULTS_OF_A_WHEEL as error:
        raise ValueError(f"{name}: {str(error) or 'its entry points are malformed'}") from error
    except OSError as error:
        # bzip2's failure has no number, and a seek to a wild offset is an invalid argument.
        if error.errno not in (None, errno.EINVAL):
            raise
        raise ValueError(f"{name}: it is damaged ({error})") from error
