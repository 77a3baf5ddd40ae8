"""What packages are known to need without declaring it: programs, libraries and other packages."""

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from imagebuild.addons import addons_of, content_of
from imagebuild.compat.bases import describe_base
from imagebuild.compat.binaries import system_package_of
from imagebuild.compat.datafiles import load_data, within
from imagebuild.diagnosis.providers import package_with_header, package_with_program
from imagebuild.model.cell import Cell
from imagebuild.model.locked import LockedImage, LockedSource, NeedKind, UndeclaredNeed
from imagebuild.model.versions import minor_of

_Row = Mapping[str, Any]


def known_needs(
    cell: Cell, image: LockedImage, *, only_faults: bool = False
) -> list[UndeclaredNeed]:
    """Return what the image's packages need when they run, less what the matrix leaves out.

    With `only_faults`, return only those without which an image that is locked must change.
    """
    present = {*installed_versions(image), *system_packages_named(cell)}
    binary = {wheel.name for wheel in image.wheels if not wheel.filename.endswith("-any.whl")}
    companions = _companion_lines(cell.framework, cell.version)
    needs = []
    for name, version in _python_packages(image).items():
        for row in _rows_by_package().get(name, ()):
            if not within(version, *row.get("releases", ("", ""))):
                continue
            if present & {*row.get("unless", ())} or (only_faults and _is_spared(name, row, cell)):
                continue
            for line in row.get("requires", ()):
                needs.append(python_need(name, companions.get(line, line)))
            if name not in binary:
                needs += _system_needs(name, row, cell.system_base)
    return wanted_needs(needs, cell, image)


def build_needs(cell: Cell, image: LockedImage) -> list[UndeclaredNeed]:
    """Return what the image's source packages need to be compiled, and what they then link to."""
    needs = []
    for source in image.sources:
        name = source.package.name
        for row in load_data("needs.toml")["builds"]:
            if not _is_about(row, source):
                continue
            for wanted in row["to_build"]:
                needs.append(build_need(name, wanted, cell.system_base))
            needs += _system_needs(name, row, cell.system_base)
    return wanted_needs(needs, cell, image)


def companion_bounds(framework: str, version: str) -> list[str]:
    """Return constraints that keep a framework's companions to those made for this release."""
    return list(_companion_lines(framework, version).values())


def python_need(needed_by: str, requirement: str) -> UndeclaredNeed:
    """Return a package's need of a Python requirement."""
    return UndeclaredNeed(needed_by, NeedKind.PYTHON, requirement, Requirement(requirement).name)


def program_need(needed_by: str, program: str, base: str) -> UndeclaredNeed:
    """Return a package's need of a program, on this base."""
    return UndeclaredNeed(needed_by, NeedKind.PROGRAM, program, _package_with_file(program, base))


def build_need(needed_by: str, name: str, base: str) -> UndeclaredNeed:
    """Return a package's need of a program or a header while it is compiled, on this base."""
    return UndeclaredNeed(needed_by, NeedKind.BUILD, name, _package_with_file(name, base))


def wanted_needs(
    needs: Collection[UndeclaredNeed], cell: Cell, image: LockedImage
) -> list[UndeclaredNeed]:
    """Return the needs that the matrix does not exclude, and that no conda package meets."""
    excluded = content_of(cell).dependencies.excluded
    from_conda = {canonicalize_name(file.name) for file in image.python}
    if image.own_base:
        from_conda.update(map(canonicalize_name, image.own_base.conda_packages))
    wanted = set()
    for need in needs:
        names = {canonicalize_name(need.package), canonicalize_name(need.name)}
        is_from_conda = need.kind is not NeedKind.PYTHON and not from_conda.isdisjoint(names)
        if names.isdisjoint(excluded) and not is_from_conda:
            wanted.add(need)
    return sorted(wanted)


def is_met(need: UndeclaredNeed, image: LockedImage) -> bool:
    """Return True if the image has a release that a need of a Python package accepts."""
    requirement = Requirement(need.name)
    version = installed_versions(image).get(requirement.name)
    try:
        return version is not None and requirement.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False


def installed_versions(image: LockedImage) -> dict[str, str]:
    """Return the version of each conda and Python package in the finished image."""
    conda = {file.name: file.version for file in image.python}
    return {**conda, **image.base_packages, **_python_packages(image)}


def system_packages_named(cell: Cell) -> set[str]:
    """Return the system packages that the matrix, its add-ons and a base of your own name."""
    names = set(content_of(cell).apt)
    for addon in addons_of(cell):
        for packages in addon.system_packages.values():
            names.update(packages)
    if cell.own_base:
        names.update(cell.own_base.system_packages)
    return {name.partition("=")[0] for name in names}


def _companion_lines(framework: str, version: str) -> dict[str, str]:
    lines = {}
    for row in load_data("needs.toml")["companions"]:
        bounds = row["bounds"].get(minor_of(version))
        if row["framework"] == framework and bounds:
            lines[row["package"]] = row["package"] + bounds
    return lines


def _python_packages(image: LockedImage) -> dict[str, str]:
    versions = {wheel.name: wheel.version for wheel in image.wheels}
    return versions | {source.package.name: source.version for source in image.sources}


def _is_spared(name: str, row: _Row, cell: Cell) -> bool:
    """Return True if an image may well be in use without what a row says that its package needs."""
    if row.get("comes_with") == cell.framework:
        return all(canonicalize_name(Requirement(line).name) != name for line in cell.content.pip)
    return bool(row.get("new_only"))


def _is_about(row: _Row, source: LockedSource) -> bool:
    tools = {wheel.name for wheel in source.build_wheels}
    if not tools.isdisjoint(row.get("unless", ())):
        return False
    is_named = source.package.name in row.get("packages", ())
    return is_named or not tools.isdisjoint(row.get("built_with", ()))


def _system_needs(name: str, row: _Row, base: str) -> Iterator[UndeclaredNeed]:
    for program in row.get("programs", ()):
        yield program_need(name, program, base)
    for soname in row.get("libraries", ()):
        package = system_package_of(soname, base)
        if package != "":  # else every image has it
            yield UndeclaredNeed(name, NeedKind.LIBRARY, soname, package or "")


def _package_with_file(name: str, base: str) -> str:
    """Return the base's package for a program or a header, or "" if none is known."""
    is_header = name.endswith(".h")
    if describe_base(base).package_manager != "apt":  # RPM knows each package by its files
        return f"/usr/include/{name}" if is_header else f"/usr/bin/{name}"
    if is_header:
        return package_with_header(name) or ""
    return package_with_program(name) or ""


@cache
def _rows_by_package() -> dict[str, list[_Row]]:
    """Return the rows on each package. Where the table has one, Debian's is not read."""
    table = load_data("needs.toml")
    rows: dict[str, list[_Row]] = {}
    for row in table["needs"]:
        for name in row["packages"]:
            rows.setdefault(name, []).append(row)
    for name, row in load_data("debian_needs.json")["needs"].items():
        if name not in table["not_from_debian"]:
            rows.setdefault(name, [row])
    return rows
