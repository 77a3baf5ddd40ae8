"""The names of sources and of locked files, and the addresses that sources have at this site."""

import re
from typing import Final

from packaging.version import InvalidVersion, Version

from imagebuild.frameworks import index_address
from imagebuild.model.dependencies import FLAT_INDEX, NAMED_INDEX
from imagebuild.model.errors import NetworkError
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import CONDA_FORGE, DIRECT, PYPI
from imagebuild.site.settings import Site

NAME: Final = r"[a-z0-9_][a-z0-9_.-]{0,199}"
VERSION: Final = r"[A-Za-z0-9][A-Za-z0-9_.+!]{0,99}"
SHA256: Final = r"[0-9a-f]{64}"
ADDRESS: Final = r"(https?|file|ssh|git)://[A-Za-z0-9_.~%+:/@=,?&\[\]-]{1,2000}"
_FILENAME: Final = r"([a-z][a-z0-9-]{0,30}/)?[A-Za-z0-9_][A-Za-z0-9_.+!-]{0,240}"
_PATTERNS: Final = {
    "name": NAME,
    "version": VERSION,
    "filename": _FILENAME,
    "sha256": SHA256,
    "source": NAME,
    "address": f"({ADDRESS})?",
}


def checked_file(file: LockedFile) -> LockedFile:
    """Return the file, or raise ValueError if one of its fields is not safe to use."""
    for field, pattern in _PATTERNS.items():
        value = getattr(file, field)
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(f"{str(value)[:80]!r} is not a valid {field}")
    if type(file.size) is not int or file.size < 0:
        raise ValueError(f"{str(file.size)[:80]!r} is not a valid size")
    return file


def served_file(
    *,
    name: str,
    version: str,
    filename: str,
    sha256: str,
    size: int,
    source: str,
    address: str = "",
) -> LockedFile:
    """Return a file as an index describes it. Raise NetworkError if the description is invalid."""
    try:
        return checked_file(LockedFile(name, version, filename, sha256, size, source, address))
    except ValueError as error:
        raise NetworkError(
            f"The source {source} describes {name[:80]!r} wrongly: {error}.",
            "Check the mirror in the site settings.",
        ) from error


def version_of(text: str | None) -> Version | None:
    """Parse a version, or return None if it is not PEP 440's, as in old files and `setup.py`."""
    try:
        if isinstance(text, str):
            return Version(text)
        return None
    except InvalidVersion:
        return None


def is_source(name: str, address: str = "") -> bool:
    """Return True if this names PyPI, conda-forge, a vendor's index or a user's address."""
    if address:
        return name == DIRECT or name.startswith((NAMED_INDEX, FLAT_INDEX))
    try:
        return name in (PYPI, CONDA_FORGE) or bool(index_address(name))
    except KeyError:
        return False


def index_url(source: str, site: Site, address: str = "") -> str:
    """Return the address of an index at this site, which may be a mirror's."""
    from pypi_simple import PYPI_SIMPLE_ENDPOINT

    if source == PYPI:
        return site.python_index or PYPI_SIMPLE_ENDPOINT
    return site.vendor_indexes.get(source) or address or index_address(source)


def is_flat(source: str, url: str) -> bool:
    """Return True if this is one page of links to every file, as pip's `--find-links` reads."""
    return source.startswith(FLAT_INDEX) or url.endswith(".html")
