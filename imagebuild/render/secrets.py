"""Stops a build whose image would hold a password or a token. No message quotes one."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from imagebuild.addons import content_of
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile, CopiedFile, Recipe
from imagebuild.model.sizes import MIB
from imagebuild.projects import credentials
from imagebuild.projects.copies import checked_chunks
from imagebuild.util.files import read_text

_MOST_SCANNED = 8 * MIB  # of each file
_MOST_SHOWN = 10
_REMEDY = f"""\
Give a token when the image starts: `run: {{environment: [NAME]}}`, or `imagebuild run -e NAME`.
Give one to steps and package builds with `secrets: [NAME]`.
Put the login of an index or a download in the site settings' `netrc`, which no layer keeps.
If it may be published, end its line with the comment `# {credentials.ALLOW_COMMENT}`."""
_FOR_FILES = "\nOr leave the file out with .dockerignore, or name it under `files` to publish it."


def refuse_secrets(recipes: Sequence[Recipe], matrix: Path) -> None:
    """Raise InputError if the matrix or one of the user's files would put a secret in an image."""
    in_matrix: list[str] = []
    files: dict[CopiedFile, None] = {}
    top = matrix.parent.resolve()
    for recipe in recipes:
        in_matrix += _in_settings(recipe, matrix)
        files |= dict.fromkeys(_files_to_scan(recipe, top))
    in_files: list[str] = []
    for file in files:
        in_files.extend(_in_file(file, top))
    places = list(dict.fromkeys(in_matrix + in_files))
    if len(places) > _MOST_SHOWN:
        places[_MOST_SHOWN:] = [f"and {len(places) - _MOST_SHOWN} more"]
    if places:
        message = "\n  ".join(["Anyone who has the image could read these:", *places])
        raise InputError(message, _REMEDY + _FOR_FILES if in_files else _REMEDY)


def _in_settings(recipe: Recipe, matrix: Path) -> Iterator[str]:
    """Yield the secrets in variables, and in whatever else reaches a Dockerfile or a script."""
    content = content_of(recipe.cell)
    texts = {name: read_text(matrix.parent / name) for name in (matrix.name, *content.templates)}
    allowed = []
    for text in texts.values():
        allowed.extend(credentials.allowing_lines(text))
    variables = list(content.env)
    for package in content.sources:
        variables += package.env
    for name, value in variables:
        is_allowed = any(name in line for line in allowed)
        if credentials.is_secret_variable(name, value) and not is_allowed:
            yield f"{matrix.name}: the value of {name} under `env`"
    values = [value for _, value in variables]
    for path, file in recipe.context.items():
        if isinstance(file, ContextFile) and not path.startswith("sources/"):
            for secret in credentials.find_secrets(credentials.as_text(file.data)):
                if not any(secret.value in text for text in (*allowed, *values)):
                    yield f"{_place_of(secret.value, texts) or matrix.name}: {secret.kind}"


def _place_of(value: str, texts: dict[str, str]) -> str | None:
    for name, text in texts.items():
        if value in text:
            line = text.count("\n", 0, text.index(value)) + 1
            return f"{name}:{line}"
    return None


def _files_to_scan(recipe: Recipe, top: Path) -> Iterator[CopiedFile]:
    """Yield the user's files. One that is named outright is meant, but not an index's password."""
    named: Collection[Path] = {(top / c.source).resolve() for c in content_of(recipe.cell).files}
    for file in (*recipe.context.values(), *recipe.project.values()):
        if not isinstance(file, CopiedFile) or file.is_link:
            continue
        if file.path not in named or credentials.is_package_list(os.path.relpath(file.path, top)):
            yield file


def _in_file(file: CopiedFile, top: Path) -> Iterator[str]:
    data = b""
    for chunk in checked_chunks(file):
        data += chunk
        if len(data) >= _MOST_SCANNED or not credentials.as_text(data[:1024]):
            break
    name = os.path.relpath(file.path, top)
    has_examples = not credentials.is_package_list(name)
    for secret in credentials.find_secrets(credentials.as_text(data), has_examples=has_examples):
        yield f"{name}:{secret.line}: {secret.kind}"
