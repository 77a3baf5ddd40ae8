"""The latest verification report of each local image, kept in the cache."""

import json
from pathlib import Path

from imagebuild.model.report import Report
from imagebuild.site.files import cache_folder, write_atomically


def save_report(report: Report) -> None:
    """Record a report as the latest for its image."""
    write_atomically(_path(report.image), json.dumps(report.as_json()))


def find_report(image_id: str) -> Report | None:
    """Return the latest report on an image, if there is one that can be read."""
    try:
        return Report.from_json(json.loads(_path(image_id).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _path(image_id: str) -> Path:
    return cache_folder("reports") / f"{image_id.removeprefix('sha256:')}.json"
