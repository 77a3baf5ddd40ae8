"""What the builds of one run share: the engine, buildx, the bases and the system images."""

import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Protocol, TextIO, TypeVar

from docker.context import ContextAPI

from imagebuild.build.base import BaseImage, obtain_base
from imagebuild.build.destination import Destination
from imagebuild.engine.abilities import has_bridge
from imagebuild.engine.buildx import BuildRequest, Buildx
from imagebuild.engine.client import Engine, Image, PullError
from imagebuild.engine.ledger import named_lock, record
from imagebuild.model.cell import DEFAULT_BASE
from imagebuild.model.claims import BASE_ORIGIN_LABEL, MADE_LABEL
from imagebuild.model.errors import EngineError, ImagebuildError
from imagebuild.model.recipe import Recipe
from imagebuild.publish.freshness import has_right_base
from imagebuild.registry.reference import Reference, is_loopback
from imagebuild.render.stack import index_argument
from imagebuild.site.files import cache_folder, write_atomically
from imagebuild.site.logins import host_of
from imagebuild.site.network import child_environment
from imagebuild.site.settings import Site
from imagebuild.sources.conda import conda_tool

SYSTEM_REPOSITORY: Final = "imagebuild-system"
_Made = TypeVar("_Made")


class Watcher(Protocol):
    def step(self, image: str, name: str) -> None:
        """An image has reached its next step."""

    def detail(self, image: str, text: str) -> None:
        """The latest line of its log."""

    def notice(self, text: str) -> None:
        """Something that the user should read."""

    def done(self, image: str) -> None: ...


class StoppedError(Exception):
    """The run was interrupted."""


class Stoppable:
    """Only the main thread hears Ctrl-C. After `stop`, another unwinds at its next report."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._is_stopped = False

    def stop(self) -> None:
        self._is_stopped = True

    def check(self) -> None:
        if self._is_stopped:
            raise StoppedError

    def step(self, image: str, name: str) -> None:
        self.check()
        self._watcher.step(image, name)

    def detail(self, image: str, text: str) -> None:
        self.check()
        self._watcher.detail(image, text)

    def notice(self, text: str) -> None:
        self._watcher.notice(text)

    def done(self, image: str) -> None:
        self._watcher.done(image)


@dataclass
class BuildLog:
    image: str
    watcher: Watcher
    stream: TextIO
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def step(self, name: str) -> None:
        self._write(f"== {name} ({self.seconds:.1f} s)")
        self.watcher.step(self.image, name)

    def line(self, text: str) -> None:
        self._write(text)
        self.watcher.detail(self.image, text)

    def notice(self, text: str) -> None:
        self._write(text)
        self.watcher.notice(text)

    def _write(self, text: str) -> None:
        if not self.stream.closed:  # a background upload may outlive a failed build
            print(text, file=self.stream, flush=True)


def log_path(folder: Path, image: str) -> Path:
    return folder / ".imagebuild" / "logs" / f"{image}.log"


@contextmanager
def open_log(folder: Path, image: str, watcher: Watcher) -> Iterator[BuildLog]:
    path = log_path(folder, image)
    write_atomically(path.parent.parent / ".gitignore", "*\n")
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as stream:
        yield BuildLog(image, watcher, stream)


@dataclass(frozen=True)
class BuildOptions:
    splice: bool = True
    builder: str | None = None
    refresh: bool = False  # the base and the system packages, and so every image
    force: bool = False
    free: bool = False  # remove each image once it has passed and been pushed
    require_gpu: bool = False


class BuildSession:
    def __init__(
        self, engine: Engine, site: Site, options: BuildOptions, destination: Destination | None
    ) -> None:
        self.engine = engine
        self.site = site
        self.options = options
        self.destination = destination
        self._buildx: Buildx | None = None
        self._has_bridge: bool | None = None

    def build_stage(
        self,
        recipe: Recipe,
        target: str,
        log: BuildLog,
        *,
        start: str,
        arguments: Mapping[str, str],
        labels: Mapping[str, str],
        named_contexts: Mapping[str, str] | None = None,
        no_cache: bool = False,
    ) -> Image:
        """Build one target of the Dockerfile. `start` is a local image to try the network in."""
        buildx = self._find_buildx(log)
        # A copy, so that the image matches its hash even if `dockerfiles/` changes meanwhile.
        with tempfile.TemporaryDirectory(prefix="imagebuild-") as context:
            for name, file in recipe.context.items():
                write_atomically(Path(context, name), file.data, executable=file.executable)
            for folder in Path(context).glob("*/**/"):  # or the user's umask would reach the image
                folder.chmod(0o755)
            request = BuildRequest(
                context=Path(context),
                target=target,
                platform=recipe.cell.platform,
                arguments={**build_arguments(self.site), **arguments},
                labels={MADE_LABEL: target, **labels},
                secrets=build_secrets(self.site),
                named_contexts=named_contexts or {},
                host_network=self._needs_host_network(start, log),
                no_cache=no_cache,
                quick_gzip=self.engine.has_containerd_store,
            )
            digests = buildx.build(request, log.line)
        image = next(filter(None, map(self.engine.find_image, digests)), None)
        if image is None:
            raise EngineError(
                f"The builder {buildx.builder} did not hand its image to this engine.",
                "Use a builder with the remote, kubernetes or docker-container driver.",
            )
        record(image.id)
        return image

    def _find_buildx(self, log: BuildLog) -> Buildx:
        with named_lock("buildx"):
            if self._buildx is None:
                self._buildx = find_buildx(self.site, self.options.builder, log.notice)
            return self._buildx

    def _needs_host_network(self, image: str, log: BuildLog) -> bool:
        if self.options.builder:  # the engine's bridge says nothing about a builder's
            return uses_loopback(self.site)
        if self._has_bridge is None:
            self._has_bridge = has_bridge(self.engine, image)
            if not self._has_bridge:
                log.notice("The engine has no usable bridge network, so builds use the host's.")
        return not self._has_bridge or uses_loopback(self.site)


class SystemImages:
    """The bases and the system images of one run. Each is tried once, whichever thread asks."""

    def __init__(self, workshop: BuildSession) -> None:
        self._workshop = workshop
        self._bases: dict[str, BaseImage | ImagebuildError] = {}
        self._references: dict[str, str | ImagebuildError] = {}
        self._published: set[str] = set()

    def base(self, recipe: Recipe, log: BuildLog) -> BaseImage:
        shop, platform = self._workshop, recipe.cell.platform
        refresh = shop.options.refresh
        return _once(
            self._bases,
            f"base-{recipe.system_hash}",
            lambda: obtain_base(
                recipe.base, platform, shop.engine, shop.site, refresh=refresh, notify=log.notice
            ),
        )

    def reference(self, recipe: Recipe, log: BuildLog) -> str:
        """The name under which the engine has this recipe's system image."""
        return _once(
            self._references,
            _public_tag(recipe),
            lambda: self._pull(recipe, log) or self._build(recipe, log),
        )

    def publish(self, recipe: Recipe) -> None:
        """For later runs on other machines. Call it once an image on top has been published."""
        tag, destination = _public_tag(recipe), self._workshop.destination
        reference = self._references.get(tag)
        if destination and isinstance(reference, str) and tag not in self._published:
            destination.publish_system(self._workshop.engine.image(reference).id, tag)
            self._published.add(tag)

    def _pull(self, recipe: Recipe, log: BuildLog) -> str | None:
        shop = self._workshop
        if shop.destination is None or shop.options.refresh:
            return None
        published = f"{shop.destination.repository}:{_public_tag(recipe)}"
        with suppress(PullError):
            image = shop.engine.pull(published, recipe.cell.platform)
            record(image.id)
            reference = self._tag(image, recipe, image.id)
            shop.engine.remove_image(published)
            if has_right_base(image.labels, recipe, shop.site):
                log.line(f"Reusing {published}")
                self._published.add(_public_tag(recipe))
                return reference
        return None

    def _build(self, recipe: Recipe, log: BuildLog) -> str:
        shop = self._workshop
        base = self.base(recipe, log)
        if not shop.options.refresh and shop.engine.find_image(_local_name(recipe, base.id)):
            return _local_name(recipe, base.id)
        log.step("system")
        image = shop.build_stage(
            recipe,
            "system",
            log,
            start=base.id,
            arguments={"BASE": base.reference},
            labels={BASE_ORIGIN_LABEL: base.origin},
            no_cache=shop.options.refresh,
        )
        return self._tag(image, recipe, base.id)

    def _tag(self, image: Image, recipe: Recipe, origin_id: str) -> str:
        self._workshop.engine.tag(image.id, _local_name(recipe, origin_id))
        return _local_name(recipe, origin_id)


def _public_tag(recipe: Recipe) -> str:
    return f"system-{recipe.system_hash}"


def _local_name(recipe: Recipe, origin_id: str) -> str:
    return f"{SYSTEM_REPOSITORY}:{recipe.system_hash}-{origin_id.removeprefix('sha256:')[:8]}"


def _once(known: dict[str, _Made | ImagebuildError], key: str, make: Callable[[], _Made]) -> _Made:
    with named_lock(key):
        if key not in known:
            try:
                known[key] = make()
            except ImagebuildError as error:
                known[key] = error
    outcome = known[key]
    if isinstance(outcome, ImagebuildError):
        raise outcome
    return outcome


def build_arguments(site: Site) -> dict[str, str | None]:
    fetch_base = Reference.parse(DEFAULT_BASE)
    mirrors = {
        "FETCH_BASE": site.registry_mirror and str(fetch_base.through(site.registry_mirror)),
        "APT_MIRROR": site.apt_mirror,
        "PYTHON_INDEX": site.python_index,
        "CONDA_CHANNEL": site.conda_channel,
        "GIT_MIRRORS": " ".join(f"{old} {new}" for old, new in site.git_mirrors.items()),
        **{index_argument(source): address for source, address in site.vendor_indexes.items()},
    }
    # The engine keeps these out of the history and the cache's keys.
    proxies = dict.fromkeys(site.proxies)
    return {name: value for name, value in mirrors.items() if value} | proxies


def build_secrets(site: Site) -> dict[str, Path]:
    return {name: path for name, path in [("ca", site.ca_bundle), ("netrc", site.netrc)] if path}


def uses_loopback(site: Site) -> bool:
    """Then a build must share the host's network to reach a mirror or a proxy."""
    addresses = [
        site.apt_mirror,
        site.python_index,
        site.conda_channel,
        *site.vendor_indexes.values(),
        *site.git_mirrors.values(),
        *(address for name, address in site.proxies.items() if name != "no_proxy"),
    ]
    return any(is_loopback(host_of(address)) for address in addresses if address)


def find_buildx(site: Site, builder: str | None, notify: Callable[[str], None]) -> Buildx:
    """With no `builder`, the engine's own: the selected one may not see the engine's images."""
    environment = child_environment(site)
    program: tuple[str, ...] = ("docker", "buildx")
    if not _works(program):
        program = (str(conda_tool("docker-buildx", site, notify) / "bin" / "docker-buildx"),)
        if builder is None:  # buildx keeps state, and ours stays out of the user's home
            environment.setdefault("BUILDX_CONFIG", str(cache_folder("buildx")))
    return Buildx(program, builder or _context_name(), environment)


def _works(program: tuple[str, ...]) -> bool:
    if shutil.which(program[0]) is None:
        return False
    return subprocess.run([*program, "version"], capture_output=True).returncode == 0


def _context_name() -> str:
    if os.environ.get("DOCKER_HOST"):
        return "default"
    context = ContextAPI.get_current_context()
    return os.environ.get("DOCKER_CONTEXT") or (context.Name if context else "default")
