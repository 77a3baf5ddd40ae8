"""The user's files for a build context: which go in, and what to say of those that stay out."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from imagebuild.model.errors import InputError
from imagebuild.model.recipe import PROJECT_IGNORE_FILE, CopiedFile
from imagebuild.projects import project_ignore
from imagebuild.projects.copies import copied
from imagebuild.projects.dockerignore import DOCKERIGNORE, DockerIgnore
from imagebuild.projects.git_view import GitFiles
from imagebuild.projects.selection import Reason, Selection, is_credential, select_files

_MOST_SHOWN = 8
_HOW_TO_NAME = "To put one in the image, name it under `files`."
_NOTES = {
    Reason.GIT: "Left out, as Git ignores them: {}",
    Reason.DOCKER: "Left out, as .dockerignore says: {}",
    Reason.CREDENTIAL: "Left out, as they may hold credentials: {}. " + _HOW_TO_NAME,
    Reason.OUTPUT: "Left out, as imagebuild wrote them: {}",
}


@dataclass(frozen=True)
class LocalFiles:
    """The files beside a matrix. Each folder is read once, however many cells name it."""

    folder: Path
    own: Sequence[str] = ()  # the matrix and its lock, which are no part of a project
    _selections: dict[str, Selection] = field(default_factory=dict)
    _projects: dict[str, dict[str, CopiedFile]] = field(default_factory=dict)

    @cached_property
    def git(self) -> GitFiles:
        """Git's view of the matrix's folder."""
        return GitFiles(self.folder.resolve())

    def select(self, source: str) -> Selection:
        """Return what a path stands for. It is never ignored itself, since the matrix names it."""
        if source not in self._selections:
            root = path_inside(self.folder, source)
            found = select_files(root, self.git) if root.is_dir() else Selection({"": root})
            if not found.files and found.left_out:
                raise InputError(
                    f"Nothing of the folder {source} may go in an image. "
                    + "; ".join(self._notes(found, ())),
                    "Name each file that you want under `files`.",
                )
            if not found.files:
                raise InputError(f"The folder {source} is empty.", "Remove it from the matrix.")
            self._selections[source] = found
        return self._selections[source]

    def notes_on(self, sources: Sequence[str]) -> tuple[str, ...]:
        """Return notes on what was left out of some paths, unless another of them names it."""
        named = {path_inside(self.folder, source) for source in sources}
        named |= {self.git.top / name for name in self.own}
        notes = []
        for source in sources:
            notes.extend(self._notes(self.select(source), named))
        return tuple(notes)

    def project(self, source: str) -> dict[str, CopiedFile]:
        """Return a project's files by their path from the matrix's folder. Links stay links."""
        if source not in self._projects:
            files = {}
            for inside, path in self.select(source).files.items():
                name = posixpath.normpath(f"{source}/{inside}")
                if name not in self.own:
                    files[name] = copied(path)
            self._projects[source] = files
        return self._projects[source]

    def empty_folders(self, source: str) -> tuple[str, ...]:
        """Return a project's empty folders by their path from the matrix's folder."""
        names = self.select(source).empty_folders
        return tuple(posixpath.normpath(f"{source}/{name}") for name in names)

    def followed(self, source: str) -> dict[str, Path]:
        """Return the files of a path, with each link replaced by the file that it leads to."""
        files = dict(self.select(source).files)
        chosen = set(files.values())
        for name, path in files.items():
            if not path.is_symlink():
                continue
            if path.is_dir():
                raise InputError(f"{path} is a link to a folder.", "Put the folder itself there.")
            files[name] = path_inside(self.folder, path)
            if files[name] not in chosen and self._is_kept_from(files[name], path):
                raise InputError(
                    f"{path} is a link to {files[name]}, which is ignored or holds credentials.",
                    "Ignore the link too. To put the file in the image, name it under `files`.",
                )
        return files

    def dockerignore(self, source: str, rendered: str) -> str:
        """Return an ignore file that leaves a plain build just the project and `rendered`."""
        found = self.select(source)
        top = self.git.top
        patterns = project_ignore.project_patterns(path_inside(top, source), found, self.git)
        names = project_ignore.names_to_leave_out(patterns, found, top)
        earlier = top / rendered / PROJECT_IGNORE_FILE
        if earlier.is_file():
            text = earlier.read_text(encoding="utf-8", errors="replace")
            names |= project_ignore.previously_ignored_names(text, found, top)
        return project_ignore.ignore_file(patterns, names, self.own, rendered)

    def _is_kept_from(self, target: Path, link: Path) -> bool:
        """Return True if a rule leaves out a link's target, and not the link as well."""
        top = self.git.top
        if is_credential(target, top) or (self.git.ignores(target) and not self.git.ignores(link)):
            return True
        names = [str(path.relative_to(top)) for path in (target, link)]
        return self._docker.ignores(names[0]) and not self._docker.ignores(names[1])

    @cached_property
    def _docker(self) -> DockerIgnore:
        return DockerIgnore.read(self.git.top / DOCKERIGNORE)

    def _notes(self, found: Selection, named: Collection[Path]) -> list[str]:
        notes = []
        for reason, note in _NOTES.items():
            paths = [p for p, why in found.left_out.items() if why is reason and p not in named]
            listed = ", ".join(map(self._shown, paths[:_MOST_SHOWN]))
            if len(paths) > _MOST_SHOWN:
                listed += f" and {len(paths) - _MOST_SHOWN} more"
            if listed:
                notes.append(note.format(listed))
        return notes

    def _shown(self, path: Path) -> str:
        name = str(path.relative_to(self.git.top))
        if path.is_dir():
            return f"{name}/"
        return name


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
