"""Which cuDNN and NCCL a cell gets, and whether its build can use them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from imagebuild.compat.builds import lower_bound
from imagebuild.compat.messages import data_gap, join_words, release_title, unless_confirmed
from imagebuild.compat.toolkits import library_releases
from imagebuild.frameworks.framework import Build, LibraryNeed
from imagebuild.frameworks.nvidia import library_name
from imagebuild.model.cell import AUTO, Platform
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.versions import minor_of, numbers, starts_with


@dataclass(frozen=True)
class LibraryAxis:
    """cuDNN or NCCL, as an axis of the matrix."""

    name: str
    title: str
    cause: Cause
    feature_parts: int  # how many parts of its version may bring new functions

    def need_of(self, build: Build) -> LibraryNeed | None:
        """Return what a build needs of this library, or None if it does not use it."""
        return build.cudnn if self is CUDNN else build.nccl


CUDNN = LibraryAxis("cudnn", "cuDNN", Cause.CUDNN_MISMATCH, feature_parts=2)
NCCL = LibraryAxis("nccl", "NCCL", Cause.NCCL_MISMATCH, feature_parts=3)
ENDED = ("11",)  # the CUDA majors that get no more releases of either


@dataclass(frozen=True)
class LibrarySelection:
    """The cuDNN or NCCL chosen for a cell, and the findings on that choice."""

    axis: str  # the cell's value, or its stand-in where that patch release has no wheel
    used: str | None = None  # the version that the framework will use
    specifier: str = ""  # what the lock must satisfy beyond the framework's metadata
    glibc: str = ""  # what that wheel needs, unless the resolver is free to take an older one
    findings: tuple[Finding, ...] = ()


@lru_cache(maxsize=32768)
def select_library(
    library: LibraryAxis,
    asked: str,
    build: Build | None,
    cuda: str,
    platform: Platform,
    before: str,
) -> LibrarySelection:
    """Choose a cell's cuDNN or NCCL, given the axis value `asked` and the CUDA major `cuda`.

    `before` is the first version that some target GPU cannot use, or "".
    """
    wheels = library_releases(library.name, cuda, platform)
    need = library.need_of(build) if build else None
    if asked != AUTO:
        return _select_named(library, asked, build, wheels, cuda, before)
    if build is None or need is None:
        return LibrarySelection(AUTO, specifier=f"<{before}" if before else "")
    if need.own or (need.pinned and _is_before(need.pinned, before)):
        version = need.own or need.pinned or ""
        return LibrarySelection(AUTO, version, glibc="" if need.own else wheels.get(version, ""))
    return _select_newest(library, build, need, wheels, before)


def _select_newest(
    library: LibraryAxis, build: Build, need: LibraryNeed, wheels: Mapping[str, str], before: str
) -> LibrarySelection:
    """Choose the newest version that the build and the target GPUs can all use."""
    declared = build.declared.get(library_name(library.name, build.cuda), "")
    lowest = minor_of(need.lowest) if need.pinned else lower_bound(declared) or need.lowest
    fitting = [v for v in wheels if _suits(v, need) and numbers(v) >= numbers(lowest)]
    usable = [version for version in fitting if _is_before(version, before)]
    if not usable:  # the rules on GPUs or on CUDA will say why, unless the platform has no wheel
        lacking = not fitting and build.platform is not Platform.AMD64 and not need.pinned
        message = f"No wheel of {library.title} {minor_of(lowest)} is for {build.platform}."
        findings = (error(Cause.NO_SOURCE, message, "Use a newer release."),) if lacking else ()
        return LibrarySelection(AUTO, need.pinned or next(iter(fitting), lowest), findings=findings)
    specifier = f">={lowest},<{before}" if need.pinned else f"<{before}" if before else ""
    return LibrarySelection(
        AUTO, usable[-1], specifier, min((wheels[v] for v in usable), key=numbers)
    )


def _select_named(
    library: LibraryAxis,
    asked: str,
    build: Build | None,
    wheels: Mapping[str, str],
    cuda: str,
    before: str,
) -> LibrarySelection:
    axis, findings = _find_wheel(library, asked, wheels, cuda)
    matches = [version for version in wheels if starts_with(version, axis)]
    usable = [version for version in matches if _is_before(version, before)]
    version = (usable or matches or [asked])[-1]
    specifier = f"=={axis}.*" + (f",<{before}" if usable and usable != matches else "")
    glibc = min((wheels[v] for v in usable or matches), key=numbers, default="")
    need = library.need_of(build) if build else None
    if build:
        findings += _compatibility(library, asked, version, build, need)
    used = need.own if need and need.own else version
    return LibrarySelection(axis, used if need or not build else None, specifier, glibc, findings)


def _find_wheel(
    library: LibraryAxis, asked: str, wheels: Mapping[str, str], cuda: str
) -> tuple[str, tuple[Finding, ...]]:
    if not wheels or any(starts_with(version, asked) for version in wheels):
        return asked, ()  # with no wheels at all, the rule on CUDA has spoken
    name, place, known = f"{library.title} {asked}", f"CUDA {cuda}", list(wheels)
    if patches := [version for version in known if minor_of(version) == minor_of(asked)]:
        later = [version for version in patches if numbers(version) > numbers(asked)]
        other = ".".join((later[0] if later else patches[-1]).split(".")[:3])
        message = f"NVIDIA has no wheel of {name} for {place}, so {other} takes its place."
        return other, (warning(Cause.NO_SOURCE, message, f"Write {minor_of(asked)} or {other}."),)
    if numbers(asked) > numbers(known[-1]) and cuda not in ENDED:
        return asked, (data_gap(f"{name} is newer than the data, which ends at {known[-1]}."),)
    older = [minor_of(version) for version in known if numbers(version) < numbers(asked)]
    newer = [minor_of(version) for version in known if numbers(version) > numbers(asked)]
    message = f"NVIDIA has no wheel of {name} for {place}."
    remedy = f"The closest with one is {join_words(older[-1:] + newer[:1], 'or')}."
    return asked, (error(Cause.NO_SOURCE, message, remedy),)


def _compatibility(
    library: LibraryAxis, asked: str, version: str, build: Build, need: LibraryNeed | None
) -> tuple[Finding, ...]:
    other_major = need is not None and numbers(version)[0] != numbers(need.lowest)[0]
    # Doubt about a pinned version does not reach as far as its major.
    confirmed = library.name not in build.unconfirmed or bool(other_major and need and need.pinned)
    name = release_title(build.framework, build.version, build.cuda)
    found = _mismatches(library, asked, version, name, need)
    return tuple(unless_confirmed(finding, confirmed) for finding in found)


def _mismatches(
    library: LibraryAxis, asked: str, version: str, name: str, need: LibraryNeed | None
) -> Iterator[Finding]:
    title, cause, parts = library.title, library.cause, library.feature_parts
    if need is None or (need.own and not _can_shadow(library, version, need)):
        has = f"uses its own {title} {need.own}" if need else f"uses no {title}"
        message = f"{name} {has}, so {title} {asked} is installed for other programs only."
        yield warning(cause, message, f"Leave {library.name} at {AUTO} unless one needs it.")
    elif not _suits(version, need):
        lowest, major = minor_of(need.lowest), numbers(need.lowest)[0]
        wanted = f"{lowest} or a later {major}.x" if numbers(lowest)[1] else f"{major}.x"
        remedy = f"Use {title} {wanted}, or leave {library.name} at {AUTO}."
        yield error(cause, f"{name} needs {title} {wanted}, not {asked}.", remedy)
    elif need.pinned and numbers(version)[:parts] < numbers(need.pinned)[:parts]:
        message = f"{name} was tested with {title} {need.pinned}, and {asked} is older."
        yield warning(cause, message, f"Leave {library.name} at {AUTO} to get that.")


def _can_shadow(library: LibraryAxis, version: str, need: LibraryNeed) -> bool:
    """Return True if this cuDNN is too old for the build, yet may load before the build's own."""
    same_name = numbers(version)[0] == numbers(need.lowest)[0]
    return library is CUDNN and same_name and not _suits(version, need)


def _suits(version: str, need: LibraryNeed) -> bool:
    """Return True if the version has the needed major and no older minor, at any patch level."""
    have, lowest = numbers(version), numbers(need.lowest)
    return have[0] == lowest[0] and have[:2] >= lowest[: min(len(have), 2)]


def _is_before(version: str, before: str) -> bool:
    return not before or numbers(version) < numbers(before)
