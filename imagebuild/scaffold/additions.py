"""Finds what a project needs beside its main files, and keeps what can be resolved with those."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from packaging.utils import canonicalize_name

from imagebuild.compat.builds import releases
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Framework
from imagebuild.model.dependencies import ReferenceKind
from imagebuild.model.errors import FailedError
from imagebuild.model.origins import PYPI
from imagebuild.projects.packages.conda import parse_spec
from imagebuild.projects.packages.listing import Listing
from imagebuild.resolve.request import name_of
from imagebuild.scaffold.axes import Axes, AxesFinder, as_of, resolve_on
from imagebuild.scaffold.hints import framework_of
from imagebuild.scaffold.imports import Imports, gives, usual_package
from imagebuild.scaffold.installs import repository_name
from imagebuild.scaffold.package_files import Chosen, FileReader, PackageFile
from imagebuild.scaffold.trials import Resolved, applying

_COMPANIONS = [name for each in FRAMEWORKS.values() for name in each.companions]
_SLOW_TO_COMPILE = ("deepspeed", "apex")  # each has an add-on, with the compiler that it needs


@dataclass(frozen=True)
class Addition:
    """An extra, a file or a package that the image might have."""

    title: str
    chosen: Chosen
    reason: str = ""
    is_needed: bool = False  # the main entry cannot start without it


@dataclass
class Selection:
    """The packages so far and their axes, to which additions are made one group at a time."""

    reader: FileReader
    finder: AxesFinder
    imports: Imports
    chosen: Chosen
    axes: Axes
    stated: Listing = field(default_factory=Listing)  # what no entry of the matrix says
    taken: list[Addition] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # why, by title

    def supply_imports(self, offers: Sequence[Addition]) -> None:
        """Add what the entries import and nothing brings, from the first offer that has it."""
        present = self._present()
        additions = []
        for module, file in (self.imports.other | self.imports.main).items():
            if any(gives(name, module) for name in present):
                continue
            is_needed = module in self.imports.main
            if not is_needed and framework_of(usual_package(module)):
                continue  # such as a script that converts another framework's weights
            if offer := self._offer_of(module, offers, is_needed):
                additions.append(
                    replace(offer, reason=f"{file} imports {module}", is_needed=is_needed)
                )
                present |= self.names_in(offer)
        self.add(additions)

    def supply_framework(self, offers: Sequence[Addition]) -> None:
        """Add a framework and its companions, if the code imports them and nothing brings them."""
        present = self._present()
        offered = {name for offer in offers if offer.chosen.pip for name in self.names_in(offer)}
        lacks_one = self._lacks_framework()
        additions = []
        for module, _ in self.imports.anywhere.most_common():
            package = usual_package(module) or module
            is_offered = any(gives(name, module) for name in offered)
            if framework := framework_of(package):
                is_wanted = lacks_one or (is_offered and self._may_join(framework))
                lacks_one = False
            else:
                is_wanted = is_offered and package in _COMPANIONS
            if is_wanted and not any(gives(name, module) for name in present):
                offer = self._offer_of(module, offers, is_needed=bool(framework))
                if offer:
                    additions.append(replace(offer, reason=f"the code imports {module}"))
        if lacks_one and not FRAMEWORKS[self.axes.cell.framework].project:
            additions += [o for o in offers if any(map(framework_of, self.names_in(o)))][:1]
        self.add(additions)

    def add(self, additions: Sequence[Addition]) -> None:
        """Add those that resolve with the rest, and that need no long compile."""
        waiting = self._new(additions)
        if not waiting:
            return
        is_checked = bool(self.axes.resolved)
        axes = self._axes_with(waiting)
        if is_checked and not (axes and axes.resolved):
            waiting = self._one_by_one(waiting)
            axes = self._axes_with(waiting)
        if axes and (slow := [each for each in waiting if self._is_slow(each, axes.resolved)]):
            for addition in slow:
                self.left_out[addition.title] = (
                    "it would be compiled, and the program starts without it"
                )
            waiting = [each for each in waiting if each not in slow]
            axes = self._axes_with(waiting)
        if axes is None:
            for addition in waiting:
                self.left_out[addition.title] = "it cannot be resolved with the rest"
            return
        self.axes = axes
        self.chosen = self._with(waiting)
        self.taken += waiting

    def names_in(self, addition: Addition) -> set[str]:
        """Return the packages that an addition names."""
        try:
            names = self._names(self.reader.listing(addition.chosen))
            for file in addition.chosen.files:
                if file.extras or file.groups:
                    own = [each for each in self.chosen.files if each.path == file.path]
                    plain = PackageFile(file.path)
                    names -= self._names(self.reader.read(plain)) if own else set()
        except ValueError:
            return set()
        return names

    def _new(self, additions: Sequence[Addition]) -> list[Addition]:
        """Return the additions that are worth trying, each once."""
        waiting = []
        for addition in {each.chosen: each for each in additions}.values():
            if self.chosen + addition.chosen == self.chosen or addition.title in self.left_out:
                continue
            if addition.chosen.pip and {*addition.chosen.pip} <= self._present():
                continue
            if problem := self._problem_alone(addition):
                self.left_out[addition.title] = problem
            else:
                waiting.append(addition)
        return waiting

    def _present(self) -> set[str]:
        listing = self.reader.listing(self.chosen)
        kept = map(name_of, listing.dependencies.kept_lines)
        return {*self.axes.resolved.versions, *self._names(listing), *kept}

    def _names(self, listing: Listing) -> set[str]:
        steering = listing.dependencies
        local = [each for each in steering.references if each.kind is ReferenceKind.FOLDER]
        lines = self.finder.trials.of(Listing.steering(references=local)).lines
        names = {
            each.name for each in applying([*listing.requirements, *lines], self.axes.cell.python)
        }
        names.update(name_of(parse_spec(each).requirement) for each in steering.environment)
        for reference in steering.references:
            names.add(reference.name or canonicalize_name(repository_name(reference.location)))
        return names

    def _offer_of(
        self, module: str, offers: Sequence[Addition], is_needed: bool
    ) -> Addition | None:
        """Return the smallest offer that has a module, or else its well-known package."""
        having = [o for o in offers if any(gives(name, module) for name in self.names_in(o))]
        package = usual_package(module)
        framework = framework_of(package)
        if framework and framework.precedence:  # the axes choose its release
            having = [each for each in having if not each.chosen.pip]
        if not is_needed:  # a whole extra or file is too much for a script on the side
            having = [each for each in having if each.chosen.pip]
        if having:
            return min(having, key=lambda each: len(self.names_in(each)))
        if framework:
            return Addition(package, Chosen(pip=(self._requirement_of(framework, package),)))
        if package:
            return Addition(package, Chosen(pip=(package,)))
        return None

    def _requirement_of(self, framework: Framework, package: str) -> str:
        """Ask for today's major of a framework whose GPU builds have left PyPI."""
        newest, builds = list(releases(framework.name).items())[-1]
        if self.axes.cutoff or self.finder.hints.release or any(b.source == PYPI for b in builds):
            return package
        return f"{package}>={newest.partition('.')[0]}" if framework.rivals else package

    def _problem_alone(self, addition: Addition) -> str:
        try:
            self.reader.listing(self.chosen + addition.chosen)
        except ValueError as error:
            return str(error)
        for reference in self.reader.listing(
            Chosen(pip=addition.chosen.pip)
        ).dependencies.references:
            is_compiled = reference.kind is not ReferenceKind.WHEEL
            if not addition.is_needed and not (is_compiled and self._is_imported(addition)):
                return "the program starts without it"
        return ""

    def _is_imported(self, addition: Addition) -> bool:
        names = self.names_in(addition)
        return any(gives(name, module) for name in names for module in self.imports.anywhere)

    def _is_slow(self, addition: Addition, resolved: Resolved) -> bool:
        """Return True for what compiles CUDA code, or any code that the project does not import."""
        if addition.is_needed:
            return False
        for name in self.names_in(addition) & (resolved.compiled - self.axes.resolved.compiled):
            if name in (*resolved.with_cuda_code, *_SLOW_TO_COMPILE):
                return True
            if addition.chosen.pip and not self._is_imported(addition):
                return True
        return False

    def _one_by_one(self, additions: Sequence[Addition]) -> list[Addition]:
        kept: list[Addition] = []
        for addition in sorted(additions, key=lambda each: not each.is_needed):
            candidates = [addition]
            if addition.is_needed and addition.chosen.pip:  # another release is better than none
                bare = tuple(re.split("[<>=!~]", each)[0] for each in addition.chosen.pip)
                if not any("/" in each for each in bare):
                    candidates.append(Addition(bare[0], Chosen(pip=bare), addition.reason, True))
            fitting = next((each for each in candidates if self._resolves([*kept, each])), None)
            if fitting:
                kept.append(fitting)
            else:
                self.left_out[addition.title] = "it cannot be resolved with the rest"
        return kept

    def _resolves(self, additions: Sequence[Addition]) -> bool:
        axes = self._axes_with(additions)
        return bool(axes and axes.resolved)

    def _axes_with(self, additions: Sequence[Addition]) -> Axes | None:
        """Return the axes with some additions. Only what matters may change the present ones."""
        if not additions:
            return self.axes
        with suppress(ValueError, FailedError):
            listing = self.reader.listing(self._with(additions)) + self.stated
            if not self.chosen or not FRAMEWORKS[self.axes.cell.framework].project:
                return self.finder.find(listing)
            trials = self.finder.trials.of(as_of(listing, self.axes.cutoff))
            resolved = resolve_on(trials, self.axes.cell)
            new = {*resolved.versions, *self._names(listing)} - self._present()
            if any(map(framework_of, new)) or (
                not resolved and any(each.is_needed for each in additions)
            ):
                return self.finder.find(listing)
            return replace(self.axes, resolved=resolved)
        return None

    def _lacks_framework(self) -> bool:
        """Return True unless the project names or imports the framework that it has so far."""
        framework = FRAMEWORKS[self.axes.cell.framework]
        named = self._names(self.reader.listing(self.chosen))
        imported = map(usual_package, self.imports.anywhere)
        return not any(framework_of(name) is framework for name in (*named, *imported))

    def _may_join(self, other: Framework) -> bool:
        """Return True for a second framework that would lead, or that only serves another."""
        precedence = FRAMEWORKS[self.axes.cell.framework].precedence
        return other.precedence > precedence or other.precedence == 0

    def _with(self, additions: Sequence[Addition]) -> Chosen:
        return sum((each.chosen for each in additions), self.chosen)


def package_additions(lines: Sequence[str], reason: str) -> Iterator[Addition]:
    """Yield an addition for each package. A framework's companions follow its release."""
    for line in lines:
        if name_of(line) in _COMPANIONS:
            line = name_of(line)
        yield Addition(line, Chosen(pip=(line,)), reason)
