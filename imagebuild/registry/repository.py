"""One repository of a registry: its tags, manifests and blobs, whole images, and their evidence.

A registry without the referrers API keeps their list under the tag `sha256-<hex>`.
"""

import json
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import urljoin

from imagebuild.model.cell import Platform
from imagebuild.model.errors import NetworkError
from imagebuild.model.oci import Blob, OciImage
from imagebuild.model.report import Report
from imagebuild.registry.connection import Connection, Response, parsing, with_retries
from imagebuild.registry.manifests import (
    ACCEPTED_TYPES,
    Manifest,
    RemoteImage,
    blob_of,
    config_blob,
    digest_of,
    make_index,
    make_manifest,
)
from imagebuild.registry.reference import DIGEST, TAG, Reference
from imagebuild.site.settings import Site
from imagebuild.site.tasks import checkpoint, run_all

_ACCEPT = {"Accept": ", ".join(ACCEPTED_TYPES)}
_PAGE_SIZE = 1000
_MOST_PAGES = 1000
REPORT_TYPE: Final = "application/vnd.imagebuild.report.v1+json"
SBOM_TYPE: Final = "application/vnd.cyclonedx+json"
CREATED: Final = "org.opencontainers.image.created"
_NO_CONFIG = blob_of(b"{}", "application/vnd.oci.empty.v1+json")
_PARALLEL_UPLOADS = 4


class Repository:
    """Safe to share among threads.

    `to_push` asks for write access from the start: some registries admit only then that a new
    repository is empty.
    """

    def __init__(self, reference: Reference, site: Site, *, to_push: bool = False) -> None:
        self.reference = reference
        self._connection = Connection(reference, site, to_push=to_push)
        self._upload_locks: dict[str, threading.Lock] = {}
        self._present: set[str] = set()

    def digest(self, tag: str) -> str | None:
        """Of the manifest or index under a tag. Docker Hub does not count this as a pull."""
        answer = self._find("HEAD", f"manifests/{self._checked(tag)}")
        if answer is None:
            return None
        if DIGEST.fullmatch(digest := answer.headers.get("Docker-Content-Digest", "")):
            return digest
        manifest = self.manifest(tag)
        return manifest.digest if manifest else None

    def tags(self) -> list[str]:
        with parsing("a list of tags", self.reference.registry):
            pages = self.pages(f"tags/list?n={_PAGE_SIZE}")
            return [
                tag for page in pages for tag in page.json()["tags"] or () if TAG.fullmatch(tag)
            ]

    def pages(self, path: str) -> Iterator[Response]:
        """Nothing, if the registry does not have the list."""
        for _ in range(_MOST_PAGES):
            answer = self._find("GET", path)
            if answer is None:
                return
            yield answer
            if answer.next_page is None:
                return
            path = answer.next_page
        raise NetworkError(f"A list from {self.reference.name} has over {_MOST_PAGES} pages.")

    def manifest(self, version: str) -> Manifest | None:
        """`version` is a tag or a digest."""
        answer = self._find("GET", f"manifests/{self._checked(version)}")
        if answer is None:
            return None
        if DIGEST.fullmatch(version):
            self._check_content(answer, version)
        return Manifest(answer.body, answer.headers.get("Content-Type", "").partition(";")[0])

    def small_blob(self, digest: str) -> bytes:
        answer = self._successful(self._connection.request("GET", f"blobs/{self._checked(digest)}"))
        self._check_content(answer, digest)
        return answer.body

    def put_manifest(self, manifest: Manifest, tag: str | None = None) -> Response:
        """With no tag, it is stored by its digest alone."""
        path = f"manifests/{self._checked(tag or manifest.digest)}"
        headers = {"Content-Type": manifest.media_type}
        return self._successful(self._connection.request("PUT", path, headers, manifest.data))

    def upload(self, blob: Blob) -> int:
        """Send a blob unless the registry has it. Returns the bytes sent."""
        with self._upload_locks.setdefault(blob.digest, threading.Lock()):
            if blob.digest in self._present:
                return 0
            sent = with_retries(lambda: self._upload_once(blob))
            self._present.add(blob.digest)
            return sent

    def _upload_once(self, blob: Blob) -> int:
        attempt = self._connection.attempt
        if attempt("HEAD", f"blobs/{blob.digest}").ok:
            return 0
        opened = self._successful(attempt("POST", "blobs/uploads/"))
        with parsing("the address of an upload", self.reference.registry):
            address = urljoin(opened.url, opened.headers["Location"])
        address += f"{'&' if '?' in address else '?'}digest={blob.digest}"
        headers = {"Content-Type": "application/octet-stream"}
        self._successful(attempt("PUT", address, headers, _Body(blob)))
        return blob.size

    def _find(self, method: str, path: str) -> Response | None:
        answer = self._connection.request(method, path, _ACCEPT)
        return None if answer.status == 404 else self._successful(answer)

    def _successful(self, answer: Response) -> Response:
        if not answer.ok:
            raise RequestRefusedError(
                f"{self.reference.name} refused a request ({answer.reason}).",
                "Check that the repository exists, and its quota and tag rules.",
            )
        return answer

    def _checked(self, version: str) -> str:
        """It goes into an address, and may come from a document of the registry."""
        if not (TAG.fullmatch(version) or DIGEST.fullmatch(version)):
            raise NetworkError(f"{version[:150]!r} is neither a tag nor a digest.")
        return version

    def _check_content(self, answer: Response, digest: str) -> None:
        if digest_of(answer.body) != digest:
            raise NetworkError(
                f"{self.reference.name} sent other content than {digest}.",
                "The registry, or a proxy before it, is damaged.",
            )


class RequestRefusedError(NetworkError):
    """The registry understood a request, and will not carry it out."""


@dataclass(frozen=True)
class _Body:
    """With a length, requests streams it unchunked, which every registry takes."""

    blob: Blob

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self.blob.read():
            checkpoint()
            yield chunk

    def __len__(self) -> int:
        return self.blob.size


def read_attachment(repository: Repository, digest: str, artifact_type: str) -> bytes | None:
    """The latest document of this type beside the manifest with this digest."""
    with parsing("a list of referrers", repository.reference.registry):
        listed = _from_api(repository, digest) or _from_tag(repository, digest)
        fitting = [entry for entry in listed if entry.get("artifactType") == artifact_type]
        if not fitting:
            return None
        latest = max(fitting, key=lambda entry: entry.get("annotations", {}).get(CREATED, ""))
        manifest = repository.manifest(latest["digest"])
        return repository.small_blob(manifest.json()["layers"][0]["digest"]) if manifest else None


def attach(repository: Repository, subject: Manifest, artifact_type: str, document: bytes) -> int:
    """Returns the bytes sent: none, if this document is the latest of its type already."""
    if read_attachment(repository, subject.digest, artifact_type) == document:
        return 0
    content = blob_of(document, artifact_type)
    sent = repository.upload(_NO_CONFIG) + repository.upload(content)
    about = {
        "artifactType": artifact_type,
        "annotations": {CREATED: datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")},
    }
    manifest = make_manifest(_NO_CONFIG, [content], subject=subject.descriptor, **about)
    if "OCI-Subject" not in repository.put_manifest(manifest).headers:
        with parsing("a list of referrers", repository.reference.registry):
            listed = _from_tag(repository, subject.digest)  # signatures are in it too
            others = [entry for entry in listed if entry.get("artifactType") != artifact_type]
        index = make_index([*others, manifest.descriptor | about])
        repository.put_manifest(index, _fallback_tag(subject.digest))
    return sent


def _from_api(repository: Repository, digest: str) -> list[Any]:
    try:
        pages = list(repository.pages(f"referrers/{digest}"))
    except RequestRefusedError:  # some registries without the API answer 400 or 405
        return []
    return [entry for page in pages for entry in page.json().get("manifests") or ()]


def _from_tag(repository: Repository, digest: str) -> list[Any]:
    index = repository.manifest(_fallback_tag(digest))
    return list(index.json().get("manifests") or ()) if index else []


def _fallback_tag(digest: str) -> str:
    return digest.replace(":", "-")


class Registry(Repository):
    """`Registry(reference, site)`; the reference's own tag and digest play no part."""

    def read_image(self, version: str, platform: Platform = Platform.AMD64) -> RemoteImage | None:
        """By tag or digest, fetching no layer. `platform` chooses within an index."""
        with parsing("an image", self.reference.registry):
            manifest = self.manifest(version)
            if manifest and "manifests" in manifest.json():
                entry = _entry_for(platform, manifest.json()["manifests"])
                manifest = self.manifest(entry["digest"]) if entry else None
            if manifest is None:
                return None
            document = manifest.json()
            config_digest = document["config"]["digest"]
            settings = json.loads(self.small_blob(config_digest)).get("config") or {}
            return RemoteImage(
                manifest=manifest,
                config_digest=config_digest,
                labels={name: str(value) for name, value in (settings.get("Labels") or {}).items()},
                size=sum(int(layer["size"]) for layer in document["layers"]),
            )

    def report(self, digest: str) -> Report | None:
        """The latest verification report beside a manifest, if this release can read it."""
        document = read_attachment(self, digest, REPORT_TYPE)
        try:
            return Report.from_json(json.loads(document)) if document else None
        except (ValueError, RecursionError):
            return None

    def upload_image(self, image: OciImage) -> tuple[Manifest, int]:
        """Store an image by digest, with no tag. Returns its manifest and the bytes sent."""
        config = config_blob(image)
        sent = self.upload(config)  # alone and first: a refused login then costs one request
        largest_first = sorted(image.layers, key=lambda layer: -layer.size)
        sent += sum(run_all(self.upload, largest_first, _PARALLEL_UPLOADS))
        manifest = make_manifest(config, image.layers)
        self.put_manifest(manifest)
        return manifest, sent


def _entry_for(platform: Platform, entries: list[Any]) -> Any:
    for entry in entries:
        stated = entry.get("platform") or {}
        if (stated.get("os"), stated.get("architecture")) == ("linux", platform.architecture):
            return entry
    return None
