"""Explains why a package is in a locked image, from the requirements of its wheels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imagebuild.addons import addons_of, content_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Cell
from imagebuild.model.locked import LockedImage, NeedKind
from imagebuild.model.origins import DIRECT
from imagebuild.probe.nvidia import library_of

_MOST_REASONS = 8


def _linked_libraries(image: LockedImage, package: str) -> Iterator[str]:
    """Yield a sentence for each link from a wheel to a library of this system package."""
    for library in image.system_libraries:
        if library.package == package:
            yield (
                f"{library.needed_by} links to {library.soname}, which is in the system package"
                f" {package}."
            )


def _known_needs(image: LockedImage, name: str) -> Iterator[str]:
    """Yield a sentence for each undeclared need of this package, program or library."""
    for need in image.needs:
        if need.kind is NeedKind.PYTHON:
            if need.package == canonicalize_name(name):
                yield need.sentence
        elif need.package and name in (need.package, need.name):
            yield f"{need.sentence} That is in the system package {need.package}."


def _from_elsewhere(image: LockedImage, name: str) -> Iterator[str]:
    """Yield a sentence if the image's own base has it, or if it is a download."""
    if base := image.own_base:
        has = {**base.system_packages, **base.conda_packages, **base.packages}
        if version := has.get(canonicalize_name(name)) or has.get(name):
            yield f"The base {base.name} has {name} {version}."
    if any(name == each.origin.name for each in image.downloads):
        yield f"The matrix lists {name} under `files`."


def reasons_for(
    name: str, cell: Cell, image: LockedImage, requires: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return a sentence for each reason that a package is there. `requires` is by wheel."""
    wanted = canonicalize_name(name)
    found = [*_chains(wanted, cell, image, requires)][:_MOST_REASONS]
    found += _known_needs(image, name)
    if not found and wanted in requires:
        found = [_undeclared(wanted, cell, image)]
    for left_out, kept in image.left_out:
        if left_out == wanted and kept:
            found.append(f"{wanted} is left out, for {kept}.")
        elif left_out == wanted:
            found.append(f"{wanted} is left out.")
    found += _linked_libraries(image, name)
    if name in content_of(cell).apt:
        found.append(f"The matrix lists {name} under `packages.apt`.")
    for addon in addons_of(cell):
        if any(name in names for names in addon.system_packages.values()):
            found.append(f"The add-on {addon.name} installs the system package {name}.")
    purposes = {
        "Python and `packages.conda`": image.python,
        "nvcc": image.compiler,
        "a host whose driver is too old for this CUDA": image.forward_driver,
    }
    for purpose, files in purposes.items():
        if wanted in (canonicalize_name(file.name) for file in files):
            found.append(f"{name} is one of conda-forge's packages for {purpose}.")
    return [*found, *_from_elsewhere(image, name)]


def _roots(cell: Cell, image: LockedImage) -> Iterator[tuple[str, Requirement]]:
    framework = FRAMEWORKS[cell.framework]
    content = cell.content
    if framework.project:
        yield "the framework", Requirement(f"{framework.project}[{','.join(framework.extras)}]")
    for line in content.pip:
        yield (
            "the project's files" if line in content.from_files else "the matrix",
            Requirement(line),
        )
    for addon in addons_of(cell):
        yield from ((f"the add-on {addon.name}", Requirement(line)) for line in addon.content.pip)
    direct = [wheel.name for wheel in image.wheels if wheel.source == DIRECT]
    for name in (*direct, *(source.package.name for source in image.sources)):
        yield "a file or a source package", Requirement(name)


def _chains(
    wanted: str, cell: Cell, image: LockedImage, requires: Mapping[str, Sequence[str]]
) -> Iterator[str]:
    """Yield the shortest chain through each package that requires `wanted`."""
    markers = cell.platform.markers(image.stack.python)
    twins = dict(image.left_out)
    present = {*requires, *(source.package.name for source in image.sources)}
    queue = [([origin], each, "") for origin, each in _roots(cell, image)]
    seen = set[tuple[str, str]]()
    told = set[str]()
    for chain, requirement, extra in queue:  # which grows
        asked = canonicalize_name(requirement.name)
        name = twins.get(asked) or asked
        marker = requirement.marker
        if name not in present or (marker and not marker.evaluate(markers | {"extra": extra})):
            continue
        if name == wanted and chain[-1] not in told:
            told.add(chain[-1])
            yield " -> ".join([*chain, f"{name}{requirement.specifier}"])
        for own in ("", *sorted(requirement.extras)):
            if (name, own) not in seen:
                seen.add((name, own))
                queue += (([*chain, name], each, own) for each in _parsed(requires.get(name, ())))


def _parsed(lines: Sequence[str]) -> Iterator[Requirement]:
    for line in lines:
        with suppress(InvalidRequirement):
            yield Requirement(line)


def _undeclared(name: str, cell: Cell, image: LockedImage) -> str:
    if library_of(name):
        return f"{name} is part of CUDA {image.stack.cuda}, and a package loads it."
    compiled = ", ".join(source.package.name for source in image.sources)
    other = f", or {compiled} requires it" if compiled else ""
    return f"No wheel requires {name}. The framework needs it without saying so{other}."
