"""Finds a file's address at its source, which may be a folder."""

import io
import re
import threading
import time
from dataclasses import replace
from functools import lru_cache
from html import escape
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

import requests
from packaging.utils import canonicalize_name
from requests.adapters import BaseAdapter

from imagebuild.fetch.names import index_url, is_flat
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import CONDA_FORGE, DIRECT
from imagebuild.site.addresses import host_of
from imagebuild.site.network import HOW_TO_LOG_IN, network_errors, session
from imagebuild.site.settings import Site

if TYPE_CHECKING:
    from pypi_simple import DistributionPackage

_Page = dict[str, dict[str, "DistributionPackage"]]  # by project, and then by the file's name
FlatPages = dict[str, _Page]  # by address
_RECENT_SECONDS = 60
_reading = threading.Lock()
_CHECK_IT = "Check its address in the site settings."
_LOGIN_PAGE = re.compile(r"""type=["']?password|\b(log|sign)[ -]?(in|on)\b(?!-)""", re.IGNORECASE)


def file_url(file: LockedFile, site: Site) -> str:
    """Return a locked file's address at this site. Raise NetworkError if its index lacks it."""
    if file.source == CONDA_FORGE:
        return f"{(site.conda_channel or _default_channel()).rstrip('/')}/{file.filename}"
    if file.source == DIRECT:
        return file.address
    pages = _recent_pages(int(time.monotonic() // _RECENT_SECONDS))
    links = project_links(file.name, file.source, site, file.address, pages)
    index = index_url(file.source, site, file.address)
    if file.filename not in links and pages.pop(index, None) is not None:  # it may be new there
        links = project_links(file.name, file.source, site, file.address, pages)
    if file.filename not in links:
        raise NetworkError(
            f"The index {file.source} does not offer {file.filename}, which the lock names.",
            "Check the mirror in the site settings. If the file was withdrawn, run"
            " `imagebuild lock --upgrade`.",
        )
    url = links[file.filename].url
    if url.startswith("file:") and not index.startswith("file:"):
        raise NetworkError(f"The index {file.source} links to a file on this host.", _CHECK_IT)
    return url


@lru_cache(maxsize=1)
def _recent_pages(_period: int) -> FlatPages:
    """Return the pages that downloads share for a while. A signed address does not last long."""
    return {}


def project_links(
    name: str,
    source: str,
    site: Site,
    address: str = "",
    pages: FlatPages | None = None,
) -> "dict[str, DistributionPackage]":
    """Return a project's files by name, and none if the index does not know the project.

    `pages` keeps each page that lists all of an index's files, for the next call.
    """
    index = index_url(source, site, address)
    if not is_flat(source, index):
        links = _read_page(f"{index.rstrip('/')}/{name}/", name, source, site)
        return _by_project(links).get(name, {})
    pages = {} if pages is None else pages
    with _reading:  # or each of several threads would read it
        page = pages.get(index)
        if page is None:
            page = pages[index] = _by_project(_read_page(index, "", source, site))
    return page.get(name, {})


def _by_project(links: "list[DistributionPackage]") -> _Page:
    projects: _Page = {}
    for link in links:
        projects.setdefault(canonicalize_name(link.project or ""), {})[link.filename] = link
    return projects


def _read_page(url: str, name: str, source: str, site: Site) -> "list[DistributionPackage]":
    from pypi_simple import ACCEPT_JSON_PREFERRED, ProjectPage, UnsupportedRepoVersionError

    with network_errors(f"the index {source}"), open_session(url, site) as http:
        response = http.get(url, headers={"Accept": ACCEPT_JSON_PREFERRED})
        # An index on a storage bucket answers 403 for a project that it lacks.
        if response.status_code == 404 or (response.status_code == 403 and _is_bucket(response)):
            return []
        response.raise_for_status()
    try:
        page = ProjectPage.from_response(response, name)
    except (ValueError, UnsupportedRepoVersionError) as error:
        raise NetworkError(
            f"The index {source} answered with something that is not a list of files.",
            _CHECK_IT,
        ) from error
    links = [_named_by_address(link, name) for link in page.packages]
    if not any(link.version for link in links) and _LOGIN_PAGE.search(response.text):
        raise NetworkError(
            f"The index {source} at {host_of(url)} answered with a login page.", HOW_TO_LOG_IN
        )
    return links


def _named_by_address(link: "DistributionPackage", name: str) -> "DistributionPackage":
    """Take a file's name from its address, as pip and uv do. A link's text may be anything."""
    from pypi_simple import UnparsableFilenameError, parse_filename

    for filename in (unquote(urlsplit(link.url).path), link.filename):
        filename = filename.rpartition("/")[2]
        if filename == link.filename and link.project:
            return link
        try:
            project, version, kind = parse_filename(filename, name or None)
        except UnparsableFilenameError:
            continue
        return replace(link, filename=filename, project=project, version=version, package_type=kind)
    return link


def _is_bucket(response: requests.Response) -> bool:
    return b"<Code>AccessDenied</Code>" in response.content


def open_session(url: str, site: Site) -> requests.Session:
    """Return a session for `url`. One for the network cannot be redirected to a local file."""
    opened = session(site)
    if url.startswith("file:"):
        opened.mount("file:", _FolderAdapter())
    return opened


@lru_cache(maxsize=1)
def _default_channel() -> str:
    from rattler import Channel

    return Channel(CONDA_FORGE).base_url


class _FolderAdapter(BaseAdapter):
    """Serves `file:` addresses as a plain web server would, but always with the whole file."""

    def send(self, request: requests.PreparedRequest, *_: Any, **__: Any) -> requests.Response:
        response = requests.Response()
        response.request = request
        response.url = request.url or ""
        path = Path(url2pathname(urlsplit(response.url).path))
        path = path / "index.html" if (path / "index.html").is_file() else path
        status = HTTPStatus.OK if path.exists() else HTTPStatus.NOT_FOUND
        response.status_code = status.value
        response.reason = status.phrase
        links = (f'<a href="{f.as_uri()}">{escape(f.name)}</a>' for f in sorted(path.glob("*")))
        response.raw = io.BytesIO("".join(links).encode())
        if path.is_file():
            response.raw = path.open("rb")
            response.headers["Content-Length"] = str(path.stat().st_size)
        return response

    def close(self) -> None:
        pass
