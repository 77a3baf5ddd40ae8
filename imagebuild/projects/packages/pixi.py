"""Reads pixi's manifest, which is `pixi.toml` or a part of `pyproject.toml`, and its lock."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from imagebuild.model.dependencies import IndexRole, PackageIndex, Pin, PinnedFile
from imagebuild.projects import values
from imagebuild.projects.packages.conda import PYPI_NAMES, is_for_the_axes, listing_of, parse_spec
from imagebuild.projects.packages.listing import (
    Listing,
    index_name,
    joined,
    locate,
    parse_index_place,
    parse_revision,
    parse_subdirectory,
    text_in,
    without_login,
)
from imagebuild.projects.packages.pyproject import extras_of, read_pyproject
from imagebuild.projects.packages.requirements import with_own_packages
from imagebuild.projects.packages.tables import (
    LARGEST_LOCK,
    Table,
    read_toml,
    table_at,
    well_formed,
)
from imagebuild.util.files import scratch_folder
from imagebuild.util.yaml_tree import suggestion

_DEFAULT = "default"
_PLATFORM = "linux-64"
_TARGETS = ("unix", "linux", _PLATFORM)  # each overrides those before it


@dataclass(frozen=True)
class _Locked:
    """One environment of a lock."""

    conda: dict[str, str]  # versions, by name
    commits: dict[str, str]  # by name
    pins: list[Pin]


def manifest_of(path: str, folder: Path) -> str | None:
    """Return the path of pixi's manifest, if a file is one or is its lock."""
    home, name = posixpath.split(path)
    if name == "pixi.lock":
        for beside in ("pixi.toml", "pyproject.toml"):
            if (folder / home / beside).is_file():
                return posixpath.join(home, beside)
        raise ValueError(f"{path} is read with its pixi.toml, and none is beside it")
    with well_formed(path):
        if name == "pixi.toml" or (name == "pyproject.toml" and _settings(path, folder)):
            return path
    return None


def environments_of(manifest: str, folder: Path) -> list[str]:
    """Return the names of a manifest's environments."""
    with well_formed(manifest):
        return list(_settings(manifest, folder).get("environments", ()))


def read_pixi(
    path: str, manifest: str, folder: Path, extras: Sequence[str], groups: Sequence[str]
) -> Listing:
    """Return what an environment asks for. `groups` names it, or else some features."""
    with well_formed(manifest):
        settings = _settings(manifest, folder)
        environment, features, has_default = _environment(settings, groups)
        tables = [settings] if has_default else []
        for name in features:
            tables.append(settings.get("feature", {}).get(name, {}))
        listing = _standard_part(manifest, folder, settings, extras, features)
        locked = _Locked({}, {}, [])
        if path != manifest:
            locked = _read_lock(path, folder, environment)
            listing += Listing.steering(kept=locked.pins, files=[path])
        if python := locked.conda.get("python"):
            listing += Listing(python=(f"=={'.'.join(python.split('.')[:2])}.*",))
        try:
            for table in tables:
                listing += _read_feature(table, manifest, folder, locked)
        except ValueError as error:
            raise ValueError(f"{manifest}: {error}") from None
        for table in tables:  # it bounds the driver, so it tells only the major
            if cuda := table_at(table, "system-requirements").get("cuda"):
                listing += Listing(cuda=(str(cuda).partition(".")[0],))
    return with_own_packages(listing) + Listing.steering(files=[manifest])


def _settings(manifest: str, folder: Path) -> Table:
    document = read_toml(manifest, folder)
    if posixpath.basename(manifest) == "pixi.toml":
        return document
    return table_at(document, "tool.pixi")


def _environment(settings: Table, groups: Sequence[str]) -> tuple[str, list[str], bool]:
    """Return an environment's name, if it has one, its features, and if it has the default one."""
    wanted = {*map(canonicalize_name, groups)} or {canonicalize_name(_DEFAULT)}
    found = []
    for name, entry in settings.get("environments", {}).items():
        table = entry if isinstance(entry, dict) else {"features": entry}
        found.append((name, table.get("features", []), not table.get("no-default-feature")))
    for name, features, has_default in found:
        if {canonicalize_name(name)} == wanted:
            return name, features, has_default
    for name, features, has_default in found:
        if {*map(canonicalize_name, features)} == wanted:
            return name, features, has_default
    spelt = {str(canonicalize_name(name)): name for name in settings.get("feature", ())}
    return "" if groups else _DEFAULT, [spelt.get(name, name) for name in groups], True


def _standard_part(
    manifest: str, folder: Path, settings: Table, extras: Sequence[str], features: Sequence[str]
) -> Listing:
    """Return what a `pyproject.toml` lists in the standard's tables. Extras are features too."""
    others = [name for name in features if name not in settings.get("feature", {})]
    if posixpath.basename(manifest) == "pixi.toml":
        for name in (*extras, *others):
            known = [*settings.get("environments", ()), *settings.get("feature", ())]
            hint = suggestion(name, known)
            raise ValueError(
                f"{manifest} has no environment or feature {name!r} under `groups`; {hint}"
            )
        return Listing()
    document = read_toml(manifest, folder)
    if "project" not in document:
        return Listing()
    known = extras_of(manifest, folder)
    as_extras = [name for name in features if canonicalize_name(name) in known]
    groups = []
    for name in features:
        if name in document.get("dependency-groups", ()) or (
            name in others and name not in as_extras
        ):
            groups.append(name)
    return read_pyproject(manifest, folder, [*extras, *as_extras], groups)


def _read_feature(feature: Table, manifest: str, folder: Path, locked: _Locked) -> Listing:
    def entries(kind: str) -> Iterator[tuple[str, Table]]:
        merged = dict(feature.get(kind, {}))
        for target in _TARGETS:
            merged |= feature.get("target", {}).get(target, {}).get(kind, {})
        for name, entry in merged.items():
            yield name, entry if isinstance(entry, dict) else {"version": entry}

    home = posixpath.dirname(manifest)
    found = [_indexes(feature.get("pypi-options", {}), folder, home)]
    for name, entry in entries("dependencies"):
        if entry.keys() & {"path", "git", "url"}:
            found.append(
                Listing(
                    notes=(
                        f"warning: {manifest}: {name} is left out, since only pixi can build it.",
                    )
                )
            )
            continue
        version = entry.get("version", "").strip()
        if name in locked.conda and name != "python" and not is_for_the_axes(name):
            version = f"=={locked.conda[name]}"
        elif re.fullmatch(r"[\d.]+", version):
            version = f"={version}"
        found.append(listing_of(parse_spec(f"{name} {version}")))
    for name, entry in entries("pypi-dependencies"):
        is_own = entry.get("path") in (".", "./") and manifest.endswith("pyproject.toml")
        if not is_own or entry.get("extras"):
            found.append(_from_pypi(name, entry, folder, home, locked))
    return joined(found)


def _from_pypi(name: str, entry: Table, folder: Path, home: str, locked: _Locked) -> Listing:
    name = values.parse_package_name(name)
    extras = sorted(map(values.parse_package_name, entry.get("extras", ())))
    place = entry.get("url") or entry.get("path")
    if "git" in entry:
        place = f"git+{entry['git'].removeprefix('git+')}"
    if place:
        reference = locate(place, folder, home)
        revision = (
            locked.commits.get(name) or entry.get("rev") or entry.get("tag") or entry.get("branch")
        )
        return Listing.of(
            replace(
                reference,
                name=name,
                extras=tuple(extras),
                revision=parse_revision(revision or reference.revision),
                subdirectory=parse_subdirectory(entry.get("subdirectory", "")),
            )
        )
    version = entry.get("version", "*").strip()
    line = f"{name}[{','.join(extras)}]{'' if version == '*' else version}"
    listing = Listing.of(values.normalize_requirement(line))
    if "index" in entry:
        address = parse_index_place(entry["index"], folder, home)
        listing += Listing.steering(indexes=[PackageIndex(index_name(address), address, (name,))])
    return listing


def _indexes(options: Table, folder: Path, home: str) -> Listing:
    places = []
    for address in options.get("extra-index-urls", ()):
        places.append((address, IndexRole.FIRST, False))
    for entry in options.get("find-links", ()):
        places.append((entry.get("url") or entry["path"], IndexRole.EXTRA, True))
    if "index-url" in options:
        places.append((options["index-url"], IndexRole.DEFAULT, False))
    indexes = []
    for text, role, is_flat in places:
        place = parse_index_place(text, folder, home)
        indexes.append(PackageIndex(index_name(place), place, (), role, is_flat))
    return Listing.steering(indexes=indexes)


def _read_lock(path: str, folder: Path, name: str) -> _Locked:
    from rattler import LockFile
    from rattler.exceptions import ParseCondaLockError
    from rattler.lock import CondaLockedPackage, PypiLockedPackage

    with scratch_folder() as scratch:  # rattler reads only plain UTF-8
        (scratch / "pixi.lock").write_text(text_in(folder, path, LARGEST_LOCK), encoding="utf-8")
        try:
            environment = LockFile.from_path(scratch / "pixi.lock").environment(name)
        except ParseCondaLockError as error:
            raise ValueError(
                f"{path} is not a valid lock: {' '.join(str(error).split())}"
            ) from None
    platforms = environment.platforms() if environment else []
    ours = [each for each in platforms if str(each.subdir) == _PLATFORM]
    if environment is None or not ours:
        raise ValueError(
            f"{path} has no such environment for {_PLATFORM}; name one under `groups`,"
            " or run `pixi lock`"
        )
    locked = _Locked({}, {}, [])
    for package in environment.packages(ours[0]) or ():
        if isinstance(package, PypiLockedPackage):
            digest = getattr(package.hashes, "sha256", None)  # it fails where there is none
            _add_wheel(locked, package.name, package.version, package.location, digest)
        elif isinstance(package, CondaLockedPackage) and (record := package.package_record):
            locked.conda[package.name] = str(record.version)
            if any(each.split()[0] == "python" for each in record.depends):
                with suppress(InvalidVersion):  # PyPI's build of it takes its place
                    known_as = canonicalize_name(PYPI_NAMES.get(package.name, package.name))
                    if not is_for_the_axes(package.name):
                        locked.pins.append(Pin(known_as, str(Version(str(record.version)))))
    return locked


def _add_wheel(locked: _Locked, name: str, version: str, place: str, digest: bytes | None) -> None:
    name = values.parse_package_name(name)
    address = urlsplit(without_login(place))
    if address.scheme.startswith("git+"):
        locked.commits[name] = address.fragment
    elif address.scheme in ("https", "http"):
        filename = posixpath.basename(unquote(address.path))
        file = PinnedFile(filename, (digest or b"").hex(), address._replace(fragment="").geturl())
        locked.pins.append(Pin(name, str(Version(version)), files=(file,)))
