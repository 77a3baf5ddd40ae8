"""The checks that the named packages import and that their console scripts load."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Final

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from imagebuild.model.finding import Cause, Finding, error
from imagebuild.model.report import Check, ImportFault, Status
from imagebuild.probe.facts import FAILED, IMPORTED, SCRIPT, Failure, PackageInfo
from imagebuild.probe.imports import is_main_script
from imagebuild.verification.evidence import (
    Evidence,
    failure_finding,
    skipped_check,
    step_check,
    warning_check,
)
from imagebuild.verification.obstacles import obstacle_to_import
from imagebuild.verification.packages import EXCUSE

_FOR_DEVELOPERS = re.compile(r"dev|test|doc(s|$)|lint|build|quality|typ(e|ing)")
# Where the module's name is no part of the package's.
_PACKAGE_WORDS: Final = {"cv2": "opencv", "PIL": "pillow", "sklearn": "scikit-learn"}


def import_checks(evidence: Evidence) -> list[Check]:
    """Check that each named package and module imports, and that the packages' scripts load."""
    packages: dict[str, PackageInfo] = {each.name: each for each in evidence.facts.packages or ()}
    checks: dict[str, Check] = {}
    for name in evidence.imports:
        imported = checks[IMPORTED + name] = _import_check(evidence, name)
        # A script of a package that does not import would only say the same.
        if name in packages and name not in evidence.excused and not imported.import_faults:
            for script in packages[name].scripts:
                if SCRIPT + script in evidence.facts.outcomes:
                    checks[SCRIPT + script] = _script_check(evidence, packages[name], script)
    return list(checks.values())


def unimportable(evidence: Evidence, names: Sequence[str]) -> list[str]:
    """Return those of these packages whose import failed."""
    outcomes = evidence.facts.outcomes
    tried = [name for name in names if IMPORTED + name in outcomes]
    return [name for name in tried if outcomes[IMPORTED + name].state == FAILED]


def _import_check(evidence: Evidence, name: str) -> Check:
    if name in evidence.excused:
        return skipped_check(IMPORTED + name, "it is excused")
    check = _loading_check(evidence, IMPORTED + name, f"Importing {name}", name)
    if check.status is not Status.FAILED:
        return check
    if check.import_faults and (why := _why_unneeded(evidence, name)):
        return warning_check(check, why)
    importer = (evidence.program_facts.importers or {}).get(name)
    findings = []
    for finding in check.findings:
        remedy = f"{finding.remedy} {EXCUSE}"
        if importer:
            remedy = f"The project imports it at {importer}. {remedy}"
        findings.append(replace(finding, remedy=remedy))
    return replace(check, findings=tuple(findings))


def _why_unneeded(evidence: Evidence, name: str) -> str:
    """Return why a package need not import, or else an empty text."""
    if not evidence.claims or name not in evidence.claims.listed:
        return ""
    importers = evidence.program_facts.importers
    if importers is not None:
        return "" if name in importers else "The project lists it, and never imports it."
    # With no code to read, a dependency is still unlikely to be the user's own choice.
    for package in evidence.facts.packages or ():
        for requirement in _requirements_of(package):
            if canonicalize_name(requirement.name) == name and not _extra_of(requirement):
                return f"It is listed as a dependency of {package.name}."
    return ""


def _script_check(evidence: Evidence, package: PackageInfo, script: str) -> Check:
    name = SCRIPT + script
    check = _loading_check(evidence, name, f"Loading the command {script}", package.name)
    failure = evidence.facts.outcomes[name].failure
    if check.status is not Status.FAILED or failure is None:
        return check
    if failure.error.startswith("SystemExit"):
        return skipped_check(name, "it runs as soon as it is loaded")
    is_listed = evidence.claims is not None and package.name in evidence.claims.listed
    is_lost = bool(failure.missing or failure.lacking)
    is_optional = _extra_with(evidence, failure.missing, [package.name]) is not None
    if is_listed or is_optional or not is_lost or not is_main_script(script, package):
        return warning_check(check, "That matters only if you use this command.")
    (finding,) = check.findings
    return replace(check, findings=(replace(finding, remedy=f"{finding.remedy} {turn_off(name)}"),))


def _loading_check(evidence: Evidence, name: str, what: str, package: str) -> Check:
    outcome = evidence.facts.outcomes.get(name)
    failure = outcome.failure if outcome else None
    if failure is None:
        return step_check(evidence, name, what)
    is_package = evidence.claims is not None and package in evidence.claims.packages
    finding = import_finding(evidence, what, failure, [package])
    obstacle = obstacle_to_import(failure.error, "" if failure.is_crash else failure.log)
    if finding.cause is Cause.NO_GPU_ACCESS or obstacle:
        return skipped_check(name, f"it imports only with {obstacle or 'a GPU'}. {finding.message}")
    fault = import_fault(evidence, failure, package if is_package else "")
    return Check(name, Status.FAILED, finding.message, findings=(finding,), import_faults=(fault,))


def import_fault(evidence: Evidence, failure: Failure, package: str = "") -> ImportFault:
    """Return a failure as a report tells of it. The project is never named as a package."""
    own = evidence.claims.code_packages if evidence.claims else ()
    folder = evidence.claims.code_folder if evidence.claims else ""
    file = PurePosixPath(failure.place.rpartition(":")[0])
    is_in_folder = bool(folder) and file.is_relative_to(folder)
    return ImportFault(
        package="" if package in own else package,
        through=tuple(name for name in failure.through if name not in own),
        lacking="" if failure.lacking in own else failure.lacking,
        missing=failure.missing,
        error=failure.error,
        file=str(file.relative_to(folder)) if is_in_folder else "",
    )


def import_finding(
    evidence: Evidence, what: str, failure: Failure, packages: Sequence[str]
) -> Finding:
    """Return the error for a failed import. An extra of one of `packages` may be its remedy."""
    finding = failure_finding(what, failure.error, failure.log)
    message = finding.message
    if failure.place and not failure.place.startswith("<"):
        message += f" (at {failure.place})"
    if failure.error.startswith(("SyntaxError", "IndentationError", "TabError")) and failure.place:
        remedy = "Mend that line, or choose the Python that it was written for."
        return error(Cause.CHECK_FAILED, message, remedy)
    if failure.error.startswith("PermissionError"):
        return error(Cause.CHECK_FAILED, message, "Let the image's user read it, or write there.")
    if not failure.missing or finding.cause is not Cause.CHECK_FAILED:
        return replace(finding, message=message)
    return error(Cause.MODULE_MISSING, message, _supplying(evidence, failure, packages))


def turn_off(check: str) -> str:
    """Return the sentence that says how to turn a check off."""
    return f"To turn this check off, add `{check}` to `verify.skip`."


def _supplying(evidence: Evidence, failure: Failure, packages: Sequence[str]) -> str:
    """Return how to supply a missing module."""
    module = failure.missing
    extra = _extra_with(evidence, module, [*reversed(failure.through), *packages])
    if extra and evidence.claims and extra[0] in evidence.claims.code_packages:
        return (
            f"The project's extra `{extra[1]}` brings it. Ask for that under"
            f" `packages.requirements`, as in `{{path: pyproject.toml, extras: [{extra[1]}]}}`."
        )
    if extra:
        return f"An extra brings it. Add `{extra[0]}[{extra[1]}]` to `packages.pip`."
    if failure.home:
        return (
            f"The project has it in {failure.home}. Put that folder on PYTHONPATH under `env`, or"
            " install the package that is there."
        )
    return (
        f"Add the package that has `{module}` to the project's requirements or to `packages.pip`."
        " If it is the project's own, see that Git does not ignore it."
    )


def _extra_with(evidence: Evidence, module: str, names: Sequence[str]) -> tuple[str, str] | None:
    """Return a package and its smallest extra that seems to bring a module."""
    if not module:
        return None
    installed = {each.name: each for each in evidence.facts.packages or ()}
    word = canonicalize_name(_PACKAGE_WORDS.get(module, module))
    alike = re.compile(rf"(py|.*-)?{re.escape(word)}(py|-.*)?")
    for name in names:
        requirements = _requirements_of(installed[name]) if name in installed else []
        extras = [_extra_of(requirement) for requirement in requirements]
        bringing = []
        for requirement, extra in zip(requirements, extras, strict=True):
            needed = canonicalize_name(requirement.name)
            is_for_users = extra and not _FOR_DEVELOPERS.match(extra)
            if is_for_users and needed not in installed and alike.fullmatch(needed):
                bringing.append(extra)
        if bringing:
            return name, min(bringing, key=extras.count)
    return None


def _requirements_of(package: PackageInfo) -> list[Requirement]:
    requirements = []
    for text in package.requires:
        try:
            requirements.append(Requirement(text))
        except InvalidRequirement:
            continue
    return requirements


def _extra_of(requirement: Requirement) -> str:
    found = re.search(r'extra == "([\w.-]+)"', str(requirement.marker))
    return found[1] if found else ""
