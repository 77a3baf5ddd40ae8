"""Reads `pyproject.toml` with uv's and Poetry's tables, and the locks that go with it."""

import os
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from packaging.utils import canonicalize_name

from imagebuild.model.dependencies import (
    DEFAULT_INDEX,
    DirectReference,
    IndexRole,
    PackageIndex,
    Pin,
    ReferenceKind,
)
from imagebuild.projects import values
from imagebuild.projects.packages.listing import (
    Listing,
    index_name,
    joined,
    locate,
    login_notes,
    package_name,
    parse_index_place,
    parse_package,
    parse_revision,
    parse_subdirectory,
    text_in,
)
from imagebuild.projects.packages.pins import PinReader, read_pylock
from imagebuild.projects.packages.requirements import read_requirements, with_own_packages
from imagebuild.projects.packages.tables import (
    LARGEST_LOCK,
    Table,
    all_of,
    may_hold,
    read_toml,
    table_at,
    well_formed,
)
from imagebuild.projects.packages.uv_project import Workspace, export_lock, find_workspace
from imagebuild.util.yaml_tree import suggestion

if TYPE_CHECKING:
    from imagebuild.projects.packages.poetry import PoetryProject

_UV_STRATEGIES = {"unsafe-first-match": IndexRole.EXTRA, "unsafe-best-match": IndexRole.BEST}
_POETRY_PRIORITIES = {
    "default": IndexRole.DEFAULT,
    "primary": IndexRole.BEST,
    "explicit": IndexRole.EXPLICIT,
}


def read_pyproject(
    path: str, folder: Path, extras: Sequence[str] = (), groups: Sequence[str] = (), lock: str = ""
) -> Listing:
    """Return a project's dependencies, with those of these extras and groups.

    `lock` names a lock beside it. A workspace's member has none, and is read with its root's.
    """
    with well_formed(path):
        project = _Pyproject.open(path, folder)
        if not any((project.table("project"), project.table("tool.poetry"), groups)):
            raise ValueError(f"{path} has no [project] table; name the file that lists packages")
        listing = with_own_packages(project.settings() + project.wanted(extras, groups))
        listing += Listing.steering(files=[project.path])
        root = project.root
        if lock == "poetry.lock":
            listing = project.with_lock(listing, project.beside(lock), extras, groups)
        elif lock or (root is not project and (root.folder / root.beside("uv.lock")).is_file()):
            listing = project.with_lock(listing, root.beside("uv.lock"), extras, groups)
    return listing.moved(project.folder, folder.resolve())


def read_lock(path: str, folder: Path, extras: Sequence[str], groups: Sequence[str]) -> Listing:
    """Return what a lock's project asks for, with the lock's pins."""
    home, name = posixpath.split(path)
    if name not in ("uv.lock", "poetry.lock"):
        with well_formed(path):
            lock = read_toml(path, folder, LARGEST_LOCK)
            return read_pylock(path, lock, PinReader(folder, home, (), extras, groups))
    beside = posixpath.join(home, "pyproject.toml")
    if not (folder / beside).is_file():
        raise ValueError(f"{path} is read with its pyproject.toml, and none is beside it")
    return read_pyproject(beside, folder, extras, groups, name)


def read_sources(home: str, folder: Path, extras: Collection[str] = ()) -> Listing:
    """Return the references and indexes from which the project in a folder takes its packages."""
    path = posixpath.normpath(posixpath.join(home, "pyproject.toml"))
    if not (folder / path).is_file():
        return Listing()
    with well_formed(path):
        project = _Pyproject.open(path, folder)
        tools = (project.table("tool.uv"), project.root.table("tool.uv"))
        if not any((*tools, project.table("tool.poetry"), project.uv_file)):
            return Listing()
        known = [each for each in extras if canonicalize_name(each) in project.extras()]
        found = with_own_packages(project.settings() + project.wanted(known, ())).dependencies
    listing = Listing.steering(references=found.references, indexes=found.indexes)
    return listing.moved(project.folder, folder.resolve())


def is_package(folder: Path) -> bool:
    """Return True if the project in a folder is meant to be installed, as uv and Poetry judge."""
    project = _Pyproject({}, "", folder)
    if (folder / "pyproject.toml").is_file():
        project = _Pyproject.read("pyproject.toml", folder)
    with well_formed(project.path):
        tools = (
            project.table("tool.uv").get("package"),
            project.table("tool.poetry").get("package-mode"),
        )
        stated = next((each for each in tools if each is not None), None)
        is_named = bool(project.name) or (folder / "setup.cfg").is_file()
        has_build_system = "build-system" in project.document and is_named
        builds = has_build_system or (folder / "setup.py").is_file()
    if stated is None:
        return builds
    return bool(stated)


def extras_of(path: str, folder: Path) -> list[str]:
    """Return the names of a project's extras."""
    with well_formed(path):
        return list(_Pyproject.read(path, folder).extras())


@dataclass(frozen=True)
class _Pyproject:
    document: Table
    path: str
    folder: Path  # which every path starts at, and stays inside
    workspace: Workspace | None = None

    @classmethod
    def read(cls, path: str, folder: Path, workspace: Workspace | None = None) -> "_Pyproject":
        return cls(read_toml(path, folder), path, folder, workspace)

    @classmethod
    def open(cls, path: str, folder: Path) -> "_Pyproject":
        """Read a project with its workspace. The result's folder holds all of that."""
        document = read_toml(path, folder)
        folder = folder.resolve()
        file = Path(os.path.normpath(folder / path))
        workspace = find_workspace(file.parent) if file.name == "pyproject.toml" else None
        if workspace:
            folder = Path(os.path.commonpath([folder, workspace.root, *workspace.members]))
        return cls(document, os.path.relpath(file, folder), folder, workspace)

    @property
    def home(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def name(self) -> str:
        name = self.table("project").get("name") or self.table("tool.poetry").get("name", "")
        return canonicalize_name(name)

    @cached_property
    def root(self) -> "_Pyproject":
        """The root of its workspace, or else itself."""
        if not self.workspace or self.workspace.root == (self.folder / self.home).resolve():
            return self
        return self._in_workspace(self.workspace.root)

    @cached_property
    def uv_file(self) -> Table:
        """The settings in a `uv.toml` beside it."""
        path = self.beside("uv.toml")
        if (self.folder / path).is_file():
            return read_toml(path, self.folder)
        return {}

    def beside(self, name: str) -> str:
        return posixpath.join(self.home, name)

    def table(self, dotted: str) -> Table:
        return table_at(self.document, dotted)

    def extras(self) -> Table:
        """Return each extra's requirements or, in Poetry's table, the names that it switches on."""
        dynamic = self.table("tool.setuptools.dynamic.optional-dependencies")
        tables = (
            self.table("tool.poetry.extras"),
            dynamic,
            self.table("project.optional-dependencies"),
        )
        extras: dict[str, Any] = {}
        for table in tables:
            for name, entries in table.items():
                extras[canonicalize_name(name)] = entries
        return extras

    def settings(self) -> Listing:
        """Return what steers the whole resolution. In a workspace, the root decides that."""
        root = self.root
        uv = self.root.table("tool.uv")
        notes = login_notes(self.path, text_in(self.folder, self.path))
        dates = []
        if date := uv.get("exclude-newer"):
            try:
                dates.append(values.parse_time(str(date)))
            except ValueError:  # such as "7 days", which would make the lock stale by itself
                notes += (f"{root.path}: exclude-newer is not a date, and has no effect here.",)
        indexes = (*root._indexes(), *self._indexes())
        return Listing(notes=notes, python=(self._python(),)) + Listing.steering(
            constraints=map(values.normalize_requirement, uv.get("constraint-dependencies", ())),
            overrides=map(values.normalize_requirement, uv.get("override-dependencies", ())),
            excluded=map(values.parse_package_name, uv.get("exclude-dependencies", ())),
            no_binary=map(values.parse_package_name, uv.get("no-binary-package", ())),
            build_requires=_extra_build_requirements(uv),
            exclude_newer=dates,
            indexes=(each for each in indexes if each.role is not IndexRole.EXPLICIT),
        )

    def wanted(
        self, extras: Sequence[str], groups: Sequence[str], above: tuple[str, ...] = ()
    ) -> Listing:
        """Return the packages, each from the source that this project or its workspace names."""
        chosen = self._with_own_extras(extras)
        named = [canonicalize_name(g) for g in groups]
        tables = self.table("tool.poetry")
        if tables.keys() & {"dependencies", "dev-dependencies", "group"}:
            listed = self._read_by_poetry(chosen, named)
        else:
            listed = self._read_standard(chosen, named)
        listing = replace(listed, requirements=())
        for line in listed.requirements:
            if package_name(line) != self.name:
                listing += self._from_source(line, {*chosen, *named})
        for reference in listing.dependencies.references:
            if reference.kind is ReferenceKind.FOLDER:
                listing += self._needs_of(reference, (*above, self.path))
        return listing

    def with_lock(
        self, listing: Listing, path: str, extras: Sequence[str], groups: Sequence[str]
    ) -> Listing:
        """Add a lock's pins to what this project asks for, and hold each repository's commit."""
        steering = listing.dependencies
        home = posixpath.dirname(path)
        declared = (*steering.indexes, *self.root._indexes(), *self._indexes())
        reader = PinReader(self.folder, home, declared, self._with_own_extras(extras), groups)
        with well_formed(path):
            lock = read_toml(path, self.folder, LARGEST_LOCK)
            if not lock.get("package"):
                return listing + Listing(notes=(f"warning: {path} locks no package.",))
            if path.endswith("poetry.lock"):
                names = [*map(package_name, listing.requirements)]
                pins = reader.poetry(lock, names + [each.name for each in steering.references])
            else:
                try:
                    exported = export_lock(lock, self.folder / home, self.name, extras, groups)
                except ValueError as error:
                    hint = "If it is out of date, run `uv lock`"
                    raise ValueError(f"{path} cannot be read, as {error}. {hint}") from None
                pins = reader.pylock(exported)
        references = tuple(_at_commit(each, pins) for each in steering.references)
        listing = replace(listing, dependencies=replace(steering, references=references))
        return listing + Listing.steering(kept=pins, files=[path])

    def _python(self) -> str:
        stated: str = self.table("project").get("requires-python", "")
        if not stated:
            python = self.table("tool.poetry.dependencies").get("python")
            if python:
                from imagebuild.projects.packages.poetry import as_specifier

                return as_specifier(python)
        return stated

    def _with_own_extras(self, extras: Sequence[str]) -> list[str]:
        """Return these extras, and those of this project that they name."""
        chosen: list[str] = [canonicalize_name(each) for each in extras]
        for extra in chosen:  # which grows
            if extra not in self.extras():
                hint = suggestion(extra, self.extras())
                raise ValueError(f"{self.path} has no extra {extra!r}; {hint}")
            for line in self._extra(extra).requirements:
                if package_name(line) == self.name:
                    named = map(canonicalize_name, values.parse_requirement(line).extras)
                    chosen += sorted({*named} - {*chosen})
        return chosen

    def _extra(self, name: str) -> Listing:
        if canonicalize_name(name) in map(canonicalize_name, self.table("tool.poetry.extras")):
            return Listing()
        return self._entries(self.extras()[name])

    def _read_standard(self, extras: Sequence[str], groups: Sequence[str]) -> Listing:
        dynamic = self.table("tool.setuptools.dynamic.dependencies")
        own = self._entries(self.table("project").get("dependencies") or dynamic or [])
        return joined([own, *map(self._extra, extras), *map(self._group, groups)])

    def _read_by_poetry(self, extras: Sequence[str], groups: Sequence[str]) -> Listing:
        from imagebuild.projects.packages.poetry import MAIN_GROUP

        project = self._poetry()
        found = []
        for group in groups:
            self._check_group(group, project.groups)
        for group in (MAIN_GROUP, *groups):
            for each in project.requirements(group, extras):
                found += [self._placed(each.line, each.source), Listing.steering(gaps=each.gaps)]
        return joined(found)

    def _poetry(self) -> "PoetryProject":
        from imagebuild.projects.packages.poetry import PoetryProject

        try:
            return PoetryProject(self.document, self.folder / self.home)
        except ValueError as error:
            raise ValueError(f"{self.path}: {' '.join(str(error).split())}") from None

    def _needs_of(self, wanted: DirectReference, above: tuple[str, ...]) -> Listing:
        """Return what a project in another folder needs, since it may have sources of its own."""
        path = posixpath.normpath(posixpath.join(wanted.location, "pyproject.toml"))
        if path in above or not (self.folder / path).is_file():
            return Listing()
        workspace = self.workspace
        if not workspace or self.folder / wanted.location not in workspace.members:
            workspace = find_workspace(self.folder / wanted.location)
        other = _Pyproject.read(path, self.folder, workspace)
        extras = [each for each in wanted.extras if canonicalize_name(each) in other.extras()]
        needs = other.wanted(extras, (), above)
        if not wanted.marker:
            return needs
        # `lock` reads its requirements where the marker holds, and needs to know their sources.
        references = [
            replace(each, marker=all_of(each.marker, wanted.marker))
            for each in needs.dependencies.references
        ]
        return Listing.steering(references=references, indexes=needs.dependencies.indexes)

    def _entries(self, entries: Sequence[str] | Table) -> Listing:
        if isinstance(entries, Mapping):  # setuptools reads them from files
            files = [entries["file"]] if isinstance(entries["file"], str) else entries["file"]
            local = (values.parse_local_path(self.beside(f), self.folder, "file") for f in files)
            return joined(read_requirements(each, self.folder) for each in local)
        if isinstance(entries, str):
            raise ValueError(f"{self.path}: dependencies are a list, with one package in each text")
        try:
            return joined(Listing.of(parse_package(e, self.folder, self.home)) for e in entries)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _group(self, name: str) -> Listing:
        from packaging.dependency_groups import resolve_dependency_groups

        groups: dict[str, Any]
        groups = {canonicalize_name(k): v for k, v in self.table("dependency-groups").items()}
        if development := self.table("tool.uv").get("dev-dependencies"):
            groups["dev"] = [*groups.get("dev", ()), *development]
        self._check_group(name, groups)
        try:
            return self._entries(resolve_dependency_groups(groups, name))
        except ExceptionGroup as faults:
            raise ValueError(f"{self.path}: {faults.exceptions[0]}") from None

    def _check_group(self, name: str, known: Collection[str]) -> None:
        if name not in known:
            raise ValueError(f"{self.path} has no group {name!r}; {suggestion(name, known)}")

    def _from_source(self, line: str, choices: Collection[str]) -> Listing:
        """Return a requirement as `tool.uv.sources` places it."""
        for owner in (self, self.root):
            for name, entries in owner.table("tool.uv.sources").items():
                if canonicalize_name(name) == package_name(line):
                    sources = []
                    candidates = entries if isinstance(entries, list) else [entries]
                    for source in candidates:
                        choice = canonicalize_name(source.get("extra") or source.get("group") or "")
                        if choice in ("", *choices) and may_hold(source.get("marker", "")):
                            sources.append(source)
                    placed = joined(owner._placed(line, each) for each in sources)
                    has_gaps = all("marker" in each for each in sources)
                    return placed + (Listing.of(line) if has_gaps else Listing())
        return Listing.of(line)

    def _placed(self, line: str, source: Table) -> Listing:
        """Return a requirement with its source, which is an entry of `tool.uv.sources`."""
        requirement = values.parse_requirement(line)
        marker = all_of(str(requirement.marker or ""), source.get("marker", ""))
        if name := source.get("index"):
            known = {e.name: e for e in (DEFAULT_INDEX, *self.root._indexes(), *self._indexes())}
            if index_name(name) not in known:
                raise ValueError(f"{self.path} names the index {name!r}, and does not define it")
            index = replace(known[index_name(name)], role=IndexRole.EXPLICIT, marker=marker)
            own = replace(index, packages=(requirement.name,))
            return Listing.of(line) + Listing.steering(indexes=[own])
        if "git" in source:
            reference = locate(f"git+{source['git'].removeprefix('git+')}", self.folder, self.home)
        elif source.get("workspace"):
            reference = locate(self._member_folder(requirement.name), self.folder)
        elif place := source.get("url") or source.get("path"):
            reference = locate(place, self.folder, self.home)
        else:
            return Listing.of(line)
        revision = source.get("rev") or source.get("tag") or source.get("branch") or ""
        return Listing.of(
            replace(
                reference,
                name=requirement.name,
                extras=tuple(sorted(requirement.extras)),
                marker=marker,
                revision=parse_revision(revision) or reference.revision,
                subdirectory=parse_subdirectory(source.get("subdirectory", "")),
            )
        )

    def _in_workspace(self, home: Path) -> "_Pyproject":
        path = os.path.relpath(home / "pyproject.toml", self.folder)
        return _Pyproject.read(path, self.folder, self.workspace)

    def _member_folder(self, name: str) -> str:
        if self.workspace:
            for home in self.workspace.members:
                member = self._in_workspace(home)
                if member.name == name:
                    return member.home or "."
        raise ValueError(f"{self.path}: no member of the workspace is named {name}")

    def _indexes(self) -> Iterator[PackageIndex]:
        yield from self._uv_indexes(self.uv_file)
        yield from self._uv_indexes(self.table("tool.uv"))
        yield from self._poetry_indexes()

    def _uv_indexes(self, uv: Table) -> Iterator[PackageIndex]:
        strategy = {**self.root.table("tool.uv"), **self.root.uv_file}.get("index-strategy", "")
        usual = _UV_STRATEGIES.get(strategy, IndexRole.FIRST)
        entries = list(uv.get("index", ()))
        for url in uv.get("extra-index-url", ()):
            entries.append({"url": url})
        for url in uv.get("find-links", ()):
            entries.append({"url": url, "format": "flat", "links": True})
        if "index-url" in uv:
            entries.append({"url": uv["index-url"], "default": True})
        for entry in entries:
            role = usual
            if entry.get("explicit"):
                role = IndexRole.EXPLICIT
            elif entry.get("default"):
                role = IndexRole.DEFAULT
            elif entry.get("links"):
                role = IndexRole.EXTRA
            yield self._index(entry, role)
        if entries and usual is IndexRole.BEST and not any(e.get("default") for e in entries):
            yield replace(DEFAULT_INDEX, role=IndexRole.BEST)

    def _poetry_indexes(self) -> Iterator[PackageIndex]:
        roles = set()
        for entry in self.table("tool.poetry").get("source", ()):
            role = _POETRY_PRIORITIES.get(entry.get("priority", "primary"), IndexRole.EXTRA)
            if entry.get("default"):
                role = IndexRole.DEFAULT
            elif entry.get("secondary"):
                role = IndexRole.EXTRA
            roles.add(role)
            yield self._index(entry, role) if "url" in entry else replace(DEFAULT_INDEX, role=role)
        if roles - {IndexRole.EXPLICIT} == {IndexRole.EXTRA}:  # PyPI is then the primary source
            yield replace(DEFAULT_INDEX, role=IndexRole.BEST)

    def _index(self, entry: Table, role: IndexRole) -> PackageIndex:
        place = parse_index_place(entry["url"], self.folder, self.home)
        is_flat = entry.get("format") == "flat"
        return PackageIndex(index_name(entry.get("name", place)), place, (), role, is_flat)


def _at_commit(reference: DirectReference, pins: Sequence[Pin]) -> DirectReference:
    for pin in pins:
        if pin.name == reference.name and pin.reference and pin.reference.revision:
            return replace(reference, revision=pin.reference.revision)
    return reference


def _extra_build_requirements(uv: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each package of uv's `extra-build-dependencies` with each of its requirements."""
    for name, entries in uv.get("extra-build-dependencies", {}).items():
        for entry in entries:
            line = entry if isinstance(entry, str) else entry["requirement"]
            yield canonicalize_name(name), values.normalize_requirement(line)
