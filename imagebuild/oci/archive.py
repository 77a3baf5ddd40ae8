"""Writes an image as an OCI archive or an OCI layout."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from imagebuild.oci import manifests, tars
from imagebuild.oci.image import Image
from imagebuild.oci.reference import Reference
from imagebuild.oci.store import Store
from imagebuild.oci.streams import coalesced, hex_of
from imagebuild.util.files import atomic_writer


@dataclass(frozen=True)
class ArchiveFile:
    """A destination: an OCI archive that Docker, Podman and Apptainer read."""

    output: Path | BinaryIO
    store: Store

    def write(self, image: Image, tags: Sequence[str] = ()) -> None:
        """Write the archive. An engine that loads it gives the image the first tag."""
        chunks = archive_chunks(self.store.in_gzip(image), tags[0] if tags else None)
        if isinstance(self.output, Path):
            with atomic_writer(self.output) as stream:
                stream.writelines(chunks)
        else:
            self.output.writelines(chunks)
            self.output.flush()


def manifest_blob(image: manifests.OciImage) -> manifests.Blob:
    """Return the image's manifest as a blob."""
    manifest = manifests.make_manifest(manifests.config_blob(image), image.layers)
    return manifests.blob_of(manifest.data, manifest.media_type)


def archive_chunks(
    image: manifests.OciImage, name: str | None, without: Collection[str] = ()
) -> Iterator[bytes]:
    """Yield an archive for `docker load`, tagged `name`, less the layers in `without`."""

    def entries() -> Iterator[bytes]:
        yield tars.folder_header("blobs") + tars.folder_header("blobs/sha256")
        for path, blob in _files(image, name).items():
            if blob.digest not in without:
                yield from tars.file_entry(path, blob.size, blob.read())
        yield tars.END

    return coalesced(entries())


def archive_name(reference: str, tags: Sequence[str]) -> str | None:
    """Choose the tag for an archive: the one that was asked for, however the engine spells it."""
    loadable = [tag for tag in tags if "@" not in tag]  # `docker load` takes no digest as a tag
    asked = reference if ":" in reference.rpartition("/")[2] else f"{reference}:latest"
    same = [tag for tag in loadable if tag.endswith(f"/{asked}") or asked.endswith(f"/{tag}")]
    return asked if asked in loadable else next(iter(same or loadable), None)


def write_layout(image: manifests.OciImage, folder: Path) -> None:
    """Write an image to a folder as an OCI layout."""
    (folder / "blobs/sha256").mkdir(parents=True)
    for path, blob in _files(image, None).items():
        with (folder / path).open("wb") as stream:
            stream.writelines(blob.read())


def _files(image: manifests.OciImage, name: str | None) -> dict[str, manifests.Blob]:
    config = manifests.config_blob(image)
    descriptor = manifests.make_manifest(config, image.layers).descriptor
    if name:  # containerd finds an image only by its name in full
        keys = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
        descriptor["annotations"] = dict.fromkeys(keys, str(Reference.parse(name)))
    for_docker = {
        "Config": _path(config),
        "RepoTags": [name] if name else [],
        "Layers": [_path(layer) for layer in image.layers],
    }
    listings = {
        "oci-layout": json.dumps({"imageLayoutVersion": "1.0.0"}).encode(),
        "index.json": manifests.make_index([descriptor]).data,
        "manifest.json": json.dumps([for_docker]).encode(),
    }
    return {
        **{path: manifests.blob_of(data, "application/json") for path, data in listings.items()},
        **{_path(blob): blob for blob in (manifest_blob(image), config, *image.layers)},
    }


def _path(blob: manifests.Blob) -> str:
    return f"blobs/sha256/{hex_of(blob.digest)}"
