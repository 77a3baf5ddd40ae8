"""Turning templates and data into launcher files, so that a user's text stays text."""

import re
import shlex
from functools import cache

import jinja2
import yaml

from imagebuild.launchers.launch import (
    CA_BUNDLE,
    CA_NAMES,
    CACHE,
    END_OF_RECORD,
    HOME,
    HOST_ONLY_VARIABLES,
    READ_IMAGE,
    SNAP_FOLDERS,
    WORKSPACE,
    Launch,
    parents_in_home,
    repository_of,
)
from imagebuild.model.layout import ENTRYPOINT, LAUNCHED_VARIABLE, PORTS_VARIABLE
from imagebuild.model.needs import OPEN_FILES, UNLIMITED
from imagebuild.model.recipe import ContextFile
from imagebuild.model.sizes import flag_size, human_size

# A launcher is a shell script that runs without imagebuild, so it has no library to ask.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/tls/certs/ca-bundle.crt",  # the dnf family
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS, Alpine
)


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


def _shell_path(source: str) -> str:
    """Return a mount's source as a word of a script in `dockerfiles/ID/`."""
    start, _, rest = source.partition("/")
    anchor = {"~": '"$HOME"/', ".": '"$(cd "$(dirname "$0")/../.." && pwd)"/'}.get(start)
    if anchor:
        return anchor + shlex.quote(rest)
    return shlex.quote(source)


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
        quote=shlex.quote,
        words=shlex.join,
        path=_shell_path,
        flag_size=flag_size,
        human_size=human_size,
    )
    templates.globals.update(
        HOME=HOME,
        CACHE=CACHE,
        repository_of=repository_of,
        CA_BUNDLE=CA_BUNDLE,
        CA_NAMES=CA_NAMES,
        READ_IMAGE=READ_IMAGE,
        SYSTEM_BUNDLES=_SYSTEM_BUNDLES,
        PORTS=PORTS_VARIABLE,
        parents_in_home=parents_in_home,
        HOST_ONLY_VARIABLES=HOST_ONLY_VARIABLES,
        WORKSPACE=WORKSPACE,
        END_OF_RECORD=END_OF_RECORD,
        SNAP_FOLDERS=SNAP_FOLDERS,
        LAUNCHED=LAUNCHED_VARIABLE,
        UNLIMITED=UNLIMITED,
        OPEN_FILES=OPEN_FILES,
        ENTRYPOINT=ENTRYPOINT,
    )
    return templates
