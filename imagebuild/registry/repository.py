"""A client for one repository of a registry: its images, tags, blobs and attached documents.

Reports and SBOMs are attached to an image as OCI referrers. A registry without the referrers API
keeps their list under the tag `sha256-<hex>`.
"""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final, TypeVar
from urllib.parse import urljoin

from imagebuild.model.cell import Platform
from imagebuild.model.errors import NetworkError
from imagebuild.model.report import Report
from imagebuild.registry import manifests
from imagebuild.registry.connection import Connection, Response, parsing, with_retries
from imagebuild.registry.reference import DIGEST, TAG, Reference
from imagebuild.site.settings import Site
from imagebuild.site.tasks import checkpoint, run_all

REPORT_TYPE: Final = "application/vnd.imagebuild.report.v1+json"
SBOM_TYPE: Final = "application/vnd.cyclonedx+json"
CREATED: Final = "org.opencontainers.image.created"

_ACCEPT = {"Accept": ", ".join(manifests.ACCEPTED_TYPES)}
_PAGE_SIZE = 1000
_MOST_PAGES = 1000
_NO_CONFIG = manifests.blob_of(b"{}", "application/vnd.oci.empty.v1+json")
_PARALLEL_UPLOADS = 4
_Saved = TypeVar("_Saved")


class RequestRefusedError(NetworkError):
    """The registry understood a request, and will not carry it out."""


class Registry:
    """A client for the repository that `reference` names. It is safe to share among threads.

    The reference's tag and digest are ignored. `to_push` asks for write access from the start:
    some registries admit only then that a new repository is empty.
    """

    def __init__(self, reference: Reference, site: Site, *, to_push: bool = False) -> None:
        self.reference = reference
        self._connection = Connection(reference, site, to_push=to_push)
        self._upload_locks: dict[str, threading.Lock] = {}
        self._present: set[str] = set()

    def read_image(
        self, version: str, platform: Platform = Platform.AMD64
    ) -> manifests.RemoteImage | None:
        """Return the image with this tag or digest, or None. `platform` chooses within an index."""
        with parsing("an image", self.reference.registry):
            manifest = self.manifest(version)
            if manifest and "manifests" in manifest.json():
                entry = _entry_for(platform, manifest.json()["manifests"])
                manifest = self.manifest(entry["digest"]) if entry else None
            if manifest is None:
                return None
            document = manifest.json()
            config_digest = document["config"]["digest"]
            config = json.loads(self.small_blob(config_digest))
            settings = config.get("config") or {}
            return manifests.RemoteImage(
                manifest=manifest,
                config_digest=config_digest,
                labels={name: str(value) for name, value in (settings.get("Labels") or {}).items()},
                size=sum(int(layer["size"]) for layer in document["layers"]),
                diff_ids=tuple(map(str, (config.get("rootfs") or {}).get("diff_ids") or ())),
            )

    def report(self, digest: str) -> Report | None:
        """Return a manifest's latest verification report, if this release can read it."""
        document = read_attachment(self, digest, REPORT_TYPE)
        try:
            return Report.from_json(json.loads(document)) if document else None
        except (ValueError, RecursionError):
            return None

    def upload_image(self, image: manifests.OciImage) -> tuple[manifests.Manifest, int]:
        """Store an image by digest, with no tag. Return its manifest and the bytes sent."""
        config = manifests.config_blob(image)
        sent = self.upload(config)  # alone and first: a refused login then costs one request
        largest_first = sorted(image.layers, key=lambda layer: -layer.size)
        sent += sum(run_all(self.upload, largest_first, _PARALLEL_UPLOADS))
        manifest = manifests.make_manifest(config, image.layers)
        self.put_manifest(manifest)
        return manifest, sent

    def digest(self, tag: str) -> str | None:
        """Return the digest that a tag points to. Docker Hub does not count this as a pull."""
        answer = self._fetch("HEAD", f"manifests/{self._check_version(tag)}")
        if answer is None:
            return None
        if DIGEST.fullmatch(digest := answer.headers.get("Docker-Content-Digest", "")):
            return digest
        manifest = self.manifest(tag)
        return manifest.digest if manifest else None

    def tags(self) -> list[str]:
        """Return every tag in the repository."""
        with parsing("a list of tags", self.reference.registry):
            pages = self.pages(f"tags/list?n={_PAGE_SIZE}")
            return [
                tag for page in pages for tag in page.json()["tags"] or () if TAG.fullmatch(tag)
            ]

    def pages(self, path: str) -> Iterator[Response]:
        """Yield each page of a list, or nothing if the registry does not have the list."""
        for _ in range(_MOST_PAGES):
            answer = self._fetch("GET", path)
            if answer is None:
                return
            yield answer
            if answer.next_page is None:
                return
            path = answer.next_page
        raise NetworkError(f"A list from {self.reference.name} has over {_MOST_PAGES} pages.")

    def manifest(self, version: str) -> manifests.Manifest | None:
        """Return the manifest or index with this tag or digest, or None."""
        answer = self._fetch("GET", f"manifests/{self._check_version(version)}")
        if answer is None:
            return None
        if DIGEST.fullmatch(version):
            self._check_content(answer, version)
        return manifests.Manifest(
            answer.body, answer.headers.get("Content-Type", "").partition(";")[0]
        )

    def small_blob(self, digest: str) -> bytes:
        """Download a blob into memory, and check it against its digest."""
        answer = self._connection.request("GET", f"blobs/{self._check_version(digest)}")
        self._check_content(self._require_success(answer), digest)
        return answer.body

    def download(self, digest: str, save: Callable[[Iterable[bytes]], _Saved]) -> _Saved:
        """Stream a blob to `save`, which must check it, and return what that returns."""
        path, saved = f"blobs/{self._check_version(digest)}", list[_Saved]()
        answer = with_retries(
            lambda: self._connection.attempt(
                "GET", path, sink=lambda body: saved.append(save(body))
            )
        )
        self._require_success(answer)
        return saved[-1]

    def put_manifest(self, manifest: manifests.Manifest, tag: str | None = None) -> Response:
        """Store a manifest under a tag, or by its digest alone."""
        path = f"manifests/{self._check_version(tag or manifest.digest)}"
        headers = {"Content-Type": manifest.media_type}
        return self._require_success(self._connection.request("PUT", path, headers, manifest.data))

    def upload(self, blob: manifests.Blob) -> int:
        """Send a blob unless the registry has it. Return the bytes sent."""
        with self._upload_locks.setdefault(blob.digest, threading.Lock()):
            if blob.digest in self._present:
                return 0
            sent = with_retries(lambda: self._upload_once(blob))
            self._present.add(blob.digest)
            return sent

    def _upload_once(self, blob: manifests.Blob) -> int:
        attempt = self._connection.attempt
        if attempt("HEAD", f"blobs/{blob.digest}").ok:
            return 0
        opened = self._require_success(attempt("POST", "blobs/uploads/"))
        with parsing("the address of an upload", self.reference.registry):
            address = urljoin(opened.url, opened.headers["Location"])
        address += f"{'&' if '?' in address else '?'}digest={blob.digest}"
        headers = {"Content-Type": "application/octet-stream"}
        self._require_success(attempt("PUT", address, headers, _BlobStream(blob)))
        return blob.size

    def _fetch(self, method: str, path: str) -> Response | None:
        answer = self._connection.request(method, path, _ACCEPT)
        return None if answer.status == 404 else self._require_success(answer)

    def _require_success(self, answer: Response) -> Response:
        if not answer.ok:
            raise RequestRefusedError(
                f"{self.reference.name} refused a request ({answer.reason}).",
                "Check that the repository exists, and its quota and tag rules.",
            )
        return answer

    def _check_version(self, version: str) -> str:
        """Refuse what is no tag or digest: it goes into a URL, and may come from the registry."""
        if not (TAG.fullmatch(version) or DIGEST.fullmatch(version)):
            raise NetworkError(f"{version[:150]!r} is neither a tag nor a digest.")
        return version

    def _check_content(self, answer: Response, digest: str) -> None:
        if manifests.digest_of(answer.body) != digest:
            raise NetworkError(
                f"{self.reference.name} sent other content than {digest}.",
                "The registry, or a proxy before it, is damaged.",
            )


def attach(
    registry: Registry, subject: manifests.Manifest, artifact_type: str, document: bytes
) -> int:
    """Attach a document to a manifest, unless it is the latest already. Return the bytes sent."""
    if read_attachment(registry, subject.digest, artifact_type) == document:
        return 0
    content = manifests.blob_of(document, artifact_type)
    sent = registry.upload(_NO_CONFIG) + registry.upload(content)
    metadata = {
        "artifactType": artifact_type,
        "annotations": {CREATED: datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")},
    }
    manifest = manifests.make_manifest(
        _NO_CONFIG, [content], subject=subject.descriptor, **metadata
    )
    if "OCI-Subject" not in registry.put_manifest(manifest).headers:
        with parsing("a list of referrers", registry.reference.registry):
            listed = _referrers_from_tag(registry, subject.digest)  # signatures are in it too
            others = [entry for entry in listed if entry.get("artifactType") != artifact_type]
        index = manifests.make_index([*others, manifest.descriptor | metadata])
        registry.put_manifest(index, _fallback_tag(subject.digest))
    return sent


def read_attachment(registry: Registry, digest: str, artifact_type: str) -> bytes | None:
    """Return the latest document of this type that is attached to the manifest `digest`."""
    with parsing("a list of referrers", registry.reference.registry):
        listed = _referrers_from_api(registry, digest) or _referrers_from_tag(registry, digest)
        fitting = [entry for entry in listed if entry.get("artifactType") == artifact_type]
        if not fitting:
            return None
        latest = max(fitting, key=lambda entry: entry.get("annotations", {}).get(CREATED, ""))
        manifest = registry.manifest(latest["digest"])
        return registry.small_blob(manifest.json()["layers"][0]["digest"]) if manifest else None


def _referrers_from_api(registry: Registry, digest: str) -> list[Any]:
    try:
        pages = list(registry.pages(f"referrers/{digest}"))
    except RequestRefusedError:  # some registries without the API answer 400 or 405
        return []
    return [entry for page in pages for entry in page.json().get("manifests") or ()]


def _referrers_from_tag(registry: Registry, digest: str) -> list[Any]:
    index = registry.manifest(_fallback_tag(digest))
    return list(index.json().get("manifests") or ()) if index else []


def _fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


def _entry_for(platform: Platform, entries: list[Any]) -> Any:
    for entry in entries:
        stated = entry.get("platform") or {}
        if (stated.get("os"), stated.get("architecture")) == ("linux", platform.architecture):
            return entry
    return None


@dataclass(frozen=True)
class _BlobStream:
    """A request body with a length, so that it is sent unchunked, which every registry takes."""

    blob: manifests.Blob

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self.blob.read():
            checkpoint()
            yield chunk

    def __len__(self) -> int:
        return self.blob.size
