"""Asks the index and uv what a project's packages would come to, before there is a cell."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Self

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imagebuild.compat.bases import describe_base
from imagebuild.frameworks.framework import Framework
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.dependencies import DirectReference, ReferenceKind
from imagebuild.model.errors import ImagebuildError, NetworkError
from imagebuild.model.stack import Platform
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.projects.packages.listing import Listing
from imagebuild.resolve import reconcile
from imagebuild.resolve.references import ReferenceReader
from imagebuild.resolve.request import ResolveRequest, TargetSystem, UnsolvableError, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.source_metadata import folder_files, read_source_metadata
from imagebuild.scaffold.hints import framework_of
from imagebuild.util.tasks import run_all

_AT_ONCE = 8
_USUAL_PYTHON = "3.12"


@dataclass(frozen=True)
class Resolved:
    """What uv chose. It is false if the packages cannot be resolved."""

    versions: dict[str, Version] = field(default_factory=dict)
    compiled: frozenset[str] = frozenset()  # those that come as source archives
    with_cuda_code: frozenset[str] = frozenset()  # those of them that need nvcc
    problem: str = ""

    def __bool__(self) -> bool:
        return not self.problem


@dataclass(frozen=True)
class Trials:
    """Resolves one listing in several ways. The copies that `of` makes share what is learnt."""

    folder: Path
    resolver: Resolver
    listing: Listing = field(default_factory=Listing)
    _offline: set[str] = field(default_factory=set)  # why, once the index has failed
    _answers: dict[str, Resolved] = field(default_factory=dict)
    # What the source archives so far require, which spares each later resolution its rounds.
    _archives: dict[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    _needs: dict[DirectReference, list[str]] = field(default_factory=dict)

    def of(self, listing: Listing) -> Self:
        """Return the trials of another listing."""
        return replace(self, listing=listing)

    @property
    def is_offline(self) -> bool:
        """Whether the index has failed to answer."""
        return bool(self._offline)

    @cached_property
    def lines(self) -> list[str]:
        """The requirements by name, with those of references and of a conda environment."""
        steering = self.listing.dependencies
        lines = list(self.listing.requirements)
        for reference in steering.references:
            if reference not in self._needs:
                self._needs[reference] = self._needs_of(reference)
            lines += self._needs[reference]
        specs = map(parse_spec, steering.environment)
        return lines + [spec.requirement for spec in specs if framework_of(spec.name)]

    def stated(self, python: str) -> list[Requirement]:
        """Return the requirements that hold on this Python, with the pins of a lock."""
        return applying([*self.lines, *self.listing.dependencies.kept_lines], python)

    def without_wheels(self, python: str) -> set[str]:
        """Return the packages whose allowed releases have wheels, and none for this Python."""
        system = system_of(python)

        def lacks(requirement: Requirement) -> bool:
            specifier = SpecifierSet(reconcile.LOCAL.sub("", str(requirement.specifier)))
            found = self.resolver.releases(name_of(requirement.name))
            files = []
            for version in specifier.filter(found):
                for link in found[version]:
                    files.append(link.filename)
            return any("linux" in each for each in files) and not system.best_wheel(files)

        bounded = [
            each for each in self.stated(python) if re.search("==|<|~=", str(each.specifier))
        ]
        try:
            found = run_all(lacks, () if self._offline else bounded, _AT_ONCE)
        except NetworkError as error:
            self._go_offline(error)
            return set()
        return {each.name for each, is_lacking in zip(bounded, found, strict=False) if is_lacking}

    def release_dates(self, name: str) -> dict[Version, datetime]:
        """Return when each release of a package came out, as far as that is known."""
        with suppress(NetworkError):  # the resolution reports it
            return {} if self._offline else self.resolver.release_dates(name_of(name))
        return {}

    def resolve(
        self, python: str, framework: Framework | None = None, version: str = ""
    ) -> Resolved:
        """Return what uv would choose. What PyPI lacks is left out.

        A framework's `version` overrules the project's pins and date, as an axis does.
        """
        steering = self.listing.dependencies
        own = {*(r.name for r in steering.references), *steering.excluded}
        for index in steering.indexes:
            if not reconcile.is_pypi(index):
                own.update(filter(self.is_foreign, index.packages))
        for pin in steering.kept:
            is_elsewhere = not (pin.index and reconcile.is_pypi(pin.index))
            if pin.reference or (is_elsewhere and not self.has_release(pin.name, pin.version)):
                own.add(pin.name)
        decided = (framework.project, *framework.companions) if framework and version else ()
        lines = [f"{name}=={version}" for name in decided[:1]]
        for each in applying(self.lines, python):
            if each.name in decided:
                lines.append(each.name)
            elif not library_of(name_of(each.name)) and not self._is_vendors(each.name):
                lines.append(reconcile.LOCAL.sub("", str(each)))
        kept = reconcile.exact_pins(map(str, applying(steering.kept_lines, python)))
        # Where a conda environment and a requirement name one package, both bounds hold.
        specs = [parse_spec(each).requirement for each in steering.environment]
        shared = [each for each in specs if name_of(each) in {*map(name_of, lines)} - {*decided}]
        request = ResolveRequest(
            system_of(python),
            tuple(lines),
            constraints=(*steering.constraints, *shared),
            overrides=steering.overrides,
            gaps=tuple(map(str, applying(steering.gaps, python))),
            excluded=tuple(sorted(name for name in own if name and not framework_of(name))),
            preferred=tuple((name, Version(version).public) for name, version in kept.items()),
            exclude_newer=min(steering.exclude_newer, default=""),
        )
        if decided and request.exclude_newer:
            request = self._with_stack_exempt(request, decided)
        return self._answer(request)

    def brought_by(self, names: Collection[str], python: str) -> list[str]:
        """Return what these packages need, whatever their versions."""
        unbounded = Listing(tuple(name for name in names if not self.is_foreign(name)))
        return [*self.of(unbounded).resolve(python).versions]

    def is_foreign(self, name: str) -> bool:
        """Return True for a package that has no wheel on PyPI, and may come from another index."""
        found = {}
        with suppress(NetworkError):  # the resolution reports it
            found = {} if self._offline else self.resolver.releases(name)
        return not found or not any(link.filename.endswith(".whl") for link in found[max(found)])

    def _is_vendors(self, name: str) -> bool:
        """Return True for a framework that only its vendor's index has."""
        return bool(framework_of(name)) and self.is_foreign(name)

    def _with_stack_exempt(self, request: ResolveRequest, own: tuple[str, ...]) -> ResolveRequest:
        alone = self._answer(ResolveRequest(request.system, request.requirements[:1]))
        libraries = [
            name for name in alone.versions if library_of(name) or name.startswith(("triton", *own))
        ]
        return replace(request, exempt_from_cutoff=(*own, *libraries))

    def _answer(self, request: ResolveRequest) -> Resolved:
        key = repr(request)
        if self._offline:
            return Resolved(problem="The index did not answer.")
        if not request.requirements:
            return Resolved()
        if key not in self._answers:
            try:
                settled, answer = self.resolver.settle(
                    replace(request, archives=dict(self._archives))
                )
            except UnsolvableError as error:
                self._answers[key] = Resolved(problem=str(error))
            except NetworkError as error:
                self._go_offline(error)
                return self._answer(request)
            else:
                files = answer.files
                versions = {name: Version(file.version) for name, file in files.items()}
                compiled = [name for name in files if not files[name].filename.endswith(".whl")]
                cuda = [n for n in compiled if self.resolver.metadata(files[n]).has_cuda_code]
                self._archives.update(
                    {n: settled.archives[n] for n in compiled if n in settled.archives}
                )
                self._answers[key] = Resolved(versions, frozenset(compiled), frozenset(cuda))
        return self._answers[key]

    def _needs_of(self, reference: DirectReference) -> list[str]:
        """Return what a package that is named by its place requires."""
        if reference.kind is ReferenceKind.WHEEL:
            if not framework_of(reference.name):
                return []
            version = reference.location.rpartition("/")[2].split("-")[1]
            return [f"{reference.name}=={version.replace('%2B', '+').replace('%2b', '+')}"]
        system = system_of(_USUAL_PYTHON)
        if reference.kind is ReferenceKind.FOLDER:
            with suppress(ValueError):
                metadata = read_source_metadata(folder_files(self.folder / reference.location))
                lines = list(metadata.requires or ())
                for each in system.needed(lines, reference.extras):
                    if not system.needs(each):  # an extra brings it
                        each.marker = None
                        lines.append(str(each))
                return lines
            return []
        lines = [reference.name] if framework_of(reference.name) else []
        if self.listing.dependencies.kept:  # the lock lists them
            return lines
        try:
            reader = ReferenceReader(self.folder, self.resolver, ())
            return lines + reader.read((), [reference], system).requirements
        except (ImagebuildError, UnsolvableError):
            self.resolver.notify(
                f"warning: {reference.location} cannot be read, so what it needs does not count"
                " for the axes. `lock` will say why."
            )
        return lines

    def has_release(self, name: str, version: str) -> bool:
        """Return True if PyPI has a release of a package."""
        with suppress(NetworkError):  # the resolution reports it
            return not self._offline and Version(version) in self.resolver.releases(name)
        return False

    def _go_offline(self, error: NetworkError) -> None:
        self._offline.add(error.message)
        self.resolver.notify(f"warning: only the files themselves decide the axes. {error.message}")


def system_of(python: str) -> TargetSystem:
    """Return the default base, with the last patch release of a Python."""
    return TargetSystem(f"{python}.99", describe_base(DEFAULT_BASE).glibc, Platform.AMD64)


def applying(lines: Iterable[str], python: str) -> list[Requirement]:
    """Return the requirements that hold on this Python."""
    return list(filter(system_of(python).needs, map(Requirement, lines)))
