"""Applies every rule to one cell, and gives its verdict.

A matrix repeats few values many times, so each rule is cached on just the parts that it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import lru_cache
from typing import Any

from imagebuild.addons import addons_of, needs_nvcc
from imagebuild.compat import bases, rules
from imagebuild.compat.builds import SweepStatus, sweep_findings, sweep_result
from imagebuild.compat.cuda import architectures, find_toolkit, lowest_driver
from imagebuild.compat.forward import forward_driver_for
from imagebuild.compat.gpus import driver_findings, find_gpu, hardware_findings
from imagebuild.compat.messages import DataGap, release_title
from imagebuild.compat.own_bases import own_base_findings
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import Cell, Targets
from imagebuild.model.finding import Cause, Finding, Severity
from imagebuild.model.stack import ForwardDriver, GpuCode, Platform, Stack
from imagebuild.model.versions import minor_of, numbers

_OVERRULED = "`allow` overrules this."


class Verdict(StrEnum):
    """Whether a cell can work."""

    OK = "ok"
    WARN = "warn"
    REFUSED = "refused"
    UNKNOWN = "unknown"  # newer than the data: `lock` judges it from its own metadata


@dataclass(frozen=True)
class Judgement:
    """A cell with its verdict, its findings, and the build and libraries chosen for it."""

    cell: Cell
    verdict: Verdict
    findings: tuple[Finding, ...]  # errors first
    build: Build | None = None  # None when the release is unknown, or has no build to offer
    cudnn_specifier: str = ""  # what the lock must satisfy beyond the framework's metadata
    nccl_specifier: str = ""
    lowest_driver: str = ""
    cudnn: str | None = None  # what the framework is expected to use; the lock has the last word
    nccl: str | None = None
    forward_driver: ForwardDriver | None = None  # which its image carries, for an older host

    @property
    def errors(self) -> tuple[Finding, ...]:
        """The findings that refuse the cell."""
        return tuple(f for f in self.findings if f.is_error)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The findings that only warn."""
        return tuple(f for f in self.findings if f.severity is Severity.WARNING)

    @property
    def sweep(self) -> SweepStatus:
        """Whether an image of this cell's release line has been built and has passed."""
        result = sweep_result(self.build)
        if result:
            return SweepStatus(result.status)
        return SweepStatus.UNTESTED

    def as_json(self) -> dict[str, Any]:
        """Return the judgement as `check` and `plan` print it with `--json`."""
        cell = self.cell
        build = self.build
        return {
            "id": cell.id,
            "framework": cell.framework,
            "version": cell.version,
            "cuda": cell.cuda,
            "cudnn": cell.cudnn,
            "nccl": cell.nccl,
            "python": cell.python,
            "platform": cell.platform.value,
            "base": cell.base,
            "verdict": self.verdict.value,
            "sweep": self.sweep.value,
            "findings": [finding.as_json() for finding in self.findings],
            "build": build
            and {
                "cuda": build.cuda,
                "source": build.source,
                "cudnn": self.cudnn,
                "nccl": self.nccl,
                "gpu_architectures": str(build.gpu_code),
                "lowest_driver": self.lowest_driver,
                "evidence": build.evidence,
            },
        }


def judge(cell: Cell, builds: Sequence[Build] | None = None) -> Judgement:
    """Apply every rule to a cell. `builds`, if given, replace the data's builds of its release."""
    cuda = cell.cuda
    platform = cell.platform
    gpus = cell.targets.gpus
    if builds is None:
        choice = rules.choose_known(cell.framework, cell.version, cuda, platform)
    else:
        choice = rules.choose_among(cell.framework, cell.version, builds, cuda, platform)
    build = choice.build
    major = str(numbers(cuda)[0])
    cudnn = rules.select_library(rules.CUDNN, cell.cudnn, build, major, platform, cudnn_limit(gpus))
    nccl = rules.select_library(rules.NCCL, cell.nccl, build, major, platform, "")
    nvcc = bool(cell.addons or cell.content.sources) and needs_nvcc(cell)
    pip = cell.content.pip
    usable = build if choice.usable else None
    forward = forward_driver_for(cell)
    found = [
        *choice.findings,
        *_hardware_findings(build, cuda, cudnn.used or "", cell.system_base, cell.targets, forward),
        *cudnn.findings,
        *nccl.findings,
        *rules.python_findings(build, cell.python),
        *_base_findings(build, cuda, platform, cell.system_base, cudnn.glibc, nccl.glibc),
    ]
    if build:
        used = (cudnn.used, nccl.used)
        found += rules.known_failure_findings(build, cuda, used, cell.system_base, gpus, nvcc)
    found += sweep_findings(usable)
    found += rules.toolkit_findings(cuda, platform)
    if build and pip:
        found += rules.numpy_findings(build, pip, cell.python, platform)
    if pip:
        found += rules.framework_axis_findings(cell.framework, pip)
    addons = addons_of(cell) if cell.addons else ()
    found += rules.addon_findings(addons, cell.framework, cuda, usable)
    if nvcc:
        found += bases.compiler_findings(minor_of(cuda), platform, cell.system_base)
    findings = tuple(found)
    if cell.allow:
        # With nothing to install there is nothing to overrule.
        fixed = () if choice.usable else choice.findings
        allowed = [f for f in findings if f.cause in cell.allow and f not in fixed]
        findings = tuple(f.as_warning(_OVERRULED) if f in allowed else f for f in findings)
    findings = (*own_base_findings(cell), *findings)  # `allow` cannot change a base
    if (cudnn.axis, nccl.axis) != (cell.cudnn, cell.nccl):
        cell = replace(cell, cudnn=cudnn.axis, nccl=nccl.axis)
    return Judgement(
        cell=cell,
        verdict=_verdict(findings),
        findings=tuple(sorted(findings, key=lambda f: not f.is_error)),
        build=usable,
        cudnn_specifier=cudnn.specifier,
        nccl_specifier=nccl.specifier,
        lowest_driver=lowest_driver(cuda),
        cudnn=cudnn.used,
        nccl=nccl.used,
        forward_driver=forward,
    )


@lru_cache(maxsize=64)
def cudnn_limit(gpus: tuple[str, ...]) -> str:
    """Return the first cuDNN that one of these GPUs cannot use, or "" if there is none."""
    known = filter(None, (architectures().get(find_gpu(name).capability) for name in gpus))
    return min((a.cudnn_before for a in known if a.cudnn_before), key=numbers, default="")


def _verdict(findings: Sequence[Finding]) -> Verdict:
    if any(finding.is_error for finding in findings):
        return Verdict.REFUSED
    if any(isinstance(finding, DataGap) for finding in findings):
        return Verdict.UNKNOWN
    if findings:
        return Verdict.WARN
    return Verdict.OK


@lru_cache(maxsize=16384)
def _hardware_findings(
    build: Build | None,
    cuda: str,
    cudnn: str,
    base_name: str,
    targets: Targets,
    carried: ForwardDriver | None,
) -> tuple[Finding, ...]:
    gpus = [find_gpu(name) for name in targets.gpus]
    driver = targets.driver
    stack = replace(_stack(build, cuda, cudnn), forward_driver=carried)
    base = bases.describe_base(base_name)
    forward = bases.forward_compatibility(base, cuda, gpus, driver) if driver else None
    if forward and driver and any(driver_findings(stack, driver)):
        found = [forward]
        driver = None
    else:
        found = list(bases.gate_findings(base_name, base, gpus, driver)) if driver else []
    likely = build.likely_code if build else GpuCode()
    found += hardware_findings(stack, gpus, driver, likely_code=likely)
    # Without a build, that its GPU code is not known goes without saying.
    return tuple(finding for finding in found if build or finding.cause is not Cause.NO_DATA)


def _stack(build: Build | None, cuda: str, cudnn: str) -> Stack:
    """Return as much of the image's stack as the rules on hardware read."""
    if build is None:
        return Stack("", "", "", cuda, cudnn, None, "")
    framework = build.framework
    version = build.version
    code = build.gpu_code
    return Stack(framework, version, build.cuda, cuda, cudnn, None, "", gpu_code=code)


@lru_cache(maxsize=16384)
def _base_findings(
    build: Build | None, cuda: str, platform: Platform, base: str, cudnn: str, nccl: str
) -> tuple[Finding, ...]:
    """Return the findings on the base. `cudnn` and `nccl` are the glibc that each needs."""
    floors: dict[str, str] = {}
    guesses: dict[str, str] = {}
    if build:
        name = release_title(build.framework, build.version, build.cuda)
        (guesses if "glibc" in build.unconfirmed else floors)[name] = build.glibc
    if toolkit := find_toolkit(cuda, platform):
        floors[f"CUDA {cuda}"] = toolkit.glibc
    floors |= {"This cuDNN": cudnn, "This NCCL": nccl}
    return tuple(bases.base_findings(base, bases.describe_base(base), cuda, floors, guesses))
