"""The folders and symbolic links of an image, which decide where a new layer's files land.

A layer replaces whatever it names. So a folder that is there already must be written with its own
owner and mode, and a link on the way to a file must be followed and not written over.
"""

import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from typing import Final

from imagebuild.oci.image import StoredLayer
from imagebuild.oci.store import Store
from imagebuild.oci.streams import CHUNK, as_stream, hex_of
from imagebuild.oci.tars import EXECUTABLE_MODE, Entry, tar_of

WHITEOUT: Final = ".wh."  # before a name, it removes that from the layers below
_OPAQUE: Final = ".wh..wh..opq"  # in a folder, it removes all that the layers below have there
_PLAIN_FOLDER: Final = (EXECUTABLE_MODE, 0, 0)
_MOST_LINKS: Final = 40  # as Linux allows on one path


@dataclass(frozen=True)
class Outline:
    """Folders, each with its mode, uid and gid, and links, each with its target."""

    folders: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    links: Mapping[str, str] = field(default_factory=dict)
    removed: tuple[str, ...] = ()  # from the layers below. With a last slash, only its contents

    def resolve(self, path: str) -> str:
        """Return where a path leads once its links are followed, with no slash at either end."""
        resolved: list[str] = []
        remaining, followed = path.split("/"), 0
        while remaining:
            name = remaining.pop(0)
            target = self.links.get("/".join([*resolved, name]))
            if name == "..":
                del resolved[-1:]
            elif target is not None and followed < _MOST_LINKS:
                followed += 1
                remaining[:0] = target.split("/")
                if target.startswith("/"):
                    resolved.clear()
            elif name not in ("", "."):
                resolved.append(name)
        return "/".join(resolved)

    def has_folder(self, path: str) -> bool:
        """Return True if a path leads to a folder."""
        resolved = self.resolve(path)
        return not resolved or resolved in self.folders

    def place(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return a layer that copies the entries into this image, whose folders stay the same."""
        placed = []
        for entry in entries:
            if entry.is_folder:
                if not self.has_folder(entry.path):
                    placed.append(replace(entry, path=self.resolve(entry.path)))
                continue
            folder, name = posixpath.split(entry.path)
            placed.append(replace(entry, path=posixpath.join(self.resolve(folder), name)))
        return self.complete(placed)

    def complete(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return the entries in order, with the folders above them, and no other unchanged one."""
        by_path = {}
        for entry in entries:
            is_unchanged = self.folders.get(entry.path) == (entry.mode, entry.uid, entry.gid)
            if not (entry.is_folder and is_unchanged):
                by_path[entry.path] = entry
        for path in list(by_path):
            folder = posixpath.dirname(path)
            while folder and folder not in by_path:
                by_path[folder] = Entry(
                    folder, tarfile.DIRTYPE, *self.folders.get(folder, _PLAIN_FOLDER)
                )
                folder = posixpath.dirname(folder)
        return sorted(by_path.values(), key=lambda entry: entry.path.split("/"))


def outline_of(layers: Iterable[StoredLayer], store: Store) -> Outline:
    """Return the outline of an image with these layers, lowest first."""
    folders: dict[str, tuple[int, int, int]] = {}
    links: dict[str, str] = {}
    for layer in layers:
        own = layer_outline(layer, store)
        gone = {*own.removed, *(path for path in own.links if path in folders)}
        if gone:
            below = tuple(f"{path.rstrip('/')}/" for path in gone)
            for known in (folders, links):
                for path in [path for path in known if path in gone or path.startswith(below)]:
                    del known[path]
        for path in links.keys() & own.folders.keys():
            del links[path]
        folders.update(own.folders)
        links.update(own.links)
    return Outline(folders, links)


@lru_cache(maxsize=256)
def layer_outline(layer: StoredLayer, store: Store) -> Outline:
    """Return the outline of one layer. The layer is read only once, and the answer is kept."""
    record = store.get_record(_record_name(layer))
    if record is None:
        outline = _outline_of_entries(_headers(layer, store))
        _save(outline, layer, store)
        return outline
    values = json.loads(record)
    folders = {path: (mode, uid, gid) for path, (mode, uid, gid) in values["folders"].items()}
    return Outline(folders, values["links"], tuple(values["removed"]))


def keep_entries(entries: Sequence[Entry], store: Store, *names: str) -> StoredLayer:
    """Store the entries as a layer, with its outline, so that it need not be read for that."""
    layer = store.keep_tar(tar_of(entries), *names)
    _save(_outline_of_entries(entries), layer, store)
    return layer


def note_plain_folders(layer: StoredLayer, folders: Iterable[str], store: Store) -> None:
    """Record the outline of a layer that has no links, so that it need not be read."""
    _save(Outline(dict.fromkeys(folders, _PLAIN_FOLDER)), layer, store)


def _save(outline: Outline, layer: StoredLayer, store: Store) -> None:
    store.put_record(_record_name(layer), json.dumps(asdict(outline)).encode())


def _record_name(layer: StoredLayer) -> str:
    return f"outline-{hex_of(layer.diff_id)}"


def _headers(layer: StoredLayer, store: Store) -> Iterator[Entry]:
    """Yield a layer's entries, without their contents."""
    stream = as_stream(store.tar_chunks(layer))
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK // 16) as archive:
        for member in archive:
            path, mode = path_in_image(member.name), member.mode & 0o7777
            yield Entry(path, member.type, mode, member.uid, member.gid, target=member.linkname)


def _outline_of_entries(entries: Iterable[Entry]) -> Outline:
    folders, links, removed = {}, {}, []
    for entry in entries:
        folder, name = posixpath.split(entry.path)
        if name == _OPAQUE:
            removed.append(f"{folder}/")
        elif name.startswith(WHITEOUT):
            removed.append(posixpath.join(folder, name.removeprefix(WHITEOUT)))
        elif entry.kind == tarfile.SYMTYPE:
            links[entry.path] = entry.target
        elif entry.is_folder and entry.path:
            folders[entry.path] = (entry.mode, entry.uid, entry.gid)
    return Outline(folders, links, tuple(removed))


def path_in_image(name: str) -> str:
    """Return the name of a tar's member as a path from the root, with no slash at either end."""
    return posixpath.normpath(f"/{name}").lstrip("/")
