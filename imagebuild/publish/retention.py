"""Finds what a repository no longer needs: old images that are no release, and orphaned evidence.

Deleting a manifest removes every tag that points to it. So one goes only if all its tags may go.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from imagebuild.model.claims import ID_LABEL, MADE_LABEL
from imagebuild.model.errors import FailedError
from imagebuild.oci.connection import parsing
from imagebuild.oci.evidence import published_at, referrers, subject_of
from imagebuild.oci.registry import Registry
from imagebuild.publish.places import PARALLEL_READS
from imagebuild.publish.tags import CANDIDATE, release_in
from imagebuild.util.tasks import run_all

Kind = Literal["candidate", "pre-release", "system", "evidence"]
IsForeign = Callable[[Mapping[str, str]], bool]  # by an image's labels
_MAYBE_PRE_RELEASE = re.compile(r"-[0-9]+\.[0-9]+\.[0-9]+-")
_SYSTEM_TAG = re.compile(r"system-[0-9a-f]{12}")  # no build reads or writes one any longer


@dataclass(frozen=True)
class Expired:
    """A manifest that may be deleted, with the tags that would go with it."""

    digest: str
    kind: Kind
    tags: tuple[str, ...] = ()


def kind_of(tag: str, image_id: str) -> Kind | None:
    """Return what a tag is to the image with this id, or None for a tag that is always kept."""
    if tag == CANDIDATE + image_id:
        return "candidate"
    release = release_in(tag, image_id)
    if release and release.prerelease:
        return "pre-release"
    return None


def find_expired(
    registry: Registry, before: datetime, is_foreign: IsForeign | None = None
) -> list[Expired]:
    """List what may go, in an order in which to delete it.

    An image must be older than `before`, and must not be another matrix's.
    """
    listed = registry.tags()
    tags: dict[str, list[str]] = defaultdict(list)  # by digest
    for tag, digest in zip(listed, run_all(registry.digest, listed, PARALLEL_READS), strict=True):
        if digest:
            tags[digest].append(tag)
    with parsing("a manifest", registry.reference.registry):
        images = _expired_images(registry, tags, before, is_foreign)
        evidence = _orphaned_evidence(registry, tags, [each.digest for each in images])
        # An image goes first, so that an interrupted run never leaves one without its report.
        return list({each.digest: each for each in (*images, *evidence)}.values())


def delete_expired(registry: Registry, expired: Iterable[Expired]) -> None:
    """Delete manifests. Raises FailedError on meeting a candidate that has since been published."""
    for each in expired:
        for image_id in (
            tag.removeprefix(CANDIDATE) for tag in each.tags if tag.startswith(CANDIDATE)
        ):
            public = registry.digest(image_id)
            if public and each.digest in (public, *registry.parts_of(public)):
                raise FailedError(f"{image_id} has just been published.", "Run the command again.")
        registry.delete_manifest(each.digest)


def _expired_images(
    registry: Registry,
    tags: Mapping[str, Sequence[str]],
    before: datetime,
    is_foreign: IsForeign | None,
) -> list[Expired]:
    images = [digest for digest, names in tags.items() if not all(map(subject_of, names))]
    kinds = {}
    for digest in images:
        kinds[digest] = _expired_kind(registry, digest, tags[digest], before, is_foreign)
    if not any(kinds.values()):
        return []
    kept = [digest for digest, kind in kinds.items() if kind is None]
    held = set()
    for parts in run_all(registry.parts_of, kept, PARALLEL_READS):
        held.update(parts)
    found = [
        Expired(d, kind, tuple(tags[d])) for d, kind in kinds.items() if kind and d not in held
    ]
    return sorted(found, key=lambda each: (not registry.parts_of(each.digest), each.tags))


def _expired_kind(
    registry: Registry,
    digest: str,
    tags: Sequence[str],
    before: datetime,
    is_foreign: IsForeign | None,
) -> Kind | None:
    if all(map(_SYSTEM_TAG.fullmatch, tags)):
        if _is_old_system_image(registry, digest, before):
            return "system"
        return None
    if not all(tag.startswith(CANDIDATE) or _MAYBE_PRE_RELEASE.search(tag) for tag in tags):
        return None  # without a read, which Docker Hub would count
    image = registry.read_image(digest)
    if image is None or ID_LABEL not in image.labels:
        return None
    if is_foreign and is_foreign(image.labels):
        return None
    kinds = {kind_of(tag, image.labels[ID_LABEL]) for tag in tags}
    if None in kinds or published_at(registry, image) >= before:
        return None
    if "pre-release" in kinds:
        return "pre-release"
    return "candidate"


def _is_old_system_image(registry: Registry, digest: str, before: datetime) -> bool:
    """Return True for one of our images of system packages. It is dated by its own build."""
    image = registry.read_image(digest)
    if image is None or image.labels.get(MADE_LABEL) != "system":
        return False
    created = json.loads(registry.small_blob(image.config_digest)).get("created")
    try:
        return datetime.fromisoformat(created).astimezone(UTC) < before
    except (TypeError, ValueError):
        return False


def _orphaned_evidence(
    registry: Registry, tags: Mapping[str, Sequence[str]], going: Sequence[str]
) -> Iterator[Expired]:
    def is_gone(subject: str | None) -> bool:
        if subject is None:
            return False
        return subject in going or (subject not in tags and registry.digest(subject) is None)

    def untagged(digests: Iterable[str]) -> Iterator[Expired]:
        return (Expired(digest, "evidence") for digest in digests if digest not in tags)

    for digest, names in tags.items():
        if all(is_gone(subject_of(name)) for name in names):
            yield Expired(digest, "evidence", tuple(names))
            yield from untagged(registry.parts_of(digest))
    for subject in going:
        yield from untagged(each["digest"] for each in referrers(registry, subject))
