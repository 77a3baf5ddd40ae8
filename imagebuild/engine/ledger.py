"""Records which images imagebuild made here, and holds the locks that let runs share a machine.

Labels cannot tell which images are ours: a user's image inherits them from its base.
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
    """Note that imagebuild made this image, so that `clean` may remove it."""
    _entry(image_id).touch()


def forget(image_id: str) -> None:
    """Remove an image from the ledger."""
    _entry(image_id).unlink(missing_ok=True)


def recorded() -> set[str]:
    """Return the ids of the images that imagebuild made here."""
    return {f"sha256:{entry.name}" for entry in cache_folder("made").iterdir()}


def temporary_repository() -> str:
    """Return the repository name of our temporary tags. It differs for each user's cache."""
    return f"imagebuild-stack-{zlib.crc32(bytes(cache_folder())):08x}"


def named_lock(job: str) -> FileLock:
    """Return a lock, across threads and processes, for making something that builds share."""
    return FileLock(cache_folder("locks") / job)


@contextmanager
def build_lock() -> Iterator[None]:
    """Hold the lock that any number of builds share, and that keeps `clean` out."""
    with (cache_folder("locks") / "activity").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


@contextmanager
def clean_lock() -> Iterator[None]:
    """Hold the lock that keeps builds out. Raises FailedError if one is running."""
    with (cache_folder("locks") / "activity").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FailedError("A build is running.", "Clean once it has ended.") from None
        yield


def _entry(image_id: str) -> Path:
    return cache_folder("made") / image_id.removeprefix("sha256:")
