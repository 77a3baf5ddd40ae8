"""Reads the project's Python files: whether they compile, and what they import."""

from __future__ import annotations

import ast
import os
import re
import warnings
from pathlib import Path
from typing import Iterable, Iterator, Mapping, Sequence

from .facts import CodeReport

_NOT_CODE = ("node_modules", "site-packages", "__pycache__")
_TESTS = re.compile(r"(^|/)(tests?|docs?)/|(^|/)test_[^/]*$|_test\.py$")
_LARGEST_FILE = 2 * 1024**2  # a larger one is data
_MOST_NAMED = 100


def python_files(folder: Path) -> list[Path]:
    """Return the project's Python files, those nearest to its top first."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name not in _NOT_CODE]
        files += [Path(parent, name) for name in names if name.endswith(".py")]
    return sorted(files, key=lambda path: (len(path.parts), path))


def module_homes(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return, for each module that some `sys.path` would find in the project, that folder."""
    files = list(files)
    packages = {path.parent for path in files if path.name == "__init__.py"} - {folder}
    homes: dict[str, str] = {}
    for path in files:
        for module in (path.with_suffix(""), *path.parents):
            if module == folder:
                break
            if module.parent not in packages and module.name.isidentifier():
                homes.setdefault(module.name, str(module.parent))
    return homes


def check_code(folder: Path, files: Sequence[Path], changed: Sequence[str] | None) -> CodeReport:
    """Check that each file can be read, and compile those that have `changed`, or else all."""
    unreadable, invalid = [], {}
    if not os.access(folder, os.R_OK | os.X_OK):
        unreadable.append(str(folder))
    for path in files:
        try:
            with path.open("rb") as stream:
                is_wanted = changed is None or str(path) in changed
                source = stream.read(_LARGEST_FILE + 1) if is_wanted else b""
            if len(source) <= _LARGEST_FILE:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    compile(source, str(path), "exec", dont_inherit=True)
        except PermissionError:
            unreadable.append(printable(path))
        except OSError:  # a link to what a mount will supply
            continue
        except SyntaxError as error:
            invalid[printable(path)] = f"line {error.lineno}: {error.msg}"
        except (ValueError, RecursionError, MemoryError) as error:
            invalid[printable(path)] = str(error)
    return CodeReport(len(files), unreadable[:_MOST_NAMED], invalid)


def find_importers(
    folder: Path, files: Iterable[Path], modules: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Return where the project imports each package, given the packages' modules.

    Tests do not count, and neither does an import under `try`.
    """
    places: dict[str, str] = {}
    for path in files:
        wanted = {name: modules[name] for name in modules if name not in places}
        if not wanted or _TESTS.search(str(path.relative_to(folder))):
            continue
        words = [module.rpartition(".")[2] for each in wanted.values() for module in each]
        for imported, line in _imports_in(path, words):
            for package, own in wanted.items():
                if any(f"{imported}.".startswith(f"{module}.") for module in own):
                    places.setdefault(package, f"{printable(path)}:{line}")
    return places


def printable(path: Path) -> str:
    """Return a path as text that JSON can hold, even if it is not UTF-8."""
    return os.fsencode(path).decode(errors="replace")


def _imports_in(path: Path, words: Sequence[str]) -> Iterator[tuple[str, int]]:
    """Yield a file's imports and their lines, if it holds one of the words at all."""
    try:
        source = path.read_bytes()
        if not any(word.encode() in source for word in words):
            return
        waiting: list[ast.AST] = [ast.parse(source)]
    except (OSError, SyntaxError, ValueError, RecursionError):
        return
    for node in waiting:
        if isinstance(node, ast.Import):
            yield from ((alias.name, node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((f"{node.module}.{alias.name}", node.lineno) for alias in node.names)
        elif isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
            waiting += node.orelse
        elif not (isinstance(node, ast.Try) and node.handlers):
            waiting += ast.iter_child_nodes(node)
