"""Turning templates and data into launcher files, so that a user's text stays text."""

import re
import shlex
from functools import cache

import jinja2
import yaml

from imagebuild.launchers.launch import HOME, HOST_ONLY_VARIABLES, WORKSPACE, Launch
from imagebuild.model.layout import LAUNCHED_VARIABLE
from imagebuild.model.needs import UNLIMITED
from imagebuild.model.recipe import ContextFile
from imagebuild.model.sizes import flag_size, human_size


def from_template(name: str, launch: Launch, **values: object) -> ContextFile:
    """Render a launcher's template, which must pass any free text through `quote`."""
    text = (
        _templates().get_template(f"{name}.j2").render(launch=launch, needs=launch.needs, **values)
    )
    return ContextFile(text.encode(errors="surrogateescape"), executable=text.startswith("#!"))


def yaml_file(comment: str, *documents: object) -> ContextFile:
    """Return a YAML file that holds the documents under a comment."""
    body = yaml.dump_all(
        documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10_000
    )
    head = "".join(f"# {line}".rstrip() + "\n" for line in comment.splitlines())
    return ContextFile((head + body).encode())


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words: Go's parsers take `y`, `1e3` and `0o7` for other types."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("imagebuild.launchers"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # the shell has ${#name}
    )
    templates.filters.update(
        quote=shlex.quote, words=shlex.join, flag_size=flag_size, human_size=human_size
    )
    templates.globals.update(
        HOME=HOME,
        HOST_ONLY_VARIABLES=HOST_ONLY_VARIABLES,
        WORKSPACE=WORKSPACE,
        LAUNCHED=LAUNCHED_VARIABLE,
        UNLIMITED=UNLIMITED,
    )
    return templates
