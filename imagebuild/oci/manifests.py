"""An image as a registry or an archive holds it: blobs, manifests and indexes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final, NamedTuple

from imagebuild.model.defaults import Compression

MANIFEST_TYPE: Final = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE: Final = "application/vnd.oci.image.index.v1+json"
CONFIG_TYPE: Final = "application/vnd.oci.image.config.v1+json"
LAYER_TYPE: Final = "application/vnd.oci.image.layer.v1.tar+gzip"
ZSTD_TYPE: Final = "application/vnd.oci.image.layer.v1.tar+zstd"
CREATED: Final = "org.opencontainers.image.created"  # a label, and an annotation
VERSION: Final = "org.opencontainers.image.version"  # a label: the release, or else the id
ACCEPTED_TYPES: Final = (
    MANIFEST_TYPE,
    INDEX_TYPE,
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)


@dataclass(frozen=True)
class Blob:
    """A layer or another object of an image, which is read as a stream."""

    digest: str  # sha256:…
    size: int
    read: Callable[[], Iterator[bytes]] = field(compare=False)  # each call starts from the top
    media_type: str = LAYER_TYPE


@dataclass(frozen=True)
class OciImage:
    """An image's configuration and its layers, lowest first."""

    config: bytes  # exactly as the engine has it: its digest is the image's identity
    layers: tuple[Blob, ...]


@dataclass(frozen=True)
class Manifest:
    """A manifest or an index, byte for byte: its digest must survive a change of tag."""

    data: bytes
    media_type: str

    @property
    def digest(self) -> str:
        """The digest by which a registry knows it."""
        return digest_of(self.data)

    @property
    def descriptor(self) -> dict[str, Any]:
        """The OCI descriptor by which another document refers to it."""
        return {"mediaType": self.media_type, "digest": self.digest, "size": len(self.data)}

    def json(self) -> Any:
        """Return the document, parsed as JSON."""
        return json.loads(self.data)


@dataclass(frozen=True)
class RemoteImage:
    """An image in a registry, described without fetching any layer."""

    manifest: Manifest  # of one platform
    config_digest: str
    labels: Mapping[str, str]
    size: int  # of its compressed layers
    diff_ids: tuple[str, ...] = ()
    architecture: str = ""
    index_digest: str | None = None  # of the index through which it was found

    @property
    def digest(self) -> str:
        """The digest of its manifest."""
        return self.manifest.digest

    @cached_property
    def blobs(self) -> dict[str, "Descriptor"]:
        """What the registry holds of each layer, by its diff id."""
        blobs = {}
        for diff_id, layer in zip(self.diff_ids, self.manifest.json()["layers"], strict=False):
            media_type = str(layer.get("mediaType"))
            blobs[diff_id] = Descriptor(str(layer.get("digest")), int(layer["size"]), media_type)
        return blobs

    @property
    def has_zstd(self) -> bool:
        """Whether any of its layers is in zstd, which older engines cannot pull."""
        return any(blob.media_type == ZSTD_TYPE for blob in self.blobs.values())

    @property
    def compression(self) -> Compression:
        """That of its top layer. Those of its base may have another."""
        top = self.blobs.get(self.diff_ids[-1]) if self.diff_ids else None
        return "zstd" if top and top.media_type == ZSTD_TYPE else "gzip"


class Descriptor(NamedTuple):
    """A blob as a manifest names it."""

    digest: str
    size: int
    media_type: str


def digest_of(data: bytes) -> str:
    """Return the digest of the bytes, as `sha256:<hex>`."""
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def blob_of(data: bytes, media_type: str) -> Blob:
    """Return a blob that holds these bytes in memory."""
    return Blob(digest_of(data), len(data), lambda: iter([data]), media_type)


def config_blob(image: OciImage) -> Blob:
    """Return the image's configuration as a blob."""
    return blob_of(image.config, CONFIG_TYPE)


def make_manifest(config: Blob, layers: Iterable[Blob], **extra_fields: object) -> Manifest:
    """Return the OCI manifest of a configuration and its layers."""
    layer_list = [_descriptor(layer) for layer in layers]
    return _serialize(MANIFEST_TYPE, config=_descriptor(config), layers=layer_list, **extra_fields)


def make_index(descriptors: Iterable[Mapping[str, Any]]) -> Manifest:
    """Return an OCI index that lists the descriptors."""
    return _serialize(INDEX_TYPE, manifests=list(descriptors))


def with_fields(manifest: Manifest, **fields: object) -> Manifest:
    """Return a manifest like this one, with some fields replaced."""
    document = manifest.json() | fields
    return Manifest(json.dumps(document, separators=(",", ":")).encode(), manifest.media_type)


def _descriptor(blob: Blob) -> dict[str, object]:
    return {"mediaType": blob.media_type, "digest": blob.digest, "size": blob.size}


def _serialize(media_type: str, **fields: object) -> Manifest:
    document = {"schemaVersion": 2, "mediaType": media_type, **fields}
    return Manifest(json.dumps(document, separators=(",", ":")).encode(), media_type)
