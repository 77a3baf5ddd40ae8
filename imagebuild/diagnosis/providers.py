"""Names Debian's package for a program, a header or a pkg-config module."""

import json
from functools import cache
from pathlib import Path
from typing import Final

DATA_FILE: Final = Path(__file__).parent / "data" / "providers.json"
# What messages call a program.
_OTHER_NAMES = {
    "poppler": "pdftoppm",
    "espeak": "espeak-ng",
    "pkgconfig": "pkg-config",
}
# Here the data has no answer, or names a wrapper, or a package that only some releases have.
_PROGRAMS = {"java": "default-jre-headless", "pg_config": "libpq-dev", "pkg-config": "pkg-config"}


def package_with_program(name: str) -> str | None:
    """Return the package that has a program, or None if it is not known."""
    name = _OTHER_NAMES.get(name, name)
    return _PROGRAMS.get(name) or _packages("programs").get(name)


def package_with_header(path: str) -> str | None:
    """Return the package for a header as `#include` names it, or None if it is not known.

    Of a folder of headers, only the folder is on record.
    """
    headers = _packages("headers")
    return headers.get(path) or headers.get(path.partition("/")[0] + "/")


def package_with_module(name: str) -> str | None:
    """Return the package that has a module of pkg-config, or None if it is not known."""
    return _packages("modules").get(name)


def package_to_link(name: str) -> str | None:
    """Return the package that the linker's `-lNAME` needs, or None if it is not known."""
    return _packages("links").get(name)


@cache
def _packages(kind: str) -> dict[str, str]:
    packages = {}
    for package, names in _read_data()[kind].items():
        packages.update(dict.fromkeys(names.split(), package))
    return packages


@cache
def _read_data() -> dict[str, dict[str, str]]:
    return dict(json.loads(DATA_FILE.read_bytes()))
