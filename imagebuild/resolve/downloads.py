"""Pins what `files` takes from elsewhere: files by hash, a model's commit and an image's digest."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from imagebuild.fetch import hub
from imagebuild.fetch.downloads import remote_size
from imagebuild.fetch.remote_files import is_web_page, pin_file
from imagebuild.model.downloads import LockedDownload, Origin, OriginKind, PinnedFile
from imagebuild.model.errors import FailedError
from imagebuild.model.sizes import human_size
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from imagebuild.util.tasks import run_all

_AT_ONCE = 4
_MOST_SHOWN = 20


def pin_downloads(
    origins: Iterable[Origin],
    kept: Mapping[Origin, LockedDownload],
    site: Site,
    notify: Callable[[str], None],
) -> dict[Origin, LockedDownload]:
    """Return each origin's pin: the kept one, or a new one. Other patterns keep the commit."""
    commits = {each.origin.address: each.revision for each in kept.values()}
    pinned = {}
    for origin in origins:
        if origin in kept:
            pinned[origin] = kept[origin]
            continue
        notify(f"Pinning {origin.address}")
        if origin.kind is OriginKind.IMAGE:
            pinned[origin] = _pin_image(origin, site)
        elif origin.kind is OriginKind.ADDRESS:
            pinned[origin] = _pin_address(origin, site)
        else:
            revision = commits.get(origin.address) or origin.repository.revision
            download = pinned[origin] = _pin_repository(origin, revision, site)
            commits[origin.address] = download.revision
            notify(
                f"{origin.name}: {len(download.files)} of its files, {human_size(download.size)}"
            )
    return pinned


def _pin_image(origin: Origin, site: Site) -> LockedDownload:
    reference = Reference.parse(origin.address).through(site.registry_mirror)
    digest = reference.digest or Registry(reference, site).digest(reference.version)
    if digest is None:
        raise FailedError(
            f"{reference.registry} has no image {origin.address}.", "Check its name under `files`."
        )
    return LockedDownload(origin, digest)


def _pin_address(origin: Origin, site: Site) -> LockedDownload:
    download = LockedDownload(origin)
    if origin.sha256:  # the build checks it, so there is no need to download it now
        size = remote_size(hub.mirrored(origin.address, site), "the file", site)
        if size is not None:
            return replace(download, files=(PinnedFile("", origin.sha256, size),))
    file = pin_file(download, "", site)
    if origin.sha256 not in ("", file.sha256):
        raise FailedError(
            f"{origin.address} has the hash {file.sha256}, and not its `checksum`.",
            "Check both, and find out why the file changed.",
        )
    is_meant = origin.sha256 or origin.address.partition("?")[0].endswith((".html", ".htm"))
    if not is_meant and is_web_page(download, file, site):
        raise FailedError(
            f"{origin.address} gives a web page. It may show the file, or ask for a login.",
            "Name the address of the file itself, or hf://ORG/REPO for a model. If you want the"
            f" page, add `checksum: sha256:{file.sha256}`.",
        )
    return replace(download, files=(file,))


def _pin_repository(origin: Origin, revision: str, site: Site) -> LockedDownload:
    listing = hub.list_files(origin, revision, site)
    if listing.unmatched or not listing.files:
        shown = ", ".join(listing.paths[:_MOST_SHOWN])
        if len(listing.paths) > _MOST_SHOWN:
            shown += f" and {len(listing.paths) - _MOST_SHOWN} more"
        fault = f"matches {', '.join(listing.unmatched)}" if listing.unmatched else "is left"
        raise FailedError(
            f"No file of {origin.address} {fault}.",
            f"Change `include` or `exclude`. It has {shown or 'no files'}.",
        )
    download = LockedDownload(origin, listing.commit)

    def with_hash(file: PinnedFile) -> PinnedFile:
        return file if file.sha256 else pin_file(download, file.path, site)

    return replace(download, files=tuple(run_all(with_hash, listing.files, _AT_ONCE)))
