"""How runs of imagebuild keep out of each other's way. The kernel frees a killed run's locks.

Every command that uses the cache holds `using_cache`, which keeps only cleaning out. Whatever two
runs might both make or remove, such as a download, a layer or an image, has a `named_lock`.
"""

import fcntl
import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TYPE_CHECKING

from imagebuild.util.files import cache_folder, scratch_folder, sweep_scratch, write_atomically

if TYPE_CHECKING:
    from filelock import BaseFileLock


def named_lock(*name: object) -> AbstractContextManager[object]:
    """Return a lock across threads and processes. It is the same for the same name."""
    return _file_lock(name, thread_local=True)


def turn_lock(*name: object) -> AbstractContextManager[object]:
    """Return a lock like `named_lock`'s, which the threads that share this value hold together."""
    return _file_lock(name, thread_local=False)


@contextmanager
def image_lock(reference: str, notify: Callable[[str], None]) -> Iterator[None]:
    """Keep other runs from an image. One may have it for an hour, so a wait is announced."""
    lock = _file_lock(("image", reference), thread_local=True)
    try:
        held = lock.acquire(blocking=False)
    except TimeoutError:
        notify(f"Waiting for another run of imagebuild to finish with {reference}.")
        held = lock.acquire()
    with held:
        yield


def _file_lock(name: tuple[object, ...], *, thread_local: bool) -> "BaseFileLock":
    from filelock import FileLock  # `run` starts sooner without it

    key = hashlib.sha256(repr(tuple(map(str, name))).encode()).hexdigest()[:32]
    return FileLock(cache_folder("locks", "named") / key, thread_local=thread_local)


def using_cache(notify: Callable[[str], None]) -> AbstractContextManager[None]:
    """Return the lock that any number of runs share. It waits for `clean`, or for a trim."""
    return _activity(fcntl.LOCK_SH, lambda: notify("Waiting for the cache to be cleaned."))


@contextmanager
def cleaning_cache(notify: Callable[[str], None]) -> Iterator[None]:
    """Wait until no other run uses the cache, and keep them all out."""
    with _activity(fcntl.LOCK_EX, lambda: notify("Waiting for another run of imagebuild to end.")):
        shutil.rmtree(cache_folder("locks", "named"))
        yield


@contextmanager
def cache_if_idle() -> Iterator[bool]:
    """Keep all other runs out, if none is using the cache now. Yield whether that is so."""
    with (cache_folder("locks") / "activity").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_idle = True
        except BlockingIOError:
            is_idle = False
        yield is_idle


@contextmanager
def _activity(how: int, before_waiting: Callable[[], None]) -> Iterator[None]:
    with (cache_folder("locks") / "activity").open("a+") as lock:
        try:
            fcntl.flock(lock, how | fcntl.LOCK_NB)
        except BlockingIOError:
            before_waiting()
            fcntl.flock(lock, how)
        yield


@contextmanager
def lease(hashes: Iterable[str]) -> Iterator[Callable[[Iterable[str]], None]]:
    """Record, for other runs, the downloads that this one needs. Yield the list's setter."""
    with scratch_folder(cache_folder("locks", "leases")) as folder:

        def renew(needed: Iterable[str]) -> None:
            with named_lock("leases"):
                write_atomically(folder / "needed", "\n".join(needed))

        renew(hashes)
        yield renew


@contextmanager
def leased() -> Iterator[set[str]]:
    """Yield the hashes of the downloads that any run needs. No run adds one during the block."""
    folder = cache_folder("locks", "leases")
    with named_lock("leases"):
        sweep_scratch.__wrapped__(folder)
        hashes = set[str]()
        for path in folder.glob("*/needed"):
            with suppress(FileNotFoundError):  # its run has just ended
                hashes.update(path.read_text().split())
        yield hashes
