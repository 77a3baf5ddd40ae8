"""The steps of a recipe. The assembler carries them out, and the Dockerfile says the same.

A path that does not start with a slash is one in the recipe's build context. A field that is not
compared is only a remark, and is in no hash.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Final, NamedTuple

from imagebuild.model.cell import Pairs
from imagebuild.model.downloads import LockedDownload
from imagebuild.model.locked import LockedFile
from imagebuild.model.service import HealthCheck

SCRIPT_FOLDER: Final = "/imagebuild"  # where a command finds our scripts
SOURCE_FOLDER: Final = "/source"  # where a package is compiled
OUTPUT_FOLDER: Final = "/layer"  # where a command leaves files for another image's root


class LayerKind(StrEnum):
    """What a layer's files are, which decides how and where they are installed."""

    NVIDIA = "nvidia"  # wheels unpacked in layout.NVIDIA_TARGET; their scripts are left out
    PYTHON = "python"  # conda packages installed in layout.PYTHON_PREFIX
    PACKAGES = "packages"  # wheels installed for that Python
    NVCC = "nvcc"  # conda packages installed in layout.NVCC_PREFIX
    DRIVER = "driver"  # a conda package installed in layout.FORWARD_PREFIX, with its licence
    TOOLS = "tools"  # wheels that only a package's build needs, in layout.TOOLS_PREFIX


@dataclass(frozen=True)
class Layer:
    """A tree of files that depends on nothing but these downloads and the Python."""

    name: str
    kind: LayerKind
    files: tuple[LockedFile, ...]


@dataclass(frozen=True)
class InstallStack:
    """Install NVIDIA's libraries, Python and the wheels, and compile their bytecode."""

    layers: tuple[Layer, ...]
    remark: str = field(default="", compare=False)


@dataclass(frozen=True)
class InstallLayer:
    """Install one more tree of locked files."""

    layer: Layer


@dataclass(frozen=True)
class InstallSystemPackages:
    """Install packages with apt or dnf. They need nothing of the stack."""

    installer: str  # our script
    names: tuple[str, ...]
    for_wheels: tuple[str, ...] = ()  # the wheels that need them, if that is why
    remark: str = field(default="", compare=False)


class AddedFile(NamedTuple):
    """A file that imagebuild writes into the image."""

    source: str
    destination: str
    mode: int


@dataclass(frozen=True)
class AddFiles:
    """Add our own files, and the scripts of add-ons."""

    added: tuple[AddedFile, ...]


@dataclass(frozen=True)
class CopyFiles:
    """Copy the user's files and folders, each from a source to a destination."""

    copies: Pairs
    names: tuple[str, ...] = ()  # of the sources, which a file keeps if it goes into a folder


@dataclass(frozen=True)
class AddDownload:
    """Add a pinned file from an address, or files of a repository on Hugging Face's hub."""

    stage: str = field(compare=False)  # of the Dockerfile
    download: LockedDownload
    destination: str  # a folder for a repository's files
    name: str = ""  # of a file from an address, which it keeps if it goes into a folder
    prefix: str = ""  # before the path of each of a repository's files
    refs: tuple[str, ...] = ()  # further files in the destination, which hold the commit
    mode: int = 0o644


@dataclass(frozen=True)
class CopyFromImage:
    """Copy a file, or the contents of a folder, from another image."""

    stage: str = field(compare=False)  # of the Dockerfile
    image: str  # with its digest
    source: str
    destination: str


@dataclass(frozen=True)
class CopyProject:
    """Copy the project's files."""

    path: str  # from the matrix's folder
    destination: str


@dataclass(frozen=True)
class CheckOut:
    """Put a commit of a remote Git repository, with its submodules, in SOURCE_FOLDER."""

    package: str
    repository: str
    commit: str


@dataclass(frozen=True)
class RunCommand:
    """Run a command, and keep what it changes."""

    title: str = field(compare=False)
    arguments: tuple[str, ...]
    scripts: tuple[str, ...] = ()  # those of ours that it needs in SCRIPT_FOLDER
    # A user's command has the network and the site's secrets. Ours have neither, and so give
    # the same result each time.
    is_users: bool = False
    user: str = ""  # who runs it, if not root
    secrets: tuple[str, ...] = ()  # the caller's variables that it finds in /run/secrets


@dataclass(frozen=True)
class GiveGitTags:
    """Set a variable of the build to the Git tags from which a package takes its version."""

    variable: str
    # They count in the project's hash, so that a new tag changes no Dockerfile.
    tags: tuple[str, ...] = field(compare=False)


@dataclass(frozen=True)
class CompilePackage:
    """Compile a package in an image of its own, and install it in this one."""

    package: str
    prepared: tuple["Step", ...]  # the steps that its image shares with this one
    setup: tuple["Step", ...]  # the further ones: compilers, variables and its source
    archive: LockedFile | None  # its source, unless `setup` brings that
    subdirectory: str = ""  # in its source
    is_in_project: bool = False
    sees: tuple[str, ...] | None = None  # the image's wheels that its build needs. None: all
    secrets: tuple[str, ...] = ()


@dataclass(frozen=True)
class LinkBuiltFiles:
    """Give the project's folder links to the files that compiling it made."""

    package: str
    site_packages: str
    destination: str


@dataclass(frozen=True)
class SetVariables:
    """Set environment variables."""

    variables: Pairs
    only_for_build: bool = False  # if so, the image does not keep them
    remark: str = field(default="", compare=False)


@dataclass(frozen=True)
class ExtendPath:
    """Add folders at the start and the end of PATH, or of another such list."""

    before: tuple[str, ...]
    after: tuple[str, ...] = ()
    variable: str = ""  # if it is not PATH
    remark: str = field(default="", compare=False)


@dataclass(frozen=True)
class SetWorkingFolder:
    """Set the folder in which commands start, and create it if it is missing."""

    folder: str


@dataclass(frozen=True)
class Configure:
    """Set how the image starts. What is empty stays, but an entry point drops the command."""

    user: str = ""
    entrypoint: tuple[str, ...] = ()
    ports: tuple[str, ...] = ()
    healthcheck: HealthCheck | None = None
    command: tuple[str, ...] = ()
    for_later_builds: Pairs = ()  # variables of any Dockerfile that starts from this image


Step = (
    InstallStack
    | InstallLayer
    | InstallSystemPackages
    | AddFiles
    | CopyFiles
    | AddDownload
    | CopyFromImage
    | CopyProject
    | CheckOut
    | RunCommand
    | GiveGitTags
    | CompilePackage
    | LinkBuiltFiles
    | SetVariables
    | ExtendPath
    | SetWorkingFolder
    | Configure
)
