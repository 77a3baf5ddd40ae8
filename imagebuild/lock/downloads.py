"""The lock's pins of downloads: their form in the file, and which of them a plan needs."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from imagebuild.addons import content_of
from imagebuild.fetch.names import SHA256
from imagebuild.matrix.plan import Plan
from imagebuild.model.downloads import LockedDownload, Origin, OriginKind, PinnedFile, checked_path

Downloads = Mapping[Origin, LockedDownload]
_REVISIONS = {
    OriginKind.ADDRESS: "",
    OriginKind.HUB: "[0-9a-f]{40}",
    OriginKind.IMAGE: f"sha256:{SHA256}",
}


class _PinForm(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    path: str = ""
    sha256: Annotated[str, Field(pattern=f"^{SHA256}$")]
    size: Annotated[int, Field(ge=0)]


class DownloadForm(BaseModel):
    """The schema of one entry of the lock's `downloads`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: OriginKind
    address: str
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    sha256: str = ""
    revision: str = ""
    files: tuple[_PinForm, ...] = ()

    def as_download(self) -> LockedDownload:
        """Return the pin that this entry describes. Raise ValueError if it is not whole."""
        files = tuple(PinnedFile(**dict(file)) for file in self.files)
        is_whole = bool(re.fullmatch(_REVISIONS[self.kind], self.revision))
        origin = Origin(self.kind, self.address, self.include, self.exclude, self.sha256)
        if self.kind is OriginKind.HUB:
            is_whole &= bool(origin.name and [checked_path(file.path) for file in files])
        elif self.kind is OriginKind.ADDRESS:
            is_whole &= len(files) == 1 and self.sha256 in ("", files[0].sha256)
        if not is_whole:
            raise ValueError(f"the pin of {self.address[:200]!r} is not whole")
        return LockedDownload(origin, self.revision, files)


def download_json(download: LockedDownload) -> dict[str, Any]:
    """Return a pin as the lock file holds it."""
    files = []
    for file in download.files:
        files.append({key: value for key, value in vars(file).items() if value != ""})
    values = {**vars(download.origin), "revision": download.revision, "files": files}
    return {key: value for key, value in values.items() if value}


def origins_of(plan: Plan) -> list[Origin]:
    """Return all that the plan's images download."""
    origins: set[Origin] = set()
    for judgement in plan.images:
        origins.update(each.origin for each in content_of(judgement.cell).downloads)
    return sorted(origins)


def stale_downloads(pinned: Downloads, plan: Plan) -> list[str]:
    """Return a reason for each download that has no pin, and each pin that has no download."""
    wanted = origins_of(plan)
    missing = [origin.address for origin in wanted if origin not in pinned]
    reasons = [f"{address} is not locked" for address in missing]
    for origin in pinned:
        if origin not in wanted and origin.address not in missing:
            reasons.append(f"{origin.address} is no longer in the matrix")
    return reasons


def without_downloads(pinned: Downloads, names: Collection[str], images: bool) -> Downloads:
    """Return the pins without those of these names and, with `images`, without any image's."""
    kept = {}
    for origin, download in pinned.items():
        if origin.name not in names and not (images and origin.kind is OriginKind.IMAGE):
            kept[origin] = download
    return kept
