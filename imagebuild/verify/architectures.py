"""Checks the GPU code in the binaries against the labels and the target GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Final

from imagebuild.compat.gpus import Coverage, Gpu, coverage
from imagebuild.compat.hardware import hardware_findings
from imagebuild.model.finding import Cause, Finding, error, warning
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.locked import Stack
from imagebuild.model.report import Check, Status
from imagebuild.probe.facts import COMPILED, CUDART, CUDNN, BuildInfo, KernelTargets
from imagebuild.verify.evidence import (
    REBUILD,
    Evidence,
    make_check,
    skipped_check,
    step_check,
    unless_allowed,
)

_CHECK: Final = "gpu-architectures"


def architectures_check(evidence: Evidence) -> Check:
    """Check that the framework has code for the target GPUs, and the code that its labels list."""
    kernels, claims = evidence.facts.kernels, evidence.claims
    if kernels is None:
        return skipped_check(_CHECK, evidence.skip_reason)
    code = _gpu_code(kernels)
    claimed = claims.stack.gpu_code if claims else GpuCode()
    if not code:
        reason = f"{_name(kernels)}: {kernels.error}" if kernels.error else "no GPU code was found"
        if evidence.cpu_build or not (claims or evidence.gpus):
            return skipped_check(_CHECK, reason)
        message = f"The GPU architectures cannot be read: {reason}."
        return make_check(_CHECK, "", [error(Cause.GPU_ARCH_UNSUPPORTED, message, REBUILD)])
    measured = _measured_stack(evidence, code)
    findings = unless_allowed(evidence, hardware_findings(measured, evidence.gpus, None))
    if claimed and set(str(claimed).split()) != set(str(code).split()):
        message = f"{_name(kernels)} has {code}, but the labels say {claimed}."
        findings.append(error(Cause.LABEL_MISMATCH, message, REBUILD))
    return make_check(_CHECK, f"{code}, in {_name(kernels)}", findings)


def compiled_package_checks(evidence: Evidence) -> list[Check]:
    """Check that each package compiled in the image imports, and has code for the target GPUs."""
    packages = evidence.claims.compiled if evidence.claims else ()
    return [_compiled_package_check(evidence, package) for package in packages]


def _measured_stack(evidence: Evidence, code: GpuCode) -> Stack:
    """Return the image's stack, with the GPU code that was read from its binaries."""
    if evidence.claims:  # other checks compare the versions with the labels
        return replace(evidence.claims.stack, gpu_code=code)
    facts = evidence.facts
    build = facts.build or BuildInfo("", "")
    loaded = {kind: found[0].version for kind, found in facts.loaded.items() if found}
    return Stack(
        framework=facts.framework or "",
        version=build.version,
        variant=build.cuda or "",
        cuda=loaded.get(CUDART) or build.cuda or "",
        cudnn=loaded.get(CUDNN, ""),
        nccl=None,
        python="",
        gpu_code=code,
    )


def _compiled_package_check(evidence: Evidence, package: str) -> Check:
    name = COMPILED + package
    imported = step_check(evidence, name, f"Importing the extensions of {package}")
    libraries = evidence.facts.extensions.get(package, [])
    findings = [
        error(Cause.CHECK_FAILED, f"{_name(library)} cannot be read: {library.error}.", REBUILD)
        for library in libraries
        if library.error
    ]
    if codes := list(dict.fromkeys(filter(None, map(_gpu_code, libraries)))):
        findings += unless_allowed(evidence, _coverage_gaps(package, codes, evidence.gpus))
    has = f"it has {'; '.join(map(str, codes)) or 'no GPU code'}"
    if any(finding.cause is Cause.NO_GPU_ACCESS for finding in imported.findings):
        imported = skipped_check(name, f"it imports only where there is a driver; {has}")
    check = make_check(name, f"{imported.detail}; {has}", [*imported.findings, *findings])
    if imported.status is Status.SKIPPED and check.status is Status.PASSED:
        return skipped_check(name, imported.detail, check.findings)
    return check


def _coverage_gaps(package: str, codes: list[GpuCode], gpus: Sequence[Gpu]) -> Iterator[Finding]:
    """Yield a finding for each GPU that none of the package's libraries has SASS for.

    One library is enough, since a package may keep each generation's kernels in its own.
    """
    remedy = "Name that GPU in `targets.gpus`, and see that the package obeys the list."
    for gpu in gpus:
        kinds = {coverage(code, gpu) for code in codes}
        if kinds == {Coverage.NONE}:
            message = f"{package} has no code for the {gpu}: it has {'; '.join(map(str, codes))}."
            yield error(Cause.GPU_ARCH_UNSUPPORTED, message, remedy)
        elif Coverage.SASS not in kinds:
            message = f"{package} reaches the {gpu} only through PTX, which the driver compiles."
            yield warning(Cause.GPU_ARCH_UNSUPPORTED, message, remedy)


def _gpu_code(kernels: KernelTargets) -> GpuCode:
    return GpuCode(tuple(kernels.sass), tuple(kernels.ptx))


def _name(kernels: KernelTargets) -> str:
    return PurePosixPath(kernels.library).name
