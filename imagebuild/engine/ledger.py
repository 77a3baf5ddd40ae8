"""What imagebuild records about local images: which it made, their reports, and shared locks.

Labels cannot tell which images are ours: a user's image inherits them from its base.
"""

import fcntl
import json
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from imagebuild.model.errors import FailedError
from imagebuild.model.report import Report
from imagebuild.site.files import cache_folder, write_atomically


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


def named_lock(job: str) -> AbstractContextManager[object]:
    """Return a lock, across threads and processes, for making something that builds share."""
    from filelock import FileLock  # `run` reads reports, and starts sooner without it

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


def save_report(report: Report) -> None:
    """Record a report as the latest for its image."""
    write_atomically(_path(report.image), json.dumps(report.as_json()))


def find_report(image_id: str) -> Report | None:
    """Return the latest report on an image, if there is one that can be read."""
    try:
        return Report.from_json(json.loads(_path(image_id).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _path(image_id: str) -> Path:
    return cache_folder("reports") / f"{image_id.removeprefix('sha256:')}.json"
