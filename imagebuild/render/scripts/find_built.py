"""Finds the modules that a project's build made, when a copy of its sources hides them.

Python started in a mounted checkout takes the package from there, where no extension was compiled.
Written by imagebuild, for Python 3.7 and later. Each start of Python imports it.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_SITE_PACKAGES = os.path.dirname(__file__)  # noqa: PTH120 (pathlib would slow each start)
_modules: set[str] = set()


def add(modules: list[str]) -> None:
    """Take the names of some built modules."""
    if not _modules:
        sys.meta_path.insert(0, _BuiltModuleFinder())
    _modules.update(modules)


class _BuiltModuleFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _modules:
            return None
        folder = "/".join([_SITE_PACKAGES, *name.split(".")[:-1]])
        folders = list(path or sys.path)  # type: ignore[call-overload]
        if folders[:1] == [folder] or _is_usable(PathFinder.find_spec(name, folders)):
            return None
        return PathFinder.find_spec(name, [folder])

    def invalidate_caches(self) -> None:
        pass


def _is_usable(spec: ModuleSpec | None) -> bool:
    """Return False for a bare folder, and for an extension that was compiled for another system."""
    if spec is None or not spec.has_location or spec.origin is None:
        return False
    if spec.origin.endswith(".so"):
        import ctypes

        try:
            ctypes.CDLL(spec.origin)
        except OSError:
            return False
    return True
