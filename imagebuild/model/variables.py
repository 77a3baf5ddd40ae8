"""Variables that extend their own earlier value, as `PATH: /opt/tool/bin:$PATH` does."""

from collections.abc import Iterable
from typing import NamedTuple


class Extension(NamedTuple):
    """The parts that go before and after a variable's earlier value."""

    before: tuple[str, ...]
    after: tuple[str, ...]


def extension_of(name: str, value: str) -> Extension | None:
    """Return what a value adds to the variable, or None if it does not name the variable."""
    parts = value.split(":")
    for position, part in enumerate(parts):
        if part in (f"${name}", f"${{{name}}}"):
            before, after = parts[:position], parts[position + 1 :]
            return Extension(tuple(filter(None, before)), tuple(filter(None, after)))
    return None


def merged_variables(variables: Iterable[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """Return each variable once. A later value replaces an earlier one, unless it extends it."""
    merged: dict[str, str] = {}
    for name, value in variables:
        extension = extension_of(name, value)
        if extension and name in merged:
            value = extended(merged[name], extension)
        merged[name] = value
    return tuple(merged.items())


def extended(earlier: str, extension: Extension) -> str:
    """Return the longer value. It has no empty part, which would stand for the working folder."""
    return ":".join(filter(None, [*extension.before, earlier, *extension.after]))
