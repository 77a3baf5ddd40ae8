"""Keeps `dockerfiles/` equal to what was rendered, without touching anyone else's files.

Each folder lists what we wrote in it. Only a listed file is ever replaced or removed.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.matrix.plan import Plan
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import ContextFile, Recipe
from imagebuild.site.files import write_atomically

_LISTING = ".rendered.json"
_FORMAT = 1
FolderFiles = Mapping[str, ContextFile]


@dataclass(frozen=True)
class RenderedFolders:
    """The `dockerfiles/` folder beside a matrix file, with a subfolder for each image."""

    matrix: Path

    @property
    def root(self) -> Path:
        """The path of `dockerfiles/`."""
        return self.matrix.parent / "dockerfiles"

    def stale_paths(self, wanted: Mapping[str, FolderFiles]) -> list[Path]:
        """Return the paths that `write` would change, given every image's files by id."""
        stale = []
        for folder, files in self._folders(wanted):
            stale += [folder / name for name in files if not _equal(folder / name, files[name])]
            stale += [folder / name for name in self._listed(folder) - set(files)]
        return sorted(stale)

    def write(self, wanted: Mapping[str, FolderFiles]) -> None:
        """Write the files that differ, and remove those of ours that are no longer wanted."""
        for folder, files in self._folders(wanted):
            listed = self._listed(folder)
            changed = [name for name in files if not _equal(folder / name, files[name])]
            for name in set(changed) - listed:
                _refuse_to_overwrite(folder / name)
            # Listed first, so that an interrupted run still knows its own files.
            self._write_listing(folder, listed | set(files))
            for name in changed:
                write_atomically(folder / name, files[name].data, executable=files[name].executable)
            for name in listed - set(files):
                _remove(folder, name)
            self._write_listing(folder, set(files))

    def _folders(self, wanted: Mapping[str, FolderFiles]) -> Iterable[tuple[Path, FolderFiles]]:
        """Return the wanted folders, and with no files, those that this matrix no longer has."""
        earlier: dict[str, FolderFiles] = {
            listing.parent.name: {}
            for listing in self.root.glob(f"*/{_LISTING}")
            if _read_listing(listing.parent).get("matrix") == self.matrix.name
        }
        return ((self.root / name, files) for name, files in {**earlier, **wanted}.items())

    def _listed(self, folder: Path) -> set[str]:
        names = _read_listing(folder).get("files")
        return {
            name
            for name in (names if isinstance(names, list) else ())
            if isinstance(name, str) and (folder / name).resolve().is_relative_to(folder.resolve())
        }

    def _write_listing(self, folder: Path, names: set[str]) -> None:
        listing = {"format": _FORMAT, "matrix": self.matrix.name, "files": sorted(names)}
        if not names:
            _remove(folder, _LISTING)
        elif listing != _read_listing(folder):
            write_atomically(folder / _LISTING, json.dumps(listing, indent=1) + "\n")


def folder_contents(plan: Plan, recipes: Iterable[Recipe]) -> dict[str, FolderFiles]:
    """Return each image's build context and launchers, by image id."""
    return {recipe.id: {**recipe.context, **_launchers(plan, recipe)} for recipe in recipes}


def _launchers(plan: Plan, recipe: Recipe) -> FolderFiles:
    launch = Launch(
        image=f"{plan.repository}:{recipe.id}",
        name=recipe.id,
        needs=recipe.cell.needs,
        extra_commands=FRAMEWORKS[recipe.cell.framework].commands,
    )
    return {
        path: file
        for runtime in plan.launchers
        for path, file in launcher_files(runtime, launch).items()
    }


def _read_listing(folder: Path) -> Mapping[str, object]:
    with suppress(FileNotFoundError, ValueError):
        listing = json.loads((folder / _LISTING).read_bytes())
        if isinstance(listing, dict):
            return listing
    return {}


def _equal(path: Path, wanted: ContextFile) -> bool:
    return (
        path.is_file()
        and path.read_bytes() == wanted.data
        and bool(path.stat().st_mode & 0o100) == wanted.executable
    )


def _refuse_to_overwrite(path: Path) -> None:
    if path.exists():
        raise InputError(
            f"{path} is in the way, and imagebuild did not write it.", "Move it or remove it."
        )


def _remove(folder: Path, name: str) -> None:
    """Remove a file, and the folders that this leaves empty."""
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        for parent in Path(name).parents:
            (folder / parent).rmdir()
