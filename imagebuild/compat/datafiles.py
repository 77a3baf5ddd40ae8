"""The data files. The TOML ones are written from sources; scripts make the JSON ones."""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, Final

from imagebuild.model.versions import numbers

DATA_FOLDER: Final = Path(__file__).parent / "data"
FORMAT: Final = 1


@cache
def load_data(filename: str) -> dict[str, Any]:
    """Return the content of a data file, which is read once."""
    text = (DATA_FOLDER / filename).read_text(encoding="utf-8")
    data: dict[str, Any] = json.loads(text) if filename.endswith(".json") else tomllib.loads(text)
    return data


def within(version: str, first: str, last: str) -> bool:
    """Return True if a version is in a range. Both ends count, by their leading parts.

    So 2.2.1 is within 2.0 to 2.2. "" is an open end.
    """
    parts = numbers(version)
    top = numbers(last)
    return numbers(first) <= (*parts, 0, 0) and parts[: len(top)] <= top
