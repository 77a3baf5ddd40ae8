"""Finds the undeclared needs that a locked image lacks, without using the network."""

import re
from collections.abc import Iterator
from dataclasses import replace

from imagebuild.addons import content_of
from imagebuild.compat import undeclared
from imagebuild.model.cell import Cell
from imagebuild.model.locked import PROJECT, LockedImage, NeedKind, UndeclaredNeed


def need_faults(cell: Cell, image: LockedImage, setuptools_of_project: str) -> Iterator[str]:
    """Yield a phrase for each need that the image lacks, and that `lock` has not tried to meet.

    What a package needs only to be compiled is no fault of an image that was built.
    """
    needs = undeclared.known_needs(cell, image, only_faults=True)
    if setuptools_of_project:
        own = undeclared.python_need(PROJECT, setuptools_of_project)
        needs += undeclared.wanted_needs([own], cell, image)
    tried = {replace(need, package="") for need in image.needs}
    for need in needs:
        if replace(need, package="") not in tried and not _is_there(need, cell, image):
            yield f"lacks {need.name}, which {need.needed_by or 'the project'} needs"


def _is_there(need: UndeclaredNeed, cell: Cell, image: LockedImage) -> bool:
    """Return True if the image has it, or if the matrix seems to install it in its own way."""
    if need.kind is NeedKind.PYTHON:
        return undeclared.is_met(need, image)
    installed = {*image.system_packages, *undeclared.system_packages_named(cell)}
    if not need.package or need.package in installed:
        return True
    # libportaudio.so.2 comes with portaudio19-dev, or from a step that compiles PortAudio.
    stem = re.escape(need.name.partition(".so")[0].removeprefix("lib"))
    mention = re.compile(rf"(?i)\b({re.escape(need.package)}|(lib)?{stem})(?![a-z])")
    content = content_of(cell)
    places = [*installed, *map(str, content.steps), *(file.destination for file in content.files)]
    places += [file.name for file in image.python]
    return any(mention.search(place) for place in places)
