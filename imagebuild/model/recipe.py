"""A locked cell, ready to build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from imagebuild.model.cell import Cell
from imagebuild.model.claims import Claims
from imagebuild.model.locked import LockedImage
from imagebuild.model.steps import Layer, Step

RENDERED: Final = "dockerfiles"  # the folder beside the matrix that `render` writes
PROJECT_IGNORE_FILE: Final = "Dockerfile.dockerignore"
RENDERED_LISTING: Final = ".rendered.json"  # in the folder of each image there


@dataclass(frozen=True)
class ContextFile:
    """The contents and mode of a file that imagebuild generates or copies."""

    data: bytes
    executable: bool = False


@dataclass(frozen=True)
class CopiedFile:
    """A user's file in a build context. It stays on disk until it is copied."""

    path: Path
    mode: int  # without what lets others write, which only says what the umask was
    sha256: str  # of its contents, or of a link's target
    is_link: bool = False
    size: int = 0

    @property
    def executable(self) -> bool:
        """Whether its owner may run it."""
        return bool(self.mode & 0o100)

    @property
    def data(self) -> bytes:
        """Its whole contents."""
        return self.path.read_bytes()


ContextFiles = Mapping[str, ContextFile | CopiedFile]  # by relative path


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build one image: its steps, their files and its claims."""

    cell: Cell
    locked: LockedImage
    base: str  # with its digest, where the lock has one
    layers: tuple[Layer, ...]  # of the stack, lowest first
    claims: Claims
    context: ContextFiles  # the Dockerfile and all that it reads, apart from the project
    system_hash: str  # equal among recipes with the same `system` part
    project: ContextFiles = field(default_factory=dict)  # by path from the matrix's folder
    notes: tuple[str, ...] = ()  # on the files that ignore files keep out
    template_arguments: tuple[str, ...] = ()  # the build arguments of the user's templates
    steps: tuple[Step, ...] = ()
    rendered_as: str = ""  # its folder in `dockerfiles/`, if that is not its id
    empty_folders: tuple[str, ...] = ()  # of the project, by path from the matrix's folder
    git_tags: Mapping[str, str] = field(default_factory=dict)  # by the build argument of each list

    @property
    def home(self) -> str:
        """The path from the build context to the Dockerfile's folder, with its last slash."""
        return home_of(self.cell, self.rendered_as)

    @property
    def id(self) -> str:
        """The image's id."""
        return self.cell.id

    @property
    def hash(self) -> str:
        """The hash of its steps and their files. An image whose label holds it is up to date."""
        return self.claims.recipe


def home_of(cell: Cell, rendered_as: str = "") -> str:
    """Return the path from a cell's build context to its Dockerfile's folder, with a last slash."""
    if cell.project:
        return f"{RENDERED}/{rendered_as or cell.id}/"
    return ""


def wheel_hashes(recipes: Iterable[Recipe]) -> set[str]:
    """Return the hashes of all the wheels of some recipes."""
    hashes = set()
    for recipe in recipes:
        for file in recipe.locked.wheels:
            hashes.add(file.sha256)
    return hashes
