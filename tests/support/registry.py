"""Debian's docker-registry, in a container on the host's loopback."""

import base64
import io
import json
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker
import docker.errors
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer
from testcontainers.core.wait_strategies import LogMessageWaitStrategy

from tests.support.tools import debian_files, free_port

USER, PASSWORD = "tester", "s3cret-Pa55"
_PASSWORD_HASH = "$2b$04$lb9aexsaLbjysdGCb4HZfOo2e22r5Qtr550o8PFH2WXYJ6sJhmpaK"
_IMAGE = "registry-for-imagebuild-tests:1"
_FILES = {
    "etc/registry.yml": "version: 0.1\nstorage: {filesystem: {rootdirectory: /data}}\n",
    "etc/htpasswd": f"{USER}:{_PASSWORD_HASH}\n",
}
_WITH_PASSWORD = {
    "REGISTRY_AUTH_HTPASSWD_REALM": "tests",
    "REGISTRY_AUTH_HTPASSWD_PATH": "/etc/htpasswd",
}

testcontainers_config.ryuk_disabled = True  # its image would have to be pulled


@dataclass(frozen=True)
class RunningRegistry:
    host: str  # 127.0.0.1:PORT
    env: dict  # DOCKER_CONFIG, with the login if there is one
    container: object

    def requests(self):
        """The access log, as (method, path, status)."""
        lines = self.container.logs(stderr=False).decode().splitlines()
        fields = (line.split('"') for line in lines if " HTTP/1." in line)
        return [(*parts[1].split()[:2], int(parts[2].split()[0])) for parts in fields]

    def kill(self):
        self.container.kill()
        self.container.wait()

    def revive(self):
        """With all that it had stored."""
        starts = self.container.logs().count(b"listening on")
        self.container.start()
        seen = b""
        for chunk in self.container.logs(stream=True):
            seen += chunk
            if seen.count(b"listening on") > starts:
                return
        raise AssertionError(seen.decode())


@contextmanager
def running_registry(password=False):
    host = f"127.0.0.1:{free_port()}"
    container = (
        DockerContainer(_registry_image())
        .with_kwargs(network_mode="host", stop_signal="SIGKILL")
        .with_envs(
            REGISTRY_HTTP_ADDR=host,
            REGISTRY_STORAGE_DELETE_ENABLED="true",
            **(_WITH_PASSWORD if password else {}),
        )
        .waiting_for(LogMessageWaitStrategy("listening on").with_poll_interval(0.05))
    )
    with container, tempfile.TemporaryDirectory() as folder:
        env = docker_login(Path(folder), host, PASSWORD) if password else {}
        yield RunningRegistry(host, env, container.get_wrapped_container())


def docker_login(folder, host, password):
    """Write what `docker login` would, and return the variables that point at it."""
    login = base64.b64encode(f"{USER}:{password}".encode()).decode()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"auths": {host: {"auth": login}}}))
    return {"DOCKER_CONFIG": str(folder)}


def _registry_image():
    client = docker.from_env()
    try:
        client.images.get(_IMAGE)
    except docker.errors.ImageNotFound:
        repository, tag = _IMAGE.split(":")
        entry_point = 'ENTRYPOINT ["/bin/docker-registry", "serve", "/etc/registry.yml"]'
        client.api.import_image_from_data(_root_archive(), repository, tag, changes=[entry_point])
    return _IMAGE


def _root_archive():
    """The program, with this host's C library."""
    program = debian_files("docker-registry") / "usr/bin/docker-registry"
    linked = subprocess.run(["ldd", program], capture_output=True, text=True).stdout.split()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        archive.add(program, "bin/docker-registry")
        for library in (word for word in linked if word.startswith("/")):
            archive.add(library)
        for name, text in _FILES.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()
