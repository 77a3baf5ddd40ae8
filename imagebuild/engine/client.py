"""Docker or Podman through their HTTP API, with the Docker SDK."""

import json
import tarfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Final

import docker
import docker.credentials
import docker.errors
import requests
import urllib3
from docker.errors import APIError
from docker.types import Ulimit

from imagebuild.engine.interface import (
    ContainerSpec,
    is_hollow,
    no_engine_error,
    uses_containerd_store,
    with_settings_of,
)
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import DiskError, EngineError, NetworkError
from imagebuild.model.sizes import MIB
from imagebuild.oci.image import ImageInfo
from imagebuild.util.disks import is_full_disk

TIMEOUT_SECONDS: Final = 600  # removing or unpacking a 7 GB image is one silent request
_BROKEN_CONNECTION = (
    docker.errors.DockerException,
    docker.credentials.StoreError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,  # in the middle of a stream
)

# A record names its command. Each stage of our Dockerfiles ends with a script from this folder.
_OUR_STEP = "/imagebuild/"
_PRUNE_BATCH = 100
_LISTING_ATTEMPTS = 5
_REMOVAL_SECONDS = 60
_POLL_SECONDS = 0.02


class PullError(NetworkError):
    """The engine could not pull an image."""


def full_disk() -> DiskError:
    """Make the error for an engine whose disk is full."""
    return DiskError(
        "The engine's disk is full.", "Free some space: `imagebuild clean` is a start."
    )


@contextmanager
def engine_errors() -> Iterator[None]:
    """Turn whatever the SDK raises into one of our errors."""
    try:
        yield
    except docker.errors.APIError as error:
        reason = str(error.explanation or error)
        if is_full_disk(reason):
            raise full_disk() from error
        raise EngineError(f"The container engine refused: {reason}") from error
    except _BROKEN_CONNECTION as error:
        raise no_engine_error(str(error)) from error


class Engine:
    """A `ContainerEngine` on the HTTP API, which can also move images and layers."""

    program: tuple[str, ...] = ("docker",)  # its own command

    def __init__(self, api: docker.APIClient) -> None:
        self.api = api

    @cached_property
    def info(self) -> Mapping[str, Any]:
        with engine_errors():
            return dict(self.api.info())

    @property
    def identity(self) -> str:
        """A text that differs between engines, and stays when one restarts."""
        if self.is_podman:  # it makes up a new id for each answer
            return f"{self.info['Name']}:{self.info['DockerRootDir']}"
        return str(self.info["ID"])

    @cached_property
    def architecture(self) -> str:
        """The engine's processor, such as `amd64`."""
        with engine_errors():
            return str(self.api.version()["Arch"])

    @property
    def has_containerd_store(self) -> bool:
        """Whether it keeps images in containerd's store, not the classic one."""
        return uses_containerd_store(self.info)

    @property
    def is_podman(self) -> bool:
        return "BuildahVersion" in self.info

    @property
    def is_rootless(self) -> bool:
        """Whether it runs without root, so that its containers cannot have the caller's groups."""
        return any("rootless" in option for option in self.info.get("SecurityOptions") or ())

    @cached_property
    def has_other_users(self) -> bool:
        """Whether a container can run as another user than root."""
        return True

    @property
    def is_local(self) -> bool:
        """Whether it answers on a local socket. It may still run in a virtual machine."""
        return self.api.base_url == "http+docker://localhost"

    def has_default_network(self) -> bool:
        with engine_errors():
            return any(network["Name"] in ("bridge", "podman") for network in self.api.networks())

    def find_image(self, reference: str) -> ImageInfo | None:
        with engine_errors(), suppress(docker.errors.NotFound):
            details = self.api.inspect_image(reference)
            if is_hollow(details):
                with suppress(APIError):
                    container = self.api.create_container(
                        details["Id"], "true", use_config_proxy=False
                    )["Id"]
                    details = with_settings_of(self.api.inspect_container(container), details)
                    self.remove_container(container)
            return ImageInfo.from_inspection(details)
        return None

    def has_image(self, reference: str) -> bool:
        """Return True if the engine has an image with this name or id."""
        with engine_errors(), suppress(docker.errors.NotFound):
            self.api.inspect_image(reference)
            return True
        return False

    def image(self, reference: str) -> ImageInfo:
        """Return an image that is known to exist. Raises EngineError if it has gone."""
        if (image := self.find_image(reference)) is None:
            raise EngineError(f"The image {reference} is gone from the engine.", "Try again.")
        return image

    def images_labelled(self, label: str) -> list[ImageInfo]:
        return list(filter(None, map(self.find_image, self.ids_labelled(label))))

    def ids_labelled(self, label: str) -> list[str]:
        """List the ids of the images that have a label, newest first."""
        ask = partial(self.api.images, filters={"label": label})
        with engine_errors():
            for _ in range(_LISTING_ATTEMPTS):
                with suppress(docker.errors.NotFound):  # containerd's, if an image goes meanwhile
                    return [summary["Id"] for summary in ask()]
            return [summary["Id"] for summary in ask()]

    def run_container(self, spec: ContainerSpec) -> tuple[bool, str]:
        with self.created_container(spec, {"log_config": {"type": "json-file"}}) as container:
            try:
                self.api.start(container)
            except docker.errors.APIError as error:
                return False, str(error.explanation)
            failed = self.api.wait(container)["StatusCode"] != 0
            return not failed, self.api.logs(container, stderr=failed).decode(errors="replace")

    @contextmanager
    def created_container(
        self, spec: ContainerSpec, host_settings: Mapping[str, Any], **settings: Any
    ) -> Iterator[str]:
        """Create a container that lasts as long as the block, with further settings of the SDK."""
        environment = dict(spec.environment)
        if spec.gpus:
            host_settings = {**spec.gpus.host_settings(spec.gpu_ids), **host_settings}
            environment |= spec.gpus.variables(spec.gpu_ids)
        with engine_errors():
            host_config = self.api.create_host_config(
                init=spec.init or None,
                ulimits=[Ulimit(name=name, soft=n, hard=n) for name, n in spec.ulimits.items()],
                **{"network_mode": "default" if spec.network else "none", **host_settings},
            )
            container: str = self.api.create_container(
                spec.image,
                entrypoint=list(spec.command),
                environment=environment,
                host_config=host_config,
                **{"labels": {MADE_LABEL: "container"}, **settings},
            )["Id"]
            try:
                yield container
            finally:
                self.remove_container(container)

    def remove_container(self, container: str) -> None:
        """Remove a container and its volumes, or wait for the engine to finish removing it."""
        try:
            self.api.remove_container(container, force=True, v=True)
        except docker.errors.APIError:
            # The engine's own wait may never answer if the removal ends just as that begins.
            deadline = time.monotonic() + _REMOVAL_SECONDS
            with suppress(docker.errors.APIError):  # it has gone
                while time.monotonic() < deadline:
                    self.api.inspect_container(container)
                    time.sleep(_POLL_SECONDS)

    def pull(self, reference: str, platform: str) -> ImageInfo:
        """Pull an image with Docker's stored login. Raises PullError with the engine's reason."""
        failure = self._try_pull_as_user(reference, platform)
        if failure or (image := self.find_image(reference)) is None:
            raise PullError(f"Cannot pull {reference}: {failure or ''}")
        return image

    def try_load(self, archive: Iterator[bytes]) -> str | None:
        """Load an image archive. Return the engine's reason if that fails."""
        return self._transfer(self.api.load_image, archive)

    @contextmanager
    def saved_image(self, image: ImageInfo) -> Iterator[Iterator[bytes]]:
        """Stream the archive that `docker save` would write, for the block to unpack."""
        query = {}
        # Unless told, containerd's store saves the engine's own platform, which it may not have.
        if self.has_containerd_store and image.architecture not in ("", self.architecture):
            query["platform"] = json.dumps({"os": "linux", "architecture": image.architecture})
        address = f"{self.api.base_url}/v{self.api.api_version}/images/{image.id}/get"
        with engine_errors(), self.api.get(address, params=query, stream=True) as answer:
            try:
                answer.raise_for_status()
                yield answer.iter_content(MIB)
            except requests.HTTPError as error:
                docker.errors.create_api_error_from_http_exception(error)
            except (tarfile.TarError, requests.RequestException) as error:
                raise _lost_engine() from error

    def unpacked_size(self, image: ImageInfo) -> int:
        """Return the size of an image's files. containerd's store reports that of its blobs."""
        if self.has_containerd_store:
            with engine_errors(), suppress(APIError):
                steps = self.api.history(image.id) or ()  # an image need not have a history
                return sum(step["Size"] for step in steps) or image.size
        return image.size

    def tag(self, image_id: str, reference: str) -> None:
        """Give an image a tag, taking that tag from any other image."""
        repository, _, tag = reference.rpartition(":")
        with engine_errors():
            self.api.tag(image_id, repository, tag, force=True)

    def remove_image(self, reference: str, *, keep_parents: bool = False) -> bool:
        """Remove a tag or an image. Return False if it is gone already, or still in use."""
        with engine_errors():
            try:
                # Podman takes an untagged image with fewer layers for a parent, and would prune it.
                self.api.remove_image(reference, noprune=keep_parents)
            except docker.errors.APIError as error:
                if error.status_code in (404, 409):
                    return False
                raise
        return True

    def prune_build_cache(self) -> None:
        """Remove our records from the build cache, which keeps a removed image's layers."""
        with engine_errors():
            # From API 1.52 on, the records are listed only on request, and under another key.
            address = f"{self.api.base_url}/v{self.api.api_version}/system/df"
            answer = self.api.get(address, params={"type": "build-cache", "verbose": "1"})
            answer.raise_for_status()
            usage = answer.json()
            listed = (usage.get("BuildCacheUsage") or {}).get("Items") or usage.get("BuildCache")
            ours = _our_records(listed or ())
            for start in range(0, len(ours), _PRUNE_BATCH):
                batch: Any = {"id": "|".join(ours[start : start + _PRUNE_BATCH])}
                self.api.prune_builds(filters=batch)

    def _try_pull_as_user(self, reference: str, platform: str) -> str | None:
        with engine_errors():
            self.api.reload_config()  # the login may have been renewed since the run began
        return self._transfer(self.api.pull, reference, platform=platform, stream=True, decode=True)

    def _transfer(self, call: Callable[..., Any], *arguments: Any, **options: Any) -> str | None:
        """Run a transfer to its end, and return its first error. A full disk raises instead."""
        with engine_errors():
            try:
                events = call(*arguments, **options) or ()
                failures = list(filter(None, map(_failure_in, events)))
            except docker.errors.APIError as error:
                failures = [str(error.explanation or error)]
            except urllib3.exceptions.HTTPError as error:
                raise _lost_engine() from error
        if any(map(is_full_disk, failures)):
            raise full_disk()
        return failures[0] if failures else None


def _failure_in(event: Mapping[str, Any]) -> str:
    """Return the error that one event of a transfer reports, or nothing."""
    said = str(event.get("stream", ""))
    if said.startswith("Error unpacking"):  # containerd's store
        return said.strip()
    # The SDK takes a long refusal of a load for an event, which has only a message.
    details = event.get("errorDetail") or event
    return str(details.get("message") or event.get("error") or "")


def _our_records(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """List the ids of our build steps and of their parents, children first."""
    by_id = {record["ID"]: record for record in records}
    heights: dict[str, int] = {}

    def visit(record_id: str, height: int) -> None:
        if record_id in by_id and heights.get(record_id, -1) < height:
            heights[record_id] = height
            record = by_id[record_id]
            # Some engines spell the key with a leading space.
            parents = record.get("Parents") or record.get(" Parents") or [record.get("Parent")]
            for parent in parents:
                visit(parent, height + 1)

    for record_id, record in by_id.items():
        if _OUR_STEP in record.get("Description", ""):
            visit(record_id, 0)
    return sorted(heights, key=heights.__getitem__)


def _lost_engine() -> EngineError:
    return EngineError(
        "The container engine stopped in the middle of a transfer.",
        "Check that it is running, then try again.",
    )
