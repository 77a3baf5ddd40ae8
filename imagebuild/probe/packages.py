"""Examines the packages beside the framework: their modules and their native libraries."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Collection, Iterable, Mapping

from . import binaries, libraries
from .facts import NativeLibrary, ProbeRequest
from .frameworks import FRAMEWORK_NAMES, framework_probe
from .steps import NotApplicableError, StepError, run_forked
from .system import Distribution, is_library, normalise_name

# What packages install by mistake, beside their own modules.
_STRAY = re.compile(
    r"_.*|tests?|testing|docs?|examples?|samples?|demos?|benchmarks?|scripts|tools|bin|build|setup"
    r"|conftest|third_?party"
)


def own_modules(request: ProbeRequest, packages: Mapping[str, Distribution]) -> list[str]:
    """Return the top-level modules of the user's folders, and of packages built from source."""
    paths: list[str] = []
    for name in request.compiled:
        installed = packages.get(normalise_name(name))
        paths += installed.files() if installed else ()
    for folder in (Path.cwd(), *map(Path, sys.path[1:])):
        if Path(sys.prefix) not in folder.parents:
            with suppress(OSError):
                paths += [
                    path.name
                    for path in folder.iterdir()
                    if path.suffix in (".py", ".pyc", ".so") or os.path.isdir(path)  # noqa: PTH112
                ]
    names = {path.partition("/")[0].partition(".")[0] for path in paths}
    return sorted(filter(str.isidentifier, names))


def top_modules(package: str, files: Iterable[str]) -> list[str]:
    """Return the modules by which a package is imported, given the files in its RECORD."""
    paths = [PurePosixPath(file) for file in files if file.endswith((".py", ".so"))]
    regular = {path.parent for path in paths if path.name.startswith("__init__.")}
    modules = set()
    for path in paths:
        # In a namespace such as `google`, the outermost folder with an __init__.py is the package.
        outer = [parent for parent in list(path.parents)[:-1] if parent in regular]
        parts = outer[-1].parts if outer else path.parts[:1]
        if not outer and path.suffix == ".so" and path.name.startswith("lib"):
            continue
        name = [*parts[:-1], parts[-1].partition(".")[0] if path.parts == parts else parts[-1]]
        if all(map(str.isidentifier, name)):
            modules.add(".".join(name))
    modules -= {name.rpartition(".")[0] for name in modules}  # a namespace itself
    namesakes = [name for name in modules if normalise_name(name) == package]
    own = [name for name in modules if not any(map(_STRAY.fullmatch, name.split(".")))]
    words = package.split("-")
    alike = [name for name in own if normalise_name(name).split("-")[0] in words]
    return sorted(namesakes or alike or own)


def import_extensions(installed: Distribution | None, modules: list[str]) -> str:
    """Import `modules`, or else every extension that the package has."""
    if installed is None:
        raise StepError("it is not installed")
    paths = {}
    for path in installed.libraries():
        name = [*path.parent.relative_to(installed.folder.parent).parts, path.name.split(".")[0]]
        if all(map(str.isidentifier, name)):
            paths[".".join(name)] = path
    modules = modules or list(paths)
    if not modules:
        raise NotApplicableError("it has no compiled extension")
    for module in modules:
        if module not in paths or not _loads_as_operators(paths[module]):
            run_forked(partial(_import_extension, module))
    return f"imported {', '.join(modules)}"


def _loads_as_operators(path: Path) -> bool:
    """Return True if a library is no Python module, and loads without its package.

    A package may have a CPU and a CUDA library of the same operators, which abort if both load.
    """
    entry = f"PyInit_{path.name.split('.')[0]}"
    try:
        return run_forked(lambda: not hasattr(ctypes.CDLL(str(path)), entry))
    except StepError:
        return False


def _import_extension(module: str) -> None:
    try:
        import_module(module)
    except ImportError as error:
        # A library of operators defines no Python module, but this error means that it loaded.
        if "does not define module export function" not in str(error):
            raise StepError(f"import {module}: {error}") from error


def _without_symbols(found: dict[str, list[NativeLibrary]]) -> dict[str, list[NativeLibrary]]:
    """Drop the libraries' lists of symbols, and the packages that have no library."""
    kept = {}
    for name, group in found.items():
        if group:
            kept[name] = [replace(each, symbols=[]) for each in group]
    return kept


def describe_libraries(
    packages: Mapping[str, Distribution], stack: Collection[str]
) -> dict[str, list[NativeLibrary]]:
    """Return the native libraries of each package that is not in `stack`, with what they lack."""
    found = {}
    defined = set()
    for name, installed in packages.items():
        if name not in stack:
            found[name], symbols = _read_libraries(installed.folder.parent, installed.libraries())
            defined |= symbols
    # A library of another package counts, since that package loads it when it is imported.
    paths = []
    for package in packages.values():
        paths += [path for path in package.libraries() if path.exists()]
    paths += [*map(Path, libraries.findable_libraries()), *Path(sys.base_prefix).glob("lib/lib*")]
    available = {path.name for path in paths}
    for group in found.values():
        available.update(each.soname for each in group)
    for name, group in found.items():
        site = packages[name].folder.parent
        group = binaries.with_unmet_needs(group, available.__contains__)
        found[name] = [_confirmed_by_loader(site, each) if each.unmet else each for each in group]
    everything = []
    for group in found.values():
        everything += group
    for framework, folder in installed_frameworks().items():
        if any(binaries.symbols_from(framework, each) for each in everything):
            own = (path for path in folder.rglob("*.so*") if is_library(path.name))
            defined |= _read_libraries(folder, own)[1]
            found = {
                name: binaries.with_missing_symbols(group, framework, defined)
                for name, group in found.items()
            }
    # The host needs only the symbols that are missing, and the others are many.
    return _without_symbols(found)


def _read_libraries(site: Path, paths: Iterable[Path]) -> tuple[list[NativeLibrary], set[str]]:
    found = []
    defined = set()
    for path in paths:
        relative = os.path.relpath(path, site)
        try:
            with path.open("rb") as stream:
                library, symbols = binaries.read_library(stream, relative)
        except FileNotFoundError:
            found.append(NativeLibrary(relative, is_deleted=True))
        except (OSError, ValueError):  # a linker script, or a library for another system
            continue
        else:
            found.append(library)
            defined |= symbols
    return found, defined


def _confirmed_by_loader(site: Path, library: NativeLibrary) -> NativeLibrary:
    """Drop the needs that the loader meets after all, as it does through a library's RUNPATH."""
    found = {Path(path).name for path in libraries.trace([site / library.path]).linked}
    return replace(library, unmet=[name for name in library.unmet if name not in found])


def installed_frameworks() -> dict[str, Path]:
    """Return the folder of each installed framework that extensions can link to."""
    specs = {name: find_spec(name) for name in FRAMEWORK_NAMES if framework_probe(name).SYMBOLS}
    return {name: Path(spec.origin).parent for name, spec in specs.items() if spec and spec.origin}
