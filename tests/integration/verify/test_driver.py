"""NVIDIA's real user-mode driver, lent to an image whose framework links to it as Paddle 3 does."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

from imagebuild.model.layout import site_packages
from imagebuild.verification.container import DRIVER_FOLDER, DRIVER_PACKAGES
from tests.support.cli import imagebuild
from tests.support.containers import output_in
from tests.support.fake_torch import PACKAGE
from tests.support.index import serve_index
from tests.support.sabotage import altered

pytestmark = pytest.mark.extended

NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE. The toolkit's stub answers 34
NEEDS_THE_DRIVER = f"""
import os
assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == {NO_DEVICE}
"""


@pytest.fixture(scope="module")
def image(engine, built_image):
    files = {f"{site_packages('3.12')}/torch/__init__.py": PACKAGE.read_text() + NEEDS_THE_DRIVER}
    with altered(engine, built_image, files=files, env={"LD_LIBRARY_PATH": "/own"}) as image:
        yield image


def static_checks(image, **env):
    report = json.loads(imagebuild("verify", image, "--json", env=env).stdout)
    return {check["name"]: check for check in report["checks"] if check["tier"] == "static"}


@contextmanager
def over_tcp(engine):
    """The engine's address as a remote one has it."""

    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def serve(server):
        with suppress(OSError):
            while client := server.accept()[0]:
                daemon = socket.socket(socket.AF_UNIX)
                daemon.connect(engine.api.get_adapter(engine.api.base_url).socket_path)
                for ends in ((client, daemon), (daemon, client)):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve, args=[server], daemon=True).start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"


def test_it_comes_through_a_mirror_once_and_reaches_a_remote_engine(engine, image, tmp_path):
    volumes = engine.api.volumes()["Volumes"]
    with serve_index(tmp_path) as mirror, over_tcp(engine) as address:
        env = {"IMAGEBUILD_CONDA_CHANNEL": mirror.conda_url, "DOCKER_HOST": address}
        for _ in range(2):
            checks = static_checks(image, XDG_CACHE_HOME=str(tmp_path), **env)
            assert {check["status"] for check in checks.values()} == {"passed"}
            [library] = tmp_path.glob("imagebuild/tools/driver-*/libcuda.so.1")
            library.write_bytes(library.read_bytes()[:4096])  # which the next run must mend
    asked = [path for _, path, _ in mirror.requests]
    assert asked == [f"/conda-forge/{DRIVER_PACKAGES['amd64'].filename}"]
    assert output_in(image, "sh", "-c", f"test -e {DRIVER_FOLDER} || echo absent") == "absent"
    assert engine.api.volumes()["Volumes"] == volumes


@pytest.mark.parametrize(("content", "reason"), [(None, "404"), (b"another file", "has the hash")])
def test_without_it_what_needs_it_is_skipped_and_says_why(image, tmp_path, content, reason):
    if content:
        served = tmp_path / "channel" / DRIVER_PACKAGES["amd64"].filename
        served.parent.mkdir(parents=True)
        served.write_bytes(content)
    channel = (tmp_path / "channel").as_uri()
    checks = static_checks(image, XDG_CACHE_HOME=str(tmp_path), IMAGEBUILD_CONDA_CHANNEL=channel)
    assert checks["native-libraries"]["status"] == "passed"
    for name in ("framework", "cuda-build", "cudnn", "computation", "any-user"):
        assert checks[name]["status"] == "skipped"
        assert "libcuda.so.1" in checks[name]["detail"]
        assert reason in checks[name]["detail"]
