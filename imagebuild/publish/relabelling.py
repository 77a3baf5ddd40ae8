"""Gives a published image the label of another release. Its layers and its verdict stay."""

import json
from dataclasses import replace

from imagebuild.oci.connection import parsing
from imagebuild.oci.evidence import REPORT_TYPE, SBOM_TYPE, attach, read_attachment, read_report
from imagebuild.oci.manifests import (
    CONFIG_TYPE,
    VERSION,
    Manifest,
    RemoteImage,
    blob_of,
    with_fields,
)
from imagebuild.oci.registry import Registry


def relabelled(registry: Registry, image: RemoteImage, release: str) -> tuple[Manifest, int]:
    """Store the image again with that label, and its evidence. Return it and the bytes sent."""
    with parsing("an image", registry.reference.registry):
        settings = json.loads(registry.small_blob(image.config_digest))
        settings["config"]["Labels"][VERSION] = release
        config = blob_of(json.dumps(settings, separators=(",", ":")).encode(), CONFIG_TYPE)
        descriptor = image.manifest.json()["config"] | {
            "digest": config.digest,
            "size": config.size,
        }
    manifest = with_fields(image.manifest, config=descriptor)
    sent = registry.upload(config)
    registry.put_manifest(manifest)
    documents = {}
    if sbom := read_attachment(registry, image.digest, SBOM_TYPE):
        documents[SBOM_TYPE] = sbom.replace(image.digest.encode(), manifest.digest.encode())
    if report := read_report(registry, image.digest):
        carried = replace(report, image=config.digest)
        documents[REPORT_TYPE] = json.dumps(carried.as_json(), indent=1).encode()
    return manifest, sent + attach(registry, manifest, documents)
