"""Tries the user's program. The host runs this in a container of its own, as the image's user."""

from __future__ import annotations

import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Callable, Mapping, Sequence

from . import sources
from .entries import Entry, Project, find_entries
from .facts import CODE, SERVICE, EntryTrial, ProbeRequest, ProgramRequest, is_turned_off
from .packages import top_modules
from .service import find_absence, run_server
from .steps import HostChannel, start_tasks
from .system import Distribution, describe_system, installed_packages, normalise_name
from .trials import Trials

_MAIN_SECONDS = 120
_OTHER_SECONDS = 60


def program_tier(channel: HostChannel, request: ProbeRequest, asked: ProgramRequest) -> None:
    """Send the facts about the project's code, its entries and the image's command."""
    absent = {"command": find_absence(asked.command), "health": find_absence(asked.health)}
    channel.send(system=describe_system(), absent={k: v for k, v in absent.items() if v})
    if asked.folder or asked.command:
        _try_code(channel, request, asked)
    is_server = asked.command and (asked.health or asked.ports)
    if is_server and not any(absent.values()) and not is_turned_off(SERVICE, request.turned_off):
        channel.send(server=run_server(asked))


def _try_code(channel: HostChannel, request: ProbeRequest, asked: ProgramRequest) -> None:
    packages = installed_packages()
    folder = Path(asked.folder) if asked.folder else None
    files = sources.python_files(folder) if folder else []
    project, own_paths = _describe_project(folder, request.code_packages, packages)
    if folder:
        modules = {}
        for name in asked.unimportable:
            installed = packages.get(normalise_name(name))
            modules[name] = top_modules(name, installed.files()) if installed else []
        channel.send(importers=sources.find_importers(folder, files, modules))
    homes = sources.module_homes(folder, files) if folder else {}
    trials = Trials(packages, own_paths, homes, _python_of(asked.command))

    tasks: list[Callable[[], None]] = []
    others = []
    for entry in find_entries(project, asked.command, Path.cwd()):
        _send(channel, entry, EntryTrial(entry.source, entry.is_main))
        if is_turned_off(entry.job.name, request.turned_off):
            continue
        if entry.is_main:
            tasks.append(partial(_try_entries, channel, trials, [entry]))
        else:
            others.append(entry)
    if others:
        tasks.append(partial(_try_entries, channel, trials, others))
    workers = start_tasks(tasks)
    if folder and not is_turned_off(CODE, request.turned_off):
        channel.send(code=sources.check_code(folder, files, asked.changed))
    for worker in workers:
        worker.result()


def _describe_project(
    folder: Path | None, names: Sequence[str], packages: Mapping[str, Distribution]
) -> tuple[Project, list[str]]:
    """Return the project, and the paths of its code: its folder, and what it has installed."""
    scripts: dict[str, str] = {}
    modules = []
    paths = [str(folder or Path.cwd())]
    for name in names:
        installed = packages.get(normalise_name(name))
        if installed:
            scripts.update(installed.package.scripts)
            code = [file for file in installed.files() if file.endswith((".py", ".so"))]
            for top in sorted({file.partition("/")[0] for file in code} - {".."}):
                modules.append(top.partition(".")[0])
                paths.append(str(installed.folder.parent / top))
    return Project(folder, scripts, modules), [path for path in paths if path != "/"]


def _python_of(command: Sequence[str]) -> str:
    """Return the Python that the command or the user would get, which may be in an environment."""
    named = [word for word in command[:1] if Path(word).name.startswith("python")]
    return next(filter(None, map(shutil.which, [*named, "python"])), sys.executable)


def _try_entries(channel: HostChannel, trials: Trials, entries: Sequence[Entry]) -> None:
    jobs = []
    for entry in entries:
        seconds = _MAIN_SECONDS if entry.is_main else _OTHER_SECONDS
        job = replace(entry.job, runs_code=entry.is_main, follows_imports=True, seconds=seconds)
        jobs.append(job)
    for entry, job, result in zip(entries, jobs, trials.run(jobs)):
        if job.runs_code and (result.timed_out or any(f.is_crash for f in result.failures)):
            (rest,) = trials.run([replace(job, runs_code=False, seconds=_OTHER_SECONDS)])
            result = replace(result, failures=result.failures + rest.failures)
        trial = EntryTrial(entry.source, entry.is_main, True, result.timed_out, result.failures)
        _send(channel, entry, trial)
        if result.timed_out:  # the others would most likely wait for the same import
            return


def _send(channel: HostChannel, entry: Entry, trial: EntryTrial) -> None:
    channel.send(entries={sources.printable(Path(entry.job.name)): trial})
