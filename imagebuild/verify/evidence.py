"""All that the checks judge: what the probe found, and what was claimed and asked."""

from dataclasses import dataclass
from typing import Final

from imagebuild.compat.gpus import Gpu
from imagebuild.model.claims import Claims
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.probe.facts import (
    DRIVER_LIBRARY,
    FAILED,
    IMPORT,
    LOAD,
    NEEDS_DRIVER,
    STARTED,
    Facts,
)

ANY_UID: Final = 12345


@dataclass(frozen=True)
class Answer:
    facts: Facts = Facts()
    trouble: str = ""  # what was said outside the facts: it tells why the probe did not finish
    timed_out: bool = False


@dataclass(frozen=True)
class Evidence:
    answer: Answer
    claims: Claims | None = None  # None for an image that imagebuild did not make
    gpus: tuple[Gpu, ...] = ()  # the cards that it must have code for
    granted: RuntimeNeeds = RuntimeNeeds()  # its needs, as far as this host allows
    why_no_driver: str = ""  # set if the container could not be lent the user-mode driver

    @property
    def facts(self) -> Facts:
        return self.answer.facts

    @property
    def cpu_build(self) -> bool:
        return self.facts.build is not None and self.facts.build.cuda is None

    def needs_driver(self, step: str) -> bool:
        """Return True if the step was left out because the container had no driver library."""
        outcome = self.facts.outcomes.get(step)
        return outcome is not None and outcome.state == NEEDS_DRIVER

    @property
    def driver_wanted(self) -> str:
        """The reason to give for a check that was skipped for want of the driver library."""
        return f"it needs {DRIVER_LIBRARY}, which could not be lent. {self.why_no_driver}".strip()

    @property
    def why_missing(self) -> str:
        """Why a fact is not there: the driver is missing, or another check has failed."""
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
            return self.driver_wanted
        return "an earlier step failed"
