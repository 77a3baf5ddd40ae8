"""How to start an image, described once for every runtime."""

import re
from dataclasses import dataclass

from imagebuild.model.cell import Service
from imagebuild.model.errors import InputError
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import flag_size

WORKSPACE = "/workspace"  # where the current folder appears
HOME = "/tmp"  # the one folder that every image lets any uid write in
# Apptainer passes the host's variables in. These name its Python and its compilers.
HOST_ONLY_VARIABLES = (
    *("PYTHONHOME", "PYTHONPATH"),
    *("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "CPATH", "LIBRARY_PATH"),
)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_IMAGE_FILES = (".sif", ".sqsh")


@dataclass(frozen=True)
class Mount:
    """A file or a folder of the host that appears in the container."""

    source: str
    target: str
    read_only: bool = False

    def __post_init__(self) -> None:
        if not self.target.startswith("/"):
            raise InputError(
                f"A mount's place in the container must be an absolute path, not {self.target!r}.",
                "Write SOURCE:/TARGET, such as ./data:/data.",
            )

    @property
    def option(self) -> str:
        """The value of `--mount`, which Docker, Podman and Apptainer all read as a CSV record."""
        fields = ["type=bind", f"source={self.source}", f"destination={self.target}"]
        return ",".join([*map(_csv_field, fields), *(["ro"] if self.read_only else [])])


@dataclass(frozen=True)
class Launch:
    """An image to start, with its runtime needs, its command and its mounts."""

    image: str  # a reference, or the path of a SIF or squashfs file
    name: str  # for the job, the service or the module; safe in a path and in a comment
    needs: RuntimeNeeds = RuntimeNeeds()
    command: tuple[str, ...] = ()  # empty: the image's own
    mounts: tuple[Mount, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    gpu_count: int | None = None  # on each node. None: all of a host's, or one from a scheduler
    nodes: int = 1
    torchrun: bool = False
    srun: str = "srun"
    pyxis: bool = False
    extra_commands: tuple[str, ...] = ()  # the framework's programs, which a module wraps too
    service: Service = Service()  # how the image starts by itself

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(
                f"{self.name!r} cannot name a launcher.", "Use letters, digits, '.', '_' and '-'."
            )
        if not self.image or self.image.startswith("-"):
            raise InputError(f"{self.image!r} is not an image.", "Name an id or a reference.")
        for name, _ in self.variables:
            if not _VARIABLE.fullmatch(name):
                raise InputError(f"{name!r} cannot name a variable.", "Write NAME=VALUE.")

    @property
    def scheduled_gpus(self) -> int:
        """The number of GPUs to ask a scheduler for, on each node."""
        return 0 if self.needs.gpus == "none" else self.gpu_count or 1

    @property
    def is_server(self) -> bool:
        """Whether the image is started as the service that it describes."""
        return self.service.is_server

    @property
    def gpu_choice(self) -> str:
        """The GPUs to use on a single host: `auto`, `all`, `none`, or indexes such as `0,1`."""
        if self.needs.gpus != "none" and self.gpu_count:
            return ",".join(map(str, range(self.gpu_count)))
        return "all" if self.needs.gpus == "required" else self.needs.gpus


def is_image_file(image: str) -> bool:
    """Return True if the image is a SIF or squashfs file, and not a reference."""
    return image.endswith(_IMAGE_FILES)


def memory_flags(needs: RuntimeNeeds) -> list[str]:
    """Return the flags for shared memory, locked memory and the stack."""
    shared = ["--ipc", "host"] if needs.ipc == "host" else ["--shm-size", flag_size(needs.shm_size)]
    return [*shared, "--ulimit", f"memlock={needs.memlock}", "--ulimit", f"stack={needs.stack}"]


def apptainer_source(image: str) -> str:
    """Return the image as Apptainer names it: a file's path, or a `docker://` reference."""
    return image if is_image_file(image) else f"docker://{image}"


def apptainer_flags(launch: Launch) -> list[str]:
    """Return Apptainer's flags. `--no-eval` stops a shell from expanding the user's text again."""
    gpus = [] if launch.needs.gpus == "none" else ["--nv"]
    return ["--no-eval", *gpus, *(word for m in launch.mounts for word in ("--mount", m.option))]


def _csv_field(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",\r\n]', text) else text
