"""Making checks and findings."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Final

from imagebuild.compat.findings import error
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.report import Check, Status
from imagebuild.probe.facts import CRASH, DONE, NEEDS_DRIVER, SKIPPED, STARTED, Outcome
from imagebuild.verify.causes import failure_finding
from imagebuild.verify.evidence import Evidence

REBUILD: Final = "Build the image again, and look for a step or a layer that changes it."


def softened(finding: Finding) -> Finding:
    is_error = finding.severity is Severity.ERROR
    return replace(finding, severity=Severity.WARNING) if is_error else finding


def unless_allowed(evidence: Evidence, findings: Iterable[Finding]) -> list[Finding]:
    """Causes that the matrix overruled only warn."""
    allowed = evidence.claims.allowed if evidence.claims else ()
    return [softened(finding) if finding.cause in allowed else finding for finding in findings]


def judged(name: str, detail: str, findings: Iterable[Finding] = ()) -> Check:
    """Passed with `detail`, unless a finding is an error."""
    findings = tuple(dict.fromkeys(findings))
    for finding in findings:
        if finding.severity is Severity.ERROR:
            return Check(name, Status.FAILED, finding.message, findings=findings)
    return Check(name, Status.PASSED, detail, findings=findings)


def skipped(name: str, reason: str, findings: Iterable[Finding] = ()) -> Check:
    return Check(name, Status.SKIPPED, reason, findings=tuple(findings))


def from_step(evidence: Evidence, name: str, what: str, step: str | None = None) -> Check:
    """The check of one of the probe's steps. `what` starts the message if the step failed."""
    outcome = evidence.facts.outcomes.get(step or name)
    if outcome is None:
        return skipped(name, evidence.why_missing)
    if outcome.state == DONE:
        return judged(name, outcome.detail)
    if outcome.state == SKIPPED:
        return skipped(name, outcome.detail)
    if outcome.state == NEEDS_DRIVER:
        return skipped(name, evidence.driver_wanted)
    if outcome.state == STARTED and evidence.answer.timed_out:
        message = f"{what} was still running at the time limit."
        return judged(name, "", [error(Cause.CHECK_FAILED, message, "Raise --timeout.")])
    if outcome.state == STARTED:
        crash = evidence.facts.outcomes.get(CRASH, Outcome(STARTED, "it never ended"))
        ending, _, log = crash.detail.partition("\n")
        outcome = Outcome(crash.state, ending, log)
    return judged(name, "", [failure_finding(what, outcome.detail, outcome.log)])
