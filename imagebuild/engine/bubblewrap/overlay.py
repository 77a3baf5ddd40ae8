"""Unpacked layers as overlayfs shows them, and an upper folder as a layer's tar.

Nothing here follows a link on the host: an image's links are resolved inside the image.
"""

import errno
import os
import stat
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Final

from imagebuild.engine.bubblewrap.owners import Owner, recorded_owner
from imagebuild.oci import tars
from imagebuild.oci.streams import file_chunks
from imagebuild.util.tasks import checkpoint

OPAQUE: Final = "user.overlay.opaque"  # bubblewrap mounts with `userxattr`, even as root
WHITEOUT_PREFIX: Final = ".wh."
CAPABILITY: Final = "security.capability"
RECORDED_CAPABILITY: Final = "user.imagebuild.capability"  # only root may set the real one
PAX_CAPABILITY: Final = f"SCHILY.xattr.{CAPABILITY}"
_MOST_LINKS: Final = 40  # as Linux has it


def attribute(path: str | Path, name: str) -> bytes | None:
    """Return a file's extended attribute, if it has that one."""
    try:
        return os.getxattr(path, name, follow_symlinks=False)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.ENOTSUP):
            return None
        raise


def _is_whiteout(status: os.stat_result) -> bool:
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


class Overlay:
    """The files of a stack of trees, lowest first. Paths are absolute ones in the image."""

    def __init__(self, trees: Sequence[Path]) -> None:
        self.trees: list[Path] = []  # those that show, highest first
        for tree in reversed(trees):
            if tree not in self.trees:  # overlayfs refuses a tree that comes twice
                self.trees.append(tree)
            if attribute(tree, OPAQUE) == b"y":  # and ignores this on a root
                break

    def resolve(self, path: str) -> str:
        """Return a path with its links followed. It need not exist. Raises OSError for a loop."""
        done: list[str] = []
        waiting = path.split("/")[::-1]
        links = 0
        while waiting:
            name = waiting.pop()
            if name in ("", "."):
                continue
            if name == "..":
                done = done[:-1]
                continue
            found = self.find("/".join([*done, name]))
            if found is None or not found.is_symlink():
                done.append(name)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            target = found.readlink()
            if target.is_absolute():
                done = []
            waiting += str(target).split("/")[::-1]
        return "/" + "/".join(done)

    def find(self, path: str) -> Path | None:
        """Return where the host has the file at a path, through which no link leads."""
        places = self._places(path)
        return places[0] if places else None

    def names_in(self, folder: str) -> set[str]:
        """Return the names in a folder. Anything else has none."""
        names: set[str] = set()
        places = self._places(folder)
        for place in places:
            if stat.S_ISDIR(place.lstat().st_mode):
                names.update(child.name for child in place.iterdir())
        return {name for name in names if _merged(places, name)}

    def read_text(self, path: str, limit: int) -> str:
        """Return the start of a plain file, or nothing if there is none."""
        found = self.find(path)
        if found is None or not stat.S_ISREG(found.lstat().st_mode):
            return ""
        with found.open(encoding="utf-8", errors="surrogateescape") as stream:
            return stream.read(limit)

    def _places(self, path: str) -> list[Path]:
        places = self.trees
        for name in filter(None, path.split("/")):
            if places and not stat.S_ISDIR(places[0].lstat().st_mode):
                return []
            places = _merged(places, name)
        return places


def _merged(folders: Sequence[Path], name: str) -> list[Path]:
    """Return the one file, or the folders, that a name stands for in a stack of folders."""
    places: list[Path] = []
    for folder in folders:
        place = folder / name
        try:
            status = place.lstat()
        except FileNotFoundError:
            continue
        if not stat.S_ISDIR(status.st_mode):
            if not places and not _is_whiteout(status):
                places.append(place)
            break
        places.append(place)
        if attribute(place, OPAQUE) == b"y":
            break
    return places


class Changes:
    """What a command left in an upper folder. Reading it makes that folder's files readable.

    `link_owners` is None if the files have their real owners. Otherwise the owners are recorded
    in attributes, and it has those of links and pipes, which can have none.
    """

    def __init__(self, upper: Path, lower: Overlay, link_owners: Mapping[str, Owner] | None):
        self._upper = upper
        self._lower = lower
        self._link_owners = link_owners
        self._first_names: dict[int, tarfile.TarInfo] = {}  # of files with hard links, by inode

    def tar_chunks(self, folder: str) -> Iterator[bytes]:
        """Yield a tar of the changes under a folder, with a whiteout for each name that went."""
        wanted = folder.rstrip("/") + "/"
        # Each has its path, whether it hides the lower folder, and the group that it hands down.
        waiting: list[tuple[str, bool, int]] = [("", False, 0)]
        while waiting:
            parent, is_opaque, group = waiting.pop()
            names = {child.name for child in self._place(parent).iterdir()}
            hidden = self._lower.names_in(parent) if is_opaque else set()
            for name in sorted(names | hidden):
                checkpoint()
                path = f"{parent}/{name}"
                if not f"{path}/".startswith(wanted) and not wanted.startswith(f"{path}/"):
                    continue
                place = self._place(path)
                if name not in names or _is_whiteout(place.lstat()):
                    if self._lower.find(path):
                        yield tars.file_header(f"{parent}/{WHITEOUT_PREFIX}{name}"[1:], 0)
                    continue
                entry = self._entry(path, group)
                if entry is None:
                    continue
                yield entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
                if entry.isreg():
                    yield from file_chunks(place)
                    yield tars.padding(entry.size)
                elif entry.isdir():
                    hides = is_opaque or attribute(place, OPAQUE) == b"y"
                    waiting.append((path, hides, entry.gid if entry.mode & stat.S_ISGID else 0))
        yield tars.END

    def _place(self, path: str) -> Path:
        return self._upper / path[1:]

    def _entry(self, path: str, folder_group: int) -> tarfile.TarInfo | None:
        """Describe a file. A socket or a device has no place in a layer."""
        place = self._place(path)
        status = place.lstat()
        entry = tarfile.TarInfo(path[1:])
        if first := self._first_names.get(status.st_ino):
            entry.type, entry.linkname = tarfile.LNKTYPE, first.name
            entry.mode, entry.mtime = first.mode, first.mtime
            entry.uid, entry.gid = first.uid, first.gid
            return entry
        entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            entry.type = tarfile.DIRTYPE
            place.chmod(stat.S_IRWXU)
        elif stat.S_ISLNK(status.st_mode):
            entry.type = tarfile.SYMTYPE
            entry.linkname = os.readlink(place)  # noqa: PTH115 (a Path would tidy it)
        elif stat.S_ISFIFO(status.st_mode):
            entry.type = tarfile.FIFOTYPE
        elif stat.S_ISREG(status.st_mode):
            entry.size = status.st_size
            if not entry.mode & stat.S_IRUSR:
                place.chmod(stat.S_IRUSR)
            if capability := _capability(place):
                entry.pax_headers = {PAX_CAPABILITY: capability.decode("utf-8", "surrogateescape")}
            if status.st_nlink > 1:
                self._first_names[status.st_ino] = entry
        else:
            return None
        entry.uid, entry.gid = self._owner(path, status, folder_group)
        return entry

    def _owner(self, path: str, status: os.stat_result, folder_group: int) -> Owner:
        if self._link_owners is None:
            return status.st_uid, status.st_gid
        place = str(self._place(path))
        if owner := self._link_owners.get(path) or recorded_owner(place, follow=False):
            return owner
        if folder_group and self._lower.find(path) is None:
            return 0, folder_group
        return 0, 0


def _capability(file: Path) -> bytes | None:
    """Return a file's capabilities, in the form that is tied to no user namespace."""
    value = attribute(file, CAPABILITY) or attribute(file, RECORDED_CAPABILITY)
    if value and value[3:4] == b"\x03":  # version 3 is version 2 and the namespace's root
        return value[:3] + b"\x02" + value[4:20]
    return value
