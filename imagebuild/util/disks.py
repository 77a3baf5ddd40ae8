"""Says which disk is full. A failed write names no file, so the disk has to be found."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from imagebuild.model.errors import DiskError

SCRATCH_PREFIX = ".imagebuild-scratch-"
_FULL = (errno.ENOSPC, errno.EDQUOT)


def is_full(error: OSError) -> bool:
    """Return True if a write failed for want of space or of quota."""
    return error.errno in _FULL


def is_full_disk(message: str) -> bool:
    """Return True if a program's message says that a disk is full, or a quota used up."""
    return any(os.strerror(number).lower() in message.lower() for number in _FULL)


@contextmanager
def locating_full_disk(folder: Path, cache: Path) -> Iterator[None]:
    """Note the place in a full disk's error, before the block's files in `folder` are removed."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC and not error.filename:
            error.filename = str(_fullest(folder, cache))
        elif error.errno == errno.EDQUOT and not error.filename:  # which no free space shows
            error.filename = str(folder)
        raise


def full_disk_error(cache: Path, filename: str | bytes | None = None) -> DiskError:
    """Make the error for the disk of a file or, with none, for the fullest that we write to."""
    place = Path(os.fsdecode(filename)).absolute() if filename else _fullest(cache, cache)
    # A scratch file's name means nothing to the user.
    place = Path(*takewhile(lambda name: not name.startswith(SCRATCH_PREFIX), place.parts))
    if place.is_relative_to(cache):
        return DiskError(
            f"The disk is full: there is no room in the cache, {cache}.",
            "Run `imagebuild clean`, or set XDG_CACHE_HOME to a folder on a larger disk.",
        )
    temporary = _temporary_folder()
    if place == temporary:
        return DiskError(
            f"The disk is full: there is no room for temporary files in {temporary}.",
            "Free some space there, or set TMPDIR to a folder on a larger disk.",
        )
    return DiskError(f"The disk is full: there is no room in {place}.", "Free some space there.")


def _temporary_folder() -> Path:
    return Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp").absolute()


def _fullest(likeliest: Path, cache: Path) -> Path:
    """Return the folder with the least room. Of those on one disk, the first stands for all."""
    disks: dict[int, tuple[int, Path]] = {}
    for folder in (likeliest, cache, _temporary_folder(), Path()):
        with suppress(OSError):
            disks.setdefault(
                folder.stat().st_dev, (shutil.disk_usage(folder).free, folder.absolute())
            )
    return min(disks.values(), default=(0, likeliest))[1]
