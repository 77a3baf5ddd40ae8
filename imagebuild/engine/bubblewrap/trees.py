"""The store's unpacked layers, which bubblewrap mounts.

A tree is a folder named by its layer's diff id. It holds `root`, and a stamp of what was unpacked
there. The stamp's modification time says when the tree was last used, and a run that uses the tree
holds a shared lock on it.
"""

import fcntl
import json
import os
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Final

from imagebuild.engine.bubblewrap.unpacking import BadLayerError, Unpacker
from imagebuild.engine.sandbox import NotStartedError
from imagebuild.model.errors import FailedError
from imagebuild.oci.image import StoredLayer
from imagebuild.oci.store import Store
from imagebuild.oci.streams import hex_of
from imagebuild.util.disks import full_disk_error, is_full
from imagebuild.util.files import cache_path, remove_folder, scratch_folder
from imagebuild.util.locks import named_lock
from imagebuild.util.tasks import checkpoint

_ROOT: Final = "root"
_STAMP: Final = "stamp"


@dataclass(frozen=True)
class KeptTree:
    """An unpacked layer, as the store's size limit sees it."""

    diff_id: str
    size: int  # of its files, in bytes
    last_used: float


def trees_folder(store: Store) -> Path:
    """Return the folder of the trees. It is private, since they hold setuid programs."""
    folder = store.folder("trees")
    folder.chmod(0o700)
    return folder


@contextmanager
def private_scratch(store: Store) -> Iterator[Path]:
    """Make a folder beside the trees, which goes away whatever a command leaves in it."""
    with scratch_folder(trees_folder(store)) as scratch:
        folder = scratch / "own"
        folder.mkdir()
        try:
            yield folder
        finally:
            remove_folder(folder)


def kept_trees(store: Store) -> list[KeptTree]:
    """List the store's trees without reading them. One with no sound stamp looks never used."""
    trees = []
    for folder in trees_folder(store).glob("[0-9a-f]*"):
        stamp = folder / _STAMP
        try:
            size, last_used = int(json.loads(stamp.read_bytes())["size"]), stamp.stat().st_mtime
        except (OSError, ValueError, LookupError, TypeError):
            size, last_used = 0, 0
        trees.append(KeptTree(f"sha256:{folder.name}", size, last_used))
    return trees


def remove_tree(store: Store, diff_id: str) -> bool:
    """Remove a layer's tree. Return False if a run is using it, and it stays."""
    folder = trees_folder(store) / hex_of(diff_id)
    with named_lock("tree", diff_id), ExitStack() as opened:
        try:
            stamp = opened.enter_context((folder / _STAMP).open("rb"))
            fcntl.flock(stamp, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass
        except BlockingIOError:
            return False
        remove_folder(folder)
    return True


class Trees:
    """The trees that one run uses. Each is checked once, and cannot be removed until `release`."""

    def __init__(self, store: Store, real_owners: bool) -> None:
        self._store = store
        self._real_owners = real_owners
        self._guard = threading.Lock()
        self._roots: dict[str, Path] = {}
        self._stamps: dict[str, BinaryIO] = {}
        self._mounted: Counter[str] = Counter()

    def root_of(self, diff_id: str) -> Path:
        """Return the folder of a layer's files. It is unpacked if it is missing or has changed."""
        with named_lock("tree", diff_id):
            if root := self._find(diff_id):
                return root
            layer = self._store.find_layer(diff_id)
            if layer is None:
                raise NotStartedError(f"The store has lost the image's layer {diff_id}.")
            with self._unpacker() as (unpacker, folder):
                with _explained():
                    for chunk in self._store.tar_chunks(layer):
                        checkpoint()
                        unpacker.write(chunk)
                return self._keep(unpacker, folder, diff_id)

    @contextmanager
    def intake(self) -> Iterator["TreeIntake"]:
        """Return an intake that unpacks a layer while it is being made."""
        with self._unpacker() as (unpacker, folder):
            yield TreeIntake(self, unpacker, folder)

    def adopt(self, unpacker: Unpacker, folder: Path, diff_id: str) -> None:
        """Make what an intake unpacked the tree of a layer, unless that has a sound one."""
        with named_lock("tree", diff_id):
            if self._find(diff_id) is None:
                self._keep(unpacker, folder, diff_id)

    def release(self) -> None:
        """Let the trees be removed. Any that is needed again is checked again."""
        self.release_all_but(())

    def release_all_but(self, needed: Collection[str]) -> set[str]:
        """Release the trees that are neither needed nor mounted, and return their diff ids."""
        with self._guard:
            released = self._roots.keys() - set(needed) - set(+self._mounted)
            for diff_id in released:
                del self._roots[diff_id]
                self._stamps.pop(diff_id).close()
        return released

    @contextmanager
    def mounting(self, diff_ids: Sequence[str]) -> Iterator[None]:
        """Keep other threads from releasing these layers' trees during the block."""
        with self._guard:
            self._mounted.update(diff_ids)
        try:
            yield
        finally:
            with self._guard:
                self._mounted.subtract(diff_ids)

    @contextmanager
    def _unpacker(self) -> Iterator[tuple[Unpacker, Path]]:
        with (
            private_scratch(self._store) as folder,
            closing(Unpacker(folder / _ROOT, self._real_owners)) as unpacker,
        ):
            yield unpacker, folder

    def _find(self, diff_id: str) -> Path | None:
        if root := self._roots.get(diff_id):
            return root
        folder = trees_folder(self._store) / hex_of(diff_id)
        with suppress(FileNotFoundError, NotADirectoryError):
            if (folder / _STAMP).read_bytes() == self._stamp_of(folder / _ROOT):
                return self._use(folder, diff_id)
        return None

    def _keep(self, unpacker: Unpacker, unpacked: Path, diff_id: str) -> Path:
        folder = trees_folder(self._store) / hex_of(diff_id)
        with _explained():
            unpacker.finish()
            (unpacked / _STAMP).write_bytes(self._stamp_of(unpacked / _ROOT))
        remove_folder(folder)
        return self._use(unpacked.rename(folder), diff_id)

    def _use(self, folder: Path, diff_id: str) -> Path:
        with self._guard:
            stamp = self._stamps[diff_id] = (folder / _STAMP).open("rb")
            fcntl.flock(stamp, fcntl.LOCK_SH)
            os.utime(stamp.fileno())
            self._roots[diff_id] = folder / _ROOT
        return folder / _ROOT

    def _stamp_of(self, root: Path) -> bytes:
        """Sum up a tree. Any change to a file, even one that keeps its mtime, moves its ctime."""
        count, size, ctimes = 0, 0, root.lstat().st_ctime_ns
        waiting = [str(root)]
        while waiting:
            with suppress(PermissionError), os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    count += 1
                    size += status.st_size
                    ctimes += status.st_ctime_ns
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
        stamp = {"count": count, "size": size, "ctimes": ctimes, "real_owners": self._real_owners}
        return json.dumps(stamp).encode()


class TreeIntake:
    """Unpacks one layer as its tar passes."""

    def __init__(self, trees: Trees, unpacker: Unpacker, folder: Path) -> None:
        self._trees = trees
        self._unpacker = unpacker
        self._folder = folder

    def write(self, chunk: bytes) -> None:
        """Take the next bytes of the tar."""
        try:
            self._unpacker.write(chunk)
        except (BadLayerError, OSError):
            with _explained():  # only now, since a chunk may be as small as a header
                raise

    def finish(self, layer: StoredLayer) -> None:
        """Keep what was written as this layer's tree."""
        self._trees.adopt(self._unpacker, self._folder, layer.diff_id)


@contextmanager
def _explained() -> Iterator[None]:
    """Turn the faults of unpacking into errors with a remedy."""
    try:
        yield
    except (BadLayerError, OSError) as error:
        if isinstance(error, OSError) and is_full(error):
            raise full_disk_error(cache_path(), str(cache_path())) from error
        raise FailedError(
            f"A layer of the image cannot be unpacked: {error}.",
            "Check where the image comes from, or use a container engine.",
        ) from error
