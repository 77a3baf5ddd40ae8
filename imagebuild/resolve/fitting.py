"""Makes a resolution fit the image, by what its wheels hold and not only by what they declare.

Metadata does not say which CUDA, framework or NumPy a wheel was built for, nor which system
libraries it needs, nor that two wheels write the same files.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from packaging.requirements import Requirement
from packaging.version import Version

from imagebuild.addons import content_of
from imagebuild.compat import binaries
from imagebuild.compat.builds import releases
from imagebuild.compat.gpus import find_gpu
from imagebuild.compat.undeclared import companion_bounds
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import library_name
from imagebuild.model.cell import Cell, Pairs
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, Finding, error
from imagebuild.model.locked import LockedFile, SystemLibrary
from imagebuild.model.origins import PYPI
from imagebuild.model.sizes import MIB
from imagebuild.model.versions import numbers
from imagebuild.probe.binaries import names_of, symbols_from, with_missing_symbols, with_unmet_needs
from imagebuild.probe.facts import NativeLibrary
from imagebuild.probe.nvidia import cuda_major_of, library_of, library_with
from imagebuild.resolve.ages import declared_majors
from imagebuild.resolve.fallbacks import Fallbacks
from imagebuild.resolve.request import (
    Proposal,
    Resolution,
    ResolveRequest,
    UnsolvableError,
    name_of,
    with_dependencies,
)
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.wheel_contents import WheelListing, WheelReader
from imagebuild.util.tasks import run_all

_AT_ONCE = 8
_SMALL = 64 * MIB  # such wheels are read side by side, before any is known to be needed
_MAJOR_IN_NAME = re.compile(r"-cu(?:da)?(1\d)[\dx]?(?:-|$)")  # -cu12, -cu121, -cuda11x
_FIRST_WITHOUT_SUFFIX = 13
_STRAY = re.compile(r"(tests?|docs?|examples?|benchmarks?|scripts)/|setup\.py|[^/]+\.libs/")
_EXCUSE = "To install it all the same, name it under `verify.excuse`."


@dataclass(frozen=True)
class Fitted:
    """A request, its answer, and what had to be decided to make that fit."""

    request: ResolveRequest
    resolution: Resolution
    first_choices: Mapping[str, Version] = field(default_factory=dict)
    left_out: Pairs = ()
    excused: tuple[str, ...] = ()
    system_libraries: tuple[SystemLibrary, ...] = ()
    unknown_extras: Pairs = ()

    @property
    def wheels(self) -> Resolution:
        """The packages that come as wheels, and not as source archives."""
        archives = self.request.archives
        return {name: file for name, file in self.resolution.items() if name not in archives}


@dataclass(frozen=True)
class _Misfit:
    finding: Finding
    way_out: tuple[str, ...]  # constraints under which another choice may fit


@dataclass(frozen=True)
class Fitter:
    """Changes a cell's resolution until every wheel in it fits."""

    cell: Cell
    stack: Resolution  # the framework and what it brings, which are known to fit
    named: Collection[str]  # the packages that the user asked for
    cuda_pins: Mapping[str, str]  # the versions of all the wheels of the image's CUDA
    resolver: Resolver
    reader: WheelReader
    _tried: set[str] = field(default_factory=set)  # proposals, by their constraint

    def fit(self, request: ResolveRequest) -> Fitted:
        """Return a resolution that fits. Raise UnsolvableError or FailedError if there is none."""
        try:
            state = self._settled(Fitted(request, {}))
        except UnsolvableError as error:
            raise UnsolvableError(self.resolver.explain(request, error)) from error
        while repaired := self._repair(state):
            state = repaired
        return self._with_libraries(state)

    def _repair(self, state: Fitted) -> Fitted | None:
        """Make the first repair that applies. Return None if none does."""
        return (
            self._without_twin(state)
            or self._with_better_release(state)
            or self._without_misfit(state)
        )

    def _settled(self, state: Fitted, **changes: tuple[str, ...]) -> Fitted:
        """Resolve again, with additions to the request's lists."""
        request, answer = self.resolver.settle(state.request.adding(**changes))
        return replace(
            state,
            request=request,
            resolution=answer.files,
            first_choices=answer.first_choices,
            unknown_extras=answer.unknown_extras,
        )

    def _listings(self, state: Fitted) -> dict[str, WheelListing]:
        wheels = state.wheels
        return dict(
            zip(wheels, run_all(self.reader.listing, wheels.values(), _AT_ONCE), strict=True)
        )

    def _added(self, state: Fitted) -> list[LockedFile]:
        """List the wheels that the stack did not bring, with the user's own first."""
        added = (file for name, file in state.wheels.items() if self.stack.get(name) != file)
        return sorted(added, key=lambda file: (file.name not in self.named, file.name))

    def _without_twin(self, state: Fitted) -> Fitted | None:
        """Leave out one of two wheels that write the same files, if there are such."""
        listings = self._listings(state)
        for pair in twins(listings):
            dropped, kept = sorted(pair, key=lambda name: self._precedence(state.wheels[name]))
            if dropped in self.stack:
                continue
            self.resolver.notify(
                f"{self.cell.id}: {dropped} and {kept} write the same files, so only {kept} is"
                " installed."
            )
            state = replace(state, left_out=(*state.left_out, (dropped, kept)))
            return self._settled(state, excluded=(dropped,), requirements=(kept,))
        return None

    def _precedence(self, wheel: LockedFile) -> tuple[bool, bool, bool, int]:
        """Return a sort key for twins. The larger of two usually has all that the other has."""
        is_for_gpu = re.search(r"gpu|cuda|-cu\d\d", wheel.name) is not None
        return wheel.name in self.stack, is_for_gpu, wheel.name in self.named, wheel.size

    def _proposals(self, state: Fitted) -> Iterator[Proposal]:
        """Yield other releases to try. Only the framework's companions leave a locked version."""
        wheels = [
            w for w in self._added(state) if not (library_of(w.name) or self._known_misfit(w))
        ]
        fallbacks = Fallbacks(
            self.cell, state.request, wheels, state.first_choices, self.resolver, self.reader
        )
        for name in sorted(state.resolution.keys() & self.named):
            fallbacks.reject_outdated(state.resolution[name])
        yield from self._companions(state)
        pins = state.request.preferred
        free = [w for w in wheels if w.source == PYPI and (w.name, w.version) not in pins]
        yield from fallbacks.upgrades(free)
        # The axes hold a package that pins the framework, while all that it needs moves on.
        indirect = [wheel for wheel in free if wheel.name not in self.named]
        companions = FRAMEWORKS[self.cell.framework].companions
        for name in sorted(self._pinning_framework(state) - {*companions}):
            held = state.wheels[name]
            yield from declared_majors(held, self.reader.listing(held).bounds, indirect)

    def _companions(self, state: Fitted) -> Iterator[Proposal]:
        """Propose the companions' releases for this framework. Symbols do not always tell them."""
        title = f"{FRAMEWORKS[self.cell.framework].title} {self.cell.version}"
        for bound in map(Requirement, companion_bounds(self.cell.framework, self.cell.version)):
            wheel = state.wheels.get(bound.name)
            if wheel and not bound.specifier.contains(wheel.version, prereleases=True):
                reason = f"{wheel.name} {wheel.version} is not made for {title}."
                yield Proposal(wheel.name, str(bound.specifier), reason)

    def _with_better_release(self, state: Fitted) -> Fitted | None:
        """Apply the first proposed change of release that lowers no other package."""
        for proposal in self._proposals(state):
            if proposal.constraint not in self._tried:
                self._tried.add(proposal.constraint)
                if better := self._with_proposal(proposal, state):
                    chosen = better.resolution[proposal.name].version
                    self.resolver.notify(f"{self.cell.id}: {proposal.reason} {chosen} is used.")
                    return better
        return None

    def _with_proposal(self, proposal: Proposal, state: Fitted) -> Fitted | None:
        """Return the resolution with a proposal, unless that lowers a package that must stay.

        An upgrade may lower only what its package needs. Nothing lowers one that is made for this
        release of the framework.
        """
        before = state.resolution
        name = proposal.name
        own_needs = self._all_needs(name, state)
        named = {*self.named} - (own_needs if proposal.is_upgrade else set())
        staying = (named | self._pinning_framework(state)) & before.keys() - {name}
        floors = tuple(f"{n}>={Version(before[n].version).public}" for n in sorted(staying))
        try:
            after = self._settled(state, constraints=(proposal.constraint, *floors))
        except UnsolvableError:
            return None
        wheel = after.wheels.get(name)
        if wheel is None or self._known_misfit(wheel):
            return None
        lowered = set()
        for package, file in after.resolution.items():
            if Version(file.version) < Version(before.get(package, file).version):
                lowered.add(package)
        may_fall = self._all_needs(name, after) - dict(state.request.preferred).keys()
        if proposal.is_upgrade and not lowered <= may_fall:
            return None
        lasting = tuple(line for line in after.request.constraints if line not in floors)
        return replace(after, request=replace(after.request, constraints=lasting))

    def _all_needs(self, name: str, state: Fitted) -> set[str]:
        """Return what a wheel requires, and what those wheels require in turn."""

        def requirements_of(each: str) -> Collection[str]:
            if each in self.stack or each not in state.wheels:
                return ()
            return self.reader.listing(state.wheels[each]).bounds

        return with_dependencies([name], requirements_of) - {name}

    def _without_misfit(self, state: Fitted) -> Fitted | None:
        """Replace or excuse the first wheel that does not fit, if there is one."""
        excused = (*state.excused, *content_of(self.cell).excused)
        wheels = [wheel for wheel in self._added(state) if wheel.name not in excused]
        # What is known without reading a wheel comes first, since it may spare the reading.
        wheels.sort(key=lambda wheel: self._known_misfit(wheel) is None)
        if wheels and not self._known_misfit(wheels[0]):
            run_all(
                self.reader.libraries,
                [w for w in wheels if w.size < _SMALL and not library_of(w.name)],
                _AT_ONCE,
            )
        for wheel in wheels:
            if misfit := self._misfit(wheel, state):
                better = self._other_release(wheel.name, misfit, state)
                if better is None:
                    return self._excuse_or_refuse(wheel, misfit, state)
                chosen = better.resolution.get(wheel.name)
                if wheel != chosen:
                    instead = f"{chosen.version} is used" if chosen else "It is not needed"
                    self.resolver.notify(f"{self.cell.id}: {misfit.finding.message} {instead}.")
                return better
        return None

    def _other_release(self, name: str, misfit: _Misfit | None, state: Fitted) -> Fitted | None:
        """Return the nearest resolution in which this package fits or is gone, if there is one."""
        # Packages that were made for this very framework are not worth trading for old ones.
        held = (
            f"{n}=={state.wheels[n].version}" for n in self._pinning_framework(state) if n != name
        )
        state = replace(
            state, request=state.request.adding(constraints=held, never_compiled=[name])
        )
        while True:
            try:
                state = self._settled(state, constraints=misfit.way_out if misfit else ())
            except UnsolvableError:
                return None
            wheel = state.wheels.get(name)
            misfit = self._misfit(wheel, state) if wheel else None
            if not misfit:
                return state
            if {*misfit.way_out} <= {*state.request.constraints}:
                return None

    def _excuse_or_refuse(self, wheel: LockedFile, misfit: _Misfit, state: Fitted) -> Fitted:
        finding = misfit.finding
        name = wheel.name
        through = []
        if name not in self.named:
            through = self.resolver.origins(state.request).get(name, [])[:-1]
        path = f" It comes through {' > '.join(through)}." if through else ""
        # The makers of a package for this very framework have tested it with what it requires.
        trusted = finding.cause is Cause.PACKAGE_CONFLICT and {*through} & self._pinning_framework(
            state
        )
        if trusted:
            self.resolver.notify(f"warning: {self.cell.id}: {finding.message}{path}")
            return replace(state, excused=(*state.excused, name))
        remedy = finding.remedy
        if name in self.named:
            release = self._release_that_fits(name, state)
            if release:
                remedy = f"{name}=={release} fits this image."
        finding = replace(finding, message=finding.message + path, remedy=f"{remedy} {_EXCUSE}")
        raise FailedError("Its packages conflict with its GPU stack.", findings=[finding])

    def _release_that_fits(self, name: str, state: Fitted) -> str | None:
        """Return the release that `lock` would choose if the user had named no version."""
        request = state.request
        others = [line for line in request.requirements if name_of(line) != name]
        request = replace(
            request,
            requirements=(*others, name),
            constraints=tuple(line for line in request.constraints if name_of(line) != name),
            preferred=tuple(pin for pin in request.preferred if pin[0] != name),
        )
        found = self._other_release(name, None, replace(state, request=request))
        if not found:
            return None
        return found.resolution[name].version

    def _pinning_framework(self, state: Fitted) -> set[str]:
        """Return the packages that require exactly this release of the framework."""
        names = set()
        for wheel in self._added(state):
            if FRAMEWORKS[self.cell.framework].project in self.reader.listing(wheel).pinned:
                names.add(wheel.name)
        return names

    def _misfit(self, wheel: LockedFile, state: Fitted) -> _Misfit | None:
        if known := self._known_misfit(wheel):
            return known
        if library_of(wheel.name):
            return None
        libraries = self._in_image(wheel, state)
        numpy = state.resolution["numpy"].version if "numpy" in state.resolution else ""
        gpus = [find_gpu(name) for name in self.cell.targets.gpus]
        title = f"{wheel.name} {wheel.version}"
        cuda = self.cell.cuda
        for finding in binaries.misfits(title, libraries, cuda, numpy, gpus):
            if not finding.is_error or finding.cause in self.cell.allow:
                continue
            if finding.cause is Cause.NUMPY_ABI:
                return _Misfit(finding, ("numpy<2",))
            # An earlier release will not know a later CUDA or a later GPU.
            majors = []
            for library in libraries:
                for name in library.unmet:
                    majors.append(cuda_major_of(name) or 0)
            targets = []
            for binary in libraries:
                for target in binary.sass:
                    targets.append(numbers(target)[0])
            is_too_old = {
                Cause.CUDA_MISMATCH: max(majors, default=0) < numbers(cuda)[0],
                Cause.GPU_ARCH_UNSUPPORTED: all(int(g.target) > min(targets or [0]) for g in gpus),
            }.get(finding.cause)
            operator = ">" if is_too_old else "!="
            return _Misfit(finding, (f"{wheel.name}{operator}{wheel.version}",))
        return None

    def _known_misfit(self, wheel: LockedFile) -> _Misfit | None:
        """Judge a wheel by its name, or by our data on the frameworks."""
        name = wheel.name
        major = numbers(self.cell.cuda)[0]
        majors = _cuda_majors_in_data(name) if wheel.source == PYPI else {}
        other = majors.get(wheel.version) or _cuda_major_in_name(name, major)
        if other == major or Cause.CUDA_MISMATCH in self.cell.allow:
            return None
        finding = error(
            Cause.CUDA_MISMATCH,
            f"{name} {wheel.version} is for CUDA {other}, and the image has {self.cell.cuda}.",
            f"Under `packages`, name a release for CUDA {major} of the package that brings it.",
        )
        unfit = [f"{name}!={version}" for version in majors if majors[version] != major]
        return _Misfit(finding, tuple(unfit) if wheel.version in majors else (f"{name}<0",))

    def _in_image(self, wheel: LockedFile, state: Fitted) -> list[NativeLibrary]:
        """Return a wheel's libraries with what they would lack, whatever could be added."""
        libraries = self.reader.libraries(wheel)
        if not libraries:
            return []
        present = self._present_libraries(state)
        libraries = with_unmet_needs(
            libraries, lambda name: name in present or self._provider(name, state) is not None
        )
        for framework in FRAMEWORKS.values():
            host = state.wheels.get(framework.project)
            if host in (None, wheel) or framework.project in self.reader.listing(wheel).pinned:
                continue
            if host and any(symbols_from(framework.name, each) for each in libraries):
                sources = (host, *self._added(state))
                needed = set()
                for library in libraries:
                    needed.update(library.needs)
                linked = [w for w in sources if w in (host, wheel) or needed & self._names_in(w)]
                defined = set()
                for dependency in linked:
                    defined.update(self.reader.symbols(dependency))
                libraries = with_missing_symbols(libraries, framework.name, defined)
        return libraries

    def _names_in(self, wheel: LockedFile) -> set[str]:
        """Return the names under which a wheel's libraries are found."""
        names = {path.rpartition("/")[2] for path in self.reader.listing(wheel).libraries}
        # The image gives each of NVIDIA's libraries a name without a version too.
        return names | {f"{name.partition('.so')[0]}.so" for name in names if library_with(name)}

    def _present_libraries(self, state: Fitted) -> set[str]:
        names = set()
        for wheel in state.wheels.values():
            names.update(self._names_in(wheel))
        return names

    def _provider(self, soname: str, state: Fitted) -> str | None:
        """Return the NVIDIA wheel or system package to add for a library, or "" if none need be."""
        library = library_with(soname)
        if library is None:
            return binaries.system_package_of(soname, self.cell.system_base)
        name = library_name(library, self.cell.cuda)
        # If the image has that wheel, the soname is of another version.
        is_of_this_cuda = cuda_major_of(soname) in (None, numbers(self.cell.cuda)[0])
        is_lacking = name in self.cuda_pins and name not in state.resolution
        if is_of_this_cuda and is_lacking:
            return name
        return None

    def _with_libraries(self, state: Fitted) -> Fitted:
        """Add NVIDIA's wheels and the system packages that the wheels link to."""
        present = self._present_libraries(state)
        wanted = set[SystemLibrary]()
        own_addons = {name_of(line) for line in content_of(self.cell).pip} - {*self.named}
        added = [w for w in self._added(state) if not library_of(w.name)]
        found = {wheel.name: self.reader.libraries(wheel) for wheel in added}
        for group in found.values():
            for library in group:
                present.update(names_of(library))
        for name in found.keys() - own_addons:  # an add-on names its own system packages
            libraries = with_unmet_needs(
                found[name], lambda soname: soname in present or self._provider(soname, state) == ""
            )
            for group in binaries.entry_points(libraries):
                needs = []
                for binary in group:
                    needs.append({n: self._provider(n, state) for n in binary.unmet})
                # The last of the alternatives is the newest, unless one needs nothing.
                usable = [each for each in reversed(needs) if all(each.values())]
                best = min(usable, key=bool, default={})
                wanted |= {SystemLibrary(best[soname] or "", soname, name) for soname in best}
        nvidia = {each.package for each in wanted if library_of(each.package)}
        if nvidia:
            pins = tuple(f"{name}=={self.cuda_pins[name]}" for name in sorted(nvidia))
            state = self._settled(state, requirements=pins)
        system = sorted(each for each in wanted if each.package not in nvidia)
        return replace(state, system_libraries=tuple(system))


def twins(listings: Mapping[str, WheelListing]) -> Iterator[tuple[str, str]]:
    """Yield each pair of wheels in which most of one's modules have the paths of the other's."""
    owners: dict[str, list[str]] = {}
    sizes = dict.fromkeys(listings, 0)
    for name, listing in sorted(listings.items()):
        # An empty __init__.py, whose CRC is 0, only marks a namespace.
        for path in (p for p, crc in listing.files.items() if crc and not _STRAY.match(p)):
            owners.setdefault(path, []).append(name)
            sizes[name] += 1
    shared: dict[tuple[str, str], int] = {}
    for names in owners.values():
        if len(names) > 1:
            for pair in combinations(names, 2):
                shared[pair] = shared.get(pair, 0) + 1
    for (one, other), count in shared.items():
        is_most = 2 * count > min(sizes[one], sizes[other])
        if is_most and not (other in listings[one].bounds or one in listings[other].bounds):
            yield one, other


def _cuda_majors_in_data(project: str) -> dict[str, int]:
    """Return the CUDA major of each release on PyPI, if this project is one of the frameworks."""
    majors: dict[str, set[int]] = {}
    for framework in FRAMEWORKS.values():
        if framework.project != project:
            continue
        for builds in releases(framework.name).values():
            for build in builds:
                if build.source == PYPI:
                    majors.setdefault(build.version, set()).add(numbers(build.cuda)[0])
        if not framework.declares_cuda_minor:  # its GPU code is in plug-ins
            return {}
    return {version: min(found) for version, found in majors.items() if len(found) == 1}


def _cuda_major_in_name(name: str, default: int) -> int:
    if match := _MAJOR_IN_NAME.search(name):
        return int(match[1])
    if library_of(name):
        return max(default, _FIRST_WITHOUT_SUFFIX)
    return default
