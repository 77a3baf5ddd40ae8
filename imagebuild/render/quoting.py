"""Quotes a user's text for a Dockerfile, so that it is never read as an instruction."""

import json
import re
import shlex
from collections.abc import Callable, Mapping

from imagebuild.model.errors import InputError

_PLAIN = re.compile(r"[A-Za-z0-9_@%+=:,./-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def quote_word(text: str) -> str:
    """Quote text as one word of an instruction such as `ENV`, `LABEL` or `COPY`."""
    if _PLAIN.fullmatch(text):
        return text
    return '"' + re.sub(r'[\\"$]', r"\\\g<0>", _one_line(text)) + '"'


def quote_shell(text: str) -> str:
    """Quote text as one word of a `RUN` in shell form."""
    return shlex.quote(_one_line(text))


def exec_form(arguments: list[str]) -> str:
    """Return the arguments as the JSON list of an instruction's exec form."""
    return json.dumps(arguments, ensure_ascii=False)


def instruction(keyword: str, values: Mapping[str, str]) -> str:
    """Return an `ENV` or a `LABEL` instruction, with one pair on each line."""
    for name in values:
        if not _NAME.fullmatch(name):
            raise InputError(f"{name!r} cannot be a name in {keyword}.", "Use letters, digits, _.")
    pairs = (f"{name}={quote_word(value)}" for name, value in values.items())
    return f"{keyword} " + f" \\\n{' ' * len(keyword)} ".join(pairs)


def stage_name(name: str) -> str:
    """Return a package's name in a form that is safe in the name of a stage or a file."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower())


def _one_line(text: str) -> str:
    if _CONTROL.search(text):
        raise InputError(
            f"A Dockerfile cannot hold the line break or control character in {text!r}.",
            "Put the text in a file, and copy that with `files`.",
        )
    return text


FILTERS: Mapping[str, Callable[..., str]] = {
    "word": quote_word,
    "shell": quote_shell,
    "json": exec_form,
    "instruction": instruction,
    "stage": stage_name,
}
