"""Splits the shell text of a README or a Dockerfile into commands. Nothing is run.

What only a shell could tell, such as the output of `$(...)`, keeps a `$` in its word.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

_SUBSTITUTION = r"\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`"
_WORD = rf"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|{_SUBSTITUTION}|\$\{{[^}}]*\}}|[^\s;|&()<>])+"""
_TOKEN = re.compile(
    rf"#[^\n]*|(?P<redirection>[\d&]?[<>]+&?[ \t]*(?:{_WORD})?)"
    rf"|(?P<end>&&|\|\||[;|&()\n])|(?P<word>{_WORD})"
)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?([-+])([^}]*))?\}")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPENING = ("if", "for", "while", "until", "case")
_CLOSING = ("fi", "done", "esac")
_JOINING = ("then", "else", "elif", "do", "{", "}", "!")
_PREFIXES = ("sudo", "env", "exec", "time", "nohup", "tini", "dumb-init")
_RUNNERS = ("uv", "poetry", "pixi", "pdm", "pipenv", "conda", "mamba", "micromamba")
_RUNNER_VALUES = (
    *("-n", "--name", "-p", "--prefix", "--python", "-e", "--environment", "--extra", "--group"),
    *("--with", "--package", "--project", "--directory", "--env-file"),
)


@dataclass(frozen=True)
class Command:
    """One simple command, with its variables filled in and its quotes removed."""

    words: tuple[str, ...]
    is_conditional: bool = False  # it is in a branch or a loop
    writes_file: bool = False


def split_commands(text: str, variables: Mapping[str, str] | None = None) -> list[Command]:
    """Return the commands of a script, in order."""
    known = dict(variables or {})
    commands = []
    depth = 0
    is_guarded = False
    for written, writes_file, end in _statements(text):
        while written and written[0] in _JOINING:
            written.pop(0)
        words = []
        for word in written:
            words += _fields(word, known)
        is_conditional = depth > 0 or is_guarded
        first = words[0] if words else ""
        if first in _OPENING:
            depth += 1
        elif first in _CLOSING:
            depth = max(depth - 1, 0)
        elif first == "export" or all(map(_ASSIGNMENT.match, words)):
            for word in filter(_ASSIGNMENT.match, words):
                name, _, value = word.partition("=")
                known[name] = f"${name}" if is_conditional else value
        else:
            commands.append(Command(tuple(words), is_conditional, writes_file))
        is_guarded = end == "||" or (end == "&&" and first in ("[", "[[", "test"))
    return commands


def split_words(text: str, variables: Mapping[str, str]) -> list[str]:
    """Return the words of a Dockerfile's instruction, in which no symbol ends a command."""
    words = []
    for word in re.findall(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|\S)+""", text):
        words.append(" ".join(_fields(word, variables)))
    return words


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fill in the variables that are known, or that have a default."""

    def value_of(match: re.Match[str]) -> str:
        value = variables.get(match[1] or match[2])
        if match[3] == "-":
            return value or match[4]
        if match[3] == "+":
            return match[4] if value else ""
        return match[0] if value is None else value

    return _VARIABLE.sub(value_of, text)


def without_runner(words: Sequence[str]) -> tuple[str, ...]:
    """Return a command without what only starts it, such as `sudo`, `A=b` or `uv run`."""
    rest = list(words)
    while rest:
        program = posixpath.basename(rest[0])
        if program in _RUNNERS and rest[1:2] == ["run"]:
            del rest[:2]
            while rest and rest[0].startswith("-") and rest[0] != "-m":
                del rest[: 2 if rest[0] in _RUNNER_VALUES else 1]
            if rest and (rest[0] == "-m" or rest[0].endswith(".py")):
                rest.insert(0, "python")
        elif program in _PREFIXES or _ASSIGNMENT.match(rest[0]) or rest[0].startswith("-"):
            del rest[0]
        else:
            break
    return tuple(rest)


def _statements(text: str) -> Iterator[tuple[list[str], bool, str]]:
    """Yield each command's words as written, whether it writes a file, and the symbol after it."""
    words: list[str] = []
    writes_file = False
    for token in _TOKEN.finditer(re.sub(r"\\[ \t]*\n", " ", text) + "\n"):
        if token["word"]:
            words.append(token["word"])
        elif token["redirection"]:
            writes_file |= bool(re.search(r">\s*(?!/dev/)[^\s&>=\d]", token["redirection"]))
        elif token["end"] and words:
            yield words, writes_file, token["end"]
            words = []
            writes_file = False


def _fields(word: str, variables: Mapping[str, str]) -> list[str]:
    if not word.startswith("'"):
        word = expand(re.sub(_SUBSTITUTION, "$?", word), variables)
    try:
        return shlex.split(word)
    except ValueError:  # an apostrophe in prose
        return [word]
