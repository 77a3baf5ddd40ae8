"""Fetches the files that a matrix takes from addresses and from Hugging Face's hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import requests

from imagebuild.fetch import hub
from imagebuild.fetch.downloads import fetch_file, fetch_unpinned
from imagebuild.model.downloads import LockedDownload, OriginKind, PinnedFile
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.site.addresses import host_of
from imagebuild.site.settings import Site
from imagebuild.util.files import file_digest

_NAME_IN_CACHE = "file"  # its folder is named by its hash


def fetch_pinned(
    download: LockedDownload,
    file: PinnedFile,
    site: Site,
    on_bytes: Callable[[int], None] | None = None,
) -> Path:
    """Return the path of a pinned file, with its hash checked, and download it if need be."""
    origin = download.origin
    if origin.kind is OriginKind.HUB:
        held = hub.in_users_cache(origin.repository, download.revision, file.path)
        if held and file_digest(held.resolve()) == file.sha256:
            return held
    url, headers = _request(download, file.path, site)
    title = _title(download, file.path)
    locked = LockedFile(title, "", _NAME_IN_CACHE, file.sha256, file.size, host_of(url))
    with _hub_refusals(download):
        return fetch_file(locked, site, on_bytes, url, headers, title)


def pin_file(download: LockedDownload, path: str, site: Site) -> PinnedFile:
    """Download a file whose hash no one states, keep it for the build, and return its pin."""
    url, headers = _request(download, path, site)
    with _hub_refusals(download):
        sha256, size = fetch_unpinned(url, _NAME_IN_CACHE, site, headers, _title(download, path))
    return PinnedFile(path, sha256, size)


def is_web_page(download: LockedDownload, file: PinnedFile, site: Site) -> bool:
    """Return True if a pinned file starts as HTML does."""
    with fetch_pinned(download, file, site).open("rb") as stream:
        return stream.read(1024).lstrip().lower().startswith((b"<!doctype html", b"<html"))


def _request(download: LockedDownload, path: str, site: Site) -> tuple[str, dict[str, str]]:
    origin = download.origin
    if origin.kind is not OriginKind.HUB:
        return hub.mirrored(origin.address, site), {}
    place = hub.file_path(origin.repository, download.revision, path)
    return f"{hub.endpoint(site)}/{place}", hub.login_headers(site)


def _title(download: LockedDownload, path: str) -> str:
    if path:
        return f"{path} of {download.origin.name}"
    return download.origin.address.partition("?")[0]


@contextmanager
def _hub_refusals(download: LockedDownload) -> Iterator[None]:
    """Give a refusal by the hub its own remedy, which is a token."""
    try:
        yield
    except NetworkError as error:
        cause = error.__cause__
        response = cause.response if isinstance(cause, requests.HTTPError) else None
        is_refusal = response is not None and response.status_code in (401, 403)
        if is_refusal and download.origin.kind is OriginKind.HUB:
            error.remedy = hub.HOW_TO_LOG_IN_TO_HUB
        raise
