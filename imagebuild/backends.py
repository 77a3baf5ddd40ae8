"""Chooses where images are kept and commands run: in an engine, or in the store and bubblewrap."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self, get_args

from imagebuild.engine import ledger
from imagebuild.engine.abilities import gpu_route
from imagebuild.engine.bubblewrap.sandbox import Bubblewrap, find_bubblewrap
from imagebuild.engine.client import Engine
from imagebuild.engine.connecting import connect_engine
from imagebuild.engine.containers import EngineSandbox
from imagebuild.engine.interface import NO_ENGINE, BuildEngine
from imagebuild.engine.loading import EngineImages
from imagebuild.engine.sandbox import Sandbox
from imagebuild.fetch.conda import conda_tool
from imagebuild.fetch.downloads import fetch_file
from imagebuild.model.errors import EngineError, ImagebuildError
from imagebuild.oci.image import ImageInfo, LocalImages
from imagebuild.oci.local import StoredImages
from imagebuild.oci.reference import is_loopback
from imagebuild.oci.store import Store
from imagebuild.probe.driver import has_device
from imagebuild.site.addresses import host_of
from imagebuild.site.settings import Site


@dataclass(frozen=True)
class Backend:
    """A place for this machine's images, and the sandbox that can run them."""

    store: Store
    images: LocalImages
    engine: Engine | None
    open_sandbox: Callable[[], Sandbox]  # gives the same one each time

    @property
    def sandbox(self) -> Sandbox:
        """The sandbox. Raises SandboxError if this host allows none."""
        return self.open_sandbox()

    def may_have_gpu(self) -> bool:
        """Return False if it is plain, with no image to try, that its sandbox has no GPU."""
        if self.engine:
            return gpu_route(self.engine) is not None
        return has_device()


class Backends:
    """This machine's two backends. Each is connected when it is first needed.

    `name` is the engine that the user chose, here or in IMAGEBUILD_ENGINE.
    """

    def __init__(self, name: BuildEngine | None, site: Site, notify: Callable[[str], None]) -> None:
        self.name = name or _engine_in_environment()
        self.store = Store(partial(fetch_file, site=site))
        self._site = site
        self._notify = notify
        self._scope = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scope.close()

    def default(self) -> Backend:
        """Return the backend to build with. Raises EngineError if neither works."""
        if self.name != NO_ENGINE and (backend := self.with_engine):
            return backend
        try:
            self.without_engine.open_sandbox()
        except ImagebuildError as error:
            return self._engine_in_place_of_sandbox(error)
        if self.name is None:
            self._notify("No container engine answers, so imagebuild works without one.")
        return self.without_engine

    def _engine_in_place_of_sandbox(self, error: ImagebuildError) -> Backend:
        connected = self._connected
        if isinstance(connected, Backend):
            self._notify(f"The container engine is used after all. {error.message}")
            self.name = None
            return connected
        if sys.platform != "linux":
            raise connected
        raise EngineError(
            f"{connected.message} {error.message}", f"{connected.remedy} Or: {error.remedy}"
        )

    def allows_no_engine(self) -> bool:
        """Return True if this host can run commands without an engine."""
        try:
            self.without_engine.open_sandbox()
        except ImagebuildError:
            return False
        return True

    def holding(self, reference: str) -> tuple[Backend, ImageInfo] | None:
        """Return the local image with this name or id, and the backend that holds it."""
        stored = None
        if self.name in (None, NO_ENGINE):
            stored = self.without_engine.images.find(reference)
        # A build with an engine takes its name from the store, so one that is here is newer.
        if stored and (self.name == NO_ENGINE or stored.id in ledger.recorded()):
            return self.without_engine, stored
        backend = None if self.name == NO_ENGINE else self.with_engine
        if backend and (image := backend.images.find(reference)):
            return backend, image
        return (self.without_engine, stored) if stored else None

    @property
    def with_engine(self) -> Backend | None:
        """The engine's backend, if one answers. If the user named it, its silence is an error."""
        connected = self._connected
        if isinstance(connected, Backend):
            return connected
        if self.name in (None, NO_ENGINE):
            return None
        raise connected

    @cached_property
    def _connected(self) -> Backend | EngineError:
        try:
            engine = connect_engine(None if self.name == NO_ENGINE else self.name)
        except EngineError as error:
            return error
        images = EngineImages(engine, self.store)

        @cache
        def open_sandbox() -> Sandbox:
            sandbox = EngineSandbox(images, host_network=uses_loopback(self._site))
            return self._scope.enter_context(sandbox)

        return Backend(self.store, images, engine, open_sandbox)

    @cached_property
    def without_engine(self) -> Backend:
        """The backend of the store and bubblewrap."""

        @cache
        def open_sandbox() -> Sandbox:
            return self._scope.enter_context(Bubblewrap(self.bubblewrap(), self.store))

        return Backend(self.store, StoredImages(self.store, self._site), None, open_sandbox)

    def bubblewrap(self) -> Path:
        """Return a bubblewrap that works on this host, fetching it if need be."""
        return find_bubblewrap(
            lambda: conda_tool("bubblewrap", self._site, self._notify) / "bin/bwrap"
        )


def _engine_in_environment() -> BuildEngine | None:
    """Return the engine that IMAGEBUILD_ENGINE names. It may also name one that only `run` has."""
    names: tuple[BuildEngine, ...] = get_args(BuildEngine)
    return next((name for name in names if name == os.environ.get("IMAGEBUILD_ENGINE")), None)


def uses_loopback(site: Site) -> bool:
    """Return True if a mirror or a proxy is on loopback, so a build needs the host's network."""
    proxies = (address for name, address in site.proxies.items() if name != "no_proxy")
    return any(is_loopback(host_of(address)) for address in (*site.mirrors, *proxies))
