"""Base images and their compilers, and the rules on what can be built on each."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final, Literal

from imagebuild.addons import needs_nvcc
from imagebuild.compat.cuda import architectures, cuda_release, find_toolkit
from imagebuild.compat.datafiles import load_data, within
from imagebuild.compat.gpus import Capability, Gpu
from imagebuild.compat.messages import unless_confirmed
from imagebuild.frameworks.framework import HEADERS_ONLY, library_name
from imagebuild.model.cell import Cell
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.stack import Platform
from imagebuild.model.versions import minor_of, numbers, starts_with

CUDA_PLACEHOLDER: Final = "{cuda}"
_NVIDIA = re.compile(r"(?:^|/)nvidia/cuda:(\d+\.\d+(?:\.\d+)?)-(?:cudnn\d*-)?(base|runtime|devel)")
_DEBIAN = re.compile(r"(?:[^:/]+(?::\d+)?/)*debian:")
PYTHON_GLIBC = "2.17"  # what conda-forge builds for
_GEFORCE_SHUT_OUT = (12, 5)  # from here on, nvidia/cuda's exceptions leave GeForce out
NVCC_PACKAGE = "cuda-nvcc-impl"  # `cuda-nvcc` would bring conda-forge's own gcc
_FIRST_CONDA_NVCC = (12, 0)
_OLDEST_GCC = 9  # the frameworks' headers are C++17


@dataclass(frozen=True)
class Base:
    """What is known of a base image. The defaults are assumed of one that is not known."""

    known: bool = False
    glibc: str = "2.34"
    gcc: int = 11  # the default compiler's major
    other_gcc: tuple[int, ...] = ()  # majors that its package manager has too
    gcc_confirmed: bool = False
    package_manager: Literal["apt", "dnf", "yum"] = "apt"
    debian_suite: str | None = None  # only for Debian's own image, which can be bootstrapped
    debian_release: str | None = None  # of any image that is built on Debian
    cuda: str | None = None  # of an nvidia/cuda image
    has_nvcc: bool = False
    musl: bool = False


@lru_cache(maxsize=256)
def describe_base(base: str) -> Base:
    """Return what a base image's name tells about it."""
    name = base.partition("@")[0].strip().lower().replace("amazon linux", "amazonlinux")
    nvidia = _NVIDIA.search(name)
    cuda, flavour = nvidia.groups() if nvidia else (None, "base")
    row = _distribution(name)
    assumed = Base(package_manager="apt" if _family(name) in (None, "debian", "ubuntu") else "dnf")
    return Base(
        known=bool(row),
        glibc=row.get("glibc", assumed.glibc),
        gcc=row.get("gcc", assumed.gcc),
        other_gcc=tuple(row.get("other_gcc", ())),
        gcc_confirmed=bool(row) and "gcc" not in row.get("unconfirmed", ()),
        package_manager=row.get("manager", assumed.package_manager),
        debian_suite=row.get("codename") if _DEBIAN.match(name) else None,
        debian_release=row["release"] if row.get("family") == "debian" else None,
        cuda=cuda,
        has_nvcc=flavour == "devel",
        musl=bool(re.search(r"\balpine|\bmusl", name)),
    )


def base_for(base: str, cuda: str, platform: Platform = Platform.AMD64) -> str:
    """Fill in `{cuda}`, with the three parts that nvidia/cuda's tags have."""
    if CUDA_PLACEHOLDER not in base:
        return base
    toolkit = find_toolkit(cuda, platform)
    padded = ".".join(map(str, (*numbers(cuda), 0)[:3]))
    return base.replace(CUDA_PLACEHOLDER, toolkit.release if toolkit else padded)


def devel_base(cuda: str, platform: Platform) -> str:
    """Return the name of an nvidia/cuda image that has the nvcc of this CUDA."""
    ubuntu = "22.04" if numbers(cuda) < (13,) else "24.04"
    return base_for(f"nvidia/cuda:{CUDA_PLACEHOLDER}-devel-ubuntu{ubuntu}", cuda, platform)


def base_findings(
    name: str, base: Base, cuda: str, floors: Mapping[str, str], guesses: Mapping[str, str]
) -> Iterator[Finding]:
    """Yield what is wrong with a base for this stack.

    `floors` maps each part of the stack to the glibc that it needs. `guesses` are unconfirmed ones.
    """
    if base.musl:
        message = f"{name} has musl, and CUDA's libraries need glibc."
        yield error(Cause.GLIBC_TOO_OLD, message, f"Use a base such as {DEFAULT_BASE}.")
        return
    floors = {**floors, "Python": PYTHON_GLIBC}
    if not base.known:
        needed = max(*floors.values(), base.glibc, key=numbers)
        yield warning(
            Cause.NO_DATA,
            f"The name {name} does not tell its distribution. It must have glibc"
            f" {needed} or later, and {base.package_manager}.",
            "Verification checks the built image.",
        )
    elif too_old := _glibc_finding(name, base, floors):
        yield too_old
    elif too_old := _glibc_finding(name, base, guesses):
        yield unless_confirmed(too_old, confirmed=False)
    if base.cuda and minor_of(base.cuda) != minor_of(cuda):
        yield warning(
            Cause.NATIVE_LIBRARY_PATH,
            f"{name} has CUDA {minor_of(base.cuda)}, which can shadow this image's {cuda}.",
            "Write {cuda} in the base's tag, or use a plain base: the wheels are enough.",
        )


def gate_findings(name: str, base: Base, gpus: Sequence[Gpu], driver: str) -> Iterator[Finding]:
    """Yield a finding if an nvidia/cuda base's NVIDIA_REQUIRE_CUDA shuts the driver out."""
    release = cuda_release(base.cuda) if base.cuda else None
    if release is None or not release.is_newer_than(driver):
        return
    geforce = any(gpu.market == "geforce" for gpu in gpus)
    shut_out = geforce and numbers(release.minor) >= _GEFORCE_SHUT_OUT
    if shut_out or numbers(driver)[0] not in (release.let_in or ()):
        finding = error(
            Cause.DRIVER_TOO_OLD,
            f"{name} refuses to start under driver {driver}: it demands cuda>={release.minor}.",
            f"Use a plain base such as {DEFAULT_BASE}, or driver {release.driver} or later.",
        )
        yield unless_confirmed(finding, release.let_in is not None or shut_out)


def forward_compatibility(
    base: Base, cuda: str, gpus: Sequence[Gpu], driver: str
) -> Finding | None:
    """Return a warning if these GPUs can use the newer user-mode driver in an nvidia/cuda base."""
    release = cuda_release(base.cuda) if base.cuda else None
    if release is None or numbers(release.minor) < numbers(cuda)[:2]:
        return None
    capable = gpus and all(gpu.market == "data-centre" for gpu in gpus)
    if not capable or numbers(driver)[0] not in (release.let_in or ()):
        return None
    return warning(
        Cause.DRIVER_TOO_OLD,
        f"Driver {driver} serves CUDA {minor_of(cuda)} only through the base's cuda-compat"
        " package, which works on data-centre GPUs alone.",
        f"Driver {release.driver} or later needs no such help.",
    )


def _distribution(name: str) -> dict[str, Any]:
    """Find the data for a name such as `ubuntu:22.04`, `Rocky Linux 9.3` or `python:3-bookworm`."""
    family = _family(name)
    words = re.findall(r"[a-z]+", name)
    spellings = "|".join(load_data("bases.toml")["families"].get(family, ["$^"]))
    match = re.search(rf"(?:{spellings})(?:[ :/_-]|linux|stream|minimal)*(\d+(?:\.\d+)?)", name)
    rows: list[dict[str, Any]] = load_data("bases.toml")["distributions"]
    for row in rows:
        numbered = match and row["family"] == family and starts_with(match[1], row["release"])
        if numbered or row.get("codename") in words:
            return row
    return {}


def _family(name: str) -> str | None:
    words = set(re.findall(r"[a-z]+", name))
    families: dict[str, list[str]] = load_data("bases.toml")["families"]
    return next((family for family in families if words.intersection(families[family])), None)


def _glibc_finding(name: str, base: Base, floors: Mapping[str, str]) -> Finding | None:
    part = max(floors, key=lambda part: numbers(floors[part]), default=None)
    if part is None or numbers(base.glibc) >= numbers(floors[part]):
        return None
    return error(
        Cause.GLIBC_TOO_OLD,
        f"{part} needs glibc {floors[part]}, and {name} has {base.glibc}.",
        f"Use a newer base, such as {DEFAULT_BASE}.",
    )


@dataclass(frozen=True)
class Compiler:
    """Where an image's nvcc comes from, and the gcc that goes with it."""

    nvcc: Literal["conda-forge", "base"] | None  # None: no source has it
    gcc: int  # its major
    conda_specs: tuple[str, ...] = ()  # for nvcc; empty when the base has it, in /usr/local/cuda
    system_packages: tuple[str, ...] = ()  # for gcc; empty when the base's default one will do
    cc: str = "gcc"
    cxx: str = "g++"


def compiler_for(cell: Cell) -> Compiler:
    """Return the nvcc and the gcc that the cell would compile with."""
    return _compiler(minor_of(cell.cuda), cell.system_base)


def header_wheels(cell: Cell) -> tuple[str, ...]:
    """Return the wheels with the headers that extensions include and conda's nvcc lacks."""
    if needs_nvcc(cell) and compiler_for(cell).conda_specs:
        return tuple(library_name(component, cell.cuda) for component in HEADERS_ONLY)
    return ()


def nvcc_targets(capabilities: Collection[Capability], cuda: str) -> list[str]:
    """Return the targets that serve these GPUs and that this nvcc knows, such as `9.0`.

    A GPU that is newer than the nvcc gets the nearest older target: its machine code within
    one major, and `+PTX` across majors.
    """
    known = []
    for capability, architecture in architectures().items():
        is_supported = within(cuda, architecture.first, architecture.last or "")
        if is_supported and (capability in capabilities or not architecture.jetson):
            known.append(capability)
    needs_ptx: dict[tuple[int, ...], bool] = {}
    for wanted in capabilities:
        if nearest := max((each for each in known if each <= wanted), default=None):
            needs_ptx[nearest] = needs_ptx.get(nearest, False) or nearest[0] != wanted[0]
    targets = []
    for major, minor in sorted(needs_ptx):
        suffix = "+PTX" if needs_ptx[major, minor] else ""
        targets.append(f"{major}.{minor}{suffix}")
    return targets


@lru_cache(maxsize=256)
def compiler_findings(cuda: str, platform: Platform, base: str) -> tuple[Finding, ...]:
    """Return what is wrong with the nvcc and the gcc of this CUDA minor on this base."""
    compiler = _compiler(cuda, base)
    release = cuda_release(cuda)
    described = describe_base(base)
    found = []
    seen = load_data("nvidia.json")["conda"][NVCC_PACKAGE][platform.architecture]
    if compiler.nvcc is None:
        message = f"This image needs nvcc {cuda}, and conda-forge has none before 12.0."
        remedy = f"Use a base that has it: {devel_base(cuda, platform)}."
        found.append(error(Cause.NO_SOURCE, message, remedy))
    elif compiler.conda_specs and cuda not in seen:
        # The data may come from a mirror that holds only a part of the channel.
        message = f"This image needs nvcc {cuda} for {platform}, which conda-forge may not have."
        remedy = f"If `lock` finds none, use a base that has it: {devel_base(cuda, platform)}."
        found.append(warning(Cause.NO_SOURCE, message, remedy))
    if release and compiler.gcc > release.gcc and described.known:
        message = f"nvcc {cuda} takes gcc {release.gcc} at most, and {base} has {compiler.gcc}."
        remedy = f"Use a base with an older gcc, such as {DEFAULT_BASE}."
        finding = error(Cause.COMPILER_UNSUPPORTED, message, remedy)
        confirmed = described.gcc_confirmed and "gcc" not in release.unconfirmed
        found.append(unless_confirmed(finding, confirmed))
    return tuple(found)


@lru_cache(maxsize=256)
def _compiler(cuda: str, base_name: str) -> Compiler:
    base = describe_base(base_name)
    nvcc: Literal["conda-forge", "base"] | None = None
    if base.has_nvcc and minor_of(base.cuda or "") == cuda:
        nvcc = "base"
    elif numbers(cuda) >= _FIRST_CONDA_NVCC:
        nvcc = "conda-forge"
    specs = (f"{NVCC_PACKAGE}={cuda}",) if nvcc == "conda-forge" else ()
    gcc = _choose_gcc(cuda, base)
    if gcc == base.gcc:
        return Compiler(nvcc, gcc, specs)
    if base.package_manager == "apt":
        return Compiler(nvcc, gcc, specs, (f"g++-{gcc}",), f"gcc-{gcc}", f"g++-{gcc}")
    folder = f"/opt/rh/gcc-toolset-{gcc}/root/usr/bin"
    packages = (f"gcc-toolset-{gcc}-gcc-c++",)
    return Compiler(nvcc, gcc, specs, packages, f"{folder}/gcc", f"{folder}/g++")


def _choose_gcc(cuda: str, base: Base) -> int:
    """Return the base's default gcc if nvcc takes it, else the newest that it takes, if any."""
    release = cuda_release(cuda)
    highest = release.gcc if release else base.gcc
    choices = (base.gcc, *sorted(base.other_gcc, reverse=True))
    return next((gcc for gcc in choices if _OLDEST_GCC <= gcc <= highest), base.gcc)
