"""Podman as a build engine. It has no daemon, so its API service runs for as long as we do."""

import os
import re
import resource
import shutil
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

import docker
from docker.auth import resolve_repository_name

from imagebuild.engine.buildx import BuildRequest, run_build
from imagebuild.engine.client import TIMEOUT_SECONDS, Engine, engine_errors, full_disk
from imagebuild.model.errors import EngineError
from imagebuild.util.disks import is_full_disk
from imagebuild.util.files import scratch_folder
from imagebuild.util.programs import capture, run_program

# The shell's input closes however this process ends, and the service then ends too.
_SERVE = 'podman system service --time=0 "$1" || : > "$2" & read -r _; kill 0'
_START_SECONDS = 60


class Podman(Engine):
    """Podman through its Docker API and, for what that lacks, through its own command."""

    def __init__(self, api: docker.APIClient, remote: str | None = None) -> None:
        super().__init__(api)
        self.program = ("podman", f"--url={remote}") if remote else ("podman",)

    @classmethod
    def start(cls) -> Self:
        """Start a private API service for this user's Podman, and connect to it."""
        if not shutil.which("podman"):
            raise EngineError("podman is not installed.", "Install it, or put it on PATH.")
        with ExitStack() as scope:
            # A socket's path may have only 107 bytes, so it does not go under a long TMPDIR.
            folder = scope.enter_context(scratch_folder(_short_folder()))
            socket, failed, log = folder / "api", folder / "failed", folder / "log"
            service = subprocess.Popen(
                ["sh", "-c", _SERVE, "sh", f"unix://{socket}", failed],
                env=_without_proxies(),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=scope.enter_context(log.open("wb")),
                start_new_session=True,  # or Ctrl-C would end it before our containers are removed
            )
            scope.enter_context(service)
            deadline = time.monotonic() + _START_SECONDS
            while not socket.exists():
                if failed.exists() or time.monotonic() > deadline:
                    said = log.read_text(errors="replace").strip()[-500:]
                    raise EngineError(f"Podman does not answer: {said}", "`podman info` says more.")
                time.sleep(0.02)
            with engine_errors():
                engine = cls(docker.APIClient(f"unix://{socket}", timeout=TIMEOUT_SECONDS))
            weakref.finalize(engine, scope.pop_all().close)
        return engine

    @cached_property
    def has_other_users(self) -> bool:
        """Whether a container can run as another user, which takes root or a range of uids."""
        count = "--format={{len .Host.IDMappings.UIDMap}}"
        return not self.is_rootless or capture([*self.program, "info", count]).stdout.strip() != "1"

    def try_load(self, archive: Iterator[bytes]) -> str | None:
        failure = super().try_load(archive)
        _check_uids(failure or "")
        return failure

    def tag(self, image_id: str, reference: str) -> None:
        """Give an image a tag. The Docker API would put a local name under docker.io."""
        if failure := self._try("tag", image_id, reference):
            raise EngineError(f"The container engine refused: {failure}")

    def prune_build_cache(self) -> None:
        """Do nothing: Podman's cache is parent images, and those go with their last child."""

    def _try_pull_as_user(self, reference: str, platform: str) -> str | None:
        flags = ("--quiet", "--retry=0", f"--platform={platform}", *_plain_http(reference))
        return self._try("pull", *flags, _in_full(reference))

    def _try(self, *arguments: str) -> str | None:
        done = run_program([*self.program, *arguments], os.environ)
        if done.returncode == 0:
            return None
        if is_full_disk(done.stderr):
            raise full_disk()
        _check_uids(done.stderr)
        return done.stderr.rpartition("Error: ")[2] or "no reason"


@dataclass(frozen=True)
class PodmanBuilder:
    """Builds Dockerfiles with `podman build`, as `Buildx` does for Docker."""

    program: tuple[str, ...]
    environment: Mapping[str, str] = field(repr=False)
    builder: str = "podman"

    def build(
        self, request: BuildRequest, on_line: Callable[[str], None], hide: Callable[[str], str]
    ) -> list[str]:
        """Build an image with no tag, and return its id in a list."""
        with scratch_folder() as scratch:
            command = [
                *(*self.program, "build", f"--iidfile={scratch / 'id'}", "--layers"),
                "--format=docker",  # OCI's has no place for HEALTHCHECK or ONBUILD
                *_limits(),
                *request.flags(),
                str(request.context),
            ]
            run_build(command, self.environment, on_line, hide)
            return [(scratch / "id").read_text().strip()]


def _check_uids(failure: str) -> None:
    """Raise EngineError if a transfer failed for want of a range of uids."""
    if "insufficient UIDs or GIDs" in failure:
        raise EngineError(
            "Podman cannot unpack the image, because this user has no range of uids.",
            "Add one to /etc/subuid and /etc/subgid, or set `ignore_chown_errors` in"
            " Podman's storage.conf.",
        )


def _without_proxies() -> dict[str, str]:
    """Return our environment less the proxies, which Podman would pass to every container."""
    return {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}


def _limits() -> list[str]:
    """Return our own limits as flags. Podman asks for higher ones, which a CI job may not have."""
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    hard = {name: resource.getrlimit(kind)[1] for name, kind in limits.items()}
    return [f"--ulimit={name}={size}:{size}" for name, size in hard.items()]


def _plain_http(reference: str) -> list[str]:
    """Return the flag with which Podman trusts a registry on loopback, as Docker does."""
    is_loopback = re.match(r"(127\.[\d.]+|localhost|\[::1\]):\d+/", reference)
    return ["--tls-verify=false"] if is_loopback else []


def _in_full(reference: str) -> str:
    """Return a name with its registry, since Podman assumes none."""
    host, path = resolve_repository_name(reference)
    return f"{host}/{path}"


def _short_folder() -> Path | None:
    return Path("/tmp") if len(tempfile.gettempdir()) > 60 else None
