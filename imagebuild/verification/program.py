"""The checks of the user's own program: its user, its code, its entries and its service."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Final

from imagebuild.diagnosis.providers import package_with_program
from imagebuild.model.claims import Claims
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.report import Check, ImportFault
from imagebuild.model.service import Service
from imagebuild.probe.facts import (
    CODE,
    PROGRAM,
    SERVICE,
    Absence,
    EntryTrial,
    Failure,
    ProgramRequest,
    ServerRun,
)
from imagebuild.verification.evidence import (
    PROGRAM_PROBE_CHECK,
    Evidence,
    ProbeResult,
    failure_finding,
    make_check,
    skipped_check,
    unfinished_checks,
    warning_check,
)
from imagebuild.verification.imports import import_fault, import_finding, turn_off
from imagebuild.verification.obstacles import (
    GPU,
    last_exception,
    obstacle_to_import,
    obstacle_to_program,
)

_USER: Final = "user"
_COMMAND: Final = "command"
_MOST_NAMED: Final = 3
_LONGEST_WAIT: Final = 100.0  # seconds, for a server. Docker's defaults give it 90
_PATIENCE_WITH_PORTS: Final = 10.0
_DOCKERS_INTERVAL: Final = 30
_DOCKERS_RETRIES: Final = 3
_FROM_THE_DRIVER: Final = ("nvidia-smi",)  # the runtime puts these in the container
_ABOUT_THE_RUN = re.compile(r"FileNotFoundError|KeyError: '[A-Z_]+'|MemoryError")
_NO_SUCH_APPLICATION: Final = ("Could not import module", ": No module named", "does not exist")


def program_request(claims: Claims | None) -> ProgramRequest | None:
    """Return what there is to try of an image's program, if there is anything."""
    if claims is None or not _check_names(claims):
        return None
    service = claims.service
    health = service.healthcheck
    patience = _PATIENCE_WITH_PORTS
    if health:
        interval = health.interval or _DOCKERS_INTERVAL
        patience = health.start_period + interval * (health.retries or _DOCKERS_RETRIES)
    return ProgramRequest(
        claims.code_folder,
        command=list(_command_of(service)),
        health=list(health.test) if health else [],
        ports=[int(port) for port in service.ports if port.isdecimal()],
        patience=patience,
        most_seconds=_LONGEST_WAIT,
    )


def program_checks(evidence: Evidence) -> list[Check]:
    """Return the checks of the program. An image gets those that have something to look at."""
    claims, answer = evidence.claims, evidence.program
    names = _check_names(claims) if claims else []
    if claims is None or not names:
        return []
    if isinstance(answer, str):
        return [skipped_check(name, answer) for name in names]
    if answer.refusal:
        others = [name for name in names if name != _USER]
        skipped = [skipped_check(name, "no container starts") for name in others]
        return [_refused_check(claims, answer.refusal), *skipped]

    found = [*_user_check(answer), *_code_check(evidence, answer), *_command_check(claims, answer)]
    found += _service_check(claims, answer)
    by_name = {check.name: check for check in found}
    checks = unfinished_checks(answer, PROGRAM_PROBE_CHECK)
    for name in names:
        checks.append(by_name.get(name) or skipped_check(name, "the probe stopped first"))
    return checks + _entry_checks(evidence, answer.facts.entries)


def _command_of(service: Service) -> tuple[str, ...]:
    return (*service.entrypoint, *service.command)


def _check_names(claims: Claims) -> list[str]:
    service = claims.service
    applies = {
        _USER: service.user,
        CODE: claims.code_folder,
        _COMMAND: _command_of(service),
        SERVICE: service.healthcheck or (service.ports and _command_of(service)),
    }
    return [name for name in applies if applies[name]]


def _refused_check(claims: Claims, refusal: str) -> Check:
    message = f"No container starts as the user {claims.service.user or 'root'}: {refusal}"
    remedy = "Name a user and a group that the image has, or give their numbers."
    return make_check(_USER, "", [error(Cause.UNKNOWN_USER, message, remedy)])


def _user_check(answer: ProbeResult) -> list[Check]:
    system = answer.facts.system
    if system is None:
        return []
    return [make_check(_USER, f"a container starts as uid {system.uid}")]


def _code_check(evidence: Evidence, answer: ProbeResult) -> list[Check]:
    code = answer.facts.code
    if code is None:
        return []
    findings = []
    if code.unreadable:
        message = f"The image's user cannot read {_some(code.unreadable)}."
        remedy = "Look for a step that changes the owner or the mode of the project's files."
        findings.append(error(Cause.CHECK_FAILED, message, f"{remedy} {turn_off(CODE)}"))
    detail = f"{code.files} Python files can be read, and compile"
    if code.invalid:
        faults = [f"{path} ({fault})" for path, fault in code.invalid.items()]
        message = f"This Python cannot compile {_some(faults)}."
        findings.append(warning(Cause.CHECK_FAILED, message, "That matters only where it is used."))
        detail += f" apart from {len(code.invalid)}"
    is_root = answer.facts.system is None or answer.facts.system.uid == 0
    if evidence.why_one_user and not is_root and not code.unreadable:  # it owns every file there
        return [skipped_check(CODE, evidence.why_one_user, findings)]
    return [make_check(CODE, detail, findings)]


def _some(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        return f"{text} and {len(names) - _MOST_NAMED} more"
    return text


def _entry_checks(evidence: Evidence, trials: Mapping[str, EntryTrial]) -> list[Check]:
    """Judge each entry. Many share their modules, so the lesser ones warn once of each fault."""
    checks = []
    told: set[str] = set()
    for name, trial in trials.items():
        check = _entry_check(evidence, name, trial)
        errors = [fault.error for fault in check.import_faults]
        if errors and not trial.is_main:
            check = replace(check, findings=() if errors[0] in told else check.findings[:1])
        told.update(errors[:1])
        checks.append(check)
    return checks


def _entry_check(evidence: Evidence, name: str, trial: EntryTrial) -> Check:
    """Judge an entry. Only a fault in the imports of a main one fails, and only a certain one."""
    if not trial.was_tried:
        return skipped_check(name, "the time for the project's entries ran out")
    what = f"Starting {name.partition(':')[2]}"
    if name == f"{PROGRAM}README":
        what = "The README's example"
    faults = [failure for failure in trial.failures if _is_fault(failure)]
    certain = [failure for failure in faults if not failure.doubt]
    if faults:
        check = _faulty_entry_check(evidence, name, what, certain or faults)
        if not certain:
            return warning_check(check, f"It may work in a real run: {faults[0].doubt}.")
        if not trial.is_main:
            return warning_check(check, "It is not the project's main entry.")
        return check
    if trial.failures:
        return _stopped_entry_check(name, what, trial.failures[0])
    if trial.timed_out:
        return skipped_check(name, "it was still importing at its time limit")
    if trial.is_main:
        return make_check(name, f"it gets through its imports; the main entry by {trial.source}")
    return make_check(name, "what it imports is there")


def _is_fault(failure: Failure) -> bool:
    """Return True if an import failed in a way that a GPU, the network or a mount cannot mend."""
    if failure.is_crash:
        is_signal = failure.error.startswith("killed by")
        return is_signal and not obstacle_to_program(failure.error, failure.log)
    # As it is imported, a package may also read a file or a variable that a real run has.
    is_packages_fault = failure.is_in_package and not _ABOUT_THE_RUN.match(failure.error)
    is_fault = failure.is_about_code or is_packages_fault
    return is_fault and not obstacle_to_import(failure.error, failure.log)


def _faulty_entry_check(evidence: Evidence, name: str, what: str, faults: list[Failure]) -> Check:
    own = evidence.claims.code_packages if evidence.claims else ()
    first = import_finding(evidence, what, faults[0], own)
    findings = [replace(first, remedy=f"{first.remedy} {turn_off(name)}")]
    for failure in faults[1:_MOST_NAMED]:
        findings.append(import_finding(evidence, "A later import", failure, own))
    return replace(
        make_check(name, "", findings),
        import_faults=tuple(import_fault(evidence, failure) for failure in faults),
    )


def _stopped_entry_check(name: str, what: str, stop: Failure) -> Check:
    """Return the check of an entry that stopped for another reason than a fault in its imports."""
    finding = failure_finding(what, stop.error, stop.log)
    said = " ".join(stop.error.split())[:200]
    rest = "its other imports are there"
    obstacle = obstacle_to_program(stop.error, stop.log)
    if obstacle:
        return skipped_check(name, f"it needs {obstacle} ({said}); {rest}")
    if stop.error.startswith(("SystemExit", "AtWork", "EOFError", "exit status")):
        return skipped_check(name, f"it starts its work before its last import; {rest}")
    if stop.place:
        finding = replace(finding, message=f"{finding.message} (at {stop.place})")
    return warning_check(make_check(name, "", [finding]), "It may work in a real run.")


def _command_check(claims: Claims, answer: ProbeResult) -> list[Check]:
    if answer.facts.system is None:
        return []
    absence = answer.facts.absent.get("command")
    if absence:
        return [_absence_check(claims, _COMMAND, "The image's command", absence)]
    return [make_check(_COMMAND, "its program is there")]


def _absence_check(claims: Claims, name: str, what: str, absence: Absence) -> Check:
    if PurePosixPath(absence.name).name in _FROM_THE_DRIVER:
        return skipped_check(name, f"it needs {GPU}, with which {absence.name} comes")
    message = f"{what} cannot start: {absence.name} {absence.reason}."
    remedy = "Add the package that has it to `packages.pip` or `packages.apt`."
    if package := package_with_program(absence.name):
        remedy = f"Add `{package}` to `packages.apt`."
    if "/" in absence.name:
        remedy = "Mend that file, or its path in the matrix."
    finding = error(Cause.PROGRAM_MISSING, message, f"{remedy} {turn_off(name)}")
    check = make_check(name, "", [finding])
    folders = [claims.code_folder, "/bin", "/usr/bin", "/usr/local/bin"]
    is_ours = any(PurePosixPath(absence.name).is_relative_to(each) for each in folders if each)
    if absence.is_file and not is_ours:
        return warning_check(check, "A mount must supply it.")
    return check


def _service_check(claims: Claims, answer: ProbeResult) -> list[Check]:
    facts = answer.facts
    if "health" in facts.absent:
        return [_absence_check(claims, SERVICE, "The health check", facts.absent["health"])]
    if "command" in facts.absent:
        return [skipped_check(SERVICE, "its command cannot start")]
    if facts.server is None:
        return (
            [skipped_check(SERVICE, "it has no command or port to try")] if facts.finished else []
        )
    if facts.server.is_well:
        proof = "its health check passes" if claims.service.healthcheck else "it listens"
        return [make_check(SERVICE, f"its command starts, and {proof}")]
    if facts.server.ending:
        return [_ended_service_check(claims, facts.server)]
    return [_unwell_service_check(claims, facts.server)]


def _ended_service_check(claims: Claims, server: ServerRun) -> Check:
    if server.ending == "exit status 0":
        return skipped_check(SERVICE, "its command ended at once, with status 0")
    reason = last_exception(server.log) or server.ending
    finding = failure_finding("The image's command", reason, server.log)
    if not claims.code_folder and any(sign in server.log for sign in _NO_SUCH_APPLICATION):
        return skipped_check(SERVICE, f"it needs code that a mount would supply. {finding.message}")
    obstacle = obstacle_to_program(reason, server.log)
    is_shells_complaint = server.ending in ("exit status 126", "exit status 127")
    if obstacle and (obstacle == GPU or not is_shells_complaint):
        return skipped_check(SERVICE, f"it needs {obstacle}. {finding.message}")
    check = make_check(SERVICE, "", [_with_way_out(finding)])
    # Earlier releases may mend it, as they may an import.
    packages = [name for name in server.through if name not in claims.code_packages]
    if packages:
        fault = ImportFault(through=(packages[-1],), error=reason)
        return replace(check, import_faults=(fault,))
    return check


def _unwell_service_check(claims: Claims, server: ServerRun) -> Check:
    ending, _, said = server.complaint.partition("\n")
    reason = last_exception(said) or ending
    finding = failure_finding("The health check", reason, said)
    # That the check cannot connect says nothing of what the server lacks.
    obstacle = obstacle_to_program(last_exception(server.log), server.log)
    if not obstacle and obstacle_to_import(reason) == GPU:
        obstacle = GPU
    if obstacle:
        return skipped_check(SERVICE, f"it seems to wait for {obstacle}")
    if not claims.service.healthcheck:
        message = f"The image's command runs, but {server.complaint}."
        remedy = "Compare `ports` with the port that it uses."
        return skipped_check(SERVICE, message, [warning(Cause.CHECK_FAILED, message, remedy)])
    check = make_check(SERVICE, "", [_with_way_out(finding)])
    if server.has_had_its_time:
        return check
    return warning_check(check, f"It may need more than the {_LONGEST_WAIT:.0f} seconds it got.")


def _with_way_out(finding: Finding) -> Finding:
    return replace(finding, remedy=f"{finding.remedy} {turn_off(SERVICE)}")
