"""Chooses the files of a folder that go in an image, and records why the others stay out."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Final

from imagebuild.model.errors import InputError
from imagebuild.model.recipe import RENDERED, RENDERED_LISTING
from imagebuild.projects import credentials
from imagebuild.projects import git as git_program
from imagebuild.projects.dockerignore import DOCKERIGNORE, DockerIgnore
from imagebuild.projects.git_view import GitFiles, GitView, PatternView
from imagebuild.projects.gitignore import GITIGNORE, GitIgnore
from imagebuild.projects.outputs import Outputs
from imagebuild.util.files import open_input

NEVER: Final = (".git", ".imagebuild", ".venv", "__pycache__")
_HEAD_SIZE = 4096
DockerRules = dict[Path, DockerIgnore]  # by the folder that each file is in


class Reason(Enum):
    """Why a file stays out."""

    GIT = auto()
    DOCKER = auto()
    CREDENTIAL = auto()
    OUTPUT = auto()


@dataclass(frozen=True)
class Selection:
    """The files under one of the matrix's paths."""

    files: dict[str, Path] = field(default_factory=dict)  # by path from there; a lone file has ""
    left_out: dict[Path, Reason] = field(default_factory=dict)  # a folder stands for all in it
    docker_rules: DockerRules = field(default_factory=dict)
    gitignores: list[Path] = field(default_factory=list)  # those in it that Git would commit
    empty_folders: list[str] = field(default_factory=list)  # by path from there


def select_files(root: Path, git: GitFiles) -> Selection:
    """Return the files of a folder that neither Git nor Docker ignores, and that may be published.

    Where either keeps nothing of the folder and ignores it as a whole, naming it overrules that.
    """
    view = git.view(root)
    rules = {}
    for home in (git.top, root):
        rules[home] = DockerIgnore.read(home / DOCKERIGNORE)
    walk = _Walk(git.top, root, Outputs.of_this_process())
    found = walk.run(view, rules)
    if found.files:
        return found
    walk = replace(walk, outputs=None)  # a folder of nothing else is meant too
    if not walk.run(view, {}).files:
        view = git.overruled(root)
    everything = PatternView(GitIgnore())
    if root != git.top and not walk.run(everything, {git.top: rules[git.top]}).files:
        rules[git.top] = rules[git.top].sparing(_relative(root, git.top))
    return walk.run(view, rules)


def files_under(folder: Path, skipping: DockerIgnore, top: Path) -> Iterator[Path]:
    """Yield what Docker would take of a file or a folder, for a build context at `top`."""
    name = _relative(folder, top)
    if folder.name in NEVER:
        return
    if folder.is_symlink() or not folder.is_dir() or not os.access(folder, os.R_OK | os.X_OK):
        if not skipping.ignores(name):
            yield folder
    elif not skipping.ignores(name) or skipping.may_reach_into(name):
        for path in folder.iterdir():
            yield from files_under(path, skipping, top)


def is_credential(path: Path, top: Path) -> bool:
    """Return True for a file that holds credentials, by its name or by how it starts."""
    name = _relative(path, top)
    return credentials.has_credential_name(name) or credentials.starts_as_credential(
        name, _head(path)
    )


@dataclass(frozen=True)
class _Walk:
    top: Path
    root: Path
    outputs: Outputs | None

    def run(self, view: GitView, rules: DockerRules) -> Selection:
        found = Selection(docker_rules=rules)
        try:
            self._visit(self.root, view, found)
        except OSError as error:
            message = f"Cannot read {error.filename}: {error.strerror}."
            raise InputError(message, "List it in .dockerignore, or make it readable.") from error
        ignored = git_program.ignored_folders(self.root, found.empty_folders)
        empty = [name for name in found.empty_folders if name not in ignored]
        return replace(found, files=dict(sorted(found.files.items())), empty_folders=empty)

    def _visit(self, folder: Path, view: GitView, found: Selection) -> None:
        entries = sorted(os.scandir(folder), key=lambda each: each.name)
        if not entries and folder != self.root:
            self._add_empty(folder, found)
        for entry in entries:
            path = folder / entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            is_special = not (is_folder or entry.is_symlink() or entry.is_file())
            if is_special or entry.name in NEVER or (is_folder and self._is_rendered(path)):
                continue
            if not view.keeps(path, is_folder):
                self._visit_unlisted(path, view, found)
                continue
            if entry.name == GITIGNORE:
                found.gitignores.append(path)
            if _docker_ignores(path, is_folder, found.docker_rules):
                found.left_out[path] = Reason.DOCKER
            elif credentials.has_credential_name(_relative(path, self.top)):
                found.left_out[path] = Reason.CREDENTIAL
            elif is_folder:
                self._visit(path, view.inside(path), found)
            elif reason := self._judge_contents(path, view):
                found.left_out[path] = reason
            else:
                found.files[_relative(path, self.root)] = path

    def _visit_unlisted(self, path: Path, view: GitView, found: Selection) -> None:
        """Record a path of which Git keeps nothing. It lists no empty folder, ignored or not."""
        if any(files_under(path, DockerIgnore(), self.top)):
            found.left_out[path] = Reason.GIT
            return
        if isinstance(view, PatternView):
            return
        for parent, folders, files in os.walk(path):
            if not folders and not files:
                self._add_empty(Path(parent), found)
            folders[:] = sorted(set(folders) - set(NEVER))

    def _add_empty(self, folder: Path, found: Selection) -> None:
        for home, patterns in found.docker_rules.items():
            if patterns.ignores(_relative(folder, home)):
                return
        found.empty_folders.append(_relative(folder, self.root))

    def _is_rendered(self, folder: Path) -> bool:
        """Return True for what `render` writes, for this matrix or for one further down."""
        if folder.parent.name == RENDERED:
            return os.path.lexists(folder / RENDERED_LISTING)
        return folder == self.top / RENDERED

    def _judge_contents(self, path: Path, view: GitView) -> Reason | None:
        head = _head(path)
        if credentials.starts_as_credential(path.name, head):
            return Reason.CREDENTIAL
        if self.outputs and self.outputs.includes(path, head, is_tracked=view.tracks(path)):
            return Reason.OUTPUT
        return None


def _docker_ignores(path: Path, is_folder: bool, rules: DockerRules) -> bool:
    for home, patterns in rules.items():
        name = _relative(path, home)
        if patterns.ignores(name) and not (is_folder and patterns.enters(name)):
            return True
    return False


def _head(path: Path) -> bytes:
    if path.is_symlink():
        return b""
    with open_input(path) as stream:
        return stream.read(_HEAD_SIZE)


def _relative(path: Path, folder: Path) -> str:
    """Return a path from a folder above it. `Path.relative_to` would take most of a walk's time."""
    return str(path)[len(str(folder)) :].lstrip("/")
