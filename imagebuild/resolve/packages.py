"""Adds the user's and the add-ons' packages to a GPU stack that they cannot change."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from imagebuild.addons import content_of
from imagebuild.compat.judge import Judgement
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Framework, library_name
from imagebuild.model.cell import AUTO, Content
from imagebuild.model.dependencies import DEFAULT_INDEX, IndexRole, PackageIndex, Pin
from imagebuild.model.errors import FailedError
from imagebuild.model.locked import LockedSource, UndeclaredNeed
from imagebuild.model.versions import minor_of
from imagebuild.probe.nvidia import library_of
from imagebuild.resolve import project_pins, reconcile
from imagebuild.resolve.checksums import references_of
from imagebuild.resolve.conda_packages import Environment
from imagebuild.resolve.fitting import Fitted, Fitter
from imagebuild.resolve.own_bases import refuse_clashes
from imagebuild.resolve.references import PinnedPlaces, ReferenceReader
from imagebuild.resolve.request import Resolution, ResolveRequest, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.source_packages import SourcePackages
from imagebuild.resolve.wheel_contents import WheelReader
from imagebuild.util.tasks import run_all

_AT_ONCE = 8


@dataclass(frozen=True)
class Packages:
    """All the packages of an image."""

    fitted: Fitted
    sources: tuple[LockedSource, ...] = ()
    overrides: tuple[str, ...] = ()  # packages that may be outside the range that another declares
    build_needs: tuple[UndeclaredNeed, ...] = ()  # the programs that the build scripts run


@dataclass(frozen=True)
class PackageResolver:
    """Resolves one cell's packages around its stack."""

    judgement: Judgement
    folder: Path
    stack: ResolveRequest
    stack_files: Resolution
    cuda_pins: Mapping[str, str]
    environment: Environment
    resolver: Resolver
    references: ReferenceReader

    def resolve(self) -> Packages:
        """Return the image's packages. Raises UnsolvableError or FailedError."""
        content = self._content
        system = self.stack.system
        variant = self.judgement.build.cuda if self.judgement.build else ""
        stated = self._applying(line for line in content.pip if line not in content.from_files)
        stated = [reconcile.without_variant(line, self._versions, variant) for line in stated]
        declared = [source.name for source in content.sources]
        self._refuse_clashes([*stated, *(each.name + each.specifier for each in content.sources)])
        if findings := list(reconcile.replacements(stated, declared, self._versions.fixed)):
            raise FailedError("Its packages conflict with its GPU stack.", findings=findings)

        wanted = [r for r in references_of(self.judgement.cell) if not self._is_stack(r.name)]
        named = {*declared, *(each.name for each in wanted), *content.dependencies.excluded}
        named.update(self._of_base)
        pins = {name: pin for name, pin in self._pins.items() if name not in named}
        pinned = self._locate(pins)
        wanted += pinned.references
        self._report_other_sources()
        places = self.references.read(content.sources, wanted, system, self._applying(content.pip))
        listed = [
            *self._applying(content.from_files),
            *self.environment.requirements,
            *places.requirements,
        ]
        self._refuse_clashes(reconcile.loosened(listed, self._versions, self.cuda_pins))
        request = self._request(stated, listed, places, pinned)
        fitted = Fitted(self.stack, self.stack_files)
        if stated or listed or declared:
            named = {*map(name_of, (*self.judgement.cell.content.pip, *listed)), *declared}
            cell = self.judgement.cell
            cuda = self.cuda_pins
            fitter = Fitter(cell, self.stack_files, named, cuda, self.resolver, self._reader)
            if self.resolver.ceilings:
                request = self._under_ceilings(request, [*stated, *listed])
            fitted = fitter.fit(request)
        self._check_hashes(fitted, pins)
        self._report_extras(fitted)
        yielding = [line for line in listed if self._versions.decides(name_of(line))]
        self._report(fitted, yielding)
        overrides = {*map(name_of, (*request.overrides, *self._unmet_by_trees(places, fitted)))}
        absent = {*request.excluded, *overrides} - fitted.resolution.keys() - places.trees.keys()
        left_out = dict.fromkeys(absent, "") | dict(fitted.left_out)
        sources = SourcePackages(
            self.judgement.cell,
            self.stack,
            self._versions.fixed,
            places,
            fitted,
            self.resolver,
            self._reader,
        )
        return Packages(
            replace(fitted, left_out=tuple(sorted(left_out.items()))),
            sources.locked(),
            tuple(sorted(overrides - absent)),
            sources.build_needs(),
        )

    @cached_property
    def _content(self) -> Content:
        return content_of(self.judgement.cell)

    @property
    def _of_base(self) -> Mapping[str, str]:
        """The versions of the packages that a base of your own has. None of them can change."""
        base = self.judgement.cell.own_base
        return base.packages if base else {}

    def _refuse_clashes(self, requirements: Iterable[str]) -> None:
        if base := self.judgement.cell.own_base:
            overridden = {*map(name_of, self._content.dependencies.overrides)}
            refuse_clashes((r for r in requirements if name_of(r) not in overridden), base)

    @cached_property
    def _reader(self) -> WheelReader:
        return WheelReader(self.resolver, self.stack.system)

    @property
    def _framework(self) -> Framework:
        return FRAMEWORKS[self.judgement.cell.framework]

    @cached_property
    def _versions(self) -> reconcile.StackVersions:
        files = self.stack_files
        own = self.stack.only_wheels
        fixed = {name: f.version for name, f in files.items() if library_of(name) or name in own}
        content = self._content
        wheel = files.get(self._framework.project)
        has_files = content.from_files or content.dependencies or self.judgement.cell.project
        pinned = self._reader.listing(wheel).pinned if wheel and has_files else ()
        return reconcile.StackVersions(fixed, {*own, *pinned}, self._framework.companions)

    @cached_property
    def _pins(self) -> dict[str, Pin]:
        """The releases in the project's own lock that apply to this image."""
        content = self._content
        pins = project_pins.applying_pins(content.dependencies.kept, self.stack.system, content.pip)
        return {n: replace(p, index=p.index and self._reachable(p.index)) for n, p in pins.items()}

    def _reachable(self, index: PackageIndex) -> PackageIndex:
        """Return an index with an address, though it may be a folder."""
        if not index.is_local:
            return index
        return replace(index, url=Path(os.path.normpath(self.folder / index.url)).as_uri())

    def _locate(self, pins: Mapping[str, Pin]) -> project_pins.PinSources:
        """Find the pins' sources. The axes choose that of all that is made for the framework."""
        own = {}
        for name, pin in pins.items():
            is_of_vendor = pin.index is None or reconcile.vendor_of(pin.index.url)
            if not (self._is_stack(name) or (self._versions.decides(name) and is_of_vendor)):
                own[name] = pin
        return project_pins.PinLocator(self.stack.system, self.resolver).locate(own)

    def _is_stack(self, name: str) -> bool:
        return name in self.stack.only_wheels or bool(library_of(name))

    def _applying(self, lines: Iterable[str]) -> list[str]:
        return [line for line in lines if self.stack.system.needs(Requirement(line))]

    def _request(
        self,
        stated: Sequence[str],
        listed: Sequence[str],
        places: PinnedPlaces,
        pinned: project_pins.PinSources,
    ) -> ResolveRequest:
        stack = self.stack
        versions = self._versions
        steering = self._content.dependencies
        indexed = [
            s.name + s.specifier
            for s in self._content.sources
            if s.name not in (*places.trees, *self._of_base)
        ]
        wanted = [*stated, *indexed, *reconcile.loosened(listed, versions, self.cuda_pins)]
        # A wheel or a repository takes the place of the versions that other lines ask for.
        wanted = [_unbounded(line) if name_of(line) in places.wheels else line for line in wanted]
        kept = reconcile.exact_pins(listed) | {
            name: pin.version for name, pin in self._pins.items()
        }
        kept = {name: version for name, version in kept.items() if name not in versions.fixed}
        kept |= {name: Version(v).public for name, v in kept.items() if versions.decides(name)}
        preferred = [pin for pin in stack.preferred if pin[0] not in (*kept, *versions.fixed)]
        archives = project_pins.only_as_archives(self._pins)
        archives = [n for n in archives if n in pinned.indexes and not versions.decides(n)]
        compiled = (*map(name_of, indexed), *filter(stack.may_compile, steering.no_binary))
        compiled += tuple(name for name in archives if name not in (*places.wheels, *places.trees))

        compiled = tuple(name for name in compiled if name not in self._of_base)

        provided = {*self.environment.provided} - self.stack_files.keys()
        fixed = {**self._of_base, **versions.fixed}
        # What a base leaves out stays out, unless it is asked for by name.
        absent = [name for name in stack.excluded if name not in map(name_of, wanted)]
        stand_ins = {name: file for name, file in stack.direct.items() if name not in places.trees}

        def ours(lines: Iterable[str]) -> list[str]:
            return [line for line in lines if not versions.decides(name_of(line))]

        request = replace(
            stack,
            requirements=(*stack.requirements, *wanted),
            constraints=(*stack.constraints, *self._stack_bounds(), *ours(steering.constraints)),
            overrides=(
                *(f"{name}=={fixed[name]}" for name in map(name_of, stack.overrides)),
                *ours(steering.overrides),
            ),
            excluded=(
                *places.trees,
                *(n for n in (*steering.excluded, *sorted(provided), *absent) if n not in fixed),
            ),
            preferred=(*preferred, *kept.items(), *versions.fixed.items()),
            always_compiled=compiled,
            direct={**stand_ins, **places.wheels},
            hashes=self._pinned_hashes | self._hashes,
            gaps=tuple(ours(self._applying(steering.gaps))),
            exclude_newer=min(steering.exclude_newer, default=""),
            exempt_from_cutoff=(*fixed, *self.cuda_pins, *sorted(versions.following)),
        )
        return self._with_indexes(request.with_archives(compiled), wanted, kept, places, pinned)

    def _under_ceilings(self, request: ResolveRequest, lines: Sequence[str]) -> ResolveRequest:
        """Add a trial's ceilings. No version moves that the project's files pin or lock."""
        before = dict(self.stack.preferred)
        pinned = {*reconcile.exact_pins(lines), *self._pins, *self._versions.fixed}
        staying = [f"{name}=={before[name]}" for name in sorted(pinned & before.keys())]
        ceilings = {n: each for n, each in self.resolver.ceilings.items() if n not in pinned}
        # An old release with no wheel for this Python would seldom compile.
        wheels = [n for n in ceilings if self.resolver.offers(n, ceilings[n][0], request.system)]
        request = request.adding(constraints=staying, never_compiled=wheels)
        return self.resolver.settle_under(ceilings, request)

    def _stack_bounds(self) -> list[str]:
        """Return the bounds on the stack. What the axes leave open may move for others' pins."""
        judgement = self.judgement
        cell = self.judgement.cell
        fixed = self._versions.fixed
        bounds = {name: f"=={version}" for name, version in fixed.items()}
        if cell.cuda == minor_of(cell.cuda):  # any earlier patch release will do
            patched = fixed.keys() & self.cuda_pins.keys()
            bounds |= {n: f"=={minor_of(fixed[n])}.*,<={fixed[n]}" for n in patched}
        for library in ("cudnn", "nccl"):
            name = library_name(library, cell.cuda)
            if name in bounds and getattr(cell, library) == AUTO:
                bounds[name] = getattr(judgement, f"{library}_specifier")
        return [name + specifier for name, specifier in bounds.items()]

    def _with_indexes(
        self,
        request: ResolveRequest,
        wanted: Sequence[str],
        kept: Mapping[str, str],
        places: PinnedPlaces,
        pinned: project_pins.PinSources,
    ) -> ResolveRequest:
        """Place each package on the index that it is named for, locked from, or served by."""
        versions = {**kept, **reconcile.exact_pins(wanted)}
        stated = (*self._content.dependencies.indexes, *places.indexes)
        applying = [self._reachable(e) for e in stated if self.stack.system.holds(e.marker)]
        indexes = reconcile.needed_indexes(
            [*applying, *pinned.undeclared], self._framework, versions
        )
        ranked = tuple(dict.fromkeys(e for e in indexes if e.role is not IndexRole.EXPLICIT))
        placed = project_pins.as_explicit(pinned.indexes)
        for index in reversed(indexes):
            if index.role is IndexRole.EXPLICIT:
                placed |= dict.fromkeys(index.packages, index)
        if ranked:
            asked = {name_of(line): Requirement(line).specifier for line in wanted}
            taken = {*placed, *request.direct, *request.excluded}
            names = [name for name in sorted(asked.keys() - taken) if not self._is_stack(name)]
            found = run_all(lambda n: self.resolver.index_for(n, ranked, asked[n]), names, _AT_ONCE)
            for name, own in zip(names, found, strict=True):
                placed[name] = own or DEFAULT_INDEX
        for name in [*request.direct, *request.excluded, *filter(self._is_stack, placed)]:
            placed.pop(name, None)
        return replace(request, placed=placed, other_indexes=ranked)

    @cached_property
    def _hashes(self) -> dict[str, set[str]]:
        allowed: dict[str, set[str]] = {}
        for pin, sha256 in self._content.dependencies.hashes:
            if not self._versions.decides(name_of(pin)) and name_of(pin) not in self._of_base:
                allowed.setdefault(name_of(pin), set()).add(sha256)
        return allowed

    @property
    def _pinned_hashes(self) -> dict[str, set[str]]:
        hashes = {}
        for name, pin in self._pins.items():
            hashes[name] = {file.sha256 for file in pin.files}
        return hashes

    def _check_hashes(self, fitted: Fitted, pins: Mapping[str, Pin]) -> None:
        ours = list(filter(self._versions.decides, pins))
        if names := project_pins.check_files(pins, fitted.resolution, self.stack.system, ours):
            self.resolver.notify(
                f"warning: {self.judgement.cell.id}: the project's lock lists no file of"
                f" {', '.join(names)} for this image, so the same index gave one of that version."
            )
        for name, file in fitted.resolution.items():
            if file.sha256 not in self._hashes.get(name, [file.sha256]):
                raise FailedError(
                    f"{file.filename} has the hash {file.sha256}, which its line does not list.",
                    "Add the hashes of this platform's files, or find out why the file changed.",
                )

    def _report_extras(self, fitted: Fitted) -> None:
        """Warn of each extra that is asked of a package that does not have it."""
        for name, extra in fitted.unknown_extras:
            if name not in fitted.resolution:
                continue
            if name in self.stack.direct:
                self.resolver.notify(
                    f"warning: The base has {name}, and what its extra {extra} needs is not known."
                    " List that under `packages.pip`."
                )
                continue
            file = fitted.resolution[name]
            # uv is not told which extras a source archive has.
            if name in fitted.wheels or not self.resolver.metadata(file).may_have(extra):
                self.resolver.notify(f"warning: {name} {file.version} has no extra named {extra}.")

    def _report_other_sources(self) -> None:
        """Report which parts of the stack do not come from the place that is named for them."""
        steering = self._content.dependencies
        cell = self.judgement.cell
        indexes = reconcile.needed_indexes(steering.indexes, self._framework, {})
        named: set[str] = set()
        for index in indexes:
            if index.url and index.role is IndexRole.EXPLICIT:
                named.update(index.packages)
        if names := sorted(filter(self._is_stack, named | {r.name for r in steering.references})):
            self.resolver.notify(
                f"{cell.id}: the axes choose the build of {', '.join(names)}, so the place that is"
                " named for it is not read. A mirror goes in the site settings."
            )

    def _report(self, fitted: Fitted, yielding: Sequence[str]) -> None:
        """Report where the image differs from the project's files."""
        cell = self.judgement.cell
        steering = self._content.dependencies
        versions = {name: file.version for name, file in fitted.resolution.items()}
        pins = self._applying([*steering.kept_lines, *steering.constraints, *steering.overrides])
        decided = [line for line in pins if self._versions.decides(name_of(line))]
        if moved := reconcile.overruled(yielding, versions) or reconcile.overruled(
            decided, versions
        ):
            self.resolver.notify(
                f"{cell.id}: the matrix wins over the project's files, since its axes choose the"
                f" framework's build and what that was made with: {moved}."
            )
        kept = [line for line in self._applying(steering.kept_lines) if line not in decided]
        if moved := reconcile.overruled(kept, versions):
            self.resolver.notify(
                f"warning: {cell.id}: some versions of the project's lock do not fit this image's"
                f" Python, CUDA or other packages: {moved}."
            )

    def _unmet_by_trees(self, places: PinnedPlaces, fitted: Fitted) -> list[str]:
        """Return the trees' requirements that gave way, which verification must not insist on."""
        unmet = []
        for line in places.requirements:
            name = name_of(line)
            if not self._versions.decides(name):
                continue
            chosen = fitted.resolution.get(name)
            if chosen is None or not Requirement(line).specifier.contains(chosen.version, True):
                unmet.append(line)
        return unmet


def _unbounded(line: str) -> str:
    requirement = Requirement(line)
    return f"{requirement.name}[{','.join(requirement.extras)}]"
