"""Carries a Dockerfile's variables, command and ports over to the image's own layout.

What refers to a path that the image will not have is left out, and listed.
"""

import posixpath
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from imagebuild.projects import values
from imagebuild.projects.credentials import is_secret_variable
from imagebuild.projects.shell import split_commands, without_runner
from imagebuild.scaffold.dockerfile import Dockerfile, Instruction
from imagebuild.scaffold.layout import Layout

_HOME = "/app"  # where a project's code goes
_LAST_PORT = 65535
# These steer that Dockerfile's own tools, or describe a stack that the axes replace.
_OF_THE_BUILD = re.compile(
    r"(DEBIAN|DEBCONF|APT|PIP|PIPX|UV|POETRY|PDM|CONDA|MAMBA|PYENV|CMAKE|NV|NVIDIA|CUDNN|LC)_.*"
    r"|.*_(PROXY|VERSION|FORCE_BUILD)|CUDA(_HOME|_PATH|_ROOT|_VISIBLE_DEVICES|ARCHS)?|FORCE_CUDA"
    r"|TORCH_(CUDA_ARCH_LIST|NVCC_FLAGS)|MAX_JOBS|MAKEFLAGS|VIRTUAL_ENV|VENV.*|TARGET(ARCH|PLATFORM)"
    r"|LANG|LANGUAGE|HOME|USER|SHELL|TERM|CC|CXX|PYTHONDONTWRITEBYTECODE",
    re.IGNORECASE,
)
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH")
_OF_THE_STACK = re.compile(
    r"conda|mamba|venv|cuda|nvidia|\.local|poetry|^(/usr(/local)?)?/(s?bin|lib)"
)
_PATH = re.compile(r"""(?<![^\s="',])/[\w.@+-][\w./@+-]*""")
_EVERYWHERE = re.compile(r"/(dev|proc)/.*|/tmp/?|/tmp/[^/]*|(/usr)?/bin/(sh|bash|env)")
_IN_AN_ENVIRONMENT = re.compile(r"(?<![^\s'\"])[\w./-]*(?:venv|conda|/usr|\.local)[\w./-]*/bin/")
_SHELLS = ("sh", "bash")
_ALWAYS_THERE = (*_SHELLS, "python", "python3", "torchrun", "cd", "echo", "mkdir", "set", "sleep")
_HEALTH_OPTIONS = ("interval", "timeout", "start-period", "retries")


@dataclass
class Service:
    """The keys of a matrix that say how the image starts."""

    env: dict[str, str] = field(default_factory=dict)
    build_env: dict[str, str] = field(default_factory=dict)  # those that its setup.py reads
    command: str = ""
    working_dir: str = ""
    ports: list[str] = field(default_factory=list)
    healthcheck: dict[str, str] = field(default_factory=dict)
    unread: dict[int, str] = field(default_factory=dict)  # by the Dockerfile's line


def carry_over(dockerfile: Dockerfile, programs: Collection[str]) -> Service:
    """Return how a Dockerfile's image starts. `programs` are those that ours may have."""
    stage = dockerfile.stage
    service = Service(unread=dict(stage.unread))
    _carry_variables(dockerfile, service)
    for port in dict.fromkeys(each.removesuffix("/tcp") for each in stage.ports):
        if 0 < int(port.partition("/")[0][:6]) <= _LAST_PORT:
            service.ports.append(port)

    parts = _starting(dockerfile)
    text = " ".join(map(_as_text, parts))
    lost = stage.env.keys() - service.env.keys()
    command = _mapped_command(text, stage.layout, programs, lost)
    if command is None:
        for part in parts:
            service.unread[part.line] = f"{part.keyword} {part.text}"
    elif command not in (*_SHELLS, "python", "python3") and not command.startswith(
        ("sleep", "tail")
    ):
        service.command = command
    home = stage.layout.find(".")
    if service.command and home not in (None, "."):
        service.working_dir = f"{_HOME}/{home}"

    check = stage.starting.get("HEALTHCHECK")
    if check and check.text.upper() != "NONE":
        inner = Instruction(check.line, "CMD", check.text[len("CMD") :].strip(), {})
        test = _mapped_command(_as_text(inner), stage.layout, (*programs, "exit"), lost)
        if service.command and test:
            service.healthcheck = {"test": test, **_timing(check)}
        else:
            service.unread[check.line] = f"HEALTHCHECK {check.text}"
    return service


def _timing(check: Instruction) -> dict[str, str]:
    """Return a health check's options, under Compose's names."""
    timing = {}
    for option in _HEALTH_OPTIONS:
        for value in check.options.get(option, ()):
            if re.fullmatch(r"\d{1,4}" if option == "retries" else r"(\d{1,4}[hms])+", value):
                timing[option.replace("-", "_")] = value
    return timing


def command_of(dockerfile: Dockerfile) -> str:
    """Return the command that a Dockerfile starts, with the repository's own paths."""
    text = " ".join(map(_as_text, _starting(dockerfile)))
    return _PATH.sub(lambda match: dockerfile.stage.layout.find(match[0]) or match[0], text)


def _starting(dockerfile: Dockerfile) -> list[Instruction]:
    """Return the entry point and the command. As one command, they let `run` start any other."""
    given = dockerfile.stage.starting
    parts = [given[each] for each in ("ENTRYPOINT", "CMD") if each in given]
    if parts and parts[0].words is None:  # a shell's entry point takes no arguments
        return parts[:1]
    return parts


def _carry_variables(dockerfile: Dockerfile, service: Service) -> None:
    layout = dockerfile.stage.layout
    setup = layout.repository.text("setup.py")
    for name, (line, value) in dockerfile.stage.env.items():
        if not value or _OF_THE_BUILD.fullmatch(name):
            continue
        if name in _SEARCH_PATHS:
            mapped, is_whole = _search_path(name, value, layout)
        else:
            mapped = _mapped(value, layout) or ""
            if "$" in mapped or is_secret_variable(name, value) or not _is_plain(name, value):
                mapped = ""
            is_whole = bool(mapped)
        if mapped and re.search(rf"""["']{re.escape(name)}["']""", setup) and "$" not in mapped:
            service.build_env[name] = mapped
        if mapped:
            service.env[name] = mapped
        if not is_whole:  # its value may be a secret
            service.unread[line] = f"{service.unread.get(line, 'ENV')} {name}"


def _is_plain(name: str, value: str) -> bool:
    try:
        values.parse_variable(name)
        values.one_line(value)
    except ValueError:
        return False
    return True


def _search_path(name: str, value: str, layout: Layout) -> tuple[str, bool]:
    """Return a search path with only the project's folders added, and whether that is all of it."""
    folders = []
    is_whole = True
    for part in filter(None, value.split(":")):
        found = layout.find(part)
        if found and "$" not in part:
            folders.append(_in_image(found))
        elif part.strip("${}") != name and not _OF_THE_STACK.search(part.lower()):
            is_whole = False
    if folders and name != "PYTHONPATH":
        folders.append(f"${name}")
    return ":".join(dict.fromkeys(folders)), is_whole


def _mapped(text: str, layout: Layout) -> str | None:
    """Return a text with the image's paths, or None if it has one that the image will lack."""
    places = {}
    for path in _PATH.findall(text):
        found = layout.find(path)
        if found and re.fullmatch(r"[\w./@+-]+", found):
            places[path] = _in_image(found)
        elif not _EVERYWHERE.fullmatch(path):
            return None
    return _PATH.sub(lambda match: places.get(match[0], match[0]), text)


def _in_image(path: str) -> str:
    return posixpath.normpath(f"{_HOME}/{path}")


def _as_text(instruction: Instruction) -> str:
    if instruction.words is None:
        return instruction.text
    return shlex.join(instruction.words)


def _mapped_command(
    text: str, layout: Layout, programs: Collection[str], lost: Collection[str]
) -> str | None:
    """Return a command for the image, or None if it cannot work there."""
    text = _IN_AN_ENVIRONMENT.sub("", re.sub(r"(/usr)?/bin/(?=(ba)?sh\b)", "", text))
    commands = split_commands(text)
    if len(commands) == 1:
        words = commands[0].words
        bare = without_runner(words)
        if len(bare) == 3 and bare[0] in _SHELLS and re.fullmatch(r"-\w*c", bare[1]):
            return _mapped_command(bare[2], layout, programs, lost)
        if bare != words and "=" not in words[0] and not commands[0].writes_file:
            text = " ".join(word if "$" in word else shlex.quote(word) for word in bare)
    text = re.sub(r"\bpython3\.\d+\b", "python", text).strip()
    if set(re.findall(r"\$\{?(\w+)", text)) & set(lost) or not _is_plain("COMMAND", text):
        return None
    for command in split_commands(text):
        if not _can_run(command.words, layout, programs):
            return None
    mapped = _mapped(text, layout)
    program = text.partition(" ")[0]
    if mapped and (script := layout.find(program)) and script.endswith(".sh"):
        return f"bash {mapped}"  # the Dockerfile may have made it executable
    return mapped


def _can_run(words: tuple[str, ...], layout: Layout, programs: Collection[str]) -> bool:
    """Return True if the image has a command's program, and the scripts that it names."""
    while words and (words[0] == "exec" or "=" in words[0]):
        words = words[1:]
    for word in words:
        if not word.endswith((".py", ".sh")) or word.startswith("-"):
            continue
        script = layout.find(word)
        if script is None:
            return False
        from_here = posixpath.normpath(f"{layout.find('.') or '.'}/{word}")
        if not word.startswith("/") and script != from_here:  # it was copied under another name
            return False
        if word.endswith(".sh") and not _is_portable(layout.repository.text(script), layout):
            return False
    if not words or words[0] in (*_ALWAYS_THERE, *programs):
        return True
    return "/" in words[0] and layout.find(words[0]) is not None


def _is_portable(script: str, layout: Layout) -> bool:
    """Return True if a script needs no environment or path of its own Dockerfile."""
    code = re.sub(r"(?m)^\s*#.*", "", script)
    needs_tool = re.search(r"\b(activate|conda|micromamba|uv|poetry|gosu|sudo)\b", code)
    return not needs_tool and _mapped(code, layout) == code
