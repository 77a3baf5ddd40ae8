"""What Git keeps of a folder: its own answer in a repository, and `.gitignore` outside one."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from imagebuild.projects import git
from imagebuild.projects.dockerignore import ANY_NAME
from imagebuild.projects.gitignore import GITIGNORE, GitIgnore, is_misread_by_git


@dataclass(frozen=True)
class PatternView:
    """A folder whose files are judged by the patterns of ignore files."""

    rules: GitIgnore

    def keeps(self, path: Path, is_folder: bool) -> bool:
        """Return True unless this entry of the folder is ignored."""
        return not self.rules.ignores(path, is_folder)

    def tracks(self, path: Path) -> bool:
        """Return False, since nothing here is tracked."""
        return False

    def inside(self, folder: Path) -> "GitView":
        """Return the view of a kept folder in this one."""
        if _is_repository(folder):
            return _ask_git(folder, folder)
        return PatternView(self.rules.with_file(folder / GITIGNORE))


@dataclass(frozen=True)
class RepositoryView:
    """A folder whose files Git has listed. The paths are absolute."""

    listed: frozenset[str] = frozenset()  # files, submodules and nested repositories
    kept: frozenset[str] = frozenset()  # the same, with the folders above them
    tracked: frozenset[str] = frozenset()  # also with those folders
    misread: GitIgnore = GitIgnore()  # the ignore files that Git passes over without a word

    def keeps(self, path: Path, is_folder: bool) -> bool:
        """Return True if Git lists this entry of the folder, or something in it."""
        if self.tracks(path):
            return True
        return str(path) in self.kept and not self.misread.ignores_with_parents(path, is_folder)

    def tracks(self, path: Path) -> bool:
        """Return True if Git tracks this entry of the folder, or something in it."""
        return str(path) in self.tracked

    def inside(self, folder: Path) -> "GitView":
        """Return the view of a kept folder in this one."""
        if str(folder) in self.listed and _is_repository(folder):
            return _ask_git(folder, folder)
        return self.with_ignore_file(folder / GITIGNORE)

    def with_ignore_file(self, file: Path, home: Path | None = None) -> "RepositoryView":
        """Apply an ignore file, if it is one that Git cannot read."""
        if is_misread_by_git(file):
            return replace(self, misread=self.misread.with_file(file, home))
        return self


GitView = PatternView | RepositoryView
_NOTHING = RepositoryView()


@dataclass(frozen=True)
class GitFiles:
    """Git's answers for all that is under one folder. Each repository is asked once."""

    top: Path
    _views: dict[Path, GitView] = field(default_factory=dict)

    def view(self, folder: Path) -> GitView:
        """Return the view of `top` or of a folder under it."""
        if folder not in self._views:
            self._views[folder] = self._make_view(folder)
        return self._views[folder]

    def ignores(self, path: Path) -> bool:
        """Return True if `git add` would take nothing of a path under `top`."""
        return not self.view(path.parent).keeps(path, path.is_dir())

    def overruled(self, folder: Path) -> GitView:
        """Return the view of a folder of which Git keeps nothing, though the matrix names it.

        The patterns that ignore it as a whole are dropped. The others still hold inside it.
        """
        rules = GitIgnore()
        tree = git.work_tree(folder)
        if tree:
            view = _ask_git(folder, tree)  # it may be in a repository of its own
            if view.kept:
                return view
            for file in git.exclude_files(tree):
                rules = rules.with_file(file, tree)
        for each in _folders_above(folder, tree or self.top):
            rules = rules.with_file(each / GITIGNORE)
        own = GitIgnore().with_file(folder / GITIGNORE)
        if folder != self.top:  # the matrix's own `*` is a list of what to keep
            rules = GitIgnore(rules.patterns + own.patterns)
            own = GitIgnore()
        if not _is_ignored_whole(folder, rules):
            return _NOTHING
        return PatternView(GitIgnore(rules.sparing(folder).patterns + own.patterns))

    def ignore_files_above(self, folder: Path) -> list[Path]:
        """Return the places of the `.gitignore` files above a folder, the highest first."""
        highest = git.work_tree(folder) or self.top
        return [each / GITIGNORE for each in _folders_above(folder, highest)]

    def _make_view(self, folder: Path) -> GitView:
        if self.top in folder.parents:  # a workspace's other members lie elsewhere
            if self.ignores(folder):
                return _NOTHING
            return self.view(folder.parent).inside(folder)
        if tree := git.work_tree(folder):
            return _ask_git(folder, tree)
        return PatternView(GitIgnore().with_file(folder / GITIGNORE))


def _is_ignored_whole(folder: Path, rules: GitIgnore) -> bool:
    """Return True for `data/` and `data/*`, and False for a `*` that lets folders through."""
    if rules.ignores_with_parents(folder, True):
        return True
    inside = folder / ANY_NAME
    beside = folder.parent / ANY_NAME
    return rules.ignores(inside, False) and not rules.ignores(beside, False)


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git") and git.work_tree(folder) == folder


def _ask_git(folder: Path, tree: Path) -> RepositoryView:
    tracked = git.tracked_files(folder)
    listed = tracked | git.untracked_files(folder)
    view = RepositoryView(
        listed=frozenset(str(folder / name) for name in listed),
        kept=_with_folders(folder, listed),
        tracked=_with_folders(folder, tracked),
    )
    for file in git.exclude_files(tree):
        view = view.with_ignore_file(file, tree)
    for each in (*_folders_above(folder, tree), folder):
        view = view.with_ignore_file(each / GITIGNORE)
    return view


def _with_folders(folder: Path, names: frozenset[str]) -> frozenset[str]:
    found: set[str] = set()
    for name in names:
        while name and name not in found:
            found.add(name)
            name = name.rpartition("/")[0]
    return frozenset(str(folder / name) for name in found)


def _folders_above(path: Path, top: Path) -> list[Path]:
    return [each for each in reversed(path.parents) if each.is_relative_to(top)]
