"""Reads `pyproject.toml` with uv's and Poetry's tables, and the locks that go with it."""

import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from imagebuild.model.dependencies import DirectReference, IndexRole, PackageIndex, ReferenceKind
from imagebuild.model.sizes import MIB
from imagebuild.model.stack import Platform
from imagebuild.model.versions import numbers
from imagebuild.site import values
from imagebuild.site.project_files.listing import (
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
from imagebuild.site.project_files.requirements import read_requirements, with_own_packages
from imagebuild.site.yaml_tree import suggestion

_Table = Mapping[str, Any]
_LARGEST_LOCK = 64 * MIB
_LONGEST_MARKER = 800


def read_pyproject(
    path: str, folder: Path, extras: Sequence[str] = (), groups: Sequence[str] = ()
) -> Listing:
    """Return a project's dependencies, with those of these extras and groups."""
    with _well_formed(path):
        project = _Pyproject.read(path, folder)
        if not any((project.table("project"), project.table("tool.poetry"), groups)):
            raise ValueError(f"{path} has no [project] table; name the file that lists packages")
        return with_own_packages(project.settings() + project.wanted(extras, groups, project))


def read_lock(path: str, folder: Path, extras: Sequence[str], groups: Sequence[str]) -> Listing:
    """Return what a lock's project asks for, with the lock's versions and commits to keep."""
    home = posixpath.dirname(path)
    with _well_formed(path):
        lock = _document(path, folder, _LARGEST_LOCK)
        if "lock-version" in lock:
            return _read_pylock(lock, folder, home, extras, groups)
        beside = posixpath.join(home, "pyproject.toml")
        if not (folder / beside).is_file():
            raise ValueError(f"{path} is read with its pyproject.toml, and none is beside it")
        listing = read_pyproject(beside, folder, extras, groups)
        packages = lock.get("package", [])
        commits = dict(filter(None, map(_locked_commit, packages)))
        references = tuple(
            replace(each, revision=commits.get(each.name, each.revision))
            for each in listing.dependencies.references
        )
        kept = [
            _requirement(each["name"], f"=={each['version']}", marker)
            for each in packages
            if "version" in each
            for marker in _locked_markers(each)
        ]
    listing = replace(listing, dependencies=replace(listing.dependencies, references=references))
    return listing + Listing.steering(kept=dict.fromkeys(kept))


def is_package(folder: Path) -> bool:
    """Return True if the project in a folder is meant to be installed, as uv and Poetry judge."""
    project = _Pyproject({}, "", folder)
    if (folder / "pyproject.toml").is_file():
        project = _Pyproject.read("pyproject.toml", folder)
    with _well_formed(project.path):
        tools = (
            project.table("tool.uv").get("package"),
            project.table("tool.poetry").get("package-mode"),
        )
        stated = next((each for each in tools if each is not None), None)
        is_named = bool(project.name) or (folder / "setup.cfg").is_file()
        builds = ("build-system" in project.document and is_named) or (
            folder / "setup.py"
        ).is_file()
    return builds if stated is None else bool(stated)


def extras_of(path: str, folder: Path) -> list[str]:
    """Return the names of a project's extras."""
    with _well_formed(path):
        return list(_Pyproject.read(path, folder).extras())


@dataclass(frozen=True)
class _Pyproject:
    document: _Table
    path: str
    folder: Path

    @classmethod
    def read(cls, path: str, folder: Path) -> "_Pyproject":
        return cls(_document(path, folder), path, folder)

    @property
    def home(self) -> str:
        return posixpath.dirname(self.path)

    @property
    def name(self) -> str:
        return canonicalize_name(
            (self.table("project") or self.table("tool.poetry")).get("name", "")
        )

    def table(self, dotted: str) -> _Table:
        table = self.document
        for key in dotted.split("."):
            table = table.get(key, {})
        return table

    def extras(self) -> _Table:
        """Return each extra's requirements or, in Poetry's table, the names that it switches on."""
        dynamic = self.table("tool.setuptools.dynamic.optional-dependencies")
        tables = (
            self.table("tool.poetry.extras"),
            dynamic,
            self.table("project.optional-dependencies"),
        )
        return {canonicalize_name(name): each for table in tables for name, each in table.items()}

    def settings(self) -> Listing:
        """Return what only the topmost project decides."""
        uv, notes = self.table("tool.uv"), login_notes(self.path, text_in(self.folder, self.path))
        dates = []
        if date := uv.get("exclude-newer"):
            try:
                dates.append(values.parse_time(str(date)))
            except ValueError:  # such as "7 days", which would make the lock stale by itself
                notes += (f"{self.path}: exclude-newer is not a date, and has no effect here.",)
        python = self.table("project").get("requires-python") or _poetry_specifier(
            self.table("tool.poetry.dependencies").get("python", "")
        )
        return Listing(notes=notes, python=(python,)) + Listing.steering(
            constraints=map(values.normalize_requirement, uv.get("constraint-dependencies", ())),
            overrides=map(values.normalize_requirement, uv.get("override-dependencies", ())),
            excluded=map(values.parse_package_name, uv.get("exclude-dependencies", ())),
            no_binary=map(values.parse_package_name, uv.get("no-binary-package", ())),
            build_requires=(
                (canonicalize_name(name), values.normalize_requirement(line))
                for name, entries in uv.get("extra-build-dependencies", {}).items()
                for line in (e if isinstance(e, str) else e["requirement"] for e in entries)
            ),
            exclude_newer=dates,
            indexes=(each for each in self._indexes() if each.role is not IndexRole.EXPLICIT),
        )

    def wanted(
        self,
        extras: Sequence[str],
        groups: Sequence[str],
        root: "_Pyproject",
        above: tuple[str, ...] = (),
    ) -> Listing:
        """Return the packages, each from the source that this project or its workspace names."""
        chosen = [canonicalize_name(each) for each in extras]
        project, known = self.table("project"), self.extras()
        dynamic = self.table("tool.setuptools.dynamic.dependencies")
        found = [self._entries(project.get("dependencies") or dynamic or [])]
        for extra in chosen:  # which grows, since an extra may name others of its own project
            if extra not in known:
                raise ValueError(f"{self.path} has no extra {extra!r}; {suggestion(extra, known)}")
            if extra not in map(canonicalize_name, self.table("tool.poetry.extras")):
                found.append(self._entries(known[extra]))
                own = (line for line in found[-1].requirements if package_name(line) == self.name)
                named = (e for line in own for e in values.parse_requirement(line).extras)
                chosen += {*map(canonicalize_name, named)} - {*chosen}
        if "dependencies" not in project:
            switched = {canonicalize_name(name) for extra in chosen for name in known[extra]}
            found.append(self._poetry(self.table("tool.poetry.dependencies"), switched))
        found += [self._group(canonicalize_name(group)) for group in groups]
        listing = joined(found)
        choices: set[str] = {*chosen, *map(canonicalize_name, groups)}
        listing = replace(listing, requirements=()) + joined(
            self._from_source(line, choices, root)
            for line in listing.requirements
            if package_name(line) != self.name
        )
        return listing + joined(
            self._member(each, root, (*above, self.path))
            for each in listing.dependencies.references
            if each.kind is ReferenceKind.FOLDER and not each.marker
        )

    def _member(
        self, wanted: DirectReference, root: "_Pyproject", above: tuple[str, ...]
    ) -> Listing:
        """Return what a project in another folder needs, since it may have sources of its own."""
        path = posixpath.normpath(posixpath.join(wanted.location, "pyproject.toml"))
        if path in above or not (self.folder / path).is_file():
            return Listing()
        member = _Pyproject.read(path, self.folder)
        extras = [each for each in wanted.extras if canonicalize_name(each) in member.extras()]
        return member.wanted(extras, (), root, above)

    def _entries(self, entries: Sequence[str] | _Table) -> Listing:
        if isinstance(entries, Mapping):  # setuptools reads them from files
            files = [entries["file"]] if isinstance(entries["file"], str) else entries["file"]
            paths = (posixpath.join(self.home, each) for each in files)
            local = (values.parse_local_path(each, self.folder, "file") for each in paths)
            return joined(read_requirements(each, self.folder) for each in local)
        if isinstance(entries, str):
            raise ValueError(f"{self.path}: dependencies are a list, with one package in each text")
        try:
            return joined(Listing.of(parse_package(e, self.folder, self.home)) for e in entries)
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None

    def _group(self, name: str, above: tuple[str, ...] = ()) -> Listing:
        known: dict[str, Any]
        known = {canonicalize_name(k): v for k, v in self.table("dependency-groups").items()}
        poetry = {canonicalize_name(k): v for k, v in self.table("tool.poetry.group").items()}
        if development := self.table("tool.uv").get("dev-dependencies"):
            known["dev"] = [*known.get("dev", ()), *development]
        if name not in (names := [*known, *poetry]):
            raise ValueError(f"{self.path} has no group {name!r}; {suggestion(name, names)}")
        if name in above:
            raise ValueError(f"{self.path}: the group {name!r} includes itself")
        entries = known.get(canonicalize_name(name), [])
        included = (canonicalize_name(e["include-group"]) for e in entries if isinstance(e, dict))
        return (
            self._entries([each for each in entries if isinstance(each, str)])
            + joined(self._group(each, (*above, name)) for each in included)
            + self._poetry(poetry.get(canonicalize_name(name), {}).get("dependencies", {}), set())
        )

    def _from_source(self, line: str, choices: set[str], root: "_Pyproject") -> Listing:
        """Return a requirement as `tool.uv.sources` places it."""
        for owner in (self, root):
            for name, entries in owner.table("tool.uv.sources").items():
                if canonicalize_name(name) == package_name(line):
                    sources = [
                        each
                        for each in (entries if isinstance(entries, list) else [entries])
                        if canonicalize_name(each.get("extra") or each.get("group") or "")
                        in ("", *choices)
                        and _may_hold(each.get("marker", ""))
                    ]
                    placed = joined(owner._placed(line, each, root) for each in sources)
                    has_gaps = all("marker" in each for each in sources)
                    return placed + (Listing.of(line) if has_gaps else Listing())
        return Listing.of(line)

    def _placed(self, line: str, source: _Table, root: "_Pyproject") -> Listing:
        """Return a requirement with its source, as uv's or Poetry's table describes it."""
        requirement = values.parse_requirement(line)
        if name := source.get("index") or source.get("source"):
            known = {each.name: each for each in (*root._indexes(), *self._indexes())}
            if index_name(name) == "pypi" and "pypi" not in known:
                return Listing.of(line)
            if index_name(name) not in known:
                raise ValueError(f"{self.path} names the index {name!r}, and does not define it")
            own = replace(known[index_name(name)], packages=(requirement.name,))
            return Listing.of(line) + Listing.steering(
                indexes=[replace(own, role=IndexRole.EXPLICIT)]
            )
        if "git" in source:
            place = f"git+{source['git'].removeprefix('git+')}"
        elif source.get("workspace"):
            place = root._member_folder(requirement.name)
        elif not (place := source.get("url") or source.get("path") or source.get("file", "")):
            return Listing.of(line)
        reference = locate(place, self.folder, "" if source.get("workspace") else self.home)
        revision = source.get("rev") or source.get("tag") or source.get("branch") or ""
        return Listing.of(
            replace(
                reference,
                name=requirement.name,
                extras=tuple(sorted(requirement.extras)),
                marker=_all_of(str(requirement.marker or ""), source.get("marker", "")),
                revision=parse_revision(revision) or reference.revision,
                subdirectory=parse_subdirectory(source.get("subdirectory", "")),
            )
        )

    def _member_folder(self, name: str) -> str:
        for pattern in (".", *self.table("tool.uv.workspace").get("members", ())):
            for file in sorted((self.folder / self.home).glob(f"{pattern}/pyproject.toml")):
                path = file.relative_to(self.folder).as_posix()
                if _Pyproject.read(path, self.folder).name == name:
                    return posixpath.dirname(path) or "."
        raise ValueError(f"{self.path}: no member of the workspace is named {name}")

    def _indexes(self) -> Iterator[PackageIndex]:
        uv = self.table("tool.uv")
        entries = [
            *uv.get("index", ()),
            *({"url": url} for url in uv.get("extra-index-url", ())),
            *({"url": url, "format": "flat"} for url in uv.get("find-links", ())),
            *([{"url": uv["index-url"], "default": True}] if "index-url" in uv else []),
            *self.table("tool.poetry").get("source", ()),
        ]
        for entry in (each for each in entries if "url" in each):
            place = parse_index_place(entry["url"], self.folder, self.home)
            role = IndexRole.EXTRA
            if entry.get("explicit") or entry.get("priority") == "explicit":
                role = IndexRole.EXPLICIT
            elif entry.get("default") or entry.get("priority") == "default":
                role = IndexRole.DEFAULT
            is_flat = entry.get("format") == "flat"
            yield PackageIndex(index_name(entry.get("name", place)), place, (), role, is_flat)

    def _poetry(self, table: _Table, switched_on: set[Any]) -> Listing:
        found = []
        for name, given in table.items():
            for each in given if isinstance(given, list) else [given]:
                entry = {"version": each} if isinstance(each, str) else each
                is_off = entry.get("optional") and canonicalize_name(name) not in switched_on
                if name.lower() == "python" or is_off:
                    continue
                pythons = filter(None, _poetry_specifier(entry.get("python", "")).split(","))
                marker = _all_of(
                    entry.get("markers", ""),
                    f"sys_platform == '{entry['platform']}'" if "platform" in entry else "",
                    *(re.sub(r"(\d.*)", r"'\1'", f"python_version{term}") for term in pythons),
                )
                title = f"{name}[{','.join(entry.get('extras', ()))}]"
                line = _requirement(title, _poetry_specifier(entry.get("version", "")), marker)
                found.append(self._placed(line, entry, self))
        return joined(found)


def _read_pylock(
    lock: _Table, folder: Path, home: str, extras: Sequence[str], groups: Sequence[str]
) -> Listing:
    """Return a `pylock.toml`, which lists all that is installed and has no other list of wishes."""
    chosen = {"extras": extras, "dependency_groups": groups or lock.get("default-groups", ())}
    found = [Listing(python=(lock.get("requires-python", ""),))]
    for package in lock.get("packages", ()):
        marker = re.sub(
            r"""['"]([\w.-]+)['"]\s+(not\s+)?in\s+(extras|dependency_groups)""",
            lambda m: "os_name {} ''".format(
                "!=" if (m[1] in chosen[m[3]]) != bool(m[2]) else "=="
            ),
            package.get("marker", ""),
        )
        name = values.parse_package_name(package["name"])
        if place := package.get("vcs") or package.get("directory") or package.get("archive"):
            address = place.get("url") or place["path"]
            reference = replace(
                locate("git+" * ("vcs" in package) + address, folder, home),
                name=name,
                marker=marker,
                revision=parse_revision(place.get("commit-id", "")),
                subdirectory=parse_subdirectory(place.get("subdirectory", "")),
                hashes=tuple(v for k, v in place.get("hashes", {}).items() if k == "sha256"),
            )
            found.append(Listing.of(reference))
        else:
            pin = _requirement(name, f"=={package['version']}", marker)
            found += [Listing.of(_requirement(name, "", marker)), Listing.steering(kept=[pin])]
    return joined(found)


def _locked_commit(package: _Table) -> tuple[str, str] | None:
    source = package.get("source", {})
    commit = source.get("resolved_reference") or source.get("git", "").partition("#")[2]
    return (canonicalize_name(package["name"]), parse_revision(commit)) if commit else None


def _locked_markers(package: _Table) -> Iterator[str]:
    """Yield the systems on which a lock's version applies, whichever extras are chosen."""
    given = package.get("resolution-markers") or package.get("markers") or ""
    markers = (
        given.values() if isinstance(given, dict) else [given] if isinstance(given, str) else given
    )
    for marker in markers:
        plain = re.sub(r"""extra\s*[=!]=\s*(['"]).*?\1""", "os_name != ''", marker)
        if _may_hold(plain):
            yield plain if len(plain) < _LONGEST_MARKER else ""


def _poetry_specifier(constraint: str) -> str:
    """Return one of Poetry's constraints, such as `^1.2`, as a specifier."""
    terms = []
    for operator, version in re.findall(r"([<>=!~^]*)\s*v?(\d[\w.*+!]*)", constraint):
        parts = numbers(version)
        if operator in ("^", "~"):
            first_set = next((n for n, part in enumerate(parts) if part), len(parts) - 1)
            moved = first_set if operator == "^" else min(1, len(parts) - 1)
            terms += [f">={version}", "<" + ".".join(map(str, [*parts[:moved], parts[moved] + 1]))]
        else:
            terms.append(("==" if operator in ("", "=") else operator) + version)
    return "" if "|" in constraint else ",".join(terms)  # a specifier has no "or"


def _requirement(title: str, specifier: str, marker: str) -> str:
    return values.normalize_requirement(title + specifier + f"; {marker}" * bool(marker))


def _all_of(*markers: str) -> str:
    given = [marker for marker in markers if marker]
    return str(Marker(" and ".join(f"({marker})" for marker in given))) if given else ""


@lru_cache(maxsize=4096)
def _may_hold(marker: str) -> bool:
    """Return False for a marker that no image meets, such as one for macOS."""
    with suppress(ValueError, KeyError):
        return not marker or any(
            Marker(marker).evaluate(platform.markers(f"3.{minor}.0"))
            for platform in Platform
            for minor in range(7, 20)
        )
    return True


def _document(path: str, folder: Path, limit: int | None = None) -> _Table:
    try:
        return tomllib.loads(text_in(folder, path, limit))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None


@contextmanager
def _well_formed(path: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, RecursionError, NotImplementedError) as error:
        raise ValueError(f"{path} has a table or a value of the wrong shape ({error})") from None
