"""Takes what a command changed out of its container, as a tar file.

An engine's own list of changes goes by size and modification time, and all files of our layers
have the same time. So the files are listed before and after with their ctime, which no program
can set.
"""

import posixpath
import re
import shlex
import tarfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

from docker.errors import NotFound

from imagebuild.engine.running import Container, ScriptError
from imagebuild.model.errors import FailedError
from imagebuild.oci import tars
from imagebuild.oci.streams import CHUNK, as_stream

# Scripts that print each path with its ctime, and the patterns that read them. No path holds `//`.
# Rocky Linux may lack `find`, and only GNU's `du` prints times.
_LISTERS: Final = {
    "find / -xdev -exec stat -c '//%z>%n' {} +": re.compile(rb"(?s)//(.*?)>(.*?)\n(?=//|\Z)"),
    "du -0alx --time=ctime --time-style=+%s.%N /": re.compile(rb"(?s)\d+\t(.*?)\t(.*?)\0"),
}
_NO_SUCH_PROGRAM: Final = 127
_NAMES: Final = ".imagebuild-changed"
_PACK: Final = (
    f"tar --version 2>&1 | grep -q GNU || exit {_NO_SUCH_PROGRAM}; "
    "exec tar --create --file=- --format=posix --numeric-owner --xattrs"
    " --xattrs-include=security.capability --directory=/"
)
_OF_THE_ENGINE: Final = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


class FileWatch:
    """The files of a running container, as they were when this was made."""

    def __init__(self, container: Container, mounts: Collection[str]) -> None:
        self._container = container
        self._mounts = [*_OF_THE_ENGINE, *map(posixpath.normpath, mounts)]
        self._lister, other = _LISTERS
        with _reading():
            with _unless_missing():
                self._before = self._list()
                return
            self._lister = other
            self._before = self._list()

    def write_changes(self, changes: Path) -> None:
        """Write what has been changed or removed since, with the folders above it."""
        with _reading():
            after = self._list()
            removed = self._before.keys() - after.keys()
            changed = {path for path, time in after.items() if self._before.get(path) != time}
            paths = set()
            for path in changed | removed:
                while path != "/" and path not in paths:
                    paths.add(path)
                    path = posixpath.dirname(path)
            paths -= removed
            with _unless_missing():
                _write(changes, self._packed(paths), "/", paths, removed)
                return
            # With no GNU tar in the image, only the engine can pack them, among all the others.
            everything = self._container.engine.api.export(self._container.id, CHUNK)
            _write(changes, everything, "/", paths, removed)

    def _list(self) -> dict[str, bytes]:
        printed = b"".join(self._container.output_of(self._lister))
        times = {}
        for time, path in _LISTERS[self._lister].findall(printed):
            times[path.decode(errors="surrogateescape")] = time
        for mount in self._mounts:
            times.pop(mount, None)
        return times

    def _packed(self, paths: set[str]) -> Iterator[bytes]:
        names = "".join(f".{path}\0" for path in sorted(paths)).encode(errors="surrogateescape")
        archive = b"".join([*tars.file_entry(_NAMES, len(names), [names]), tars.END])
        self._container.engine.api.put_archive(self._container.id, "/", archive)
        return self._container.output_of(f"{_PACK} --no-recursion --null -T /{_NAMES}")


def end_processes(container: Container) -> None:
    """End what a command left running, which could change files while they are read."""
    with _reading():
        b"".join(container.output_of("kill -9 -1 || true"))


def copy_folder(container: Container, folder: str, changes: Path) -> None:
    """Write all that a container has in a folder. That is nothing if there is no such folder."""
    folder = posixpath.normpath(folder)
    word = shlex.quote(folder)
    with _reading():
        with _unless_missing():  # first, since Podman would give every file to the container's user
            script = f"test -e {word} || exit {_NO_SUCH_PROGRAM}; {_PACK} .{word}"
            _write(changes, container.output_of(script), "/", None, ())
            return
        try:
            archive = container.engine.api.get_archive(container.id, folder, CHUNK)[0]
        except NotFound:
            archive = iter([tars.END])
        _write(changes, archive, posixpath.dirname(folder), None, ())


def _write(
    changes: Path, archive: Iterator[bytes], top: str, only: set[str] | None, removed: Iterable[str]
) -> None:
    """Copy the entries of an archive of the folder `top`, and add marks for the removed paths."""
    folders = {"/"}
    with (
        tarfile.open(fileobj=as_stream(archive), mode="r|", encoding="utf-8") as source,
        tarfile.open(changes, "w", encoding="utf-8") as target,
    ):
        for entry in source:
            path = _joined(top, entry.name)
            if only is not None and path not in only:
                continue
            if entry.isdir():
                folders.add(path)
            entry.name = path.lstrip("/")
            entry.pax_headers = _attributes(entry)
            if entry.islnk():
                entry.linkname = _joined(top, entry.linkname).lstrip("/")
            target.addfile(entry, source.extractfile(entry) if entry.isfile() else None)
        for _ in archive:  # a failure shows only at its end
            pass
        for path in sorted(removed):
            folder, name = posixpath.split(path)
            if folder in folders:  # or else that has gone too, or is a folder no longer
                target.addfile(tarfile.TarInfo(posixpath.join(folder, f".wh.{name}").lstrip("/")))


def _joined(top: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(top, name.lstrip("/")))


def _attributes(entry: tarfile.TarInfo) -> dict[str, str]:
    """Return an entry's extended attributes. Its other headers would bring back the old name."""
    return {key: text for key, text in entry.pax_headers.items() if key.startswith("SCHILY.xattr.")}


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Leave the block if a script does not find its program."""
    try:
        yield
    except ScriptError as error:
        if error.status != _NO_SUCH_PROGRAM:
            raise


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ScriptError, tarfile.TarError) as error:
        raise FailedError(
            f"Cannot read the files of a step's container: {error}",
            "Build with --no-splice.",
        ) from error
