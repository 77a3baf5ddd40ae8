"""Copies manifests from one repository to another, byte for byte, with what refers to them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from imagebuild.model.errors import NetworkError
from imagebuild.oci import evidence
from imagebuild.oci.connection import parsing
from imagebuild.oci.manifests import Blob, Manifest, with_fields
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import offline_store, write_temporary
from imagebuild.oci.streams import file_chunks
from imagebuild.util.tasks import run_all

_TRANSFERS = 3  # each keeps one layer on disk
_COSIGN_TAGS = (".sig", ".att", ".sbom")  # cosign 2 adds these to `sha256-<hex>`


@dataclass(frozen=True)
class Copier:
    """Copies what `destination` lacks. Each method returns the bytes that it sent."""

    source: Registry
    destination: Registry

    def copy_manifest(self, manifest: Manifest) -> int:
        """Store an image or an index by its digest, after all that it names."""
        if self.destination.digest(manifest.digest):
            return 0
        sent = self._copy_content(manifest)
        self.destination.put_manifest(manifest)
        return sent

    def copy_signatures(self, digest: str) -> int:
        """Copy all that other tools have attached to a manifest, as referrers or under tags."""
        sent = 0
        for ending in _COSIGN_TAGS:
            sent += self._copy_cosign_tag(evidence.tag_of(digest) + ending)
        with parsing("a list of referrers", self.source.reference.registry):
            present = {entry["digest"] for entry in evidence.referrers(self.destination, digest)}
            unlisted = []
            for entry in evidence.referrers(self.source, digest):
                referrer = self.source.manifest(entry["digest"])
                if referrer is None or entry.get("artifactType") in evidence.OUR_TYPES:
                    continue
                if referrer.digest not in present:
                    sent += self._copy_content(referrer)
                    if "OCI-Subject" not in self.destination.put_manifest(referrer).headers:
                        unlisted.append(entry | referrer.descriptor)
                sent += self.copy_signatures(referrer.digest)
        evidence.list_under_tag(self.destination, digest, unlisted)
        return sent

    def _copy_cosign_tag(self, tag: str) -> int:
        """Copy a list of signatures, each of which is a layer. The destination keeps its own."""
        signatures = self.source.manifest(tag)
        if signatures is None:
            return 0
        present = self.destination.manifest(tag)
        wanted = signatures
        if present:
            with parsing("a list of signatures", self.destination.reference.registry):
                layers = present.json()["layers"]
                missing = [each for each in signatures.json()["layers"] if each not in layers]
            if not missing:
                return 0
            wanted = with_fields(present, layers=layers + missing)
        sent = self._copy_content(signatures)
        self.destination.put_manifest(wanted, tag)
        return sent

    def _copy_content(self, manifest: Manifest) -> int:
        with parsing("a manifest", self.source.reference.registry):
            document = manifest.json()
            if "manifests" not in document:
                # Alone and first: a refused login then costs one request.
                sent = self._copy_blob(document["config"])
                layers = {layer["digest"]: layer for layer in document["layers"] or ()}
                return sent + sum(run_all(self._copy_blob, layers.values(), _TRANSFERS))
            sent = 0
            for entry in document["manifests"]:
                part = self.source.manifest(entry["digest"])
                if part is None:
                    raise NetworkError(f"{self.source.reference.name} lacks {entry['digest']}.")
                sent += self.copy_manifest(part)
            return sent

    def _copy_blob(self, descriptor: Any) -> int:
        digest = descriptor["digest"]
        if self.destination.has_blob(digest) or self.destination.mount(digest):
            return 0
        # A file, since an upload that breaks off is read again.
        with offline_store().scratch() as scratch:
            file = self.source.download(digest, partial(write_temporary, scratch))
            if file.digest != digest:
                raise NetworkError(
                    f"{self.source.reference.name} sent other content than {digest}.",
                    "The registry, or a proxy before it, is damaged.",
                )
            return self.destination.upload(Blob(digest, file.size, partial(file_chunks, file.path)))
