"""What each side is given: an empty engine, an empty registry and an empty cache."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.measuring import timed
from benchmarks.results import Cost
from imagebuild.engine.client import Engine
from imagebuild.model.defaults import DEFAULT_BASE
from imagebuild.oci.pushing import RegistryDestination
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import load_site
from tests.support.backends import backends_on, obtain_base
from tests.support.engines import running_engine
from tests.support.tools import conda_program, debian_files, free_port


@dataclass(frozen=True)
class Rig:
    folder: Path
    engine: Engine
    repository: str
    env: dict[str, str]

    @property
    def version(self) -> str:
        return self.engine.info["ServerVersion"]

    def registry_bytes(self) -> int:
        blobs = self.folder / "registry/docker/registry/v2/blobs"
        return sum(file.stat().st_size for file in blobs.rglob("data"))


@contextmanager
def fresh_rig(release: str) -> Iterator[Rig]:
    """The engine and the registry have the base and nothing else, and the client has buildx."""
    with ExitStack() as scope:
        folder = Path(scope.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))
        registry = scope.enter_context(_registry(folder))
        daemon = scope.enter_context(running_engine(release))
        plugin = folder / "docker/cli-plugins/docker-buildx"
        plugin.parent.mkdir(parents=True)
        plugin.symlink_to(conda_program("docker-buildx") / "bin/docker-buildx")
        env = {
            **daemon.env,
            "DOCKER_CONFIG": str(folder / "docker"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "IMAGEBUILD_REGISTRY_MIRROR": registry,  # so that no public registry's delay is timed
        }
        rig = Rig(folder, daemon.connect(), f"{registry}/benchmark", env)
        _share_base(rig.engine, registry)
        os.sync()  # the other side's files must not be written out on this side's time
        yield rig


def _share_base(engine: Engine, registry: str) -> None:
    """Put the base in the engine, and in the registry, which stands in for Docker Hub.

    Where no registry has it, it is bootstrapped once, and kept in this user's cache.
    """
    site = replace(load_site(), registry_mirror=registry)
    with backends_on(engine, site) as backends:
        base = obtain_base(backends, site=site).image
        backends.default().images.write(base, [DEFAULT_BASE])
        mirrored = Reference.parse(DEFAULT_BASE).through(registry)
        destination = RegistryDestination(Registry(mirrored, site), backends.store, "gzip", list)
        destination.write(base, [mirrored.version])


@contextmanager
def _registry(folder: Path) -> Iterator[str]:
    """A plain process: in a container, the host engine's storage driver would be timed too."""
    port = free_port()
    settings = folder / "registry.yml"
    settings.write_text(
        f"version: 0.1\nhttp: {{addr: '127.0.0.1:{port}'}}\n"
        f"storage: {{filesystem: {{rootdirectory: '{folder}/registry'}}}}\n"
    )
    command = [debian_files("docker-registry") / "usr/bin/docker-registry", "serve", settings]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError("the registry did not start")
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def pull_and_import(references: Sequence[str]) -> list[Cost]:
    """On an empty Docker 28, take each image in turn from its registry to `import torch`."""
    costs = []
    os.sync()
    with running_engine("28") as daemon:
        for reference in references:
            run = ["docker", "run", "--rm", "--network=none", reference]
            timing = timed([*run, "python", "-c", "import torch"], daemon.folder, daemon.env)
            parsed = Reference.parse(reference)
            size = Registry(parsed, load_site()).read_image(parsed.version).size
            costs.append(Cost(timing.seconds, timing.busy_seconds, size))
    return costs
