"""Reads tar files of changes: what a command made, and what differs between two images."""

import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Final

from imagebuild.model.sizes import MIB
from imagebuild.oci.image import Image, StoredLayer
from imagebuild.oci.outline import WHITEOUT, path_in_image
from imagebuild.oci.store import Store
from imagebuild.oci.streams import Hasher, as_stream, chunks_of
from imagebuild.oci.tars import Entry

_CAPABILITY: Final = "SCHILY.xattr.security.capability"
_MOST_COMPARED: Final = 500 * MIB  # more would take about as long as verifying everything


def entries_in(archive: tarfile.TarFile) -> list[Entry]:
    """Return a tar's entries without what differs between runs. Devices are left out."""
    members = {path_in_image(member.name): member for member in archive}
    shared = {path_in_image(member.linkname) for member in members.values() if member.islnk()}
    entries = []
    for path, member in members.items():
        first_name = path_in_image(member.linkname) if member.islnk() else path
        member = members.get(first_name, member)
        entry = Entry(path, member.type, member.mode & 0o7777, member.uid, member.gid)
        if posixpath.basename(path).startswith(WHITEOUT):
            entries.append(Entry(path, tarfile.REGTYPE, 0))
        elif member.isfile():
            capability = member.pax_headers.get(_CAPABILITY)
            entry = replace(
                entry,
                kind=tarfile.REGTYPE,
                size=member.size,
                content=partial(_content_of, archive, member),
                shared_as=first_name if first_name in shared else "",
                attributes=((_CAPABILITY, capability),) if capability else (),
            )
            entries.append(entry)
        elif member.issym():
            entries.append(replace(entry, mode=0o777, target=member.linkname))
        elif path and (member.isdir() or member.isfifo()):
            entries.append(entry)
    return entries


def entries_under(folder: str, entries: Sequence[Entry]) -> list[Entry]:
    """Return the entries in a folder, with paths from there."""
    prefix = folder.strip("/") + "/"
    inside = []
    for entry in entries:
        if entry.path.startswith(prefix):
            inside.append(replace(entry, path=entry.path.removeprefix(prefix)))
    return inside


def _content_of(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    stream = archive.extractfile(member)
    assert stream is not None
    return chunks_of(stream)


def changed_paths(earlier: Image, image: Image, store: Store) -> dict[str, bool] | None:
    """Return each path that differs between two images, and whether it is a file or a folder.

    A link, a device and a mark of deletion are neither. Return None if comparing costs too much.
    """
    old, new = list(earlier.layers), list(image.layers)
    for end in (0, -1):
        while old and new and old[end].diff_id == new[end].diff_id:
            del old[end], new[end]
    if any(layer.wheels for layer in (*old, *new)):
        return None
    if sum(layer.size for layer in new) > _MOST_COMPARED:
        return None
    before, after = _contents(old, store), _contents(new, store)
    changed = {}
    for path in before.keys() | after.keys():
        if before.get(path) != after.get(path):
            changed[path] = all(side[path][0] for side in (before, after) if path in side)
    return changed


def _contents(layers: Sequence[StoredLayer], store: Store) -> dict[str, tuple[object, ...]]:
    """Describe each path of the layers by all but its time. The first item says if it is plain."""
    found: dict[str, tuple[object, ...]] = {}
    for layer in layers:
        with tarfile.open(fileobj=as_stream(store.tar_chunks(layer)), mode="r|") as archive:
            for member in archive:
                path, content = f"/{path_in_image(member.name)}", Hasher()
                for chunk in _content_of(archive, member) if member.isfile() else ():
                    content.add(chunk)
                is_plain = (member.isfile() or member.isdir()) and f"/{WHITEOUT}" not in path
                owner, mode = (member.uid, member.gid), member.mode & 0o7777
                found[path] = (is_plain, member.type, mode, owner, member.linkname, content.digest)
    return found
