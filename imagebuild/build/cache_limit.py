"""Keeps the downloads, layers, records and trees under one size limit, by dropping the least used.

Anything here can be fetched or made again. A file counts as used whenever a name that leads to it
is, so a layer never outlives its own file or its wheels.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from imagebuild.engine.bubblewrap.trees import kept_trees, trees_folder
from imagebuild.model.sizes import human_size
from imagebuild.oci.listing import list_names
from imagebuild.oci.store import Store, offline_store
from imagebuild.oci.streams import hex_of
from imagebuild.site.settings import Site
from imagebuild.util.files import cache_folder, remove_folder
from imagebuild.util.locks import cache_if_idle, using_cache

_NEVER: Final = 0.0


@dataclass(frozen=True)
class Entry:
    """A file or a folder of the cache, which goes or stays as a whole."""

    path: Path
    size: int
    last_used: float


@contextmanager
def using_limited_cache(site: Site, notify: Callable[[str], None]) -> Iterator[None]:
    """Use the cache for the block, and then trim it, unless the user has interrupted."""
    started = _time_in_cache()
    try:
        with using_cache(notify):
            yield
    except Exception:
        trim_cache(site.cache_limit, started, notify)
        raise
    trim_cache(site.cache_limit, started, notify)


def trim_cache(limit: int, started: float, notify: Callable[[str], None]) -> None:
    """Bring the cache under its limit, sparing all that has been used since `started`.

    If another run is using the cache, nothing is dropped: the last run to end does it.
    """
    store = offline_store()
    try:
        with cache_if_idle() as is_idle:
            if not is_idle or cache_size(store) <= limit:
                return
            entries = _list_entries(store)
            dropped = least_used(entries, limit, started)
            for entry in dropped:
                if entry.path.is_dir():
                    remove_folder(entry.path)
                else:
                    entry.path.unlink()
    except OSError as error:  # the command's own work is done
        notify(f"The cache could not be trimmed: {error}")
        return
    if freed := sum(entry.size for entry in dropped):
        notify(
            f"The cache was over its limit of {human_size(limit)}, so the least used"
            f" {human_size(freed)} went. IMAGEBUILD_CACHE_LIMIT sets the limit."
        )


def least_used(entries: list[Entry], limit: int, started: float) -> list[Entry]:
    """Choose what to drop, in order. Entries that were last used together go together."""
    size, latest = sum(entry.size for entry in entries), _NEVER
    dropped = []
    for entry in sorted(entries, key=lambda each: each.last_used):
        if entry.last_used >= started or (size <= limit and entry.last_used > latest):
            break
        dropped.append(entry)
        size -= entry.size
        latest = entry.last_used
    return dropped


def cache_size(store: Store) -> int:
    """Return the bytes that the limit counts. No layer's record is read, and no tree is walked."""
    size = sum(tree.size for tree in kept_trees(store))
    size += _size_of(store.folder("data"))
    return size + sum(_size_of(each.path) for each in os.scandir(cache_folder("downloads")))


def _list_entries(store: Store) -> list[Entry]:
    """List all that may be dropped. A name comes before the files that it leads to."""
    downloads = cache_folder("downloads")
    entries = []
    last_used: dict[Path, float] = {}
    for name in list_names(store):
        entries.append(Entry(name.file, 0, name.last_used if name.data else _NEVER))
        for path in (*name.data, *(downloads / wheel.sha256 for wheel in name.wheels)):
            last_used[path] = max(name.last_used, last_used.get(path, _NEVER))
    for path in store.folder("data").iterdir():
        entries.append(Entry(path, _size_of(path), last_used.get(path, _NEVER)))
    for path in downloads.iterdir():
        latest = max(path.stat().st_mtime, last_used.get(path, _NEVER))
        entries.append(Entry(path, _size_of(path), latest))
    for tree in kept_trees(store):
        entries.append(Entry(trees_folder(store) / hex_of(tree.diff_id), tree.size, tree.last_used))
    return entries


def _size_of(path: str | Path) -> int:
    """Return the size of a file, or of the files that lie directly in a folder."""
    with suppress(NotADirectoryError), os.scandir(path) as files:
        return sum(file.stat().st_size for file in files)
    return Path(path).stat().st_size


def _time_in_cache() -> float:
    """Return the time by the cache's own clock, which is coarser than ours, or a file server's."""
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        return os.fstat(file.fileno()).st_mtime
