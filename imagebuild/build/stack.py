"""Makes a recipe's layers in the background, and feeds them to the engine as they finish."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Final, Self

from imagebuild.build.bytecode import bytecode_layers
from imagebuild.build.order import stack_config, stack_order
from imagebuild.build.splicer import InstallScheme, splice
from imagebuild.engine.client import Engine
from imagebuild.layers.transfer import CachedImage, Feeder
from imagebuild.model import layout
from imagebuild.model.errors import FailedError, ImagebuildError
from imagebuild.model.locked import LockedFile
from imagebuild.model.progress import Meter
from imagebuild.model.recipe import Layer, LayerKind, Recipe
from imagebuild.model.sizes import MIB, human_size
from imagebuild.model.versions import minor_of
from imagebuild.oci import store
from imagebuild.oci.store import CachedLayer, find_layer, save_layer
from imagebuild.oci.streams import Effort, Hasher, zstd_compressor
from imagebuild.oci.tars import tree_tar
from imagebuild.site.locks import named_lock
from imagebuild.site.settings import Site
from imagebuild.site.tasks import TaskGroup, finished
from imagebuild.sources import conda
from imagebuild.sources.downloads import cached_path, fetch_file

_UPLOADS: Final = 2
# An engine that is given much at once spends the processor and the disk on storing it, and
# only then on unpacking, which it does on one core.
_STEP: Final = 200 * MIB
_DOWNLOADS: Final = 4
_MAKERS: Final = 2


@dataclass(frozen=True)
class Foundation:
    """What a stack is put on."""

    base: CachedImage  # the system image's lowest layers, or all of them
    system: Future[CachedImage]  # which may be built while the stack is loaded

    @classmethod
    def of(cls, system: CachedImage, depth: int | None = None) -> Self:
        """Describe a finished system image, with the stack above its lowest `depth` layers."""
        return cls(replace(system, layers=system.layers[:depth]), finished(system))


@contextmanager
def spliced_stack(
    recipe: Recipe,
    foundation: Callable[[], Foundation],
    engine: Engine,
    site: Site,
    *,
    notify: Callable[[str], None],
    on_layer: Callable[[CachedLayer], object] | None = None,
    meter: Meter | None = None,
) -> Iterator[str]:
    """Join the recipe's layers and the system image in the engine, and yield a temporary tag.

    Downloads go on while `foundation` runs, and `meter` is told of them. `on_layer` gets each
    layer in another thread, and a block that ends well waits for it.
    """
    order, python = stack_order(recipe.layers), recipe.cell.python
    with ExitStack() as scope:
        making = making_layers(order.layers, python, site, engine.has_containerd_store, meter)
        coming = scope.enter_context(making)
        offer = scope.enter_context(_early_uploads(on_layer, notify))
        below = foundation()
        stack = _GrowingImage(scope.enter_context(Feeder(engine, site)), below.base, offer, notify)
        named = [(layer.name, made) for layer, made in zip(order.layers, coming, strict=True)]
        stack.add(named[: len(order.below)], then=below.system)
        system = below.system.result()
        stack.config = system.config
        own = [(None, finished(layer)) for layer in system.layers[len(below.base.layers) :]]
        stack.add([*own, *named[len(order.below) :]])
        compiled = bytecode_layers(order.bytecode, python, engine, stack.reference)
        stack.add([("bytecode", finished(layer)) for layer in compiled])
        yield stack.reference()


class _GrowingImage:
    """Sends layers to the engine in steps, as they are finished, without waiting for it."""

    def __init__(
        self,
        feeder: Feeder,
        base: CachedImage,
        offer: Callable[[Sequence[CachedLayer]], None],
        notify: Callable[[str], None],
    ) -> None:
        self.config = base.config
        self._feeder, self._offer, self._notify = feeder, offer, notify
        self._names: list[str | None] = [None] * len(base.layers)
        self._layers = list(base.layers)
        self._unsent = 1  # bytes that the engine has not been offered. The base counts as one
        self._last = finished("")

    def add(
        self,
        layers: Iterable[tuple[str | None, Future[CachedLayer]]],
        then: Future[Any] | None = None,
    ) -> None:
        """Add layers. Before any wait, for one of them or for `then`, send what there is."""
        for name, future in layers:
            if self._unsent > _STEP or not future.done():
                self._send()
            layer = future.result()
            self._names.append(name)
            self._layers.append(layer)
            self._unsent += 1 if self._feeder.has(self._layers) else layer.size
        if then and not then.done():
            self._send()

    def reference(self) -> str:
        """Wait until the engine has every layer so far, and return the image's tag."""
        self._send()
        return self._last.result()

    def _send(self) -> None:
        if self._last.done():
            self._last.result()  # a failure need not wait for the other downloads
        if self._unsent:
            layers, self._unsent = tuple(self._layers), 0
            named = [(name, each.diff_id) for name, each in zip(self._names, layers, strict=True)]
            sent = partial(self._report, layers)
            self._last = self._feeder.feed(stack_config(self.config, named), layers, sent)

    def _report(self, layers: Sequence[CachedLayer]) -> None:
        size = human_size(sum(layer.tar_size or 0 for layer in layers))
        self._notify(f"{len(layers)} layers are in the engine ({size})")
        self._offer(layers)  # no sooner: it would take the processor from the engine


@contextmanager
def _early_uploads(
    on_layer: Callable[[CachedLayer], object] | None, notify: Callable[[str], None]
) -> Iterator[Callable[[Sequence[CachedLayer]], None]]:
    """Yield a function that hands layers to `on_layer` in the background, each once."""
    calls: dict[str, Future[object]] = {}
    guard = threading.Lock()

    def offer(layers: Sequence[CachedLayer]) -> None:
        with guard:
            for layer in layers:
                if on_layer and layer.digest not in calls:
                    calls[layer.digest] = uploads.start(on_layer, layer)

    with TaskGroup(_UPLOADS) as uploads:
        yield offer
        try:
            for call in calls.values():
                call.result()
        except ImagebuildError as error:  # the image is sound, and publishing it tries again
            notify(f"uploading ahead of the push failed: {error.message}")


@contextmanager
def making_layers(
    layers: Sequence[Layer],
    python: str,
    site: Site,
    with_zstd: bool = False,
    meter: Meter | None = None,
) -> Iterator[list[Future[CachedLayer]]]:
    """Start making layers, lowest first, and yield their futures. Leaving cancels the rest.

    `with_zstd` also leaves a quick zstd of each in the cache, so that no wheel is inflated twice.
    """
    with TaskGroup(_DOWNLOADS) as downloads, TaskGroup(_MAKERS) as makers:

        def start(layer: Layer) -> Future[CachedLayer]:
            if cached := find_layer(_cache_key(layer, python)):
                return finished(cached)
            files = [downloads.start(_metered(file, site, meter)) for file in layer.files]
            return makers.start(
                lambda: _make_layer(layer, [f.result() for f in files], python, site, with_zstd)
            )

        yield [start(layer) for layer in layers]


def _metered(file: LockedFile, site: Site, meter: Meter | None) -> Callable[[], Path]:
    """Tell the meter of a download that is to come, and return a function that does it."""
    if meter is None or cached_path(file.sha256, file.filename).exists():
        return partial(fetch_file, file, site)
    meter.update(file.sha256, done := 0, file.size)

    def count(size: int) -> None:
        nonlocal done
        meter.update(file.sha256, done := done + size, file.size)

    def fetch() -> Path:
        try:
            return fetch_file(file, site, count)
        finally:
            if done < file.size:  # another run has fetched it, or it has failed
                count(file.size)

    return fetch


def _make_layer(
    layer: Layer, paths: Sequence[Path], python: str, site: Site, with_zstd: bool
) -> CachedLayer:
    """Make one layer from its downloaded files, unless another process just has."""
    name = _cache_key(layer, python)
    with named_lock(name), store.scratch_folder() as scratch:
        if made_meanwhile := find_layer(name):
            return made_meanwhile
        if layer.kind is LayerKind.PYTHON:
            prefix = layout.PYTHON_PREFIX
            conda.install(layer.files, scratch / "root" / prefix[1:], prefix, site)
            return store.keep_tar(tree_tar(scratch / "root"), name)
        is_nvidia = layer.kind is LayerKind.NVIDIA
        scheme = InstallScheme.for_nvidia() if is_nvidia else InstallScheme.for_python(python)
        make = partial(_wheel_layer, layer.files, paths, scheme, scratch)
        made = _keeping_zstd(make, scratch / "zstd") if with_zstd else make(len)
        save_layer(made, name)
    return made


def _keeping_zstd(
    make: Callable[[Callable[[bytes], object]], CachedLayer], path: Path
) -> CachedLayer:
    """Make a layer, and keep a quick zstd of the tar that passes meanwhile."""
    compressor, packed = zstd_compressor(Effort.QUICK).compressobj(), Hasher()
    with path.open("wb") as stream:
        made = make(lambda chunk: stream.writelines(packed.passing([compressor.compress(chunk)])))
        stream.writelines(packed.passing([compressor.flush()]))
    file = store.TemporaryFile(path, packed.digest, packed.size)
    store.keep(file, store.zstd_name(made.diff_id, Effort.QUICK))
    return made


def _cache_key(layer: Layer, python: str) -> str:
    """Return a hash of all that the layer's bytes depend on."""
    inputs = [layer.kind, [file.sha256 for file in layer.files]]
    if layer.kind is LayerKind.PACKAGES:
        inputs.append(minor_of(python))
    elif layer.kind is LayerKind.PYTHON:
        inputs.append(layout.PYTHON_PREFIX)
    return store.key_of("inputs", *inputs)


def _wheel_layer(
    wheels: tuple[LockedFile, ...],
    paths: Sequence[Path],
    destination: InstallScheme,
    scratch: Path,
    on_content: Callable[[bytes], object],
) -> CachedLayer:
    by_name = {wheel.filename: path for wheel, path in zip(wheels, paths, strict=True)}
    with (scratch / "own").open("wb") as stream:
        try:
            spliced = splice(by_name, destination, stream, on_content)
        except ValueError as error:
            raise FailedError(
                f"Refusing to install {error}.",
                "Lock another version of that package, or tell its maintainers.",
            ) from error
    store.keep(store.TemporaryFile(scratch / "own", spliced.own.digest, spliced.own.size))
    return CachedLayer(
        diff_id=spliced.content.digest,
        digest=spliced.gzip.digest,
        size=spliced.gzip.size,
        own_file=spliced.own.digest,
        pieces=spliced.pieces,
        wheels=wheels,
        tar_size=spliced.content.size,
    )
