"""Reads a project's TOML files, and works with the markers in them."""

import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from imagebuild.model.errors import InputError
from imagebuild.model.sizes import MIB
from imagebuild.model.stack import Platform
from imagebuild.projects import values
from imagebuild.projects.packages.listing import as_fault, text_in
from imagebuild.util.files import UNDECODED, check_decoded

Table = Mapping[str, Any]
LARGEST_LOCK = 64 * MIB
_AMONG = re.compile(r"""['"]([\w.-]+)['"]\s+(not\s+)?in\s+(extras|dependency_groups)""")
_EXTRA_IS = re.compile(r"""\bextra\s*([=!])=\s*['"]([\w.-]*)['"]""")


def read_toml(path: str, folder: Path, limit: int | None = None) -> dict[str, Any]:
    """Return a TOML file's tables. Raises ValueError."""
    text = text_in(folder, path, limit)
    try:
        document = tomllib.loads(text)
        if UNDECODED in text:
            for value in _texts(document):
                check_decoded(value, folder / path)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except InputError as error:
        raise as_fault(error) from None
    return document


def table_at(document: Table, dotted: str) -> Table:
    """Return a table such as `tool.uv`, or an empty one."""
    for key in dotted.split("."):
        document = document.get(key, {})
    return document


@contextmanager
def well_formed(path: str) -> Iterator[None]:
    """Raise ValueError if the block meets a table of another shape than it expects."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, RecursionError, NotImplementedError) as error:
        raise ValueError(f"{path} has a table or a value of the wrong shape ({error})") from None


def requirement_line(title: str, specifier: str, marker: str) -> str:
    """Return a requirement in its canonical spelling."""
    line = title + specifier
    if marker:
        line += f"; {marker}"
    return values.normalize_requirement(line)


def all_of(*markers: str) -> str:
    """Return a marker that holds where all of these do."""
    given = [f"({marker})" for marker in markers if marker]
    if not given:
        return ""
    return str(Marker(" and ".join(given)))


def with_choices(marker: str, extras: Collection[str], groups: Collection[str] = ()) -> str:
    """Return a marker in which each test of an extra or a group is replaced by its outcome."""
    chosen = {"extras": extras, "dependency_groups": groups}

    def outcome(name: str, kind: str, is_negated: bool) -> str:
        is_chosen = canonicalize_name(name) in map(canonicalize_name, chosen[kind])
        if is_chosen != is_negated:
            return "os_name != ''"
        return "os_name == ''"

    marker = _AMONG.sub(lambda match: outcome(match[1], match[3], bool(match[2])), marker)
    return _EXTRA_IS.sub(lambda match: outcome(match[2], "extras", match[1] == "!"), marker)


@lru_cache(maxsize=4096)
def may_hold(marker: str) -> bool:
    """Return False for a marker that no image meets, such as one for macOS."""
    with suppress(ValueError, KeyError):
        if not marker:
            return True
        for platform in Platform:
            for minor in range(7, 20):
                if Marker(marker).evaluate(platform.markers(f"3.{minor}.0")):
                    return True
        return False
    return True


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _texts([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each)
