"""Keeps `dockerfiles/` equal to what was rendered, without touching anyone else's files.

Each folder lists what we wrote in it. Only a listed file is ever replaced or removed.
"""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from imagebuild.frameworks import FRAMEWORKS
from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.matrix.plan import Plan
from imagebuild.model.errors import InputError
from imagebuild.model.recipe import (
    RENDERED,
    RENDERED_LISTING,
    ContextFile,
    ContextFiles,
    CopiedFile,
    Recipe,
)
from imagebuild.projects import git
from imagebuild.projects.git_view import GitFiles
from imagebuild.projects.gitignore import GITIGNORE
from imagebuild.render.context import local_repositories, write_file
from imagebuild.util.files import file_digest, write_atomically
from imagebuild.util.locks import named_lock

_FORMAT = 1


@dataclass(frozen=True)
class PrivateCopies(ContextFile):
    """The `.gitignore` of an image's folder, which lists the copies of files that Git ignores.

    It ignores itself too, so that it stays with them when another branch is checked out.
    """

    names: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RenderedFolders:
    """The `dockerfiles/` folder beside a matrix file, with a subfolder for each image."""

    matrix: Path
    spared: Collection[str] = ()  # the ids of images whose folders stay as they are

    @property
    def root(self) -> Path:
        """The path of `dockerfiles/`."""
        return self.matrix.parent / RENDERED

    def name_for(self, image_id: str) -> str:
        """Return the name of an image's folder: its id, unless another matrix here has that."""
        own = f"{image_id}@{re.sub('[^A-Za-z0-9_.-]', '_', self.matrix.stem)}"
        if (self.root / own / RENDERED_LISTING).exists() or self._other_owner(self.root / image_id):
            return own
        return image_id

    def stale_paths(self, wanted: Mapping[str, ContextFiles]) -> list[Path]:
        """Return the paths that `write` would change, given every image's files by id."""
        stale = []
        for folder, files in self._folders(wanted):
            compared = set(files)
            private = _private_names(files)
            if not any((folder / name).exists() for name in private):  # as in a new clone
                compared -= private
            stale += [folder / name for name in compared if not _equal(folder / name, files[name])]
            stale += [folder / name for name in self._listed(folder) - set(files)]
            if _is_damaged(folder):
                stale.append(folder / RENDERED_LISTING)
        return sorted(stale)

    def write(self, wanted: Mapping[str, ContextFiles]) -> None:
        """Write the files that differ, and remove those of ours that are no longer wanted."""
        copies: dict[CopiedFile, Path] = {}
        with named_lock(self.root.resolve()):
            for folder, files in self._folders(wanted):
                self._refuse_shared(folder)
                _refuse_tracked(folder, _private_names(files))
                listed = set(files) if _is_damaged(folder) else self._listed(folder)
                changed = [name for name in files if not _equal(folder / name, files[name])]
                # The ignore file goes last and comes first, so no copy is ever without it.
                changed.sort(key=lambda name: name != GITIGNORE)
                outdated = listed - set(files)
                if GITIGNORE in (*changed, *outdated):
                    outdated |= listed.intersection(changed)
                for name in sorted(outdated, key=lambda name: name == GITIGNORE):
                    _remove(folder, name)
                for name in set(changed) - listed:
                    _refuse_to_overwrite(folder / name)
                # Listed first, so that an interrupted run still knows its own files.
                self._write_listing(folder, set(files))
                for name in changed:
                    _write_once(folder / name, files[name], copies)

    def _refuse_shared(self, folder: Path) -> None:
        if owner := self._other_owner(folder):
            raise InputError(f"{owner} has just been rendered into {folder}.", "Run this again.")

    def _other_owner(self, folder: Path) -> str | None:
        """Return the name of the other matrix in this folder whose image is rendered there."""
        owner = Path(str(_read_listing(folder).get("matrix", self.matrix.name))).name
        if owner != self.matrix.name and (self.matrix.parent / owner).is_file():
            return owner
        return None

    def _folders(self, wanted: Mapping[str, ContextFiles]) -> Iterable[tuple[Path, ContextFiles]]:
        """Return the wanted folders, and with no files, those that this matrix no longer has."""
        earlier: dict[str, ContextFiles] = {
            listing.parent.name: {}
            for listing in self.root.glob(f"*/{RENDERED_LISTING}")
            if _read_listing(listing.parent).get("matrix") == self.matrix.name
            and listing.parent.name.partition("@")[0] not in self.spared
        }
        return ((self.root / name, files) for name, files in {**earlier, **wanted}.items())

    def _listed(self, folder: Path) -> set[str]:
        names = _read_listing(folder).get("files")
        if not isinstance(names, list):
            return set()
        listed = set()
        for name in names:
            if isinstance(name, str) and (folder / name).resolve().is_relative_to(folder.resolve()):
                listed.add(name)
        return listed

    def _write_listing(self, folder: Path, names: set[str]) -> None:
        listing = {"format": _FORMAT, "matrix": self.matrix.name, "files": sorted(names)}
        if not names:
            _remove(folder, RENDERED_LISTING)
        elif listing != _read_listing(folder):
            write_atomically(folder / RENDERED_LISTING, json.dumps(listing, indent=1) + "\n")


def folder_contents(plan: Plan, recipes: Iterable[Recipe]) -> dict[str, ContextFiles]:
    """Return each image's build context and launchers, by the name of its folder."""
    contents: dict[str, ContextFiles] = {}
    originals = GitFiles(plan.folder.resolve())
    for recipe in recipes:
        private = _private_copies(recipe, originals)
        files = {**recipe.context, **_launchers(plan, recipe), **private}
        contents[recipe.rendered_as or recipe.id] = files
    return contents


def _private_copies(recipe: Recipe, originals: GitFiles) -> ContextFiles:
    names = set()
    for name, file in recipe.context.items():
        if isinstance(file, CopiedFile) and originals.ignores(file.path):
            names.add(name)
    for place, repository in local_repositories(recipe.locked).items():
        if originals.top in repository.parents and originals.ignores(repository):
            names.update(name for name in recipe.context if name.startswith(f"{place}/"))
    if not names:
        return {}
    # A copied folder is ignored whole, since a `.gitignore` in it could overrule a file's line.
    places = {GITIGNORE, *map(_place_of, names)}
    names = {GITIGNORE, *(name for name in recipe.context if _place_of(name) in places)}
    lines = ["# Written by imagebuild. These are copies of files that Git ignores."]
    lines += [f"/{_git_literal(place)}" for place in sorted(places)]
    text = "".join(f"{line}\n" for line in lines)
    return {GITIGNORE: PrivateCopies(text.encode(errors="surrogateescape"), names=frozenset(names))}


def _place_of(name: str) -> str:
    """Return the copied file or folder that a path belongs to, such as `files/1`."""
    return "/".join(name.split("/")[:2])


def _git_literal(name: str) -> str:
    return re.sub(r"[\r\n]", "?", re.sub(r"[*?\[\\ ]", r"\\\g<0>", name))


def _private_names(files: ContextFiles) -> frozenset[str]:
    listing = files.get(GITIGNORE)
    if isinstance(listing, PrivateCopies):
        return listing.names
    return frozenset()


def _refuse_tracked(folder: Path, private: frozenset[str]) -> None:
    """Raise InputError if Git would commit a private copy, whatever an ignore file says."""
    if not (private and folder.is_dir() and git.work_tree(folder.resolve())):
        return
    if tracked := sorted(private & git.tracked_files(folder) - {GITIGNORE}):
        places = sorted({str(folder / _place_of(name)) for name in tracked})
        raise InputError(
            f"Git tracks {folder / tracked[0]}, where a copy of a file that it ignores must go.",
            f"Run: git rm -r --cached {shlex.join(places)}\n"
            "If a secret was committed there before, it is still in Git's history: replace it.",
        )


def _launchers(plan: Plan, recipe: Recipe) -> ContextFiles:
    launch = Launch(
        image=f"{plan.repository}:{recipe.id}",
        name=recipe.id,
        needs=recipe.cell.needs,
        extra_commands=FRAMEWORKS[recipe.cell.framework].commands,
        service=recipe.claims.service,
        # The project's hash is left out, or each edit of the code would change the launchers.
        inputs=" ".join(f"{k}={v}" for k, v in recipe.claims.inputs.items() if k != "project"),
    ).with_defaults(recipe.cell.run, None)
    files: dict[str, ContextFile] = {}
    for runtime in plan.launchers:
        files.update(launcher_files(runtime, launch))
    return files


def _read_listing(folder: Path) -> Mapping[str, object]:
    with suppress(FileNotFoundError, ValueError):
        listing = json.loads((folder / RENDERED_LISTING).read_bytes())
        if isinstance(listing, dict):
            return listing
    return {}


def _is_damaged(folder: Path) -> bool:
    """Return True if a folder's listing cannot be read. It still shows that the folder is ours."""
    return (folder / RENDERED_LISTING).exists() and not _read_listing(folder)


def _equal(path: Path, wanted: ContextFile | CopiedFile) -> bool:
    if not path.is_file() or bool(path.stat().st_mode & 0o100) != wanted.executable:
        return False
    if isinstance(wanted, ContextFile):
        return path.read_bytes() == wanted.data
    # Git keeps no other permission than that one, but a private file's copy must be private too.
    is_exposed = path.stat().st_mode & 0o044 & ~wanted.mode
    return not is_exposed and file_digest(path) == wanted.sha256


def _write_once(path: Path, file: ContextFile | CopiedFile, copies: dict[CopiedFile, Path]) -> None:
    """Write a file. Where another image has the same one of the user's, link to that."""
    if isinstance(file, CopiedFile) and copies.setdefault(file, path) != path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with suppress(OSError):  # not every file system has hard links
            return path.hardlink_to(copies[file])
    return write_file(path, file)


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
