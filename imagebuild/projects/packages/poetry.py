"""Has poetry-core read Poetry's tables, and says what they mean in the standard terms."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from poetry.core.constraints.version import VersionConstraint, VersionRange, parse_constraint
from poetry.core.factory import Factory
from poetry.core.packages.dependency import Dependency
from poetry.core.packages.path_dependency import PathDependency
from poetry.core.packages.project_package import ProjectPackage
from poetry.core.packages.url_dependency import URLDependency
from poetry.core.packages.vcs_dependency import VCSDependency

from imagebuild.projects.packages.tables import Table, requirement_line, table_at, with_choices

MAIN_GROUP = "main"
_PROJECT_KEYS = ("dependencies", "optional-dependencies", "dynamic")
_POETRY_KEYS = ("dependencies", "dev-dependencies", "group", "extras")
# It warns of a missing path, which the caller reports as an error.
logging.getLogger("poetry.core").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class PoetryRequirement:
    """One of a Poetry project's dependencies."""

    line: str
    gaps: tuple[str, ...]  # ranges inside the line's own that `||` leaves out
    source: Table  # as an entry of `tool.uv.sources`

    @property
    def with_place(self) -> str:
        """The requirement as a wheel's metadata would have it."""
        place = self.source.get("url") or self.source.get("path")
        if "git" in self.source:
            place = "@".join(filter(None, [f"git+{self.source['git']}", self.source["rev"]]))
        if not place:
            return self.line
        if inside := self.source["subdirectory"]:
            place += f"#subdirectory={inside}"
        requirement = Requirement(self.line)
        requirement.specifier = SpecifierSet()
        requirement.url = place
        return str(requirement)


class PoetryProject:
    """The dependencies in a `pyproject.toml`, as Poetry sees them. Raises ValueError."""

    def __init__(self, document: Table, home: Path) -> None:
        # The other keys would have poetry-core open files, such as the licence.
        project = _only(document.get("project", {}), _PROJECT_KEYS)
        poetry = _only(table_at(document, "tool.poetry"), _POETRY_KEYS)
        data = {"project": project, "dependency-groups": document.get("dependency-groups", {})}
        file = cast(Any, SimpleNamespace(data=data, poetry_config=poetry))
        self._package = ProjectPackage("project", "0")
        Factory.configure_package(self._package, file, home)

    @property
    def extras(self) -> list[str]:
        """The names of its extras."""
        return list(self._package.extras)

    @property
    def groups(self) -> set[str]:
        """The names of its dependency groups."""
        return set(self._package.dependency_group_names(include_optional=True))

    def requirements(self, group: str, extras: Collection[str]) -> Iterator[PoetryRequirement]:
        """Yield what a group needs when these extras are chosen."""
        if group not in self.groups:
            return
        for dependency in self._package.dependency_group(group).dependencies_for_locking:
            if not dependency.in_extras:
                # A marker such as `extra != "gpu"` makes it optional too.
                is_wanted = not dependency.is_optional() or "extra" in str(dependency.marker)
            else:
                is_wanted = any(extra in extras for extra in dependency.in_extras)
            if is_wanted and not dependency.marker.is_empty():
                yield as_requirement(dependency, extras)


def as_requirement(dependency: Dependency, extras: Collection[str] = ()) -> PoetryRequirement:
    """Return a dependency as a standard requirement, with what that cannot say."""
    title = f"{dependency.name}[{','.join(dependency.extras)}]"
    marker = with_choices(str(dependency.marker), extras)
    specifier, gaps = _split_gaps(dependency.constraint)
    return PoetryRequirement(
        requirement_line(title, specifier, marker),
        tuple(requirement_line(dependency.name, gap, marker) for gap in gaps),
        _source_of(dependency),
    )


def as_specifier(constraint: str) -> str:
    """Return the narrowest specifier that allows all that one of Poetry's constraints does."""
    return _split_gaps(parse_constraint(constraint))[0]


def _split_gaps(constraint: VersionConstraint) -> tuple[str, list[str]]:
    """Return a specifier around a constraint, and those of the ranges that must be cut from it."""
    if constraint.is_any():
        return "", []
    if constraint.is_empty():
        raise ValueError("a constraint allows no version")
    ranges = constraint.flatten()
    if len(ranges) == 1:
        return _specifier(constraint), []
    first, last = ranges[0], ranges[-1]
    whole = VersionRange(first.min, last.max, first.include_min, last.include_max)
    terms = [] if whole.is_any() else [_specifier(whole)]
    gaps = []
    for gap in map(_specifier, whole.difference(constraint).flatten()):
        if gap.startswith("=="):
            terms.append(gap.replace("==", "!="))
        else:
            gaps.append(gap)
    return ",".join(terms), gaps


def _specifier(versions: VersionConstraint) -> str:
    text = str(versions)
    if text[0].isdigit():
        return f"=={text}"
    return text


def _source_of(dependency: Dependency) -> Table:
    if isinstance(dependency, VCSDependency):
        inside = dependency.directory or ""
        return {"git": dependency.source, "rev": dependency.reference, "subdirectory": inside}
    if isinstance(dependency, URLDependency):
        return {"url": dependency.url, "subdirectory": dependency.directory or ""}
    if isinstance(dependency, PathDependency):
        inside = dependency.source_subdirectory or ""
        return {"path": dependency.path.as_posix(), "subdirectory": inside}
    if dependency.source_name:
        return {"index": dependency.source_name}
    return {}


def _only(table: Table, keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}
