"""What the checks judge, and the functions that make checks out of it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final

from imagebuild.compat.gpus import Gpu
from imagebuild.explain.reader import explain_text
from imagebuild.model.claims import Claims
from imagebuild.model.finding import Cause, Finding, Severity, error
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.report import Check, Status
from imagebuild.probe.facts import (
    CRASH,
    DONE,
    DRIVER_LIBRARY,
    FAILED,
    IMPORT,
    LOAD,
    NEEDS_DRIVER,
    SKIPPED,
    STARTED,
    Facts,
    StepOutcome,
)

ANY_UID: Final = 12345
REBUILD: Final = "Build the image again, and look for a step or a layer that changes it."
REMEDIES: Final = {
    Cause.CUDNN_MISMATCH: "Install the cuDNN that this build asks for, and remove any other.",
    Cause.NCCL_MISMATCH: "Install the NCCL that this build asks for, and remove any other.",
    Cause.CUDA_LIBRARY_MISSING: "Install that CUDA library, in a folder that the loader searches.",
    Cause.NATIVE_LIBRARY_PATH: "Install the package that has it, or put its folder on the path.",
    Cause.GLIBC_TOO_OLD: "Use a newer base, or a build of that library for an older system.",
    Cause.NO_GPU_ACCESS: "Check the NVIDIA Container Toolkit and the driver: `imagebuild doctor`.",
    Cause.CHECK_FAILED: "Try it by hand, in `imagebuild run IMAGE`.",
}
_CUDA_LIBRARY = re.compile(
    r"lib(cudart|cublas|cufft|cufile|cupti|curand|cusolver|cusparse|npp"
    r"|nvJitLink|nvjpeg|nvrtc|nvshmem|nvToolsExt)"
)
_MOST_CHARACTERS: Final = 400


@dataclass(frozen=True)
class ProbeResult:
    facts: Facts = Facts()
    trouble: str = ""  # what was said outside the facts: it tells why the probe did not finish
    timed_out: bool = False


@dataclass(frozen=True)
class Evidence:
    answer: ProbeResult
    claims: Claims | None = None  # None for an image that imagebuild did not make
    gpus: tuple[Gpu, ...] = ()  # the cards that it must have code for
    granted: RuntimeNeeds = RuntimeNeeds()  # its needs, as far as this host allows
    why_no_driver: str = ""  # set if the container could not be lent the user-mode driver

    @property
    def facts(self) -> Facts:
        return self.answer.facts

    @property
    def cpu_build(self) -> bool:
        return self.facts.build is not None and self.facts.build.cuda is None

    def needs_driver(self, step: str) -> bool:
        """Return True if the step was left out because the container had no driver library."""
        outcome = self.facts.outcomes.get(step)
        return outcome is not None and outcome.state == NEEDS_DRIVER

    @property
    def driver_wanted(self) -> str:
        """The reason to give for a check that was skipped for want of the driver library."""
        return f"it needs {DRIVER_LIBRARY}, which could not be lent. {self.why_no_driver}".strip()

    @property
    def why_missing(self) -> str:
        """Why a fact is not there: the driver is missing, or another check has failed."""
        imported = self.facts.outcomes.get(IMPORT)
        if self.answer.timed_out:
            return "the time limit came first"
        if not self.facts.finished:
            return "the probe stopped first"
        if self.facts.framework is None:
            return "there is no framework"
        if imported and imported.state in (STARTED, FAILED):
            return f"{self.facts.framework} does not import"
        if self.needs_driver(IMPORT) or self.needs_driver(LOAD):
            return self.driver_wanted
        return "an earlier step failed"


def as_warning(finding: Finding) -> Finding:
    is_error = finding.severity is Severity.ERROR
    return replace(finding, severity=Severity.WARNING) if is_error else finding


def unless_allowed(evidence: Evidence, findings: Iterable[Finding]) -> list[Finding]:
    """Causes that the matrix overruled only warn."""
    allowed = evidence.claims.allowed if evidence.claims else ()
    return [as_warning(finding) if finding.cause in allowed else finding for finding in findings]


def make_check(name: str, detail: str, findings: Iterable[Finding] = ()) -> Check:
    """Passed with `detail`, unless a finding is an error."""
    findings = tuple(dict.fromkeys(findings))
    for finding in findings:
        if finding.severity is Severity.ERROR:
            return Check(name, Status.FAILED, finding.message, findings=findings)
    return Check(name, Status.PASSED, detail, findings=findings)


def skipped_check(name: str, reason: str, findings: Iterable[Finding] = ()) -> Check:
    return Check(name, Status.SKIPPED, reason, findings=tuple(findings))


def step_check(evidence: Evidence, name: str, what: str, step: str | None = None) -> Check:
    """The check of one of the probe's steps. `what` starts the message if the step failed."""
    outcome = evidence.facts.outcomes.get(step or name)
    if outcome is None:
        return skipped_check(name, evidence.why_missing)
    if outcome.state == DONE:
        return make_check(name, outcome.detail)
    if outcome.state == SKIPPED:
        return skipped_check(name, outcome.detail)
    if outcome.state == NEEDS_DRIVER:
        return skipped_check(name, evidence.driver_wanted)
    if outcome.state == STARTED and evidence.answer.timed_out:
        message = f"{what} was still running at the time limit."
        return make_check(name, "", [error(Cause.CHECK_FAILED, message, "Raise --timeout.")])
    if outcome.state == STARTED:
        crash = evidence.facts.outcomes.get(CRASH, StepOutcome(STARTED, "it never ended"))
        ending, _, log = crash.detail.partition("\n")
        outcome = StepOutcome(crash.state, ending, log)
    return make_check(name, "", [failure_finding(what, outcome.detail, outcome.log)])


def library_cause(name: str, *, missing: bool = True) -> Cause:
    """The cause when the library with this file name is missing, or is a wrong copy."""
    if name.startswith("libcudnn"):
        return Cause.CUDNN_MISMATCH
    if name.startswith("libnccl"):
        return Cause.NCCL_MISMATCH
    if missing and _CUDA_LIBRARY.match(name):
        return Cause.CUDA_LIBRARY_MISSING
    return Cause.NATIVE_LIBRARY_PATH


def failure_finding(what: str, reason: str, log: str = "") -> Finding:
    """`reason` is the exception or the exit status, and `log` the end of what was printed."""
    said = " ".join(reason.split())[:_MOST_CHARACTERS]
    if log and reason.startswith(("exit status", "killed by")):
        said += ", after: " + " | ".join(log.splitlines()[-3:])[-_MOST_CHARACTERS:]
    message = f"{what} failed: {said}"
    for explained in (*explain_text(reason), *explain_text(f"{log}\n{reason}")):
        if explained.severity is Severity.ERROR:
            return Finding(explained.cause, Severity.ERROR, message, explained.remedy)
    return Finding(Cause.CHECK_FAILED, Severity.ERROR, message, REMEDIES[Cause.CHECK_FAILED])
