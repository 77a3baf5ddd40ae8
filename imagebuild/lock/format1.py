"""Judges a cell whose checksums come from a lock of format 1.

Those covered what imagebuild's own readers made of a project's files: a lock's versions without
their sources, and our spelling of Poetry's constraints. So the cell is put back in those words, to
learn whether it was edited. Its image is then searched for what those readers got wrong.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from imagebuild.addons import content_of
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Cell, Content
from imagebuild.model.dependencies import (
    Dependencies,
    DirectReference,
    IndexRole,
    PackageIndex,
    Pin,
    ReferenceKind,
)
from imagebuild.model.locked import LockedFile, LockedImage
from imagebuild.model.origins import PYPI
from imagebuild.model.versions import numbers
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.packages.pyproject import read_sources
from imagebuild.projects.packages.tables import (
    LARGEST_LOCK,
    Table,
    all_of,
    may_hold,
    read_toml,
    requirement_line,
    table_at,
)
from imagebuild.projects.values import parse_requirement
from imagebuild.resolve.checksums import references_of
from imagebuild.resolve.request import TargetSystem

_LONGEST_MARKER = 800
_RANKED = (IndexRole.FIRST, IndexRole.BEST)


def as_in_format1(cell: Cell, folder: Path) -> Cell:
    """Return the cell as the checksums of format 1 saw it."""
    addons = [replace(a, content=_format1_content(a.content, folder)) for a in cell.defined_addons]
    return replace(
        cell, content=_format1_content(cell.content, folder), defined_addons=tuple(addons)
    )


def misread(cell: Cell, image: LockedImage, folder: Path) -> Iterator[str]:
    """Yield each way in which an image differs from what its project's files mean."""
    steering = content_of(cell).dependencies
    references = list(references_of(cell))
    indexes = list(steering.indexes)
    for reference in references_of(cell):
        if reference.kind is ReferenceKind.FOLDER:
            own = read_sources(reference.location, folder, reference.extras).dependencies
            known = {each.name for each in references}
            references += [each for each in own.references if each.name not in known]
            indexes += own.indexes
    if not (steering.files or indexes or references):
        return
    system = TargetSystem.of(cell, image.stack.python)
    framework = FRAMEWORKS[cell.framework]
    chosen_by_axes = {framework.project, *framework.companions}
    files = {}
    for file in (*image.wheels, *(source.archive for source in image.sources)):
        if file and not library_of(file.name) and file.name not in chosen_by_axes:
            files[file.name] = file
    applying = [each for each in references if system.holds(each.marker)]
    yield from _from_other_place(applying, files, image)
    yield from _outside_bounds(content_of(cell), files, system, folder)
    if steering.kept:
        yield from _unlike_lock(steering, files, system, folder)
    elif indexes:
        yield from _from_other_index(indexes, files, system)


def _from_other_place(
    references: list[DirectReference], files: Mapping[str, LockedFile], image: LockedImage
) -> Iterator[str]:
    commits = {each.package.name: each.package.commit for each in image.sources}
    for reference in references:
        name = reference.name
        revision = reference.revision
        if file := files.get(name):
            if not file.address or file.sha256 not in (reference.hashes or [file.sha256]):
                yield f"does not take {name} from the place that its project names"
        elif re.fullmatch("[0-9a-f]{40}", revision) and commits.get(name) not in (None, revision):
            yield f"has another commit of {name} than its project names"


def _outside_bounds(
    content: Content, files: Mapping[str, LockedFile], system: TargetSystem, folder: Path
) -> Iterator[str]:
    """Find the packages whose constraint had a `||`, and was dropped."""
    steering = content.dependencies
    lost = [now for now, then in _spellings(content, folder).items() if not then.specifier]
    bounds = system.needed(line for line in lost if line in content.from_files)
    for each in (*bounds, *system.needed(steering.gaps)):
        if each.name in files:
            version = files[each.name].version
            if each.specifier.contains(version, prereleases=True) != (each in bounds):
                yield f"has {each.name} {version}, which its project does not allow"


def _unlike_lock(
    steering: Dependencies, files: Mapping[str, LockedFile], system: TargetSystem, folder: Path
) -> Iterator[str]:
    from imagebuild.resolve import reconcile
    from imagebuild.resolve.project_pins import applying_pins, is_other_file

    preferred = applying_pins(_format1_pins(steering, folder), system, ())
    for name, pin in applying_pins(steering.kept, system, ()).items():
        file = files.get(name)
        if not file:
            continue
        index = pin.index
        version = reconcile.LOCAL.sub("", pin.version)
        is_of_vendor = bool(index and reconcile.vendor_of(index.url))
        if reconcile.LOCAL.sub("", file.version) == version:
            # The framework's own helpers, such as Triton, come from where the axes say.
            if is_other_file(pin, file, system) and not is_of_vendor:
                yield f"has another file of {name} than its project's lock"
        elif name not in preferred or preferred[name].version != pin.version:
            yield f"has {name} {file.version}, and its project's lock has {pin.version}"
        elif file.source == PYPI and not is_of_vendor and not (index and reconcile.is_pypi(index)):
            yield f"takes {name} from PyPI, and its project's lock does not"


def _from_other_index(
    indexes: list[PackageIndex], files: Mapping[str, LockedFile], system: TargetSystem
) -> Iterator[str]:
    from imagebuild.resolve import reconcile

    from_pypi = {name for name, file in files.items() if file.source == PYPI}
    for index in indexes:
        if (
            reconcile.is_pypi(index)
            or reconcile.vendor_of(index.url)
            or not system.holds(index.marker)
        ):
            continue
        if index.role is IndexRole.EXPLICIT:
            for name in sorted(from_pypi & {*index.packages}):
                yield f"takes {name} from PyPI, and not from the index {index.name}"
        elif index.role in _RANKED and from_pypi - {*index.packages}:
            yield f"takes packages from PyPI that the index {index.name} was never asked for"


def _format1_content(content: Content, folder: Path) -> Content:
    steering = content.dependencies
    if not steering.files:
        return content
    spellings = {now: str(then) for now, then in _spellings(content, folder).items()}
    pip = set()
    for line in content.pip:
        pip.add(spellings.get(line, line) if line in content.from_files else line)
    markers = {_marker(now): _marker(then) for now, then in spellings.items() if _marker(now)}
    references = [replace(e, marker=markers.get(e.marker, e.marker)) for e in steering.references]
    enriched = _enriched_names(steering, folder)
    indexes = []
    for index in steering.indexes:
        is_unread = index.role is IndexRole.EXPLICIT and enriched & {*index.packages}
        if index.url and not is_unread:
            role = IndexRole.EXTRA if index.role in _RANKED else index.role
            indexes.append(replace(index, role=role, marker=""))
    then = replace(
        steering,
        references=tuple(references),
        indexes=tuple(dict.fromkeys(indexes)),
        kept=tuple(dict.fromkeys(_format1_pins(steering, folder))),
        gaps=(),
    )
    return replace(content, pip=tuple(sorted(pip)), dependencies=then)


def _format1_pins(steering: Dependencies, folder: Path) -> Iterator[Pin]:
    """Yield every version in a project's lock, whichever extras and groups were chosen."""
    for path in steering.files:
        home, name = posixpath.split(path)
        if name.startswith("pylock."):
            pins = (pin for pin in steering.kept if not pin.reference)
            yield from (Pin(pin.name, pin.version, pin.marker) for pin in pins)
        elif name.endswith(".lock") and posixpath.join(home, "pyproject.toml") in steering.files:
            for package in read_toml(path, folder, LARGEST_LOCK).get("package", ()):
                if "version" in package:
                    for marker in _locked_markers(package):
                        yield Pin(canonicalize_name(package["name"]), package["version"], marker)


def _locked_markers(package: Table) -> Iterator[str]:
    markers = package.get("resolution-markers") or package.get("markers") or ""
    if isinstance(markers, dict):
        markers = markers.values()
    for marker in [markers] if isinstance(markers, str) else markers:
        plain = re.sub(r"""extra\s*[=!]=\s*(['"]).*?\1""", "os_name != ''", marker)
        if may_hold(plain):
            yield all_of(plain) if len(plain) < _LONGEST_MARKER else ""


def _poetry_projects(steering: Dependencies, folder: Path) -> Iterator[tuple[Table, Path]]:
    homes = [each.location for each in steering.references if each.kind is ReferenceKind.FOLDER]
    for path in (*(f"{home}/pyproject.toml" for home in homes), *steering.files):
        if path.endswith("pyproject.toml") and (folder / path).is_file():
            document = read_toml(path, folder)
            if table_at(document, "tool.poetry"):
                yield document, (folder / path).parent


def _enriched_names(steering: Dependencies, folder: Path) -> set[str]:
    """Return the packages that Poetry's table only adds a source to. Format 1 did not read it."""
    names: set[str] = set()
    for document, _ in _poetry_projects(steering, folder):
        if "dependencies" in document.get("project", ()):
            names.update(map(canonicalize_name, table_at(document, "tool.poetry.dependencies")))
    return names


def _spellings(content: Content, folder: Path) -> dict[str, Requirement]:
    """Return each requirement of a Poetry project as it was spelt, by today's spelling."""
    found: dict[str, Requirement] = {}
    for document, home in _poetry_projects(content.dependencies, folder):
        found |= _in_poetrys_tables(table_at(document, "tool.poetry"), home)
        found |= _in_standard_tables(document, content.from_files)
    return found


def _in_poetrys_tables(poetry: Table, home: Path) -> dict[str, Requirement]:
    from poetry.core.factory import Factory

    from imagebuild.projects.packages.poetry import as_requirement

    found = {}
    for group in (*poetry.get("group", {}).values(), poetry):
        for name, given in group.get("dependencies", {}).items():
            for each in given if isinstance(given, list) else [given]:
                now = as_requirement(Factory.create_dependency(name, each, root_dir=home))
                found[now.line] = Requirement(_poetry_line(name, each))
    return found


def _in_standard_tables(document: Table, lines: Iterable[str]) -> dict[str, Requirement]:
    from poetry.core.packages.dependency import Dependency

    from imagebuild.projects.packages.poetry import as_requirement

    lists = [
        *table_at(document, "dependency-groups").values(),
        *table_at(document, "project.optional-dependencies").values(),
        table_at(document, "project").get("dependencies", ()),
    ]
    found = {}
    for each in lists:
        for line in each:
            if isinstance(line, str) and "@" not in line:
                now = as_requirement(Dependency.create_from_pep_508(line))
                found[now.line] = parse_requirement(line)
    # Poetry's table may have added a marker.
    unmarked = {now.partition(";")[0]: then for now, then in found.items()}
    for line in lines:
        if then := unmarked.get(line.partition(";")[0]):
            found.setdefault(line, then)
    return found


def _poetry_line(name: str, given: str | Table) -> str:
    entry = {"version": given} if isinstance(given, str) else given
    pythons = filter(None, _poetry_specifier(entry.get("python", "")).split(","))
    marker = all_of(
        entry.get("markers", ""),
        f"sys_platform == '{entry['platform']}'" if "platform" in entry else "",
        *(re.sub(r"(\d.*)", r"'\1'", f"python_version{term}") for term in pythons),
    )
    title = f"{name}[{','.join(entry.get('extras', ()))}]"
    return requirement_line(title, _poetry_specifier(entry.get("version", "")), marker)


def _poetry_specifier(constraint: str) -> str:
    terms = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*v?(\d[\w.*+!]*)", constraint):
        parts = numbers(version)
        if operator in ("^", "~"):
            first_set = next((n for n, part in enumerate(parts) if part), len(parts) - 1)
            moved = first_set if operator == "^" else min(1, len(parts) - 1)
            terms += [f">={version}", "<" + ".".join(map(str, [*parts[:moved], parts[moved] + 1]))]
        else:
            terms.append(("==" if operator in ("", "=") else operator) + version)
    if "|" in constraint:
        return ""
    return ",".join(terms)


def _marker(line: str) -> str:
    return str(Requirement(line).marker or "")
