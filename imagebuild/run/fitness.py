"""Judges which images of a matrix a host can run."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from imagebuild.model.cell import Cell, Targets
from imagebuild.model.errors import FailedError
from imagebuild.model.finding import Cause, Finding, Severity, errors_among
from imagebuild.run.diagnosis import Topic
from imagebuild.run.host import Host
from imagebuild.run.profile import as_profile
from imagebuild.run.search import findings_on, gpus_of

if TYPE_CHECKING:
    from imagebuild.matrix.plan import Plan


@dataclass(frozen=True)
class HostFit:
    """How well one image suits a host."""

    id: str
    findings: tuple[Finding, ...]

    @property
    def verdict(self) -> str:
        """One of `ok`, `warn` and `refused`."""
        return "refused" if errors_among(self.findings) else "warn" if self.findings else "ok"

    @property
    def reason(self) -> str:
        """The messages of its worst findings."""
        return " ".join(each.message for each in errors_among(self.findings) or self.findings)

    def as_json(self) -> dict[str, Any]:
        """Return it as `doctor --json` prints it."""
        findings = [finding.as_json() for finding in self.findings]
        return {"id": self.id, "verdict": self.verdict, "findings": findings}


@dataclass(frozen=True)
class HostReport:
    """What `doctor` found out about a host."""

    host: Host
    topics: tuple[Topic, ...]
    images: tuple[HostFit, ...] = ()

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The findings of all the topics, each once."""
        return tuple(dict.fromkeys(topic.finding for topic in self.topics if topic.finding))

    def as_json(self) -> dict[str, Any]:
        """Return it as a host profile, which `--host` can read."""
        return as_profile(self.host) | {
            "findings": [finding.as_json() for finding in self.findings],
            "images": [image.as_json() for image in self.images],
        }


def judge_for_host(host: Host, plan: "Plan") -> list[HostFit]:
    """Judge each image by its lock or, with none, as if it were built for this host."""
    from imagebuild.compat.judge import judge
    from imagebuild.lock.locking import current_lock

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
