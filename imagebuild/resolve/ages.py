"""The rule on ages: an old package gets the dependencies of its own time.

Authors seldom cap their requirements, so a resolver may pair a package with one from years before
or after it. Such a pair installs, and fails at its first use. `build` applies the rule where an
import has failed. `lock` applies it where the axes make a package old, and reads no dates for that.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from packaging.version import Version

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.locked import LockedFile, LockedImage
from imagebuild.model.origins import PYPI
from imagebuild.model.report import ImportFault
from imagebuild.probe.nvidia import library_of
from imagebuild.resolve.lost_names import last_release_with, wanted_name
from imagebuild.resolve.request import Ceilings, Proposal, TargetSystem, name_of, with_dependencies
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.wheel_contents import WheelReader
from imagebuild.util.tasks import run_all

_AT_ONCE = 8
_LARGEST_MAJOR = 20  # a greater first number is a year, or counts every release
_MOST_MAJORS = 2  # a bound that is further behind was never kept up, and tells no time
_LAG = timedelta(days=14)  # with which what builds on a release follows it
# Where other packages refuse a release of the time, the next of these later times is taken.
_DELAYS = tuple(timedelta(days=days) for days in (0, 45, 90, 180, 360, 720))
_ALWAYS_NEWEST = ("certifi", "pip", "pytz", "tzdata")  # an old one has only older facts


@dataclass(frozen=True)
class Attempt:
    """Earlier releases that may mend a failed import."""

    title: str  # such as "the dependencies of gradio 4.44.1's own time (2024-09-30)"
    ceilings: Ceilings


@dataclass(frozen=True)
class OwnTimes:
    """Works out what to try when an import has failed in a locked image."""

    image: LockedImage
    system: TargetSystem
    project_times: Sequence[datetime]  # when its code last changed, and the file that failed
    resolver: Resolver

    def attempts(self, fault: ImportFault) -> list[Attempt]:
        """Return the times of those that had a part in a fault, the likeliest first."""
        names = dict.fromkeys((fault.package, *fault.through, fault.lacking))
        parties = [name for name in names if name in self._versions]
        if not parties:
            return []
        found = []
        dated = sorted((time, name) for name in parties if (time := self._released(name)))
        for time, name in dated:
            found.append(self._of_package(name, time, parties))
        for time in () if fault.package else self.project_times:
            title = f"the packages of the project's own time ({time:%Y-%m-%d})"
            found.append(Attempt(title, self._as_of(time, self._files)))
        found = self._with_lost_name(fault, found)
        # A package may be too new for the framework, though no line of that has run.
        if self._framework not in parties and (time := self._released(self._framework)):
            found.append(self._of_package(self._framework, time, [*parties, self._framework]))
        return [attempt for attempt in found if attempt.ceilings]

    def _with_lost_name(self, fault: ImportFault, attempts: list[Attempt]) -> list[Attempt]:
        """Put the last release that had the missing name before the times that are too late."""
        wanted = wanted_name(fault.error)
        name = fault.lacking
        if not (wanted and self._may_move(name)):
            return attempts
        last = last_release_with(wanted, self._files[name], self.system, self.resolver)
        if last is None:
            return attempts
        early = []
        late = []
        for attempt in attempts:
            if name in attempt.ceilings and attempt.ceilings[name][0] <= last:
                early.append(attempt)
            else:
                late.append(attempt)
        title = f"{name} {last}, the last release that has {wanted}"
        return [*early, Attempt(title, {name: (last,)}), *late]

    def _of_package(self, name: str, time: datetime, parties: Sequence[str]) -> Attempt:
        """Take what a package calls from its time and, if it is held back, what calls it too."""
        place = parties.index(name)
        ceilings: dict[str, tuple[Version, ...]] = {}
        if self._is_superseded(name):
            callers = with_dependencies(parties[:place], self._requirements)
            ceilings |= self._as_of(time + _LAG, callers - {name})
        if name != self._framework:
            called = with_dependencies(parties[place:], self._requirements)
            ceilings |= self._as_of(time, called - {name})
        release = f"{name} {self._versions[name]}"
        return Attempt(f"the packages of {release}'s own time ({time:%Y-%m-%d})", ceilings)

    def _as_of(self, time: datetime, names: Iterable[str]) -> dict[str, tuple[Version, ...]]:
        moving = sorted(filter(self._may_move, names))
        found = {}
        for name, dates in zip(moving, run_all(self._usable, moving, _AT_ONCE), strict=True):
            if ceilings := releases_as_of(time, dates, Version(self._versions[name])):
                found[name] = ceilings
        return found

    def _usable(self, name: str) -> dict[Version, datetime]:
        """Return the dates of the releases that come in the same form as the locked one."""
        dates = {}
        for version, time in self.resolver.release_dates(name).items():
            is_archive = not self._files[name].filename.endswith(".whl")
            if self.resolver.offers(name, version, self.system, or_archive=is_archive):
                dates[version] = time
        return dates

    def _requirements(self, name: str) -> set[str]:
        """Return what a package requires. The GPU stack's own needs do not count."""
        file = self._files.get(name)
        if file is None or name == self._framework or library_of(name):
            return set()
        if file.filename.endswith(".whl"):
            return {*self._reader.listing(file).bounds}
        lines = self.resolver.metadata(file).requires or ()
        return {name_of(each.name) for each in self.system.needed(lines)}

    def _may_move(self, name: str) -> bool:
        """Return False for the GPU stack, what is made for it, and what PyPI does not serve."""
        file = self._files.get(name)
        if file is None or file.source != PYPI:
            return False
        if name in (self._framework, *_ALWAYS_NEWEST) or library_of(name):
            return False
        is_wheel = file.filename.endswith(".whl")
        return not (is_wheel and self._framework in self._reader.listing(file).pinned)

    def _released(self, name: str) -> datetime | None:
        file = self._files.get(name)
        if file is None or (file.source != PYPI and name != self._framework):
            return None
        return self.resolver.release_dates(name).get(Version(Version(file.version).public))

    def _is_superseded(self, name: str) -> bool:
        finals = [each for each in self.resolver.releases(name) if not each.is_prerelease]
        return any(each > Version(self._versions[name]) for each in finals)

    @property
    def _framework(self) -> str:
        return FRAMEWORKS[self.image.stack.framework].project

    @cached_property
    def _reader(self) -> WheelReader:
        return WheelReader(self.resolver, self.system)

    @cached_property
    def _files(self) -> dict[str, LockedFile]:
        files = {wheel.name: wheel for wheel in self.image.wheels}
        for source in self.image.sources:
            if source.archive and source.archive.source == PYPI:
                files[source.package.name] = source.archive
        return files

    @cached_property
    def _versions(self) -> dict[str, str]:
        return installed_versions(self.image)


def releases_as_of(
    time: datetime, dates: Mapping[Version, datetime], locked: Version
) -> tuple[Version, ...]:
    """Return the newest release at a time, and then at later ones, until it is the locked one.

    The oldest release stands in for a time before any.
    """
    finals = [version for version in dates if not version.is_prerelease]
    ceilings = []
    for delay in _DELAYS:
        known = [version for version in finals if dates[version] <= time + delay]
        newest = max(known, default=min(finals, default=locked))
        if newest < locked and newest not in ceilings:
            ceilings.append(newest)
    return tuple(ceilings)


def could_mend(fault: ImportFault, before: LockedImage, after: LockedImage) -> bool:
    """Return True if another image has the same GPU stack, and differs where the fault lies."""
    old = installed_versions(before)
    new = installed_versions(after)
    changed = {name for name in {*old, *new} if old.get(name) != new.get(name)}
    if before.stack != after.stack or any(map(library_of, changed)):
        return False
    if changed & {fault.package, *fault.through, fault.lacking}:
        return True
    if fault.missing:  # earlier releases may bring it along
        return bool(fault.package or fault.through) and bool(new.keys() - old.keys())
    return not fault.lacking and bool(changed)


def installed_versions(image: LockedImage) -> dict[str, str]:
    """Return the version of each Python package in an image."""
    versions = {wheel.name: wheel.version for wheel in image.wheels}
    return versions | {source.package.name: source.version for source in image.sources}


def declared_majors(
    held: LockedFile, bounds: Mapping[str, str], free: Collection[LockedFile]
) -> Iterator[Proposal]:
    """Propose, for what an old package requires, the majors that its own lower bounds name."""
    for wheel in free:
        lowest = re.fullmatch(r">=?(\d+)[^<]*", bounds.get(wheel.name, ""))
        major = Version(wheel.version).major
        if not lowest or wheel.name == "numpy" or major > _LARGEST_MAJOR:
            continue
        if 0 < major - int(lowest[1]) <= _MOST_MAJORS:
            reason = f"{held.name} {held.version} was made with {wheel.name} {lowest[1]} in mind."
            yield Proposal(wheel.name, f"<{int(lowest[1]) + 1}", reason)
