"""The hashes in an image's labels, which depend on content alone.

They must not change with a refactoring, a comment in our own scripts, or the version of Python.
"""

import ast
import hashlib
import io
import json
import re
import tokenize
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache

from imagebuild.model.cell import Cell
from imagebuild.model.content import Content
from imagebuild.model.recipe import ContextFile, Layer, LayerKind

# Quoted and escaped text is matched first, so that a `#` in it is kept. Here-documents are not
# understood, and our scripts have none.
_SHELL_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*"|\A#!)|(?<!\S)#[^\n]*""", re.DOTALL)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def digest(*values: object) -> str:
    """Return the SHA-256 of the values as JSON. A dataclass counts as its non-empty fields."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=_as_json).encode()).hexdigest()


def part_hashes(
    cell: Cell, base: str, system: str, layers: Iterable[Layer], copied: Mapping[str, ContextFile]
) -> dict[str, str]:
    """Return a short hash of each part of a recipe, so that a rebuild can say what changed."""
    by_kind: dict[LayerKind, list[str]] = {kind: [] for kind in LayerKind}
    for layer in layers:
        by_kind[layer.kind] += [file.sha256 for file in layer.files]
    defined = [replace(each, content=_without_git(each.content)) for each in cell.defined_addons]
    parts = {
        "base": base,
        "system": system,
        **{kind.value: sorted(hashes) for kind, hashes in by_kind.items()},
        "content": [_without_git(cell.content), cell.addons, defined, copied],
        "runtime": cell.needs,
        "targets": cell.targets.gpus,
    }
    return {name: digest(value)[:8] for name, value in parts.items()}


def shell_code(script: str) -> str:
    """Return one of our own shell scripts without its comments and blank lines."""
    return _join_code(_SHELL_COMMENT.sub(r"\1", script).split("\n"))


@lru_cache(maxsize=1)
def python_code(script: str) -> str:
    """Return one of our own Python scripts without its comments, docstrings and blank lines."""
    # Only positions come from the parser: its tokens and trees differ between Python's versions.
    lines = script.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(script).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
            for row in range(node.body[0].lineno - 1, node.body[0].end_lineno or 0):
                lines[row] = ""
    return _join_code(lines)


def _join_code(lines: Iterable[str]) -> str:
    return "\n".join(line.rstrip() for line in lines if line.strip())


def _without_git(content: Content) -> Content:
    """Drop repositories' addresses, since a local one depends on the host. The commits stay."""
    return replace(content, sources=tuple(replace(each, git=None) for each in content.sources))


def _as_json(value: object) -> object:
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if not is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no stable hash")
    return {each.name: held for each in fields(value) if (held := getattr(value, each.name))}
