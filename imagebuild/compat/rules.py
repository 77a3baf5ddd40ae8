"""The rules on a cell's software: its build, cuDNN, NCCL, Python, NumPy and add-ons."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from imagebuild.compat.bases import describe_base
from imagebuild.compat.builds import accepts, bare_build, choose_build, lower_bound, releases
from imagebuild.compat.cuda import find_toolkit, library_releases, releases_of, toolkits
from imagebuild.compat.datafiles import load_data, within
from imagebuild.compat.gpus import Gpu, find_gpu, hardware_findings
from imagebuild.compat.messages import data_gap, join_words, release_title, unless_confirmed
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.frameworks.framework import Build, LibraryNeed, library_name
from imagebuild.model.cell import AUTO, Addon
from imagebuild.model.finding import Cause, Finding, Severity, error, warning
from imagebuild.model.stack import Platform, Stack
from imagebuild.model.versions import minor_of, numbers, starts_with

OLDEST_PYTHON = "3.7"  # the probe's
_NUMPY = re.compile(r"\s*numpy\s*[<>=!~]", re.IGNORECASE)
_NUMPY_MINORS = [f"1.{minor}" for minor in range(27)] + [f"2.{minor}" for minor in range(30)]
_NAME_AND_PIN = re.compile(r"\s*([\w.-]*)(?:\[.*?\])?\s*(?:==\s*(\d+(?:\.\d+)*))?")
_KnownFailure = Mapping[str, Any]
ENDED = ("11",)  # the CUDA majors that get no more releases of either


@dataclass(frozen=True)
class BuildChoice:
    """The build chosen for a cell, and the findings on that choice."""

    findings: tuple[Finding, ...]
    build: Build | None = None  # the one that the other rules are about
    usable: bool = False  # False: it only stands in, so that the other findings are reported too


@lru_cache(maxsize=8192)
def choose_known(framework: str, version: str, cuda: str, platform: Platform) -> BuildChoice:
    """Choose among the builds that the data has of a release, or say why it has none."""
    known = releases(framework)
    if not FRAMEWORKS[framework].project:  # the rule on CUDA's wheels says if there are none
        return BuildChoice((), bare_build(framework, minor_of(cuda), platform), usable=True)
    if version in known:
        return choose_among(framework, version, known[version], cuda, platform)
    name = release_title(framework, version)
    minors = list(dict.fromkeys(map(minor_of, known)))
    if not within(version, FRAMEWORKS[framework].oldest, ""):
        return BuildChoice(
            (data_gap(f"{name} is older than the data, which starts at {next(iter(known))}."),)
        )
    siblings = [other for other in known if minor_of(other) == minor_of(version)]
    # The two newest minors may still get patch releases.
    rivals = siblings if minor_of(version) in minors[-2:] else known
    if all(numbers(version) > numbers(other) for other in rivals):
        return BuildChoice(
            (data_gap(f"{name} is newer than the data, which ends at {list(rivals)[-1]}."),)
        )
    remedy = f"Use {join_words(siblings, 'or')}." if siblings else "Check the version."
    absent = error(Cause.NO_SOURCE, f"No index has a GPU build of {name}.", remedy)
    if not siblings:
        return BuildChoice((absent,))
    later = [other for other in siblings if numbers(other) > numbers(version)]
    if later:  # probably withdrawn, and a mirror may have kept it
        absent = data_gap(f"PyPI does not offer {name}, so it was judged as {later[0]}.")
    sibling = choose_known(framework, later[0] if later else siblings[-1], cuda, platform)
    return BuildChoice((absent, *sibling.findings), sibling.build)


def choose_among(
    framework: str, version: str, builds: Sequence[Build], cuda: str, platform: Platform
) -> BuildChoice:
    """Choose the one of a release's builds that best suits this CUDA and platform."""
    name = release_title(framework, version)
    builds = [build for build in builds if build.platform is platform]
    if not builds:
        message = f"{name} has no GPU build for {platform}."
        return BuildChoice((error(Cause.NO_SOURCE, message, "Use another release or platform."),))
    build = choose_build(builds, cuda)
    major = numbers(cuda)[0]
    if numbers(build.cuda)[0] != major:
        offered = join_words(sorted((other.cuda for other in builds), key=numbers), "or")
        message = (
            f"{name} has no build for CUDA {major}: it needs the libraries of CUDA {offered},"
            " which have other names."
        )
        remedy = f"Use CUDA {offered}, or another release."
        return BuildChoice((error(Cause.CUDA_LIBRARY_MISSING, message, remedy),), build)
    return BuildChoice(tuple(_cuda_fit_findings(build, minor_of(cuda))), build, usable=True)


@lru_cache(maxsize=256)
def toolkit_findings(cuda: str, platform: Platform) -> tuple[Finding, ...]:
    """Return a finding if the data has no wheels of this CUDA for the platform."""
    if find_toolkit(cuda, platform):
        return ()
    known = list(toolkits(platform))
    minors = list(dict.fromkeys(map(minor_of, known)))
    patches = releases_of(minor_of(cuda), platform)
    if numbers(cuda) > numbers(known[-1]):
        return (data_gap(f"CUDA {cuda} is newer than the data, which ends at {known[-1]}."),)
    if numbers(cuda)[:2] < numbers(minors[0]):
        message = f"NVIDIA's wheels for {platform} start at CUDA {minors[0]}, so none has {cuda}."
        return (error(Cause.NO_SOURCE, message, f"Use CUDA {minors[0]} or later."),)
    same_major = [minor for minor in minors if starts_with(minor, str(numbers(cuda)[0]))]
    remedy = f"Use {join_words(patches or same_major or minors, 'or')}."
    return (error(Cause.NO_SOURCE, f"NVIDIA has no wheels of a CUDA {cuda}.", remedy),)


@lru_cache(maxsize=8192)
def python_findings(build: Build | None, python: str) -> tuple[Finding, ...]:
    """Return a finding if the build, imagebuild or the data does not cover this Python."""
    minor = minor_of(python)
    newest = load_data("nvidia.json")["conda"]["python"]["amd64"][-1]
    if build and build.version and minor not in build.pythons:
        span = " to ".join(dict.fromkeys([build.pythons[0], build.pythons[-1]]))
        name = release_title(build.framework, build.version)
        message = f"{name} has wheels for Python {span}, not {minor}."
        return (error(Cause.PYTHON_UNSUPPORTED, message, "Use one of those, or another release."),)
    if numbers(minor) < numbers(OLDEST_PYTHON):
        message = f"imagebuild cannot make an image with Python {minor}."
        return (error(Cause.NO_SOURCE, message, f"Use Python {OLDEST_PYTHON} or later."),)
    if numbers(minor) > numbers(newest):
        return (data_gap(f"Python {minor} is newer than the data, which ends at {newest}."),)
    return ()


def addon_findings(
    addons: Sequence[Addon], framework: str, cuda: str, build: Build | None
) -> Iterator[Finding]:
    """Yield an error for each add-on that needs another framework or another CUDA."""
    for addon in addons:
        if addon.frameworks and framework not in addon.frameworks:
            titles = join_words((FRAMEWORKS[name].title for name in addon.frameworks), "or")
            yield error(
                Cause.PACKAGE_CONFLICT,
                f"The add-on {addon.name} is for {titles}, not {FRAMEWORKS[framework].title}.",
                "Name it in an `include` entry, or exclude this framework.",
            )
        elif addon.exact_cuda and build and minor_of(cuda) != build.cuda:
            yield error(
                Cause.COMPILER_UNSUPPORTED,
                f"The add-on {addon.name} needs nvcc {build.cuda}, which compiled"
                f" {release_title(framework, build.version)}, not {minor_of(cuda)}.",
                f"Use CUDA {build.cuda}.",
            )


@lru_cache(maxsize=1024)
def numpy_findings(
    build: Build, requirements: tuple[str, ...], python: str, platform: Platform
) -> tuple[Finding, ...]:
    """Return a finding if the requirements ask for a NumPy that the build cannot use."""
    from packaging.requirements import Requirement  # most cells never get here

    system = platform.markers(python if python.count(".") > 1 else f"{python}.99")
    named = map(Requirement, filter(_NUMPY.match, requirements))
    asked = ",".join(str(r.specifier) for r in named if not r.marker or r.marker.evaluate(system))
    if not asked or _can_meet(f"{asked},{build.numpy}"):
        return ()
    name = release_title(build.framework, build.version)
    finding = error(
        Cause.NUMPY_ABI,
        f"{name} needs numpy{build.numpy}, and the matrix asks for numpy{asked}.",
        "Leave NumPy out of the packages, or use a release that takes this one.",
    )
    return (unless_confirmed(finding, "numpy" not in build.unconfirmed),)


@lru_cache(maxsize=1024)
def framework_axis_findings(framework: str, requirements: tuple[str, ...]) -> tuple[Finding, ...]:
    """Return a warning if a cell with no framework has one among its packages."""
    if FRAMEWORKS[framework].project:
        return ()
    pins = {}
    for match in filter(None, map(_NAME_AND_PIN.match, requirements)):
        pins[match[1].lower().replace("_", "-")] = match[2]
    for each in sorted(FRAMEWORKS.values(), key=lambda each: -each.precedence):
        names = [each.project]
        if each.precedence:  # else its build for the CPU is often meant, to serve another package
            names += each.rivals
        for name in filter(pins.__contains__, filter(None, names)):
            axis = f"{each.name}=={pins[name] or 'VERSION'}"
            message = (
                f"{name} is among the packages, and the `framework` axis is {framework}. So it may"
                " be a build for the CPU or for another CUDA, and verification does not check that."
            )
            return (warning(Cause.CPU_BUILD, message, f"Write `framework: {axis}` instead."),)
    return ()


@lru_cache(maxsize=16384)
def known_failure_findings(
    build: Build,
    cuda: str,
    libraries: tuple[str | None, str | None],
    base_name: str,
    gpus: tuple[str, ...],
    nvcc: bool,
) -> tuple[Finding, ...]:
    """Return a finding for each reported failure that matches. `libraries` are cuDNN and NCCL."""
    cudnn, nccl = libraries
    base = describe_base(base_name)
    values = {
        "version": build.version,
        "build": build.cuda,
        "cuda": cuda,
        "cudnn": cudnn,
        "nccl": nccl,
        "nvcc": cuda if nvcc else None,
        "glibc": base.glibc if base.known else None,
    }
    found = []
    for report in _reports_on(build.framework):
        if not all(_holds(report, key, value) for key, value in values.items()):
            continue
        if "capability" not in report and "gpu" not in report:
            found.append(_failure_finding(report))
        elif affected := [gpu for gpu in map(find_gpu, gpus) if _affects_gpu(report, gpu)]:
            found.append(
                unless_confirmed(_failure_finding(report), any(gpu.confirmed for gpu in affected))
            )
    return tuple(found)


def host_findings(stack: Stack, gpus: Sequence[Gpu], driver: str | None) -> tuple[Finding, ...]:
    """Return what speaks against a built image on these GPUs, the reported failures included."""
    values = {"version": stack.version, "build": stack.variant, "cuda": stack.cuda}
    reported = []
    for report in _reports_on(stack.framework):
        is_about_gpus = report.keys() & {"capability", "gpu"}
        if is_about_gpus and all(_holds(report, key, value) for key, value in values.items()):
            for gpu in gpus:
                if _affects_gpu(report, gpu):
                    reported.append(unless_confirmed(_failure_finding(report), gpu.confirmed))
    return tuple(dict.fromkeys([*hardware_findings(stack, gpus, driver), *reported]))


def _cuda_fit_findings(build: Build, cuda: str) -> Iterator[Finding]:
    name = release_title(build.framework, build.version)
    (lowest, highest) = build.cuda_range
    if not accepts(build, cuda):
        yield error(
            Cause.CUDA_MISMATCH,
            f"{name} needs CUDA {lowest} or a later minor, not {cuda}.",
            f"Use CUDA {build.cuda}, or an older release.",
        )
    elif not within(cuda, lowest, highest):
        yield warning(
            Cause.CUDA_MISMATCH,
            f"{name} has no build for CUDA {cuda}, so its build for {build.cuda} gets the newer"
            " libraries. NVIDIA allows that, but the framework's makers did not test it.",
            f"CUDA {build.cuda} is the tested one.",
        )
    if "build" in build.unconfirmed:
        yield warning(
            Cause.NO_DATA,
            f"No source confirms that {build.source} has {name}.",
            "`imagebuild lock` will find out.",
        )


def _can_meet(specifier: str) -> bool:
    """Return True if some NumPy fits, or if the specifier is invalid, which uv explains better."""
    from packaging.specifiers import SpecifierSet  # most cells never get here

    releases = []
    for minor in _NUMPY_MINORS:
        for patch in range(10):
            releases.append(f"{minor}.{patch}")
    try:
        named = re.findall(r"\d+(?:\.\d+)*(?:(?:a|b|rc)\d+)?", specifier)
        return any(SpecifierSet(specifier).filter([*releases, *named], prereleases=True))
    except ValueError:
        return True


def _reports_on(framework: str) -> list[_KnownFailure]:
    reports = load_data("reports.toml")["reports"]
    return [report for report in reports if report.get("framework", framework) == framework]


def _holds(report: _KnownFailure, key: str, value: str | None) -> bool:
    return key not in report or (value is not None and within(value, *report[key]))


def _affects_gpu(report: _KnownFailure, gpu: Gpu) -> bool:
    words = re.split(r"[ -]", gpu.name)  # a driver says `NVIDIA H20-3e`
    return _holds(report, "capability", gpu.dotted) and report.get("gpu", "") in ("", *words)


def _failure_finding(report: _KnownFailure) -> Finding:
    severity = Severity(report.get("severity", Severity.ERROR))
    message = f"{report['message']} ({report['source']})."
    return Finding(Cause(report["cause"]), severity, message, report["remedy"])


@dataclass(frozen=True)
class LibraryAxis:
    """cuDNN or NCCL, as an axis of the matrix."""

    name: str
    title: str
    cause: Cause
    feature_parts: int  # how many parts of its version may bring new functions

    def need_of(self, build: Build) -> LibraryNeed | None:
        """Return what a build needs of this library, or None if it does not use it."""
        if self is CUDNN:
            return build.cudnn
        return build.nccl


CUDNN = LibraryAxis("cudnn", "cuDNN", Cause.CUDNN_MISMATCH, feature_parts=2)
NCCL = LibraryAxis("nccl", "NCCL", Cause.NCCL_MISMATCH, feature_parts=3)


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
    if need.pinned:
        specifier = f">={lowest},<{before}"
    elif before:
        specifier = f"<{before}"
    else:
        specifier = ""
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
        findings += _library_findings(library, asked, version, build, need)
    used = need.own if need and need.own else version
    return LibrarySelection(axis, used if need or not build else None, specifier, glibc, findings)


def _find_wheel(
    library: LibraryAxis, asked: str, wheels: Mapping[str, str], cuda: str
) -> tuple[str, tuple[Finding, ...]]:
    if not wheels or any(starts_with(version, asked) for version in wheels):
        return asked, ()  # with no wheels at all, the rule on CUDA has spoken
    name = f"{library.title} {asked}"
    place = f"CUDA {cuda}"
    known = list(wheels)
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


def _library_findings(
    library: LibraryAxis, asked: str, version: str, build: Build, need: LibraryNeed | None
) -> tuple[Finding, ...]:
    """Return what is wrong with giving this version of cuDNN or NCCL to the build."""
    other_major = need is not None and numbers(version)[:1] != numbers(need.lowest)[:1]
    # Doubt about a pinned version does not reach as far as its major.
    confirmed = library.name not in build.unconfirmed or bool(other_major and need and need.pinned)
    name = release_title(build.framework, build.version, build.cuda)
    found = _mismatches(library, asked, version, name, need)
    return tuple(unless_confirmed(finding, confirmed) for finding in found)


def _mismatches(
    library: LibraryAxis, asked: str, version: str, name: str, need: LibraryNeed | None
) -> Iterator[Finding]:
    title = library.title
    cause = library.cause
    parts = library.feature_parts
    if need is None or (need.own and not _can_shadow(library, version, need)):
        has = f"uses its own {title} {need.own}" if need else f"uses no {title}"
        message = f"{name} {has}, so {title} {asked} is installed for other programs only."
        yield warning(cause, message, f"Leave {library.name} at {AUTO} unless one needs it.")
    elif not _suits(version, need):
        lowest = minor_of(need.lowest)
        major = numbers(need.lowest)[0]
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
    have = numbers(version)
    lowest = numbers(need.lowest)
    return not lowest or (have[0] == lowest[0] and have[:2] >= lowest[: min(len(have), 2)])


def _is_before(version: str, before: str) -> bool:
    return not before or numbers(version) < numbers(before)
