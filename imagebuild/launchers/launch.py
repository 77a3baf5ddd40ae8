"""How to start an image, described once for every runtime."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from imagebuild.model.errors import InputError
from imagebuild.model.needs import RunDefaults, RuntimeNeeds
from imagebuild.model.service import Service
from imagebuild.model.sizes import flag_size
from imagebuild.site.tool_settings import CA_VARIABLES

WORKSPACE = "/workspace"  # where the current folder appears
END_OF_RECORD = "end-of-record"  # the last line of what is kept of an image, unless that is damaged
SNAP_FOLDERS = ("/home", "/root", "/media", "/mnt", "/run/media")  # all that Docker's snap can see
HOME = "/tmp"  # the one folder that every image lets any uid write in
CACHE = f"{HOME}/.cache"
CA_BUNDLE = "/etc/imagebuild/ca.pem"
CA_NAMES = (*CA_VARIABLES, "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS")
# Prints an image's accounts and the certificates that it trusts. Only the former have colons.
READ_IMAGE = (
    "cat /etc/passwd $SSL_CERT_FILE $REQUESTS_CA_BUNDLE /etc/ssl/certs/ca-certificates.crt"
    " /etc/pki/tls/certs/ca-bundle.crt 2>/dev/null; true"
)
# Apptainer passes the host's variables in. These name its Python and its compilers.
HOST_ONLY_VARIABLES = (
    *("PYTHONHOME", "PYTHONPATH"),
    *("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "CPATH", "LIBRARY_PATH"),
)
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_MOUNT = re.compile(r"(?P<source>.+?)(?::(?P<target>/.*?))?(?::(?P<mode>ro|rw))?", re.DOTALL)
# What Docker and Podman take after the target. Left there, it would be part of the path.
_MOUNT_OPTIONS = re.compile(
    r":((ro|rw|readonly|z|u|o|cached|delegated|consistent|r?(shared|slave|private))(,|$))+$",
    re.IGNORECASE,
)
_VOLUME_NAME = re.compile(r"[A-Za-z0-9][\w.-]+", re.ASCII)
_IMAGE_FILES = (".sif", ".sqsh")


@dataclass(frozen=True)
class Mount:
    """A file, a folder or a named volume that appears in the container."""

    source: str  # in a rendered launcher, a path may start with ./ or ~/
    target: str
    read_only: bool = False
    is_volume: bool = False

    def __post_init__(self) -> None:
        if not self.target.startswith("/"):
            raise InputError(
                f"A mount's place in the container must be an absolute path, not {self.target!r}.",
                "Write SOURCE:/TARGET, such as ./data:/data.",
            )

    @property
    def option(self) -> str:
        """The value of `--mount`, which Docker, Podman and Apptainer all read as a CSV record."""
        kind = "volume" if self.is_volume else "bind"
        return f"type={kind},{_csv_field(f'source={self.source}')},{self.placement}"

    @property
    def placement(self) -> str:
        """The fields of that record that follow the source."""
        destination = _csv_field(f"destination={self.target}")
        if self.read_only:
            return destination + ",ro"
        return destination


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
    ports: tuple[str, ...] = ()  # to publish, as `--publish` takes them
    passed: tuple[str, ...] = ()  # the variables that keep the caller's values
    inputs: str = ""  # how the label of an up-to-date image's inputs starts, if that is known
    matrix_folder: str = ""  # where its SIF may lie. In a rendered launcher it is "."
    is_third_party: bool = False  # then it does not get the cache that holds the user's tokens
    has_own_name: bool = False  # the user chose `name`
    needs_zstd: bool = False  # to be pulled

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise InputError(
                f"{self.name!r} cannot name a launcher.", "Use letters, digits, '.', '_' and '-'."
            )
        if not self.image or self.image.startswith("-"):
            raise InputError(f"{self.image!r} is not an image.", "Name an id or a reference.")
        for name in (*dict(self.variables), *self.passed):
            if not _VARIABLE.fullmatch(name):
                raise InputError(f"{name!r} cannot name a variable.", "Write NAME=VALUE.")

    def with_defaults(self, defaults: RunDefaults, folder: Path | None) -> "Launch":
        """Add what a matrix in `folder` gives each start. With None, its paths stay relative."""
        pairs = (each.partition("=") for each in defaults.environment)
        variables = {name: value for name, equals, value in pairs if equals}
        variables.update(self.variables)
        passed = [name for name in defaults.environment if "=" not in name]
        return replace(
            self,
            matrix_folder=str(folder.absolute()) if folder else ".",
            mounts=last_mounts(*matrix_mounts(defaults, folder), *self.mounts),
            ports=(*map(parse_port, defaults.ports), *self.ports),
            variables=tuple(variables.items()),
            passed=(*passed, *self.passed),
        )

    @property
    def host_mounts(self) -> tuple[Mount, ...]:
        """The mounts that a cluster can make: those of absolute paths."""
        return tuple(mount for mount in self.mounts if mount.source.startswith("/"))

    @property
    def scheduled_gpus(self) -> int:
        """The number of GPUs to ask a scheduler for, on each node."""
        if self.needs.gpus == "none":
            return 0
        return self.gpu_count or 1

    @property
    def is_server(self) -> bool:
        """Whether the image is started as the service that it describes."""
        return self.service.is_server

    @property
    def gpu_choice(self) -> str:
        """The GPUs to use on a single host: `auto`, `all`, `none`, or indexes such as `0,1`."""
        if self.needs.gpus != "none" and self.gpu_count:
            return ",".join(map(str, range(self.gpu_count)))
        if self.needs.gpus == "required":
            return "all"
        return self.needs.gpus


def parse_mount(text: str, folder: Path | None = Path()) -> Mount:
    """Parse `SOURCE` or `SOURCE:/TARGET`, with an optional `:ro`. A lone source keeps its path.

    A relative source starts in `folder`, or stays relative if that is None. A bare name is that of
    a volume, unless the folder has such a file.
    """
    match = _MOUNT.fullmatch(text)
    if match is None or (not match["target"] and ":" in match["source"]):
        raise InputError(f"{text!r} is not a mount.", "Write SOURCE:/TARGET, such as ./data:/data.")
    if options := _MOUNT_OPTIONS.search(match["target"] or ""):
        raise InputError(
            f"A mount takes :ro or :rw, not {options[0]}.", "Write SOURCE:/TARGET[:ro]."
        )
    source = match["source"]
    target = match["target"]
    read_only = match["mode"] == "ro"
    if target and _VOLUME_NAME.fullmatch(source) and not (folder and (folder / source).exists()):
        return Mount(source, target, read_only, is_volume=True)
    if folder is None:
        is_anchored = source.startswith(("/", "./", "~/"))
        return Mount(source if is_anchored else f"./{source}", target or source, read_only)
    # Kubernetes refuses a path with `..` in it, and Path.resolve would follow links.
    source = os.path.abspath(folder / os.path.expanduser(source))  # noqa: PTH100, PTH111
    return Mount(source, target or source, read_only)


def matrix_mounts(defaults: RunDefaults, folder: Path | None) -> list[Mount]:
    """Return a matrix's mounts. As in Compose, a bare name there always means a volume."""
    typed = ((text, parse_mount(text, None)) for text in defaults.volumes)
    mounts = []
    for text, mount in typed:
        mounts.append(mount if mount.is_volume else parse_mount(text, folder))
    return mounts


def parse_port(text: str) -> str:
    """Complete a port mapping. A lone number is published on loopback only, for safety."""
    if text.isdecimal():
        return f"127.0.0.1:{text}:{text}"
    return text


def last_mounts(*mounts: Mount) -> tuple[Mount, ...]:
    """Return the last of the mounts for each target."""
    return tuple({mount.target.rstrip("/"): mount for mount in mounts}.values())


def parents_in_home(mounts: Iterable[Mount]) -> list[str]:
    """List the folders in HOME that an engine would make for these mounts, for root alone."""
    targets = {PurePosixPath(mount.target) for mount in mounts}
    parents = set()
    for target in targets:
        for parent in target.parents:
            if PurePosixPath(HOME) in parent.parents and not targets & {parent, *parent.parents}:
                parents.add(str(parent))
    return sorted(parents)


def is_image_file(image: str) -> bool:
    """Return True if the image is a SIF or squashfs file, and not a reference."""
    return image.endswith(_IMAGE_FILES)


def memory_flags(needs: RuntimeNeeds) -> list[str]:
    """Return the flags for shared memory, locked memory and the stack."""
    shared = ["--ipc", "host"] if needs.ipc == "host" else ["--shm-size", flag_size(needs.shm_size)]
    return [*shared, "--ulimit", f"memlock={needs.memlock}", "--ulimit", f"stack={needs.stack}"]


def apptainer_source(image: str) -> str:
    """Return the image as Apptainer names it: a file's path, or a `docker://` reference."""
    if is_image_file(image):
        return image
    return f"docker://{image}"


def repository_of(image: str) -> str:
    """Return a reference without its tag and its digest."""
    return re.sub(r":[^/:]*$", "", image.partition("@")[0])


def cache_suffix(image: str) -> str:
    """Return the end of the name of a third-party repository's cache. `run.sh` makes the same."""
    return "@" + repository_of(image).replace("/", "+").replace(":", "~")


def sif_link_name(reference: str) -> str:
    """Return the name of the link, in the cache's `sifs`, to an image's last exported SIF."""
    return hashlib.sha256(reference.encode(errors="replace")).hexdigest()[:32] + ".sif"


def apptainer_flags(launch: Launch) -> list[str]:
    """Return Apptainer's flags. `--no-eval` stops a shell from expanding the user's text again."""
    gpus = [] if launch.needs.gpus == "none" else ["--nv"]
    mounts = []
    for mount in launch.host_mounts:
        mounts += ["--mount", mount.option]
    return ["--no-eval", *gpus, *mounts]


def _csv_field(text: str) -> str:
    if re.search(r'[",\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text
