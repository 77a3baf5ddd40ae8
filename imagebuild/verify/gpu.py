"""The checks of the GPU tier. Without a GPU that suits the image, they never pass."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from imagebuild.compat.gpus import Gpu, hardware_findings
from imagebuild.frameworks import FRAMEWORKS
from imagebuild.model.finding import Cause, Finding, error
from imagebuild.model.report import Check, Status, Tier
from imagebuild.probe.facts import GPU_STEPS, NCCL, DriverInfo
from imagebuild.verify.evidence import (
    REMEDIES,
    Evidence,
    ProbeResult,
    failure_finding,
    make_check,
    skipped_check,
    step_check,
    unfinished_checks,
)

_TITLES = ("The framework's own check", "The matrix product", "The convolution", "The all-reduce")


def gpu_checks(static: Evidence, answer: ProbeResult, required: bool) -> list[Check]:
    """Return the checks of the GPU tier's `answer`. `static` is the static tier's evidence."""
    driver = answer.facts.driver
    stopped = _in_gpu_tier(unfinished_checks(answer, "gpu-probe"))
    if driver is None:
        return stopped or skipped_gpu_checks(static, "no framework was found", required)
    if not driver.devices:
        return _without_devices(static, driver, required)
    evidence = replace(static, answer=answer)
    steps = [step_check(evidence, name, title) for name, title in _steps(static)]
    unsuited = _hardware_errors(static, driver)
    if unsuited and any(step.status is not Status.PASSED for step in steps):
        # The labels rule this host out, so the failure is not the image's fault.
        return skipped_gpu_checks(static, unsuited[0].message, required, unsuited)
    steps = [_fail_skipped(step) if step.status is Status.SKIPPED else step for step in steps]
    return stopped + _in_gpu_tier(steps)


def skipped_gpu_checks(
    static: Evidence, reason: str, required: bool, findings: Sequence[Finding] = ()
) -> list[Check]:
    """Return every GPU check as skipped for `reason`, or as failed if a GPU is `required`."""
    names = [name for name, _ in _steps(static)]
    if not required:
        warnings = [finding.as_warning() for finding in findings]
        return _in_gpu_tier(skipped_check(name, reason, warnings) for name in names)
    message = f"A GPU is required, and {reason.rstrip('.')}."
    errors = findings or [error(Cause.NO_GPU_ACCESS, message, REMEDIES[Cause.NO_GPU_ACCESS])]
    return _in_gpu_tier(make_check(name, "", errors) for name in names)


def _steps(static: Evidence) -> list[tuple[str, str]]:
    """Return the name and title of each GPU step. Without NCCL there is no all-reduce."""
    has_nccl = static.facts.loaded.get(NCCL) or (static.claims and static.claims.stack.nccl)
    framework = FRAMEWORKS.get(static.facts.framework or "")
    steps = list(zip(GPU_STEPS, _TITLES, strict=True))
    return steps if has_nccl and (framework is None or framework.uses_nccl) else steps[:-1]


def _without_devices(static: Evidence, driver: DriverInfo, required: bool) -> list[Check]:
    if not driver.offered:
        return skipped_gpu_checks(static, "no GPU is visible in the container", required)
    reason = driver.error or "no device"
    finding = failure_finding("The container has a GPU, but reaching it", reason)
    if finding.cause is Cause.CHECK_FAILED:
        finding = error(Cause.NO_GPU_ACCESS, finding.message, REMEDIES[Cause.NO_GPU_ACCESS])
    return _in_gpu_tier(make_check(name, "", [finding]) for name, _ in _steps(static))


def _hardware_errors(static: Evidence, driver: DriverInfo) -> list[Finding]:
    """Return the reasons why, by its labels, the image cannot run on these GPUs or this driver."""
    if static.claims is None:
        return []
    gpus = list(dict.fromkeys(Gpu(device.name, device.capability) for device in driver.devices))
    return [f for f in hardware_findings(static.claims.stack, gpus, driver.version) if f.is_error]


def _fail_skipped(step: Check) -> Check:
    """Fail a skipped step: with a GPU present, it must not leave the tier looking passed."""
    message = f"{step.name} did not run: {step.detail}."
    finding = error(Cause.CHECK_FAILED, message, "Mend the earlier failure.")
    return make_check(step.name, "", [finding])


def _in_gpu_tier(checks: Iterable[Check]) -> list[Check]:
    return [replace(check, tier=Tier.GPU) for check in checks]
