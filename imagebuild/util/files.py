"""Reads users' text files, writes files atomically, and finds the user's folders."""

import atexit
import fcntl
import hashlib
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO, Final, Literal

import webencodings

from imagebuild.model.errors import InputError
from imagebuild.model.sizes import MIB, human_size
from imagebuild.util.disks import SCRATCH_PREFIX, is_full, locating_full_disk

SIZE_LIMIT: Final = 4 * MIB
UNDECODED: Final = "\N{REPLACEMENT CHARACTER}"  # stands for bytes that are not UTF-8
HOW_TO_CONVERT: Final = (
    "Save the file as UTF-8, or convert it from its encoding, such as WINDOWS-1252 or GBK, "
    "with `iconv -f ENCODING -t UTF-8`."
)
_opened: ContextVar[set[Path] | None] = ContextVar("opened", default=None)


@contextmanager
def open_input(path: Path) -> Iterator[BufferedReader]:
    """Open a user's file for the block. Raise InputError if it cannot be read."""
    _note_input(path)
    try:
        with path.open("rb") as stream:
            yield stream
    except OSError as error:
        if is_full(error):  # of a copy that the block writes
            raise
        message = f"Cannot read {path}: {error.strerror}."
        raise InputError(message, "Check the path and its owner.") from error


@contextmanager
def noting_inputs() -> Iterator[set[Path]]:
    """Yield a set that gains the path of each of the user's files that the block reads."""
    paths: set[Path] = set()
    token = _opened.set(paths)
    try:
        yield paths
    finally:
        _opened.reset(token)


def _note_input(path: Path) -> None:
    opened = _opened.get()
    if opened is not None:
        opened.add(path.absolute())


def read_text(path: Path, limit: int = SIZE_LIMIT) -> str:
    """Return a user's file as text. Raise InputError if it is missing, too large or not text.

    Bytes that are not UTF-8 are harmless in a comment. Pass each value to `check_decoded`.
    """
    with open_input(path) as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(
            f"{path} is larger than the limit of {human_size(limit)}.",
            "Check that it is the file you meant.",
        )
    try:
        return decode(data)
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}.", HOW_TO_CONVERT) from error


def decode(data: bytes) -> str:
    """Return the text, with `\\n` for each line ending. Raise ValueError if it is not text.

    A BOM decides the encoding, and otherwise it is UTF-8. Other bytes become `UNDECODED`.
    """
    text: str = webencodings.decode(data, webencodings.UTF8)[0]
    if "\0" in text:
        raise ValueError("it is not a text file, or it is in UTF-16 with no BOM, or in UTF-32")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def check_decoded(value: str, path: Path, line: int | None = None) -> None:
    """Raise InputError if a value from `read_text(path)` had bytes that are not UTF-8.

    `line` is where the value starts. Without it, the value is looked for in the file.
    """
    if UNDECODED not in value:
        return
    if line is None:
        text = read_text(path)
        start = text.find(value)
        if start < 0:  # the parser has unescaped it
            start = 0
            value = text
        line = text.count("\n", 0, start) + 1
    line += value.count("\n", 0, value.index(UNDECODED))
    raise InputError(f"{path}:{line}: this line has bytes that are not UTF-8.", HOW_TO_CONVERT)


def file_digest(path: Path, known: str = "") -> str:
    """Return a file's SHA-256. It is read in pieces, and again only after it has changed.

    A caller that hashed the file while writing it can save that reading by giving it as `known`.
    """
    _note_input(path)
    status = path.stat()
    answer = _digest_slot(path, status.st_ino, status.st_size, status.st_ctime_ns)
    if not answer and known:
        answer.append(known)
    elif not answer:
        with open_input(path) as stream:
            answer.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return answer[0]


@lru_cache(maxsize=65536)
def _digest_slot(path: Path, *_identity: int) -> list[str]:
    return []


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a private folder for the block, by default in the system's temporary folder."""
    sweep_scratch(parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=SCRATCH_PREFIX) as name,
        _held(Path(name)),
        locating_full_disk(Path(name).parent, cache_path()),
    ):
        yield Path(name)


def scratch_until_exit() -> Path:
    """Make a private folder that goes when the process ends."""
    scope = ExitStack()
    atexit.register(scope.close)
    return scope.enter_context(scratch_folder())


@cache
def sweep_scratch(parent: Path | None = None) -> None:
    """Remove the scratch files that killed runs left in a folder. Those in use are locked."""
    for path in Path(parent or tempfile.gettempdir()).glob(f"{SCRATCH_PREFIX}*"):
        with suppress(OSError), _held(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
            status = path.lstat()
            is_folder = path.is_dir()
            is_empty = not any(path.iterdir()) if is_folder else not status.st_size
            is_new = is_empty and time.time() - status.st_mtime < 60  # and not yet locked
            if is_free and not is_new and status.st_uid == os.geteuid():
                if is_folder:
                    remove_folder(path)
                else:
                    path.unlink()


def remove_folder(folder: Path) -> None:
    """Remove a folder, if it is there, however deep it is and whatever its folders' modes."""
    remove = ["rm", "-rf", "--", str(folder)]
    if subprocess.run(remove, capture_output=True).returncode:
        subprocess.run(["chmod", "-R", "u+rwX", "--", str(folder)], capture_output=True)
        if said := subprocess.run(remove, capture_output=True).stderr:
            raise OSError(os.fsdecode(said.splitlines()[0]))


@contextmanager
def _held(path: Path, how: int = fcntl.LOCK_SH) -> Iterator[bool]:
    """Lock a file or a folder for the block, and say whether that worked. NFS may refuse."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        is_held = False
        with suppress(OSError):
            fcntl.flock(descriptor, how)
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


@contextmanager
def atomic_writer(path: Path, *, mode: int = 0o644) -> Iterator[BinaryIO]:
    """Yield a stream that replaces `path` if the block succeeds, and leaves no trace if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep_scratch(path.parent.absolute())
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=SCRATCH_PREFIX, suffix=".tmp")
    temporary = Path(name)
    try:
        with _held(temporary), locating_full_disk(path.parent, cache_path()):
            with os.fdopen(descriptor, "wb") as stream:
                yield stream
            temporary.chmod(mode)
            temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, data: str | bytes, *, executable: bool = False) -> None:
    """Write a file so that no reader ever sees a part of it."""
    with atomic_writer(path, mode=0o755 if executable else 0o644) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def cache_folder(*parts: str) -> Path:
    """Return a folder in imagebuild's cache, and create it if it is missing."""
    folder = user_folder("cache").joinpath("imagebuild", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_path(*parts: str) -> Path:
    """Return a path in the cache to look at. Nothing is created, and no home is needed."""
    try:
        return user_folder("cache").joinpath("imagebuild", *parts)
    except InputError:
        return Path(os.devnull).joinpath(*parts)


def user_folder(kind: Literal["cache", "config"]) -> Path:
    """Return the user's XDG folder of this kind, which is the same on every platform."""
    from platformdirs.unix import Unix

    # platformdirs ignores a relative path, with which a CI job keeps the cache in its workspace.
    if named := os.environ.get(f"XDG_{kind.upper()}_HOME"):
        return Path(named).absolute()
    with suppress(RuntimeError):
        Path.home()
        return Path(getattr(Unix(), f"user_{kind}_dir")).absolute()
    if kind == "config":
        return Path(os.devnull)  # nothing can be in it
    raise InputError(
        "This user has no home folder, so imagebuild has nowhere to keep its cache.",
        "Set HOME or XDG_CACHE_HOME to a folder that it may write in.",
    )
