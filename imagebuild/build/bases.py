"""What an image is built on: its base, which is found here, pulled or bootstrapped."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from imagebuild.backends import Backend, Backends
from imagebuild.build.bootstrap import bootstrap_debian
from imagebuild.build.draft import DEFAULT_PATH, NO_TIME
from imagebuild.build.kept import KeptResults
from imagebuild.compat.bases import describe_base
from imagebuild.engine.interface import NO_ENGINE, host_architecture
from imagebuild.engine.ledger import record
from imagebuild.model.claims import BOOTSTRAPPED, MADE_LABEL, PULLED, UNCHECKED
from imagebuild.model.errors import NetworkError
from imagebuild.model.stack import Platform
from imagebuild.oci.image import Image, StoredLayer
from imagebuild.oci.pulling import pull_image
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import key_of
from imagebuild.oci.streams import file_chunks
from imagebuild.publish.freshness import base_record
from imagebuild.site.settings import Site
from imagebuild.util.locks import named_lock

BOOTSTRAP_REPOSITORY: Final = "imagebuild-bootstrap"


@dataclass(frozen=True)
class Base:
    """A base image in the store, and where it came from."""

    image: Image
    origin: str

    @property
    def has_triggers(self) -> bool:
        """Whether it has ONBUILD instructions, other than arguments, which only a builder runs."""
        triggers = (json.loads(self.image.config).get("config") or {}).get("OnBuild") or ()
        return any(not trigger.upper().startswith("ARG ") for trigger in triggers)


@dataclass(frozen=True)
class BaseFinder:
    """Gets a base into the store, from the nearest place that has it."""

    name: str  # with its digest, where the lock has one
    platform: Platform
    backends: Backends
    site: Site
    notify: Callable[[str], None]
    refresh: bool = False

    def obtain(self, kept: KeptResults) -> Base:
        """Return the base or, if no one gives it, a stand-in. Raises NetworkError."""
        store, record_name = self.backends.store, base_record(self.name, self.platform)
        with named_lock(record_name):
            in_engine = self._in_engine(self.name, self._mirrored)
            local = in_engine or store.find_image(record_name)
            if local and not self.refresh:
                return Base(local, PULLED)
            try:
                image = self._pull(engine_first=in_engine is not None)
            except NetworkError as error:
                if local is None:
                    return self._stand_in(error, kept)
                self.notify(f"{self.name} could not be pulled again, so the local copy serves.")
                return Base(local, PULLED)
            store.save_image(image, record_name)
            return Base(image, PULLED)

    @property
    def _mirrored(self) -> str:
        return str(Reference.parse(self.name).through(self.site.registry_mirror))

    @property
    def _engine(self) -> Backend | None:
        return None if self.backends.name == NO_ENGINE else self.backends.with_engine

    def _in_engine(self, *references: str) -> Image | None:
        if self._engine is None:
            return None
        for reference in references:
            found = self._engine.images.find(reference)
            if found and found.architecture == self.platform.architecture:
                return self._engine.images.read(found.id)
        return None

    def _pull(self, *, engine_first: bool) -> Image:
        """Pull the base. The engine may have mirrors and logins of its own, or a copy to renew."""
        if engine_first:
            with suppress(NetworkError):
                return self._pull_with_engine()
        try:
            reference = Reference.parse(self._mirrored)
            registry = Registry(reference, self.site)
            remote = registry.read_image(reference.version, self.platform)
            if remote is None or remote.architecture not in ("", self.platform.architecture):
                raise NetworkError(f"{reference.registry} has no such image for {self.platform}.")
            return pull_image(registry, remote, self.backends.store)
        except NetworkError:
            # The classic store keeps one platform under a name, so another's must not be replaced.
            if self._engine and not engine_first and not self._engine.images.find(self._mirrored):
                with suppress(NetworkError):
                    return self._pull_with_engine()
            raise

    def _pull_with_engine(self) -> Image:
        assert self._engine is not None
        images = self._engine.images
        return images.read(images.pull(self._mirrored, self.platform).id)

    def _stand_in(self, error: NetworkError, kept: KeptResults) -> Base:
        if _registry_has(self._mirrored, self.site):  # so the fault may pass
            raise error
        unpinned = self.name.partition("@")[0]  # `docker load` keeps no digest
        if loaded := self._in_engine(unpinned):
            self.notify(
                f"{self.name} cannot be pulled, so {unpinned} serves, its digest unchecked."
            )
            return Base(loaded, UNCHECKED)
        suite = describe_base(self.name).debian_suite
        if suite is None or host_architecture() != self.platform.architecture:
            raise NetworkError(
                f"Cannot pull {self.name}. {error.message}",
                "Check the base's name and the network, or name a registry mirror in the site"
                " settings. Only Debian for this machine's processor can be bootstrapped.",
            ) from error
        reference = f"{BOOTSTRAP_REPOSITORY}:debian-{suite}"
        self.notify(
            f"No registry gives {self.name}. The base is {reference}, bootstrapped from Debian's"
            " archive."
        )
        key = key_of("bootstrap", suite, self.platform)
        layer = kept.result(key, lambda: self._bootstrap(suite, reference), may_vary=True)
        image = _debian_image(layer, key, self.platform)
        if self._engine and (self.refresh or not self._engine.images.find(reference)):
            record(self._engine.images.write(image, [reference]).id)  # for plain `docker build`
        return Base(image, BOOTSTRAPPED)

    def _bootstrap(self, suite: str, reference: str) -> StoredLayer:
        if not self.refresh and (earlier := self._in_engine(reference)):
            return earlier.layers[0]
        with self.backends.store.scratch() as scratch:
            archive = scratch / "base.tar"
            bootstrap_debian(suite, archive, self.site, self.notify, self.backends.bubblewrap)
            return self.backends.store.keep_tar(file_chunks(archive))


def _registry_has(name: str, site: Site) -> bool:
    reference = Reference.parse(name)
    with suppress(NetworkError):
        return Registry(reference, site).digest(reference.version) is not None
    return False


def _debian_image(root: StoredLayer, key: str, platform: Platform) -> Image:
    config = {
        "architecture": platform.architecture,
        "os": "linux",
        "created": NO_TIME,
        "config": {
            "Env": [f"PATH={DEFAULT_PATH}"],
            "Cmd": ["bash"],
            "Labels": {MADE_LABEL: "base"},
        },
        "rootfs": {"type": "layers", "diff_ids": [root.diff_id]},
        "history": [{"created": NO_TIME, "comment": key}],
    }
    return Image(json.dumps(config).encode(), (root,))
