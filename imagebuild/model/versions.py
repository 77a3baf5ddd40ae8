"""Dotted numbers, as NVIDIA and Python number their releases. PyPI's versions use `packaging`."""

import re
from functools import lru_cache


@lru_cache(maxsize=4096)
def numbers(version: str) -> tuple[int, ...]:
    """Return a version's leading numeric parts: `2.8.0+cu126` gives (2, 8, 0)."""
    match = re.match(r"\d{1,9}(\.\d{1,9})*", version, re.ASCII)
    if match:
        return tuple(int(part) for part in match[0].split("."))
    return ()


def minor_of(version: str) -> str:
    """Return a version's first two parts: `12.8.1` gives `12.8`."""
    return ".".join(str(part) for part in numbers(version)[:2])


def starts_with(version: str, prefix: str) -> bool:
    """Return True if the version starts with these whole parts: `9.1` fits `9.1.0`, not `9.10`."""
    wanted = numbers(prefix)
    return numbers(version)[: len(wanted)] == wanted
