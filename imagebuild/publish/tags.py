"""The tags of an image, and the rules for moving them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Final

from semver import Version

from imagebuild.model.cell import Cell
from imagebuild.model.claims import ID_LABEL
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.recipe import Recipe
from imagebuild.model.stack import Platform, Stack
from imagebuild.model.versions import numbers
from imagebuild.oci.connection import parsing
from imagebuild.oci.evidence import TAGS_TYPE, attach, read_attachment
from imagebuild.oci.manifests import Manifest, make_index
from imagebuild.oci.reference import TAG
from imagebuild.oci.registry import Registry

CANDIDATE: Final = "candidate-"
_VERSIONS = re.compile(r"cuda[^-]+(-cudnn[^-]+)?(-nccl[^-]+)?-py[^-]+")


def candidate_tag(image_id: str) -> str:
    """Return the tag under which a verified image waits for its public tags."""
    return CANDIDATE + image_id


def full_tag(cell: Cell, stack: Stack) -> str:
    """Return a cell's id with every version spelt out as the framework really uses it."""
    return full_tag_of(cell.id, stack)


def full_tag_of(image_id: str, stack: Stack) -> str:
    """Return the full tag of the image that has this id and this stack."""
    versions = f"cuda{stack.cuda}"
    if numbers(stack.cudnn):
        versions += f"-cudnn{stack.cudnn}"
    if stack.nccl and numbers(stack.nccl):
        versions += f"-nccl{stack.nccl}"
    return _as_tag(_VERSIONS.sub(f"{versions}-py{stack.python}", image_id, count=1))


def release_tag(image_id: str, release: str) -> str:
    """Return the tag of an exact release, which is never moved to other content."""
    return _as_tag(f"{image_id}-{release}")


def moving_tags(image_id: str, release: str, existing: Iterable[str]) -> tuple[str, ...]:
    """Return those of the tags `-1.4` and `-1` that no later release has taken."""
    version = Version.parse(release)
    if version.prerelease:
        return ()
    later = [other for other in releases_among(image_id, existing) if other > version]
    families = [(version.major, version.minor), (version.major,)]
    tags = []
    for family in families:
        if not any(other.to_tuple()[: len(family)] == family for other in later):
            tags.append(f"{image_id}-{'.'.join(map(str, family))}")
    return tuple(tags)


def chosen_release(stated: str | None, asked: str | None) -> str | None:
    """Reconcile the matrix's release with the one asked for: `none`, `1.4.0` or `v1.4.0`."""
    if asked is None:
        return stated
    if asked == "none":
        return None
    release = asked.removeprefix("v")
    if not Version.is_valid(release):
        raise InputError(f"{asked!r} is not a semantic version.", "Write one such as 1.4.0.")
    if stated not in (None, release):
        raise InputError(
            f"The release is {release} here, but {stated} in the matrix.", "Make them agree."
        )
    return release


def release_in(tag: str, image_id: str) -> Version | None:
    """Return the exact release of an image that a tag names, if it names one."""
    text = tag.removeprefix(f"{image_id}-").replace("_", "+")
    if tag.startswith(f"{image_id}-") and Version.is_valid(text):
        return Version.parse(text)
    return None


def releases_among(image_id: str, tags: Iterable[str]) -> list[Version]:
    """Return an image's releases that some tags name, in order, without its pre-releases."""
    versions = (release_in(tag, image_id) for tag in tags)
    return sorted(version for version in versions if version and not version.prerelease)


def listed_tags(registry: Registry, at_stake: Iterable[str]) -> list[str]:
    """List a repository's tags. A list is trusted only if it has those that could move."""
    return registry.tags([tag for tag in at_stake if registry.digest(valid_tag(tag))])


def record_tags(registry: Registry, manifest: Manifest, tags: Sequence[str]) -> int:
    """Store the matrix's own tags beside an image, for `promote`. Return the bytes sent."""
    return attach(registry, manifest, {TAGS_TYPE: json.dumps({"tags": tags}).encode()})


def recorded_tags(registry: Registry, digest: str) -> list[str]:
    """Return the matrix's own tags that an image was last pushed with."""
    document = read_attachment(registry, digest, TAGS_TYPE)
    if document is None:
        return []
    with parsing("a list of tags", registry.reference.registry):
        return [tag for tag in json.loads(document)["tags"] if TAG.fullmatch(tag)]


def _as_tag(text: str) -> str:
    return text.replace("+", "_")  # a tag cannot hold a plus, nor a semantic version an underscore


@dataclass(frozen=True)
class Tagger:
    """Points an image's tags at a manifest that the registry has.

    Where the matrix has a cell for both platforms, its amd64 id and release tags get an index of
    both images, as soon as the arm64 tag of the same name exists too.
    """

    registry: Registry
    release: str | None
    matrix_ids: Collection[str]
    is_foreign: Callable[[Mapping[str, str]], bool] | None = None  # by an image's labels

    def tags_for(self, recipe: Recipe, digest: str, own: Sequence[str] = ()) -> tuple[str, ...]:
        """Return the tags that an image should get, in the order in which to set them.

        The id comes first, so that the next run can finish after an interruption. The exact release
        comes before the moving tags, which rely on it never to go backwards. `own` are the user's.
        """
        tags = [recipe.id]
        full = full_tag(recipe.cell, recipe.locked.stack)
        if not self._is_taken(full, recipe):
            tags.append(full)
        existing = []
        if self.release:
            exact = release_tag(recipe.id, self.release)
            family = moving_tags(recipe.id, self.release, ())
            existing = listed_tags(self.registry, (exact, *family))
            tags += [exact, *moving_tags(recipe.id, self.release, existing)]
        wanted = tuple(dict.fromkeys(map(valid_tag, (*tags, *own))))
        self._require_unreleased(recipe, digest, wanted, existing)
        return wanted

    def apply(
        self, manifest: Manifest, tags: tuple[str, ...], cell: Cell | None = None
    ) -> tuple[str, ...]:
        """Set the tags, and return those that were missing or pointed elsewhere."""
        moved = list(self.lacking(manifest, tags))
        pairs = self.shared_tags(cell, tags)
        for tag in moved:
            index = self._index(manifest, pairs[tag]) if tag in pairs else None
            self.registry.put_manifest(index or manifest, tag)
        # After writing, so that of two jobs that end at once, at least one sees the other's tag.
        for shared, arm64_tag in pairs.items():
            amd64 = self.registry.for_platform(self.registry.manifest(shared), Platform.AMD64)
            index = self._index(amd64, arm64_tag) if amd64 else None
            if index and self.registry.digest(shared) != index.digest:
                self.registry.put_manifest(index, shared)
                moved.append(shared)
        return tuple(dict.fromkeys(moved))

    def index_of(self, cell: Cell) -> str | None:
        """Return the digest of the index that serves a cell on both platforms, if there is one."""
        for shared in self.shared_tags(cell, (cell.id,)):
            image = self.registry.read_image(shared, cell.platform)
            if not image:
                return None
            return image.index_digest
        return None

    def lacking(self, manifest: Manifest, tags: tuple[str, ...]) -> tuple[str, ...]:
        """Return those of the tags that lead to this manifest neither directly nor by an index."""
        return tuple(tag for tag in tags if not self._leads_to(tag, manifest.digest))

    def _leads_to(self, tag: str, digest: str) -> bool:
        found = self.registry.digest(tag)
        if found in (None, digest):
            return found is not None
        image = self.registry.for_platform(self.registry.manifest(found or ""), Platform.AMD64)
        return image is not None and image.digest == digest

    def shared_tags(self, cell: Cell | None, tags: Iterable[str]) -> dict[str, str]:
        """Return the tags that both platforms share, each with the arm64 image's own."""
        if cell is None:
            return {}
        amd64, arm64 = (
            replace(cell, platform=each).id for each in (Platform.AMD64, Platform.ARM64)
        )
        if amd64 not in self.matrix_ids or arm64 not in self.matrix_ids:
            return {}
        endings = [tag.removeprefix(cell.id) for tag in tags if f"{tag}-".startswith(f"{cell.id}-")]
        return {amd64 + ending: valid_tag(arm64 + ending) for ending in endings}

    def _index(self, amd64: Manifest, arm64_tag: str) -> Manifest | None:
        other = self.registry.read_image(arm64_tag, Platform.ARM64)
        if other is None or other.architecture != Platform.ARM64.architecture:
            return None
        return make_index(
            manifest.descriptor | {"platform": {"os": "linux", "architecture": each.architecture}}
            for each, manifest in ((Platform.AMD64, amd64), (Platform.ARM64, other.manifest))
        )

    def _is_taken(self, tag: str, recipe: Recipe) -> bool:
        """Return True if another cell has this full tag. Two can resolve to the same versions."""
        if tag in self.matrix_ids:
            return True
        holder = self.registry.read_image(valid_tag(tag), recipe.cell.platform)
        if holder is None or holder.labels.get(ID_LABEL, recipe.id) == recipe.id:
            return False
        if holder.labels[ID_LABEL] in self.matrix_ids:
            return True
        return self.is_foreign is not None and self.is_foreign(holder.labels)

    def _require_unreleased(
        self, recipe: Recipe, digest: str, tags: Iterable[str], existing: Collection[str]
    ) -> None:
        """Raise FailedError if one of the tags is an exact release that has other content."""
        for tag in tags:
            release = release_in(tag, recipe.id)
            if release is None or not (tag in existing or self.registry.digest(tag)):
                continue
            if not self._leads_to(tag, digest):
                raise FailedError(
                    f"Release {release} of {recipe.id} is published already, with other content.",
                    "Raise `release` in the matrix, or run `imagebuild push --release none`.",
                )


def valid_tag(tag: str) -> str:
    """Return the tag. Raises InputError if a registry would refuse it."""
    if not TAG.fullmatch(tag):
        raise InputError(
            f"{tag} cannot be a tag: registries take 128 letters, digits, dots and dashes.",
            "Give the image a shorter `name`, or the matrix a shorter `release`.",
        )
    return tag
