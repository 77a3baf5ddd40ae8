"""The sandbox that needs no engine: bubblewrap, over an overlay of unpacked layers."""

import codecs
import glob
import os
import re
import selectors
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Final, Self

from imagebuild.engine.bubblewrap.container import ONE_USER, Container, set_limit
from imagebuild.engine.bubblewrap.host_gpus import find_host_gpus
from imagebuild.engine.bubblewrap.namespaces import SandboxError, is_real_root, refusal
from imagebuild.engine.bubblewrap.overlay import OPAQUE, Overlay
from imagebuild.engine.bubblewrap.trees import Trees, private_scratch, trees_folder
from imagebuild.engine.sandbox import (
    Abilities,
    Command,
    Intake,
    NoSuchProgramError,
    NotStartedError,
    OnLine,
    Outcome,
)
from imagebuild.model.errors import DiskError
from imagebuild.model.needs import UNLIMITED
from imagebuild.model.stack import Platform
from imagebuild.oci.image import Image, ImageInfo
from imagebuild.oci.store import Store
from imagebuild.util.disks import full_disk_error
from imagebuild.util.files import cache_path
from imagebuild.util.programs import capture
from imagebuild.util.tasks import TaskGroup, checkpoint, run_all

_UNPACKED_AT_ONCE: Final = 2
_POLL_SECONDS: Final = 0.1
_GRACE_SECONDS: Final = 5
_READ_SIZE: Final = 65536  # also the longest line
_KILLED: Final = 128 + signal.SIGKILL
BINARY_FORMATS: Path = Path("/proc/sys/fs/binfmt_misc")


def find_bubblewrap(fetch: Callable[[], Path]) -> Path:
    """Return a bubblewrap that works here: the host's, or else the one that `fetch` gives.

    Raises SandboxError, which says what the administrator must allow.
    """
    if sys.platform != "linux" or os.uname().machine not in [each.machine for each in Platform]:
        raise SandboxError(
            "Without an engine, imagebuild needs Linux on x86-64 or arm64.",
            "Use a container engine.",
        )
    found = shutil.which("bwrap")
    # One that is setuid refuses overlays.
    if found and not Path(found).stat().st_mode & stat.S_ISUID and _has_overlays(found):
        program = Path(found).absolute()
    else:
        program = fetch()
    _try_out(program)
    return program


def _has_overlays(program: str) -> bool:
    return "--overlay" in capture([program, "--help"]).stdout


def _try_out(program: Path) -> None:
    """Set up all that a step needs, over an empty image. Only the program may then be missing."""
    image = ImageInfo("", (), {}, (), 0, "")
    command = Command(("/absent",))
    store = Store(lambda wheel: Path(wheel.filename))  # only its folder is used
    with private_scratch(store) as scratch:
        try:
            os.setxattr(scratch, OPAQUE, b"y")  # without these, overlayfs mounts but misbehaves
        except OSError as error:
            said = f"an overlay needs extended attributes: {error.strerror}"
            raise refusal(said, program, trees_folder(store)) from error
        container = Container(
            image, Overlay([]), command, scratch, real_root=is_real_root(), keeps_owners=True
        )
        try:
            _run(program, container, command)
        except NoSuchProgramError:
            return
        except NotStartedError as error:
            raise refusal(str(error), program, trees_folder(store)) from error


class Bubblewrap:
    """Runs commands over the store's images, as root or as an ordinary user."""

    name: Final = "bubblewrap"
    mixes_layers: Final = True

    def __init__(self, program: Path, store: Store) -> None:
        self._program = program
        self._store = store
        self._real_root = is_real_root()
        self.trees = Trees(store, real_owners=self._real_root)
        self._background = TaskGroup(_UNPACKED_AT_ONCE)
        self._mounted: list[int] = []  # the namespaces of commands that have ended

    @cached_property
    def identity(self) -> str:
        """bubblewrap's version, the kernel's, and whether there are other users."""
        version = capture([self._program, "--version"]).stdout.strip()
        users = "every user" if self._real_root else "one user"
        return f"{version}, Linux {os.uname().release} on {os.uname().machine}, {users}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._background.cancel(_GRACE_SECONDS)
        self._background = TaskGroup(_UNPACKED_AT_ONCE)
        self._unmount()
        self.trees.release()

    def intake(self) -> AbstractContextManager[Intake]:
        """Return an intake that unpacks a layer while it is being made."""
        return self.trees.intake()

    def prepare(self, image: Image) -> None:
        """Start to unpack an image's layers. Whatever fails here fails again in `load`."""
        for layer in image.layers:
            self._background.start(self.trees.root_of, layer.diff_id)

    def load(self, image: Image) -> ImageInfo:
        """Unpack the layers of an image that have no sound tree yet."""
        with self.trees.mounting(image.info.diff_ids):
            self._overlay(image.info)
        return image.info

    def abilities(self, image: ImageInfo) -> Abilities:
        """Find out what a command gets here. That is the same in every image."""
        waiting: list[str | Path] = [self._program, "--args", "0"]
        with subprocess.Popen(waiting, stdin=subprocess.PIPE) as child:
            try:
                memlock = set_limit(child.pid, "memlock", UNLIMITED)
            finally:
                child.kill()
        return Abilities(memlock, "" if self._real_root else ONE_USER, find_host_gpus().why_none)

    def full_disk(self) -> DiskError:
        """Make the error that names the disk on which commands write."""
        return full_disk_error(cache_path(), str(cache_path()))

    def run(self, image: ImageInfo, command: Command) -> Outcome:
        """Run a command to its end or its time limit, and drop what it changed."""
        self._unmount()  # by now, the build's other writing is over
        try:
            with self._container(image, command, keeps_owners=False) as container:
                return _run(self._program, container, command)
        finally:
            self._unmount()

    def run_keeping(
        self, image: ImageInfo, command: Command, folder: str, changes: Path, on_line: OnLine
    ) -> Outcome:
        """Run a command and, if it succeeds, write what it changed under `folder` to a tar file."""
        if command.user is None:  # its files must really be that user's
            command = replace(command, user=image.user)
        with self._container(image, command, keeps_owners=True) as container:
            outcome = _run(self._program, container, command, on_line)
            if outcome.status == 0:
                with changes.open("wb") as stream:
                    stream.writelines(container.changes().tar_chunks(folder))
            return outcome

    def run_interactively(self, image: ImageInfo, command: Command) -> int:
        """Run a command on this process's terminal or standard streams, and return its status."""
        with self._container(image, command, keeps_owners=True) as container:
            with _keeping_terminal(), container.started(self._program) as child:
                status = child.wait()
            if status < 0:
                return 128 - status
            container.check_started("")
            return status

    def _unmount(self) -> None:
        """Let the overlays of earlier commands go, without waiting for the disk."""
        with suppress(IndexError):  # other threads may take some too
            while True:
                threading.Thread(target=os.close, args=[self._mounted.pop()], daemon=True).start()

    def _overlay(self, image: ImageInfo) -> Overlay:
        return Overlay(run_all(self.trees.root_of, image.diff_ids, _UNPACKED_AT_ONCE))

    @contextmanager
    def _container(
        self, image: ImageInfo, command: Command, *, keeps_owners: bool
    ) -> Iterator[Container]:
        _check_processor(image.architecture)
        with self.trees.mounting(image.diff_ids), private_scratch(self._store) as scratch:
            lower = self._overlay(image)
            container = Container(
                image, lower, command, scratch, real_root=self._real_root, keeps_owners=keeps_owners
            )
            try:
                yield container
            finally:
                if container.namespace is not None:
                    self._mounted.append(container.namespace)


@contextmanager
def _keeping_terminal() -> Iterator[None]:
    """Take the terminal back after the block. A shell cannot return it across PID namespaces."""
    try:
        is_in_front = os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        is_in_front = False
    try:
        yield
    finally:
        if is_in_front:
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
            with suppress(OSError):  # it has hung up
                os.tcsetpgrp(0, os.getpgrp())
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _check_processor(architecture: str) -> None:
    """Raise NotStartedError if the kernel can run no program of this architecture in an image."""
    machine = {each.architecture: each.machine for each in Platform}.get(architecture, architecture)
    if machine in ("", os.uname().machine):
        return
    for entry in BINARY_FORMATS.glob(f"*{glob.escape(machine)}*"):
        # With the flag F, the kernel holds the emulator open, and the image need not have it.
        if re.search(r"\Aenabled$.*^flags: \w*F", entry.read_text(), re.DOTALL | re.MULTILINE):
            return
    raise NotStartedError(
        f"The image is for {architecture}, and this host has no emulator for that. Use a host with"
        " that processor, or ask the administrator to install qemu-user-static with its binfmt"
        " entries."
    )


class _Output:
    """One of a command's outputs, which is kept whole or handed on line by line."""

    def __init__(self, on_line: OnLine | None) -> None:
        self._on_line = on_line
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._parts: list[str] = []
        self._unfinished = ""
        self.last_line = ""

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def add(self, data: bytes) -> None:
        """Take the next bytes. None at all are the end."""
        text = self._decoder.decode(data, final=not data)
        if self._on_line is None:
            self._parts.append(text)
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        if len(self._unfinished) > _READ_SIZE or (self._unfinished and not data):
            lines.append(self._unfinished)
            self._unfinished = ""
        for line in lines:
            self.last_line = line.rstrip("\r")
            if self._on_line:
                self._on_line(self.last_line)


def _run(
    program: Path, container: Container, command: Command, on_line: OnLine | None = None
) -> Outcome:
    stdout = _Output(on_line)
    stderr = stdout if on_line else _Output(None)

    def on_poll() -> None:
        checkpoint()
        container.hold_mounts()

    with container.started(
        program,
        stdin=subprocess.PIPE if command.holds_input else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT if on_line else subprocess.PIPE,
        start_new_session=True,  # so that it cannot reach our terminal
    ) as child:
        outputs = {}
        for pipe, output in ((child.stdout, stdout), (child.stderr, stderr)):
            if pipe:
                outputs[pipe] = output
        try:
            timed_out = not _read_to_end(outputs, command.seconds, on_poll)
            if not timed_out:
                child.wait()
        finally:
            if child.returncode is None:
                os.killpg(child.pid, signal.SIGKILL)
                # None of its processes may still write in the folder that is removed next.
                _read_to_end(outputs, _GRACE_SECONDS)
    if timed_out:
        return Outcome(_KILLED, stdout.text, stderr.text, timed_out=True)
    if child.returncode < 0:
        return Outcome(128 - child.returncode, stdout.text, stderr.text)
    container.check_started(stderr.last_line)
    return Outcome(child.returncode, stdout.text, stderr.text)


def _read_to_end(
    outputs: Mapping[IO[bytes], _Output],
    seconds: float | None,
    on_poll: Callable[[], None] | None = None,
) -> bool:
    """Read until the pipes close, which bubblewrap holds to its end. False: time ran out first."""
    started = time.monotonic()
    with selectors.DefaultSelector() as selector:
        for pipe, output in outputs.items():
            selector.register(pipe, selectors.EVENT_READ, output)
        while selector.get_map():
            if on_poll:
                on_poll()
            if seconds is not None and time.monotonic() - started > seconds:
                return False
            for key, _ in selector.select(_POLL_SECONDS):
                data = os.read(key.fd, _READ_SIZE)
                key.data.add(data)
                if not data:
                    selector.unregister(key.fileobj)
    return True
