"""What a user or an add-on puts in an image beside the GPU stack."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class SourcePackage:
    """A package compiled in a builder stage. It comes from `git`, from `path`, or from an index."""

    name: str
    specifier: str = ""  # "==1.2", for an index
    git: str | None = None
    commit: str | None = None  # all 40 digits
    path: str | None = None  # a folder, relative to the matrix file
    cuda: bool = True  # whether its builder stage needs nvcc
    env: Pairs = ()  # set while it compiles
    imports: tuple[str, ...] = ()  # modules that verification imports; default: its extensions

    @property
    def remote_git(self) -> bool:
        """Whether it comes from a Git repository on another machine."""
        return self.git is not None and not self.git.startswith("file:")


@dataclass(frozen=True)
class FileCopy:
    """A file or a folder to copy into the image."""

    source: str  # a file or a folder, relative to the matrix file
    destination: str  # absolute, in the image


@dataclass(frozen=True)
class Content:
    """Packages, variables, files and commands to add to an image."""

    apt: tuple[str, ...] = ()  # system packages, whatever the base's package manager is
    pip: tuple[str, ...] = ()  # requirements by name, those of a requirements file included
    sources: tuple[SourcePackage, ...] = ()
    env: Pairs = ()
    files: tuple[FileCopy, ...] = ()
    steps: tuple[str, ...] = ()  # shell commands
    templates: tuple[str, ...] = ()  # Jinja files that override blocks, relative to the matrix file
    tests: tuple[str, ...] = ()  # shell commands that verification runs

    def __add__(self, later: "Content") -> "Content":
        """Join both in order, without repeats. A variable that both set takes the later value."""
        merged: dict[str, Any] = {
            each.name: tuple(dict.fromkeys(getattr(self, each.name) + getattr(later, each.name)))
            for each in fields(self)
        }
        merged["env"] = tuple(dict(self.env + later.env).items())
        merged["steps"] = self.steps + later.steps  # running a step twice may be meant
        return Content(**merged)


@dataclass(frozen=True)
class Addon:
    """A named set of content, with what it requires and a command that proves that it works."""

    name: str
    check: str  # a shell command, run as an arbitrary user with only /tmp to write in
    content: Content = Content()
    # By package manager: apt or dnf.
    system_packages: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    frameworks: tuple[str, ...] = ()  # empty: any
    keeps_nvcc: bool = False  # nvcc is in the final image, not only in a builder stage
    exact_cuda: bool = False  # nvcc's minor must be the one that compiled the framework
    scripts: Pairs = ()  # the name and the text of each program for `layout.SCRIPTS`
    entrypoint: str = ""  # shell text that the entry point runs before the command
