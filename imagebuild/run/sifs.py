"""Finds the SIF of an image: the one that `export` last wrote, or `ID.sif` beside the matrix.

`export` leaves a link to its file in the cache, which the launchers follow too. A record beside
the link says which image the file was made from.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from imagebuild.engine.apptainer import find_apptainer, sif_labels
from imagebuild.engine.ledger import find_report
from imagebuild.launchers.launch import is_image_file, sif_link_name
from imagebuild.model.claims import RECIPE_LABEL, from_labels
from imagebuild.oci.image import ImageInfo
from imagebuild.run.search import FoundImage
from imagebuild.util.files import cache_folder, cache_path, write_atomically


@dataclass(frozen=True)
class _Record:
    reference: str
    image_id: str
    diff_ids: list[str]
    modified: int  # the file's time, which shows if something else has replaced it


def record_sif(path: Path, reference: str, image: ImageInfo) -> None:
    """Note that this file now holds the image with this name, and no other."""
    folder = cache_folder("sifs")
    path = path.resolve()
    link = folder / sif_link_name(reference)
    for other in folder.glob("*.sif"):
        if other == link or other.resolve() == path:
            other.unlink(missing_ok=True)
            other.with_suffix(".json").unlink(missing_ok=True)
    record = _Record(reference, image.id, list(image.diff_ids), path.stat().st_mtime_ns)
    write_atomically(link.with_suffix(".json"), json.dumps(asdict(record)))
    link.symlink_to(path)


def find_sif(reference: str, beside: Path | None) -> FoundImage | None:
    """Return the newest SIF of an image. `beside` is the folder of the matrix that it is of."""
    if find_apptainer() is None:  # which reads its labels
        return None
    link = _link(reference)
    tag = reference.rpartition(":")[2]
    places = [beside / f"{tag}.sif", link] if beside else [link]
    files = [path for path in places if _modified(path)]
    for file in sorted(files, key=_modified, reverse=True):
        claims = from_labels(sif_labels(str(file)))
        record = _record_of(file, reference)
        if not (record or (claims and claims.id == tag)):
            continue  # it has been overwritten, or it cannot be read
        report = find_report(record.image_id) if record else None
        return FoundImage(reference, claims, is_local=True, report=report, sif=file.resolve())
    return None


def path_to_start(reference: str, sif: Path) -> str:
    """Return the SIF's path or, if that lacks the usual ending, the path of its link."""
    return str(sif if is_image_file(sif.name) else _link(reference))


def exported_references() -> Iterator[str]:
    """Yield the names of the images that have been exported as SIF files."""
    for path in cache_path("sifs").glob("*.json"):
        if record := _read_record(path):
            yield record.reference


def is_behind(found: FoundImage, local: ImageInfo) -> bool:
    """Return True if a SIF is known not to hold this local image of the same name."""
    if found.claims and found.claims.recipe != local.labels.get(RECIPE_LABEL, ""):
        return True
    record = _record_of(found.sif, found.reference) if found.sif else None
    return record is not None and tuple(record.diff_ids) != local.diff_ids


def _record_of(file: Path, reference: str) -> _Record | None:
    link = _link(reference)
    record = _read_record(link.with_suffix(".json"))
    if record and link.resolve() == file.resolve() and record.modified == _modified(file):
        return record
    return None


def _read_record(path: Path) -> _Record | None:
    with suppress(OSError, ValueError, TypeError):
        return _Record(**json.loads(path.read_bytes()))
    return None


def _link(reference: str) -> Path:
    return cache_path("sifs", sif_link_name(reference))


def _modified(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
