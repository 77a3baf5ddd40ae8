"""What a lock pins. It holds no address but those that the user wrote."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final

from imagebuild.model.cell import Pairs, SourcePackage
from imagebuild.model.downloads import LockedDownload, Origin
from imagebuild.model.finding import Finding
from imagebuild.model.origins import PYPI
from imagebuild.model.own_base import OwnBase
from imagebuild.model.stack import Stack as Stack  # the API names it here

LOCK_FORMAT: Final = 2
PROJECT: Final = ""  # the user's own code, where a package's name is expected


@dataclass(frozen=True)
class LockedFile:
    """A wheel, a source archive or a conda package."""

    name: str  # normalised: nvidia-cudnn-cu12
    version: str
    filename: str  # a conda package's starts with its subdir: linux-64/python-3.12.15-….conda
    sha256: str
    size: int
    source: str = PYPI  # or CONDA_FORGE, or a vendor's index such as pytorch-cu126
    address: str = ""  # of an index that the user named or, where the source is DIRECT, of the file


@dataclass(frozen=True)
class LockedSource:
    """A package to compile. What it needs at run time is among the image's wheels."""

    package: SourcePackage
    version: str
    archive: LockedFile | None  # when it comes from an index
    build_wheels: tuple[LockedFile, ...]  # added to the image's wheels in its builder stage
    # The names of the image's own wheels that its build needs to see. None means all of them.
    sees: tuple[str, ...] | None = None


@dataclass(frozen=True, order=True)
class SystemLibrary:
    """A shared library that a wheel links to, and the base's package that has it."""

    package: str
    soname: str
    needed_by: str


class NeedKind(StrEnum):
    """What an undeclared need is of."""

    PYTHON = "python"  # a requirement, such as `setuptools<81`
    PROGRAM = "program"
    LIBRARY = "library"  # one that is opened by its name, or that a compiled package links to
    BUILD = "build"  # a program or a header, only while the package is compiled


@dataclass(frozen=True, order=True)
class UndeclaredNeed:
    """Something that a package needs, and that its metadata does not state."""

    needed_by: str  # a package, or PROJECT
    kind: NeedKind
    name: str  # the requirement, the program, the soname or the header
    package: str  # the Python or system package that has it. Empty if it could not be met

    @property
    def sentence(self) -> str:
        """Who needs what, as `why` and the Dockerfile say it."""
        who = self.needed_by or "The project's code"
        match self.kind:
            case NeedKind.PYTHON:
                return f"{who} needs {self.name} without saying so."
            case NeedKind.PROGRAM:
                return f"{who} runs the program {self.name}."
            case NeedKind.LIBRARY:
                return f"{who} loads {self.name}."
            case NeedKind.BUILD:
                return f"{who} needs {self.name} while it is compiled."


@dataclass(frozen=True)
class LockedImage:
    """Every file that goes into one image, pinned by hash."""

    id: str
    stack: Stack
    base_digest: str | None  # from `Lock.bases`, since only the matrix names the base
    python: tuple[LockedFile, ...]  # conda packages
    wheels: tuple[LockedFile, ...]
    clients: tuple[LockedFile, ...]  # uv and py-rattler, for the Dockerfile's fetch stage
    overrides: tuple[str, ...] = ()  # packages locked outside the range that another declares
    compiler: tuple[LockedFile, ...] = ()  # conda packages of nvcc
    sources: tuple[LockedSource, ...] = ()
    system_libraries: tuple[SystemLibrary, ...] = ()
    # Packages that something requires and the image lacks, each with the one in its place, if any.
    left_out: Pairs = ()
    excused: tuple[str, ...] = ()  # packages that do not fit, and that another one insists on
    needs: tuple[UndeclaredNeed, ...] = ()
    downloads: tuple[LockedDownload, ...] = ()  # from `Lock.downloads`, as the matrix names them
    own_base: OwnBase | None = None  # if it has one, its files are only those that it adds
    forward_driver: tuple[LockedFile, ...] = ()  # the conda package of the stack's, if it has one

    @property
    def base_packages(self) -> Mapping[str, str]:
        """The versions of the Python packages that its base has."""
        return self.own_base.packages if self.own_base else {}

    @property
    def system_needs(self) -> tuple[UndeclaredNeed, ...]:
        """The programs and libraries that the image gets as system packages."""
        kinds = (NeedKind.PROGRAM, NeedKind.LIBRARY)
        return tuple(need for need in self.needs if need.kind in kinds and need.package)

    @property
    def system_packages(self) -> tuple[str, ...]:
        """The system packages that the image gets for its Python packages."""
        names = {library.package for library in self.system_libraries}
        return tuple(sorted(names | {need.package for need in self.system_needs}))

    def build_needs(self, name: str) -> tuple[UndeclaredNeed, ...]:
        """Return what a source package's builder stage gets as system packages."""
        own = (need for need in self.needs if need.needed_by == name and need.package)
        return tuple(need for need in own if need.kind is NeedKind.BUILD)


@dataclass(frozen=True)
class Inputs:
    """Checksums of what a cell was resolved from. Equal parts are resolved once and shared."""

    python: str
    compiler: str
    packages: str
    format: int = LOCK_FORMAT  # of the lock in which the cell was resolved


@dataclass(frozen=True)
class Lock:
    """The contents of a lock file."""

    images: Mapping[str, LockedImage] = field(default_factory=dict)  # by id
    # Cells that are newer than the compatibility data, and that their own wheels refused.
    dropped: Mapping[str, tuple[Finding, ...]] = field(default_factory=dict)
    inputs: Mapping[str, Inputs] = field(default_factory=dict)  # of the images and the dropped
    bases: Mapping[str, str] = field(default_factory=dict)  # name to digest, where one is known
    downloads: Mapping[Origin, LockedDownload] = field(default_factory=dict)
    own_bases: Mapping[str, OwnBase] = field(default_factory=dict)  # by their keys
