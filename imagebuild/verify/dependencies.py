"""Checks that the installed packages agree with each other and with the lock."""

from collections.abc import Iterator, Mapping
from typing import Final

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from imagebuild.model.claims import Claims
from imagebuild.model.finding import Cause, Finding, error
from imagebuild.model.report import Check
from imagebuild.probe.facts import PackageInfo
from imagebuild.verify.evidence import REBUILD, Evidence, as_warning, make_check, skipped_check

_CHECK: Final = "requirements"
_CAUSES: Final = {"nvidia-cudnn": Cause.CUDNN_MISMATCH, "nvidia-nccl": Cause.NCCL_MISMATCH}
_UNREADABLE = (InvalidRequirement, InvalidVersion, UndefinedComparison, UndefinedEnvironmentName)


def requirements_check(evidence: Evidence) -> Check:
    """Check that every installed package's requirements are met, as `pip check` does."""
    facts, claims = evidence.facts, evidence.claims
    if facts.packages is None or facts.system is None:
        return skipped_check(_CHECK, evidence.skip_reason)
    installed = {package.name: package for package in facts.packages}
    overrides = claims.overrides if claims else ()
    findings = list(_lock_mismatches(claims, installed)) if claims else []
    for package, requirement in _requirements(installed, facts.system.markers):
        name = canonicalize_name(requirement.name)
        if name in overrides and name in installed:
            continue
        if finding := _requirement_error(package, requirement, installed.get(name)):
            # A third-party image may take NVIDIA's libraries from the system, and conflicts
            # between its other packages do not stop its framework.
            vital = package.name.startswith(facts.framework or "-") and "nvidia" not in name
            findings.append(finding if claims or vital else as_warning(finding))
    detail = f"{len(installed)} packages"
    detail += f", with {len(findings)} unmet" if findings else " agree"
    detail += f", apart from the override of {', '.join(overrides)}" if overrides else ""
    return make_check(_CHECK, detail, findings)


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
