"""Which images of a matrix a host can run."""

from dataclasses import dataclass, replace
from typing import Any

from imagebuild.compat.judge import judge
from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import Plan
from imagebuild.model.cell import Cell, Targets
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, Finding, Severity, errors_among
from imagebuild.run.host import Host
from imagebuild.run.search import findings_on, gpus_of


@dataclass(frozen=True)
class HostFit:
    id: str
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> str:
        return "refused" if errors_among(self.findings) else "warn" if self.findings else "ok"

    @property
    def reason(self) -> str:
        return " ".join(each.message for each in errors_among(self.findings) or self.findings)

    def as_json(self) -> dict[str, Any]:
        findings = [finding.as_json() for finding in self.findings]
        return {"id": self.id, "verdict": self.verdict, "findings": findings}


def judge_for_host(host: Host, plan: Plan) -> list[HostFit]:
    """A lock says what each image holds. With none, a cell is judged as if built for this host."""
    try:
        locked = current_lock(plan).images
    except FailedError:
        locked = {}

    def findings(cell: Cell) -> tuple[Finding, ...]:
        if cell.platform is not host.platform:
            message = f"It is for {cell.platform}, and the host is {host.platform}."
            return (Finding(Cause.NO_SOURCE, Severity.ERROR, message, "Use the host's platform."),)
        if not host.gpus:
            message = "With no GPU, it runs on the CPU only."
            return (Finding(Cause.NO_GPU_ACCESS, Severity.WARNING, message, ""),)
        if cell.id in locked:
            return findings_on(host, locked[cell.id].stack)
        targets = Targets(tuple(f"sm_{gpu.target}" for gpu in gpus_of(host)), host.driver)
        return judge(replace(cell, targets=targets, allow=frozenset())).findings

    return [HostFit(each.cell.id, findings(each.cell)) for each in plan.images]
