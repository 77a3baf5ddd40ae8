"""Makes layers out of locked downloads, in the background."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import PriorityQueue
from typing import Final, Self

from imagebuild.build.splicer import InstallScheme, splice
from imagebuild.engine.sandbox import Sandbox
from imagebuild.fetch import conda
from imagebuild.fetch.downloads import cached_path, fetch_file
from imagebuild.fetch.remote_files import fetch_pinned
from imagebuild.model import layout
from imagebuild.model.downloads import LockedDownload, PinnedFile
from imagebuild.model.errors import FailedError
from imagebuild.model.locked import LockedFile
from imagebuild.model.progress import Meter
from imagebuild.model.steps import Layer, LayerKind
from imagebuild.model.versions import minor_of
from imagebuild.oci.image import StoredLayer
from imagebuild.oci.outline import note_plain_folders
from imagebuild.oci.store import Store, TemporaryFile, key_of
from imagebuild.oci.tars import tree_tar
from imagebuild.site.settings import Site
from imagebuild.util.locks import named_lock
from imagebuild.util.tasks import TaskGroup, finished

_DOWNLOADS: Final = 4
_MAKERS: Final = 2
_CONDA_PREFIXES: Final = {
    LayerKind.PYTHON: layout.PYTHON_PREFIX,
    LayerKind.NVCC: layout.NVCC_PREFIX,
    LayerKind.DRIVER: layout.FORWARD_PREFIX,
}


def layer_key(layer: Layer, python: str) -> str:
    """Return a hash of all that the layer's bytes depend on."""
    inputs = [layer.kind, [file.sha256 for file in layer.files]]
    if layer.kind in _CONDA_PREFIXES:
        inputs.append(_CONDA_PREFIXES[layer.kind])
    elif layer.kind is not LayerKind.NVIDIA:
        inputs.append(minor_of(python))
    return key_of("inputs", *inputs)


class LayerMaker:
    """Downloads files and makes their layers, each once, in the order in which they are asked for.

    Leaving its block cancels what is left.
    """

    def __init__(self, store: Store, sandbox: Sandbox, site: Site, meter: Meter | None) -> None:
        self._store = store
        self._sandbox = sandbox
        self._site = site
        self._meter = meter
        self._downloads = TaskGroup(_DOWNLOADS)
        self._makers = TaskGroup(_MAKERS)
        self._ranks = itertools.count()
        self._ready: PriorityQueue[tuple[int, Callable[[], None]]] = PriorityQueue()
        self._started: dict[str, Future[StoredLayer]] = {}
        self._guard = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._makers.cancel()
        self._downloads.cancel()
        for made in self._started.values():
            made.cancel()  # or an upload would wait for it for ever

    def start(self, layer: Layer, python: str) -> Future[StoredLayer]:
        """Queue a layer, unless it is made or queued already, and return its future."""
        key = layer_key(layer, python)
        with self._guard:
            if key not in self._started:
                self._started[key] = self._queue(layer, python)
            return self._started[key]

    def fetch(self, download: LockedDownload) -> dict[PinnedFile, Path]:
        """Fetch the files of a download, and return their paths."""
        started = {}
        for file in download.files:
            fetch = partial(fetch_pinned, download, file, self._site)
            started[file] = self._downloads.start(self._counted(fetch, file))
        return {file: task.result() for file, task in started.items()}

    def forget_finished(self) -> None:
        """Let a later image try again what has failed, or make again what has been removed."""
        with self._guard:
            self._started = {key: each for key, each in self._started.items() if not each.done()}

    def _queue(self, layer: Layer, python: str) -> Future[StoredLayer]:
        if stored := self._store.find_layer(layer_key(layer, python)):
            return finished(stored)
        downloads = [self._downloads.start(self._metered(file)) for file in layer.files]
        made: Future[StoredLayer] = Future()
        rank, missing = next(self._ranks), itertools.count(len(downloads) - 1, -1)

        def make() -> None:
            if not made.set_running_or_notify_cancel():
                return
            try:
                made.set_result(self._make(layer, downloads, python))
            except BaseException as error:
                made.set_exception(error)

        def on_download(_: Future[Path]) -> None:
            if next(missing) == 0:
                self._ready.put((rank, make))
                self._makers.start(self._make_next)

        for download in downloads:
            download.add_done_callback(on_download)
        return made

    def _make_next(self) -> None:
        """Make the earliest layer that has its downloads, so that no core waits for one."""
        _, make = self._ready.get()
        make()

    def _metered(self, file: LockedFile) -> Callable[[], Path]:
        fetch = partial(fetch_file, file, self._site)
        if cached_path(file.sha256, file.filename).exists():
            return fetch
        return self._counted(fetch, file)

    def _counted(
        self, fetch: Callable[..., Path], file: LockedFile | PinnedFile
    ) -> Callable[[], Path]:
        """Tell the meter of a download that is to come, and return a function that does it."""
        meter, done = self._meter, 0
        if meter is None:
            return fetch
        meter.update(file.sha256, done, file.size)

        def count(size: int) -> None:
            nonlocal done
            done += size
            meter.update(file.sha256, done, file.size)

        def run() -> Path:
            try:
                return fetch(count)
            finally:
                if done < file.size:  # another run has fetched it, or it has failed
                    count(file.size)

        return run

    def _make(self, layer: Layer, downloads: Sequence[Future[Path]], python: str) -> StoredLayer:
        """Make one layer from its downloads, unless another process just has."""
        paths = [download.result() for download in downloads]
        key = layer_key(layer, python)
        with named_lock(key), self._store.scratch() as scratch:
            if made_meanwhile := self._store.find_layer(key):
                return made_meanwhile
            if prefix := _CONDA_PREFIXES.get(layer.kind):
                place, is_driver = scratch / "root" / prefix[1:], layer.kind is LayerKind.DRIVER
                conda.install(layer.files, place, prefix, self._site, with_licenses=is_driver)
                return self._store.keep_tar(tree_tar(scratch / "root"), key)
            stored = self._splice(layer.files, paths, _scheme_of(layer.kind, python), scratch)
            self._store.save_layer(stored, key)
            return stored

    def _splice(
        self,
        wheels: tuple[LockedFile, ...],
        paths: Sequence[Path],
        scheme: InstallScheme,
        scratch: Path,
    ) -> StoredLayer:
        by_name = {wheel.filename: path for wheel, path in zip(wheels, paths, strict=True)}
        with self._sandbox.intake() as intake:
            with (scratch / "own").open("wb") as stream:
                try:
                    spliced = splice(by_name, scheme, stream, intake.write)
                except ValueError as error:
                    raise FailedError(
                        f"Refusing to install {error}.",
                        "Lock another version of that package, or tell its maintainers.",
                    ) from error
            self._store.keep(TemporaryFile(scratch / "own", spliced.own.digest, spliced.own.size))
            layer = StoredLayer(
                diff_id=spliced.content.digest,
                digest=spliced.gzip.digest,
                size=spliced.gzip.size,
                own_file=spliced.own.digest,
                pieces=spliced.pieces,
                wheels=wheels,
                tar_size=spliced.content.size,
            )
            intake.finish(layer)
        note_plain_folders(layer, spliced.folders, self._store)
        return layer


def _scheme_of(kind: LayerKind, python: str) -> InstallScheme:
    if kind is LayerKind.NVIDIA:
        return InstallScheme.for_nvidia()
    if kind is LayerKind.TOOLS:
        return InstallScheme.for_python(python, layout.TOOLS_PREFIX)
    return InstallScheme.for_python(python)
