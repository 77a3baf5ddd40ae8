"""Byte sizes, as people type them and as engines spell them."""

import re
from decimal import Decimal

KIB = 1024
MIB = 1024**2
GIB = 1024**3
TIB = 1024**4

_UNITS = {"t": TIB, "g": GIB, "m": MIB, "k": KIB}
_SIZE = re.compile(r"(\d{1,19}(?:\.\d{1,9})?)\s*(?:([kmgt])i?)?b?", re.ASCII)
_LARGEST = 2**63 - 1


def parse_size(text: str) -> int:
    """Read `8g`, `8Gi`, `8 GB` or a count of bytes. Units are powers of 1024, as in Docker."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write one such as 8g or 512m")
    size = int(Decimal(match[1]) * _UNITS.get(match[2], 1))
    if size > _LARGEST:
        raise ValueError(f"{text!r} is more than any machine has; write a size such as 8g")
    return size


def parse_limit(text: str) -> int:
    """Read a limit on disk space. A number that has surely lost its unit is refused."""
    size = parse_size(text)
    if 0 < size < KIB:
        raise ValueError(f"{text!r} is only {size} bytes; give it a unit, as in 50g")
    return size


def flag_size(size: int) -> str:
    """Return the exact size in the shortest form that engines accept: `8g`."""
    for unit in "gmk":  # the Docker SDK and Compose know no `t`
        if size and size % _UNITS[unit] == 0:
            return f"{size // _UNITS[unit]}{unit}"
    return str(size)


def human_size(size: int) -> str:
    """Return the size, rounded for a message: `7.3 GiB`."""
    for unit, scale in _UNITS.items():
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit.upper()}iB"
    return f"{size} B"
