"""Chooses the Dockerfile of a project's program, and reads what it installs and starts."""

import glob
import json
import posixpath
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from imagebuild.projects.shell import Command, split_commands, split_words, without_runner
from imagebuild.scaffold.installs import InstallReader, Installs, is_public_index
from imagebuild.scaffold.layout import Layout, is_within
from imagebuild.scaffold.purposes import is_for_gpu, is_for_other_hardware, other_use, words_of
from imagebuild.scaffold.repository import Repository
from imagebuild.scaffold.system_packages import debian_packages, listed_names

_NAME = re.compile(r"(.*[._-])?(docker|container)file([._-].*)?", re.IGNORECASE)
_NO_DOCKERFILE = (".dockerignore", ".md", ".py", ".j2", ".jinja", ".template", ".in", ".sh")
_USUAL_WORDS = re.compile(r"(docker|container)(file)?s?|deploy(ment)?|scripts|utils|tools|\d+")
_HEREDOC = re.compile(r"""(?<!<)<<-?["']?([A-Za-z_]\w*)["']?""")
_NO_PYTHON = re.compile(r"(.*/)?(node|nginx|golang|rust|httpd|caddy|postgres|redis)([:@].*)?")
# Commands that only tidy up, or that prepare what the image has in its own way.
_HOUSEKEEPING = (
    *("rm", "mkdir", "chmod", "chown", "chgrp", "set", "unset", "umask", "ls", "which", "ldconfig"),
    *(
        "useradd",
        "groupadd",
        "adduser",
        "addgroup",
        "usermod",
        "update-alternatives",
        "source",
        ".",
    ),
    *("update-ca-certificates", "apt-key", "apt-mark", "sync", "[", "[[", "test", "exit", "tini"),
)
_OF_PYTHON = re.compile(r"conda|miniforge|mamba|astral|poetry|get-pip|deadsnakes|\buvx?\b|venv")
_PYTHON_PATH = re.compile(r"(bin|lib)/(python|pip)|site-packages|\.local|/wheels")


@dataclass(frozen=True)
class Instruction:
    """One instruction, with its continuation lines joined."""

    line: int
    keyword: str
    text: str
    options: dict[str, list[str]]

    @property
    def words(self) -> list[str] | None:
        """Its words, if it is written as a JSON list."""
        with suppress(ValueError, RecursionError):
            listed = json.loads(self.text)
            if isinstance(listed, list) and all(isinstance(each, str) for each in listed):
                return listed
        return None


@dataclass
class Stage:
    """The state of one stage after its instructions so far."""

    base: str
    layout: Layout
    arguments: dict[str, str] = field(default_factory=dict)
    env: dict[str, tuple[int, str]] = field(default_factory=dict)  # each with its line
    ports: list[str] = field(default_factory=list)
    starting: dict[str, Instruction] = field(default_factory=dict)  # CMD and the like
    own: list[Installs] = field(default_factory=list)  # its own, and those of the stages below it
    copied: list[Installs] = field(default_factory=list)  # those of stages that it copies from
    unread: dict[int, str] = field(default_factory=dict)  # by line

    @property
    def variables(self) -> dict[str, str]:
        """What `$NAME` stands for."""
        return self.arguments | {name: value for name, (_, value) in self.env.items()}


@dataclass(frozen=True)
class Dockerfile:
    """The stage that runs the project's program, and all that goes into it."""

    path: str
    stage: Stage
    installs: Installs


def choose_dockerfile(repository: Repository) -> tuple[Dockerfile | None, dict[str, str]]:
    """Return the Dockerfile of the program on a GPU, and why each other one is not read."""
    unread = {}
    chosen = None
    for path in sorted(filter(_is_dockerfile, repository.files), key=_rank):
        folders = words_of(posixpath.dirname(path))
        if use := other_use(path):
            unread[path] = use
        elif chosen or (folders and not any(map(_USUAL_WORDS.fullmatch, folders[:1]))):
            unread[path] = "for another image"
        else:
            read = _Reader(path, repository).read()
            if use := _other_use(read):
                unread[path] = use
            else:
                chosen = read
    return chosen, unread


def _is_dockerfile(path: str) -> bool:
    return bool(_NAME.fullmatch(posixpath.basename(path))) and not path.endswith(_NO_DOCKERFILE)


def _rank(path: str) -> tuple[int, bool, int]:
    """Rank the plainest name first, and of equals the one for a GPU."""
    qualifiers = 0
    for word in words_of(path):
        if not _USUAL_WORDS.fullmatch(word) and not is_for_gpu(word):
            qualifiers += 1
    return qualifiers, not is_for_gpu(path), path.count("/")


def _other_use(dockerfile: Dockerfile | None) -> str:
    """Return what a Dockerfile is for, if its content shows that it is not for the program."""
    if dockerfile is None:
        return "for another image"
    stage = dockerfile.stage
    if is_for_other_hardware(stage.base):
        return "for other hardware or systems"
    home = stage.layout.find(".") or "."
    installs = dockerfile.installs
    has_python = installs.files or installs.packages or installs.installs_project or installs.syncs
    is_aside = other_use(home) or home.startswith("demo")
    if is_aside or (_NO_PYTHON.fullmatch(stage.base) and not has_python):
        return "for another image"
    return ""


def _instructions(text: str) -> Iterator[Instruction]:
    lines = enumerate(text.split("\n"), start=1)
    whole = ""
    first = 0
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first = first if whole else number
        whole += line.rstrip().removesuffix("\\")
        if line.rstrip().endswith("\\"):
            continue
        keyword, rest = [*whole.split(maxsplit=1), "", ""][:2]
        options: dict[str, list[str]] = {}
        while option := re.match(r"--([\w-]+)=?(\S*)\s*", rest):
            options.setdefault(option[1], []).append(option[2])
            rest = rest[option.end() :]
        for marker in _HEREDOC.findall(rest):
            is_script = re.fullmatch(r"(\S*sh\s+(-\w+\s+)*)?<<\S+(\s+\S*sh.*)?", rest)
            body = []
            for _, inner in lines:
                if inner.strip() == marker:
                    break
                body.append(inner)
            if is_script:
                rest = "\n".join(body)
        yield Instruction(first, keyword.upper(), rest, options)
        whole = ""


@dataclass
class _Reader:
    path: str
    repository: Repository
    arguments: dict[str, str] = field(default_factory=dict)  # those before the first FROM
    stages: dict[str, Stage] = field(default_factory=dict)

    def read(self) -> Dockerfile | None:
        stage = None
        for instruction in _instructions(self.repository.text(self.path)):
            if instruction.keyword == "FROM":
                stage = self._start(instruction)
            elif stage is None:
                self._declare(instruction, self.arguments, self.arguments)
            elif unread := self._follow(instruction, stage):
                stage.unread[instruction.line] = unread
        wanted = [name for name in self.stages if not other_use(name)] or list(self.stages)
        if not wanted:
            return None
        final = self.stages[([name for name in wanted if is_for_gpu(name)] or wanted)[-1]]
        if self.stages[wanted[-1]].starting and not final.starting:
            final = self.stages[wanted[-1]]
        if final.layout.folder not in ("/", *final.layout.places) and not final.layout.find("."):
            final.layout.put(".", ".")  # the code is mounted there
        return Dockerfile(self.path, final, self._joined(final))

    def _joined(self, final: Stage) -> Installs:
        joined = Installs(self.path)
        for each in (*reversed(final.own), *final.copied):
            joined.hints |= each.hints
        for each in (*final.copied, *final.own):
            joined.files += each.files
            joined.packages += each.packages
            joined.doubtful += each.doubtful
            joined.extras += each.extras
            joined.groups += each.groups
            joined.installs_project |= each.installs_project
            joined.syncs |= each.syncs
            if each in final.own:
                joined.system += each.system
            else:  # a source package needs the same headers here
                joined.system += [name for name in each.system if name.endswith("-dev")]
        return joined

    def _start(self, instruction: Instruction) -> Stage:
        base, *rest = split_words(instruction.text, self.arguments) or [""]
        installs = Installs(self.path)
        if below := self.stages.get(base.lower()):
            stage = replace(
                below,
                layout=below.layout.copy(),
                arguments=dict(below.arguments),
                env=dict(below.env),
                ports=list(below.ports),
                starting=dict(below.starting),
                own=[*below.own, installs],
                copied=list(below.copied),
                unread=dict(below.unread),
            )
        else:
            stage = Stage(base, Layout(self.repository), own=[_of_image(base, self.path), installs])
        self.stages[rest[-1].lower() if rest else str(len(self.stages))] = stage
        return stage

    def _follow(self, instruction: Instruction, stage: Stage) -> str:
        """Apply an instruction. Return the part of it that is not understood."""
        keyword = instruction.keyword
        words = instruction.words or split_words(instruction.text, stage.variables)
        if keyword == "RUN":
            return self._run(instruction, stage)
        if keyword == "ARG":
            self._declare(instruction, stage.arguments, stage.variables)
        elif keyword == "ENV":
            for name, value in _assignments(words):
                stage.env[name] = instruction.line, value
        elif keyword == "WORKDIR":
            stage.layout.enter(" ".join(words))
        elif keyword == "EXPOSE" and all(re.fullmatch(r"\d+(/tcp|/udp)?", w) for w in words):
            stage.ports += words
        elif keyword in ("CMD", "ENTRYPOINT", "HEALTHCHECK"):
            stage.starting[keyword] = instruction
        elif keyword in ("COPY", "ADD") and self._copy(instruction, words, stage):
            pass
        elif keyword not in ("LABEL", "MAINTAINER", "SHELL") and words not in (["root"], ["0"]):
            origin = "".join(f"--from={name} " for name in instruction.options.get("from", ()))
            return f"{keyword} {origin}{instruction.text}"
        return ""

    def _declare(
        self, instruction: Instruction, into: dict[str, str], known: dict[str, str]
    ) -> None:
        for word in split_words(instruction.text, known):
            name, has_default, default = word.partition("=")
            into[name] = self.arguments.get(name, "") if not has_default else default

    def _run(self, instruction: Instruction, stage: Stage) -> str:
        layout = stage.layout.copy()
        for mount in instruction.options.get("mount", ()):
            given = dict(re.findall(r"(\w+)=([^,]*)", mount))
            if given.get("type", "bind") == "bind" and "from" not in given:
                source = self._sources(given.get("source") or given.get("src") or ".")
                layout.put(given.get("target") or given.get("dst") or ".", next(iter(source), None))
        mounted = layout.places.keys() - stage.layout.places.keys()
        reader = InstallReader(stage.own[-1], layout)
        for name, value in stage.variables.items():
            if re.fullmatch(r"(PIP|UV)_.*(INDEX(_URL)?|FIND_LINKS)", name) and value:
                reader.has_private_index |= not is_public_index(value)
        commands = split_commands(_with_lists(instruction.text, layout), stage.variables)
        if instruction.words:
            commands = [Command(tuple(instruction.words))]
        unread = []
        for command in commands:
            is_read = not command.is_conditional and reader.read(command.words)
            if not is_read and not _is_housekeeping(command, instruction.text):
                unread.append(" ".join(command.words))
        for place in layout.places.keys() - mounted:
            stage.layout.places[place] = layout.places[place]
        if not unread:
            return ""
        return f"RUN {'; '.join(unread)}"

    def _copy(self, instruction: Instruction, words: list[str], stage: Stage) -> bool:
        if len(words) < 2:
            return False
        *patterns, target = words
        for name in instruction.options.get("from", ()):
            return self._copy_from(name, patterns, target, stage)
        is_found = True
        for pattern in patterns:
            sources = self._sources(pattern)
            is_found &= bool(sources) or "*" in pattern
            for source in sources:
                is_into = (
                    target.endswith(("/", "."))
                    or stage.layout.absolute(target) == stage.layout.folder
                )
                if is_into and self.repository.has(source):
                    stage.layout.put(posixpath.join(target, posixpath.basename(source)), source)
                else:
                    stage.layout.put(target, source)
        return is_found

    def _copy_from(self, name: str, paths: list[str], target: str, stage: Stage) -> bool:
        other = self.stages.get(name.lower())
        if name.isdecimal() and int(name) < len(self.stages):
            other = list(self.stages.values())[int(name)]
        is_python = _OF_PYTHON.search(" ".join(paths)) or _PYTHON_PATH.search(" ".join(paths))
        programs = [posixpath.basename(each) for each in paths if "/bin/" in each]
        if not is_python and len(programs) == len(paths) and not debian_packages(programs)[1]:
            stage.own[-1].system += programs  # such as ffmpeg, from an image that has only that
            return True
        if other is None:
            return bool(is_python)
        is_code = False
        for path in paths:
            for place, source in other.layout.copy().places.items():
                if is_within(place, path):
                    stage.layout.put(f"{target}/{posixpath.relpath(place, f'/{path}')}", source)
                    is_code = True
            if source := other.layout.find(f"/{path.lstrip('/')}"):
                stage.layout.put(target, source)
                is_code = True
        if is_python or is_code or any(each.files for each in other.own):
            stage.copied += [*other.copied, *other.own]
            stage.unread |= other.unread
            return True
        return False

    def _sources(self, pattern: str) -> list[str]:
        """Return the files that COPY means. The build starts at the top, or beside the file."""
        for home in (".", posixpath.dirname(self.path)):
            path = posixpath.normpath(posixpath.join(home, pattern.lstrip("/")))
            if path.split("/")[0] != ".." and "\0" not in path:
                found = glob.glob(path, root_dir=self.repository.folder)  # noqa: PTH207
                if found:
                    return sorted(found)
        return []


def _assignments(words: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the variables of `ENV A=b C=d`, or of the older `ENV A b`."""
    if words and "=" not in words[0]:
        yield words[0], " ".join(words[1:])
        return
    for word in words:
        name, _, value = word.partition("=")
        yield name, value


def _with_lists(script: str, layout: Layout) -> str:
    """Fill in each `$(cat FILE)` whose file is a list of names in the repository."""

    def names(match: re.Match[str]) -> str:
        text = layout.repository.text(layout.find(match[1]) or "")
        return shlex.join(listed_names(text)) or match[0]

    return re.sub(r"\$\(cat +([\w./-]+)\)", names, script)


def _of_image(image: str, path: str) -> Installs:
    """Return what the name of a base image tells of its versions."""
    installs = Installs(path)
    name, _, tag = image.partition("@")[0].lower().rpartition(":")
    for pattern in (r"cuda[:_-]?(1\d)\.(\d)", r"\bcu(1\d)\.?(\d)\b"):
        if cuda := re.search(pattern, f"{name}:{tag}"):
            installs.prefer(cuda=f"{cuda[1]}.{cuda[2]}")
    if python := re.search(r"(?:\bpython[:-]?|\bpy)3\.?(\d\d?)\b", f"{name}:{tag}"):
        installs.prefer(python=f"3.{python[1]}")
    for repository, project in (("pytorch", "torch"), ("tensorflow", "tensorflow")):
        if name.endswith(repository):
            installs.doubtful.append(project)
            if release := re.match(r"[12]\.\d+\.\d+", tag):
                installs.prefer(release=f"{project}=={release[0]}")
    if torch := re.search(r"\b(?:pytorch|torch|th)-?([12]\.\d+\.\d+)", tag):
        installs.prefer(release=f"torch=={torch[1]}")
    return installs


def _is_housekeeping(command: Command, line: str) -> bool:
    program, *rest = without_runner(command.words) or ("true",)
    program = posixpath.basename(program)
    text = " ".join(rest)
    if program in _HOUSEKEEPING or (program in ("echo", "printf") and not command.writes_file):
        return True
    if program in ("sh", "bash") and not rest:  # the end of `curl ... | sh`
        text = line
    sets_up = program in ("curl", "wget", "sh", "bash", "ln", "mv", "echo", "add-apt-repository")
    return sets_up and bool(_OF_PYTHON.search(text.lower()) or _PYTHON_PATH.search(text))
