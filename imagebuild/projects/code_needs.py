"""Reads from Python code what it needs and seldom declares: pkg_resources, and FFmpeg's programs.

Every environment once had setuptools, and with it pkg_resources, which setuptools 82 dropped.
"""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from imagebuild.projects.git_view import GitFiles, GitView

_WITH_PKG_RESOURCES: Final = "setuptools<82"
_WITH_ITS_PACKAGING: Final = "setuptools<70"
_MODULE = "pkg_resources"
_NOT_RUN = re.compile(r"(^|/)((tests?|testing|docs?)/|(setup|conftest|versioneer|test_\w+)\.py$)")
# The start of a command, as a list or as a line. Code seldom has a way round these programs.
_COMMAND = re.compile(
    rb"""(?m)^(?:[^#\n]*?[=(,])?[ \t]*\[?[ \t]*f?["'](ffmpeg|ffprobe)(?:["'],\s*["']| +)-"""
)
_CONDITIONAL = (ast.Try, ast.If, ast.With)  # `with suppress(ImportError)` is a `try` too
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def is_program_code(path: str) -> bool:
    """Return True for a Python file that is neither a test, a document nor a build script."""
    return path.endswith(".py") and not _NOT_RUN.search(path)


def setuptools_for(modules: Iterable[bytes], *, in_functions: bool = False) -> str:
    """Return the requirement on setuptools of these modules' unconditional imports, or ""."""
    found = ""
    for text in modules:
        if _MODULE.encode() not in text:
            continue
        for name in _imported_names(text, in_functions):
            if f"{name}.".startswith(f"{_MODULE}.packaging."):
                return _WITH_ITS_PACKAGING
            if f"{name}.".startswith(f"{_MODULE}."):
                found = _WITH_PKG_RESOURCES
    return found


def setuptools_for_folder(folder: Path, top: Path) -> str:
    """Return the requirement of the user's code in a folder. `top` is the matrix's folder."""
    return setuptools_for(_kept_modules(folder, top), in_functions=True)


def programs_for_folder(folder: Path, top: Path) -> set[str]:
    """Return the programs that the user's code in a folder runs."""
    programs: set[str] = set()
    for text in _kept_modules(folder, top):
        if b"ffmpeg" in text or b"ffprobe" in text:
            programs.update(name.decode() for name in _COMMAND.findall(text))
    return programs


def _kept_modules(folder: Path, top: Path) -> Iterator[bytes]:
    folder = Path(os.path.normpath(folder))
    return _modules_in(folder, GitFiles(top).view(folder), "")


def _modules_in(folder: Path, view: GitView, prefix: str) -> Iterator[bytes]:
    """Yield the text of the modules that Git keeps. Copying the project reports unreadable ones."""
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                path = folder / entry.name
                if view.keeps(path, True):
                    yield from _modules_in(path, view.inside(path), f"{prefix}{entry.name}/")
            elif is_program_code(prefix + entry.name) and entry.is_file(follow_symlinks=False):
                path = folder / entry.name
                if view.keeps(path, False):
                    with suppress(OSError):
                        yield path.read_bytes()


def _imported_names(text: bytes, in_functions: bool) -> Iterator[str]:
    """Yield the dotted name of all that a module imports with no `if` or `try` around it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about its own escapes
            waiting: list[ast.AST] = [ast.parse(text)]
    except (SyntaxError, ValueError, RecursionError):
        return
    while waiting:
        node = waiting.pop()
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom(level=0):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            case ast.Call(func=ast.Name(id="__import__"), args=[ast.Constant(value=str(name))]):
                yield name
            case _ if isinstance(node, _CONDITIONAL):
                pass
            case _ if in_functions or not isinstance(node, _FUNCTIONS):
                waiting += ast.iter_child_nodes(node)
