"""Chooses the Python for a project's packages."""

from dataclasses import dataclass
from datetime import datetime

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from imagebuild.model.versions import numbers
from imagebuild.scaffold.hints import Hint
from imagebuild.scaffold.trials import Resolved, Trials

# The most packages have wheels for the first.
_PYTHONS = ("3.12", "3.11", "3.10", "3.13", "3.9", "3.14", "3.8", "3.15")
_OLDEST = "3.8"
_MOST_TRIED = 4
_YEAR_OF_3_0 = 2011  # if there had always been one release each October, as since 3.8


@dataclass(frozen=True)
class PythonChoice:
    """A Python, the reason for it, and what the packages resolve to on it."""

    version: str
    reason: str
    resolved: Resolved


def choose_python(trials: Trials, hint: Hint | None) -> PythonChoice:
    """Return the Python that the project allows, and that its pins have wheels for."""
    stated = [each for each in trials.listing.python if each]
    candidates, why = _candidates(
        stated, min(trials.listing.dependencies.exclude_newer, default="")
    )
    if hint and (hint.value in candidates or not stated):
        hinted = hint.value if hint.value in _PYTHONS else _OLDEST
        if hinted != hint.value:
            why = f"{hint.source} has Python {hint.value}, and this is the nearest for an image."
        elif len(candidates) > 1 or not stated:
            why = f"{hint.source} has it."
        candidates.sort(key=lambda each: abs(numbers(each)[1] - numbers(hinted)[1]))
    lacking = {python: trials.without_wheels(python) for python in candidates}
    ordered = sorted(lacking, key=lambda python: len(lacking[python]))
    python = next((each for each in ordered[:_MOST_TRIED] if trials.resolve(each)), ordered[0])
    usual = candidates[0]
    if names := sorted(lacking[usual] - lacking[python]):
        why = f"The pins of {', '.join(names[:3])} have no wheels for Python {usual}."
    elif python != usual:
        why = f"The packages cannot be resolved for Python {usual}."
    return PythonChoice(python, " ".join(why.split()), trials.resolve(python))


def _candidates(stated: list[str], date: str) -> tuple[list[str], str]:
    """Return the Pythons to try, in order, and the reason for the first."""
    allowed = []
    for candidate in _PYTHONS:
        if all(_allows(each, candidate) for each in stated):
            allowed.append(candidate)
    why = "The most packages have wheels for it."
    asked = f"The project asks for Python {' and '.join(dict.fromkeys(stated))}"
    if not allowed:
        is_older = any(_allows(each, "3.6") or _allows(each, "3.7") for each in stated)
        ordered = sorted(_PYTHONS, key=numbers) if is_older else list(_PYTHONS)
        return ordered, f"{asked}, which no image can have."
    if len(allowed) == 1:
        return allowed, f"{asked}."
    if stated:
        why = f"{asked}, and the most packages have wheels for this one."
    if date:
        # Most packages have wheels for a Python about a year after its release.
        moment = datetime.fromisoformat(date)
        newest = moment.year - _YEAR_OF_3_0 - (1 if moment.month >= 10 else 2)
        of_its_time = sorted(allowed, key=lambda each: max(numbers(each)[1] - newest, 0))
        if of_its_time[0] != allowed[0]:
            return of_its_time, "It is a Python of the packages' time."
    return allowed, why


def _allows(specifier: str, python: str) -> bool:
    """Return True if some patch release of this Python is within a specifier."""
    try:
        return any(SpecifierSet(specifier).filter(f"{python}.{patch}" for patch in range(30)))
    except InvalidSpecifier:
        return True
