"""What it takes to run a command over an image. An engine can do it, and so can bubblewrap."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from imagebuild.model.errors import DiskError
from imagebuild.oci.image import Image, ImageInfo, StoredLayer

OnLine = Callable[[str], None]


@dataclass(frozen=True)
class Command:
    """A program to run in place of an image's entry point, and all that it is given.

    It never gets the host's variables, files or IPC, and the host's name for it is `localhost`.
    """

    arguments: tuple[str, ...]
    environment: Mapping[str, str] = field(default_factory=dict)  # over the image's own
    user: str | None = None  # as Docker's --user has it. None: the image's own
    network: bool = False
    # Folders in the image, to the host's folders whose files they show. No layer keeps them.
    mounts: Mapping[str, Path] = field(default_factory=dict)
    read_only: bool = False  # whether the root is. /tmp is then an empty, writable folder
    seconds: float | None = None  # its time limit
    shm_size: int | None = None
    ulimits: Mapping[str, int] = field(default_factory=dict)  # memlock and stack. -1: unlimited
    gpu_ids: tuple[str, ...] | None = None  # None: no GPU. Empty: all
    # Whether its input stays open until this process ends, so that it can tell if we are killed.
    # Otherwise its input is empty.
    holds_input: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a command ended, and what it printed, unless that went to a function line by line."""

    status: int
    stdout: str = ""
    stderr: str = ""
    timed_out: bool = False


@dataclass(frozen=True)
class Abilities:
    """What a sandbox lets a command have."""

    memlock: int  # the highest limit in bytes, or UNLIMITED
    why_one_user: str = ""  # set if a command can run only as root, and says why
    why_no_gpu: str = ""  # set if it can give no GPU, and says why


class NotStartedError(Exception):
    """The sandbox would not start the command."""


class NoSuchProgramError(NotStartedError):
    """The image does not have the command's program."""


class Intake(Protocol):
    """Takes a layer's plain tar while that is being made, so that no wheel is inflated twice."""

    def write(self, chunk: bytes) -> None:
        """Take the next bytes of the tar."""

    def finish(self, layer: StoredLayer) -> None:
        """Keep what was written, as the form of this layer that the sandbox takes soonest."""


class Sandbox(Protocol):
    """Runs commands over images. Threads may share it.

    It is a context manager. When its block ends, the images that it loaded may go.
    """

    @property
    def name(self) -> str:
        """What a report calls it: docker, podman or bubblewrap."""

    @property
    def identity(self) -> str:
        """A text that differs between sandboxes in which one image might behave differently."""

    @property
    def mixes_layers(self) -> bool:
        """Whether any layers make an image at no cost. An engine unpacks each chain anew."""

    def __enter__(self) -> "Sandbox": ...

    def __exit__(self, *error: object) -> None: ...

    def intake(self) -> AbstractContextManager[Intake]:
        """Return an intake for one layer. Unless it is finished, its block leaves nothing."""

    def prepare(self, image: Image) -> None:
        """Start to get an image's layers ready, without waiting. A later one will rest on them."""

    def load(self, image: Image) -> ImageInfo:
        """Get an image of the store ready to run."""

    def abilities(self, image: ImageInfo) -> Abilities:
        """Find out what a command gets here, perhaps by trials in this image."""

    def full_disk(self) -> DiskError:
        """Make the error that names the disk on which commands write."""

    def run(self, image: ImageInfo, command: Command) -> Outcome:
        """Run a command to its end or its time limit, and drop what it changed.

        The image is one that was loaded, or one of the local images that go with this sandbox.
        Raises NotStartedError.
        """

    def run_keeping(
        self, image: ImageInfo, command: Command, folder: str, changes: Path, on_line: OnLine
    ) -> Outcome:
        """Run a command and, if it succeeds, write what it changed under `folder` to a tar file.

        Paths in the tar start at the image's root, and come in any order. What the command removed
        is marked by `.wh.NAME` entries, with no opaque folders. Unchanged folders and the places
        of mounts may be there too. Both of the command's outputs go to `on_line`.
        Raises NotStartedError.
        """

    def run_interactively(self, image: ImageInfo, command: Command) -> int:
        """Run a command on this process's terminal or standard streams, and return its status."""
