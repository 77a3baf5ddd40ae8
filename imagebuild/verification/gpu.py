"""The checks of the GPU tier. Without a free GPU that suits the image, they never pass.

A host is shared, so what goes wrong on a card is not always the image's fault. A wrong result
always counts against the image.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Final

from imagebuild.compat.gpus import Gpu
from imagebuild.compat.rules import host_findings
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.finding import Cause, Finding, error, errors_among
from imagebuild.model.report import KEPT_FROM_ENDING, Check, Status, Tier
from imagebuild.probe.facts import (
    ALL_REDUCE,
    CRASH,
    FAILED,
    GPU_READY,
    GPU_STEPS,
    NCCL,
    STARTED,
    WRONG,
    DriverInfo,
    on_gpu,
)
from imagebuild.verification.evidence import (
    REMEDIES,
    Evidence,
    ProbeResult,
    failure_finding,
    make_check,
    skipped_check,
    step_check,
    unfinished_checks,
)

_TITLES: Final = dict(
    zip(
        (*GPU_STEPS, ALL_REDUCE),
        (
            *("The framework's own check", "The matrix product", "The convolution"),
            *("The compiled kernel", "The all-reduce"),
        ),
        strict=True,
    )
)
_HOST_CAUSES: Final = (Cause.DRIVER_TOO_OLD, Cause.FABRIC_MANAGER, Cause.MEMLOCK_TOO_LOW)
_HOST_FAULT: Final = re.compile(
    r"(?i)out.of.memory|ResourceExhausted|RESOURCE_EXHAUSTED|ALLOC_FAILED|busy or unavailable"
    r"|DEVICES?_UNAVAILABLE|uncorrectable|fallen off the bus|SIGALRM|SIGKILL|at the time limit"
)
_HOST_REMEDY: Final = (
    "See what else uses it with nvidia-smi, choose other GPUs with --gpus, or raise --timeout."
)


@dataclass(frozen=True)
class _Trial:
    """What happened on one GPU, or in the all-reduce."""

    checks: Sequence[Check]
    host_faults: Sequence[Finding] = ()  # why it says nothing about the image
    unsuited: Sequence[Finding] = ()  # likewise, where the image's labels rule the GPU out


def gpu_checks(static: Evidence, answer: ProbeResult, required: bool) -> list[Check]:
    """Return the checks of the GPU tier's `answer`. `static` is the static tier's evidence."""
    driver = answer.facts.driver
    stopped = _in_gpu_tier(unfinished_checks(answer, "gpu-probe"))
    if stopped and not answer.timed_out:
        return stopped
    if driver is None:
        reason = "the driver did not answer in time" if stopped else "no framework was found"
        return skipped_gpu_checks(static, reason, required)
    if not driver.devices:
        return _without_devices(static, driver, required)
    evidence = replace(static, answer=answer)
    trials = [_gpu_trial(evidence, driver, index) for index in range(len(driver.devices))]
    if not any(trial.checks for trial in trials):
        excuses: list[Finding] = []
        for trial in trials:
            excuses += (*trial.host_faults, *trial.unsuited)
        return skipped_gpu_checks(static, excuses[0].message, required, excuses)
    if ALL_REDUCE in _steps(static):
        unsuited = list(chain.from_iterable(trial.unsuited for trial in trials))
        trials.append(_judge_trial(evidence, {ALL_REDUCE: ALL_REDUCE}, "", CRASH, unsuited))
    checks = [_combined(name, trials) for name in _steps(static)]
    # The first check carries what was wrong with the host.
    faults = []
    for trial in trials:
        for fault in trial.host_faults:
            faults.append(fault if required else fault.as_warning())
    for trial in trials:
        faults += [finding.as_warning() for finding in trial.unsuited]
    first = make_check(checks[0].name, checks[0].detail, [*checks[0].findings, *faults])
    checks[0] = first
    return _in_gpu_tier(
        replace(check, unfinished=_is_unfinished(check, answer, len(driver.devices)))
        for check in checks
    )


def _is_unfinished(check: Check, answer: ProbeResult, cards: int) -> bool:
    """Return True if a step gave no verdict, or did not end on a card that was free to run it."""
    if check.detail == KEPT_FROM_ENDING:
        return True
    if check.name == ALL_REDUCE:
        return False
    states = {step: outcome.state for step, outcome in answer.facts.outcomes.items()}
    for index in range(cards):
        is_free = states.get(on_gpu(GPU_READY, index)) != FAILED
        if is_free and states.get(on_gpu(check.name, index), STARTED) == STARTED:
            return True
    return False


def skipped_gpu_checks(
    static: Evidence, reason: str, required: bool, findings: Sequence[Finding] = ()
) -> list[Check]:
    """Return every GPU check as skipped for `reason`, or as failed if a GPU is `required`."""
    if not required:
        warnings = [finding.as_warning() for finding in findings]
        return _in_gpu_tier(skipped_check(name, reason, warnings) for name in _steps(static))
    message = f"A GPU is required, and {reason.rstrip('.')}."
    errors = findings or [error(Cause.NO_GPU_ACCESS, message, REMEDIES[Cause.NO_GPU_ACCESS])]
    return _in_gpu_tier(make_check(name, "", errors) for name in _steps(static))


def _steps(static: Evidence) -> list[str]:
    """Return the names of the GPU checks. Without NCCL there is no all-reduce."""
    has_nccl = static.facts.loaded.get(NCCL) or (static.claims and static.claims.stack.nccl)
    framework = FRAMEWORKS.get(static.facts.framework or "")
    uses_nccl = has_nccl and (framework is None or framework.uses_nccl)
    if uses_nccl:
        return [*GPU_STEPS, ALL_REDUCE]
    return [*GPU_STEPS]


def _without_devices(static: Evidence, driver: DriverInfo, required: bool) -> list[Check]:
    if not driver.offered:
        return skipped_gpu_checks(static, "no GPU is visible in the container", required)
    finding = failure_finding(
        "The container has a GPU, but reaching it", driver.error or "no device"
    )
    if finding.cause is Cause.CHECK_FAILED:
        finding = error(Cause.NO_GPU_ACCESS, finding.message, REMEDIES[Cause.NO_GPU_ACCESS])
    return skipped_gpu_checks(static, finding.message, required, [finding])


def _gpu_trial(evidence: Evidence, driver: DriverInfo, index: int) -> _Trial:
    device = driver.devices[index]
    crash = on_gpu(CRASH, index)
    place = f"GPU {index} ({device.name})"
    ready = step_check(evidence, GPU_READY, f"Using {place}", on_gpu(GPU_READY, index), crash)
    if ready.status is not Status.PASSED:
        return _Trial((), [error(Cause.NO_GPU_ACCESS, ready.detail, _HOST_REMEDY)])
    gpu = Gpu(device.name, device.capability)
    claims = evidence.claims
    unsuited = errors_among(host_findings(claims.stack, [gpu], driver.version)) if claims else ()
    steps = {name: on_gpu(name, index) for name in GPU_STEPS}
    return _judge_trial(evidence, steps, f" on {place}", crash, unsuited)


def _judge_trial(
    evidence: Evidence, steps: dict[str, str], place: str, crash: str, unsuited: Sequence[Finding]
) -> _Trial:
    """Return the checks of these steps, unless their failure is not the image's fault."""
    outcomes = evidence.facts.outcomes
    checks = [step_check(evidence, n, _TITLES[n] + place, key, crash) for n, key in steps.items()]
    failures: list[Finding] = []
    for check in checks:
        failures.extend(errors_among(check.findings))
    if any(outcomes[key].state == WRONG for key in steps.values() if key in outcomes):
        return _Trial(checks)
    if failures and unsuited:
        return _Trial((), unsuited=unsuited)
    if failures and failures[0].cause in _HOST_CAUSES:
        return _Trial((), failures[:1])
    if failures and _HOST_FAULT.search(failures[0].message):
        return _Trial((), [error(Cause.NO_GPU_ACCESS, failures[0].message, _HOST_REMEDY)])
    if not failures and not outcomes.keys() >= {*steps.values()} and evidence.answer.timed_out:
        message = f"The tests{place} did not end within the time limit."
        return _Trial((), [error(Cause.NO_GPU_ACCESS, message, _HOST_REMEDY)])
    return _Trial(checks)


def _combined(name: str, trials: Sequence[_Trial]) -> Check:
    """Return one check for a step, from its results on all the GPUs that count."""
    checks = []
    for trial in trials:
        for check in trial.checks:
            if check.name == name:
                checks.append(check)
    passed = [check for check in checks if check.status is Status.PASSED]
    findings: list[Finding] = []
    for check in checks:
        findings += check.findings
    if not passed and not findings:
        return skipped_check(name, checks[0].detail if checks else KEPT_FROM_ENDING)
    count = ""
    if name != ALL_REDUCE:
        noun = "GPUs" if len(passed) > 1 else "GPU"
        count = f", on {len(passed)} {noun}"
    return make_check(name, f"{passed[0].detail}{count}" if passed else "", findings)


def _in_gpu_tier(checks: Iterable[Check]) -> list[Check]:
    return [replace(check, tier=Tier.GPU) for check in checks]
