"""What the builds of one run share, and the two ways in which a recipe becomes an image."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Final

from imagebuild.addons import content_of
from imagebuild.backends import Backend, Backends
from imagebuild.build.assembler import ADDING_PACKAGES, Assembler
from imagebuild.build.bases import Base, BaseFinder
from imagebuild.build.buildkit import DockerfileBuilder
from imagebuild.build.cache_limit import using_limited_cache
from imagebuild.build.commands import CommandRunner
from imagebuild.build.draft import Once
from imagebuild.build.failures import CommandError, explained
from imagebuild.build.kept import KeptResults, PublishedResults
from imagebuild.build.logs import BuildLog
from imagebuild.build.order import soonest_first, stack_order
from imagebuild.build.provenance import Provenance
from imagebuild.build.secrets import require_secrets
from imagebuild.build.stack import LayerMaker
from imagebuild.build.uploads import EarlyUploads
from imagebuild.engine.interface import NO_ENGINE, BuildEngine, host_architecture
from imagebuild.lock.locking import site_for
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell
from imagebuild.model.claims import (
    BASE_ORIGIN_LABEL,
    FORMAT_LABEL,
    MADE_LABEL,
    PULLED,
    RECIPE_LABEL,
)
from imagebuild.model.errors import ImagebuildError, InputError
from imagebuild.model.progress import Meter, Reporter
from imagebuild.model.recipe import Recipe
from imagebuild.model.steps import Layer
from imagebuild.oci.image import Image, ImageInfo
from imagebuild.oci.registry import Registry
from imagebuild.publish.freshness import Freshness
from imagebuild.publish.places import find_destination
from imagebuild.publish.publisher import Publisher
from imagebuild.render.recipes import OCI, labels_of
from imagebuild.resolve.request import TargetSystem
from imagebuild.resolve.resolver import Resolver
from imagebuild.site.settings import Site
from imagebuild.util.tasks import TaskGroup
from imagebuild.verification.demands import DEFAULT_TIMEOUT

SECONDS_TO_UNWIND: Final = 5
_BACKGROUND_COMMANDS: Final = 5  # three of apt, which wait for each other, and two for bytecode
_MOST_LAYERS: Final = 125  # Docker's classic store can neither load nor pull more


@dataclass(frozen=True)
class BuildOptions:
    """The options of `build`."""

    splice: bool = True
    builder: str | None = None
    refresh: bool = False  # the base and the results of commands, and so every image
    force: bool = False
    free: bool = False  # remove each image once it has passed and been pushed
    require_gpu: bool = False
    gpu_ids: Sequence[str] | None = ()  # to test on. Empty: all. None: none
    timeout: float = DEFAULT_TIMEOUT  # of each image's tests
    push: bool = False
    hold: bool = False  # leave the public tags to a later push
    take_over: bool = False  # other projects' tags may be replaced
    engine: BuildEngine | None = None

    def why_dockerfile(self, cell: Cell) -> str | None:
        """Name what makes a builder build a cell's Dockerfile. With nothing, it is assembled."""
        if self.builder:
            return "--builder"
        if not self.splice:
            return "--no-splice"
        if content_of(cell).templates:
            return "a template"
        return None


@contextmanager
def open_session(
    plan: Plan, cells: Sequence[Cell], options: BuildOptions, reporter: Reporter
) -> Iterator["BuildSession"]:
    """Get ready to build some cells of a plan. Raises EngineError if nothing here can."""
    site, notify = site_for(plan), reporter.message
    with using_limited_cache(site, notify), Backends(options.engine, site, notify) as backends:
        backend = _choose_backend(backends, plan, cells, options)
        if not options.push:  # an image that is not here must be built, so say it before locking
            find = backend.images.find
            named = [cell for cell in cells if content_of(cell).secrets]
            require_secrets(cell for cell in named if not find(f"{plan.repository}:{cell.id}"))
        provenance, freshness = Provenance(plan, options.take_over), Freshness(site, backends)
        publisher = None
        if options.push:
            publisher = Publisher(
                plan,
                backends,
                site,
                notify,
                hold=options.hold,
                meter=Meter(reporter, "uploading"),
                require_own=provenance.require_own,
            )
            freshness = publisher.freshness
        published = None
        if publisher:
            published = PublishedResults(publisher.registry, notify)
        elif destination := find_destination(plan, site):
            published = PublishedResults(Registry(destination, site, may_be_new=True), notify)
        downloads = Meter(reporter, "downloading")
        with LayerMaker(backend.store, backend.sandbox, site, downloads) as maker:
            yield BuildSession(
                plan,
                site,
                options,
                backends,
                backend,
                maker,
                provenance,
                freshness,
                publisher,
                published,
            )


def _choose_backend(
    backends: Backends, plan: Plan, cells: Sequence[Cell], options: BuildOptions
) -> Backend:
    """Return the backend for a run. One that leaves no image here is quicker with no engine."""
    if backends.name is None and options.push and options.free:
        with_engine = backends.with_engine
        can_do_without = with_engine and _can_do_without(with_engine, plan, cells, options)
        if can_do_without and backends.allows_no_engine():
            return backends.without_engine
    backend = backends.default()
    if options.builder and backend.engine and backend.engine.is_podman:
        raise InputError("--builder names a builder of Docker's buildx.", "Add --engine docker.")
    return backend


def _can_do_without(
    backend: Backend, plan: Plan, cells: Sequence[Cell], options: BuildOptions
) -> bool:
    """Return True unless the run needs the engine's builder, images or hardware."""
    if backend.engine and not backend.engine.is_local:
        return False
    for cell in cells:
        if options.why_dockerfile(cell) or cell.platform.architecture != host_architecture():
            return False
        if backend.images.find(f"{plan.repository}:{cell.id}"):
            return False
    return True


@dataclass(frozen=True)
class BuildSession:
    """The state of one run of `build`."""

    plan: Plan
    site: Site
    options: BuildOptions
    backends: Backends
    backend: Backend
    maker: LayerMaker
    provenance: Provenance
    freshness: Freshness
    publisher: Publisher | None
    published: PublishedResults | None
    _bases: dict[str, Once[Base]] = field(default_factory=dict)
    _renewed: set[str] = field(default_factory=set)

    def start_layers(self, recipe: Recipe) -> list[Layer]:
        """Start to make the layers of a recipe's stack, if it is to be assembled. Return those."""
        if self.options.why_dockerfile(recipe.cell):
            return []
        layers = list(stack_order(recipe.layers).layers)
        if self.backend.sandbox.mixes_layers:  # an engine needs the lowest first
            layers = soonest_first(layers)
        for layer in layers:
            self.maker.start(layer, recipe.cell.python)
        return layers

    @contextmanager
    def uploading_ahead(self, recipe: Recipe, log: BuildLog) -> Iterator[Callable[[], None]]:
        """Upload the stack's layers as they are made. A block that ends well waits for that.

        Yield the function to call when the image is made.
        """
        layers = []
        for layer in self.start_layers(recipe):
            size = sum(file.size for file in layer.files)
            layers.append((self.maker.start(layer, recipe.cell.python), size))
        if self.publisher is None:
            yield lambda: None
            return
        with EarlyUploads(self.publisher.upload_early) as uploads:
            uploads.start(layers)
            yield uploads.release
            try:
                uploads.finish()
            except ImagebuildError as error:  # the image is sound, and publishing it tries again
                log.line(f"uploading ahead of the push failed: {error.message}")

    def make_image(
        self, recipe: Recipe, log: BuildLog, shell: tuple[str, ...] | None = None
    ) -> ImageInfo:
        """Make a recipe's image among the local ones, with no tag.

        With `shell`, that command is run in place of one that fails, and ShellEnded is raised.
        """
        reason = self.options.why_dockerfile(recipe.cell)
        if reason:
            self._dockerfile_builder(recipe, reason)  # before the base is fetched in vain
        kept = self._kept_results(recipe, log)
        base = self._base(recipe, kept, log)
        _require_known(base, recipe)
        labels = self._labels(recipe, base)
        if base.has_triggers:
            reason = reason or "ONBUILD in its base"
        if reason is None:
            runner = CommandRunner(self.backend.sandbox, self.backend.store, self.site, log, shell)
            image = self._assemble(recipe, base, labels, kept, runner)
            if self.backend.engine:
                log.step("loading the image into the engine")
            return self.backend.images.write(image)
        # The Dockerfile sets the others, unless a template has changed them. It lacks the project.
        own = labels_of(recipe.claims, recipe.cell)
        added = {k: v for k, v in labels.items() if own.get(k) != v or k.startswith(RECIPE_LABEL)}
        try:
            return self._dockerfile_builder(recipe, reason).build(recipe, base.image, added, log)
        except CommandError as error:
            raise self._explained(error, recipe) from error

    def _assemble(
        self,
        recipe: Recipe,
        base: Base,
        labels: dict[str, str],
        kept: KeptResults,
        runner: CommandRunner,
    ) -> Image:
        runner.log.step(ADDING_PACKAGES)
        with TaskGroup(_BACKGROUND_COMMANDS, grace=SECONDS_TO_UNWIND) as background:
            assembler = Assembler(
                recipe,
                base.image,
                self.backend.store,
                self.site,
                self.maker,
                runner,
                kept,
                background=None if runner.shell else background,
            )
            try:
                draft = assembler.plan(recipe.steps)
                _check_depth(recipe, len(base.image.layers) + len(draft.layers))
                return draft.image(labels, self.provenance.created, runner.sandbox.prepare)
            except CommandError as error:
                raise self._explained(error, recipe) from error

    def _explained(self, error: CommandError, recipe: Recipe) -> ImagebuildError:
        """Return the error for a failed command. For a compile, the index may know a way round."""
        release = None
        if error.compiles and error.compiles.archive:
            system = TargetSystem.of(recipe.cell, recipe.locked.stack.python)
            resolver = Resolver(self.site, notify=lambda _: None)
            with suppress(ImagebuildError):
                release = resolver.nearest_with_wheel(error.compiles.archive, system)
        return explained(error, self.plan.file, recipe.id, str(release or ""))

    def _dockerfile_builder(self, recipe: Recipe, reason: str) -> DockerfileBuilder:
        engine = self.backend.engine
        if engine is None:
            how = "Leave out --engine none" if self.backends.name == NO_ENGINE else "Start one"
            raise InputError(
                f"{recipe.id} needs Docker or Podman to build its Dockerfile, because of {reason}.",
                f"{how}, and name it with --engine. `steps` and `files` work without one.",
            )
        options = self.options
        return DockerfileBuilder(self.backend, engine, self.site, options.builder, options.refresh)

    def _labels(self, recipe: Recipe, base: Base) -> dict[str, str]:
        # The base's own commit and repository must not pass for this image's.
        inherited = (json.loads(base.image.config).get("config") or {}).get("Labels") or {}
        of_base = inherited.keys() & {f"{OCI}revision", f"{OCI}source"}
        return {
            **dict.fromkeys(sorted(of_base), ""),
            **labels_of(recipe.claims, recipe.cell),
            **self.provenance.labels(recipe),
            **dict(recipe.cell.service.labels),
            BASE_ORIGIN_LABEL: base.origin,
            MADE_LABEL: "final",
        }

    def _base(self, recipe: Recipe, kept: KeptResults, log: BuildLog) -> Base:
        """Return a recipe's base. Each is tried once in a run, whichever thread asks."""
        platform, refresh = recipe.cell.platform, self.options.refresh
        finder = BaseFinder(recipe.base, platform, self.backends, self.site, log.message, refresh)
        return self._bases.setdefault(
            f"{recipe.base} {platform}", Once(lambda: finder.obtain(kept))
        )()

    def _kept_results(self, recipe: Recipe, log: BuildLog) -> KeptResults:
        return KeptResults(
            self.backend.store,
            log.line,
            recipe.cell,
            [each.cell for each in self.plan.images],
            self.published,
            is_publishing=self.publisher is not None,
            renewed=self._renewed if self.options.refresh else None,
        )


def _require_known(base: Base, recipe: Recipe) -> None:
    """Refuse an imagebuild image as a base, unless it is the very one that the lock describes."""
    cell = recipe.cell
    if FORMAT_LABEL in base.image.info.labels and (not cell.own_base or base.origin != PULLED):
        raise InputError(
            f"The base {cell.base} is an imagebuild image, and its registry has not given it.",
            "Publish it with `imagebuild push`, name it as published, and run"
            " `imagebuild lock --refresh-base`.",
        )


def _check_depth(recipe: Recipe, layers: int) -> None:
    if layers > _MOST_LAYERS:
        raise InputError(
            f"{recipe.id} would have {layers} layers, and Docker's limit is {_MOST_LAYERS}.",
            "Each of its `steps` is a layer. Join some with `&&`.",
        )
