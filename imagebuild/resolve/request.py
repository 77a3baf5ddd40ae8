"""One question for the resolver, and the system that its answer must suit."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from packaging import tags
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from imagebuild.compat.bases import describe_base
from imagebuild.model.cell import Cell
from imagebuild.model.dependencies import PackageIndex
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import PYPI
from imagebuild.model.stack import Platform
from imagebuild.model.versions import numbers
from imagebuild.probe.nvidia import library_of

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
OLDEST_GLIBC_MINOR = 17  # an older base is resolved for this one
_KNOWN_TO_UV = (OLDEST_GLIBC_MINOR, 28, *range(31, 41))  # minor versions of glibc 2
Resolution = dict[str, LockedFile]  # by name
# By name, the highest release to take, and then higher ones in case other packages refuse that.
Ceilings = Mapping[str, tuple[Version, ...]]


@dataclass(frozen=True)
class TargetSystem:
    """The Python, glibc and platform that wheels must suit."""

    python: str
    glibc: str
    platform: Platform

    @classmethod
    def of(cls, cell: Cell, python: str) -> Self:
        """Return a cell's base and platform, with a release of Python."""
        return cls(python, describe_base(cell.system_base).glibc, cell.platform)

    @property
    def uv_platform(self) -> str:
        """The platform as uv spells it, such as `x86_64-manylinux_2_36`."""
        return f"{self.platform.machine}-manylinux_2_{self._glibc_minor}"

    def needs(self, requirement: Requirement, extras: Iterable[str] = ()) -> bool:
        """Return True if the requirement has no marker, or one that holds on this system."""
        marker = requirement.marker
        environment = self.platform.markers(self.python)
        try:
            return not marker or any(
                marker.evaluate(environment | {"extra": e}) for e in ("", *extras)
            )
        except (ValueError, KeyError):  # a comparison with no meaning: the resolver has a rule
            return True

    def holds(self, marker: str) -> bool:
        """Return True for an empty marker, and for one that holds on this system."""
        return not marker or self.needs(Requirement(f"x; {marker}"))

    def needed(self, lines: Iterable[str], extras: Collection[str] = ()) -> list[Requirement]:
        """Return those of a package's requirements that hold on this system."""
        found = []
        for line in lines:
            try:
                requirement = Requirement(line)
            except InvalidRequirement:  # uv mends old spellings, such as `>=1.9.*`
                requirement = Requirement(name_of(line))
            if self.needs(requirement, extras):
                found.append(requirement)
        return found

    def takes(self, requires_python: str | None) -> bool:
        """Return True unless a package's `Requires-Python` rules this system out."""
        try:
            return SpecifierSet(requires_python or "").contains(self.python)
        except InvalidSpecifier:
            return True

    def best_wheel(self, filenames: Iterable[str]) -> str | None:
        """Return the wheel that pip would install on this system, or None if none fits."""
        ranked = []
        for filename in filenames:
            try:
                _, _, build, offered = parse_wheel_filename(filename)
            except InvalidWheelFilename:
                continue
            if ranks := [self._ranks[tag] for tag in offered if tag in self._ranks]:
                ranked.append((-min(ranks), build, filename))
        if not ranked:
            return None
        return max(ranked)[-1]

    @property
    def _glibc_minor(self) -> int:
        minor = numbers(self.glibc)[1]
        return max((known for known in _KNOWN_TO_UV if known <= minor), default=OLDEST_GLIBC_MINOR)

    @cached_property
    def _ranks(self) -> dict[tags.Tag, int]:
        systems = []
        for minor in range(self._glibc_minor, 4, -1):
            systems.append(f"manylinux_2_{minor}")
            if minor in _OLD_NAMES:
                systems.append(_OLD_NAMES[minor])
        platforms = [f"{system}_{self.platform.machine}" for system in (*systems, "linux")]
        version = numbers(self.python)[:2]
        interpreter = f"cp{version[0]}{version[1]}"
        abi = interpreter
        if version < (3, 8):
            abi += "m"
        supported = [
            *tags.cpython_tags(version, [abi], platforms),
            *tags.compatible_tags(version, interpreter, platforms),
        ]
        return {tag: rank for rank, tag in enumerate(supported)}


@dataclass(frozen=True)
class ResolveRequest:
    """All that uv is told for one resolution."""

    system: TargetSystem
    requirements: tuple[str, ...]
    constraints: tuple[str, ...] = ()  # hold if the package is needed at all
    overrides: tuple[str, ...] = ()  # replace whatever other packages declare
    excluded: tuple[str, ...] = ()  # names that something else provides
    preferred: tuple[tuple[str, str], ...] = ()  # names and versions, taken wherever they fit
    vendor: str = PYPI  # the one index that serves the names in `from_vendor`
    from_vendor: tuple[str, ...] = ()
    only_wheels: tuple[str, ...] = ()  # the framework's own packages
    never_compiled: tuple[str, ...] = ()  # other names that must come as wheels
    # Packages to take as source archives, and what each version is known to require. Stating this
    # keeps uv from running their code to find out.
    archives: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)

    always_compiled: tuple[str, ...] = ()  # those of `archives` that stay so, wheels or not
    placed: Mapping[str, PackageIndex] = field(default_factory=dict)  # by the package's name
    other_indexes: tuple[PackageIndex, ...] = ()  # these may serve packages that are not placed
    # uv heeds a package's index only if it is asked for by name. These are, for that reason alone.
    reached: tuple[str, ...] = ()
    declined: tuple[tuple[str, str], ...] = ()  # a package, and a source whose releases do not fit
    gaps: tuple[str, ...] = ()  # requirements that a package must not meet
    compiles: bool = True  # whether any source archive may be taken
    direct: Mapping[str, LockedFile] = field(default_factory=dict)  # wheels named by their address
    hashes: Mapping[str, Collection[str]] = field(
        default_factory=dict
    )  # the files allowed, by name
    exclude_newer: str = ""
    exempt_from_cutoff: tuple[str, ...] = ()  # packages to which that date does not apply

    def source_of(self, name: str) -> tuple[str, str]:
        """Return the index that a package must come from, and its address if the user gave one."""
        if index := self.placed.get(name):
            return index.source, index.url
        return self.vendor if name in self.from_vendor else PYPI, ""

    @property
    def elsewhere(self) -> list[str]:
        """The packages that must come from another index than PyPI."""
        return [*self.from_vendor, *(name for name, index in self.placed.items() if index.url)]

    def may_compile(self, name: str) -> bool:
        """Return True if a package may come as a source archive."""
        wheels = (*self.only_wheels, *self.never_compiled, *self.direct, *self.excluded)
        return self.compiles and not library_of(name) and name not in wheels

    def adding(self, **lists: Iterable[Any]) -> Self:
        """Return the request with more entries in some of its lists."""
        longer: dict[str, Any] = {key: (*getattr(self, key), *more) for key, more in lists.items()}
        return replace(self, **longer)

    def with_archives(self, names: Iterable[str]) -> Self:
        """Return the request with these packages taken as source archives too."""
        return replace(self, archives={**{name: {} for name in names}, **self.archives})


@dataclass(frozen=True)
class Answer:
    """The files that uv chose, and what it would have liked."""

    files: Resolution
    first_choices: Mapping[str, Version]  # the version that it tried first, of every package met
    urls: Mapping[LockedFile, str]
    unknown_extras: tuple[tuple[str, str], ...] = ()  # a package, and an extra that it lacks


@dataclass(frozen=True)
class Proposal:
    """Other releases of a package that are worth trying."""

    name: str
    bounds: str
    reason: str
    is_upgrade: bool = False

    @property
    def constraint(self) -> str:
        """The proposal as the resolver takes it."""
        return self.name + self.bounds


@dataclass
class UnsolvableError(Exception):
    """No set of packages satisfies a request. The caller adds the remedy."""

    explanation: str
    without_wheels: tuple[str, ...] = ()  # a source archive of these might have served
    first_choices: Mapping[str, Version] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.explanation


def name_of(requirement: str) -> str:
    """Return the normalised name of a requirement's package."""
    return canonicalize_name(re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0])


def by_name(resolution: Resolution) -> tuple[LockedFile, ...]:
    """Return the files, sorted by name."""
    return tuple(resolution[name] for name in sorted(resolution))


def with_dependencies(
    names: Iterable[str], requirements_of: Callable[[str], Iterable[str]]
) -> set[str]:
    """Return these packages, what they require, and what that requires in turn."""
    found = set(names)
    waiting = list(found)
    while waiting:
        new = set(requirements_of(waiting.pop())) - found
        found |= new
        waiting += new
    return found
