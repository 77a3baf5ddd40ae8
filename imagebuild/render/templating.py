"""Renders our templates and the user's overrides, quoting a user's text so that it stays text."""

import json
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from imagebuild.model import layout
from imagebuild.model.errors import InputError
from imagebuild.model.sizes import flag_size
from imagebuild.projects.local_files import path_inside
from imagebuild.render.stages import stage_name
from imagebuild.util.files import check_decoded, read_text

_DOCKERFILE = "Dockerfile.j2"
_PLAIN = re.compile(r"[A-Za-z0-9_@%+=:,./-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")


def render_template(name: str, values: Mapping[str, object]) -> str:
    """Render one of our templates."""
    return _environment().get_template(name).render(values)


def render_dockerfile(values: Mapping[str, object], folder: Path, overrides: Sequence[str]) -> str:
    """Render the Dockerfile. Each of the user's templates extends the one before it."""
    if not overrides:
        return render_template(_DOCKERFILE, values)
    names = [f"./{override}" for override in overrides]
    chain = {
        name: f"{{% extends {parent!r} %}}{read_text(path_inside(folder, name))}"
        for name, parent in zip(names, [_DOCKERFILE, *names], strict=False)
    }
    loader = jinja2.ChoiceLoader(
        [jinja2.DictLoader(chain), jinja2.PackageLoader("imagebuild.render")]
    )
    environment = _environment().overlay(loader=loader)
    try:
        for name in names:
            _check_encoding(chain[name], path_inside(folder, name))
            _check_blocks(name, set(environment.get_template(name).blocks))
        return environment.get_template(names[-1]).render(values)
    except (jinja2.TemplateError, ArithmeticError, LookupError, RecursionError, TypeError) as error:
        place = getattr(error, "name", None) or ", ".join(overrides)
        line = f":{error.lineno}" if hasattr(error, "lineno") else ""
        raise InputError(f"{place}{line}: {error}", "Mend the template.") from error


def _check_encoding(template: str, path: Path) -> None:
    """Refuse bytes that are not UTF-8, except in Jinja's comments and the Dockerfile's."""
    for first_line, kind, text in _environment().lex(template):
        for number, line in enumerate(text.split("\n"), first_line):
            if kind != "comment" and not line.lstrip().startswith("#"):
                check_decoded(line, path, number)


def _check_blocks(name: str, blocks: set[str]) -> None:
    known = _environment().get_template(_DOCKERFILE).blocks
    if not blocks or blocks - set(known):
        fault = f"there is no block {min(blocks - set(known))!r}" if blocks else "it has no block"
        raise InputError(f"{name}: {fault}.", f"The blocks are {', '.join(known)}.")


@cache
def _environment() -> SandboxedEnvironment:
    environment = SandboxedEnvironment(
        loader=jinja2.PackageLoader("imagebuild.render"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(FILTERS, flag_size=flag_size)
    environment.globals["layout"] = layout
    return environment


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
