"""Works out the framework, its release, the CUDA and the Python from a project's packages."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Framework
from imagebuild.model.cell import Cell, Targets
from imagebuild.model.dependencies import IndexRole
from imagebuild.model.errors import FailedError
from imagebuild.model.stack import NO_FRAMEWORK
from imagebuild.model.versions import minor_of
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.packages.listing import Listing
from imagebuild.projects.values import parse_time
from imagebuild.resolve import reconcile
from imagebuild.resolve.request import name_of
from imagebuild.scaffold import dating
from imagebuild.scaffold.dating import Cutoff
from imagebuild.scaffold.hints import CUDA_LABEL, Hints, framework_of
from imagebuild.scaffold.pythons import PythonChoice, choose_python
from imagebuild.scaffold.releases import ReleaseFinder
from imagebuild.scaffold.trials import Resolved, Trials, applying, system_of

_MAJOR = re.compile(r"(?:-cu|cuda-?)(1[1-3])(?:x|\b|_)")  # cupy-cuda12x, jax[cuda12]


@dataclass(frozen=True)
class Axes:
    """A cell for a project, and the reason for each of its axes."""

    cell: Cell
    reasons: dict[str, str]
    resolved: Resolved  # the packages, on that cell
    names_cuda: bool = False  # one of its packages does
    cutoff: Cutoff | None = None


@dataclass(frozen=True)
class AxesFinder:
    """Chooses from what the files state and, where they are silent, from what uv resolves."""

    trials: Trials
    targets: Targets
    hints: Hints = Hints()
    last_change: datetime | None = None

    def find(self, listing: Listing) -> Axes:
        """Return the axes. Raise FailedError if no release serves the targets."""
        trials = self.trials.of(listing)
        axes = self._axes(trials)
        waiting = dating.cutoffs(trials, axes.cell, self._held(listing, axes), self.last_change)
        for cutoff in waiting:  # which may grow
            with suppress(FailedError):
                dated = self._axes(trials.of(as_of(listing, cutoff)))
                if dated.resolved:
                    return replace(dated, cutoff=cutoff)
                if (later := dating.with_framework(trials, dated.cell, cutoff)) and len(
                    waiting
                ) < 4:
                    waiting.append(later)
        return axes

    def _held(self, listing: Listing, axes: Axes) -> str:
        """Return the framework's pin, if an old CUDA or a README holds it back as a pin does."""
        project = FRAMEWORKS[axes.cell.framework].project
        hint = self.hints.release
        if hint and hint.value in axes.reasons["framework"]:
            return hint.value
        if project and any("." in each for each in listing.cuda):
            return f"{project}=={axes.cell.version}"
        return ""

    def _axes(self, trials: Trials) -> Axes:
        python = choose_python(trials, self.hints.python)
        framework = _framework(trials, python)
        cuda, why_cuda = _stated_cuda(trials, framework, python)
        finder = ReleaseFinder(trials, framework, python, cuda, self.hints, self.targets)
        best, why = finder.find()
        cell = best.cell
        if best.errors:
            message = f"No release of {framework.title} that these packages take can work."
            raise FailedError(message, "Name other hardware, or change the pins.", best.errors)
        why_python = python.reason
        if cell.python != python.version:
            why_python = f"This release has no build for Python {python.version}."
        hint = self.hints.cuda
        if not cell.cuda.startswith(cuda):
            why_cuda = f"{why_cuda[:-1]}, which this release or the targets cannot use."
        elif hint and hint.value == cell.cuda and "." not in cuda:
            why_cuda = f"{hint.source} has it."
        elif not cuda and self.targets != Targets():
            why_cuda = "This release's build for it serves the targets."
        elif not cuda:
            why_cuda = "It is the CUDA of this release's usual build."
            if hint:
                why_cuda += f" {hint.source} has {hint.value}, which no package insists on."
        resolved = python.resolved
        is_as_resolved = str(resolved.versions.get(framework.project, "")) == cell.version
        if cell.python != python.version or not is_as_resolved:
            resolved = resolve_on(trials, cell)
        reasons = {"framework": why, "cuda": why_cuda, "python": why_python}
        return Axes(cell, reasons, resolved, names_cuda=bool(cuda))


def as_of(listing: Listing, cutoff: Cutoff | None) -> Listing:
    """Return a listing that is resolved as of a date, if there is one."""
    if cutoff is None:
        return listing
    return listing + Listing.steering(exclude_newer=[parse_time(cutoff.date)])


def resolve_on(trials: Trials, cell: Cell) -> Resolved:
    """Return what the packages come to on a cell, whose framework only its vendor may have."""
    framework = FRAMEWORKS[cell.framework]
    if not framework.project or not trials.has_release(framework.project, cell.version):
        return trials.resolve(cell.python)
    return trials.resolve(cell.python, framework, cell.version)


def _framework(trials: Trials, python: PythonChoice) -> Framework:
    """Return the framework that is asked for with a GPU, or by name, or by another package."""
    named = {each.name: each for each in applying(trials.lines, python.version)}

    def claim(name: str) -> tuple[bool, bool, int]:
        precedence = (framework_of(name) or FRAMEWORKS[NO_FRAMEWORK]).precedence
        extras = " ".join(named[name].extras) if name in named else ""
        is_own = name in named and precedence > 0
        return is_own and "cuda" in extras, is_own, precedence

    brought = [*python.resolved.versions, *map(name_of, trials.listing.dependencies.kept_lines)]
    if not python.resolved:
        brought += trials.brought_by(named, python.version)
        brought += [each.project for each in FRAMEWORKS.values() if {*each.companions} & {*named}]
    best = max(filter(framework_of, (*named, *brought)), key=claim, default="")
    return framework_of(best) or FRAMEWORKS[NO_FRAMEWORK]


def _stated_cuda(trials: Trials, framework: Framework, python: PythonChoice) -> tuple[str, str]:
    """Return the CUDA, or just its major, that the project names, and where it does."""
    steering = trials.listing.dependencies
    versions = python.resolved.versions
    lines = [str(each) for each in trials.stated(python.version)]
    named = sorted(trials.listing.cuda, key=lambda each: "." not in each)
    if named and "." in named[0]:
        return named[0], f"The environment names CUDA {named[0]}."
    labelled = [(name_of(line), line) for line in lines]
    labelled.sort(key=lambda pair: pair[0] != framework.project)
    system = system_of(python.version)
    indexes = [each for each in steering.indexes if system.holds(each.marker)]
    # One that the framework is named for says more than one that may serve it.
    indexes.sort(key=lambda each: each.role is not IndexRole.EXPLICIT)
    labelled += [("an index", index.url) for index in indexes]
    labelled += [(each.name or "a wheel", each.location) for each in steering.references]
    for owner, text in labelled:
        if match := CUDA_LABEL.search(text):
            major, minor = match.groups()
            return f"{major}.{minor}", f"The project takes {owner} for cu{major}{minor}."
    # A lock holds NVIDIA's wheels, and so does a second framework that outranks this one.
    present = filter(None, map(framework_of, versions))
    others = [each for each in present if each.precedence > framework.precedence]
    pins = reconcile.exact_pins(lines)
    held = {name: str(v) for name, v in versions.items() if others} | pins
    for name in held:
        if library_of(name) == "cuda-runtime":
            return minor_of(held[name]), f"The packages hold {name} at {held[name]}."
    candidates = list(lines)
    if not framework.project:
        candidates += versions
    for line in candidates:
        if match := _MAJOR.search(line):
            return match[1], f"The project has {line.partition(';')[0]}."
    if named:
        return named[0], f"The environment names CUDA {named[0]}."
    return "", ""
