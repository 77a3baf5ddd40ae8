"""The tags of an image, and the rules for moving them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Final

from semver import Version

from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.claims import ID_LABEL
from imagebuild.model.errors import FailedError, InputError
from imagebuild.model.recipe import Recipe
from imagebuild.model.stack import Platform, Stack
from imagebuild.model.versions import numbers
from imagebuild.oci.manifests import Manifest, make_index
from imagebuild.oci.reference import TAG
from imagebuild.oci.registry import Registry

CANDIDATE: Final = "candidate-"


def candidate_tag(image_id: str) -> str:
    """Return the tag under which a verified image waits for its public tags."""
    return CANDIDATE + image_id


def full_tag(cell: Cell, stack: Stack) -> str:
    """Return the id with every version spelt out as the framework really uses it."""
    exact = replace(
        cell,
        cuda=stack.cuda,
        cudnn=stack.cudnn if numbers(stack.cudnn) else AUTO,
        nccl=stack.nccl if stack.nccl and numbers(stack.nccl) else AUTO,
        python=stack.python,
    )
    return _as_tag(exact.id)


def release_tag(image_id: str, release: str) -> str:
    """Return the tag of an exact release, which is never moved to other content."""
    return _as_tag(f"{image_id}-{release}")


def moving_tags(image_id: str, release: str, existing: Iterable[str]) -> tuple[str, ...]:
    """Return those of the tags `-1.4` and `-1` that no later release has taken."""
    version = Version.parse(release)
    if version.prerelease:
        return ()
    later = [other for other in _releases(image_id, existing) if other > version]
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


def _releases(image_id: str, tags: Iterable[str]) -> list[Version]:
    prefix = f"{image_id}-"
    texts = [tag.removeprefix(prefix).replace("_", "+") for tag in tags if tag.startswith(prefix)]
    versions = [Version.parse(text) for text in texts if Version.is_valid(text)]
    return [version for version in versions if not version.prerelease]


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

    def tags_for(self, recipe: Recipe, digest: str) -> tuple[str, ...]:
        """Return the tags that an image should get, in the order in which to set them.

        The id comes first, so that the next run can finish after an interruption. The exact release
        comes before the moving tags, which rely on it never to go backwards.
        """
        tags = [recipe.id]
        full = full_tag(recipe.cell, recipe.locked.stack)
        if not self._is_taken(full, recipe):
            tags.append(full)
        if self.release:
            existing = self._existing_tags(recipe, self.release)
            tags.append(self._exact_release(recipe, digest, self.release, existing))
            tags += moving_tags(recipe.id, self.release, existing)
        return tuple(map(valid_tag, tags))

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
        owner = holder.labels.get(ID_LABEL) if holder else None
        return owner != recipe.id and owner in self.matrix_ids

    def _existing_tags(self, recipe: Recipe, release: str) -> list[str]:
        """List the repository's tags. A list is trusted only if it has those that could move."""
        at_stake = (release_tag(recipe.id, release), *moving_tags(recipe.id, release, ()))
        return self.registry.tags([tag for tag in at_stake if self.registry.digest(valid_tag(tag))])

    def _exact_release(
        self, recipe: Recipe, digest: str, release: str, existing: Collection[str]
    ) -> str:
        tag = release_tag(recipe.id, release)
        if tag in existing and not self._leads_to(tag, digest):
            raise FailedError(
                f"Release {release} of {recipe.id} is published already, with other content.",
                "Raise `release` in the matrix, or run `imagebuild push --release none`.",
            )
        return tag


def valid_tag(tag: str) -> str:
    """Return the tag. Raises InputError if a registry would refuse it."""
    if not TAG.fullmatch(tag):
        raise InputError(
            f"{tag} cannot be a tag: registries take 128 letters, digits, dots and dashes.",
            "Give the image a shorter `name`, or the matrix a shorter `release`.",
        )
    return tag
