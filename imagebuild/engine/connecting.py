"""Finds the container engine that answers."""

import os
import shutil

import docker

from imagebuild.engine.client import TIMEOUT_SECONDS, Engine, engine_errors
from imagebuild.engine.interface import BuildEngine
from imagebuild.engine.podman import Podman
from imagebuild.model.errors import EngineError


def connect_engine(name: BuildEngine | None = None) -> Engine:
    """Connect to the engine with this name. Raises EngineError.

    With no name, it is the one that the `docker` command would use or, if that is not there, this
    host's Podman.
    """
    if name == "podman":
        return Podman.start()
    address = os.environ.get("DOCKER_HOST")
    try:
        with engine_errors():
            engine = Engine(docker.from_env(timeout=TIMEOUT_SECONDS, use_ssh_client=True).api)
    except EngineError:
        if name == "docker" or address or not shutil.which("podman"):
            raise
        return Podman.start()
    if shutil.which("podman") and engine.is_podman:  # on Docker's socket
        return Podman(engine.api, address or "unix:///var/run/docker.sock")
    return engine
