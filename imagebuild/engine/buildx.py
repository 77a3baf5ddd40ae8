"""Builds Dockerfiles with the `buildx` program, since the SDK has no BuildKit."""

import json
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from docker.context import ContextAPI

from imagebuild.engine.client import full_disk
from imagebuild.model.errors import EngineError, FailedError, ImagebuildError, NetworkError
from imagebuild.util.disks import is_full_disk
from imagebuild.util.files import cache_folder, scratch_folder
from imagebuild.util.programs import capture

_TAIL = 80
_QUICK_OUTPUT = "--output=type=docker,compression=gzip,compression-level=1"
_PODMAN_STEP = re.compile(r"(\[\d+/\d+\] )?STEP \d+")
_DIGEST_KEYS = ("containerimage.digest", "containerimage.config.digest")
_NO_ENGINE = re.compile(
    r"cannot connect to the docker daemon|error during connect|failed to dial grpc"
    r"|error reading from server|no builder \S+ found|waiting for connection",
    re.IGNORECASE,
)
_NO_NETWORK = re.compile(
    r"failure resolving|failure in name resolution|name or service not known|no such host"
    r"|could not (resolve|connect)|unable to connect|failed to (fetch|download)|dns error"
    r"|connection (refused|reset|timed out)|certificate.verif",
    re.IGNORECASE,
)
_STEP_OUTPUT = re.compile(r"#\d+ \d+\.\d+ (.*\S)")


@dataclass(frozen=True)
class BuildRequest:
    """One build of a Dockerfile's stage."""

    context: Path
    target: str
    platform: str
    # None takes the value from the environment, which keeps a proxy's password off the command.
    arguments: Mapping[str, str | None] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, Path] = field(default_factory=dict)
    named_contexts: Mapping[str, str] = field(default_factory=dict)
    host_network: bool = False
    no_cache: bool = False
    dockerfile: Path | None = None  # default: the one at the top of the context
    quick_gzip: bool = False  # for an engine that compresses each layer that it builds

    def flags(self) -> list[str]:
        """Return the request as the flags that buildx and Podman share."""
        repeated = {
            "build-arg": [k if v is None else f"{k}={v}" for k, v in self.arguments.items()],
            "label": [f"{name}={value}" for name, value in self.labels.items()],
            "secret": [f"id={name},{_csv(f'src={path}')}" for name, path in self.secrets.items()],
            "build-context": [f"{name}={place}" for name, place in self.named_contexts.items()],
        }
        return [
            f"--target={self.target}",
            f"--platform={self.platform}",
            *(f"--{flag}={value}" for flag, values in repeated.items() for value in values),
            *(["--network=host"] if self.host_network else []),
            *([f"--file={self.dockerfile}"] if self.dockerfile else []),
            *(["--no-cache"] if self.no_cache else []),
        ]


@dataclass(frozen=True)
class Buildx:
    """The buildx program, and the builder that it uses."""

    program: tuple[str, ...]
    builder: str
    environment: Mapping[str, str] = field(repr=False)

    def build(
        self,
        request: BuildRequest,
        on_line: Callable[[str], None],
        hide: Callable[[str], str],
    ) -> list[str]:
        """Build an image into the engine with no tag, and return the digests that may be its id.

        The id is the manifest's digest on containerd's store, and the config's on the classic one.
        `hide` takes secrets out of each line of output.
        """
        with scratch_folder() as scratch:
            results = Path(scratch, "results.json")
            run_build(
                [
                    *self.program,
                    *("build", f"--builder={self.builder}", "--progress=plain"),
                    # An attestation would turn the image into an index.
                    *("--provenance=false", f"--metadata-file={results}"),
                    *request.flags(),
                    *(["--allow=network.host"] if request.host_network else []),
                    _QUICK_OUTPUT if request.quick_gzip else "--load",
                    str(request.context),
                ],
                self.environment,
                on_line,
                hide,
            )
            digests = json.loads(results.read_bytes())
        return [digests[key] for key in _DIGEST_KEYS if key in digests]


def run_build(
    command: Sequence[str],
    environment: Mapping[str, str],
    on_line: Callable[[str], None],
    hide: Callable[[str], str],
) -> None:
    """Run a builder, and pass on each line that it prints. Raises what `build_failure` makes."""
    tail: deque[str] = deque(maxlen=_TAIL)
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                tail.append(hide(line.rstrip()))
                on_line(tail[-1])
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        raise build_failure(list(tail))


def find_buildx(
    environment: Mapping[str, str], builder: str | None, install: Callable[[], Path]
) -> Buildx:
    """Find buildx, or call `install` for a copy. With no `builder`, it uses the engine's own.

    The user's selected builder is not the default, because it may not see the engine's images.
    """
    program: tuple[str, ...] = ("docker", "buildx")
    found = shutil.which("docker")
    # The snap's command is confined: it cannot read a build's files or secrets in /tmp.
    is_usable = found and Path(found).resolve().name != "snap"
    if not is_usable or capture([*program, "version"]).returncode:
        program = (str(install()),)
        if builder is None:  # buildx keeps state, and ours stays out of the user's home
            environment = {"BUILDX_CONFIG": str(cache_folder("buildx")), **environment}
    return Buildx(program, builder or _context_name(), environment)


def _context_name() -> str:
    if os.environ.get("DOCKER_HOST"):
        return "default"
    context = ContextAPI.get_current_context()
    return os.environ.get("DOCKER_CONTEXT") or (context.Name if context else "default")


def build_failure(tail: Sequence[str]) -> ImagebuildError:
    """Make the error for a failed build, judging its kind from the last lines of output."""
    verdict = next((line for line in reversed(tail) if line.startswith(("ERROR", "Error: "))), "")
    output = _output_of_failed_step(tail)
    if any(map(is_full_disk, [*output, verdict])):
        return full_disk()
    if not output and _NO_ENGINE.search(verdict):
        return EngineError(f"The builder does not answer: {verdict}", "Check that it is running.")
    if line := next(filter(is_network_fault, output or [verdict]), None):
        return NetworkError(
            f"The build could not download what it needs: {line.strip()}",
            "Check the network, or name a mirror, a proxy or a CA in the site settings.",
        )
    shown = "".join(f"\n  {line}" for line in output[-8:] or tail[-3:])
    return FailedError(f"A build step failed:{shown}")


def is_network_fault(line: str) -> bool:
    """Return True if a line of a build's output says that a download failed."""
    return bool(_NO_NETWORK.search(line))


def _output_of_failed_step(tail: Sequence[str]) -> list[str]:
    """Return what the step printed. BuildKit numbers each line, and Podman runs one at a time."""
    if tail and tail[-1].startswith("Error: building at STEP"):
        return [*takewhile(lambda line: not _PODMAN_STEP.match(line), tail[-2::-1])][::-1]
    failed = {line.split()[0] for line in tail if re.match(r"#\d+ ERROR", line)}
    matches = (_STEP_OUTPUT.match(line) for line in tail if line.partition(" ")[0] in failed)
    return [match[1] for match in matches if match]


def _csv(value: str) -> str:
    return '"{}"'.format(value.replace('"', '""')) if set(value) & set(',"') else value
