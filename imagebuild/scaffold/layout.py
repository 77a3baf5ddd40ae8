"""Maps the paths in a Dockerfile's or a README's commands to the repository's own."""

import posixpath
from dataclasses import dataclass, field, replace
from typing import Self

from imagebuild.scaffold.repository import Repository


@dataclass
class Layout:
    """Where the commands so far have put the repository's files, and their present folder."""

    repository: Repository
    folder: str = "/"
    # Each absolute path has a path of the repository, or None for something from elsewhere.
    places: dict[str, str | None] = field(default_factory=dict)

    def copy(self) -> Self:
        """Return a layout whose changes leave this one as it is."""
        return replace(self, places=dict(self.places))

    def absolute(self, path: str) -> str:
        """Return a path as it is reached from the present folder."""
        if path.startswith("~"):
            path = f"/root{path[1:]}"
        return "/" + posixpath.normpath(posixpath.join(self.folder, path)).lstrip("/")

    def enter(self, path: str) -> None:
        """Change the present folder."""
        self.folder = self.absolute(path)

    def put(self, path: str, source: str | None) -> None:
        """Record that a path holds a file or a folder of the repository, or something else."""
        self.places[self.absolute(path)] = source

    def find(self, path: str) -> str | None:
        """Return the repository's file or folder that is at a path, or None."""
        wanted = self.absolute(path)
        for place in sorted(self.places, key=len, reverse=True):
            if is_within(wanted, place):
                source = self.places[place]
                if source is None:
                    return None
                found = posixpath.normpath(f"{source}/{posixpath.relpath(wanted, place)}")
                if self.repository.has(found) or self.repository.has_folder(found):
                    return found
        # Files that were copied one by one, under their own names, stand for their folder.
        for place, source in self.places.items():
            if source and place == posixpath.join(wanted, source):
                return "."
        return None


def is_within(path: str, folder: str) -> bool:
    """Return True if an absolute path is a folder, or lies in it."""
    return f"{path}/".startswith(folder.rstrip("/") + "/")
