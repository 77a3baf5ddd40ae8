"""Locks the packages that are compiled, with the wheels and programs that each build needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from packaging.version import Version

from imagebuild.addons import content_of
from imagebuild.compat.undeclared import build_need
from imagebuild.model.cell import Cell, Content, SourcePackage
from imagebuild.model.locked import LockedFile, LockedSource, UndeclaredNeed
from imagebuild.model.origins import DIRECT, PYPI
from imagebuild.probe.nvidia import library_of
from imagebuild.projects.packages.listing import without_login
from imagebuild.resolve.fitting import Fitted
from imagebuild.resolve.references import PinnedPlaces, Tree
from imagebuild.resolve.request import Resolution, ResolveRequest, UnsolvableError, by_name, name_of
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.wheel_contents import WheelReader
from imagebuild.util.tasks import run_all

_AT_ONCE = 8
# Many a `setup.py` imports these without saying so; ninja makes torch's extensions parallel.
_USUAL_BUILD_TOOLS = ("setuptools", "wheel", "packaging", "ninja")
# A build is shown these too, where the image has them.
_OFTEN_IMPORTED = ("pip", "numpy", "cython", "psutil")


@dataclass(frozen=True)
class SourcePackages:
    """The source packages of a cell whose packages have been resolved."""

    cell: Cell
    stack: ResolveRequest
    fixed: Collection[str]  # the packages of the GPU stack
    places: PinnedPlaces
    fitted: Fitted
    resolver: Resolver
    reader: WheelReader

    def locked(self) -> tuple[LockedSource, ...]:
        """Return each with the wheels of its build. Raises UnsolvableError."""
        self._report_ready_wheels()
        return tuple(run_all(self._locked, sorted(self._trees), _AT_ONCE))

    def build_needs(self) -> tuple[UndeclaredNeed, ...]:
        """Return the programs that their build scripts run."""
        needs = []
        for name, tree in self._trees.items():
            for program in tree.metadata.build_programs:
                needs.append(build_need(name, program, self.cell.system_base))
        return tuple(needs)

    @cached_property
    def _content(self) -> Content:
        return content_of(self.cell)

    @property
    def _declared(self) -> set[str]:
        """Those that the matrix names under `packages.source`."""
        return {each.name for each in self._content.sources}

    @cached_property
    def _trees(self) -> dict[str, Tree]:
        """Every package that is compiled, by name."""
        trees = dict(self.places.trees)
        for name in self.fitted.resolution.keys() - self.fitted.wheels.keys():
            file = self.fitted.resolution[name]
            metadata = replace(self.resolver.metadata(file), version=file.version)
            trees[name] = Tree(SourcePackage(name, cuda=metadata.has_cuda_code), metadata, file)
        return trees

    def _locked(self, name: str) -> LockedSource:
        tree = self._trees[name]
        package = tree.package
        if name in self._declared:  # the matrix says how it is compiled, so the lock does not
            package = SourcePackage(name, cuda=False)
        tools = self._build_wheels(tree)
        lacking = [file for file in by_name(tools) if self.fitted.wheels.get(file.name) != file]
        return LockedSource(
            package,
            tree.metadata.version,
            tree.archive,
            tuple(map(self._for_build, lacking)),
            self._seen_by_build(tree, tools),
        )

    def _report_ready_wheels(self) -> None:
        """Warn of each source package whose build would download a wheel in place of compiling."""
        stated = {each.name: dict(each.env) for each in self._content.sources}
        for name, tree in sorted(self._trees.items()):
            variable = tree.metadata.force_build
            if variable and variable not in stated.get(name, ()):
                self.resolver.notify(
                    f"warning: The build of {name} first tries to download a ready wheel, which"
                    " the lock does not cover. To compile it, name it under `packages.source`"
                    f' with `env: {{{variable}: "TRUE"}}`.'
                )

    def _build_wheels(self, tree: Tree) -> Resolution:
        """Return the wheels that a source package needs while it compiles.

        It compiles against the image's own framework, whichever one it asks to be built with.
        """
        image = self.fitted.request
        wheels = self.fitted.wheels
        name = tree.package.name
        extra = [line for each, line in self._content.dependencies.build_requires if each == name]
        own = [r for r in tree.metadata.build_requires if name_of(r) not in map(name_of, extra)]
        for tool in sorted({*map(name_of, own)} & self.places.trees.keys() - self._declared):
            if path := self.places.trees[tool].package.path:
                raise UnsolvableError(
                    f"{name} is built with {tool}, which is the folder {path}. A build takes only"
                    f" wheels, so make one of {tool} and name that in the folder's place."
                )
        preferred = {**dict(image.preferred), **{name: w.version for name, w in wheels.items()}}
        request = ResolveRequest(
            image.system,
            requirements=(*own, *extra, *_USUAL_BUILD_TOOLS),
            excluded=(*self.fixed, *image.only_wheels),
            preferred=tuple(preferred.items()),
            exclude_newer=image.exclude_newer,
            placed=image.placed,
            other_indexes=image.other_indexes,
            direct={n: file for n, file in image.direct.items() if n in map(name_of, own)},
            compiles=False,
        )
        # The framework's bound on setuptools holds while it compiles extensions, if it can.
        bounds = [line for line in image.requirements if name_of(line) in _USUAL_BUILD_TOOLS]
        try:
            try:
                _, answer = self.resolver.settle(request.adding(constraints=bounds))
            except UnsolvableError:
                _, answer = self.resolver.settle(request)
        except UnsolvableError as fault:
            raise UnsolvableError(f"{name} cannot be built: {fault.explanation}") from fault
        return answer.files

    def _for_build(self, wheel: LockedFile) -> LockedFile:
        """Return a build's wheel with PyPI or an address as its source. Its stage needs that."""
        if wheel.source == PYPI:
            return wheel
        copy = self.resolver.wheel_of(wheel.name, Version(wheel.version), self.stack.system)
        if copy and copy.sha256 == wheel.sha256:
            return copy
        if wheel.address.startswith("file:"):
            raise UnsolvableError(
                f"A source package is built with {wheel.filename}, from a folder of wheels. List"
                f" {wheel.name} under `packages.pip`, so that the image has it."
            )
        return replace(wheel, source=DIRECT, address=without_login(self.resolver.url_of(wheel)))

    def _seen_by_build(self, tree: Tree, tools: Resolution) -> tuple[str, ...] | None:
        """Return the image's wheels that a source package's build may use, or None for all."""
        if tree.metadata.requires is None:
            return None
        wheels = self.fitted.wheels
        lines = [*self.stack.requirements, *tools, *_OFTEN_IMPORTED, *filter(library_of, wheels)]
        lines += [*tree.metadata.build_requires, *tree.metadata.requires]
        waiting = self.stack.system.needed(lines)
        seen: set[tuple[str, frozenset[str]]] = set()
        while waiting:
            wanted = waiting.pop()
            name = name_of(wanted.name)
            extras = frozenset(wanted.extras)
            if (name, extras) in seen:
                continue
            seen.add((name, extras))
            needs: Sequence[str] = ()
            if name in self._trees:
                needs = self._trees[name].metadata.requires or ()
            elif name in wheels and not library_of(name):
                needs = self.reader.listing(wheels[name]).requires
            waiting += self.stack.system.needed(needs, extras)
        return tuple(sorted({name for name, _ in seen if name in wheels}))
