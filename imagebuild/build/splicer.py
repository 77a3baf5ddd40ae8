"""Turns wheels into a gzip layer by reusing their compressed bytes.

Our own bytes are stored, not deflated, so that no compressor's version is in the digest.
"""

import base64
import bz2
import configparser
import csv
import errno
import hashlib
import lzma
import posixpath
import stat
import struct
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any, Final, Protocol
from zipfile import ZipFile, ZipInfo

from installer.records import Hash, InvalidRecordEntry, RecordEntry, parse_record_file
from installer.scripts import Script
from installer.utils import Scheme, construct_record_file, parse_entrypoints, parse_metadata_file
from isal import igzip_lib, isal_zlib
from packaging.utils import canonicalize_name

from imagebuild.model import layout
from imagebuild.model.sizes import MIB
from imagebuild.model.versions import minor_of
from imagebuild.oci import tars
from imagebuild.oci.streams import CHUNK, Hasher, coalesced, read_exactly

_LARGEST_TEXT: Final = 32 * MIB  # of a file that is read whole: metadata, or a Python script
_LONGEST_NAME: Final = 255  # bytes, as Linux allows
_LONGEST_PATH: Final = 3000  # leaves scratch under Linux's 4096 for the engine's own folders
_LOCAL_HEADER: Final = struct.Struct("<4s22xHH")  # ends with the lengths of two fields that follow
_SIGNATURE: Final = b"PK\x03\x04"
_LZMA_MEMORY: Final = 80 * MIB
_LZMA_HAS_END_MARK: Final = 0b10
_GZIP_HEADER: Final = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # deflate; no name, time or OS
_GZIP_TRAILER: Final = struct.Struct("<II")  # the CRC, and the size modulo 2**32
_STORED_BLOCK: Final = struct.Struct("<BHH")  # whether it is the last, its length, and the inverse
_LARGEST_BLOCK: Final = 0xFFFF
_OnContent = Callable[[bytes], object]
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


@dataclass(frozen=True)
class InstallScheme:
    """The folders that a wheel installs into, relative to the image's root."""

    library: str
    data: str
    headers: str
    python: str | None  # its minor version; with none, scripts are left out

    @classmethod
    def for_python(cls, python: str, prefix: str = layout.PYTHON_PREFIX) -> "InstallScheme":
        """Return the folders of the image's Python, or the same under another prefix."""
        data, minor = prefix[1:], minor_of(python)
        library = layout.site_packages(python, prefix)[1:]
        return cls(library, data, f"{data}/include/site/python{minor}", minor)

    @classmethod
    def for_nvidia(cls) -> "InstallScheme":
        """Return the folders for NVIDIA's wheels, which are the same for every Python."""
        target = layout.NVIDIA_TARGET[1:]
        return cls(target, target, f"{target}/include", None)

    @property
    def scripts(self) -> str:
        """The folder for commands."""
        return f"{self.data}/bin"


@dataclass(frozen=True, slots=True)
class InstalledFile:
    """One file as it will be in the image."""

    content: ZipInfo | bytes  # a member as it stands, or what installing makes
    executable: bool = False

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return len(self.content) if isinstance(self.content, bytes) else self.content.file_size


InstalledTree = dict[str, InstalledFile | None]  # by path; None is a folder


class _Wheel:
    def __init__(self, stream: IO[bytes]) -> None:
        self.members = {member.filename: member for member in ZipFile(stream).infolist()}
        self._stream = stream

    def starts_with(self, member: ZipInfo, prefix: bytes) -> bool:
        return next(coalesced(read_member(member, self._stream)), b"").startswith(prefix)

    def read(self, name: str) -> bytes:
        if name not in self.members:
            raise ValueError(f"it has no {name!r}")
        if self.members[name].file_size > _LARGEST_TEXT:
            raise ValueError(f"{name!r} is larger than {_LARGEST_TEXT // MIB} MiB")
        return b"".join(read_member(self.members[name], self._stream))


def installed_tree(stream: IO[bytes], destination: InstallScheme) -> InstalledTree:
    """Return what installing a wheel would write, by the wheel specification.

    It writes nothing, and raises ValueError for a wheel that is malformed or unsafe.
    """
    wheel = _Wheel(stream)
    info = _dist_info(wheel)
    version = parse_metadata_file(wheel.read(f"{info}/WHEEL").decode())["Wheel-Version"]
    if not str(version).startswith("1."):
        raise ValueError(f"it has Wheel-Version {version!r}, and only 1.x is known")

    tree: InstalledTree = {}
    for member in wheel.members.values():
        path = _place(member.filename, info, destination)
        is_script = member.filename.startswith(f"{_data_folder(info)}/scripts/")
        in_bin = path.startswith(f"{destination.scripts}/")
        tree[path] = (
            None if member.filename.endswith("/") else _file(wheel, member, is_script, in_bin)
        )
    if destination.python is None:
        tree = {p: f for p, f in tree.items() if not f"{p}/".startswith(f"{destination.scripts}/")}
    elif f"{info}/entry_points.txt" in wheel.members:
        for name, code in _commands(
            wheel.read(f"{info}/entry_points.txt").decode(), destination.python
        ):
            tree[_under(destination.scripts, name)] = InstalledFile(code, executable=True)

    metadata = _under(destination.library, info)
    tree[f"{metadata}/INSTALLER"] = InstalledFile(b"imagebuild\n")
    tree[f"{metadata}/REQUESTED"] = InstalledFile(b"")
    rows = parse_record_file(filter(None, wheel.read(f"{info}/RECORD").decode().splitlines()))
    hashes = {path: digest for path, digest, _ in rows}
    tree[f"{metadata}/RECORD"] = InstalledFile(_record(tree, hashes, destination.library, info))
    return tree


def _dist_info(wheel: _Wheel) -> str:
    tops = {name.partition("/")[0] for name in wheel.members}
    found = [name for name in tops if name.endswith(".dist-info")]
    if len(found) != 1:
        raise ValueError(f"it has {len(found)} .dist-info folders, not one")
    return found[0]


def _data_folder(info: str) -> str:
    return info.removesuffix(".dist-info") + ".data"


def _place(name: str, info: str, destination: InstallScheme) -> str:
    top, _, below = name.partition("/")
    if top != _data_folder(info):
        return _under(destination.library, name)
    scheme, _, below = below.partition("/")
    project = canonicalize_name(info.partition("-")[0])
    folders = {
        "": destination.library,  # the entry of the .data folder itself
        "purelib": destination.library,
        "platlib": destination.library,
        "scripts": destination.scripts,
        "headers": _under(destination.headers, project),
        "data": destination.data,
    }
    if scheme not in folders:
        raise ValueError(f"{name!r} is in a .data folder that the specification does not have")
    return _under(folders[scheme], below)


def _under(folder: str, name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or "\0" in name:
        raise ValueError(f"{name!r} would leave its folder")
    if any(part.startswith(".wh.") for part in parts):
        raise ValueError(f"{name!r} would delete a file of a lower layer")
    if len(name.encode()) > _LONGEST_PATH or any(len(p.encode()) > _LONGEST_NAME for p in parts):
        raise ValueError(f"{name[:80]!r}... is too long a name")
    return "/".join([folder, *parts])


def _file(wheel: _Wheel, member: ZipInfo, is_script: bool, in_bin: bool) -> InstalledFile:
    mode = member.external_attr >> 16
    if stat.S_ISLNK(mode):
        raise ValueError(f"{member.filename!r} is a link")
    if is_script and wheel.starts_with(member, b"#!python"):
        _, _, code = wheel.read(member.filename).partition(b"\n")
        return InstalledFile(f"#!{layout.PYTHON}\n".encode() + code, executable=True)
    return InstalledFile(member, executable=in_bin or bool(mode & 0o111))


def _commands(entry_points: str, python: str) -> Iterator[tuple[str, bytes]]:
    for name, module, attribute, section in parse_entrypoints(entry_points):
        # pip's wheel serves every Python, so installers add the command that names this one.
        for command in [name, f"pip{python}"] if name == "pip" else [name]:
            yield Script(command, module, attribute, section).generate(layout.PYTHON, "posix")


def _record(tree: InstalledTree, hashes: Mapping[str, str], library: str, info: str) -> bytes:
    entries = {f"{info}/RECORD": RecordEntry(f"{info}/RECORD", None, None)}
    for path, file in tree.items():
        if file is not None:
            name = path.removeprefix(f"{library}/")
            name = posixpath.relpath(f"/{path}", f"/{library}") if name == path else name
            entries.setdefault(name, RecordEntry(name, _hash(file, hashes), file.size))
    with construct_record_file((Scheme("purelib"), entry) for entry in entries.values()) as stream:
        return stream.read()


def _hash(file: InstalledFile, hashes: Mapping[str, str]) -> Hash | None:
    if isinstance(file.content, bytes):
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.content).digest())
        return Hash("sha256", digest.decode().rstrip("="))
    algorithm, _, value = hashes.get(file.content.filename, "").partition("=")
    return Hash(algorithm, value) if value else None


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


def seek_data(member: zipfile.ZipInfo, archive: IO[bytes]) -> int:
    """Go to a zip member's compressed bytes, and return their offset."""
    archive.seek(member.header_offset)
    signature, *lengths = _LOCAL_HEADER.unpack(b"".join(read_exactly(_LOCAL_HEADER.size, archive)))
    if signature != _SIGNATURE:
        raise ValueError(f"{member.filename!r} is not where the zip's directory says")
    return archive.seek(member.header_offset + _LOCAL_HEADER.size + sum(lengths))


def read_member(member: zipfile.ZipInfo, archive: IO[bytes]) -> Iterator[bytes]:
    """Yield a zip member's content. Unlike `zipfile`, it bounds every kind of compression."""
    if member.file_size:
        seek_data(member, archive)
        yield from checked_content(member, read_exactly(member.compress_size, archive))


def checked_content(member: zipfile.ZipInfo, packed: Iterator[bytes]) -> Iterator[bytes]:
    """Unpack a member's bytes. Raises ValueError unless they match the zip's directory."""
    crc = size = 0
    for chunk in _unpacked(member, packed):
        crc, size = isal_zlib.crc32(chunk, crc), size + len(chunk)
        if size > member.file_size:
            break
        yield chunk
    if (crc, size) != (member.CRC, member.file_size):
        raise _damaged(member)


def _unpacked(member: zipfile.ZipInfo, packed: Iterator[bytes]) -> Iterator[bytes]:
    match member.compress_type:
        case zipfile.ZIP_STORED:
            return packed
        case zipfile.ZIP_DEFLATED:
            return _through(igzip_lib.IgzipDecompressor(), member, packed)
        case zipfile.ZIP_BZIP2:
            return _through(bz2.BZ2Decompressor(), member, packed)
        case zipfile.ZIP_LZMA:
            # A zip has a version, then the settings. An .lzma file has the settings, then a size.
            head = next(packed, b"")
            size = 2**64 - 1 if member.flag_bits & _LZMA_HAS_END_MARK else member.file_size
            head = head[4:9] + size.to_bytes(8, "little") + head[9:]
            decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY)
            return _through(decompressor, member, chain([head], packed))
    raise ValueError(f"{member.filename!r} has an unknown kind of compression")


def _through(
    decompressor: _Decompressor, member: zipfile.ZipInfo, packed: Iterator[bytes]
) -> Iterator[bytes]:
    for data in packed:
        # In a layer, an engine would read bytes after the stream's end as further members.
        if decompressor.eof:
            raise _damaged(member)
        while not decompressor.eof and (data or not decompressor.needs_input):
            yield decompressor.decompress(data, CHUNK)
            data = b""
    if not decompressor.eof or decompressor.unused_data:
        raise _damaged(member)


def _damaged(member: zipfile.ZipInfo) -> ValueError:
    return ValueError(f"{member.filename!r} does not match its CRC and size")


class MemberWriter:
    """Writes a gzip file of many members, some of which are ranges of a wheel.

    Only the bytes that no wheel holds go to `own`, and `pieces` says how to assemble the whole.
    """

    def __init__(self, own: IO[bytes], on_content: _OnContent = len) -> None:
        self._on_content = on_content
        self.pieces: list[list[int]] = []
        self.folders: list[str] = []  # those of the tar that it holds
        self.own, self.gzip, self.content = Hasher(), Hasher(), Hasher()
        self._stream = own
        self._waiting = bytearray()

    def add(self, chunks: Iterable[bytes]) -> None:
        """Append bytes of our own."""
        for chunk in self.content.passing(chunks):
            self._on_content(chunk)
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
            self._on_content(chunk)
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


def splice(
    wheels: Mapping[str, Path],
    destination: InstallScheme,
    own: IO[bytes],
    on_content: _OnContent = len,
) -> MemberWriter:
    """Make one layer of wheels, given by file name. Raises ValueError, naming a bad wheel.

    `on_content` is given the layer as a plain tar, piece by piece.
    """
    writer = MemberWriter(own, on_content)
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
                writer.folders.append(path)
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
