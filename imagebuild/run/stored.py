"""Finds the images that were built here with no engine, and so lie in the store."""

from dataclasses import replace

from imagebuild.engine import ledger
from imagebuild.oci.image import ImageInfo
from imagebuild.run.search import FoundImage, from_local_image
from imagebuild.util.files import cache_path


def stored_images() -> dict[str, ImageInfo]:
    """Return those images by name. One may have lost a layer to the cache's size limit."""
    if not any(cache_path("layers").glob("*/tags/[!.]*")):
        return {}  # most machines have none, and start sooner without these modules
    from imagebuild.oci.local import StoredImages
    from imagebuild.oci.store import offline_store
    from imagebuild.site.settings import Site

    images = StoredImages(offline_store(), Site()).listed()
    recorded = ledger.recorded()
    by_tag = {}
    for image in images:
        if image.id in recorded:
            for tag in image.tags:
                by_tag[tag] = image
    return by_tag


def from_stored_image(reference: str, image: ImageInfo) -> FoundImage:
    """Describe an image that must be loaded into the engine before it can start."""
    return replace(from_local_image(reference, image), is_local=False, is_stored=True)


def is_same_image(one: ImageInfo, other: ImageInfo) -> bool:
    """Compare by content: containerd's store gives an image another id than ours."""
    return (one.diff_ids, one.labels) == (other.diff_ids, other.labels)
