"""The evidence that the checks judge, and the functions that turn it into checks."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final

from imagebuild.compat.gpus import Gpu
from imagebuild.diagnosis.reader import explain_text
from imagebuild.model.claims import Claims
from imagebuild.model.finding import Cause, Finding, error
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
PROBE_CHECK: Final = "probe"
PROGRAM_PROBE_CHECK: Final = "program-probe"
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
_TOO_NEW: Final = (
    "A dependency may be newer than the code that uses it. Set `packages.exclude_newer` to a date"
    " at which that code worked, and run `imagebuild lock --upgrade`."
)
_MAX_QUOTED: Final = 400


@dataclass(frozen=True)
class ProbeResult:
    """What one run of the probe returned."""

    facts: Facts = Facts()
    error_output: str = ""  # standard error, or our own message: why the probe did not finish
    timed_out: bool = False
    refusal: str = ""  # why no container started


@dataclass(frozen=True)
class Evidence:
    """The probe's result, with what the image is expected to be."""

    answer: ProbeResult
    claims: Claims | None = None  # None for a third-party image
    gpus: tuple[Gpu, ...] = ()  # the GPUs that the image must have code for
    granted: RuntimeNeeds = RuntimeNeeds()  # the image's needs, as far as this host allows
    why_no_driver: str = ""  # set if the container could not be lent the user-mode driver
    why_one_user: str = ""  # set if the sandbox has no other user than root
    imports: tuple[str, ...] = ()  # the packages and modules that must import
    excused: tuple[str, ...] = ()  # packages that are not judged
    is_sandboxed: bool = True  # False if the probe ran as the caller, with the host's limits
    program: ProbeResult | str = "it is tried only in a container of its own"  # or why it was not

    @property
    def facts(self) -> Facts:
        """The facts that the probe sent."""
        return self.answer.facts

    @property
    def program_facts(self) -> Facts:
        """The facts that the probe sent about the user's program."""
        return Facts() if isinstance(self.program, str) else self.program.facts

    @property
    def cpu_build(self) -> bool:
        """True if the framework says that it was compiled without CUDA."""
        return self.facts.build is not None and self.facts.build.cuda is None

    def needs_driver(self, step: str) -> bool:
        """Return True if the step was left out because the container had no driver library."""
        outcome = self.facts.outcomes.get(step)
        return outcome is not None and outcome.state == NEEDS_DRIVER

    @property
    def driver_skip_reason(self) -> str:
        """The reason to give for a check that was skipped because it needs the driver library."""
        return f"it needs {DRIVER_LIBRARY}, which could not be lent. {self.why_no_driver}".strip()

    @property
    def skip_reason(self) -> str:
        """The reason to give for a check that was skipped because a fact is missing."""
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
            return self.driver_skip_reason
        return "an earlier step failed"


def unless_allowed(evidence: Evidence, findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings, with those whose cause the matrix allows lowered to warnings."""
    allowed = evidence.claims.allowed if evidence.claims else ()
    judged = []
    for finding in findings:
        judged.append(finding.as_warning() if finding.cause in allowed else finding)
    return judged


def make_check(name: str, detail: str, findings: Iterable[Finding] = ()) -> Check:
    """Return a check that failed with the first error in `findings`, or passed with `detail`."""
    findings = tuple(dict.fromkeys(findings))
    for finding in findings:
        if finding.is_error:
            return Check(name, Status.FAILED, finding.message, findings=findings)
    return Check(name, Status.PASSED, detail, findings=findings)


def skipped_check(name: str, reason: str, findings: Iterable[Finding] = ()) -> Check:
    """Return a check that was skipped for `reason`."""
    return Check(name, Status.SKIPPED, reason, findings=tuple(findings))


def warning_check(failed: Check, why: str) -> Check:
    """Return a failed check as one that is skipped and only warns, for the reason `why`."""
    first, *others = (finding.as_warning() for finding in failed.findings)
    findings = [replace(first, message=f"{first.message.rstrip('.')}. {why}"), *others]
    faults = tuple(replace(fault, is_fatal=False) for fault in failed.import_faults)
    return replace(skipped_check(failed.name, findings[0].message, findings), import_faults=faults)


def step_check(
    evidence: Evidence, name: str, what: str, step: str | None = None, crash_step: str = CRASH
) -> Check:
    """Return the check of a probe step, by default `name`. `what` starts a failure's message."""
    outcome = evidence.facts.outcomes.get(step or name)
    if outcome is None:
        return skipped_check(name, evidence.skip_reason)
    if outcome.state == DONE:
        return make_check(name, outcome.detail)
    if outcome.state == SKIPPED:
        return skipped_check(name, outcome.detail)
    if outcome.state == NEEDS_DRIVER:
        return skipped_check(name, evidence.driver_skip_reason)
    if outcome.state == STARTED and evidence.answer.timed_out:
        message = f"{what} was still running at the time limit."
        return make_check(name, "", [error(Cause.CHECK_FAILED, message, "Raise --timeout.")])
    if outcome.state == STARTED:
        crash = evidence.facts.outcomes.get(crash_step, StepOutcome(STARTED, "it never ended"))
        ending, _, log = crash.detail.partition("\n")
        outcome = StepOutcome(crash.state, ending, log)
    return make_check(name, "", [failure_finding(what, outcome.detail, outcome.log)])


def unfinished_checks(answer: ProbeResult, name: str = PROBE_CHECK) -> list[Check]:
    """Return a failed check if the probe did not finish, so that skips cannot add up to a pass."""
    if answer.facts.finished:
        return []
    if answer.timed_out:
        finding = error(
            Cause.CHECK_FAILED,
            "Verification did not finish within the time limit.",
            "Raise --timeout, or look at the step that was still running.",
        )
    elif answer.facts.system is None and "SyntaxError" in answer.error_output:
        finding = error(
            Cause.PYTHON_UNSUPPORTED,
            "The image's Python is too old to run the tests.",
            "They need Python 3.7 or later.",
        )
    else:
        last_line = answer.error_output.rpartition("\n")[2] or "it was stopped from outside"
        finding = failure_finding("The test program", last_line, answer.error_output)
    return [make_check(name, "", [finding])]


def failure_finding(what: str, reason: str, log: str = "") -> Finding:
    """Return the error for a failed step, with the cause and remedy that `explain` finds.

    `reason` is the exception or the exit status, and `log` the end of what was printed.
    """
    said = " ".join(reason.split())[:_MAX_QUOTED]
    if log and reason.startswith(("exit status", "killed by")):
        said += ", after: " + " | ".join(log.splitlines()[-3:])[-_MAX_QUOTED:]
    message = f"{what} failed: {said}"
    for explained in (*explain_text(reason), *explain_text(f"{log}\n{reason}")):
        if explained.is_error:
            return error(explained.cause, message, explained.remedy)
    # In a log this is only a hint, since many programs say so and go on. Here it ended the step.
    if any(explained.cause is Cause.NO_GPU_ACCESS for explained in explain_text(reason)):
        return error(Cause.NO_GPU_ACCESS, message, REMEDIES[Cause.NO_GPU_ACCESS])
    hints = [_TOO_NEW] if reason.startswith(("AttributeError", "ImportError")) else []
    return error(Cause.CHECK_FAILED, message, " ".join([REMEDIES[Cause.CHECK_FAILED], *hints]))
