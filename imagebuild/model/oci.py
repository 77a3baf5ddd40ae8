"""An image as a registry or an archive holds it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

MANIFEST_TYPE: Final = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE: Final = "application/vnd.oci.image.index.v1+json"
CONFIG_TYPE: Final = "application/vnd.oci.image.config.v1+json"
LAYER_TYPE: Final = "application/vnd.oci.image.layer.v1.tar+gzip"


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
