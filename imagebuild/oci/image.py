"""An image as a value: a configuration, and layers whose bytes are in the store."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Final, Protocol

from imagebuild.oci.manifests import LAYER_TYPE, digest_of

if TYPE_CHECKING:  # `run` starts sooner without it
    from imagebuild.model.locked import LockedFile

TAR_TYPE: Final = "application/vnd.oci.image.layer.v1.tar"

# A file's position, an offset and a length. File 0 is the layer's own, and the wheels follow.
Piece = Sequence[int]


@dataclass(frozen=True)
class StoredLayer:
    """A layer in the store: a file of its own and, if it was spliced, ranges of cached wheels."""

    diff_id: str  # the digest of its plain tar
    digest: str  # of the bytes as they are stored
    size: int
    own_file: str  # its digest in the store
    pieces: Sequence[Piece] = field(repr=False, compare=False)
    wheels: tuple["LockedFile", ...] = ()
    tar_size: int | None = None  # an earlier release may not have recorded it
    media_type: str = LAYER_TYPE


@dataclass(frozen=True)
class ImageInfo:
    """What is known of an image on this machine without reading its layers."""

    id: str  # as the engine or the store that holds it has it
    tags: tuple[str, ...]
    labels: Mapping[str, str]
    diff_ids: tuple[str, ...]
    size: int
    architecture: str
    entrypoint: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    user: str = ""
    working_dir: str = ""

    @classmethod
    def from_inspection(cls, details: Mapping[str, Any]) -> "ImageInfo":
        """Read what `docker image inspect` or `podman image inspect` prints."""
        settings = details.get("Config") or {}
        return cls(
            id="sha256:" + details["Id"].removeprefix("sha256:"),
            # Podman puts this before a name that has no registry.
            tags=tuple(tag.removeprefix("localhost/") for tag in details.get("RepoTags") or ()),
            labels=settings.get("Labels") or {},
            diff_ids=tuple(details["RootFS"].get("Layers") or ()),
            size=details["Size"],
            architecture=details["Architecture"],
            entrypoint=tuple(settings.get("Entrypoint") or ()),
            environment=variables_of(settings),
            user=settings.get("User") or "",
            working_dir=settings.get("WorkingDir") or "",
        )


@dataclass(frozen=True)
class Image:
    """An image's configuration and its layers, lowest first."""

    config: bytes  # byte for byte, since its digest is the image's identity
    layers: tuple[StoredLayer, ...]

    @property
    def id(self) -> str:
        """The digest of its configuration."""
        return digest_of(self.config)

    @cached_property
    def info(self) -> ImageInfo:
        """Its description, with no tags. The size is that of its unpacked layers."""
        document = json.loads(self.config)
        return ImageInfo.from_inspection(
            {
                "Id": self.id,
                "Config": document.get("config"),
                "RootFS": {"Layers": [layer.diff_id for layer in self.layers]},
                "Size": sum(layer.tar_size or layer.size for layer in self.layers),
                "Architecture": document.get("architecture", ""),
            }
        )


def variables_of(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the environment variables in the `config` part of an image's configuration."""
    variables = {}
    for entry in settings.get("Env") or ():
        name, _, value = entry.partition("=")
        variables[name] = value
    return variables


class Destination(Protocol):
    """A place to put an image: a registry, an engine, the store, an OCI archive or a SIF."""

    def write(self, image: Image, tags: Sequence[str] = ()) -> object:
        """Put the image there, under these tags."""


class LocalImages(Destination, Protocol):
    """Where this machine keeps its finished images: in an engine, or in the store."""

    def write(self, image: Image, tags: Sequence[str] = ()) -> ImageInfo:
        """Put the image there, under these references. With none, it is found by its id."""

    def find(self, reference: str) -> ImageInfo | None:
        """Return the image with this name or id, if there is one."""

    def read(self, image_id: str) -> Image:
        """Return an image that is there, with all its layers in the store."""

    def tag(self, image_id: str, reference: str) -> None:
        """Give an image a name, taking that name from any other image."""

    def remove(self, reference: str) -> bool:
        """Remove a name or an image. Return False if it is gone already, or still in use."""

    def pull(self, reference: str, platform: str) -> ImageInfo:
        """Fetch an image from its registry. Raises NetworkError."""
