"""The images that the store holds under their names, for a machine that builds with no engine."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote

from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.stack import Platform
from imagebuild.oci.image import Image, ImageInfo
from imagebuild.oci.listing import image_named, list_names
from imagebuild.oci.reference import Reference
from imagebuild.oci.store import Store
from imagebuild.oci.streams import hex_of
from imagebuild.site.settings import Site
from imagebuild.util.files import write_atomically

_ID = re.compile(r"(sha256:)?(?P<hex>[0-9a-f]{12,64})")
IMAGE_RECORD = "image-"


@dataclass(frozen=True)
class StoredImages:
    """`LocalImages` in the store. An image that has lost a layer counts as missing."""

    store: Store
    site: Site

    def write(self, image: Image, tags: Sequence[str] = ()) -> ImageInfo:
        """Record the image, under these references."""
        self.store.save_image(image, IMAGE_RECORD + hex_of(image.id))
        for reference in tags:
            self.tag(image.id, reference)
        return replace(image.info, tags=self._tags_of(image.id))

    def find(self, reference: str) -> ImageInfo | None:
        """Return the image with this name, id or start of an id, if there is one."""
        image_id = self._id_of(reference)
        image = self.store.find_image(IMAGE_RECORD + hex_of(image_id)) if image_id else None
        if image is None:
            return None
        return replace(image.info, tags=self._tags_of(image.id))

    def listed(self) -> list[ImageInfo]:
        """List every image, whole or not, with a name or without. That does not count as a use."""
        tags: dict[str | None, tuple[str, ...]] = defaultdict(tuple)
        for reference in self._references():
            tags[self._id_of(reference)] += (reference,)
        found = []
        for name in list_names(self.store, f"{IMAGE_RECORD}*"):
            if image := image_named(name):
                found.append(replace(image, tags=tags[image.id]))
        return found

    def read(self, image_id: str) -> Image:
        """Return the image with this id."""
        image = self.store.find_image(IMAGE_RECORD + hex_of(image_id))
        if image is None:
            raise FailedError(f"The image {image_id} is gone from the cache.", "Build it again.")
        return image

    def tag(self, image_id: str, reference: str) -> None:
        """Give an image a name, taking that name from any other image."""
        write_atomically(self.tag_file(reference), image_id)

    def remove(self, reference: str) -> bool:
        """Remove a name, and the image with its last one. Its layers stay in the store."""
        image_id = self._id_of(reference)
        if image_id is None:
            return False
        self.tag_file(reference).unlink(missing_ok=True)
        if not self._tags_of(image_id):
            (self.store.folder("names") / (IMAGE_RECORD + hex_of(image_id))).unlink(missing_ok=True)
        return True

    def pull(self, reference: str, platform: str) -> ImageInfo:
        """Fetch an image from its registry, and give it that name. Raises NetworkError."""
        from imagebuild.oci.pulling import pull_image  # `run` starts sooner without these
        from imagebuild.oci.registry import Registry

        parsed = Reference.parse(reference)
        registry = Registry(parsed, self.site)
        remote = registry.read_image(parsed.version, Platform(platform))
        if remote is None:
            raise NetworkError(
                f"Cannot pull {reference}: there is no such image.", "Check the name."
            )
        return self.write(pull_image(registry, remote, self.store), [reference])

    def _id_of(self, reference: str) -> str | None:
        tag_file = self.tag_file(reference)
        if tag_file.exists():
            return tag_file.read_text(errors="replace")
        if match := _ID.fullmatch(reference):
            for record in self.store.folder("names").glob(f"{IMAGE_RECORD}{match['hex']}*"):
                return "sha256:" + record.name.removeprefix(IMAGE_RECORD)
        return None

    def _references(self) -> list[str]:
        return sorted(unquote(file.name) for file in self.store.folder("tags").glob("[!.]*"))

    def _tags_of(self, image_id: str) -> tuple[str, ...]:
        return tuple(tag for tag in self._references() if self._id_of(tag) == image_id)

    def tag_file(self, reference: str) -> Path:
        """Return the file that holds the id of the image with this name."""
        return self.store.folder("tags") / quote(reference, safe="")
