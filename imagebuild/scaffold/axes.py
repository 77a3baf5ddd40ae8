"""Works out the framework, its release, the CUDA and the Python from a project's packages."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import product
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from imagebuild.compat.advice import OPEN, advise
from imagebuild.compat.bases import describe_base
from imagebuild.compat.builds import releases
from imagebuild.compat.judge import Judgement
from imagebuild.frameworks import FRAMEWORKS, find_framework
from imagebuild.frameworks.framework import Framework
from imagebuild.model.cell import Cell, Targets
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.dependencies import IndexRole, Pin, ReferenceKind
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.origins import PYPI
from imagebuild.model.stack import NO_FRAMEWORK, Platform
from imagebuild.model.versions import minor_of, numbers
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.projects.packages.listing import Listing
from imagebuild.projects.values import parse_time
from imagebuild.resolve import reconcile
from imagebuild.resolve.request import ResolveRequest, TargetSystem, UnsolvableError, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.source_metadata import folder_files, read_source_metadata
from imagebuild.util.tasks import run_all

# The most packages have wheels for the first.
_PYTHONS = ("3.12", "3.11", "3.10", "3.13", "3.9", "3.14", "3.8", "3.15")
_USUAL_CUDA = 12  # it serves more drivers and more packages than any other major
_MOST_TRIED = 8  # releases of the framework
_AT_ONCE = 8
_GRACE = timedelta(days=180)  # for which a project is taken to have worked with new releases
_FEW_PINS = 3
_LABEL = re.compile(r"(?:[+/.]|%2[Bb])cu(1\d)(\d)(?!\d)")  # +cu126, /whl/cu126
_MAJOR = re.compile(r"(?:-cu|cuda-?)(1[1-3])(?:x|\b|_)")  # cupy-cuda12x, jax[cuda12]
_Versions = dict[str, Version]


@dataclass(frozen=True)
class Axes:
    """A cell for a project, and the reason for each of its axes."""

    cell: Cell
    reasons: dict[str, str]
    resolves: bool  # whether uv found the packages to agree
    exclude_newer: str = ""  # a date to resolve as of


@dataclass(frozen=True)
class AxesFinder:
    """Chooses from what the files state and, where they are silent, from what uv resolves."""

    listing: Listing
    targets: Targets
    folder: Path
    resolver: Resolver
    _offline: set[str] = field(default_factory=set)  # why, once the index has failed

    def find(self) -> Axes:
        """Return the axes. Raise FailedError if no release serves the targets."""
        axes = self._axes()
        with suppress(FailedError, NetworkError):
            if date := self._own_time(axes.cell):
                listing = self.listing + Listing.steering(exclude_newer=[parse_time(date)])
                dated = replace(self, listing=listing)._axes()
                if dated.resolves:
                    return replace(dated, exclude_newer=date)
        return axes

    def _own_time(self, cell: Cell) -> str:
        """Return a date soon after the project's pins were new, if that is long ago.

        What such a project leaves open has moved on since, and no longer works with what it pins.
        """
        steering = self.listing.dependencies
        project = FRAMEWORKS[cell.framework].project
        if self._offline or steering.kept or steering.exclude_newer:
            return ""
        lines = [reconcile.LOCAL.sub("", str(r)) for r in self._applying(self._lines, cell.python)]
        lines += [
            spec.requirement for spec in map(parse_spec, steering.environment) if spec.specifier
        ]
        if project and self.listing.cuda:  # an old CUDA holds the framework back as a pin does
            lines.append(f"{project}=={cell.version}")
        bounded = [each for each in map(Requirement, lines) if each.specifier]
        dates = run_all(lambda r: self.resolver.release_dates(name_of(r.name)), bounded, _AT_ONCE)
        times = []
        held = set()
        for requirement, known in zip(bounded, dates, strict=True):
            if allowed := sorted(requirement.specifier.filter(known)):
                is_held = allowed[-1] < max(SpecifierSet().filter(known))
                times.append(known[allowed[-1 if is_held else 0]])
                held |= {requirement.name} if is_held else set()
        is_old = times and max(times) + 2 * _GRACE < datetime.now(UTC)
        is_pinned = project in held or len(held) >= _FEW_PINS
        if is_old and is_pinned:
            return f"{max(times) + _GRACE:%Y-%m-%d}"
        return ""

    def _axes(self) -> Axes:
        python, versions, why_python = self._python()
        framework = self._framework(python, versions)
        cuda, why_cuda = self._cuda(framework, python, versions)
        best, why = self._release(framework, cuda, python, versions)
        cell = best.cell
        if best.errors:
            message = f"No release of {framework.title} that these packages take can work."
            raise FailedError(message, "Name other hardware, or change the pins.", best.errors)
        if cell.python != python:
            why_python = f"This release has no build for Python {python}."
            versions = self._resolve(cell.python)
        if not cuda:
            why_cuda = "It is the CUDA of this release's usual build."
            if self.targets != Targets():
                why_cuda = "This release's build for it serves the targets."
        elif not cell.cuda.startswith(cuda):
            why_cuda = f"{why_cuda[:-1]}, which this release or the targets cannot use."
        return Axes(
            cell, {"framework": why, "cuda": why_cuda, "python": why_python}, bool(versions)
        )

    @cached_property
    def _lines(self) -> list[str]:
        """The requirements by name, with those of folders and of a conda environment."""
        steering = self.listing.dependencies
        lines = list(self.listing.requirements)
        for reference in steering.references:
            if reference.kind is ReferenceKind.FOLDER:
                with suppress(ValueError):
                    metadata = read_source_metadata(folder_files(self.folder / reference.location))
                    lines += metadata.requires or ()
            elif reference.kind is ReferenceKind.WHEEL and _framework_of(reference.name):
                version = reference.location.rpartition("/")[2].split("-")[1]
                lines.append(f"{reference.name}=={version.replace('%2B', '+').replace('%2b', '+')}")
        specs = map(parse_spec, steering.environment)
        return lines + [spec.requirement for spec in specs if _framework_of(spec.name)]

    def _applying(self, lines: Iterable[str], python: str) -> list[Requirement]:
        return list(filter(_system(python).needs, map(Requirement, lines)))

    def _python(self) -> tuple[str, _Versions, str]:
        """Return the Python, what the packages resolve to on it, and the reason for it."""
        stated = [each for each in self.listing.python if each]
        allowed = []
        for candidate in _PYTHONS:
            if all(_allows(s, candidate) for s in stated):
                allowed.append(candidate)
        lacking = {python: self._without_wheels(python) for python in allowed or _PYTHONS}
        ordered = sorted(lacking, key=lambda python: len(lacking[python]))
        resolved = ((python, self._resolve(python)) for python in ordered[:4])
        python, versions = next((each for each in resolved if each[1]), (ordered[0], {}))
        usual = next(iter(lacking))
        if python != usual and (names := sorted(lacking[usual] - lacking[python])):
            why = f"The pins of {', '.join(names[:3])} have no wheels for Python {usual}."
        elif python != usual:
            why = f"The packages cannot be resolved for Python {usual}."
        elif stated:
            why = f"The project asks for Python {' and '.join(stated)}"
            several = ", and the most packages have wheels for this one" if len(allowed) > 1 else ""
            why += f"{several}." if allowed else ", which no image can have."
        else:
            why = "The most packages have wheels for it."
        return python, versions, " ".join(why.split())

    def _without_wheels(self, python: str) -> set[str]:
        """Return the packages whose allowed releases have wheels, and none for this Python."""
        system = _system(python)

        def lacks(requirement: Requirement) -> bool:
            specifier = SpecifierSet(reconcile.LOCAL.sub("", str(requirement.specifier)))
            found = self.resolver.releases(name_of(requirement.name))
            files = []
            for version in specifier.filter(found):
                for link in found[version]:
                    files.append(link.filename)
            return any("linux" in each for each in files) and not system.best_wheel(files)

        lines = self._applying([*self._lines, *self.listing.dependencies.kept_lines], python)
        bounded = [each for each in lines if re.search("==|<|~=", str(each.specifier))]
        try:
            found = run_all(lacks, () if self._offline else bounded, _AT_ONCE)
        except NetworkError as error:
            self._go_offline(error)
            return set()
        return {each.name for each, is_lacking in zip(bounded, found, strict=False) if is_lacking}

    def _resolve(self, python: str, *more: str) -> _Versions:
        """Return the versions that uv would choose, or nothing. What PyPI lacks is left out."""
        steering = self.listing.dependencies
        own = {*(r.name for r in steering.references), *steering.excluded}
        for index in steering.indexes:
            own.update(filter(self._is_foreign, index.packages))
        for pin in steering.kept:
            is_elsewhere = not (pin.index and reconcile.is_pypi(pin.index))
            if pin.reference or (is_elsewhere and not self._has_release(pin)):
                own.add(pin.name)
        lines = [reconcile.LOCAL.sub("", str(each)) for each in self._applying(self._lines, python)]
        kept = reconcile.exact_pins(map(str, self._applying(steering.kept_lines, python)))
        request = ResolveRequest(
            _system(python),
            (*(line for line in lines if not library_of(name_of(line))), *more),
            constraints=steering.constraints,
            overrides=steering.overrides,
            gaps=tuple(map(str, self._applying(steering.gaps, python))),
            excluded=tuple(name for name in own if name and not _framework_of(name)),
            preferred=tuple((name, Version(version).public) for name, version in kept.items()),
            exclude_newer=min(steering.exclude_newer, default=""),
        )
        try:
            files = {} if self._offline else self.resolver.settle(request)[1].files
        except UnsolvableError:
            return {}
        except NetworkError as error:
            self._go_offline(error)
            return {}
        return {name: Version(file.version) for name, file in files.items()}

    def _has_release(self, pin: Pin) -> bool:
        """Return True if PyPI has a release that a lock takes from another source."""
        with suppress(NetworkError):  # the resolution reports it
            return not self._offline and Version(pin.version) in self.resolver.releases(pin.name)
        return False

    def _is_foreign(self, name: str) -> bool:
        """Return True for a package that has no wheel on PyPI, and may come from another index."""
        found = {}
        with suppress(NetworkError):  # the resolution reports it
            found = {} if self._offline else self.resolver.releases(name)
        return not found or not any(link.filename.endswith(".whl") for link in found[max(found)])

    def _go_offline(self, error: NetworkError) -> None:
        self._offline.add(error.message)
        self.resolver.notify(f"warning: only the files themselves decide the axes. {error.message}")

    def _framework(self, python: str, versions: _Versions) -> Framework:
        """Return the framework that is asked for with a GPU, or by name, or by another package."""
        named = {each.name: each for each in self._applying(self._lines, python)}

        def claim(name: str) -> tuple[bool, bool, int]:
            precedence = (_framework_of(name) or FRAMEWORKS[NO_FRAMEWORK]).precedence
            extras = " ".join(named[name].extras) if name in named else ""
            is_own = name in named and precedence > 0
            return is_own and "cuda" in extras, is_own, precedence

        brought = [*versions] or self._brought_by(named, python)
        best = max(filter(_framework_of, (*named, *brought)), key=claim, default="")
        return _framework_of(best) or FRAMEWORKS[NO_FRAMEWORK]

    def _brought_by(self, names: Collection[str], python: str) -> list[str]:
        """Return what packages need that cannot be resolved together, whatever their versions."""
        unbounded = Listing(tuple(name for name in names if not self._is_foreign(name)))
        brought = [*replace(self, listing=unbounded)._resolve(python)]
        owners = (each.project for each in FRAMEWORKS.values() if {*each.companions} & {*names})
        return [*brought, *owners, *map(name_of, self.listing.dependencies.kept_lines)]

    def _cuda(self, framework: Framework, python: str, versions: _Versions) -> tuple[str, str]:
        """Return the CUDA, or just its major, that the project names, and where it does."""
        steering = self.listing.dependencies
        lines = [str(each) for each in self._applying([*self._lines, *steering.kept_lines], python)]
        for cuda in self.listing.cuda:
            return cuda, f"The environment names CUDA {cuda}."
        labelled = [(name_of(line), line) for line in lines]
        labelled.sort(key=lambda pair: pair[0] != framework.project)
        system = _system(python)
        indexes = [each for each in steering.indexes if system.holds(each.marker)]
        # One that the framework is named for says more than one that may serve it.
        indexes.sort(key=lambda each: each.role is not IndexRole.EXPLICIT)
        labelled += [("an index", index.url) for index in indexes]
        labelled += [(each.name or "a wheel", each.location) for each in steering.references]
        for owner, text in labelled:
            if match := _LABEL.search(text):
                return (
                    f"{match[1]}.{match[2]}",
                    f"The project takes {owner} for cu{match[1]}{match[2]}.",
                )
        # A lock holds NVIDIA's wheels, and so does a second framework.
        others = {_framework_of(name) for name in versions} - {framework, None}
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
        return "", ""

    def _release(
        self, framework: Framework, cuda: str, python: str, versions: _Versions
    ) -> tuple[Judgement, str]:
        """Return the best cell of a release that the packages take, and the reason for it."""
        if not framework.project:
            return self._judged(framework, "", cuda, python), "None of the packages is a framework."
        lines = self._applying([*self._lines, *self.listing.dependencies.kept_lines], python)
        stated = [each for each in lines if _framework_of(each.name) is framework]
        own = [each for each in stated if each.name == framework.project] or stated
        bounds = SpecifierSet(",".join(reconcile.LOCAL.sub("", str(e.specifier)) for e in own))
        free = versions.get(framework.project)
        known = list(reversed(releases(framework.name)))
        pinned = reconcile.exact_pins([f"x{bounds}"]).get("x") or str(free or "")
        unknown = [pinned] if pinned and Version(pinned) > Version(known[0]) else []
        allowed = []
        for release in (*unknown, *known):
            if bounds.contains(release) and Version(release) <= (free or Version(release)):
                allowed.append(release)
        why = f"The project asks for {framework.project}{bounds}."
        if not allowed:
            near = numbers(pinned or re.sub(r"^\D*|,.*", "", str(bounds)))
            allowed = [_nearest_release(known, near)]
            why = f"{why[:-1]}, and this is the nearest release that an image can have."
        newest = {minor_of(version): version for version in reversed(allowed)}
        judged = [self._judged(framework, v, cuda, python) for v in reversed(newest.values())]
        judged.sort(key=lambda each: _judgement_rank(each, cuda, python))
        if len(judged) == 1 and bounds:
            return judged[0], why
        working = [each for each in judged if not each.errors]
        for best in self._resolving(framework, working, cuda, versions):
            if best.cell.version == str(free) and best is not working[0]:
                return best, f"The newest releases of the packages need {framework.project} {free}."
            return (
                best,
                f"It is the newest release that the packages take, on CUDA {best.cell.cuda}.",
            )
        return judged[0], why if bounds else f"The project has {framework.project}."

    def _resolving(
        self, framework: Framework, judged: Sequence[Judgement], cuda: str, free: _Versions
    ) -> Iterator[Judgement]:
        """Yield the cells that the packages resolve on: first one that holds none of them back."""
        own = {framework.project, *framework.companions}
        named = []
        for package in map(name_of, self._lines):
            if package in free and package not in own and not _framework_of(package):
                named.append(package)
        as_resolved = []
        for candidate in judged:
            if candidate.cell.version != str(free.get(framework.project)):
                continue
            has_cuda = candidate.cell.cuda.startswith(cuda) if cuda else _is_on_pypi(candidate)
            if has_cuda:
                as_resolved.append(candidate)
        if free:
            for each in judged[:_MOST_TRIED]:
                if each in as_resolved:
                    yield each
                elif found := self._resolve(
                    each.cell.python, f"{framework.project}=={each.cell.version}"
                ):
                    is_held_back = any(found.get(name, free[name]) < free[name] for name in named)
                    yield as_resolved[0] if is_held_back and as_resolved else each
        yield from as_resolved

    def _judged(self, framework: Framework, version: str, cuda: str, python: str) -> Judgement:
        """Return the best cell of a release. The Python, and then the CUDA, give way if need be."""
        usual = cuda or (str(_USUAL_CUDA) if not framework.project else OPEN)
        # Packages on PyPI are made for its build, so a warning is no reason to leave that.
        builds = () if usual else releases(framework.name).get(version, ())
        on_pypi = [
            each.cuda for each in builds if each.source == PYPI and each.platform is Platform.AMD64
        ]
        on_pypi.sort(key=lambda each: numbers(each)[0] != _USUAL_CUDA)
        choices = product((*on_pypi, usual, OPEN), (python, OPEN))
        cells = (Cell(framework.name, version, c, p, targets=self.targets) for c, p in choices)
        answers = (advise(cell).answer for cell in cells)
        first = next(answers)
        if first.errors:
            return next((each for each in (first, *answers) if not each.errors), first)
        return first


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


def _judgement_rank(judgement: Judgement, cuda: str, python: str) -> tuple[bool, ...]:
    cell = judgement.cell
    build = judgement.build
    return (
        bool(judgement.errors),
        not cell.cuda.startswith(cuda),
        cell.python != python,
        not _is_on_pypi(judgement),
        bool(build and cuda and not build.cuda.startswith(cuda)),
        not cuda and numbers(cell.cuda)[0] != _USUAL_CUDA,
    )


def _is_on_pypi(judgement: Judgement) -> bool:
    return judgement.build is None or judgement.build.source == PYPI


def _framework_of(package: str) -> Framework | None:
    """Return the framework that a package is, with or without its GPU code."""
    framework = find_framework(package)
    is_it = framework and package.removesuffix("-gpu") == framework.project.removesuffix("-gpu")
    if is_it and package:
        return framework
    return None


def _allows(specifier: str, python: str) -> bool:
    """Return True if some patch release of this Python is within a specifier."""
    try:
        return any(SpecifierSet(specifier).filter(f"{python}.{patch}" for patch in range(30)))
    except InvalidSpecifier:
        return True


def _system(python: str) -> TargetSystem:
    return TargetSystem(f"{python}.99", describe_base(DEFAULT_BASE).glibc, Platform.AMD64)
