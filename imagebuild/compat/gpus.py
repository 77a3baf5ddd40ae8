"""GPUs by name, and the rules on which GPUs and drivers can run a stack."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from enum import StrEnum
from functools import cache, lru_cache
from typing import Any

from imagebuild.compat.cuda import (
    Architecture,
    architectures,
    cuda_release,
    driver_reaches,
    lowest_driver,
    newest_cuda_for,
)
from imagebuild.compat.datafiles import load_data
from imagebuild.compat.messages import release_title, unless_confirmed
from imagebuild.model.errors import InputError
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.stack import NO_FRAMEWORK, ForwardDriver, GpuCode, Stack
from imagebuild.model.versions import minor_of, numbers

_CAPABILITY = re.compile(
    r"(?:sm|cc|compute(?:[ _-]?capability)?)?[ _-]?(\d{1,2})(\.?)(\d)[af]?(?:\+ptx)?", re.ASCII
)
# Words that say nothing about the model: a brand, a count of cards, a series before its number.
_NOISE = re.compile(
    r"NVIDIA|GEFORCE|TESLA|JETSON|QUADRO(?![ _-]?RTX)|^\d+\s?[X*]|(?:RTX|GTX|GT)[ _-]?(?=PRO|A?\d)"
)
Capability = tuple[int, int]
_ORIN = (8, 7)
_ORIN_RUNS_SERVER_CODE = (13, 2)  # from this CUDA on
_ARCH = Cause.GPU_ARCH_UNSUPPORTED
_DRIVER = Cause.DRIVER_TOO_OLD


@dataclass(frozen=True)
class Gpu:
    """A GPU model, or only its compute capability."""

    name: str  # as the data has it, however it was asked for: H800, or sm_90
    capability: tuple[int, int]
    market: str = ""  # data-centre, geforce or other; empty when only the capability is known
    confirmed: bool = True  # whether a source gives this product's capability

    @property
    def target(self) -> str:
        """The capability as nvcc spells it, less the prefix: `90`."""
        return f"{self.capability[0]}{self.capability[1]}"

    @property
    def dotted(self) -> str:
        """The capability as nvidia-smi spells it: `9.0`."""
        return f"{self.capability[0]}.{self.capability[1]}"

    def __str__(self) -> str:
        if self.name.startswith("sm_"):
            return self.name
        return f"{self.name} (sm_{self.target})"


class Coverage(StrEnum):
    """The best kind of code that a library has for a GPU."""

    SASS = "sass"  # machine code
    PTX = "ptx"  # code that the driver must compile first
    NONE = "none"


@lru_cache(maxsize=256)
def find_gpu(name: str) -> Gpu:
    """Return the GPU named as `H800`, `NVIDIA GeForce RTX 4090 D`, `sm_90` or `8.6`."""
    text = " ".join(name.split())
    if match := _CAPABILITY.fullmatch(text.lower()):
        capability = int(match[1]), int(match[3])
        # Bare digits may be a product, as 750 is; a capability newer than the data needs its mark.
        marked = not text.isdecimal() and capability > max(architectures())
        if capability in architectures() or marked:
            return Gpu(f"sm_{capability[0]}{capability[1]}", capability)
    words = _words(text)
    matches = [(len(key), gpu) for key, gpu in _products() if key <= words]
    longest = max((size for size, _ in matches), default=0)
    best = [gpu for size, gpu in matches if size == longest]
    if len({gpu.capability for gpu in best}) == 1:
        return best[0]
    raise InputError(f"Cannot tell which GPU {name[:80]!r} is.", _remedy(text, best))


def known_gpus() -> tuple[Gpu, ...]:
    """Return every named product, oldest architecture first."""
    return tuple(gpu for _, gpu in _products())


@lru_cache(maxsize=1024)
def coverage(code: GpuCode, gpu: Gpu, cuda: str = "") -> Coverage:
    """Return how the code serves a GPU. `cuda` compiled it, which matters only to a Jetson Orin."""
    if any(_sass_runs(target, gpu.capability, cuda) for target in code.sass):
        return Coverage.SASS
    if any(_ptx_runs(target, gpu.capability) for target in code.ptx):
        return Coverage.PTX
    return Coverage.NONE


def _words(name: str) -> frozenset[str]:
    """Split a name into words. Only whole words are compared, since an A10 is no A100."""
    plain = _NOISE.sub(" ", name.upper())
    plain = plain.replace("BLACKWELL", "PRO")  # people leave the PRO out of RTX PRO 6000 Blackwell
    return frozenset(re.findall(r"(?:PRO|TITAN|QUADRO)|[A-Z]{0,2}\d+|[A-Z]+", plain, re.ASCII))


@cache
def _products() -> list[tuple[frozenset[str], Gpu]]:
    named = []
    for row in load_data("gpus.toml")["gpus"]:
        major, minor = numbers(row["capability"])
        for name in row["names"]:
            gpu = Gpu(name, (major, minor), _market(name, row), "unconfirmed" not in row)
            named.append((_words(name), gpu))
    return named


def _market(name: str, row: dict[str, Any]) -> str:
    if row.get("data_centre"):
        return "data-centre"
    if re.match(r"GT|TITAN|MX|RTX \d0[5-9]0$", name):
        return "geforce"
    return "other"


def _remedy(text: str, rivals: list[Gpu]) -> str:
    names = {gpu.name.upper(): gpu.name for _, gpu in _products()}
    digits = re.findall(r"\d{4}", text)[:1]
    close = [names[name] for name in get_close_matches(text[:80].upper(), names, cutoff=0.75)]
    same_number = [name for name in names.values() if digits and name.count(digits[0])]
    similar = [gpu.name for gpu in rivals] or list(dict.fromkeys(same_number + close))
    question = f"Did you mean {' or '.join(similar)}? " if similar else ""
    return (
        f"{question}A compute capability such as 8.6 or sm_90 serves too:"
        " `nvidia-smi --query-gpu=compute_cap --format=csv` prints it."
    )


def _sass_runs(target: str, gpu: Capability, cuda: str) -> bool:
    built, _ = _parse_target(target)
    shares = gpu == _ORIN and numbers(cuda) >= _ORIN_RUNS_SERVER_CODE
    if _is_jetson(built) or (_is_jetson(gpu) and not shares):
        return built == gpu
    return built[0] == gpu[0] and _ptx_runs(target, gpu)


def _ptx_runs(target: str, gpu: Capability) -> bool:
    built, suffix = _parse_target(target)
    if suffix == "a":
        return built == gpu
    if suffix == "f":
        return built[0] == gpu[0] and built <= gpu
    return built <= gpu


def _parse_target(target: str) -> tuple[Capability, str]:
    """Return a target's capability and suffix. Other text, as in a bad label, runs on no GPU."""
    match = re.fullmatch(r"(\d{1,2})(\d)([af]?)", target, re.ASCII)
    if match:
        return ((int(match[1]), int(match[2])), match[3])
    return ((0, 0), "a")


def _is_jetson(capability: Capability) -> bool:
    return capability in architectures() and architectures()[capability].jetson


def hardware_findings(
    stack: Stack, gpus: Sequence[Gpu], driver: str | None, *, likely_code: GpuCode | None = None
) -> tuple[Finding, ...]:
    """Return what stands in the way of running a stack on these GPUs under this driver.

    `likely_code` is an unconfirmed guess, for a stack whose GPU code is not known.
    """
    driver = driver if driver and numbers(driver) else None
    found = list(driver_findings(stack, driver)) if driver else []
    if driver and stack.forward_driver and stack.forward_driver.stands_in_for(driver):
        found = _forward_findings(stack, stack.forward_driver, gpus, driver, found)
    for gpu in gpus:
        about_gpu = list(_gpu_findings(stack, gpu, driver, likely_code or GpuCode()))
        found += (unless_confirmed(finding, gpu.confirmed) for finding in about_gpu)
    return tuple(dict.fromkeys(found))


def is_data_centre(gpu: Gpu) -> bool:
    """Return True if it is a data-centre card. A host's GPU is looked up by its name."""
    with suppress(InputError):
        return (gpu.market or find_gpu(gpu.name).market) == "data-centre"
    return False


def target_name(gpu: Gpu) -> str:
    """Return a host's GPU as a target: its capability, or its name if that tells more."""
    if is_data_centre(gpu) and (known := find_gpu(gpu.name)).capability == gpu.capability:
        return known.name
    return f"sm_{gpu.target}"


def _forward_findings(
    stack: Stack, forward: ForwardDriver, gpus: Sequence[Gpu], driver: str, unaided: list[Finding]
) -> list[Finding]:
    """Return the findings on a driver for which the image would turn its own on."""
    if not all(map(is_data_centre, gpus)):
        why = "The image's forward-compatibility driver serves only data-centre cards."
        return [replace(each, message=f"{each.message} {why}") for each in unaided]
    cuda = minor_of(stack.cuda)
    aided = warning(
        _DRIVER,
        f"Driver {driver} serves CUDA {cuda} only through the image's forward-compatibility driver"
        f" {forward.version}, which works on data-centre cards alone. PTX may not compile with it.",
        f"Driver {stack.lowest_driver or lowest_driver(cuda)} or later needs no such help.",
    )
    return [aided, *driver_findings(stack, forward.version)]


def driver_findings(stack: Stack, driver: str) -> Iterator[Finding]:
    """Yield a finding if the driver is too old for the stack's CUDA, or serves it only in part."""
    cuda = minor_of(stack.cuda)
    release = cuda_release(stack.cuda)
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
    build = _build_title(stack)
    code = stack.gpu_code or likely
    architecture = architectures().get(gpu.capability)
    first = architecture.first if architecture else None
    predates = first is not None and _is_later(first, stack.cuda)
    remedy = f"Use a build for CUDA {first} or later." if predates else "Use another build."
    if stack.framework == NO_FRAMEWORK:  # NVIDIA's libraries serve every GPU that they know
        if predates:
            message = (
                f"CUDA {minor_of(stack.cuda)} is older than the {gpu}, so it may be slow or fail."
            )
            yield warning(_ARCH, message, f"Use CUDA {first} or later.")
        return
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
    first = architecture.cudnn_from
    dropped = architecture.cudnn_before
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
