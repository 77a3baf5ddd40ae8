"""Whether a stack can run on given GPUs under a given driver. An image's labels are enough."""

from collections.abc import Iterator, Sequence

from imagebuild.compat.cuda import (
    Architecture,
    architectures,
    cuda_release,
    driver_reaches,
    lowest_driver,
    newest_cuda_for,
)
from imagebuild.compat.gpus import Coverage, Gpu, coverage
from imagebuild.compat.messages import release_title, unless_confirmed
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.locked import Stack
from imagebuild.model.versions import minor_of, numbers

_ARCH = Cause.GPU_ARCH_UNSUPPORTED
_DRIVER = Cause.DRIVER_TOO_OLD


def hardware_findings(
    stack: Stack, gpus: Sequence[Gpu], driver: str | None, *, likely_code: GpuCode | None = None
) -> tuple[Finding, ...]:
    """Return what stands in the way of running a stack on these GPUs under this driver.

    `likely_code` is an unconfirmed guess, for a stack whose GPU code is not known.
    """
    driver = driver if driver and numbers(driver) else None
    found = list(driver_findings(stack, driver)) if driver else []
    for gpu in gpus:
        about_gpu = list(_gpu_findings(stack, gpu, driver, likely_code or GpuCode()))
        found += (unless_confirmed(finding, gpu.confirmed) for finding in about_gpu)
    return tuple(dict.fromkeys(found))


def driver_findings(stack: Stack, driver: str) -> Iterator[Finding]:
    """Yield a finding if the driver is too old for the stack's CUDA, or serves it only in part."""
    cuda, release = minor_of(stack.cuda), cuda_release(stack.cuda)
    floor = stack.lowest_driver or lowest_driver(cuda)
    if not driver_reaches(driver, floor):
        served = newest_cuda_for(driver)
        yield error(
            _DRIVER,
            f"CUDA {cuda} needs driver {floor} or later, and the driver is {driver}.",
            f"Use CUDA {served} or older, or upgrade the driver." if served else "Upgrade it.",
        )
    elif release and release.is_newer_than(driver):
        yield warning(
            _DRIVER,
            f"Driver {driver} serves CUDA {cuda} only in minor-version mode: newer driver calls"
            " fail, and so does code that is compiled to PTX at run time.",
            f"Driver {release.driver} or later lifts that.",
        )


def _gpu_findings(stack: Stack, gpu: Gpu, driver: str | None, likely: GpuCode) -> Iterator[Finding]:
    architecture = architectures().get(gpu.capability)
    if architecture and architecture.last and _is_later(stack.cuda, architecture.last):
        yield error(
            _ARCH,
            f"CUDA {minor_of(stack.cuda)} no longer supports the {gpu}.",
            f"Use CUDA {architecture.last} or older.",
        )
    else:
        yield from _code_findings(stack, gpu, driver, likely)
        if architecture:
            yield from _cudnn_findings(stack.cudnn, gpu, architecture)
    if architecture and driver:
        yield from _driver_support_findings(driver, gpu, architecture)


def _code_findings(
    stack: Stack, gpu: Gpu, driver: str | None, likely: GpuCode
) -> Iterator[Finding]:
    build, code = _build_title(stack), stack.gpu_code or likely
    architecture = architectures().get(gpu.capability)
    first = architecture.first if architecture else None
    predates = first is not None and _is_later(first, stack.cuda)
    remedy = f"Use a build for CUDA {first} or later." if predates else "Use another build."
    covered = coverage(code, gpu, stack.variant)
    find_out = f"`imagebuild verify --gpu {gpu.dotted}` reads that from the image."
    if not code:
        message = f"Which GPUs {build} has code for is not known, so the {gpu} was not checked."
        yield warning(Cause.NO_DATA, message, find_out)
    elif covered is Coverage.NONE:
        # No guess is needed where the compiler was older than the GPU's whole major.
        certain = bool(stack.gpu_code) or _is_later(_first_for_major(gpu), stack.variant)
        has = "it has" if stack.gpu_code else "it probably has"
        missing = error(_ARCH, f"{build} has no code for the {gpu}: {has} {code}.", remedy)
        yield unless_confirmed(missing, certain)
    elif covered is Coverage.PTX:
        yield unless_confirmed(_ptx_finding(stack, gpu, driver), bool(stack.gpu_code))
    elif not stack.gpu_code:
        message = f"{build} probably has code for the {gpu}, but no source confirms it."
        yield warning(Cause.NO_DATA, message, find_out)
    elif predates:
        yield warning(
            _ARCH,
            f"CUDA {minor_of(stack.cuda)} is older than the {gpu}. The compiled kernels run on"
            " it, but those that are compiled at run time may not.",
            remedy,
        )


def _ptx_finding(stack: Stack, gpu: Gpu, driver: str | None) -> Finding:
    reach = f"{_build_title(stack)} reaches the {gpu} only through PTX"
    release = cuda_release(stack.variant)
    if release and driver and release.is_newer_than(driver):
        return error(
            _DRIVER,
            f"{reach}, and driver {driver} cannot compile the PTX of CUDA {release.minor}.",
            f"Use a build with code for that GPU, or driver {release.driver} or later.",
        )
    return warning(
        _ARCH,
        f"{reach}, which the driver compiles at the first start. That can take half an hour.",
        "Keep the result with CUDA_CACHE_PATH and CUDA_CACHE_MAXSIZE, or use a newer build.",
    )


def _cudnn_findings(cudnn: str, gpu: Gpu, architecture: Architecture) -> Iterator[Finding]:
    first, dropped = architecture.cudnn_from, architecture.cudnn_before
    if dropped and numbers(cudnn) >= numbers(dropped):
        yield error(
            _ARCH,
            f"cuDNN {dropped} dropped the {gpu}, and the cuDNN here is {cudnn}.",
            f"Use a cuDNN older than {dropped}, and a build that accepts one.",
        )
    elif first and _is_later(first, cudnn):
        yield warning(
            _ARCH,
            f"cuDNN {cudnn} is older than the {gpu}, so convolutions may be slow or fail.",
            f"Use cuDNN {first} or later.",
        )


def _driver_support_findings(
    driver: str, gpu: Gpu, architecture: Architecture
) -> Iterator[Finding]:
    if architecture.jetson:  # its driver is part of the board's own system
        return
    first = cuda_release(architecture.first)
    if architecture.last_driver and numbers(driver)[0] > architecture.last_driver:
        yield error(
            _ARCH,
            f"Driver {driver} no longer supports the {gpu}.",
            f"Branch {architecture.last_driver} is the last that does.",
        )
    elif first and first.is_newer_than(driver):
        yield error(
            _DRIVER,
            f"Driver {driver} is older than the {gpu}, and does not know it.",
            f"Use driver {first.driver} or later.",
        )


def _first_for_major(gpu: Gpu) -> str:
    firsts = [a.first for key, a in architectures().items() if key[0] == gpu.capability[0]]
    return min(firsts, key=numbers, default="")


def _is_later(version: str, other: str) -> bool:
    """Return True if the version's minor is the later one, and False if either is not known."""
    return numbers(version)[:2] > numbers(other)[:2] > ()


def _build_title(stack: Stack) -> str:
    return release_title(stack.framework, stack.version, stack.variant or minor_of(stack.cuda))
