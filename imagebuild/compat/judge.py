"""Applies every rule to one cell.

A matrix repeats few values many times, so each rule is cached on just the parts that it reads.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from imagebuild.addons import needs_nvcc
from imagebuild.compat.bases import describe_base
from imagebuild.compat.compilers import compiler_findings
from imagebuild.compat.cuda import architectures, lowest_driver
from imagebuild.compat.findings import Gap, titled
from imagebuild.compat.gpus import find_gpu
from imagebuild.compat.hardware import driver_findings, hardware_findings
from imagebuild.compat.judgement import Judgement, Verdict
from imagebuild.compat.nvidia_wheels import find_toolkit
from imagebuild.compat.rules.bases import base_findings, forward_compatibility, gate_findings
from imagebuild.compat.rules.builds import choose, choose_known, python_findings, toolkit_findings
from imagebuild.compat.rules.content import addon_findings, numpy_findings
from imagebuild.compat.rules.libraries import CUDNN, NCCL, select
from imagebuild.compat.rules.reports import report_findings
from imagebuild.compat.sweep import sweep_findings
from imagebuild.frameworks.build import Build
from imagebuild.model.cell import Cell, Platform, Targets
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.gpu_code import GpuCode
from imagebuild.model.locked import Stack
from imagebuild.model.versions import minor_of, numbers


def judge(cell: Cell, builds: Sequence[Build] | None = None) -> Judgement:
    """`builds` are those of the cell's release, where they are not to come from the data."""
    cuda, platform, gpus = cell.cuda, cell.platform, cell.targets.gpus
    if builds is None:
        choice = choose_known(cell.framework, cell.version, cuda, platform)
    else:
        choice = choose(cell.framework, cell.version, builds, cuda, platform)
    build, major = choice.build, str(numbers(cuda)[0])
    cudnn = select(CUDNN, cell.cudnn, build, major, platform, _cudnn_limit(gpus))
    nccl = select(NCCL, cell.nccl, build, major, platform, "")
    nvcc = bool(cell.addons or cell.content.sources) and needs_nvcc(cell)
    usable = build if choice.usable else None
    findings = (
        *choice.findings,
        *_hardware(build, cuda, cudnn.used or "", cell.base, cell.targets),
        *cudnn.findings,
        *nccl.findings,
        *python_findings(build, cell.python),
        *_base(build, cuda, platform, cell.base, cudnn.glibc, nccl.glibc),
        *(report_findings(build, cuda, nccl.used, cell.base, gpus, nvcc) if build else ()),
        *sweep_findings(usable),
        *toolkit_findings(cuda, platform),
        *(numpy_findings(build, cell.content.pip) if build and cell.content.pip else ()),
        *addon_findings(cell.addons, cell.framework, cuda, usable),
        *(compiler_findings(minor_of(cuda), platform, cell.base) if nvcc else ()),
    )
    if cell.allow:
        # With nothing to install there is nothing to overrule.
        fixed = () if choice.usable else choice.findings
        findings = tuple(f if f in fixed else _overruled(f, cell.allow) for f in findings)
    if (cudnn.axis, nccl.axis) != (cell.cudnn, cell.nccl):
        cell = replace(cell, cudnn=cudnn.axis, nccl=nccl.axis)
    return Judgement(
        cell=cell,
        verdict=_verdict(findings),
        findings=tuple(sorted(findings, key=lambda f: f.severity is not Severity.ERROR)),
        build=usable,
        cudnn_specifier=cudnn.specifier,
        nccl_specifier=nccl.specifier,
        lowest_driver=lowest_driver(cuda),
        cudnn=cudnn.used,
        nccl=nccl.used,
    )


def _verdict(findings: Sequence[Finding]) -> Verdict:
    if any(finding.severity is Severity.ERROR for finding in findings):
        return Verdict.REFUSED
    if any(isinstance(finding, Gap) for finding in findings):
        return Verdict.UNKNOWN
    return Verdict.WARN if findings else Verdict.OK


def _overruled(finding: Finding, allow: frozenset[Cause]) -> Finding:
    if finding.cause not in allow or finding.severity is not Severity.ERROR:
        return finding
    message = f"{finding.message} `allow` overrules this."
    return replace(finding, severity=Severity.WARNING, message=message)


@lru_cache(maxsize=64)
def _cudnn_limit(gpus: tuple[str, ...]) -> str:
    """The first cuDNN that one of these GPUs cannot use."""
    known = filter(None, (architectures().get(find_gpu(name).capability) for name in gpus))
    return min((a.cudnn_before for a in known if a.cudnn_before), key=numbers, default="")


@lru_cache(maxsize=16384)
def _hardware(
    build: Build | None, cuda: str, cudnn: str, base_name: str, targets: Targets
) -> tuple[Finding, ...]:
    gpus, driver = [find_gpu(name) for name in targets.gpus], targets.driver
    stack, base = _stack(build, cuda, cudnn), describe_base(base_name)
    forward = forward_compatibility(base, cuda, gpus, driver) if driver else None
    if forward and driver and any(driver_findings(stack, driver)):
        found, driver = [forward], None
    else:
        found = list(gate_findings(base_name, base, gpus, driver)) if driver else []
    likely = build.likely_code if build else GpuCode()
    found += hardware_findings(stack, gpus, driver, likely_code=likely)
    # Without a build, that its GPU code is not known goes without saying.
    return tuple(finding for finding in found if build or finding.cause is not Cause.NO_DATA)


def _stack(build: Build | None, cuda: str, cudnn: str) -> Stack:
    """As much of the image's labels as the rules on hardware read."""
    if build is None:
        return Stack("", "", "", cuda, cudnn, None, "")
    framework, version, code = build.framework, build.version, build.gpu_code
    return Stack(framework, version, build.cuda, cuda, cudnn, None, "", gpu_code=code)


@lru_cache(maxsize=16384)
def _base(
    build: Build | None, cuda: str, platform: Platform, base: str, cudnn: str, nccl: str
) -> tuple[Finding, ...]:
    """`cudnn` and `nccl` are the glibc that each needs."""
    floors: dict[str, str] = {}
    guesses: dict[str, str] = {}
    if build:
        name = titled(build.framework, build.version, build.cuda)
        (guesses if "glibc" in build.unconfirmed else floors)[name] = build.glibc
    if toolkit := find_toolkit(cuda, platform):
        floors[f"CUDA {cuda}"] = toolkit.glibc
    floors |= {"This cuDNN": cudnn, "This NCCL": nccl}
    return tuple(base_findings(base, describe_base(base), cuda, floors, guesses))
