"""One command's view of an image: the mounts, variables and user that Docker would give it.

bubblewrap runs twice. The outer one makes us root and gives each tree a short path, since an
overlay's options must fit in 4096 bytes. The inner one mounts the image and starts the command.
"""

import json
import os
import posixpath
import resource
import stat
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, Final

from imagebuild.engine.bubblewrap import switch_user
from imagebuild.engine.bubblewrap.accounts import Account, find_account
from imagebuild.engine.bubblewrap.host_gpus import DRIVER_FOLDER, find_host_gpus, gpu_environment
from imagebuild.engine.bubblewrap.namespaces import as_root, host_python, recording_owners
from imagebuild.engine.bubblewrap.overlay import Changes, Overlay
from imagebuild.engine.sandbox import Command, NoSuchProgramError, NotStartedError
from imagebuild.engine.system_calls import refusing_filter
from imagebuild.model.sizes import MIB
from imagebuild.oci.image import ImageInfo

ONE_USER: Final = "without an engine, only root can run a command as another user"
_SHORT: Final = "/dev/shm"  # a folder that every host has, and whose files nothing here needs
_HOST_NAME: Final = "localhost"
_HOSTS: Final = "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
_DEFAULT_PATH: Final = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DEFAULT_SHM_SIZE: Final = 64 * MIB
_LIMITS: Final = {"memlock": resource.RLIMIT_MEMLOCK, "stack": resource.RLIMIT_STACK}
_READ_ONLY: Final = ("/proc/sys", "/proc/sysrq-trigger", "/proc/fs", "/proc/irq", "/proc/bus")
_HIDDEN: Final = (
    *("/proc/acpi", "/proc/asound", "/proc/kcore", "/proc/keys", "/proc/latency_stats"),
    *("/proc/scsi", "/proc/timer_list", "/sys/firmware", "/sys/devices/virtual/powercap"),
)
# Docker's, less MKNOD: no cgroup limits the devices here.
_CAPABILITIES: Final = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("NET_RAW", "SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)


class _PassedFiles:
    """Files in a folder, which a child process gets as open descriptors."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self.descriptors: list[int] = []

    def add(self, name: str, content: bytes) -> str:
        """Make a file, and return the number of its descriptor."""
        stream = self._stack.enter_context((self._folder / name).open("w+b"))
        stream.write(content)
        stream.flush()
        os.lseek(stream.fileno(), 0, os.SEEK_SET)
        self.descriptors.append(stream.fileno())
        return str(stream.fileno())


class Container:
    """A command over an image's trees, whose changes go to a scratch folder.

    With `keeps_owners`, an ordinary user's command can give files to other users.
    """

    def __init__(
        self,
        image: ImageInfo,
        lower: Overlay,
        command: Command,
        scratch: Path,
        *,
        real_root: bool,
        keeps_owners: bool,
    ) -> None:
        self._image = image
        self._lower = lower
        self._command = command
        self._scratch = scratch
        self._real_root = real_root
        self._account = self._find_account()
        self._link_owners: Path | None = None
        if keeps_owners and not real_root and self._account.is_root:
            self._link_owners = scratch / "link-owners"
        # bubblewrap cannot change the real user, so then the image is entered by `switch_user`.
        # Root never goes that way, since it could leave the chroot.
        self._switches_user = real_root and self._account.uid != 0
        self._root = f"{_SHORT}/root" if self._switches_user else ""
        self._shared: list[Path] = []  # the host's files, each of which gets a short path
        self._mount_points: list[str] = []
        self.namespace: int | None = None  # a descriptor that keeps its mounts until it is closed

    @contextmanager
    def started(self, program: Path, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """Start the command, and kill it when the block ends. `options` are Popen's."""
        with ExitStack() as stack:
            files = _PassedFiles(self._scratch, stack)
            inner = self._inner_command(program, files)
            if self._link_owners:
                inner = recording_owners(self._link_owners, inner)
            reader, writer = os.pipe()
            outer_options = stack.enter_context(os.fdopen(writer, "wb"))
            if self._real_root and {os.getgid(), *os.getgroups(), *self._account.groups} != {0}:
                options.update(group=self._account.gid, extra_groups=self._account.groups)
            try:
                child = subprocess.Popen(
                    [
                        *_with_limits(self._command.ulimits),
                        str(program),
                        "--args",
                        str(reader),
                        *inner,
                    ],
                    cwd="/",
                    env=self._host_environment(),
                    pass_fds=[reader, *files.descriptors],
                    umask=0o022,
                    **options,
                )
            except (OSError, ValueError) as error:
                raise NotStartedError(f"{program} cannot be run: {error}.") from error
            finally:
                os.close(reader)
            stack.enter_context(child)
            stack.callback(child.kill)
            with suppress(BrokenPipeError), outer_options:
                outer_options.write(_joined(self._outer_options()))
            yield child

    def hold_mounts(self) -> None:
        """Keep the command's overlay mounted past its end, if it has started by now.

        Unmounting an overlay first writes out all that is waiting for its disk, which during a
        build is gigabytes of other layers. Nothing need wait for that.
        """
        if self.namespace is None:
            with suppress(OSError, ValueError, LookupError):
                started = json.loads((self._scratch / "status").read_bytes().splitlines()[0])
                self.namespace = os.open(f"/proc/{started['child-pid']}/ns/mnt", os.O_RDONLY)

    def check_started(self, last_error: str) -> None:
        """Raise NotStartedError if what ended was bubblewrap, with this line, and no command."""
        reason = ""
        if b'"exit-code"' not in (self._scratch / "status").read_bytes():
            reason = last_error.removeprefix("bwrap: ") or "bubblewrap could not start the command"
        elif self._switches_user:
            reason = os.fsdecode((self._scratch / "request").read_bytes())
        if not reason:
            return
        name = self._command.arguments[0]
        if reason.startswith(f"execvp {name}: No such file"):
            raise NoSuchProgramError(f"The image has no program `{name}`.")
        raise NotStartedError(reason)

    def changes(self) -> Changes:
        """Return what the command changed, less the files that were made only to be mounted on."""
        upper = Overlay([self._scratch / "upper"])
        for point in sorted(self._mount_points, reverse=True):
            for path in map(str, (point, *PurePosixPath(point).parents)):
                place = upper.find(path)
                if place and self._lower.find(path) is None:
                    with suppress(OSError):  # the command has put something in it
                        if stat.S_ISDIR(place.lstat().st_mode):
                            place.rmdir()
                        elif path == point:
                            place.unlink()
        link_owners = None
        if self._link_owners:
            link_owners = json.loads(self._link_owners.read_bytes())
        return Changes(self._scratch / "upper", self._lower, link_owners)

    def _find_account(self) -> Account:
        user = self._image.user if self._command.user is None else self._command.user
        passwd = self._lower.read_text(self._resolve("/etc/passwd"), MIB)
        account = find_account(
            user, passwd, self._lower.read_text(self._resolve("/etc/group"), MIB)
        )
        # The image's own user is imitated. One that was asked for must be real.
        if self._command.user is not None and not account.is_root and not self._real_root:
            raise NotStartedError(f"It cannot run as `{user}`: {ONE_USER}.")
        return account

    def _host_environment(self) -> dict[str, str]:
        """Return the one variable that the host's Python may need. The command never sees it."""
        needs_python = self._switches_user or self._link_owners
        if needs_python and (path := os.environ.get("LD_LIBRARY_PATH")):
            return {"LD_LIBRARY_PATH": path}
        return {}

    def _environment(self) -> dict[str, str]:
        environment = {"PATH": _DEFAULT_PATH, "HOSTNAME": _HOST_NAME, "HOME": self._account.home}
        environment.update(self._image.environment)
        environment.update(self._command.environment)
        if self._command.gpu_ids is not None:
            environment.update(gpu_environment(environment, self._command.gpu_ids))
        return environment

    def _outer_options(self) -> list[str]:
        options = [*as_root(self._real_root), "--tmpfs", _SHORT]
        for position, path in enumerate(self._shared):
            options += ["--dev-bind", str(path), f"{_SHORT}/{position}"]
        return options

    def _inner_command(self, program: Path, files: _PassedFiles) -> list[str]:
        """Return the inner bubblewrap's command. Its options go by a file, so `ps` shows none."""
        account, arguments = self._account, list(self._command.arguments)
        folder = self._resolve(self._image.working_dir)
        options = ["--die-with-parent", "--json-status-fd", files.add("status", b"")]
        options += ["--seccomp", files.add("filter", refusing_filter())]
        options += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", _HOST_NAME]
        if not self._command.network:
            options.append("--unshare-net")
        if self._switches_user:
            options += ["--ro-bind", "/", "/", "--tmpfs", _SHORT]
        options += self._mounts(folder)
        options += ["--cap-drop", "ALL"]
        if account.is_root or self._real_root:
            for name in _CAPABILITIES:
                options += ["--cap-add", f"CAP_{name}"]
        else:
            options += ["--unshare-user", "--uid", str(account.uid), "--gid", str(account.gid)]
        if self._switches_user:
            given = {**vars(account), "root": self._root, "folder": folder}
            given.update(arguments=arguments, environment=self._environment())
            request = files.add("request", json.dumps(given).encode())
            arguments = host_python(switch_user.__file__, request)
        else:
            options += ["--chdir", folder, "--clearenv"]
            for name, value in self._environment().items():
                options += ["--setenv", name, value]
        passed = files.add("options", _joined(options))
        (self._scratch / "options").unlink()  # a variable may be a secret
        return [str(program), "--args", passed, "--", *arguments]

    def _mounts(self, working_folder: str) -> list[str]:
        command = self._command
        for name in ("empty", "upper", "work"):
            (self._scratch / name).mkdir()
            (self._scratch / name).chmod(0o755)
        own = self._short(self._scratch)
        options = []
        for tree in reversed(self._lower.trees or [self._scratch / "empty"]):
            options += ["--overlay-src", self._short(tree)]
        options += ["--overlay", f"{own}/upper", f"{own}/work", self._root or "/"]
        if self._lower.find(working_folder) is None:
            options += ["--dir", self._root + working_folder]
        for path in ("/proc", "/sys", "/dev"):
            if self._resolve(path) != path:
                raise NotStartedError(f"The image's {path} is a link.")
        options += ["--proc", self._point("/proc"), "--dev", self._point("/dev")]
        options += ["--perms", "1777", "--size", str(command.shm_size or _DEFAULT_SHM_SIZE)]
        options += ["--tmpfs", self._point("/dev/shm"), "--ro-bind", "/sys", self._point("/sys")]
        options += self._kernel_guards(f"{own}/empty")
        if command.read_only:
            options += ["--perms", "1777", "--tmpfs", self._point("/tmp")]
        for name, text in self._network_files().items():
            (self._scratch / name).write_bytes(text)
            (self._scratch / name).chmod(0o644)
            kind = "--ro-bind" if command.read_only else "--bind"
            options += [kind, f"{own}/{name}", self._point(f"/etc/{name}")]
        if command.gpu_ids is not None:
            options += self._gpu_mounts()
        options += self._binds("--ro-bind", command.mounts)
        if command.read_only:
            options += ["--remount-ro", self._root or "/"]
        return options

    def _kernel_guards(self, empty_folder: str) -> list[str]:
        """Keep root from the kernel's settings, which uid 0 may change with no capability."""
        options = []
        for path in _READ_ONLY:
            options += ["--ro-bind-try", path, self._point(path)]
        for path in _HIDDEN:
            if Path(path).is_dir():
                options += ["--ro-bind", empty_folder, self._point(path)]
            elif Path(path).exists():
                options += ["--dev-bind", os.devnull, self._point(path)]
        return options

    def _network_files(self) -> dict[str, bytes]:
        files = {"hostname": f"{_HOST_NAME}\n".encode(), "hosts": _HOSTS.encode()}
        if self._command.network:
            for name in ("hosts", "resolv.conf"):
                with suppress(OSError):
                    files[name] = files.get(name, b"") + Path("/etc", name).read_bytes()
        return files

    def _gpu_mounts(self) -> list[str]:
        gpus = find_host_gpus()
        if gpus.why_none:
            raise NotStartedError(f"It cannot have a GPU: {gpus.why_none}.")
        options = ["--tmpfs", self._point(DRIVER_FOLDER)]
        options += self._binds("--dev-bind", gpus.devices)
        return options + self._binds("--ro-bind", gpus.files)

    def _binds(self, kind: str, sources: Mapping[str, Path]) -> list[str]:
        options = []
        for path in sorted(sources):
            point = self._point(path)
            # The folders that a bind makes for itself are closed to other users.
            options += ["--dir", posixpath.dirname(point), kind, self._short(sources[path]), point]
        return options

    def _resolve(self, path: str) -> str:
        try:
            return self._lower.resolve(path)
        except (OSError, ValueError) as error:
            raise NotStartedError(f"The image's {path} cannot be reached: {error}.") from error

    def _short(self, path: Path) -> str:
        """Return the path under which the inner bubblewrap finds a file of the host."""
        self._shared.append(path.absolute())
        return f"{_SHORT}/{len(self._shared) - 1}"

    def _point(self, path: str) -> str:
        """Return where to mount for a path in the image. Under a mount, its links do not count."""
        if not any(path.startswith(f"{point}/") for point in self._mount_points):
            path = self._resolve(path)
        self._mount_points.append(path)
        return self._root + path


def _with_limits(limits: Mapping[str, int]) -> list[str]:
    """Return words that start a program with these limits, or the highest that the host allows."""
    script = ""
    for name, size in limits.items():
        flag, kib = {"memlock": "l", "stack": "s"}[name], "unlimited" if size < 0 else size // 1024
        script += f'ulimit -{flag} {kib} 2> /dev/null || ulimit -{flag} "$(ulimit -H{flag})"; '
    return ["/bin/sh", "-c", script + 'exec "$@"', "sh"] if script else []


def set_limit(pid: int, name: str, value: int) -> int:
    """Give a process this limit, or else the highest that the host allows. Return what it has."""
    try:
        resource.prlimit(pid, _LIMITS[name], (value, value))
    except PermissionError:
        value = resource.prlimit(pid, _LIMITS[name])[1]
        resource.prlimit(pid, _LIMITS[name], (value, value))
    return value


def _joined(options: Iterable[str]) -> bytes:
    joined = bytearray()
    for option in options:
        if "\0" in option:  # it would start another option
            raise NotStartedError("A variable or a path of the image holds a zero byte.")
        joined += os.fsencode(option) + b"\0"
    return bytes(joined)
