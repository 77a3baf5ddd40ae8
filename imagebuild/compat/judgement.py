"""What the rules say about one cell."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from imagebuild.compat.sweep import SweepStatus, sweep_result
from imagebuild.frameworks.build import Build
from imagebuild.model.cell import Cell
from imagebuild.model.finding import Finding, Severity


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    REFUSED = "refused"
    UNKNOWN = "unknown"  # newer than the data: `lock` judges it from its own metadata


@dataclass(frozen=True)
class Judgement:
    cell: Cell
    verdict: Verdict
    findings: tuple[Finding, ...]  # errors first
    build: Build | None = None  # None when the release is unknown, or has no build to offer
    cudnn_specifier: str = ""  # what the lock must satisfy beyond the framework's metadata
    nccl_specifier: str = ""
    lowest_driver: str = ""
    cudnn: str | None = None  # what the framework is expected to use; the lock has the last word
    nccl: str | None = None

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(f for f in self.findings if f.severity is Severity.ERROR)

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(f for f in self.findings if f.severity is Severity.WARNING)

    @property
    def sweep(self) -> SweepStatus:
        """Whether an image of this cell's release line has been built and has passed."""
        result = sweep_result(self.build)
        return SweepStatus(result.status) if result else SweepStatus.UNTESTED

    def as_json(self) -> dict[str, Any]:
        cell, build = self.cell, self.build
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
