"""Finds the last release of a package that had a module or a name, without running any of it."""

import re
from collections.abc import Iterator

from packaging.version import Version

from imagebuild.fetch.downloads import remote_wheel
from imagebuild.model.locked import LockedFile
from imagebuild.model.sizes import MIB
from imagebuild.resolve.request import TargetSystem
from imagebuild.resolve.resolver import Resolver
from imagebuild.util.tasks import run_all

_AT_ONCE = 8
_ERRORS = (
    r"cannot import name '(?P<name>\w+)' from '(?P<module>[\w.]+)'",
    r"module '?(?P<module>[\w.]+)'? has no attribute '?(?P<name>\w+)",
    r"No module named '(?P<module>[\w.]+)\.(?P<name>\w+)'",
)


def wanted_name(error: str) -> str:
    """Return the dotted name that an exception's message says is missing, or nothing."""
    for pattern in _ERRORS:
        if match := re.search(pattern, error):
            return f"{match['module']}.{match['name']}"
    return ""


def last_release_with(
    wanted: str, locked: LockedFile, system: TargetSystem, resolver: Resolver
) -> Version | None:
    """Return the newest release before the locked one that seems to have a dotted name.

    A module that mentions the name counts, so only an import can confirm the answer.
    """

    def has_name(version: Version) -> bool:
        wheel = resolver.wheel_of(locked.name, version, system)
        return wheel is not None and _has_name(wheel, wanted, resolver)

    current = Version(locked.version)
    if has_name(current):  # so a mention says nothing
        return None
    earlier = []
    for version in sorted(resolver.releases(locked.name), reverse=True):
        is_candidate = version < current and not version.is_prerelease
        if is_candidate and resolver.offers(locked.name, version, system):
            earlier.append(version)
    candidates = list(_last_patches(earlier))
    for start in range(0, len(candidates), _AT_ONCE):
        batch = candidates[start : start + _AT_ONCE]
        for version, found in zip(batch, run_all(has_name, batch, _AT_ONCE), strict=True):
            if found:
                return version
    return None


def _last_patches(newest_first: list[Version]) -> Iterator[Version]:
    seen = set()
    for version in newest_first:
        series = version.release[:3] if version.release[:2] == (0, 0) else version.release[:2]
        if series not in seen:
            seen.add(series)
            yield version


def _has_name(wheel: LockedFile, wanted: str, resolver: Resolver) -> bool:
    path = wanted.replace(".", "/")
    parent, _, name = path.rpartition("/")
    with remote_wheel(resolver.url_of(wheel), wheel.filename, resolver.site) as archive:
        members = archive.namelist()
        if any(member.startswith((f"{path}/", f"{path}.")) for member in members):
            return True
        for module in {f"{parent}.py", f"{parent}/__init__.py"}.intersection(members):
            with archive.open(module) as stream:
                if mentions(stream.read(4 * MIB).decode(errors="replace"), name):
                    return True
    return False


def mentions(source: str, name: str) -> bool:
    """Return True if a module defines or imports a name, or lists it for a lazy import."""
    name = re.escape(name)
    defined = rf"^\s*(?:(?:async +)?def +{name}\(|class +{name}\b|{name} *[:=])"
    imported = rf"^\s*(?:from +\S+ +)?import +[^#\n]*(?<![\w.]){name} *(?:[,)#]|$)"
    listed = rf"""^\s*["']?{name}["']?,? *(?:#.*)?$|[\[,] *["']{name}["'] *[\],]"""
    return re.search(f"{defined}|{imported}|{listed}", source, re.MULTILINE) is not None
