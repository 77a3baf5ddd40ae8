"""Docker engines of our own, each with its own folders and socket. The host's is left alone."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import docker
import docker.errors
from filelock import FileLock

from imagebuild.engine.client import Engine
from tests.support.debian import archive_address, keyring
from tests.support.tools import CACHE

_ENGINE_PACKAGES = ("docker.io", "containerd")
_RESERVED_NETWORKS = [f"198.19.{number}." for number in range(200, 250)]  # for benchmarks


@dataclass(frozen=True)
class RunningEngine:
    folder: Path

    @property
    def env(self):
        return {"DOCKER_HOST": f"unix://{self.folder}/docker.sock"}

    def connect(self):
        return Engine(docker.APIClient(self.env["DOCKER_HOST"], timeout=600))


@contextmanager
def running_engine(release, *, isolated=False):
    """Release "20" is the host's program on overlay2; "28" is Debian unstable's, on containerd's.

    Containers have no bridge. An `isolated` engine has no network at all, not even our loopback.
    """
    path = os.environ["PATH"]
    if release == "28":
        root = _current_engine()
        path = f"{root}/usr/sbin:{root}/usr/bin:{path}"
    with ExitStack() as scope:
        folder = Path(scope.enter_context(tempfile.TemporaryDirectory(prefix="engine-")))
        engine = RunningEngine(folder)
        with ExitStack() as while_starting:
            bridge = "none" if isolated else while_starting.enter_context(_placeholder_bridge())
            _write_settings(folder, release, bridge)
            scope.enter_context(_daemons(folder, path, isolated))
            _wait_for(engine)
        yield engine


@contextmanager
def _placeholder_bridge():
    """An engine that is told to have no bridge deletes `docker0`, though it is another engine's.

    So it is given a bridge of its own, which is taken away once it has started.
    """
    if "docker0" not in _run("ip", "-brief", "link"):
        yield "none"
        return
    name = f"spare{secrets.token_hex(4)}"
    in_use = _run("ip", "route", "show", "table", "all")
    network = next(n for n in _RESERVED_NETWORKS if n not in in_use)
    _run("ip", "link", "add", name, "type", "bridge")
    try:
        _run("ip", "address", "add", f"{network}1/30", "dev", name, "noprefixroute")
        yield name
    finally:
        _run("ip", "link", "delete", name)


def _write_settings(folder, release, bridge):
    settings = {
        "hosts": [f"unix://{folder}/docker.sock"],
        "data-root": f"{folder}/data",
        "exec-root": f"{folder}/run",
        "pidfile": f"{folder}/docker.pid",
        "containerd": f"{folder}/containerd.sock",
        "bridge": bridge,
        "iptables": False,
        "ip-forward": False,
        "ip-masq": False,
    }
    if release == "28":
        settings["features"] = {"containerd-snapshotter": True}
    else:
        settings["storage-driver"] = "overlay2"
    (folder / "daemon.json").write_text(json.dumps(settings))
    (folder / "containerd.toml").write_text(
        f'version = 2\nroot = "{folder}/containerd"\nstate = "{folder}/state"\n'
        'disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n'
        f'[grpc]\naddress = "{folder}/containerd.sock"\n'
    )


@contextmanager
def _daemons(folder, path, isolated):
    """In a mount namespace, so that no mount outlives them."""
    script = (
        "containerd --config containerd.toml & "
        "until [ -S containerd.sock ]; do sleep 0.05; done; "
        "dockerd --config-file daemon.json"
    )
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(
            ["unshare", "--mount", *["--net"] * isolated, "sh", "-c", script],
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield
    finally:
        try:
            _remove_containers(RunningEngine(folder))
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _remove_containers(engine):
    """Their shims would outlive the daemons."""
    try:
        api = engine.connect().api
    except docker.errors.DockerException:
        return
    for container in api.containers(all=True):
        api.remove_container(container, force=True)


def _wait_for(engine):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        try:
            return engine.connect().api.ping()
        except docker.errors.DockerException:
            time.sleep(0.1)
    raise AssertionError(f"the engine did not start:\n{(engine.folder / 'log').read_text()}")


def _current_engine():
    """Its programs run on Debian 12 too. They come from the mirror that this host's apt uses."""
    root = CACHE / "debian-sid-engine"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{root}.lock"), tempfile.TemporaryDirectory(dir=CACHE) as name:
        if root.exists():
            return root
        work = Path(name)
        mirror = archive_address()
        (work / "sources.list").write_text(f"deb [signed-by={keyring()}] {mirror} sid main\n")
        (work / "lists/partial").mkdir(parents=True)
        settings = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": work / "lists",
            "Dir::Cache": work,
            "Acquire::Languages": "none",
            "Acquire::IndexTargets::deb::DEP-11::DefaultEnabled": "false",
        }
        apt_get = ["apt-get", "-q", *(f"-o{key}={value}" for key, value in settings.items())]
        _run(*apt_get, "update", "--error-on=any")
        _run(*apt_get, "download", *(f"{name}/sid" for name in _ENGINE_PACKAGES), cwd=work)
        for package in work.glob("*.deb"):
            _run("dpkg-deb", "--extract", package, work / "root")
        shutil.move(work / "root", root)
    return root


def _run(*command, cwd=None):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, f"{command[0]} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout
