"""Which release lines have been built and have passed, as `scripts/sweep.py` recorded it."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache, lru_cache
from typing import Final

from imagebuild.compat.datafiles import load_data
from imagebuild.frameworks.framework import Build
from imagebuild.model.cell import Platform
from imagebuild.model.finding import Cause, Finding, warning
from imagebuild.model.locked import PYPI
from imagebuild.model.versions import minor_of, numbers

FILENAME: Final = "sweep.json"


class SweepStatus(StrEnum):
    """How the image of a release line fared in the sweep."""

    PASSED = "passed"
    FAILED = "failed"
    REFUSED = "refused"  # by `plan`, so it was not built
    UNTESTED = "untested"


@dataclass(frozen=True)
class SweepResult:
    """What happened to the one cell that stands for a release line."""

    line: str
    id: str
    status: str  # a SweepStatus
    date: str
    detail: str = ""  # why it failed or was refused, or which checks of a pass were skipped


def release_line(build: Build) -> str | None:
    """Name a build's minor release and CUDA major, as in `torch 2.8, CUDA 12`.

    Returns None for a build that the sweep does not cover: a vendor's, or one for Arm.
    """
    if build.source != PYPI or build.platform is not Platform.AMD64:
        return None
    return f"{build.framework} {minor_of(build.version)}, CUDA {numbers(build.cuda)[0]}"


@cache
def sweep_results() -> dict[str, SweepResult]:
    """Return the recorded results by release line."""
    return {row["line"]: SweepResult(**row) for row in load_data(FILENAME)["results"]}


@lru_cache(maxsize=1024)
def sweep_result(build: Build | None) -> SweepResult | None:
    """Return the result of the build's release line, or None if that has not been swept."""
    return sweep_results().get(release_line(build) or "") if build else None


def sweep_findings(build: Build | None) -> tuple[Finding, ...]:
    """Warn of a release line whose image failed. A cause that is understood refuses instead."""
    result = sweep_result(build)
    if result is None or result.status != SweepStatus.FAILED:
        return ()
    message = f"An image of this release line, {result.id}, failed: {result.detail}"
    return (warning(Cause.CHECK_FAILED, message, "Use a release line that has passed."),)
