"""Finds the commands that a project's README and its installation guide show."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from imagebuild.model.errors import InputError
from imagebuild.projects.shell import Command, split_commands
from imagebuild.util.files import read_text

_README = re.compile(r"readme(\.(md|markdown|rst|txt))?", re.IGNORECASE)
_GUIDE = re.compile(r"(install(ation)?|setup|get(ting)?[-_]started)\.(md|rst)", re.IGNORECASE)
_FENCE = re.compile(r"[\s>]*(?:`{3,}|~{3,})\s*([^`]*)$")
_HEADING = re.compile(r"(?:#{1,6}\s|.*<summary>|\*\*(?=[^*]*\*\*:?\s*$))(.*)")
_SHELLS = re.compile(
    r"|(ba|z)?sh|shell.*|console|text|cmd|commandline|terminal|python3?|bat|powershell"
)
_PROMPT = re.compile(r"^\s*(?:\([\w.-]+\)\s*)?(?:\$\s|>\s|[!%](?=\w))")
_INLINE = re.compile(r"(?<!`)(`+)([^`]+ [^`]+)\1")
_PROGRAM = re.compile(r"(\$ )?(pip3?|python[\d.]*|conda|mamba|uv|poetry|git|cd|sudo|torchrun) ")


@dataclass(frozen=True)
class Block:
    """Commands that a document shows together."""

    file: str
    line: int
    heading: str
    commands: tuple[Command, ...]
    is_inline: bool = False  # it is part of a sentence


def read_blocks(folder: Path) -> list[Block]:
    """Return the blocks of the README, and then those of an installation guide."""
    paths = [path for path in sorted(folder.glob("*")) if _README.fullmatch(path.name)][:1]
    for pattern in ("*", "doc*/*"):
        paths += [path for path in sorted(folder.glob(pattern)) if _GUIDE.fullmatch(path.name)]
    blocks: list[Block] = []
    for path in paths:
        with suppress(InputError):
            blocks += _blocks(path.relative_to(folder).as_posix(), read_text(path))
    return blocks


def _blocks(file: str, text: str) -> Iterator[Block]:
    heading = ""
    text = re.sub(r"(?s)<!--.*?-->", lambda hidden: "\n" * hidden[0].count("\n"), text)
    lines = enumerate(text.split("\n"), start=1)
    rest = (line for _, line in lines)
    for number, line in lines:
        if fence := _FENCE.match(line):
            shown = list(takewhile(lambda inner: not _FENCE.match(inner), rest))
            if _SHELLS.fullmatch(fence[1].lower().strip().partition(" ")[0]):
                yield Block(file, number, heading, _commands(shown))
        elif title := _HEADING.match(line):
            heading = title[1]
        elif line.startswith(("  ", "\t")) and _PROGRAM.match(line.strip()):
            shown = [line, *takewhile(str.strip, rest)]
            yield Block(file, number, heading, _commands(shown))
        else:
            for _, code in _INLINE.findall(line):
                yield Block(file, number, heading, _commands([code]), is_inline=True)


def _commands(lines: list[str]) -> tuple[Command, ...]:
    """Split each line alone, so that a stray quote or `if` in one spoils no other."""
    text = "\n".join(_PROMPT.sub("", line) for line in lines)
    commands = []
    for line in re.sub(r"\\[ \t]*\n", " ", text).split("\n"):
        commands += split_commands(line)
    return tuple(commands)
