"""Copies images and layers from a registry into the store."""

from contextlib import suppress
from functools import partial

from imagebuild.model.errors import NetworkError
from imagebuild.oci.image import Image, StoredLayer
from imagebuild.oci.manifests import RemoteImage
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import Store, TemporaryFile, media_type_of, unpacked, write_temporary
from imagebuild.oci.streams import FAULTS_OF_A_STREAM, Hasher, file_chunks
from imagebuild.util.locks import named_lock
from imagebuild.util.tasks import run_all

_DOWNLOADS = 3


def pull_image(registry: Registry, remote: RemoteImage, store: Store) -> Image:
    """Copy an image into the store, downloading only the missing layers. Raises NetworkError."""
    if len(remote.diff_ids) != len(remote.manifest.json()["layers"]):
        raise NetworkError(f"{registry.reference.name} holds a damaged image, {remote.digest}.")
    pull = partial(pull_layer, registry, remote, store)
    layers = run_all(pull, remote.diff_ids, _DOWNLOADS)
    return Image(registry.small_blob(remote.config_digest), tuple(layers))


def pull_layer(registry: Registry, remote: RemoteImage, store: Store, diff_id: str) -> StoredLayer:
    """Copy one of an image's layers into the store, unless it is there. Raises NetworkError."""
    with named_lock("pull", diff_id):
        if layer := store.find_layer(diff_id):
            return layer
        digest = remote.blobs[diff_id].digest
        with store.scratch() as scratch:
            file = registry.download(digest, partial(write_temporary, scratch))
            tar = _hash_of_tar(file)
            if tar.digest != diff_id:
                raise NetworkError(
                    f"{registry.reference.name} holds another layer than {diff_id}.",
                    "The registry, or a proxy before it, is damaged.",
                )
            return store.keep_layer(file, diff_id, tar.size)


def _hash_of_tar(file: TemporaryFile) -> Hasher:
    """Hash what a downloaded layer unpacks to, as far as it can be unpacked."""
    tar = Hasher()
    with suppress(*FAULTS_OF_A_STREAM):
        for chunk in unpacked(file_chunks(file.path), media_type_of(file.path)):
            tar.add(chunk)
    return tar
