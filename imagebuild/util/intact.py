"""Keeps a file or a folder of the cache whole, where no digest is known to check it against."""

import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from imagebuild.util.files import file_digest, remove_folder, write_atomically
from imagebuild.util.locks import named_lock


def keep_intact(path: Path, make: Callable[[], object]) -> Path:
    """Return `path`, after calling `make` if it is missing or has been damaged since it was made.

    `make` must put it there in one move.
    """
    with named_lock("intact", path):
        if is_intact(path):
            return path
        remove_folder(path)
        make()
        files = {}
        for file in _files_in(path):
            status = file.stat()
            name = str(file.relative_to(path.parent))
            files[name] = [status.st_size, status.st_mtime_ns, file_digest(file)]
        write_atomically(_listing_of(path), json.dumps(files))
    return path


def is_intact(path: Path) -> bool:
    """Return True if it is there, and not known to be damaged.

    One with no list of its files was made by an earlier release, or copied in by the user.
    """
    listing = _listing_of(path)
    return path.exists() and (not listing.exists() or _matches(path.parent, listing))


def _listing_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.files")


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for parent, _, names in os.walk(path):
        for name in names:
            file = Path(parent, name)
            if file.is_file() and file.suffix != ".pyc":  # Python writes those anew
                yield file


def _matches(folder: Path, listing: Path) -> bool:
    """Return True if each listed file is as it was. Only one that has been touched is read."""
    try:
        for name, (size, modified, digest) in json.loads(listing.read_bytes()).items():
            status = (folder / name).stat()
            if status.st_size != size:
                return False
            if status.st_mtime_ns != modified and file_digest(folder / name) != digest:
                return False
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    return True
