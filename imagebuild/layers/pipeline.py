"""Makes a recipe's layers in the background, and feeds them to the engine as they finish."""

import json
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Final

from filelock import FileLock

from imagebuild.engine.client import Engine
from imagebuild.layers import store
from imagebuild.layers.splicer import InstallScheme, splice
from imagebuild.layers.store import CachedLayer, find_layer, save_layer
from imagebuild.layers.streams import Hasher, compressed, hex_of
from imagebuild.layers.tars import tree_tar
from imagebuild.layers.transfer import Feeder, cached_image
from imagebuild.model import layout
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import FailedError, ImagebuildError
from imagebuild.model.locked import LockedFile
from imagebuild.model.recipe import Layer, LayerKind, Recipe
from imagebuild.model.sizes import MIB, human_size
from imagebuild.model.versions import minor_of
from imagebuild.registry.manifests import LAYER_TYPE, digest_of
from imagebuild.site.settings import Site
from imagebuild.site.tasks import TaskGroup, finished
from imagebuild.sources import conda
from imagebuild.sources.downloads import fetch_file

_UPLOADS: Final = 2
# An engine that is given much at once spends the processor and the disk on storing it, and
# only then on unpacking, which it does on one core.
_STEP: Final = 200 * MIB
_DOWNLOADS: Final = 4
_MAKERS: Final = 2


@contextmanager
def spliced_stack(
    recipe: Recipe,
    system_image: str | Callable[[], str],
    engine: Engine,
    site: Site,
    *,
    notify: Callable[[str], None],
    on_layer: Callable[[CachedLayer], object] | None = None,
) -> Iterator[str]:
    """Put the recipe's layers on the system image in the engine, and yield a temporary tag.

    `system_image` may be a function that builds it, so that downloads go on meanwhile. `on_layer`
    gets each layer in another thread, and a block that ends well waits for it.
    """
    with ExitStack() as scope:
        coming = scope.enter_context(making_layers(recipe.layers, recipe.cell.python, site))
        offer = scope.enter_context(_early_uploads(on_layer, notify))
        system = cached_image(engine, system_image() if callable(system_image) else system_image)
        offer(system.layers)

        feeder = scope.enter_context(Feeder(engine, site))

        def feed(made: Sequence[CachedLayer]) -> Future[str]:
            named = list(zip(recipe.layers, made, strict=False))
            return feeder.feed(_stack_config(system.config, named), [*system.layers, *made])

        reference = ""
        for made, fed in _feed_as_made(coming, feed):
            reference = fed.result()
            size = human_size(sum(layer.tar_size or 0 for layer in made))
            notify(f"{len(made)} of {len(coming)} layers are in the engine ({size})")
            offer(made)  # no sooner: it would take the processor from the engine, which is slower
        yield reference


def _feed_as_made(
    coming: Sequence[Future[CachedLayer]], feed: Callable[[Sequence[CachedLayer]], Future[str]]
) -> Iterator[tuple[Sequence[CachedLayer], Future[str]]]:
    """Feed layers as they finish, and yield each transfer without waiting for the engine."""
    on_the_way: deque[tuple[Sequence[CachedLayer], Future[str]]] = deque()
    for made in _finished_prefixes(coming):
        on_the_way.append((made, feed(made)))
        while on_the_way and on_the_way[0][1].done():
            yield on_the_way.popleft()
    yield from on_the_way


def _finished_prefixes(coming: Sequence[Future[CachedLayer]]) -> Iterator[Sequence[CachedLayer]]:
    """Yield ever longer runs of finished layers from the bottom, ending with all."""
    made: list[CachedLayer] = []
    step = 0
    for future in coming:
        if step and (step > _STEP or not future.done()):
            yield tuple(made)
            step = 0
        made.append(future.result())
        step += made[-1].size
    yield tuple(made)


def _stack_config(system: bytes, layers: Sequence[tuple[Layer, CachedLayer]]) -> bytes:
    """Return the system image's config with the layers added."""
    config = json.loads(system)
    # An id of its own, or one build would remove the image under another. No child inherits this.
    config["comment"] = secrets.token_hex(8)
    config["rootfs"]["diff_ids"] += [made.diff_id for _, made in layers]
    if config.get("history"):
        created = {"created": config["created"]} if "created" in config else {}
        config["history"] += [
            created | {"created_by": f"imagebuild: {layer.name}"} for layer, _ in layers
        ]
    settings = config.get("config") or {}
    labels = (settings.get("Labels") or {}) | {MADE_LABEL: "stack"}
    config["config"] = settings | {"Labels": labels}
    return json.dumps(config, separators=(",", ":")).encode()


@contextmanager
def _early_uploads(
    on_layer: Callable[[CachedLayer], object] | None, notify: Callable[[str], None]
) -> Iterator[Callable[[Sequence[CachedLayer]], None]]:
    """Yield a function that hands layers to `on_layer` in the background, each once."""
    calls: dict[str, Future[object]] = {}

    def offer(layers: Sequence[CachedLayer]) -> None:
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
    layers: Sequence[Layer], python: str, site: Site
) -> Iterator[list[Future[CachedLayer]]]:
    """Start making layers, lowest first, and yield their futures. Leaving cancels the rest."""
    with TaskGroup(_DOWNLOADS) as downloads, TaskGroup(_MAKERS) as makers:

        def start(layer: Layer) -> Future[CachedLayer]:
            if cached := find_layer(_cache_key(layer, python)):
                return finished(cached)
            files = [downloads.start(fetch_file, file, site) for file in layer.files]
            return makers.start(
                lambda: _make_layer(layer, [f.result() for f in files], python, site)
            )

        yield [start(layer) for layer in layers]


def _make_layer(layer: Layer, paths: Sequence[Path], python: str, site: Site) -> CachedLayer:
    """Make one layer from its downloaded files, unless another process just has."""
    name = _cache_key(layer, python)
    with FileLock(store.lock_file(name)), store.scratch_folder() as scratch:
        if made_meanwhile := find_layer(name):
            return made_meanwhile
        if layer.kind is LayerKind.PYTHON:
            made = _python_layer(layer.files, scratch, site)
        elif layer.kind is LayerKind.NVIDIA:
            made = _wheel_layer(layer.files, paths, InstallScheme.for_nvidia(), scratch)
        else:
            made = _wheel_layer(layer.files, paths, InstallScheme.for_python(python), scratch)
        save_layer(made, name)
    return made


def _cache_key(layer: Layer, python: str) -> str:
    """Return a hash of all that the layer's bytes depend on."""
    inputs = [layer.kind, [file.sha256 for file in layer.files]]
    if layer.kind is LayerKind.PACKAGES:
        inputs.append(minor_of(python))
    elif layer.kind is LayerKind.PYTHON:
        inputs.append(layout.PYTHON_PREFIX)
    return f"inputs-{hex_of(digest_of(json.dumps(inputs).encode()))}"


def _wheel_layer(
    wheels: tuple[LockedFile, ...], paths: Sequence[Path], destination: InstallScheme, scratch: Path
) -> CachedLayer:
    by_name = {wheel.filename: path for wheel, path in zip(wheels, paths, strict=True)}
    with (scratch / "own").open("wb") as stream:
        try:
            spliced = splice(by_name, destination, stream)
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


def _python_layer(packages: tuple[LockedFile, ...], scratch: Path, site: Site) -> CachedLayer:
    root = scratch / "root"
    conda.install(packages, root / layout.PYTHON_PREFIX[1:], layout.PYTHON_PREFIX, site)
    tar = Hasher()
    file = store.write_temporary(scratch, compressed(tar.passing(tree_tar(root))))
    store.keep(file)
    return CachedLayer.of_file(file, tar.digest, tar.size, LAYER_TYPE)
