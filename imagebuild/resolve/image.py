"""Locks one cell: Python and nvcc, then the framework and NVIDIA's libraries, then the rest."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from imagebuild.addons import needs_nvcc
from imagebuild.compat.bases import compiler_findings, describe_base, header_wheels
from imagebuild.compat.cuda import find_toolkit, toolkit_for
from imagebuild.compat.forward import forward_files
from imagebuild.compat.judge import Judgement
from imagebuild.compat.wheels import read_stamps
from imagebuild.fetch import conda
from imagebuild.fetch.downloads import remote_wheel
from imagebuild.fetch.index import file_url
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build, LibraryNeed, library_name
from imagebuild.model.cell import AUTO, Cell
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.locked import Lock, LockedFile, LockedImage
from imagebuild.model.origins import PYPI
from imagebuild.model.own_base import OwnBase
from imagebuild.model.stack import Stack
from imagebuild.model.versions import minor_of, numbers
from imagebuild.resolve.checksums import compiler_specs, conda_checksum, prefix_specs, python_specs
from imagebuild.resolve.conda_packages import (
    Environment,
    solve_prefix,
    sort_environment,
    without_shadows,
)
from imagebuild.resolve.newer import cuda_libraries
from imagebuild.resolve.own_bases import (
    base_request,
    beyond_base,
    clash_remedy,
    refuse_conda_packages,
)
from imagebuild.resolve.packages import PackageResolver
from imagebuild.resolve.references import ReferenceReader
from imagebuild.resolve.request import (
    Answer,
    Resolution,
    ResolveRequest,
    TargetSystem,
    UnsolvableError,
    by_name,
)
from imagebuild.resolve.resolver import Resolver
from imagebuild.resolve.uv import resolve
from imagebuild.site.settings import Site

# What a Dockerfile's fetch stage installs with. They are the releases that imagebuild itself uses.
FETCH_TOOLS = ("py-rattler>=0.30,<0.31", "uv>=0.13,<0.14")
_FETCH_TOOLS_PYTHON = "3.10"  # their wheels also serve every later Python
_Files = tuple[LockedFile, ...]


@dataclass(frozen=True)
class CellParts:
    """The parts of an image that do not depend on its Python packages."""

    system: TargetSystem
    python: _Files
    compiler: _Files
    fetch_tools: _Files
    environment: Environment


class SharedParts:
    """Resolves Python, nvcc and the fetch tools once for all the cells that can share them."""

    def __init__(self, previous: Lock, resolver: Resolver) -> None:
        self._resolver = resolver
        self._site = resolver.site
        self._guard = threading.Lock()
        self._known: dict[tuple[str, ...], _Files] = {}
        for id_, image in previous.images.items():
            if image.python:
                self._known["python", previous.inputs[id_].python] = image.python
            if image.compiler:
                self._known["compiler", previous.inputs[id_].compiler] = image.compiler
        pins = set()
        for image in previous.images.values():
            for file in image.clients:
                pins.add((file.name, file.version))
        self._tool_pins = tuple(sorted(pins))

    def of(self, cell: Cell) -> CellParts:
        """Return a cell's parts, and resolve those that no other cell has."""
        glibc = describe_base(cell.system_base).glibc

        def solve(kind: str, specs: tuple[str, ...]) -> _Files:
            solved = partial(conda.solve, specs, cell.platform, glibc, self._site)
            if specs:
                return self._cached((kind, conda_checksum(cell, specs)), solved)
            return ()

        fetching = TargetSystem(_FETCH_TOOLS_PYTHON, glibc, cell.platform)
        tools = self._cached(("tools", fetching.uv_platform), lambda: self._fetch_tools(fetching))
        environment = sort_environment(cell, self._resolver)
        compiler = solve("compiler", compiler_specs(cell))
        if base := cell.own_base:
            refuse_conda_packages(cell, base, environment)
            system = TargetSystem(base.claims.stack.python, glibc, cell.platform)
            return CellParts(system, (), compiler, tools, environment)
        own = ("python", conda_checksum(cell, prefix_specs(cell)))
        python = self._known.get(own) or solve("python", python_specs(cell))
        if prefix_specs(cell) != python_specs(cell):
            python = self._cached(
                own, partial(solve_prefix, cell, python, environment, self._resolver)
            )
        version = next(file.version for file in python if file.name == "python")
        return CellParts(
            TargetSystem(version, glibc, cell.platform), python, compiler, tools, environment
        )

    def _cached(self, key: tuple[str, ...], make: Callable[[], _Files]) -> _Files:
        with self._guard:
            if key not in self._known:
                self._known[key] = make()
            return self._known[key]

    def _fetch_tools(self, system: TargetSystem) -> _Files:
        try:
            request = ResolveRequest(system, FETCH_TOOLS, preferred=self._tool_pins)
            return by_name(resolve(request, self._site).files)
        except UnsolvableError as error:
            raise FailedError(
                f"The package index lacks what a Dockerfile installs with. {error.explanation}",
                "Check the mirror's address. It must serve uv and py-rattler too.",
            ) from error


def lock_image(
    judgement: Judgement,
    shared: SharedParts,
    preferred: Sequence[tuple[str, str]],
    folder: Path,
    resolver: Resolver,
    references: ReferenceReader,
) -> LockedImage:
    """Resolve one cell to exact files. Raise FailedError if that cannot be done."""
    cell = judgement.cell
    build = judgement.build
    parts = shared.of(judgement.cell)
    system = parts.system
    if build is None:
        raise FailedError(
            f"No build of {cell.framework} {cell.version} for CUDA {cell.cuda} was found.",
            "Choose another release or CUDA: `allow` cannot make up for a missing build.",
        )
    if Cause.GLIBC_TOO_OLD in cell.allow:
        system = replace(system, glibc=max(system.glibc, build.glibc, key=numbers))
    base = cell.own_base
    if base:
        cuda, pins, request, files = _base_stack(cell, base, build, system, preferred, resolver)
    else:
        cuda, pins, request, files = _own_stack(judgement, build, system, preferred, resolver)
    try:
        packages = PackageResolver(
            judgement, folder, request, files, pins, parts.environment, resolver, references
        ).resolve()
    except UnsolvableError as error:
        remedy = (
            "The axes fix the framework and NVIDIA's libraries. Name another version under"
            " `packages`, or change the axes to suit the package."
        )
        if base:
            remedy = clash_remedy(base)
        raise _failed(Cause.PACKAGE_CONFLICT, error.explanation, remedy) from error
    fitted = packages.fitted
    sources = packages.sources
    with_cuda = [source.package.name for source in sources if source.package.cuda]
    if with_cuda and not needs_nvcc(cell):
        if _can_have_nvcc(cell, with_cuda, resolver.notify):
            with_nvcc = replace(judgement, cell=replace(cell, compiles_cuda=True))
            chosen = [(name, file.version) for name, file in fitted.resolution.items()]
            return lock_image(with_nvcc, shared, chosen, folder, resolver, references)
        sources = tuple(replace(s, package=replace(s.package, cuda=False)) for s in sources)
    if lacking := parts.environment.lacking:
        resolver.notify(
            f"warning: {cell.id} lacks {', '.join(lacking)} of its conda environment, which neither"
            " conda-forge nor PyPI has. Add what you need of those under `packages.apt`."
        )
    is_bare = prefix_specs(cell) == python_specs(cell)
    if base:
        stack = base.claims.stack
    else:
        stack = _stack(judgement, build, fitted.resolution, cuda, system.python)
    image = LockedImage(
        id=cell.id,
        stack=stack,
        base_digest=None,
        python=parts.python if is_bare else without_shadows(parts.python, fitted.resolution),
        wheels=by_name(fitted.wheels),
        clients=parts.fetch_tools,
        overrides=packages.overrides,
        compiler=parts.compiler,
        sources=sources,
        system_libraries=fitted.system_libraries,
        left_out=fitted.left_out,
        excused=tuple(sorted(fitted.excused)),
        needs=packages.build_needs,
        forward_driver=forward_files(cell),
    )
    return beyond_base(image, base) if base else image


class _ResolvedStack(NamedTuple):
    """What the packages of an image are resolved around."""

    cuda: str
    cuda_pins: Mapping[str, str]
    request: ResolveRequest
    files: Resolution


def _own_stack(
    judgement: Judgement,
    build: Build,
    system: TargetSystem,
    preferred: Sequence[tuple[str, str]],
    resolver: Resolver,
) -> _ResolvedStack:
    cell = judgement.cell
    cuda, pins = cuda_libraries(cell, build, resolver.site)
    try:
        request, files = _resolve_stack(judgement, build, pins, system, preferred, resolver)
    except UnsolvableError as error:
        remedy = (
            "Choose other versions for the cell. With a mirror, check that it has these wheels."
        )
        raise _failed(Cause.NO_SOURCE, error.explanation, remedy) from error
    if FRAMEWORKS[build.framework].project:
        _check_variant(build, cuda, files, resolver.site, resolver.notify)
    if _keeps_own_cuda(cell, build) and find_toolkit(cell.cuda, cell.platform):
        arrived = {name: f"=={file.version}" for name, file in files.items()}
        cuda = toolkit_for(cell, replace(build, declared=arrived)).release
    _stack(judgement, build, files, cuda, system.python)  # a wrong mirror is the likelier fault
    return _ResolvedStack(cuda, pins, request, files)


def _base_stack(
    cell: Cell,
    base: OwnBase,
    build: Build,
    system: TargetSystem,
    preferred: Sequence[tuple[str, str]],
    resolver: Resolver,
) -> _ResolvedStack:
    cuda, pins = cuda_libraries(replace(cell, cuda=base.claims.stack.cuda), build, resolver.site)
    try:
        request, answer = resolver.settle(base_request(cell, base, build, pins, system, preferred))
    except UnsolvableError as error:
        message = f"The packages of the base {base.name} cannot be found: {error.explanation}"
        remedy = "With a mirror, check that it has the wheels that the base was built from."
        raise _failed(Cause.NO_SOURCE, message, remedy) from error
    return _ResolvedStack(cuda, pins, request, answer.files)


def _can_have_nvcc(cell: Cell, packages: Sequence[str], notify: Callable[[str], None]) -> bool:
    """Return True if the cell can compile these packages' CUDA code, and tell the user."""
    fact = f"{cell.id}: {' and '.join(packages)} must be compiled, and may have CUDA code."
    findings = compiler_findings(minor_of(cell.cuda), cell.platform, cell.system_base)
    for finding in findings:
        if finding.is_error:
            notify(f"warning: {fact} {finding.message} {finding.remedy}")
            return False
    notify(f"{fact} nvcc is supplied for that.")
    return True


def _stack(judgement: Judgement, build: Build, files: Resolution, cuda: str, python: str) -> Stack:
    def used(library: str, need: LibraryNeed) -> str:
        name = library_name(library, build.cuda)
        if need.own:
            return need.own
        if name not in files:
            raise _failed(
                Cause.CUDA_MISMATCH,
                f"The build for CUDA {build.cuda} asks for {name}, and the wheel that the index"
                f" {build.source} gave does not.",
                f"Check the mirror of {build.source}: it must hold no other variant.",
            )
        return files[name].version

    return Stack(
        framework=build.framework,
        version=build.version,
        variant=build.cuda,
        cuda=cuda,
        cudnn=used("cudnn", build.cudnn),
        nccl=used("nccl", build.nccl) if build.nccl else None,
        python=python,
        linked_in=build.linked_in,
        gpu_code=build.gpu_code,
        lowest_driver=judgement.lowest_driver,
        forward_driver=judgement.forward_driver,
    )


def _failed(cause: Cause, message: str, remedy: str) -> FailedError:
    return FailedError(message, findings=[Finding(cause, Severity.ERROR, message, remedy)])


def _resolve_stack(
    judgement: Judgement,
    build: Build,
    pins: Mapping[str, str],
    system: TargetSystem,
    preferred: Sequence[tuple[str, str]],
    resolver: Resolver,
) -> tuple[ResolveRequest, Resolution]:
    """Resolve the framework and NVIDIA's libraries, with `pins` as the versions of CUDA's wheels.

    A version becomes an override only if a declared range had to give way to it.
    """
    cell = judgement.cell
    framework = FRAMEWORKS[build.framework]
    cudnn = library_name("cudnn", cell.cuda)
    nccl = library_name("nccl", cell.cuda)
    named = []
    exact = {}
    for name, axis in ((cudnn, cell.cudnn), (nccl, cell.nccl)):
        if axis != AUTO:
            named.append(name)
        # `==2.26.2.*` also matches 2.26.2.post1, which no package's pin of 2.26.2 accepts.
        if len(numbers(axis)) > 2:
            exact[name] = axis
    first = {**pins, **exact}
    request, answer = resolver.settle(
        ResolveRequest(
            system,
            requirements=(*framework.requirements(build), *named, *header_wheels(cell), "pip"),
            preferred=(*(pin for pin in preferred if pin[0] not in first), *first.items()),
            vendor=build.source,
            from_vendor=() if build.source == PYPI else (framework.project, *framework.companions),
            only_wheels=(*framework.distributions(build), *framework.companions),
        )
    )
    wanted = [{cudnn: judgement.cudnn_specifier}, {nccl: judgement.nccl_specifier}]
    if not _keeps_own_cuda(cell, build):
        wanted.append({name: f"=={version}" for name, version in pins.items()})
    # Enforcing one group can move an earlier one, so each round looks at them all.
    while wrong := _first_unmet(wanted, answer.files):
        request, answer = _enforce(wrong, request, resolver)
    return request, answer.files


def _keeps_own_cuda(cell: Cell, build: Build) -> bool:
    """Return True for a vendor's build on its own CUDA minor. It keeps pins that the data lacks."""
    return build.source != PYPI and cell.cuda == build.cuda


def _first_unmet(groups: Sequence[Mapping[str, str]], resolution: Resolution) -> tuple[str, ...]:
    """Return the unmet requirements of the first group that has any."""
    for group in groups:
        unmet = []
        for name, specifier in group.items():
            file = resolution.get(name)
            if file and not SpecifierSet(specifier).contains(file.version, prereleases=True):
                unmet.append(name + specifier)
        if unmet:
            return tuple(unmet)
    return ()


def _enforce(
    wrong: tuple[str, ...], request: ResolveRequest, resolver: Resolver
) -> tuple[ResolveRequest, Answer]:
    try:
        return resolver.settle(replace(request, constraints=request.constraints + wrong))
    except UnsolvableError:
        return resolver.settle(replace(request, overrides=request.overrides + wrong))


def _check_variant(
    build: Build, cuda: str, resolution: Resolution, site: Site, notify: Callable[[str], None]
) -> None:
    """Raise FailedError if the index gave another variant of the framework than the build.

    `==2.8.0` also matches `2.8.0+cpu`, and some vendors give every variant one version.
    """
    framework = FRAMEWORKS[build.framework]
    wheel = resolution[framework.project]
    wanted = Version(build.wheel_version)
    if Version(wheel.version) != wanted:
        raise _wrong_variant(wheel, build)
    for name in resolution.keys() & framework.companions:
        if Version(resolution[name].version).local not in (None, wanted.local):
            raise _wrong_variant(resolution[name], build)
    runtime = resolution.get(library_name("cuda-runtime", cuda))
    if runtime and minor_of(runtime.version) != minor_of(cuda):
        raise _wrong_variant(wheel, build, f", which asks for CUDA {minor_of(runtime.version)}")
    if build.source != PYPI and wanted.local is None:
        with remote_wheel(file_url(wheel, site), wheel.filename, site) as contents:
            stamp = read_stamps(build.framework, contents).get("cuda")
        if stamp is None:
            notify(f"{wheel.filename} does not say which CUDA it is for. Verification will check.")
        elif framework.vendor_source(minor_of(stamp)) != build.source:
            raise _wrong_variant(wheel, build, f", which is for CUDA {stamp}")


def _wrong_variant(wheel: LockedFile, build: Build, detail: str = "") -> FailedError:
    return _failed(
        Cause.CPU_BUILD if "+cpu" in wheel.version else Cause.CUDA_MISMATCH,
        f"The index {wheel.source} gave {wheel.filename}{detail}, and not the build for CUDA"
        f" {build.cuda}.",
        f"Check the mirror of {wheel.source} in the site settings: it must hold no other variant.",
    )
