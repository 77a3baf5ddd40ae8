"""Images that are only labels, for what is decided from a registry alone."""

import json

from imagebuild.model.claims import to_labels
from imagebuild.model.report import Check, Report, Status
from imagebuild.oci.evidence import REPORT_TYPE, attach
from imagebuild.oci.manifests import CREATED, OciImage

PASSED = json.dumps(Report("", (Check("a", Status.PASSED, ""),)).as_json()).encode()


def store(registry, recipe, *tags, created="2020-01-01T00:00:00Z"):
    """Upload a recipe's image with a passed report. Each `created` gives another image."""
    labels = to_labels(recipe.claims) | {CREATED: created}
    config = {"architecture": recipe.cell.platform.architecture, "config": {"Labels": labels}}
    manifest, _ = registry.upload_image(OciImage(json.dumps(config).encode(), ()))
    attach(registry, manifest, {REPORT_TYPE: PASSED})
    for tag in tags:
        registry.put_manifest(manifest, tag)
    return manifest
