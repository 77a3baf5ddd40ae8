"""The checks of the packages beside the framework: their requirements and their libraries."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from imagebuild.compat import binaries
from imagebuild.model.claims import Claims
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.report import Check
from imagebuild.probe.facts import CUDART, NativeLibrary, PackageInfo
from imagebuild.verification.evidence import (
    REBUILD,
    Evidence,
    make_check,
    skipped_check,
    unless_allowed,
)

_REQUIREMENTS_CHECK: Final = "requirements"
_LIBRARIES_CHECK: Final = "package-libraries"
_GPU_CODE_CHECK: Final = "package-architectures"
_CAUSES: Final = {"nvidia-cudnn": Cause.CUDNN_MISMATCH, "nvidia-nccl": Cause.NCCL_MISMATCH}
_UNREADABLE = (InvalidRequirement, InvalidVersion, UndefinedComparison, UndefinedEnvironmentName)
EXCUSE: Final = "To leave a package untested, name it under `verify.excuse`."


def library_checks(evidence: Evidence) -> list[Check]:
    """Check what every package's native libraries link to, and which GPUs they have code for."""
    facts = evidence.facts
    if facts.libraries is None:
        return [skipped_check(n, evidence.skip_reason) for n in (_LIBRARIES_CHECK, _GPU_CODE_CHECK)]
    versions = {package.name: package.version for package in facts.packages or ()}
    judged = {}
    for name, own in sorted(facts.libraries.items()):
        if name not in evidence.excused:
            judged[f"{name} {versions.get(name, '')}".strip()] = own
    loaded = (library.version for library in facts.loaded.get(CUDART, ()))
    cuda = evidence.claims.stack.cuda if evidence.claims else next(loaded, "")
    about_links = []
    about_gpus = []
    for title, libraries in judged.items():
        found = binaries.misfits(title, libraries, cuda, versions.get("numpy", ""), evidence.gpus)
        misfits = unless_allowed(evidence, found)
        about_gpus += [each for each in misfits if each.cause is Cause.GPU_ARCH_UNSUPPORTED]
        links = [each for each in misfits if each.cause is not Cause.GPU_ARCH_UNSUPPORTED]
        if evidence.claims:
            links += binaries.half_bundled_cudnn(title, libraries, evidence.claims.stack.cudnn)
        broken = list(_deleted(title, libraries))
        if not links:
            broken += _unloadable(title, libraries)
        # Third-party images often drop files that go unused, and keep packages that nothing uses.
        if not evidence.claims:
            broken = [finding.as_warning() for finding in broken]
        about_links += links + broken
    # An image with nothing for a check to look at does not get that check.
    checks = [_links_check(judged, about_links)] if judged else []
    with_code = [title for title, libraries in judged.items() if binaries.gpu_codes(libraries)]
    if with_code and evidence.gpus:
        detail = f"{', '.join(with_code)}: code for every target"
        checks.append(make_check(_GPU_CODE_CHECK, detail, about_gpus))
    return checks


def _links_check(judged: Mapping[str, Sequence[NativeLibrary]], findings: list[Finding]) -> Check:
    libraries: list[NativeLibrary] = []
    for group in judged.values():
        libraries.extend(group)
    optional = sum(bool(each.unmet or each.missing_symbols) for each in libraries)
    detail = f"{len(libraries) - optional} libraries of {len(judged)} packages find what they need"
    detail += f", and {optional} optional ones do not" if optional else ""
    return make_check(_LIBRARIES_CHECK, detail, findings)


def _deleted(title: str, libraries: Sequence[NativeLibrary]) -> Iterator[Finding]:
    for library in [each for each in libraries if each.is_deleted][:3]:
        message = f"{library.path} of {title} has been deleted."
        yield error(Cause.NATIVE_LIBRARY_PATH, message, REBUILD)


def _unloadable(title: str, libraries: Sequence[NativeLibrary]) -> Iterator[Finding]:
    """Yield an error if nothing of a package loads, and a warning if an extension does not."""
    groups = binaries.entry_points([each for each in libraries if not each.is_deleted])
    broken = []
    for group in groups:
        if all(each.unmet for each in group):
            broken.append(group[-1])
    remedy = (
        "Name the system package that has it under `packages.apt`. For a lock that an earlier"
        f" imagebuild wrote, run `imagebuild lock --upgrade`. {EXCUSE}"
    )
    if broken and len(broken) == len(groups):
        message = f"{title} cannot load: {broken[0].path} needs {broken[0].unmet[0]}."
        yield error(Cause.NATIVE_LIBRARY_PATH, message, remedy)
    elif library := next((each for each in broken if each.is_extension), None):
        message = f"A part of {title} cannot load: {library.path} needs {library.unmet[0]}."
        yield warning(Cause.NATIVE_LIBRARY_PATH, message, "That matters only if you use that part.")


def requirements_check(evidence: Evidence) -> Check:
    """Check that every installed package's requirements are met, as `pip check` does."""
    facts = evidence.facts
    claims = evidence.claims
    if facts.packages is None or facts.system is None:
        return skipped_check(_REQUIREMENTS_CHECK, evidence.skip_reason)
    installed = {package.name: package for package in facts.packages}
    overrides = claims.overrides if claims else ()
    findings = list(_lock_mismatches(claims, installed)) if claims else []
    for package, requirement in _requirements(installed, facts.system.markers):
        name = canonicalize_name(requirement.name)
        if name in overrides and name in installed:
            continue
        if package.name in evidence.excused or (claims and name in claims.left_out):
            continue
        if finding := _requirement_error(package, requirement, installed.get(name)):
            # A third-party image may take NVIDIA's libraries from the system, and conflicts
            # between its other packages do not stop its framework.
            vital = package.name.startswith(facts.framework or "-") and "nvidia" not in name
            findings.append(finding if claims or vital else finding.as_warning())
    detail = f"{len(installed)} packages"
    detail += f", with {len(findings)} unmet" if findings else " agree"
    detail += f", apart from the override of {', '.join(overrides)}" if overrides else ""
    return make_check(_REQUIREMENTS_CHECK, detail, findings)


def _requirements(
    installed: Mapping[str, PackageInfo], markers: Mapping[str, str]
) -> Iterator[tuple[PackageInfo, Requirement]]:
    """Yield the requirements that apply, with those of extras that another package asks for."""
    waiting = [(name, "") for name in installed]
    seen = set(waiting)
    for name, extra in waiting:
        for text in installed[name].requires:
            try:
                requirement = Requirement(text)
                marker = requirement.marker
                if not (marker.evaluate({**markers, "extra": extra}) if marker else not extra):
                    continue
            except _UNREADABLE:
                continue  # pip ignores these too
            yield installed[name], requirement
            needed = canonicalize_name(requirement.name)
            asked = {(needed, e) for e in requirement.extras if needed in installed} - seen
            waiting += sorted(asked)
            seen |= asked


def _requirement_error(
    package: PackageInfo, requirement: Requirement, present: PackageInfo | None
) -> Finding | None:
    try:
        if present and requirement.specifier.contains(present.version, prereleases=True):
            return None
    except InvalidVersion:
        return None
    state = f"{present.version} is installed" if present else "it is not installed"
    wanted = f"{requirement.name}{requirement.specifier}"
    return error(
        _cause(requirement.name),
        f"{package.name} {package.version} needs {wanted}, and {state}.",
        "Name packages under `packages.pip`, not in a step, so that they are resolved together.",
    )


def _lock_mismatches(claims: Claims, installed: Mapping[str, PackageInfo]) -> Iterator[Finding]:
    for name, version in claims.libraries.items():
        present = installed[name].version if name in installed else "missing"
        if present != version:
            message = f"{name} was locked at {version}, and is {present}."
            yield error(_cause(name), message, REBUILD)


def _cause(name: str) -> Cause:
    return _CAUSES.get(canonicalize_name(name).rpartition("-")[0], Cause.PACKAGE_CONFLICT)
