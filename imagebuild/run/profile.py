"""A host as a file: `doctor --json` writes it, and `--host` reads it on another machine."""

import json
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any, Final

from imagebuild.model.errors import InputError
from imagebuild.run.host import Host
from imagebuild.site.files import read_text

FORMAT: Final = 1

_CONCLUSIONS = ("findings", "images")  # what `doctor` adds; the reader draws its own


def as_profile(host: Host) -> dict[str, Any]:
    """Return the host as a JSON document."""
    return {"format": FORMAT, **asdict(host)}


def read_profile(path: Path) -> Host:
    """Return the host that a profile describes. Raise InputError if the file is not one."""
    try:
        return parse_profile(read_text(path))
    except ValueError as error:
        raise InputError(
            f"{path} is not a host profile: {error}.",
            "On that host, write one with: imagebuild doctor --json > host.json",
        ) from error


def parse_profile(text: str) -> Host:
    """Return the host that a profile's JSON describes. Raise ValueError if it is invalid."""
    from imagebuild.run.profile_schema import validate_host  # pydantic is slow to import

    return validate_host(_parse_document(text))


def _parse_document(text: str) -> dict[str, Any]:
    try:
        # A driver of 550.90 is not 550.9.
        document = json.loads(text, parse_float=str, object_pairs_hook=_refuse_repeated_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not JSON ({error.msg.lower()})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError("it has no `format`")
    if (found := document.pop("format")) not in (FORMAT, str(FORMAT), f"{FORMAT}.0"):
        raise ValueError(f"its format is {str(found)[:20]}, and this imagebuild reads {FORMAT}")
    return {key: value for key, value in document.items() if key not in _CONCLUSIONS}


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key[:40]!r} is given twice")
    return dict(pairs)
