"""Lists the files of the repository that `init` reads."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path

from packaging.utils import canonicalize_name

from imagebuild.model.errors import InputError
from imagebuild.projects import git
from imagebuild.projects.packages.listing import text_in
from imagebuild.projects.packages.tables import Table, read_toml
from imagebuild.resolve.source_metadata import SourceMetadata, folder_files, read_source_metadata
from imagebuild.util.programs import run_program

_DEEPEST = 6
_MOST_FOLDERS = 5000
_NOT_SOURCE = ("node_modules", "site-packages", "__pycache__", "dockerfiles")


@dataclass(frozen=True)
class Repository:
    """A project's folder. Each path starts there."""

    folder: Path

    @cached_property
    def files(self) -> list[str]:
        """Its files, the shallowest first, without hidden folders and installed environments."""
        found: list[str] = []
        homes = [""]
        for home in homes:  # which grows
            with suppress(OSError):
                entries = sorted(os.scandir(self.folder / home), key=lambda entry: entry.name)
                if home and any(each.name in ("pyvenv.cfg", "conda-meta") for each in entries):
                    continue
                for entry in entries:
                    path = posixpath.join(home, entry.name)
                    if not entry.is_dir(follow_symlinks=False):
                        found.append(path)
                    elif _is_source(path) and len(homes) < _MOST_FOLDERS:
                        homes.append(path)
        return found

    def has(self, path: str) -> bool:
        """Return True if there is such a file."""
        return os.path.isfile(self.folder / path)  # noqa: PTH113 (it takes any text)

    def has_folder(self, path: str) -> bool:
        """Return True if there is such a folder."""
        return os.path.isdir(self.folder / path)  # noqa: PTH112

    def text(self, path: str) -> str:
        """Return a file's text, or nothing if it cannot be read."""
        with suppress(ValueError):
            if self.has(path):
                return text_in(self.folder, path)
        return ""

    @cached_property
    def pyproject(self) -> Table:
        """The tables of its `pyproject.toml`. The reader of its packages reports any fault."""
        with suppress(ValueError):
            return read_toml("pyproject.toml", self.folder)
        return {}

    def setting(self, dotted: str) -> object:
        """Return a value of its `pyproject.toml`, or None."""
        value: object = self.pyproject
        for key in dotted.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    @cached_property
    def metadata(self) -> SourceMetadata | None:
        """What it declares as a package."""
        with suppress(ValueError, OSError):
            return read_source_metadata(folder_files(self.folder))
        return None

    @property
    def package_name(self) -> str:
        """The name under which it is installed, if it has one."""
        return self.metadata.name if self.metadata else ""

    def is_called(self, name: str) -> bool:
        """Return True if this is the name of its folder or of its package."""
        own = (self.folder.name, self.package_name)
        return _letters(name) in map(_letters, filter(None, own))

    @cached_property
    def last_change(self) -> datetime | None:
        """When its code was last committed. With files that are not, it is being worked on."""
        with suppress(InputError, ValueError, OSError):
            if git.work_tree(self.folder):
                command = ["git", "-c", "core.fsmonitor=", "-c", "log.showSignature=false"]
                code = ["--", "*.py", "*requirements*", "*.toml"]
                edits = run_program(
                    [*command, "ls-files", "-mo", "--exclude-standard", *code],
                    os.environ,
                    folder=self.folder,
                )
                log = run_program(
                    [*command, "log", "-1", "--format=%cI", *code], os.environ, folder=self.folder
                )
                if not edits.stdout:
                    return datetime.fromisoformat(log.stdout.strip())
        return None


def _is_source(folder: str) -> bool:
    name = posixpath.basename(folder)
    return not name.startswith(".") and name not in _NOT_SOURCE and folder.count("/") < _DEEPEST


def _letters(name: str) -> str:
    return canonicalize_name(name).replace("-", "")
