"""What the store holds, for upkeep. Looking here checks no file, and does not count as a use."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from imagebuild.model.locked import LockedFile
from imagebuild.oci.image import ImageInfo
from imagebuild.oci.reference import DIGEST
from imagebuild.oci.store import Store

_LAYER_RECORD: Final = b'{"diff_id": '  # how one starts


@dataclass(frozen=True)
class Name:
    """A name in the store, and all that it leads to."""

    file: Path
    last_used: float
    data: tuple[Path, ...] = ()  # the file that it names and, for a layer, the layer's own file
    wheels: tuple[LockedFile, ...] = ()
    diff_id: str | None = None  # for a layer


def list_names(store: Store, pattern: str = "[!.]*") -> list[Name]:
    """List the store's names that match a glob. One whose file is gone leads to nothing."""
    names = []
    for file in store.folder("names").glob(pattern):
        try:
            names.append(_read_name(store, file))
        except FileNotFoundError:  # another run has just removed it
            continue
    return names


def image_named(name: Name) -> ImageInfo | None:
    """Describe the image that a name stands for, even if it has lost a layer. Its size is 0."""
    try:
        config = json.loads(name.data[0].read_bytes())
        details = {
            "Id": name.data[0].name,
            "Config": config.get("config"),
            "RootFS": {"Layers": config["rootfs"]["diff_ids"]},
            "Size": 0,
            "Architecture": config.get("architecture", ""),
        }
    except (OSError, ValueError, LookupError):
        return None
    return ImageInfo.from_inspection(details)


def _read_name(store: Store, file: Path) -> Name:
    last_used, digest = file.stat().st_mtime, file.read_text(errors="replace")
    if not DIGEST.fullmatch(digest) or not store.path_of(digest).exists():
        return Name(file, last_used)
    path = store.path_of(digest)
    with path.open("rb") as stream:
        if stream.read(len(_LAYER_RECORD)) != _LAYER_RECORD:
            return Name(file, last_used, (path,))
        stream.seek(0)
        try:
            layer = json.load(stream)
            wheels = tuple(LockedFile(**wheel) for wheel in layer["wheels"])
            own_file = store.path_of(layer["own_file"])
        except (ValueError, LookupError, TypeError):  # damaged, so it counts as missing
            return Name(file, last_used)
    return Name(file, last_used, (path, own_file), wheels, layer["diff_id"])
