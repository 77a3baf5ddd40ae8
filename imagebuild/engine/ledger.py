"""Which images were made here, and the locks that let several runs share a machine.

Labels cannot tell: a user's own image inherits them from the one that it was built on.
"""

import fcntl
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from imagebuild.model.errors import FailedError
from imagebuild.site.files import cache_folder


def record(image_id: str) -> None:
    _entry(image_id).touch()


def forget(image_id: str) -> None:
    _entry(image_id).unlink(missing_ok=True)


def recorded() -> set[str]:
    return {f"sha256:{entry.name}" for entry in cache_folder("made").iterdir()}


def temporary_repository() -> str:
    """In every passing tag. Another user's has another name, since our locks do not hold them."""
    return f"imagebuild-stack-{zlib.crc32(bytes(cache_folder())):08x}"


def named_lock(job: str) -> FileLock:
    """Held while one thread of one process makes something that all will use."""
    return FileLock(cache_folder("locks") / job)


@contextmanager
def build_lock() -> Iterator[None]:
    """Any number of builds may run together, but not while `clean` does."""
    with (cache_folder("locks") / "activity").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@contextmanager
def clean_lock() -> Iterator[None]:
    with (cache_folder("locks") / "activity").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FailedError("A build is running.", "Clean once it has ended.") from None
        yield


def _entry(image_id: str) -> Path:
    return cache_folder("made") / image_id.removeprefix("sha256:")
