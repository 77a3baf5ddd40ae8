"""Finds the time at which an old project worked.

What such a project leaves open has moved on since, and no longer works with what it pins.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.cell import Cell
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.resolve import reconcile
from imagebuild.scaffold.trials import Trials, applying
from imagebuild.util.tasks import run_all

_GRACE = timedelta(days=180)  # for which a project is taken to have worked with new releases
_SHORT_GRACE = timedelta(days=14)  # a commit may name a release that is still to come
_OLD = 2 * _GRACE
_FEW_PINS = 3
_AT_ONCE = 8
_OLD_PINS = "The pins are old, and later releases of the other packages may not work with them."
_OLD_CODE = "The code was last changed just before then, and later releases may not work with it."
_OLD_FRAMEWORK = "The project is older, but no image has a framework from before then."


@dataclass(frozen=True)
class Cutoff:
    """A date to resolve as of, and the reason for it."""

    date: str
    reason: str


def cutoffs(trials: Trials, cell: Cell, held: str, last_change: datetime | None) -> list[Cutoff]:
    """Return the dates to try, in order, or none for a project of today.

    `held` is a requirement of the framework, if something other than a pin holds that back.
    """
    steering = trials.listing.dependencies
    if trials.is_offline or steering.kept or steering.exclude_newer:
        return []
    times = {}
    if pinned := _time_of_pins(trials, cell, held):
        times[pinned + _GRACE] = _OLD_PINS
    if last_change and last_change + _OLD < datetime.now(UTC):
        times[last_change + _SHORT_GRACE] = _OLD_CODE
    return [Cutoff(f"{time:%Y-%m-%d}", times[time]) for time in sorted(times)]


def with_framework(trials: Trials, cell: Cell, cutoff: Cutoff) -> Cutoff | None:
    """Return the date at which the cell's framework came out, if that is after a cutoff."""
    project = FRAMEWORKS[cell.framework].project
    released = trials.release_dates(project).get(Version(cell.version)) if project else None
    if released and f"{released:%Y-%m-%d}" > cutoff.date:
        return Cutoff(f"{released:%Y-%m-%d}", _OLD_FRAMEWORK)
    return None


def _time_of_pins(trials: Trials, cell: Cell, held_framework: str) -> datetime | None:
    """Return when the newest of a project's bounds was new, if that is long ago."""
    lines = [reconcile.LOCAL.sub("", str(each)) for each in applying(trials.lines, cell.python)]
    lines += [parse_spec(each).requirement for each in trials.listing.dependencies.environment]
    if held_framework:
        lines.append(held_framework)
    bounded = [each for each in map(Requirement, lines) if each.specifier]
    dates = run_all(lambda each: trials.release_dates(each.name), bounded, _AT_ONCE)
    times = []
    held = set()
    for requirement, known in zip(bounded, dates, strict=True):
        if allowed := sorted(requirement.specifier.filter(known)):
            if allowed[-1] < max(SpecifierSet().filter(known)):
                held.add(requirement.name)
                times.append(known[allowed[-1]])
            else:
                times.append(known[allowed[0]])
    is_pinned = FRAMEWORKS[cell.framework].project in held or len(held) >= _FEW_PINS
    if is_pinned and max(times) + _OLD < datetime.now(UTC):
        return max(times)
    return None
