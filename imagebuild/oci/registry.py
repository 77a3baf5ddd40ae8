"""A client for one repository of a registry: its images, tags and blobs."""

import json
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from time import sleep
from typing import Any, TypeVar
from urllib.parse import urljoin

from imagebuild.model.errors import NetworkError
from imagebuild.model.sizes import GIB, MIB
from imagebuild.model.stack import Platform
from imagebuild.oci import manifests
from imagebuild.oci.connection import (
    DELETE,
    READ,
    WRITE,
    Connection,
    DeniedError,
    RequestRefusedError,
    Response,
    TransientError,
    parsing,
    with_retries,
)
from imagebuild.oci.reference import DIGEST, TAG, Reference
from imagebuild.site.settings import Site
from imagebuild.util.tasks import checkpoint, run_all

_ACCEPT = {"Accept": ", ".join(manifests.ACCEPTED_TYPES)}
_BYTES = {"Content-Type": "application/octet-stream"}
_PROXY_REMEDY = "Check that no proxy answers for the registry, and run the command again."
_PAGE_SIZE = 1000  # the most that ECR takes
_MOST_PAGES = 1000
_PARALLEL_UPLOADS = 4
_MOST_WAITING = 16
# GHCR ends an upload after ten minutes. This much in that time is 14 Mbit/s.
_MOST_IN_FLIGHT = GIB
_PART = 16 * MIB  # ECR takes none under 5 MiB
_SETTLING = (0.25, 0.5, 1.0, 2.0)  # seconds between reads, where a registry shows a write late
_Saved = TypeVar("_Saved")


class Registry:
    """A client for the repository that `reference` names. It is safe to share among threads.

    The reference's tag and digest are ignored. `to_push` asks for write access from the start:
    some registries admit only then that a new repository is empty. Others never do. So if it
    `may_be_new`, a repository that denies even its list of tags counts as empty until it gets a
    manifest, and `denial` holds the registry's words. `mounts_from` is where `mount` looks.
    """

    def __init__(
        self,
        reference: Reference,
        site: Site,
        *,
        to_push: bool = False,
        to_delete: bool = False,
        may_be_new: bool = False,
        mounts_from: Reference | None = None,
        on_sent: Callable[[str, int, int], None] = lambda digest, done, size: None,
    ) -> None:
        self.reference = reference
        self.denial: DeniedError | None = None
        self._may_be_new = may_be_new or to_push
        self._on_sent = on_sent
        actions = DELETE if to_delete else WRITE if to_push else READ
        self._mounts_from = ""
        if mounts_from and mounts_from.registry == reference.registry:
            self._mounts_from = mounts_from.repository
        self._connection = Connection(reference, site, actions, self._mounts_from)
        self._locks: dict[str, threading.Lock] = {}  # by digest
        self._present: set[str] = set()
        self._manifests: dict[str, manifests.Manifest] = {}  # by digest, as are the small blobs
        self._small_blobs: dict[str, bytes] = {}
        self._has_referrers_api = True  # until it shows otherwise
        self._line = _UploadLine()

    def read_image(
        self, version: str, platform: Platform = Platform.AMD64
    ) -> manifests.RemoteImage | None:
        """Return the image with this tag or digest, or None. `platform` chooses within an index."""
        with parsing("an image", self.reference.registry):
            named = self.manifest(version)
            manifest = self.for_platform(named, platform)
            if named is None or manifest is None:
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
                architecture=str(config.get("architecture") or ""),
                index_digest=None if named is manifest else named.digest,
            )

    def for_platform(
        self, manifest: manifests.Manifest | None, platform: Platform
    ) -> manifests.Manifest | None:
        """Return an index's manifest for a platform, or None. Any other manifest is its own."""
        with parsing("an image", self.reference.registry):
            if manifest is None or "manifests" not in manifest.json():
                return manifest
            entry = _entry_for(platform, manifest.json()["manifests"])
            return self.manifest(entry["digest"]) if entry else None

    def parts_of(self, digest: str) -> list[str]:
        """List the digests in an index. Any other manifest has none, and is not fetched."""
        head = self._fetch("HEAD", f"manifests/{self._check_version(digest)}")
        if head is None or ".manifest.v" in head.headers.get("Content-Type", ""):
            return []
        with parsing("an index", self.reference.registry):
            index = self.manifest(digest)
            return [each["digest"] for each in index.json().get("manifests", ())] if index else []

    def referrers(self, digest: str) -> list[Any] | None:
        """List the manifests that refer to one. None means that the registry lacks this API."""
        path, pages = f"referrers/{self._check_version(digest)}", []
        if self._has_referrers_api:
            with suppress(RequestRefusedError):  # without the API, some answer 400, 403 or 405
                ask = partial(self._connection.attempt, "GET", path, _ACCEPT, allow_redirects=False)
                first = with_retries(ask)
                if first.ok:
                    pages = [first, *(self.pages(first.next_page) if first.next_page else ())]
                elif first.status in (301, 302, 307, 308):  # GHCR's 303 leads to a web page
                    pages = list(self.pages(path))
        self._has_referrers_api = bool(pages)
        if not pages:
            return None
        return [entry for page in pages for entry in page.json().get("manifests") or ()]

    def upload_image(self, image: manifests.OciImage) -> tuple[manifests.Manifest, int]:
        """Store an image by digest, with no tag. Return its manifest and the bytes sent."""
        config = manifests.config_blob(image)
        sent = self.upload(config)  # alone and first: a refused login then costs one request
        largest_first = sorted(image.layers, key=lambda layer: -layer.size)
        # Each gets a thread, and waits its turn on the line, so that the total is known early.
        sent += sum(run_all(self.upload, largest_first, _MOST_WAITING))
        manifest = manifests.make_manifest(config, image.layers)
        self.put_manifest(manifest)
        return manifest, sent

    def digest(self, tag: str) -> str | None:
        """Return the digest that a tag points to. Docker Hub does not count this as a pull."""
        with suppress(RequestRefusedError):  # only the answer to a GET holds the reason
            if (answer := self._fetch("HEAD", f"manifests/{self._check_version(tag)}")) is None:
                return None
            if DIGEST.fullmatch(digest := answer.headers.get("Docker-Content-Digest", "")):
                return digest
        manifest = self._read_manifest(tag)
        return manifest.digest if manifest else None

    def tags(self, known: Collection[str] = ()) -> list[str]:
        """Return all the tags. Raise NetworkError if the list keeps lacking a `known` one."""
        for _ in _tries():
            listed = self._listed_tags()
            if set(known) <= set(listed):
                return listed
        raise NetworkError(
            f"The list of tags of {self.reference.name} is missing or incomplete.", _PROXY_REMEDY
        )

    def _listed_tags(self) -> list[str]:
        with parsing("a list of tags", self.reference.registry):
            pages = self.pages(f"tags/list?n={_PAGE_SIZE}")
            return [
                tag for page in pages for tag in page.json()["tags"] or () if TAG.fullmatch(tag)
            ]

    def pages(self, path: str) -> Iterator[Response]:
        """Yield each page of a list, or nothing if the registry does not have the list."""
        for number in range(_MOST_PAGES):
            answer = self._fetch("GET", path)
            if answer is None and number > 0:
                raise NetworkError(f"A list from {self.reference.name} broke off.", _PROXY_REMEDY)
            if answer is None:
                return
            yield answer
            if answer.next_page is None:
                return
            path = answer.next_page
        raise NetworkError(f"A list from {self.reference.name} has over {_MOST_PAGES} pages.")

    def manifest(self, version: str) -> manifests.Manifest | None:
        """Return the manifest or index with this tag or digest, or None. Each is fetched once."""
        digest = version if DIGEST.fullmatch(version) else self.digest(version)
        if digest is None:
            return None
        with self._lock(digest):
            return self._manifests.get(digest) or self._read_manifest(digest)

    def small_blob(self, digest: str) -> bytes:
        """Download a blob into memory, and check it against its digest."""
        if digest not in self._small_blobs:
            answer = self._connection.request("GET", f"blobs/{self._check_version(digest)}")
            self._check_content(self._require_success(answer), digest)
            self._small_blobs[digest] = answer.body
        return self._small_blobs[digest]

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
        """Store a manifest under a tag, or by its digest alone, and read that back."""
        version = self._check_version(tag or manifest.digest)
        path, what = f"manifests/{version}", f"the tag {tag}" if tag else "a manifest"
        headers = {"Content-Type": manifest.media_type}
        answer = self._connection.request("PUT", path, headers, manifest.data)
        self._require_success(answer, what)
        self._may_be_new, self.denial = False, None
        self._confirm(what, lambda: self.digest(version) == manifest.digest)
        self._manifests[manifest.digest] = manifest
        return answer

    def delete_manifest(self, digest: str) -> None:
        """Delete a manifest, and with it every tag that points to it."""
        answer = self._connection.request("DELETE", f"manifests/{self._check_version(digest)}")
        if not answer.ok and answer.status != 404:
            raise RequestRefusedError(
                f"{self.reference.name} refused to delete {digest} ({answer.reason}).",
                "Some registries delete only through their own tools. Use those.",
            )
        self._manifests.pop(digest, None)
        self._confirm(f"the deletion of {digest}", lambda: self.digest(digest) is None)

    def _confirm(self, what: str, is_done: Callable[[], bool]) -> None:
        """Raise RequestRefusedError unless a write shows. A proxy may have answered for it."""
        for _ in _tries():
            if is_done():
                return
        raise RequestRefusedError(
            f"{self.reference.name} accepted {what}, but does not show it.", _PROXY_REMEDY
        )

    def upload(self, blob: manifests.Blob) -> int:
        """Send a blob unless the registry has it. Return the bytes sent."""
        with self._lock(blob.digest):
            if blob.digest in self._present:
                return 0
            sent = with_retries(lambda: self._upload_once(blob))
            self._present.add(blob.digest)
            return sent

    def has_blob(self, digest: str) -> bool:
        """Return True if the repository holds a blob."""
        with suppress(DeniedError):  # an upload tells a new repository from a closed one
            return self._connection.request("HEAD", f"blobs/{self._check_version(digest)}").ok
        return False

    def mount(self, digest: str) -> bool:
        """Have the registry link a blob of another of its repositories. False if it will not."""
        if not self._mounts_from:
            return False
        path = f"blobs/uploads/?mount={self._check_version(digest)}&from={self._mounts_from}"
        with suppress(RequestRefusedError):
            if self._connection.request("POST", path).status == 201:
                return self.has_blob(digest)
        self._mounts_from = ""  # each refusal leaves an unused upload open
        return False

    def _upload_once(self, blob: manifests.Blob) -> int:
        with suppress(DeniedError):  # the upload itself tells a new repository from a closed one
            if self._connection.attempt("HEAD", f"blobs/{blob.digest}").ok:
                return 0
        line, report = self._line, partial(self._on_sent, blob.digest)
        report(0, blob.size)
        with line.turn(blob.size):
            if line.is_poor and line.takes_parts and blob.size > _PART:
                line.takes_parts = self._upload_in_parts(blob)
                if line.takes_parts:
                    return blob.size
            try:
                self._finish_upload(self._start_upload(), blob, _BlobStream(blob, report))
            except TransientError:
                line.is_poor |= blob.size > _PART
                raise
        return blob.size

    def _upload_in_parts(self, blob: manifests.Blob) -> bool:
        """Send a blob so that a fault costs one part. Return False if the registry takes none."""
        address, done = self._start_upload(), 0
        for part in _in_parts(blob):
            headers = _BYTES | {"Content-Range": f"{done}-{done + len(part) - 1}"}
            answer = self._connection.request("PATCH", address, headers, part)
            if not answer.ok and done:  # it kept some of a broken part, or the upload has expired
                raise TransientError(f"{self.reference.name} lost an upload ({answer.reason}).")
            if not answer.ok:
                return False
            address, done = self._address_in(answer), done + len(part)
            self._on_sent(blob.digest, done, blob.size)
        self._finish_upload(address, blob, b"")
        return True

    def _start_upload(self) -> str:
        answer = self._connection.attempt("POST", "blobs/uploads/")
        return self._address_in(self._require_success(answer, "an upload"))

    def _finish_upload(
        self, address: str, blob: manifests.Blob, rest: Iterable[bytes] | bytes
    ) -> None:
        address += f"{'&' if '?' in address else '?'}digest={blob.digest}"
        answer = self._connection.attempt("PUT", address, _BYTES, rest)
        self._require_success(answer, "an upload")
        if answer.headers.get("Docker-Content-Digest") != blob.digest:  # the registry's receipt
            path = f"blobs/{blob.digest}"
            self._confirm("an upload", lambda: self._fetch("HEAD", path) is not None)

    def _address_in(self, answer: Response) -> str:
        with parsing("the address of an upload", self.reference.registry):
            return urljoin(answer.url, answer.headers["Location"])

    def _lock(self, digest: str) -> threading.Lock:
        return self._locks.setdefault(digest, threading.Lock())

    def _read_manifest(self, version: str) -> manifests.Manifest | None:
        answer = self._fetch("GET", f"manifests/{self._check_version(version)}")
        if answer is None:
            return None
        if DIGEST.fullmatch(version):
            self._check_content(answer, version)
        kind = answer.headers.get("Content-Type", "").partition(";")[0]
        manifest = manifests.Manifest(answer.body, kind)
        return self._manifests.setdefault(manifest.digest, manifest)

    def _fetch(self, method: str, path: str) -> Response | None:
        try:
            answer = self._connection.request(method, path, _ACCEPT)
        except DeniedError:
            if self._may_be_new and self._denies_its_tags():
                return None
            raise
        return None if answer.status == 404 else self._require_success(answer)

    def _denies_its_tags(self) -> bool:
        try:
            if self.denial is None:
                self._connection.request("GET", "tags/list?n=1")
        except DeniedError as error:
            self.denial = error
        return self.denial is not None

    def _require_success(self, answer: Response, what: str = "a request") -> Response:
        if not answer.ok:
            raise RequestRefusedError(
                f"{self.reference.name} refused {what} ({answer.reason}).",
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


def _tries() -> Iterator[None]:
    """Yield at once, and then after each of a few pauses."""
    yield
    for pause in _SETTLING:
        sleep(pause)
        yield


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
    report: Callable[[int, int], None] = lambda done, size: None

    def __iter__(self) -> Iterator[bytes]:
        done = 0
        for chunk in self.blob.read():
            checkpoint()
            yield chunk
            self.report(done := done + len(chunk), self.blob.size)

    def __len__(self) -> int:
        return self.blob.size


def _in_parts(blob: manifests.Blob) -> Iterator[bytes]:
    part = bytearray()
    for chunk in _BlobStream(blob):
        part += chunk
        while len(part) >= _PART:
            yield bytes(part[:_PART])
            del part[:_PART]
    if part:
        yield bytes(part)


class _UploadLine:
    """Limits the bytes that are being uploaded at once, so that each upload ends in time."""

    def __init__(self) -> None:
        self.is_poor = False  # a large upload has broken off, so each now gets the whole line
        self.takes_parts = True  # until the registry refuses one, as Google's does
        self._in_flight: list[int] = []
        self._changed = threading.Condition()

    @contextmanager
    def turn(self, size: int) -> Iterator[None]:
        with self._changed:
            while self._in_flight and not self._has_room(size):
                self._changed.wait(0.5)
                checkpoint()
            self._in_flight.append(size)
        try:
            yield
        finally:
            with self._changed:
                self._in_flight.remove(size)
                self._changed.notify_all()

    def _has_room(self, size: int) -> bool:
        is_full = len(self._in_flight) >= (1 if self.is_poor else _PARALLEL_UPLOADS)
        return not is_full and sum(self._in_flight) + size <= _MOST_IN_FLIGHT
