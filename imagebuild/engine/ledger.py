"""What imagebuild records about local images: which it made, their sizes and their reports.

Labels cannot tell which images are ours: a user's image inherits them from its base.
"""

import hashlib
import json
import os
import zlib
from contextlib import suppress
from pathlib import Path

from imagebuild.model.report import Report
from imagebuild.oci.image import ImageInfo
from imagebuild.util.files import cache_folder, cache_path, write_atomically


def record(image_id: str, matrix: Path | None = None) -> None:
    """Note that imagebuild made this image, and for which matrix, so that `clean` may remove it."""
    write_atomically(_entry(image_id), os.fsencode(matrix.resolve()) if matrix else b"")


def matrix_of(image_id: str) -> Path | None:
    """Return the matrix that a recorded image was built for, if that is known and still exists."""
    path = Path(os.fsdecode(_entry(image_id).read_bytes()))
    return path if path.is_file() else None


def forget(image_id: str) -> None:
    """Remove an image from the ledger."""
    _entry(image_id).unlink(missing_ok=True)


def recorded() -> set[str]:
    """Return the ids of the images that imagebuild made here."""
    return {f"sha256:{entry.name}" for entry in cache_folder("made").glob("[0-9a-f]*")}


def temporary_repository() -> str:
    """Return the repository name of our temporary tags. It differs for each user's cache."""
    return f"imagebuild-stack-{zlib.crc32(bytes(cache_folder())):08x}"


def _entry(image_id: str) -> Path:
    return cache_folder("made") / image_id.removeprefix("sha256:")


def save_size(image: ImageInfo) -> None:
    """Record an image's size under its layers, which are the same in every engine."""
    write_atomically(_size_file(image), f"{image.size}\n")


def find_size(image: ImageInfo) -> int | None:
    """Return the recorded size of an image with these layers, if the record is whole."""
    with suppress(OSError, ValueError):
        text = _size_file(image).read_text()
        if text.endswith("\n"):
            return int(text)
    return None


def _size_file(image: ImageInfo) -> Path:
    return cache_path("sizes", hashlib.sha256(" ".join(image.diff_ids).encode()).hexdigest())


def save_report(report: Report) -> None:
    """Record a report as the latest for its image."""
    write_atomically(_path(report.image), json.dumps(report.as_json()))


def find_report(image_id: str) -> Report | None:
    """Return the latest report on an image, if there is one that can be read."""
    try:
        return Report.from_json(json.loads(_path(image_id).read_bytes()))
    except (OSError, ValueError):
        return None


def _path(image_id: str) -> Path:
    return cache_folder("reports") / f"{image_id.removeprefix('sha256:')}.json"
