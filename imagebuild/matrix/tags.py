"""The tags that a matrix gives its images beside their ids."""

import re
from collections.abc import Iterable, Iterator
from typing import Final

from imagebuild.model.cell import Cell

_PLACEHOLDERS: Final = ("id", "framework", "version", "cuda", "python", "release")
_PLACEHOLDER: Final = re.compile(r"\{\s*(\w+)\s*\}")
_TAG: Final = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


def parse_tag(text: str) -> str:
    """Return a tag, which may have placeholders. Raise ValueError if no image can have it."""
    for name in _PLACEHOLDER.findall(text):
        if name not in _PLACEHOLDERS:
            known = ", ".join(f"{{{each}}}" for each in _PLACEHOLDERS)
            raise ValueError(f"{text!r} has an unknown placeholder; there are {known}")
    if not _TAG.fullmatch(_PLACEHOLDER.sub("x", text)):
        raise ValueError(
            f"{text!r} is not a tag; leave the repository out, and use letters and digits,"
            " with . _ or -"
        )
    return text


def filled_tags(tags: Iterable[str], cell: Cell, release: str | None) -> tuple[str, ...]:
    """Return a cell's tags. A placeholder that has no value stays, for `tag_faults` to report."""
    values = {name: getattr(cell, name, release) for name in _PLACEHOLDERS}
    filled = set()
    for tag in tags:
        filled.add(_PLACEHOLDER.sub(lambda found: values[found[1]] or found[0], tag))
    return tuple(sorted(filled - {cell.id}))


def tag_faults(cells: Iterable[Cell]) -> Iterator[str]:
    """Yield a sentence for each tag that is malformed, or that would name two images."""
    cells = list(cells)
    holders = {cell.id: cell.id for cell in cells}
    for cell in cells:
        for tag in cell.tags:
            if unfilled := _PLACEHOLDER.search(tag):
                yield f"The tag {tag} of {cell.id} needs a {unfilled[1]}, and it has none."
            elif not _TAG.fullmatch(tag):
                yield f"The tag {tag} of {cell.id} is longer than 128 characters."
            elif holders.setdefault(tag, cell.id) != cell.id:
                yield f"The tag {tag} would name both {holders[tag]} and {cell.id}."
