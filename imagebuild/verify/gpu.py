"""The GPU tier. Without a GPU that the image suits, it is skipped and never passed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from imagebuild.compat.gpus import Gpu
from imagebuild.compat.hardware import hardware_findings
from imagebuild.model.finding import Cause, Finding, Severity, error
from imagebuild.model.report import Check, Status, Tier
from imagebuild.probe.facts import GPU_STEPS, NCCL, DriverInfo
from imagebuild.verify.evidence import (
    REMEDIES,
    Evidence,
    ProbeResult,
    as_warning,
    failure_finding,
    make_check,
    skipped_check,
    step_check,
)
from imagebuild.verify.static import unfinished_checks

_TITLES = ("The framework's own check", "The matrix product", "The convolution", "The all-reduce")


def gpu_checks(static: Evidence, answer: ProbeResult, required: bool) -> list[Check]:
    """`static` is the evidence of the static tier, and `answer` what the GPU tier found."""
    driver = answer.facts.driver
    if driver is None:
        stopped = unfinished_checks(answer, "gpu-probe")
        return _in_tier(stopped) or skipped_gpu_checks(static, "no framework was found", required)
    if not driver.devices:
        return _without_devices(static, driver, required)
    evidence = replace(static, answer=answer)
    steps = [step_check(evidence, name, title) for name, title in _steps(static)]
    unsuited = _unsuited(static, driver)
    if unsuited and any(step.status is not Status.PASSED for step in steps):
        # Its labels say that it cannot run on this host, so that is no fault of the image's.
        return skipped_gpu_checks(static, unsuited[0].message, required, unsuited)
    steps = [_must_run(step) if step.status is Status.SKIPPED else step for step in steps]
    return _in_tier([*unfinished_checks(answer, "gpu-probe"), *steps])


def skipped_gpu_checks(
    static: Evidence, reason: str, required: bool, findings: Sequence[Finding] = ()
) -> list[Check]:
    names = [name for name, _ in _steps(static)]
    if not required:
        return _in_tier(skipped_check(name, reason, map(as_warning, findings)) for name in names)
    message = f"A GPU is required, and {reason.rstrip('.')}."
    errors = findings or [error(Cause.NO_GPU_ACCESS, message, REMEDIES[Cause.NO_GPU_ACCESS])]
    return _in_tier(make_check(name, "", errors) for name in names)


def _steps(static: Evidence) -> list[tuple[str, str]]:
    """A framework that uses no NCCL has no all-reduce to skip."""
    uses_nccl = static.facts.loaded.get(NCCL) or (static.claims and static.claims.stack.nccl)
    steps = list(zip(GPU_STEPS, _TITLES, strict=True))
    return steps if uses_nccl and static.facts.framework != "onnxruntime" else steps[:-1]


def _without_devices(static: Evidence, driver: DriverInfo, required: bool) -> list[Check]:
    if not driver.offered:
        return skipped_gpu_checks(static, "no GPU is visible in the container", required)
    finding = failure_finding(
        "The container has a GPU, but reaching it", driver.error or "no device"
    )
    if finding.cause is Cause.CHECK_FAILED:
        finding = error(Cause.NO_GPU_ACCESS, finding.message, REMEDIES[Cause.NO_GPU_ACCESS])
    return _in_tier(make_check(name, "", [finding]) for name, _ in _steps(static))


def _unsuited(static: Evidence, driver: DriverInfo) -> list[Finding]:
    if static.claims is None:
        return []
    gpus = list(dict.fromkeys(Gpu(device.name, device.capability) for device in driver.devices))
    findings = hardware_findings(static.claims.stack, gpus, driver.version or None)
    return [finding for finding in findings if finding.severity is Severity.ERROR]


def _must_run(step: Check) -> Check:
    """With a GPU at hand, a step that did not run must not leave the tier looking passed."""
    message = f"{step.name} did not run: {step.detail}."
    return make_check(
        step.name, "", [error(Cause.CHECK_FAILED, message, "Mend the earlier failure.")]
    )


def _in_tier(checks: Iterable[Check]) -> list[Check]:
    return [replace(check, tier=Tier.GPU) for check in checks]
