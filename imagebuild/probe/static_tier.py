"""Gathers the facts that need no GPU. One child imports the framework while files are read."""

from __future__ import annotations

import os
import pickle
import subprocess
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable

from . import facts, links, sums, system
from .driver import has_driver
from .facts import DONE, FAILED, STARTED, Kernels, LoadedLibrary, ProbeRequest, StepOutcome
from .fatbin import read_gpu_code
from .frameworks import framework_probe
from .libraries import KINDS, Loaded, identify, of_kind, on_search_path
from .packages import Installed, installed_packages, normalised
from .steps import (
    Channel,
    Child,
    NeedsDriverError,
    NotApplicableError,
    StepError,
    ending,
    isolated,
    tail,
)

if TYPE_CHECKING:
    from .frameworks import Framework


def gather(channel: Channel, request: ProbeRequest, found: tuple[str, Path] | None) -> None:
    packages = installed_packages()
    channel.send(
        system=system.describe_system(),
        framework=found[0] if found else None,
        packages=[installed.package for installed in packages.values()],
    )
    if found:
        _examine_framework(channel, request, *found, packages)
    channel.send(shm=system.try_shared_memory(), memlock=system.try_locked_memory())
    for name, command in request.commands.items():
        channel.outcome(name, StepOutcome(STARTED))
        channel.outcome(name, _run_command(command))


def _examine_framework(
    channel: Channel, request: ProbeRequest, name: str, site: Path, packages: dict[str, Installed]
) -> None:
    framework = framework_probe(name)
    # The child leaves here what it loaded, which must outlive a later crash.
    note = Path(tempfile.mkdtemp(), "loaded")
    child = Child(partial(_exercise, channel, request, name, packages, note))

    candidates = (path for glob in framework.KERNEL_LIBRARIES for path in sorted(site.glob(glob)))
    channel.send(kernels=next(iter(read_kernels(candidates)), facts.Kernels("")))
    for package in request.compiled:
        installed = packages.get(normalised(package))
        channel.send(extensions={package: read_kernels(installed.libraries() if installed else [])})
    traced = links.trace(links.native_libraries(framework, site, packages.values()))

    try:
        child.result()
    except StepError as error:
        channel.outcome(facts.CRASH, StepOutcome(FAILED, str(error)))
    loaded = pickle.loads(note.read_bytes()) if note.exists() else None
    channel.send(links=links.describe_links(name, site, traced, loaded, [*packages.values()]))
    # If the framework would not load, what the loader chooses for it may show why.
    _describe_libraries(channel, loaded or Loaded(traced.found), site)


def _exercise(
    channel: Channel, request: ProbeRequest, name: str, packages: dict[str, Installed], note: Path
) -> None:
    framework = framework_probe(name)

    def start() -> str:
        import_module(name)
        return ""

    def load() -> str:
        build = framework.build()
        channel.send(build=build)
        if build.cuda is not None:
            note.write_bytes(pickle.dumps(framework.load_libraries()))
        return ""

    if not channel.attempt(facts.IMPORT, partial(_unless_driverless, start)):
        return
    channel.attempt(facts.LOAD, load)
    channel.attempt(facts.NUMPY, partial(_round_trip, framework))
    for package, modules in request.compiled.items():
        installed = packages.get(normalised(package))
        imports = partial(import_extensions, installed, modules)
        channel.attempt(facts.COMPILED + package, partial(_unless_driverless, imports))
    channel.attempt(facts.COMPUTATION, partial(_compute, framework))
    for step_name, step in framework.EXTRA_STEPS.items():
        channel.attempt(step_name, step)


def _unless_driverless(step: Callable[[], str]) -> str:
    """Run a step that imports native code. A failure for want of the driver is no fault."""
    try:
        return step()
    except Exception as error:
        if f"{facts.DRIVER_LIBRARY}: cannot open" in str(error) and not has_driver():
            raise NeedsDriverError from error
        raise


def _compute(framework: Framework) -> str:
    sums.expect(framework.product(None), sums.PRODUCT)
    sums.expect(framework.convolution(None), sums.CONVOLUTION)
    return "a matrix product and a convolution gave the right results on the CPU"


def _round_trip(framework: Framework) -> str:
    if not find_spec("numpy"):
        raise NotApplicableError("NumPy is not installed")
    import numpy

    back = framework.round_trip(numpy.array(sums.MATRIX, dtype="float32"))
    if not isinstance(back, numpy.ndarray):
        raise StepError(f"a {type(back).__name__} came back")
    sums.expect(back.tolist(), sums.MATRIX)
    return f"an array of NumPy {numpy.__version__} went in and came back"


def _describe_libraries(channel: Channel, loaded: Loaded, site: Path) -> None:
    within_reach = [*on_search_path(), *map(str, site.glob("nvidia/*/lib/*"))]
    for kind in KINDS:
        paths = of_kind(loaded.files, kind)
        libraries = [identify(kind, path) for path in paths]
        if kind in loaded.linked_in:
            libraries.append(LoadedLibrary(None, loaded.linked_in[kind]))
        copies = {os.path.realpath(path) for path in of_kind(within_reach, kind)} - set(paths)
        channel.send(loaded={kind: libraries}, copies={kind: sorted(copies)})


def _run_command(command: str) -> StepOutcome:
    # A file, not a pipe: something that the command leaves running would hold a pipe open.
    with tempfile.TemporaryFile() as log:
        try:
            status = subprocess.call(
                ["/bin/sh", "-c", command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        except (OSError, ValueError) as error:
            return StepOutcome(FAILED, str(error))
        return (
            StepOutcome(FAILED, ending(status), tail(log.fileno())) if status else StepOutcome(DONE)
        )


def read_kernels(libraries: Iterable[Path]) -> list[Kernels]:
    """One entry for each library that has GPU code, or cannot be read."""
    found = []
    for library in libraries:
        try:
            with library.open("rb") as stream:
                sass, ptx = read_gpu_code(stream)
        except (OSError, ValueError) as error:
            found.append(Kernels(str(library), error=str(error)))
        else:
            found += [Kernels(str(library), sass, ptx)] if sass or ptx else []
    return found


def import_extensions(installed: Installed | None, modules: list[str]) -> str:
    """Import `modules`, or else every extension that the package has."""
    if installed is None:
        raise StepError("it is not installed")
    paths = (path.relative_to(installed.folder.parent) for path in installed.libraries())
    names = ([*path.parent.parts, path.name.partition(".")[0]] for path in paths)
    modules = modules or [".".join(name) for name in names if all(map(str.isidentifier, name))]
    if not modules:
        raise NotApplicableError("it has no compiled extension")
    for module in modules:
        isolated(partial(_import, module))
    return f"imported {', '.join(modules)}"


def _import(module: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        # A library of operators has no module in it. It has been loaded all the same.
        if "does not define module export function" not in str(error):
            raise StepError(f"import {module}: {error}") from error
