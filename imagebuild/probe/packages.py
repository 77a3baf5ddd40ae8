"""The installed packages, read from their folders: Python 3.7 has no importlib.metadata."""

from __future__ import annotations

import csv
import os
import re
import sys
from email.parser import HeaderParser
from pathlib import Path
from typing import NamedTuple

from .facts import PackageInfo

_LIBRARY = re.compile(r"\.so(\.\d+)*$")


class Distribution(NamedTuple):
    """An installed package and the folder of its metadata."""

    package: PackageInfo
    folder: Path  # its dist-info or egg-info

    def libraries(self) -> dict[Path, str]:
        """Return the native libraries in its RECORD, present or not, with their recorded sizes."""
        rows = csv.reader(_read(self.folder / "RECORD").splitlines())
        return {self.folder.parent / row[0]: row[-1] for row in rows if row and is_library(row[0])}


def installed_packages() -> dict[str, Distribution]:
    """Return the packages by normalised name. Of two with one name, the first on sys.path wins."""
    found: dict[str, Distribution] = {}
    for site in (Path(entry) for entry in sys.path if os.access(entry, os.R_OK)):
        for folder in sorted([*site.glob("*.dist-info"), *site.glob("*.egg-info")]):
            text = _read(folder / "METADATA") or _read(folder / "PKG-INFO") or _read(folder)
            headers = HeaderParser().parsestr(text.partition("\n\n")[0])
            if headers["Name"] and headers["Version"]:
                name = normalise_name(headers["Name"])
                requires = headers.get_all("Requires-Dist", [])
                package = PackageInfo(name, headers["Version"], requires)
                found.setdefault(name, Distribution(package, folder))
    return found


def is_library(name: str) -> bool:
    """Return True for the file name of a shared library, such as `libz.so.1`."""
    return _LIBRARY.search(name) is not None


def normalise_name(name: str) -> str:
    """Return a package name in the normal form of PEP 503."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _read(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
