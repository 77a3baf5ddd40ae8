"""Finds a project's entries: the scripts and functions by which it is started."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from pathlib import Path
from typing import Iterator, Mapping, Sequence

from .command_lines import SHELLS, SimpleCommand, commands_in, commands_of
from .facts import PROGRAM, SCRIPT
from .system import read_text
from .trials import EXAMPLE, FILE, FUNCTION, MODULE, Job

_PYTHON = re.compile(r"i?python(3[.\d]*)?")
_RUNNERS = ("uv", "poetry", "pdm", "pixi", "pipenv", "hatch", "conda", "srun", "tini", "dumb-init")
# These take a script, or a module after -m, among options of their own.
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "mpirun", "horovodrun", "colossalai")
_SERVERS = ("streamlit", "gradio", "fastapi", "chainlit", "uvicorn", "gunicorn", "hypercorn")
_TOOLS = ("pip", "pytest", "unittest", "venv", "black", "ruff", "mypy", "flake8", "build")
_NO_PROGRAM = re.compile(r"(setup|conftest|hubconf|noxfile|__init__)\.py|test_.*|.*_test\.py")
# What a README runs before the program, or outside the container.
_PREPARES = re.compile(r"download|install|prepar|preprocess|convert|setup|docker|\btests?/|check")
_INSTALLS = re.compile(r"(\S+ -m |uv )?pip3? install |uv sync|(source|\.|conda) \S*activate\b")
_USUAL_MAINS = ("main.py", "app.py", "__main__.py")
_USUAL_SCRIPTS = re.compile(r"(train|run|serve|server|demo|infer|inference|predict|webui|cli)\.py")
_GUARD = re.compile(r"""^if\s+__name__\s*==\s*["']__main__["']""", re.MULTILINE)
_IMPORT = re.compile(
    r"(?:>>> )?(from (\w+)[\w.]* import (?:\([\w\s,]+\)|[\w, *]+$)|import (\w+)[\w.]*( as \w+)?$)",
    re.MULTILINE,
)
_MOST_MAINS = 3  # each has a process of its own
_MOST_ENTRIES = 24
_DEEPEST_SHELL_SCRIPT = 2
_LARGEST_SCRIPT = 100_000


@dataclass(frozen=True)
class Project:
    """The user's code."""

    folder: Path | None  # None if the image has none
    scripts: Mapping[str, str] = field(default_factory=dict)  # its console scripts' functions
    modules: Sequence[str] = ()  # the top-level ones that it has installed


@dataclass(frozen=True)
class Entry:
    """One way to start the project."""

    job: Job
    source: str  # what says so, such as "the README"
    is_main: bool = False


def find_entries(project: Project, command: Sequence[str], working_folder: Path) -> list[Entry]:
    """Return the entries, the main ones first. `command` is the image's, and may be empty."""
    of_command = _Reader(project, working_folder, is_command=True).jobs(commands_of(command))
    of_readme = _readme_jobs(project)
    scripts = [Job(SCRIPT + name, FUNCTION, target) for name, target in project.scripts.items()]
    files = _top_scripts(project)
    namesakes = [job for job in scripts if job.name[len(SCRIPT) :] in project.modules]
    sources = [
        ("the image's command", of_command, of_command),
        ("the README", of_readme, [j for j in of_readme if not _PREPARES.search(j.name)][:1]),
        ("the project's metadata", scripts, scripts if len(scripts) <= _MOST_MAINS else namesakes),
        ("the project's folder", files, _likely_mains(project, files)),
    ]
    # A command that starts something else, such as a shell script, still says what it is for.
    has_main = bool(command) and Path(command[-1]).name not in (*SHELLS, "python", "python3")
    entries: dict[str, Entry] = {}
    for source, jobs, mains in sources:
        if mains and (jobs is of_command or not has_main):
            has_main = True
            for job in mains[:_MOST_MAINS]:
                entries[job.name] = Entry(job, source, is_main=True)
        for job in jobs:
            entries.setdefault(job.name, Entry(job, source))
    return sorted(entries.values(), key=lambda entry: not entry.is_main)[:_MOST_ENTRIES]


def _likely_mains(project: Project, scripts: list[Job]) -> list[Job]:
    """Return the main ones among the top scripts, going by their names."""
    for name in _USUAL_MAINS:
        for job in scripts:
            if Path(job.target).name == name:
                return [job]
    if project.modules:  # the scripts beside a package are its developers' tools
        return [job for job in scripts if job.target in project.modules]
    if len(scripts) == 1:
        return scripts
    return [job for job in scripts if _USUAL_SCRIPTS.fullmatch(Path(job.target).name)]


def _top_scripts(project: Project) -> list[Job]:
    """Return the scripts at the top of the project, and its packages' `__main__` modules."""
    folder = project.folder
    if folder is None or not os.access(folder, os.R_OK | os.X_OK):
        return []
    files = [path for path in sorted(folder.glob("*.py")) if not _NO_PROGRAM.fullmatch(path.name)]
    is_alone = len(files) == 1 and not project.modules and not (folder / "__init__.py").exists()
    usual, others = [], []
    for path in files:
        if path.name in _USUAL_MAINS or _USUAL_SCRIPTS.fullmatch(path.name) or is_alone:
            usual.append(_file_job(project, path, folder))
        elif _GUARD.search(read_text(path)):
            others.append(_file_job(project, path, folder))
    for name in sorted({*project.modules, *(path.name for path in folder.iterdir())}):
        homes = (
            (folder / name, folder / "src" / name) if name in project.modules else [folder / name]
        )
        if name.isidentifier() and any(os.path.isfile(home / "__main__.py") for home in homes):  # noqa: PTH113
            usual.append(Job(PROGRAM + name, MODULE, name, [str(folder)], str(folder)))
    return usual + others


def _file_job(project: Project, script: Path, folder: Path) -> Job:
    script = Path(os.path.normpath(script))
    name = str(script)
    if project.folder in script.parents:
        name = os.path.relpath(script, project.folder)
    return Job(PROGRAM + name, FILE, str(script), [str(script.resolve().parent)], str(folder))


def _readme_jobs(project: Project) -> list[Job]:
    """Return what the README runs: first what has a line of its own, then what a sentence names."""
    folder = project.folder
    if folder is None:
        return []
    names = (
        "README.md",
        "readme.md",
        "Readme.md",
        "README.MD",
        "README.rst",
        "README.txt",
        "README",
    )
    text = next(filter(None, (read_text(folder / name) for name in names)), "").lstrip("\ufeff")
    text = re.sub(r"<!--.*?-->", "", text, flags=re.DOTALL)
    jobs = []
    for block in re.split(r"^[ \t]*(?:```|~~~)[\w -]*$", text, flags=re.MULTILINE):
        jobs += _example_jobs(project, block, folder)
        jobs += _Reader(project, folder).jobs(commands_in(block))
    for span in re.findall(r"`([^`\n]+ [^`\n]+)`", text):
        jobs += _Reader(project, folder).jobs(commands_in(span))
    if "PYTHONPATH" in text:
        return [replace(job, is_path_known=False) for job in jobs]
    return jobs


def _example_jobs(project: Project, block: str, folder: Path) -> list[Job]:
    """Return a job for a Python example's imports of the project, if it has any."""
    statements = []
    for line in re.finditer(r"^[ \t]*", block, flags=re.MULTILINE):
        found = _IMPORT.match(block, line.end())
        if found and _has_module(project, found[2] or found[3], [folder]):
            statements.append(found[1].strip().rstrip(","))
    if not statements:
        return []
    return [Job(f"{PROGRAM}README", EXAMPLE, "\n".join(statements), [str(folder)], str(folder))]


def _has_module(project: Project, module: str, folders: Sequence[Path]) -> bool:
    if module.partition(".")[0] in project.modules:
        return True
    for folder in folders:
        path = folder.joinpath(*module.split("."))
        if os.path.isfile(f"{path}.py") or (os.path.isdir(path) and any(path.glob("*.py"))):  # noqa: PTH112, PTH113
            return True
    return False


@dataclass
class _Reader:
    """Turns the commands of one script into jobs, and follows its changes of folder."""

    project: Project
    folder: Path
    is_command: bool = False  # the image's command must work, whereas a README's may be a sketch
    depth: int = 0
    doubt: str = ""

    def jobs(self, commands: Sequence[SimpleCommand]) -> list[Job]:
        jobs = []
        for command in commands:
            if command.words[0] == "cd" and len(command.words) == 2:
                if os.path.isdir(self.folder / command.words[1]):  # noqa: PTH112
                    self.folder = Path(os.path.normpath(self.folder / command.words[1]))
                continue
            # The image stands for what a README installs, whereas a script installs it each time.
            if (self.is_command or self.depth) and _INSTALLS.match(" ".join(command.words)):
                self.doubt = "a script installs packages or enters an environment first"
            for job in self._jobs_of(command):
                job = replace(job, doubt=job.doubt or self.doubt)
                plain = {k: v for k, v in command.environment.items() if _is_usable(k, v)}
                path = [*job.path, *self._python_path(command)]
                jobs.append(replace(job, path=path, environment={**plain, **job.environment}))
        return jobs

    def _jobs_of(self, command: SimpleCommand) -> Iterator[Job]:
        words, program = command.words, command.program
        if program in self.project.scripts:
            target = self.project.scripts[program]
            yield Job(SCRIPT + program, FUNCTION, target, [], str(self.folder), words[1:])
        elif program in _RUNNERS and not {"install", "add", "sync", "create"} & {*words[1:3]}:
            for start in range(1, len(words)):
                jobs = [*self._jobs_of(replace(command, words=words[start:]))]
                if jobs:
                    yield from jobs
                    break
        elif _PYTHON.fullmatch(program) or program in (*_LAUNCHERS, *_SERVERS):
            yield from self._launched(command)
        elif program in SHELLS:
            scripts = [*dropwhile(lambda word: word.startswith("-"), words[1:])]
            yield from self._shell_script(scripts or [""])
        # A README's line that starts with a bare name is prose, or a list of the files.
        elif self.is_command or words[0].startswith("./") or ("/" in words[0] and words[1:]):
            first_line = _script_text(self.folder / words[0]).partition("\n")[0]
            if program.endswith(".py") or re.match(r"#!.*python", first_line):
                yield from self._script(words)
            elif program.endswith(".sh") or first_line.startswith("#!"):
                yield from self._shell_script(words)

    def _launched(self, command: SimpleCommand) -> Iterator[Job]:
        """Yield the first script, module or application among a launcher's arguments."""
        words, here = command.words, str(self.folder)
        folders = [self.folder, *map(Path, self._python_path(command))]
        for index, word in enumerate(words[1:], start=1):
            is_module = words[index - 1] in ("-m", "--module")
            application = re.fullmatch(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)(\(.*\))?", word)
            if word == "-c" and _PYTHON.fullmatch(words[index - 1]):
                yield from _example_jobs(self.project, _as_lines(words[index + 1 :]), self.folder)
                return
            if is_module and word in _TOOLS:
                return
            if word.endswith(".py") and not word.startswith("-"):
                yield from self._script(words[index:])
                return
            if is_module and _has_module(self.project, word, folders):
                yield Job(PROGRAM + word, MODULE, word, [here], here, words[index + 1 :])
                return
            if application and _has_module(self.project, application[1], folders):
                target = f"{application[1]}:{application[2]}"
                yield Job(PROGRAM + application[1], FUNCTION, target, [here], here)
                return
        # The command's module may be a package's, or misspelt. With no project, it may be mounted.
        is_sure = self.is_command and self.depth == 0 and self.project.folder is not None
        if is_sure and _PYTHON.fullmatch(command.program) and words[1:2] == ["-m"] and words[2:]:
            yield Job(PROGRAM + words[2], MODULE, words[2], [here], here, words[3:])

    def _script(self, words: Sequence[str]) -> Iterator[Job]:
        script = self.folder / words[0]
        is_program = self.is_command or not _NO_PROGRAM.fullmatch(script.name)
        if is_program and os.path.isfile(script):  # noqa: PTH113
            yield replace(_file_job(self.project, script, self.folder), arguments=[*words[1:]])

    def _shell_script(self, words: Sequence[str]) -> Iterator[Job]:
        """Yield a script's first program, since its conditions may keep the others from running."""
        name = words[0]
        if self.depth < _DEEPEST_SHELL_SCRIPT and (self.is_command or not _PREPARES.search(name)):
            reader = replace(self, depth=self.depth + 1)
            # An entry point ends by running its arguments.
            arguments = " ".join(map(shlex.quote, words[1:]))
            text = _script_text(self.folder / name).replace('"$@"', arguments)
            for job in reader.jobs(commands_in(text)):
                if not _PREPARES.search(job.name):
                    yield replace(job, is_path_known=False)
                    return

    def _python_path(self, command: SimpleCommand) -> list[str]:
        given = re.sub(r"\$\{?PWD\}?|\$\(pwd\)", ".", command.environment.get("PYTHONPATH", ""))
        parts = [part for part in given.split(":") if part and "$" not in part]
        return [os.path.normpath(self.folder / part) for part in parts]


def _script_text(path: Path) -> str:
    """Return a file's text, unless it is too large to be a script."""
    try:
        if path.is_file() and path.stat().st_size < _LARGEST_SCRIPT:
            return read_text(path)
    except (OSError, ValueError):
        pass
    return ""


def _is_usable(name: str, value: str) -> bool:
    """Return True for a variable that needs no shell, and that leaves the GPUs hidden."""
    return "$" not in value and "\0" not in value and not name.endswith(("PATH", "_DEVICES"))


def _as_lines(arguments: Sequence[str]) -> str:
    return "".join(arguments[:1]).replace(";", "\n")
