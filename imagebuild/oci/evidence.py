"""Stores an image's report and SBOM beside it in a registry, and finds them again.

They are OCI referrers. A registry without the referrers API keeps their list under the tag
`sha256-<hex>`. Where a registry refuses either, a document goes in an ordinary image, under the
tag `sha256-<hex>.report-1`, then `-2` and so on, so that no tag is ever written twice.
"""

import gzip
import io
import json
import re
import tarfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Final

from imagebuild.model.report import Report
from imagebuild.oci import manifests
from imagebuild.oci.connection import LARGEST_RESPONSE, RequestRefusedError, parsing
from imagebuild.oci.manifests import CREATED, Manifest, RemoteImage
from imagebuild.oci.registry import Registry

REPORT_TYPE: Final = "application/vnd.imagebuild.report.v1+json"
SBOM_TYPE: Final = "application/vnd.cyclonedx+json"
TAGS_TYPE: Final = "application/vnd.imagebuild.tags.v1+json"  # the matrix's own, for `promote`
OUR_TYPES: Final = (SBOM_TYPE, REPORT_TYPE, TAGS_TYPE)

_NAMES = {REPORT_TYPE: "report", SBOM_TYPE: "sbom", TAGS_TYPE: "tags"}
_NO_CONFIG = manifests.blob_of(b"{}", "application/vnd.oci.empty.v1+json")
_EVIDENCE_TAG = re.compile(r"sha256-([0-9a-f]{64})(\.[\w.-]+)?")  # cosign's have this form too
_MOST_REVISIONS = 1000


def attach(registry: Registry, subject: Manifest, documents: Mapping[str, bytes]) -> int:
    """Attach documents, by type, unless they are the latest already. Return the bytes sent."""
    new = _unattached(registry, subject, documents)
    sent = 0
    # A plain image is read before a referrer, so once there is one, the next must be plain too.
    if new and not any(_revisions(registry, subject.digest, kind) for kind in new):
        with suppress(RequestRefusedError):
            sent = _attach_as_referrers(registry, subject, new)
            new = _unattached(registry, subject, new)  # a registry may take one, and not list it
    for kind, document in new.items():
        sent += _attach_as_image(registry, subject.digest, kind, document)
    return sent


def _unattached(
    registry: Registry, subject: Manifest, documents: Mapping[str, bytes]
) -> dict[str, bytes]:
    return {
        kind: document
        for kind, document in documents.items()
        if read_attachment(registry, subject.digest, kind) != document
    }


def read_attachment(registry: Registry, digest: str, kind: str) -> bytes | None:
    """Return the latest document of this type that is attached to the manifest `digest`."""
    with parsing("an image's evidence", registry.reference.registry):
        if plain := _revisions(registry, digest, kind):
            layer = _first_layer(registry, plain[-1])
            return _unpacked(layer) if layer else None
        fitting = [each for each in referrers(registry, digest) if each.get("artifactType") == kind]
        latest = max(fitting, key=lambda e: e.get("annotations", {}).get(CREATED, ""), default=None)
        return _first_layer(registry, latest["digest"]) if latest else None


def read_report(registry: Registry, digest: str) -> Report | None:
    """Return a manifest's latest verification report, if this release can read it."""
    document = read_attachment(registry, digest, REPORT_TYPE)
    try:
        return Report.from_json(json.loads(document)) if document else None
    except (ValueError, RecursionError):
        return None


def published_at(registry: Registry, image: RemoteImage) -> datetime:
    """Return when an image was published: when its SBOM was attached, or else when it was made.

    An image's own time is that of its commit, which may be far earlier.
    """
    times = [image.labels.get(CREATED, "")]
    with parsing("an image's evidence", registry.reference.registry):
        for entry in referrers(registry, image.digest):
            if entry.get("artifactType") == SBOM_TYPE:
                times.append(entry.get("annotations", {}).get(CREATED, ""))
        for digest in _revisions(registry, image.digest, SBOM_TYPE)[-1:]:
            plain = registry.read_image(digest)
            times.append(plain.labels.get(CREATED, "") if plain else "")
    readable = []
    for time in times:
        with suppress(ValueError):
            readable.append(datetime.fromisoformat(time).astimezone(UTC))
    return max(readable, default=datetime.max.replace(tzinfo=UTC))  # so that it never counts as old


def referrers(registry: Registry, digest: str) -> list[Any]:
    """List the descriptors of the manifests that refer to one."""
    with parsing("a list of referrers", registry.reference.registry):
        return registry.referrers(digest) or _listed_under_tag(registry, digest)


def list_under_tag(
    registry: Registry, digest: str, entries: Sequence[Any], replacing: Collection[str] = ()
) -> None:
    """Add referrers to the list of a registry that keeps none itself, in place of some types."""
    if not entries:
        return
    with parsing("a list of referrers", registry.reference.registry):
        listed = _listed_under_tag(registry, digest)  # signatures are in it too
        others = [entry for entry in listed if entry.get("artifactType") not in replacing]
    registry.put_manifest(manifests.make_index([*others, *entries]), tag_of(digest))


def tag_of(digest: str) -> str:
    """Return the tag for a manifest's list of referrers. Other tags of evidence start with it."""
    return digest.replace(":", "-")


def subject_of(tag: str) -> str | None:
    """Return the digest of the manifest whose evidence or signature a tag holds, if it does."""
    match = _EVIDENCE_TAG.fullmatch(tag)
    return f"sha256:{match[1]}" if match else None


def _attach_as_referrers(registry: Registry, subject: Manifest, new: Mapping[str, bytes]) -> int:
    sent, unlisted = registry.upload(_NO_CONFIG), []
    for kind, document in new.items():
        sent += registry.upload(content := manifests.blob_of(document, kind))
        metadata = {"artifactType": kind, "annotations": {CREATED: _now()}}
        manifest = manifests.make_manifest(
            _NO_CONFIG, [content], subject=subject.descriptor, **metadata
        )
        if "OCI-Subject" not in registry.put_manifest(manifest).headers:
            unlisted.append(manifest.descriptor | metadata)
    list_under_tag(registry, subject.digest, unlisted, replacing=new)
    return sent


def _attach_as_image(registry: Registry, digest: str, kind: str, document: bytes) -> int:
    tag = _plain_tag(digest, kind, len(_revisions(registry, digest, kind)) + 1)
    entry = tarfile.TarInfo(f"{_NAMES[kind]}.json")
    entry.size, buffer = len(document), io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(document))
    config = {
        "architecture": "amd64",
        "os": "linux",
        "comment": tag,  # so that no two tags share a manifest, and each can be deleted alone
        "config": {"Labels": {CREATED: _now()}},
        "rootfs": {"type": "layers", "diff_ids": [manifests.digest_of(buffer.getvalue())]},
    }
    layer = manifests.blob_of(gzip.compress(buffer.getvalue(), mtime=0), manifests.LAYER_TYPE)
    manifest, sent = registry.upload_image(
        manifests.OciImage(json.dumps(config).encode(), (layer,))
    )
    registry.put_manifest(manifest, tag)
    return sent


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _unpacked(layer: bytes) -> bytes | None:
    with suppress(tarfile.TarError, EOFError), tarfile.open(fileobj=io.BytesIO(layer)) as archive:
        content = (entry := archive.next()) and archive.extractfile(entry)
        return content.read(LARGEST_RESPONSE) if content else None
    return None


def _revisions(registry: Registry, digest: str, kind: str) -> list[str]:
    """List the digests of the plain images that hold a document, oldest first."""
    found: list[str] = []
    while len(found) < _MOST_REVISIONS and (
        following := registry.digest(_plain_tag(digest, kind, len(found) + 1))
    ):
        found.append(following)
    return found


def _first_layer(registry: Registry, digest: str) -> bytes | None:
    manifest = registry.manifest(digest)
    return registry.small_blob(manifest.json()["layers"][0]["digest"]) if manifest else None


def _listed_under_tag(registry: Registry, digest: str) -> list[Any]:
    index = registry.manifest(tag_of(digest))
    return list(index.json().get("manifests") or ()) if index else []


def _plain_tag(digest: str, kind: str, revision: int) -> str:
    return f"{tag_of(digest)}.{_NAMES[kind]}-{revision}"
