"""Reads shell command lines, far enough to tell which program each one starts."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Sequence

SHELLS = ("sh", "bash", "dash", "zsh")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SEPARATORS = ("&&", "||", ";", "|", "&", "(", ")")
_PREFIXES = ("$", "%", ">", "exec", "env", "nohup", "time", "sudo", "then", "do", "else")


@dataclass(frozen=True)
class SimpleCommand:
    """A program with its arguments, and the variables that are set for it."""

    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def program(self) -> str:
        """The program's name, without its folder."""
        return PurePosixPath(self.words[0]).name


def commands_in(text: str) -> list[SimpleCommand]:
    """Return the commands of a script, with what it exports. Unreadable lines are left out."""
    commands = []
    exported: dict[str, str] = {}
    for line in re.sub(r"\\[ \t]*\r?\n", " ", text).splitlines():
        for words in _split(line):
            is_export = words[:1] == ["export"]
            variables, words = _without_prefixes(words[1:] if is_export else words)
            if is_export:
                exported.update(variables)
            elif words:
                commands.append(SimpleCommand(words, {**exported, **variables}))
    return commands


def commands_of(words: Sequence[str]) -> list[SimpleCommand]:
    """Return what an image's command runs: itself, or the commands that it gives to a shell."""
    variables, rest = _without_prefixes(list(words))
    if not rest:
        return []
    command = SimpleCommand(rest, variables)
    if command.program in SHELLS and len(rest) > 2 and re.fullmatch(r"-\w*c", rest[1]):
        return commands_in(rest[2])
    return [command]


def _split(line: str) -> list[list[str]]:
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.wordchars += ":,+@%$[]{}!^"
    try:
        tokens = list(lexer)
    except ValueError:
        return []
    commands: list[list[str]] = [[]]
    for token in tokens:
        if token in _SEPARATORS:
            commands.append([])
        else:
            commands[-1].append(token)
    return commands


def _without_prefixes(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Split a command into its variables and its words, less prompts and redirections."""
    variables = {}
    while words and (words[0] in _PREFIXES or _ASSIGNMENT.match(words[0])):
        name, is_assignment, value = words[0].partition("=")
        if is_assignment:
            variables[name] = value
        words = words[1:]
    for index, word in enumerate(words):
        if re.fullmatch(r"[<>&]+", word):
            return variables, words[:index]
    return variables, words
