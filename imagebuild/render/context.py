"""The files of a build context beside the Dockerfile, and the hashes of a recipe's content.

A hash must not change with a refactoring, a comment in our own scripts, or the version of Python.
"""

import ast
import hashlib
import io
import json
import os
import re
import subprocess
import tarfile
import tokenize
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache, lru_cache
from importlib.resources import files
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import url2pathname

from imagebuild.model.cell import Cell, Content, FileCopy
from imagebuild.model.errors import InputError
from imagebuild.model.locked import LockedSource
from imagebuild.model.recipe import ContextFile, Layer, LayerKind
from imagebuild.model.sizes import MIB, human_size
from imagebuild.render.stages import stage_name

_LARGEST = 100 * MIB
_LEFT_OUT = {".git", ".imagebuild", ".venv", "__pycache__"}

# Quoted and escaped text is matched first, so that a `#` in it is kept. Here-documents are not
# understood, and our scripts have none.
_SHELL_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*"|\A#!)|(?<!\S)#[^\n]*""", re.DOTALL)
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def scripts_used_by(dockerfile: str, *, comments: bool) -> Mapping[str, ContextFile]:
    """Return those of our scripts that the Dockerfile names, with or without their comments."""
    named = set(re.findall(r"scripts/[\w.-]+", dockerfile))
    return {path: script for path, script in _our_scripts(comments).items() if path in named}


def copies_of(folder: Path, copies: tuple[FileCopy, ...]) -> list[tuple[str, str]]:
    """Return the source and target of each `COPY`. Sources are numbered, to need no quoting."""
    return [(f"files/{n}", _destination(folder, copy)) for n, copy in enumerate(copies, start=1)]


def user_files(
    folder: Path, copies: tuple[FileCopy, ...], sources: tuple[LockedSource, ...]
) -> Mapping[str, ContextFile]:
    """Return the user's files and local source packages, by their paths in the build context."""
    found: dict[str, ContextFile] = {}
    for copy, (path, _) in zip(copies, copies_of(folder, copies), strict=True):
        found |= _read_local(folder, copy.source, path)
    for package in (source.package for source in sources):
        path = f"sources/{stage_name(package.name)}"
        if package.path:
            found |= _read_local(folder, package.path, path)
        elif package.git and package.commit and not package.remote_git:
            found |= _read_commit(package.git, package.commit, path)
    return found


def path_inside(folder: Path, source: str | Path) -> Path:
    """Return the real path, or raise InputError if it is missing or leads out of `folder`.

    A link must not carry one of the host's files into an image.
    """
    path = (folder / source).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise InputError(
            f"{source} leads out of the matrix's folder.", "Copy it into that folder instead."
        )
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{source} is not a file or a folder.", "Check its path in the matrix.")
    return path


def _destination(folder: Path, copy: FileCopy) -> str:
    if copy.destination.endswith("/") and path_inside(folder, copy.source).is_file():
        return copy.destination + PurePosixPath(copy.source).name
    return copy.destination


@cache
def _our_scripts(comments: bool) -> Mapping[str, ContextFile]:
    found = {}
    shell_scripts = (files("imagebuild.render") / "scripts").iterdir()
    for path in (*shell_scripts, files("imagebuild.sources") / "conda_install.py"):
        if path.is_file():
            text, is_shell = path.read_bytes().decode(), path.name.endswith(".sh")
            if not comments:
                text = shell_code(text) if is_shell else python_code(text)
            found[f"scripts/{path.name}"] = ContextFile(text.encode(), executable=is_shell)
    return found


def _read_local(folder: Path, source: str, context_path: str) -> dict[str, ContextFile]:
    """Read a file or a folder beside the matrix, and place it at `context_path`."""
    root = path_inside(folder, source)
    if not root.is_dir():
        paths = {context_path: root}
    else:
        paths = {
            f"{context_path}/{path.relative_to(root).as_posix()}": path_inside(folder, path)
            for path in _walk(root, rendered=folder.resolve() / "dockerfiles")
        }
    if not paths:
        raise InputError(f"The folder {source} is empty.", "Remove it from the matrix.")
    _check_size(source, sum(path.stat().st_size for path in paths.values()))
    return {
        name: ContextFile(path.read_bytes(), executable=bool(path.stat().st_mode & 0o100))
        for name, path in sorted(paths.items())
    }


def _read_commit(address: str, commit: str, context_path: str) -> dict[str, ContextFile]:
    """Read a commit of a repository on this machine, which a build could not reach by itself."""
    repository = url2pathname(urlsplit(address).path)
    done = subprocess.run(["git", "-C", repository, "archive", commit], capture_output=True)
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise InputError(f"Cannot read {commit} in {repository}: {reason}", "Check the matrix.")
    _check_size(repository, len(done.stdout))
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        return {
            f"{context_path}/{member.name}": ContextFile(stream.read(), bool(member.mode & 0o100))
            for member in archive
            if member.isfile() and (stream := archive.extractfile(member))
        }


def _check_size(source: str, size: int) -> None:
    if size > _LARGEST:
        raise InputError(
            f"{source} holds {human_size(size)}, and the limit is {human_size(_LARGEST)}.",
            "Download large files in a step, or mount them when the image runs.",
        )


def _walk(root: Path, rendered: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(root):
        folders[:] = [f for f in folders if f not in _LEFT_OUT and Path(parent, f) != rendered]
        for link in (Path(parent, f) for f in folders if Path(parent, f).is_symlink()):
            raise InputError(f"{link} is a link to a folder.", "Put the folder itself there.")
        yield from (Path(parent, name) for name in names if name not in _LEFT_OUT)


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
