"""Finds releases that satisfy every declared range, and still belong to another time.

Authors seldom cap their requirements, so a resolver may pair a package with one from years before
or after it. Such a pair installs, and fails at its first use.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from packaging.version import Version

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Framework
from imagebuild.model.cell import Cell
from imagebuild.model.locked import LockedFile
from imagebuild.model.origins import PYPI
from imagebuild.model.versions import numbers, starts_with
from imagebuild.probe.binaries import symbols_from
from imagebuild.probe.frameworks import framework_probe
from imagebuild.resolve.request import Resolution, ResolveRequest, UnsolvableError
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.wheel_contents import WheelReader

_LEAD = timedelta(days=2)  # an extension may come out a little before its framework
_LARGEST_MAJOR = 20  # a greater first number is a year, or counts every release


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


@dataclass(frozen=True)
class Choices:
    """The wheels that a resolution added to a cell's stack."""

    cell: Cell
    request: ResolveRequest
    wheels: Sequence[LockedFile]
    resolver: Resolver
    reader: WheelReader

    def proposals(self, first: Mapping[str, Version], named: Collection[str]) -> Iterator[Proposal]:
        """Yield proposals for the packages that no lock holds. `first` is what uv tried first."""
        pins = self.request.preferred
        free = [w for w in self.wheels if w.source == PYPI and (w.name, w.version) not in pins]
        for wheel in free:
            newest = first.get(wheel.name)
            if newest and self._is_held_back(wheel, newest):
                reason = f"{wheel.name} {wheel.version} is old, and only lets others be newer."
                yield Proposal(wheel.name, f">={newest}", reason, is_upgrade=True)
        yield from self._later_majors({w.name: w for w in free if w.name not in named})
        yield from filter(None, map(self._propose_older_extension, free))

    def reject_outdated_fallbacks(
        self, chosen: Resolution, first: Mapping[str, Version], named: Collection[str]
    ) -> None:
        """Raise UnsolvableError if a package fits only because it is too old to name a release.

        That is so if its newest release pins another release of the framework, and the chosen one
        came out before this one did.
        """
        project = self._framework.project
        for name in sorted(chosen.keys() & named & first.keys()):
            file = chosen[name]
            newest = first[file.name]
            if not project or file.source != PYPI or newest <= Version(file.version):
                continue
            if file in self.wheels and self.reader.listing(file).caps(project):
                continue
            wheel = self.resolver.wheel_of(file.name, newest, self.request.system)
            bounds = self.reader.listing(wheel).bounds if wheel else {}
            needed = re.match(r"==([\w.]+)", bounds.get(project, ""))
            if (
                needed
                and not starts_with(self.cell.version, needed[1].rstrip("."))
                and self._is_earlier(file)
            ):
                raise UnsolvableError(
                    f"No release of {file.name} is made for {project} {self.cell.version}. The"
                    f" newest, {newest}, needs {project}=={needed[1]}."
                )

    @property
    def _framework(self) -> Framework:
        return FRAMEWORKS[self.cell.framework]

    def _is_held_back(self, wheel: LockedFile, newest: Version) -> bool:
        """Return True if a later release suits this system, and no other package refuses it."""
        return (
            newest > Version(wheel.version)
            and not any(self.reader.listing(each).caps(wheel.name) for each in self.wheels)
            and self.resolver.wheel_of(wheel.name, newest, self.request.system) is not None
        )

    def _is_earlier(self, file: LockedFile) -> bool:
        """Return True unless a release is known to be no older than this minor of the framework."""
        dates = self.resolver.release_dates
        minor = numbers(self.cell.version)[:2]
        starts = [at for v, at in dates(self._framework.project).items() if v.release[:2] == minor]
        own = dates(file.name).get(Version(file.version))
        return not (own and starts and own + _LEAD >= min(starts))

    def _propose_older_extension(self, wheel: LockedFile) -> Proposal | None:
        """Propose a release of the framework's own time for an extension from after it.

        A framework's C++ classes change between its minors, though their symbols may not. So an
        extension that takes such symbols, and names no release, is for the newest of its day.
        """
        framework = self._framework
        dates = self.resolver.release_dates
        listing = self.reader.listing(wheel)
        if not framework_probe(framework.name).SYMBOLS or listing.caps(framework.project):
            return None
        libraries = self.reader.libraries(wheel)
        symbols = []
        for library in libraries:
            symbols += symbols_from(framework.name, library)
        if not any(symbol.startswith("_Z") for symbol in symbols):
            return None
        own_time = releases_of_same_period(
            dates(wheel.name), dates(framework.project), self.cell.version
        )
        if not own_time or Version(wheel.version) <= max(own_time):
            return None
        reason = f"{wheel.name} {wheel.version} is from the time of a later {framework.title}."
        return Proposal(wheel.name, f">={min(own_time)},<={max(own_time)}", reason)

    def _later_majors(self, free: Mapping[str, LockedFile]) -> Iterator[Proposal]:
        """Propose the majors of its day for what a package that pins the framework requires.

        The axes hold such a package at an old release, while all that it needs moves on.
        """
        dates = self.resolver.release_dates
        for held in self.wheels:
            if held.source != PYPI:
                continue
            listing = self.reader.listing(held)
            if self._framework.project not in listing.pinned:
                continue
            for name in sorted(listing.bounds.keys() & free.keys() - {"numpy"}):
                lowest = re.match(r">=?(\d+)", listing.bounds[name])
                major = _major(free[name])
                if not lowest or not int(lowest[1]) < major <= _LARGEST_MAJOR:
                    continue
                made = dates(held.name).get(Version(held.version))
                known = [v for v, at in dates(name).items() if made and at <= made]
                then = max((v.major for v in known if not v.is_prerelease), default=major)
                if then < major:
                    reason = f"{name} {major} came out after {held.name} {held.version}."
                    yield Proposal(name, f"<{then + 1}", reason)


def _major(file: LockedFile) -> int:
    return Version(file.version).major


def releases_of_same_period(
    package: Mapping[Version, datetime], framework: Mapping[Version, datetime], release: str
) -> list[Version]:
    """Return the package's releases from the time when this minor was the framework's newest."""
    minor = numbers(release)[:2]
    start = min((at for v, at in framework.items() if v.release[:2] == minor), default=None)
    later = [at for v, at in framework.items() if v.release[:2] > minor and not v.is_prerelease]
    if start is None or not later:
        return []
    return [version for version, at in package.items() if start <= at + _LEAD < min(later)]
