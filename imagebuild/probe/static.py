"""Gathers the static tier's facts. A child process runs the framework, since that may crash."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Iterable

from . import facts, libraries, steps, system, workload
from .compilers import compiler_steps
from .driver import needing_driver
from .facts import (
    DONE,
    FAILED,
    STARTED,
    KernelTargets,
    LoadedLibrary,
    ProbeRequest,
    StepOutcome,
)
from .fatbin import read_gpu_code
from .frameworks import framework_probe
from .imports import import_tasks
from .libraries import LoadResult, findable_libraries, identify_library, library_files
from .packages import describe_libraries, import_extensions, own_modules
from .steps import HostChannel, NotApplicableError, StepError
from .system import Distribution, installed_packages, normalise_name

if TYPE_CHECKING:
    from .frameworks import FrameworkProbe


def static_tier(
    channel: HostChannel, request: ProbeRequest, found: tuple[str, Path] | None
) -> None:
    """Send the static tier's facts. `found` is the framework's name and site-packages, if any."""
    packages = installed_packages()
    channel.send(
        system=system.describe_system(),
        framework=found[0] if found else None,
        packages=[installed.package for installed in packages.values()],
        own_modules=own_modules(request, packages),
    )
    if found:
        tasks = import_tasks(channel, request, packages)
        for name, step in compiler_steps(channel, request.targets).items():
            tasks.append(partial(channel.attempt_apart, name, step))
        workers = steps.start_tasks(tasks)
        _examine_framework(channel, request, *found, packages)
        for worker in workers:
            worker.result()
    channel.send(shm=system.try_shared_memory(), memlock=system.try_locked_memory())
    _run_commands(channel, request)


def repeat_steps(channel: HostChannel, request: ProbeRequest) -> None:
    """Run only the imports that the request singles out, and its commands."""
    if request.only:
        packages = installed_packages()
        channel.send(own_modules=own_modules(request, packages))
        tasks = import_tasks(channel, request, packages)
        for package in request.compiled:
            step = partial(_import_framework_and_extensions, request, package, packages)
            name = facts.COMPILED + package
            if name in request.only:
                tasks.append(partial(channel.attempt_apart, name, partial(needing_driver, step)))
        for worker in steps.start_tasks(tasks):
            worker.result()
    _run_commands(channel, request)


def _import_framework_and_extensions(
    request: ProbeRequest, package: str, packages: dict[str, Distribution]
) -> str:
    sys.path.insert(0, "")
    module = request.framework and framework_probe(request.framework).MODULE
    if module:
        import_module(module)
    return import_extensions(packages.get(normalise_name(package)), request.compiled[package])


def _run_commands(channel: HostChannel, request: ProbeRequest) -> None:
    for name, command in request.commands.items():
        channel.outcome(name, StepOutcome(STARTED))
        channel.outcome(name, _run_command(command))


def _examine_framework(
    channel: HostChannel,
    request: ProbeRequest,
    name: str,
    site: Path,
    packages: dict[str, Distribution],
) -> None:
    """Send the framework's facts. A child process runs it while this one reads its files."""
    framework = framework_probe(name)
    # The child saves what it loaded to a file, so that a later crash does not lose it.
    saved = Path(tempfile.mkdtemp(), "loaded")
    child = steps.ForkedCall(partial(_run_framework_steps, channel, request, name, packages, saved))

    paths = []
    for pattern in framework.KERNEL_LIBRARIES:
        paths += sorted(site.glob(pattern))
    channel.send(kernels=next(iter(_read_kernels(paths)), KernelTargets("")))
    for package in request.compiled:
        installed = packages.get(normalise_name(package))
        kernels = _read_kernels(installed.libraries() if installed else [])
        channel.send(extensions={package: kernels})
    folders = framework.NATIVE_FOLDERS
    optional = framework.OPTIONAL_LIBRARIES
    traced = libraries.trace(libraries.native_libraries(folders, optional, site, packages.values()))
    stack = libraries.stack_packages(folders, site, packages.values())
    channel.send(libraries=describe_libraries(packages, stack))

    try:
        child.result()
    except StepError as error:
        channel.outcome(facts.CRASH, StepOutcome(FAILED, str(error)))
    loaded = pickle.loads(saved.read_bytes()) if saved.exists() else None
    channel.send(links=libraries.describe_links(name, site, traced, loaded, [*stack.values()]))
    # If the framework did not load, the libraries that the loader would choose may show why.
    _send_libraries(channel, loaded or LoadResult(traced.found), site)


def _run_framework_steps(
    channel: HostChannel,
    request: ProbeRequest,
    name: str,
    packages: dict[str, Distribution],
    saved: Path,
) -> None:
    framework = framework_probe(name)
    sys.path.insert(0, "")  # as for the user's own program, where a file can shadow a package

    def import_framework() -> str:
        if framework.MODULE:
            import_module(framework.MODULE)
        return ""

    def load() -> str:
        build = framework.build_info()
        channel.send(build=build)
        if build.cuda is not None:
            saved.write_bytes(pickle.dumps(framework.load_libraries()))
        return ""

    if not channel.attempt(facts.IMPORT, partial(needing_driver, import_framework)):
        return
    channel.attempt(facts.LOAD, load)
    channel.attempt(facts.NUMPY, partial(_numpy_round_trip, framework))
    for package, modules in request.compiled.items():
        installed = packages.get(normalise_name(package))
        imports = partial(import_extensions, installed, modules)
        channel.attempt(facts.COMPILED + package, partial(needing_driver, imports))
    channel.attempt(facts.COMPUTATION, partial(_compute_on_cpu, framework))
    for step_name, step in framework.EXTRA_STEPS.items():
        channel.attempt(step_name, step)


def _compute_on_cpu(framework: FrameworkProbe) -> str:
    workload.expect(framework.product(None), workload.PRODUCT)
    workload.expect(framework.convolution(None), workload.CONVOLUTION)
    return "a matrix product and a convolution gave the right results on the CPU"


def _numpy_round_trip(framework: FrameworkProbe) -> str:
    if not find_spec("numpy"):
        raise NotApplicableError("NumPy is not installed")
    import numpy

    back = framework.round_trip(numpy.array(workload.MATRIX, dtype="float32"))
    if not isinstance(back, numpy.ndarray):
        raise StepError(f"a {type(back).__name__} came back")
    workload.expect(back.tolist(), workload.MATRIX)
    return f"an array of NumPy {numpy.__version__} went in and came back"


def _send_libraries(channel: HostChannel, loaded: LoadResult, site: Path) -> None:
    """Send the loaded copies of the CUDA runtime, cuDNN and NCCL, and the unused copies."""
    reachable = [*findable_libraries(), *map(str, site.glob("nvidia/*/lib/*"))]
    for kind in (facts.CUDART, facts.CUDNN, facts.NCCL):
        paths = library_files(loaded.files, kind)
        libraries = [identify_library(kind, path) for path in paths]
        if kind in loaded.linked_in:
            libraries.append(LoadedLibrary(None, loaded.linked_in[kind]))
        copies = {os.path.realpath(path) for path in library_files(reachable, kind)} - set(paths)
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
        if status:
            return StepOutcome(FAILED, steps.describe_exit(status), steps.log_tail(log.fileno()))
        return StepOutcome(DONE)


def _read_kernels(libraries: Iterable[Path]) -> list[KernelTargets]:
    """Return an entry for each library that has GPU code or cannot be read."""
    found = []
    for library in libraries:
        try:
            with library.open("rb") as stream:
                sass, ptx = read_gpu_code(stream)
        except (OSError, ValueError) as error:
            found.append(KernelTargets(str(library), error=str(error)))
        else:
            found += [KernelTargets(str(library), sass, ptx)] if sass or ptx else []
    return found
