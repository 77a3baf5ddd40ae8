"""`--builder`, with buildx's remote driver talking to the BuildKit inside a second engine."""

import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest

from imagebuild.build.buildkit import site_buildx
from imagebuild.site.settings import load_site
from tests.support.engines import running_engine
from tests.support.workspace import TORCH_ID

UPGRADE = b"POST /grpc HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"


def copy(source, destination):
    with suppress(OSError):
        while data := source.recv(2**16):
            destination.sendall(data)
        destination.shutdown(socket.SHUT_WR)


@contextmanager
def buildkit_of(engine):
    """An address that speaks as buildkitd does. An engine offers that after an HTTP upgrade."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as inner:
                inner.connect(str(engine.folder / "docker.sock"))
                inner.sendall(UPGRADE)
                answer = b""
                while not answer.endswith(b"\r\n\r\n"):
                    answer += inner.recv(1)
                threading.Thread(target=copy, args=(inner, self.request), daemon=True).start()
                copy(self.request, inner)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.mark.slow
def test_a_remote_builders_image_is_verified_and_tagged_here(workspace, engine, tmp_path):
    buildx = site_buildx(load_site(), None, print)
    env = {"BUILDX_CONFIG": str(tmp_path / "buildx")}
    with running_engine("28") as remote, buildkit_of(remote) as address:
        create = [*buildx.program, "create", "--name=far", "--driver=remote", address]
        subprocess.run(create, env={**buildx.environment, **env}, check=True)
        result = workspace.build("--builder", "far", env=env)[TORCH_ID]
        assert remote.connect().api.df()["BuildCache"]
    assert result["status"] == "built"
    assert "passed" in {check["status"] for check in result["checks"]}
    assert engine.image(result["reference"]).id == result["image"]


def test_an_unknown_builder_is_named(workspace):
    assert "absent" in workspace.run("build", "--builder", "absent", status=3).stderr
