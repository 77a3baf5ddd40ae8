"""Docker or Podman through its own command. `run` uses it, since the SDK is slow to import."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from imagebuild.engine.interface import (
    ContainerSpec,
    is_hollow,
    no_engine_error,
    uses_containerd_store,
    with_settings_of,
)
from imagebuild.model.errors import EngineError
from imagebuild.oci.image import ImageInfo
from imagebuild.util.programs import capture

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class EngineProgram:
    """A `ContainerEngine` that calls the `docker` or `podman` command."""

    name: str  # docker or podman
    # It serves one command, which may ask for the same image more than once.
    _found: dict[str, ImageInfo] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def info(self) -> Mapping[str, Any]:
        answer = self._call("info", "--format", "{{json .}}")
        try:
            info = json.loads(answer.stdout)
        except ValueError:
            info = None
        if answer.returncode or not isinstance(info, dict) or info.get("ServerErrors"):
            raise self._no_answer(answer.stderr + answer.stdout)
        return info

    @property
    def is_podman(self) -> bool:
        return "host" in self.info

    @property
    def version(self) -> str:
        """The engine's version."""
        info = self.info
        return str(info["version"]["Version"] if self.is_podman else info["ServerVersion"])

    @property
    def is_rootless(self) -> bool:
        """Whether the engine runs as an ordinary user."""
        if self.is_podman:
            return bool(self.info["host"]["security"]["rootless"])
        return "name=rootless" in (self.info.get("SecurityOptions") or ())

    @property
    def can_keep_id(self) -> bool:
        """Whether rootless Podman can keep the caller's uid, which needs a range of uids."""
        if not (self.is_podman and self.is_rootless):
            return False
        return len(self.info["host"]["idMappings"]["uidmap"] or ()) > 1

    @property
    def lacks_igzip(self) -> bool:
        """Whether it is on this host, with containerd's store, and without the program igzip."""
        return self.is_here and uses_containerd_store(self.info) and not shutil.which("igzip")

    @property
    def is_here(self) -> bool:
        """Whether it runs on this very host, and so sees our files."""
        name = self.info["host"]["hostname"] if self.is_podman else self.info.get("Name")
        return bool(name == os.uname().nodename)

    @property
    def storage_folder(self) -> str:
        """The folder in which the engine keeps its images."""
        info = self.info
        return str(info["store"]["graphRoot"] if self.is_podman else info["DockerRootDir"])

    def find_image(self, reference: str) -> ImageInfo | None:
        if reference not in self._found and (images := self._inspect(reference)):
            self._found[reference] = images[0]
        return self._found.get(reference)

    def images_labelled(self, label: str) -> list[ImageInfo]:
        ids = self._call(
            "images", "--quiet", "--no-trunc", f"--filter=label={label}"
        ).stdout.split()
        return self._inspect(*dict.fromkeys(ids)) if ids else []

    def has_default_network(self) -> bool:
        return self.is_podman or self._call("network", "inspect", "bridge").returncode == 0

    def run_container(self, spec: ContainerSpec) -> tuple[bool, str]:
        flags = ["--rm", "--pull=never", f"--entrypoint={spec.command[0]}"]
        if not spec.network:
            flags.append("--network=none")
        if spec.init:
            flags.append("--init")
        flags += [f"--ulimit={name}={size}" for name, size in spec.ulimits.items()]
        flags += [f"--env={name}={value}" for name, value in spec.environment.items()]
        if spec.gpus:
            flags += spec.gpus.flags(spec.gpu_ids)
        done = self._call("run", *flags, spec.image, *spec.command[1:])
        return done.returncode == 0, done.stdout + done.stderr

    def create_volume(self, name: str, target: str, image: str, owner: str) -> None:
        """Make a volume for an owner, with what an image has at `target`, unless it exists."""
        if self._call("volume", "inspect", name).returncode:
            flags = ("--rm", "--network=none", "--user=0", "--entrypoint=chown")
            self._call("run", *flags, f"--volume={name}:{target}", image, owner, target)

    def pull(self, reference: str, *, show_progress: bool) -> ImageInfo | None:
        """Pull an image and return it, or None if that fails. Progress goes to standard error."""
        output = sys.stderr if show_progress else subprocess.DEVNULL
        command = [self.name, "pull", reference]
        failed = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        self._found.pop(reference, None)
        return None if failed else self.find_image(reference)

    def _call(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        try:
            return capture([self.name, *arguments], timeout=_TIMEOUT_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise self._no_answer("") from error

    def _inspect(self, *references: str) -> list[ImageInfo]:
        printed = self._call("image", "inspect", *references).stdout
        return [
            ImageInfo.from_inspection(self._whole(each)) for each in json.loads(printed or "[]")
        ]

    def _whole(self, details: Mapping[str, Any]) -> Mapping[str, Any]:
        if is_hollow(details) and (
            made := self._call("create", details["Id"], "true").stdout.strip()
        ):
            details = with_settings_of(json.loads(self._call("inspect", made).stdout)[0], details)
            self._call("rm", "--volumes", made)
        return details

    def _no_answer(self, reason: str) -> EngineError:
        if self.name == "podman" and "permission denied" not in reason.lower():
            return EngineError("Podman does not answer.", "`podman info` says why.")
        return no_engine_error(reason)
