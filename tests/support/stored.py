"""Tiny images in the store, made without a build."""

import gzip
import io
import json
import os
import tarfile

from imagebuild.engine import ledger
from imagebuild.engine.bubblewrap.trees import Trees, kept_trees
from imagebuild.model.claims import ID_LABEL, MADE_LABEL
from imagebuild.oci.image import Image
from imagebuild.oci.local import StoredImages
from imagebuild.oci.store import offline_store
from imagebuild.site.settings import Site


def stored():
    return StoredImages(offline_store(), Site())


def new_layer(*names, size=1000):
    """A layer of random bytes, in a folder that its owner cannot read."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        folder, file = tarfile.TarInfo("closed"), tarfile.TarInfo("closed/data")
        folder.type, folder.mode, file.size = tarfile.DIRTYPE, 0, size
        archive.addfile(folder)
        archive.addfile(file, io.BytesIO(os.urandom(size)))
    return offline_store().keep_tar([buffer.getvalue()], *names)


def image_of(*layers, image_id=None):
    config = {
        "architecture": "amd64",
        "config": {"Labels": {ID_LABEL: image_id, MADE_LABEL: "final"} if image_id else {}},
        "rootfs": {"type": "layers", "diff_ids": [layer.diff_id for layer in layers]},
    }
    return Image(json.dumps(config).encode(), layers)


def as_if_built(image, reference, matrix=None):
    stored().write(image, [reference])
    ledger.record(image.id, matrix)
    return image


def from_blobs(image):
    """Put the layers of a `small_image` in the store."""
    store = offline_store()
    layers = []
    for blob in image.layers:
        layers.append(store.keep_tar([gzip.decompress(b"".join(blob.read()))]))
    return Image(image.config, tuple(layers))


def unpack(*layers):
    trees = Trees(offline_store(), real_owners=os.geteuid() == 0)
    for layer in layers:
        trees.root_of(layer.diff_id)
    trees.release()


def unpacked():
    return {tree.diff_id for tree in kept_trees(offline_store())}
