"""Renders our Jinja templates, with the user's templates overriding their blocks."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

from jinja2 import (
    ChoiceLoader,
    DictLoader,
    Environment,
    PackageLoader,
    StrictUndefined,
    TemplateError,
)
from jinja2.sandbox import SandboxedEnvironment

from imagebuild.model import layout
from imagebuild.model.errors import InputError
from imagebuild.model.sizes import flag_size
from imagebuild.render.context import path_inside
from imagebuild.render.quoting import FILTERS
from imagebuild.site.files import read_text

_DOCKERFILE = "Dockerfile.j2"
_COMMENT_LINE = re.compile(r"^ *#(?! \w+=)( .*)?\n", re.MULTILINE)  # not `#!` or `# syntax=`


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
    loader = ChoiceLoader([DictLoader(chain), _Loader("imagebuild.render")])
    environment = _environment().overlay(loader=loader)
    try:
        for name in names:
            _check_blocks(name, set(environment.get_template(name).blocks))
        return environment.get_template(names[-1]).render(values)
    except (TemplateError, ArithmeticError, LookupError, RecursionError, TypeError) as error:
        place = getattr(error, "name", None) or ", ".join(overrides)
        line = f":{error.lineno}" if hasattr(error, "lineno") else ""
        raise InputError(f"{place}{line}: {error}", "Mend the template.") from error


def _check_blocks(name: str, blocks: set[str]) -> None:
    known = _environment().get_template(_DOCKERFILE).blocks
    if not blocks or blocks - set(known):
        fault = f"there is no block {min(blocks - set(known))!r}" if blocks else "it has no block"
        raise InputError(f"{name}: {fault}.", f"The blocks are {', '.join(known)}.")


class _Loader(PackageLoader):
    """Loads our templates so that their comment lines appear only if `comments` is true."""

    def get_source(
        self, environment: Environment, template: str
    ) -> tuple[str, str, Callable[[], bool] | None]:
        source, path, is_current = super().get_source(environment, template)
        return _COMMENT_LINE.sub(r"{% if comments %}\g<0>{% endif +%}", source), path, is_current


@cache
def _environment() -> SandboxedEnvironment:
    environment = SandboxedEnvironment(
        loader=_Loader("imagebuild.render"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(FILTERS, flag_size=flag_size)
    environment.globals["layout"] = layout
    return environment
