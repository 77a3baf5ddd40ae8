"""Chooses the framework's release, and the CUDA of its build."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import product

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imagebuild.compat.advice import OPEN, advise
from imagebuild.compat.builds import releases
from imagebuild.compat.judge import Judgement
from imagebuild.frameworks.framework import Framework
from imagebuild.model.cell import Cell, Targets
from imagebuild.model.errors import InputError
from imagebuild.model.origins import PYPI
from imagebuild.model.stack import Platform
from imagebuild.model.versions import minor_of, numbers
from imagebuild.projects.packages.listing import Listing
from imagebuild.resolve import reconcile
from imagebuild.resolve.request import name_of
from imagebuild.scaffold.hints import Hints, framework_of
from imagebuild.scaffold.pythons import PythonChoice
from imagebuild.scaffold.trials import Trials

_USUAL_CUDA = 12  # it serves more drivers and more packages than any other major
_MOST_TRIED = 8  # releases of the framework
_STALE = timedelta(days=730)  # after which a Dockerfile's CUDA is no reason for an old release


@dataclass(frozen=True)
class ReleaseFinder:
    """Finds the best cell of one framework."""

    trials: Trials
    framework: Framework
    python: PythonChoice
    cuda: str  # a release or a major that the project insists on, if it does
    hints: Hints
    targets: Targets

    def find(self) -> tuple[Judgement, str]:
        """Return the best cell of a release that the packages take, and the reason for it."""
        project = self.framework.project
        if not project:
            return self._judged(""), "None of the packages is a framework."
        bounds = self._bounds
        if hinted := self._hinted_release():
            return hinted
        free = self._free
        known = list(reversed(releases(self.framework.name)))
        pinned = reconcile.exact_pins([f"x{bounds}"]).get("x") or str(free or "")
        unknown = [pinned] if pinned and Version(pinned) > Version(known[0]) else []
        allowed = []
        for release in (*unknown, *known):
            if bounds.contains(release) and Version(release) <= (free or Version(release)):
                allowed.append(release)
        why = f"The project asks for {project}{bounds}."
        if not allowed:
            near = numbers(pinned or re.sub(r"^\D*|,.*", "", str(bounds)))
            nearest = self._judged(_nearest_release(known, near))
            return nearest, f"{why[:-1]}, and this is the nearest release that an image can have."
        newest = {minor_of(version): version for version in reversed(allowed)}
        judged = sorted(map(self._judged, reversed(newest.values())), key=self._rank)
        if len(judged) == 1 and bounds:
            return judged[0], why
        working = [each for each in judged if not each.errors]
        for best in self._resolving(working):
            cuda = best.cell.cuda
            if best.cell.version == str(free) and best is not working[0]:
                return best, f"The newest releases of the packages need {project} {free}."
            return best, f"It is the newest release that the packages take, on CUDA {cuda}."
        return judged[0], why if bounds else f"The project has {project}."

    @cached_property
    def _bounds(self) -> SpecifierSet:
        stated = self.trials.stated(self.python.version)
        stated = [each for each in stated if framework_of(each.name) is self.framework]
        own = [each for each in stated if each.name == self.framework.project] or stated
        return SpecifierSet(",".join(reconcile.LOCAL.sub("", str(e.specifier)) for e in own))

    @property
    def _free(self) -> Version | None:
        """The release that uv takes if it is left alone."""
        return self.python.resolved.versions.get(self.framework.project)

    def _hinted_release(self) -> tuple[Judgement, str] | None:
        """Return the release that the README or the Dockerfile pins, if the packages take it."""
        hint = self.hints.release
        if not hint or name_of(hint.value) != self.framework.project:
            return None
        specifier = Requirement(hint.value).specifier
        if not re.search("==|<|~=", str(specifier)) or reconcile.exact_pins([f"x{self._bounds}"]):
            return None
        known = list(releases(self.framework.name))
        allowed = list(specifier.filter(known))
        why = f"{hint.source} has {hint.value}."
        if not allowed:
            allowed = [_nearest_release(known, numbers(re.sub(r"^\D*|,.*", "", str(specifier))))]
            why = f"{why[:-1]}, and this is the nearest release that an image can have."
        best = self._judged(allowed[-1])
        if best.errors or not self._bounds.contains(allowed[-1]):
            return None
        if not best.cell.cuda.startswith(self.cuda):
            return None
        resolves = self.trials.resolve(best.cell.python, self.framework, allowed[-1])
        if resolves or not self.python.resolved:
            return best, why
        return None

    def _resolving(self, judged: Sequence[Judgement]) -> Iterator[Judgement]:
        """Yield the cells that the packages resolve on: first one that holds none of them back."""
        free = self.python.resolved.versions
        own = {self.framework.project, *self.framework.companions}
        named = []
        for package in map(name_of, self.trials.lines):
            if package in free and package not in own and not framework_of(package):
                named.append(package)
        as_resolved = []
        for candidate in judged:
            has_cuda = candidate.cell.cuda.startswith(self.cuda)
            is_usual = has_cuda if self.cuda else _is_on_pypi(candidate)
            if candidate.cell.version == str(self._free) and is_usual:
                as_resolved.append(candidate)
        for each in judged[:_MOST_TRIED] if free else ():
            if each in as_resolved:
                yield each
            elif found := self.trials.resolve(each.cell.python, self.framework, each.cell.version):
                older = [
                    name for name in named if found.versions.get(name, free[name]) < free[name]
                ]
                if not as_resolved or not self._holds_back(each.cell, older):
                    yield each
                elif not self._has_hinted_cuda(each.cell):
                    yield as_resolved[0]
        yield from as_resolved

    def _holds_back(self, cell: Cell, names: Sequence[str]) -> bool:
        """Return True if this release rules out the newest of these packages.

        They may be older only because uv, in another order, has let another package be newer.
        """
        free = self.python.resolved.versions
        newest = self.trials.of(Listing(tuple(f"{name}=={free[name]}" for name in names)))
        return bool(names) and not newest.resolve(cell.python, self.framework, cell.version)

    def _judged(self, version: str) -> Judgement:
        """Return the best cell of a release. The Python, and then the CUDA, give way if need be."""
        python = self.python.version
        hint = self.hints.cuda
        if hint and hint.value.startswith(self.cuda):
            with suppress(InputError):  # a release of CUDA that there is not
                hinted = self._advised(version, hint.value, python)
                if _is_on_pypi(hinted) and not hinted.findings:
                    return hinted
        # Packages on PyPI are made for its build, so a warning is no reason to leave that.
        on_pypi = []
        for build in releases(self.framework.name).get(version, ()):
            if build.source == PYPI and build.platform is Platform.AMD64 and version:
                on_pypi.append(build.cuda)
        on_pypi.sort(key=lambda each: numbers(each)[0] != _USUAL_CUDA)
        cudas = [*on_pypi, OPEN] if version else [str(_USUAL_CUDA), OPEN]
        if self.cuda:
            cudas.insert(0, self.cuda)
        if "." not in self.cuda:  # a major alone is no reason to leave PyPI's build
            cudas[:0] = [each for each in on_pypi if self.cuda and each.startswith(self.cuda)]
        answers = (self._advised(version, c, p) for c, p in product(cudas, (python, OPEN)))
        first = next(answers)
        # A forward-compatibility driver is the last resort, unless the project names its CUDA.
        if first.errors or (first.forward_driver and not self.cuda):
            working = [each for each in (first, *answers) if not each.errors]
            return min(working, key=lambda each: bool(each.forward_driver), default=first)
        return first

    def _advised(self, version: str, cuda: str, python: str) -> Judgement:
        return advise(Cell(self.framework.name, version, cuda, python, targets=self.targets)).answer

    def _rank(self, judgement: Judgement) -> tuple[bool, ...]:
        cell = judgement.cell
        build = judgement.build
        return (
            bool(judgement.errors),
            not cell.cuda.startswith(self.cuda),
            judgement.forward_driver is not None,
            cell.python != self.python.version,
            not _is_on_pypi(judgement),
            bool(build and self.cuda and not build.cuda.startswith(self.cuda)),
            not self._has_hinted_cuda(cell),
            not self.cuda and numbers(cell.cuda)[0] != _USUAL_CUDA,
        )

    def _has_hinted_cuda(self, cell: Cell) -> bool:
        if not self.hints.cuda or self.hints.cuda.value != cell.cuda:
            return False
        dates = self.trials.release_dates(self.framework.project)
        released = dates.get(Version(cell.version), datetime.now(UTC))
        return released + _STALE > dates.get(self._free or Version("0"), released)


def _nearest_release(known: Sequence[str], wanted: tuple[int, ...]) -> str:
    """Return the next patch of the wanted minor, else the next minor's last, else the newest.

    The next patch comes first because JAX changes its interface between patch releases.
    """
    later = sorted((version for version in known if numbers(version) >= wanted), key=numbers)
    if not later:
        return max(known, key=numbers)
    patches = [version for version in later if minor_of(version) == minor_of(later[0])]
    if numbers(later[0])[:2] == wanted[:2]:
        return patches[0]
    return patches[-1]


def _is_on_pypi(judgement: Judgement) -> bool:
    return judgement.build is None or judgement.build.source == PYPI
