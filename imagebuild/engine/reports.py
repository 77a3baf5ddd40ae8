"""The latest verification report of each local image. Verification never edits an image."""

import json
from pathlib import Path

from imagebuild.model.report import Report
from imagebuild.site.files import cache_folder, write_atomically


def save_report(report: Report) -> None:
    write_atomically(_path(report.image), json.dumps(report.as_json()))


def find_report(image_id: str) -> Report | None:
    try:
        return Report.from_json(json.loads(_path(image_id).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _path(image_id: str) -> Path:
    return cache_folder("reports") / f"{image_id.removeprefix('sha256:')}.json"
