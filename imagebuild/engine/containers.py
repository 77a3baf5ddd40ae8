"""The engine as a `Sandbox`: each command gets a container of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Set
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any, Final, Self

from docker.errors import APIError, NotFound
from docker.types import Mount

from imagebuild.engine.abilities import GpuAccess, gpu_access, has_bridge, memlock_ceiling
from imagebuild.engine.changes import FileWatch, copy_folder, end_processes
from imagebuild.engine.client import engine_errors, full_disk
from imagebuild.engine.interface import ContainerSpec, is_snap
from imagebuild.engine.loading import EngineImages
from imagebuild.engine.running import KILLED, Container
from imagebuild.engine.sandbox import (
    Abilities,
    Command,
    Intake,
    NoSuchProgramError,
    NotStartedError,
    OnLine,
    Outcome,
)
from imagebuild.engine.staging import Staging, layer_intake
from imagebuild.model.claims import MADE_LABEL
from imagebuild.model.errors import DiskError, EngineError, ImagebuildError
from imagebuild.oci.image import Image, ImageInfo
from imagebuild.oci.streams import coalesced
from imagebuild.oci.tars import tree_tar

LABEL: Final = f"{MADE_LABEL}=sandbox"
_ABANDONED_SECONDS: Final = 600
_NO_GPU: Final = "the engine offers no GPU"
# It ends when its input does, and so when this process does, however that ends.
_WAIT_FOR_US: Final = ("/bin/sh", "-c", "read -r line")
_CANNOT_RUN: Final = (126, 127)


class EngineSandbox:
    """A `Sandbox` in Docker or Podman.

    With `host_network`, a command that has a network gets the host's, and so its loopback.
    """

    mixes_layers: Final = False

    def __init__(self, images: EngineImages, *, host_network: bool = False) -> None:
        self._images = images
        self._engine = images.engine
        self._host_network = host_network
        self._staging = Staging(images)
        self._containers: set[str] = set()
        self._has_swept = False
        self._has_ended = False

    @property
    def name(self) -> str:
        """What a report calls it."""
        return "podman" if self._engine.is_podman else "docker"

    @property
    def identity(self) -> str:
        """A text that differs between engines."""
        return self._engine.identity

    def __enter__(self) -> Self:
        self._has_ended = False
        return self

    def __exit__(self, *error: object) -> None:
        self._has_ended = True
        # Only the main thread hears Ctrl-C, so other threads may still have containers.
        with suppress(ImagebuildError), engine_errors():
            for container in list(self._containers):
                self._engine.remove_container(container)
        # A load that went on would leave its tag behind. After Ctrl-C, exiting ends it.
        self._staging.remove(at_once=sys.exc_info()[0] is KeyboardInterrupt)
        self._staging = Staging(self._images)

    def intake(self) -> AbstractContextManager[Intake]:
        """Return an intake for one layer. Unless it is finished, its block leaves nothing."""
        return layer_intake(self._images)

    def prepare(self, image: Image) -> None:
        """Start to load an image's layers, a step at a time, without waiting."""
        self._staging.prepare(image)

    def load(self, image: Image) -> ImageInfo:
        """Get an image ready to run. The id is that of a temporary copy. Raises NotLoadedError."""
        return self._staging.load(image)

    def unload(self, diff_ids: Set[str]) -> None:
        """Remove the temporary images that hold any of these layers, before the block ends."""
        self._staging.remove_images_with(diff_ids)

    def abilities(self, image: ImageInfo) -> Abilities:
        """Find out what a command gets here, by trials in this image."""
        found = Abilities(memlock_ceiling(self._engine, image.id))
        if not self._engine.has_other_users:
            found = replace(found, why_one_user="rootless Podman has no range of uids")
        access = gpu_access(self._engine, image.id)
        if access.route is None:
            found = replace(found, why_no_gpu=_why_no_gpu(access))
        return found

    def full_disk(self) -> DiskError:
        """Make the error that names the disk on which commands write."""
        return full_disk()

    def run(self, image: ImageInfo, command: Command) -> Outcome:
        """Run a command to its end or its time limit. Raises NotStartedError."""
        # Podman may answer 0 for a container that it has removed, whatever its status was.
        with self._created(image, command, auto_remove=not self._engine.is_podman) as container:
            return container.run(command.seconds)

    def run_keeping(
        self, image: ImageInfo, command: Command, folder: str, changes: Path, on_line: OnLine
    ) -> Outcome:
        """Run a command and, if it succeeds, write what it changed under `folder` to a tar file.

        The container outlasts the command, so that its files can be read. Raises NotStartedError.
        """
        waiting = replace(command, arguments=_WAIT_FOR_US, holds_input=True)
        with self._created(image, waiting, confined=False) as container, container.started():
            program = command.arguments[0]
            watch = FileWatch(container, command.mounts) if folder == "/" else None
            with container.time_limit(command.seconds) as timed_out:
                status = container.execute(command.arguments, on_line)
            if timed_out.is_set():
                return Outcome(KILLED, timed_out=True)
            if status in _CANNOT_RUN and not container.has_program(program):
                raise NoSuchProgramError(f"The image has no program {program}.")
            if status == 0:
                end_processes(container)
                if watch:
                    watch.write_changes(changes)
                else:
                    copy_folder(container, folder, changes)
        return Outcome(status)

    def run_interactively(self, image: ImageInfo, command: Command) -> int:
        """Run a command on this process's terminal or standard streams, and return its status."""
        has_terminal = os.isatty(0) and os.isatty(1)
        command = replace(command, holds_input=True)
        with self._created(image, command, confined=False, tty=has_terminal) as container:
            program = self._engine.program
            mounts = self._engine.api.inspect_container(container.id)["Mounts"]
            try:
                return subprocess.call(
                    [*program, "start", "--attach", "--interactive", container.id]
                )
            except FileNotFoundError as error:
                remedy = "Install it, or put it on PATH."
                raise EngineError(f"{program[0]} is not installed.", remedy) from error
            finally:  # Podman's command removes the container itself, but not its volumes
                self._engine.remove_container(container.id)
                for mount in mounts:
                    with suppress(APIError):
                        self._engine.api.remove_volume(mount["Name"])

    @contextmanager
    def _created(
        self,
        image: ImageInfo,
        command: Command,
        *,
        confined: bool = True,
        tty: bool = False,
        auto_remove: bool = True,
    ) -> Iterator[Container]:
        """Create a container with its mounts filled, and remove it and them after the block."""
        self._remove_abandoned()
        spec = ContainerSpec(
            image.id, command.arguments, ulimits=command.ulimits, environment=command.environment
        )
        if command.gpu_ids is not None:
            access = gpu_access(self._engine, image.id, command.gpu_ids)
            if access.route is None:
                raise NotStartedError(_why_no_gpu(access))
            spec = replace(spec, gpus=access.route, gpu_ids=command.gpu_ids)
        with self._engine.created_container(
            spec,
            self._host_settings(image, command, confined) | {"auto_remove": auto_remove},
            user=command.user,
            hostname="localhost",  # with no network no other name resolves, and Java and MPI ask
            labels=dict([LABEL.split("=")]),
            healthcheck={"Test": ["NONE"]},
            use_config_proxy=False,
            stdin_open=command.holds_input,
            tty=tty,
            stop_timeout=0,  # or Podman gives it ten seconds when it is removed
        ) as container:
            self._containers.add(container)
            try:
                if self._has_ended:  # nobody would remove its secrets
                    raise CancelledError
                for folder, source in command.mounts.items():  # the engine may not see our files
                    self._engine.api.put_archive(container, folder, coalesced(tree_tar(source)))
                yield Container(
                    self._engine, container, command.arguments[0], command.holds_input, auto_remove
                )
            finally:
                self._containers.discard(container)

    def _host_settings(self, image: ImageInfo, command: Command, confined: bool) -> dict[str, Any]:
        security = []
        # A step may use sudo. In the snap, this would keep AppArmor from starting the container.
        if confined and not is_snap(self._engine.info):
            security.append("no-new-privileges")
        settings: dict[str, Any] = {
            "ipc_mode": "private",
            "shm_size": command.shm_size,
            "log_config": {"type": "none"},
            "mounts": [Mount(folder, "", no_copy=True) for folder in command.mounts],
        }
        if self._engine.is_podman:  # its settings may share the host's, and we end all processes
            settings["pid_mode"] = "private"
        if command.read_only:
            settings |= {"read_only": True, "tmpfs": {"/tmp": "rw,exec,mode=1777"}}
        if command.network:
            is_bridged = not self._host_network and has_bridge(self._engine, image.id)
            settings["network_mode"] = "default" if is_bridged else "host"
        if command.gpu_ids is not None:
            # As with `run`: the device nodes may belong to a group, and SELinux would hide them.
            if not self._engine.is_rootless:
                settings["group_add"] = os.getgroups()
            if self._engine.is_podman:
                security.append("label=disable")
        return settings | {"security_opt": security}

    def _remove_abandoned(self) -> None:
        """Remove the containers that killed runs left: never started, or ended long ago."""
        if self._has_swept:
            return
        self._has_swept = True
        api = self._engine.api
        filters = {"label": LABEL, "status": ["created", "exited"]}
        with engine_errors():
            for each in api.containers(all=True, filters=filters):
                with suppress(NotFound):
                    ended = api.inspect_container(each["Id"])["State"]["FinishedAt"]
                    since = max(each["Created"], datetime.fromisoformat(ended).timestamp())
                    if time.time() - since > _ABANDONED_SECONDS:
                        self._engine.remove_container(each["Id"])


def _why_no_gpu(access: GpuAccess) -> str:
    if access.refusal:
        return f"{_NO_GPU}: {access.refusal}"
    return _NO_GPU
