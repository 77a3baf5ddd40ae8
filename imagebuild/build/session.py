"""What the builds of one run share: the engine, the site, buildx and the publisher."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TextIO

from imagebuild.build.provenance import Provenance
from imagebuild.engine.abilities import has_bridge
from imagebuild.engine.buildx import BuildRequest, Buildx, find_buildx
from imagebuild.engine.client import Engine
from imagebuild.engine.ledger import record
from imagebuild.engine.podman import Podman, PodmanBuilder
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.errors import EngineError
from imagebuild.model.progress import Meter, Reporter
from imagebuild.model.recipe import Recipe
from imagebuild.oci.image import ImageInfo
from imagebuild.publish.changes import Freshness
from imagebuild.publish.publisher import Publisher
from imagebuild.registry.reference import Reference, is_loopback
from imagebuild.render.context import write_file
from imagebuild.render.stages import index_argument
from imagebuild.site.addresses import host_of
from imagebuild.site.files import scratch_folder, write_atomically
from imagebuild.site.locks import named_lock
from imagebuild.site.network import child_environment, hide_mirror_paths
from imagebuild.site.settings import Site
from imagebuild.site.tasks import checkpoint
from imagebuild.sources.conda import conda_tool
from imagebuild.verify.demands import DEFAULT_TIMEOUT


@dataclass
class BuildLog:
    """One image's log file. All that is written there also goes to the reporter."""

    image: str
    reporter: Reporter
    path: Path
    stream: TextIO
    started: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        """The time since the build began."""
        return time.monotonic() - self.started

    def step(self, name: str) -> None:
        """Mark the start of a step."""
        self._write(f"== {name} ({self.seconds:.1f} s)")
        self.reporter.step(self.image, name)

    def line(self, text: str) -> None:
        """Add a line of detail."""
        self._write(text)
        self.reporter.detail(self.image, text)

    def message(self, text: str) -> None:
        """Add a line that the user should read."""
        self._write(text)
        self.reporter.message(text)

    def _write(self, text: str) -> None:
        checkpoint()
        if not self.stream.closed:  # a background upload may outlive a failed build
            print(text, file=self.stream, flush=True)


@contextmanager
def open_log(folder: Path, image: str, reporter: Reporter) -> Iterator[BuildLog]:
    """Start an image's log in `.imagebuild/logs`, in place of its last one."""
    path = folder / ".imagebuild" / "logs" / f"{image}.log"
    write_atomically(path.parent.parent / ".gitignore", "*\n")
    path.parent.mkdir(exist_ok=True)
    with path.open("w", encoding="utf-8") as stream:
        yield BuildLog(image, reporter, path, stream)


@dataclass(frozen=True)
class BuildOptions:
    """The options of `build`."""

    splice: bool = True
    builder: str | None = None
    refresh: bool = False  # the base and the system packages, and so every image
    force: bool = False
    free: bool = False  # remove each image once it has passed and been pushed
    require_gpu: bool = False
    gpu_ids: Sequence[str] | None = ()  # to test on. Empty: all. None: none
    timeout: float = DEFAULT_TIMEOUT  # of each image's tests


class BuildSession:
    """The state of one run of `build`, and the way to build a stage of a Dockerfile."""

    def __init__(
        self,
        engine: Engine,
        site: Site,
        options: BuildOptions,
        provenance: Provenance,
        publisher: Publisher | None,
        downloads: Meter | None = None,
    ) -> None:
        self.downloads = downloads
        self.engine = engine
        self.site = site
        self.options = options
        self.provenance = provenance
        self.publisher = publisher
        self.freshness = publisher.freshness if publisher else Freshness(site, engine)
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
    ) -> ImageInfo:
        """Build one target of the Dockerfile. `start` is a local image to test the network in."""
        buildx = self._find_buildx(log)
        secrets = {"ca": self.site.ca_bundle, "netrc": self.site.netrc}  # no layer keeps these
        mirrors = build_arguments(self.site)
        private = {name: mirrors.pop(name) for name in _private_arguments(recipe) & mirrors.keys()}
        private["SYSTEM_MIRRORS"] = " ".join(map(" ".join, self.site.system_mirrors.items()))
        with scratch_folder() as scratch:
            context, secrets["mirrors"] = Path(scratch, "context"), Path(scratch, "mirrors")
            write_atomically(
                Path(scratch, "mirrors"), "".join(f"{k}={v}\n" for k, v in private.items())
            )
            _write_context(recipe, context, with_project=target == "final")
            request = BuildRequest(
                context=context,
                dockerfile=context / recipe.home / "Dockerfile",
                target=target,
                platform=recipe.cell.platform,
                arguments={**mirrors, **arguments},
                labels={MADE_LABEL: target, **labels},
                secrets={name: path for name, path in secrets.items() if path},
                named_contexts=named_contexts or {},
                host_network=self._needs_host_network(start, log) or _names_loopback(recipe),
                no_cache=no_cache,
                quick_gzip=self.engine.has_containerd_store,
            )
            digests = buildx.build(request, log.line, partial(hide_mirror_paths, site=self.site))
        image = next(filter(None, map(self.engine.find_image, digests)), None)
        if image is None:
            raise EngineError(
                f"The builder {buildx.builder} did not hand its image to this engine.",
                "Use a builder with the remote, kubernetes or docker-container driver.",
            )
        record(image.id)
        return image

    def _find_buildx(self, log: BuildLog) -> Buildx | PodmanBuilder:
        if isinstance(self.engine, Podman):
            return PodmanBuilder(self.engine.program, child_environment(self.site))
        if self.engine.is_podman:
            raise EngineError("Building with Podman needs its command.", "Put `podman` on PATH.")
        with named_lock("buildx"):
            if self._buildx is None:
                self._buildx = site_buildx(self.site, self.options.builder, log.message)
            return self._buildx

    def _needs_host_network(self, image: str, log: BuildLog) -> bool:
        if self.options.builder:  # the engine's bridge says nothing about a builder's
            return uses_loopback(self.site)
        if self._has_bridge is None:
            self._has_bridge = has_bridge(self.engine, image)
            if not self._has_bridge:
                log.message("The engine has no usable bridge network, so builds use the host's.")
        return not self._has_bridge or uses_loopback(self.site)


def _write_context(recipe: Recipe, folder: Path, *, with_project: bool) -> None:
    """Copy a build's files, so that the image matches its hash even if they change meanwhile."""
    files = {recipe.home + name: file for name, file in recipe.context.items()}
    files.pop(f"{recipe.home}Dockerfile.dockerignore", None)  # these are chosen already
    for name, file in (files | dict(recipe.project if with_project else {})).items():
        write_file(folder / name, file)
    for parent, _, _ in os.walk(folder):  # or the user's umask would reach the image
        Path(parent).chmod(0o755)


def _private_arguments(recipe: Recipe) -> set[str]:
    """Name the mirrors to pass as a secret: the last stage uses them, and its history is kept.

    A user's template that declares one gets it as a build argument, since it reads no secret.
    """
    return {"APT_MIRROR", "PYTHON_INDEX"} - {*recipe.template_arguments}


def _names_loopback(recipe: Recipe) -> bool:
    sources = recipe.locked.sources
    files = (*recipe.locked.wheels, *(each.archive for each in sources if each.archive))
    addresses = (*(file.address for file in files), *(each.package.git or "" for each in sources))
    return any(is_loopback(host_of(each)) for each in addresses if each.startswith(("http", "git")))


def site_buildx(site: Site, builder: str | None, notify: Callable[[str], None]) -> Buildx:
    """Return buildx with the site's network settings, fetching it if this host has none."""
    return find_buildx(
        child_environment(site),
        builder,
        install=lambda: conda_tool("docker-buildx", site, notify) / "bin/docker-buildx",
    )


def build_arguments(site: Site) -> dict[str, str | None]:
    """Return the site's mirrors and proxies as build arguments."""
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


def uses_loopback(site: Site) -> bool:
    """Return True if a mirror or a proxy is on loopback, so a build needs the host's network."""
    proxies = (address for name, address in site.proxies.items() if name != "no_proxy")
    return any(is_loopback(host_of(address)) for address in (*site.mirrors, *proxies))
