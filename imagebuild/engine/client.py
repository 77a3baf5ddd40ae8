"""Docker or Podman through their HTTP API, with the Docker SDK."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import docker
import docker.credentials
import docker.errors
import requests
import urllib3

from imagebuild.model.errors import DiskError, EngineError, NetworkError

_TIMEOUT_SECONDS = 600  # removing or unpacking a 7 GB image is one silent request
_BROKEN_CONNECTION = (
    docker.errors.DockerException,
    docker.credentials.StoreError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,  # in the middle of a stream
)

# A record names its command. Each stage of our Dockerfiles ends with a script from this folder.
_MARK = "/imagebuild/"
_BATCH = 100


@dataclass(frozen=True)
class Image:
    id: str
    tags: tuple[str, ...]
    labels: Mapping[str, str]
    diff_ids: tuple[str, ...]
    size: int
    architecture: str


class PullError(NetworkError):
    """The registry did not answer, or does not give out the image."""


def is_full_disk(message: str) -> bool:
    return "no space left on device" in message.lower()


def full_disk() -> DiskError:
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
        raise _unreachable(str(error)) from error


def _unreachable(reason: str) -> EngineError:
    if "Permission denied" in reason:
        return EngineError(
            "This user may not use the container engine.",
            "Add the user to the `docker` group, or use a rootless engine.",
        )
    if "paramiko" in reason:
        return EngineError("An engine over SSH needs one more package.", "pip install paramiko")
    if "Credentials store" in reason or "docker-credential-" in reason:
        return EngineError(
            "Docker's credential helper is missing, or failed.",
            "Check `credsStore` and `credHelpers` in Docker's config.json.",
        )
    return EngineError(
        "No container engine answers.",
        "Start Docker, or point DOCKER_HOST at a running Docker or Podman.",
    )


class Engine:
    def __init__(self, api: docker.APIClient) -> None:
        self.api = api

    @classmethod
    def connect(cls) -> "Engine":
        """Reach the engine that the `docker` command would."""
        with engine_errors():
            return cls(docker.from_env(timeout=_TIMEOUT_SECONDS, use_ssh_client=True).api)

    @cached_property
    def info(self) -> Mapping[str, Any]:
        with engine_errors():
            return dict(self.api.info())

    @cached_property
    def architecture(self) -> str:
        with engine_errors():
            return str(self.api.version()["Arch"])

    @property
    def has_containerd_store(self) -> bool:
        return ["driver-type", "io.containerd.snapshotter.v1"] in (
            self.info.get("DriverStatus") or []
        )

    def find_image(self, reference: str) -> Image | None:
        with engine_errors():
            try:
                details = self.api.inspect_image(reference)
            except docker.errors.NotFound:
                return None
        return Image(
            id=details["Id"],
            tags=tuple(details.get("RepoTags") or ()),
            labels=(details.get("Config") or {}).get("Labels") or {},
            diff_ids=tuple(details["RootFS"].get("Layers") or ()),
            size=details["Size"],
            architecture=details["Architecture"],
        )

    def image(self, reference: str) -> Image:
        """One that was there a moment ago."""
        if (image := self.find_image(reference)) is None:
            raise EngineError(f"The image {reference} is gone from the engine.", "Try again.")
        return image

    def images_labelled(self, label: str) -> list[Image]:
        """Newest first. `label` is a name, or `name=value`."""
        with engine_errors():
            listed = self.api.images(filters={"label": label})
        found = (self.find_image(summary["Id"]) for summary in listed)
        return [image for image in found if image is not None]

    def pull(self, reference: str, platform: str) -> Image:
        """With the login from Docker's configuration. A PullError holds the engine's reason."""
        with engine_errors():
            try:
                events = self.api.pull(reference, platform=platform, stream=True, decode=True)
                reasons = [event["error"] for event in events if "error" in event]
            except docker.errors.APIError as error:
                reasons = [str(error.explanation)]
        if reasons and is_full_disk(reasons[0]):
            raise full_disk()
        if reasons or (image := self.find_image(reference)) is None:
            raise PullError(f"Cannot pull {reference}: {' '.join(reasons)}")
        return image

    def tag(self, image_id: str, reference: str) -> None:
        repository, _, tag = reference.rpartition(":")
        with engine_errors():
            self.api.tag(image_id, repository, tag, force=True)

    def remove_image(self, reference: str) -> bool:
        """Remove a tag or an image. False if it is gone already, or something still uses it."""
        with engine_errors():
            try:
                self.api.remove_image(reference)
            except docker.errors.APIError as error:
                if error.status_code in (404, 409):
                    return False
                raise
        return True


def prune_build_cache(engine: Engine) -> None:
    """The engine keeps any record that an image uses, or that another record builds on."""
    with engine_errors():
        ours = our_records(engine.api.df().get("BuildCache") or ())
        for start in range(0, len(ours), _BATCH):
            batch: Any = {"id": "|".join(ours[start : start + _BATCH])}  # the stubs lack this key
            engine.api.prune_builds(filters=batch)


def our_records(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """The ids of our steps and of those below them, each after all that build on it."""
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
        if _MARK in record.get("Description", ""):
            visit(record_id, 0)
    return sorted(heights, key=heights.__getitem__)


def run_transfer(transfer: Callable[[], Iterable[Mapping[str, Any]]]) -> str | None:
    """Run a transfer to its end. A full disk or a lost engine is raised: no other way would do."""
    with engine_errors():
        try:
            complaints = [str(event["error"]) for event in transfer() if event.get("error")]
        except docker.errors.APIError as error:
            complaints = [str(error.explanation or error)]
        except urllib3.exceptions.HTTPError as error:
            raise lost_engine() from error
    if any(map(is_full_disk, complaints)):
        raise full_disk()
    return complaints[0] if complaints else None


def lost_engine() -> EngineError:
    return EngineError(
        "The container engine stopped in the middle of a transfer.",
        "Check that it is running, then try again.",
    )
