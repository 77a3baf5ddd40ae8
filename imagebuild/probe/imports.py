"""Imports the packages that the user named, and loads their console scripts."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Callable, Mapping

from .driver import lacks_driver
from .facts import (
    DONE,
    FAILED,
    IMPORTED,
    NEEDS_DRIVER,
    SCRIPT,
    SKIPPED,
    STARTED,
    TURNED_OFF,
    PackageInfo,
    ProbeRequest,
    StepOutcome,
    is_turned_off,
)
from .packages import installed_frameworks, top_modules
from .steps import HostChannel
from .system import Distribution, normalise_name
from .trials import FUNCTION, IMPORTS, Job, Result, Trials

_SHARED_SECONDS = 90  # two packages can block each other. Each is then tried alone
_SCRIPT_SECONDS = 60  # a script's module may start its work as it is imported


def import_tasks(
    channel: HostChannel, request: ProbeRequest, packages: Mapping[str, Distribution]
) -> list[Callable[[], None]]:
    """Return tasks that can run side by side, and that send the outcome of each import and script.

    What the matrix names has a process of its own. What a project's files list shares one, since
    that may be hundreds of packages, of which many import the framework.
    """
    shared: list[Job] = []
    groups = [shared]
    for name in request.packages:
        jobs = _package_jobs(channel, request, name, packages.get(normalise_name(name)))
        if name in request.listed:
            shared += jobs
        else:
            groups.append(jobs)
    for name in request.modules:
        groups.append([Job(IMPORTED + name, IMPORTS, name, path=[""])])
    shared.sort(key=lambda job: job.kind == FUNCTION)
    tasks: list[Callable[[], None]] = []
    for group in groups:
        wanted = [job for job in group if request.only is None or job.name in request.only]
        if wanted:
            tasks.append(partial(_run_together, channel, Trials(packages), wanted))
    return tasks


def is_main_script(script: str, package: PackageInfo) -> bool:
    """Return True for a package's only console script, and for one that has the package's name."""
    return len(package.scripts) == 1 or normalise_name(script) == package.name


def _package_jobs(
    channel: HostChannel, request: ProbeRequest, name: str, installed: Distribution | None
) -> list[Job]:
    """Return a package's jobs, and send the outcomes of those that need none."""
    if installed is None:
        channel.outcome(IMPORTED + name, StepOutcome(FAILED, "it is not installed"))
        return []
    package = installed.package
    jobs = []
    modules = top_modules(package.name, installed.files())
    if modules:
        jobs.append(Job(IMPORTED + name, IMPORTS, " ".join(modules), path=[""]))
    else:
        channel.outcome(IMPORTED + name, StepOutcome(SKIPPED, "it has no module of its own"))
    if name in request.code_packages:  # its scripts are the program's
        return jobs
    for script, target in package.scripts.items():
        if name in request.listed and not is_main_script(script, package):
            continue
        if is_turned_off(SCRIPT + script, request.turned_off):
            channel.outcome(SCRIPT + script, StepOutcome(SKIPPED, TURNED_OFF))
        else:
            jobs.append(Job(SCRIPT + script, FUNCTION, target, seconds=_SCRIPT_SECONDS))
    return jobs


def _run_together(channel: HostChannel, trials: Trials, jobs: list[Job]) -> None:
    """Run jobs in one process. One that fails there after another is tried again alone."""
    limited = [replace(job, seconds=job.seconds or _SHARED_SECONDS) for job in jobs[1:]]
    results = trials.run([jobs[0], *limited])
    for job in jobs:
        channel.outcome(job.name, StepOutcome(STARTED))
        result = next(results)
        is_stuck = result.timed_out and job.seconds is None
        is_absent = any(failure.missing for failure in result.failures)  # so it would be alone
        if job is not jobs[0] and (result.failures or is_stuck) and not is_absent:
            (result,) = trials.run([job])
        if result.failures and job.kind == IMPORTS:
            result = _after_framework(trials, job, result)
        channel.send(outcomes={job.name: _outcome(job, result)}, sought={job.name: result.sought})


def _after_framework(trials: Trials, job: Job, failed: Result) -> Result:
    """Try a bare extension again: it finds the framework's libraries once that is imported."""
    missing = re.search(r"(lib[\w.-]+): cannot open shared object", failed.failures[0].error)
    if missing:
        for name, folder in installed_frameworks().items():
            if any(folder.rglob(missing[1])):
                (result,) = trials.run([replace(job, target=f"{name} {job.target}")])
                return result
    return failed


def _outcome(job: Job, result: Result) -> StepOutcome:
    if result.timed_out:
        return StepOutcome(SKIPPED, f"it was still loading after {job.seconds} seconds")
    if not result.failures:
        if job.kind == FUNCTION:
            return StepOutcome(DONE, f"loaded {job.target}")
        return StepOutcome(DONE, f"imported {', '.join(job.target.split())}")
    failure = result.failures[0]
    if lacks_driver(failure.error):
        return StepOutcome(NEEDS_DRIVER)
    return StepOutcome(FAILED, failure.error, failure.log, failure)
