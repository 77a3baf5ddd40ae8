"""Gathers the facts of each tier. A child process runs the framework, since that may crash."""

from __future__ import annotations

import os
import pickle
import subprocess
import tempfile
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterable

from . import facts, libraries, steps, system, workload
from .driver import describe_driver, has_driver
from .facts import (
    CRASH,
    DONE,
    FAILED,
    GPU_STEPS,
    STARTED,
    KernelTargets,
    LoadedLibrary,
    ProbeRequest,
    StepOutcome,
)
from .fatbin import read_gpu_code
from .frameworks import framework_probe
from .libraries import LoadResult, findable_libraries, identify_library, library_files
from .steps import HostChannel, NeedsDriverError, NotApplicableError, StepError, run_forked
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
    )
    if found:
        _examine_framework(channel, request, *found, packages)
    channel.send(shm=system.try_shared_memory(), memlock=system.try_locked_memory())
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

    paths = (path for glob in framework.KERNEL_LIBRARIES for path in sorted(site.glob(glob)))
    channel.send(kernels=next(iter(_read_kernels(paths)), KernelTargets("")))
    for package in request.compiled:
        installed = packages.get(normalise_name(package))
        kernels = _read_kernels(installed.libraries() if installed else [])
        channel.send(extensions={package: kernels})
    traced = libraries.trace(libraries.native_libraries(framework, site, packages.values()))

    try:
        child.result()
    except StepError as error:
        channel.outcome(facts.CRASH, StepOutcome(FAILED, str(error)))
    loaded = pickle.loads(saved.read_bytes()) if saved.exists() else None
    channel.send(links=libraries.describe_links(name, site, traced, loaded, [*packages.values()]))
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

    def import_framework() -> str:
        import_module(name)
        return ""

    def load() -> str:
        build = framework.build_info()
        channel.send(build=build)
        if build.cuda is not None:
            saved.write_bytes(pickle.dumps(framework.load_libraries()))
        return ""

    if not channel.attempt(facts.IMPORT, partial(_detect_missing_driver, import_framework)):
        return
    channel.attempt(facts.LOAD, load)
    channel.attempt(facts.NUMPY, partial(_numpy_round_trip, framework))
    for package, modules in request.compiled.items():
        installed = packages.get(normalise_name(package))
        imports = partial(_import_extensions, installed, modules)
        channel.attempt(facts.COMPILED + package, partial(_detect_missing_driver, imports))
    channel.attempt(facts.COMPUTATION, partial(_compute_on_cpu, framework))
    for step_name, step in framework.EXTRA_STEPS.items():
        channel.attempt(step_name, step)


def _detect_missing_driver(step: Callable[[], str]) -> str:
    """Run a step that imports native code. Raise NeedsDriverError if it misses the driver."""
    try:
        return step()
    except Exception as error:
        if f"{facts.DRIVER_LIBRARY}: cannot open" in str(error) and not has_driver():
            raise NeedsDriverError from error
        raise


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


def _import_extensions(installed: Distribution | None, modules: list[str]) -> str:
    """Import `modules`, or else every extension that the package has."""
    if installed is None:
        raise StepError("it is not installed")
    paths = (path.relative_to(installed.folder.parent) for path in installed.libraries())
    names = ([*path.parent.parts, path.name.partition(".")[0]] for path in paths)
    modules = modules or [".".join(name) for name in names if all(map(str.isidentifier, name))]
    if not modules:
        raise NotApplicableError("it has no compiled extension")
    for module in modules:
        steps.run_forked(partial(_import_extension, module))
    return f"imported {', '.join(modules)}"


def _import_extension(module: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        # A library of operators defines no Python module, but this error means that it loaded.
        if "does not define module export function" not in str(error):
            raise StepError(f"import {module}: {error}") from error


def gpu_tier(channel: HostChannel, name: str) -> None:
    """Send what the driver reports and, if it has a GPU, the outcomes of the GPU steps."""
    driver = describe_driver()
    channel.send(framework=name, driver=driver)
    if not driver.devices:
        return
    try:
        run_forked(partial(_run_gpu_steps, channel, name, len(driver.devices)))
    except StepError as error:
        channel.outcome(CRASH, StepOutcome(FAILED, str(error)))


def _run_gpu_steps(channel: HostChannel, name: str, count: int) -> None:
    framework = framework_probe(name)
    gpus = "1 GPU" if count == 1 else f"{count} GPUs"

    def on_each_gpu(compute: Callable[[int], Any], expected: Any) -> str:
        for gpu in range(count):
            workload.expect(compute(gpu), expected)
        return f"the right result on {gpus}"

    def all_reduce() -> str:
        given, expected = workload.all_reduce_vectors(count)
        workload.expect(framework.all_reduce(given), expected)
        return f"the right sum over {gpus}"

    steps: tuple[Callable[[], str], ...] = (
        framework.check_gpu,
        partial(on_each_gpu, framework.product, workload.PRODUCT),
        partial(on_each_gpu, framework.convolution, workload.CONVOLUTION),
        all_reduce,
    )
    for step_name, step in zip(GPU_STEPS, steps):
        channel.attempt(step_name, step)
