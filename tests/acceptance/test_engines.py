"""Jobs on separate empty engines, of each kind. The made-up torch keeps it short."""

import json
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from tests.support.containers import docker
from tests.support.engines import running_engine
from tests.support.fake_torch import write_stack
from tests.support.git import write_files
from tests.support.index import serve_index
from tests.support.podman import podman_in
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID, Workspace


@pytest.fixture(scope="module")
def site_env(tmp_path_factory, engine):
    write_stack(folder := tmp_path_factory.mktemp("wheels"))
    with serve_index(folder) as index:
        yield {"IMAGEBUILD_PYTHON_INDEX": index.url}


def test_jobs_that_know_nothing_of_each_other_share_nvidias_layers(site_env, tmp_path):
    with running_registry() as server, running_engine("28") as third:
        for release, python in (("20", "3.11"), ("28", "3.12")):
            # With a repository each, neither can start from the other's system image.
            folder, name = tmp_path / python, f"{server.host}/py{python}"
            folder.mkdir()
            with running_engine(release) as own:
                env = site_env | own.env | {"XDG_CACHE_HOME": str(folder / "cache")}
                [built] = (
                    Workspace(folder, env, name).write({"python": python}).build("--push").values()
                )
            docker("pull", built["reference"], env=os.environ | third.env)
        snapshots = third.folder / "containerd/io.containerd.snapshotter.v1.overlayfs/snapshots"
        libraries = Counter(path.name for path in snapshots.glob("*/fs/opt/nvidia/*/*/lib/*.so.*"))
        pythons = [path.name for path in snapshots.glob("*/fs/opt/python/bin/python3.1?")]
    assert sorted(pythons) == ["python3.11", "python3.12"]
    assert {"libcublas.so.12", "libcudnn.so.9", "libnccl.so.2"} <= libraries.keys()
    assert set(libraries.values()) == {1}


def test_podman_builds_verifies_pushes_exports_and_cleans(site_env, tmp_path):
    with tempfile.TemporaryDirectory(prefix="podman-") as home, running_registry() as server:
        env = site_env | podman_in(Path(home), "overlay") | {"DOCKER_HOST": "unix:///absent.sock"}
        env |= {"IMAGEBUILD_ENGINE": "podman", "IMAGEBUILD_REPOSITORY": f"{server.host}/ml"}
        workspace = Workspace(write_files(tmp_path, {"app/main.py": "print(1)"}), env)
        settings = {"project": "app", "command": "python main.py", "healthcheck": "true"}
        try:
            assert workspace.write(**settings).build("--push")[TORCH_ID]["digest"]
            (workspace / "app/main.py").write_text("print(2)")
            assert "linking" not in (workspace / workspace.build()[TORCH_ID]["log"]).read_text()
            assert workspace.run("run").stdout == "2\n"
            assert json.loads(workspace.run("verify", TORCH_ID, "--json").stdout)["passed"]
            assert (
                json.loads(workspace.run("push", "--json").stdout)["images"][0]["uploaded"] < 10**6
            )
            workspace.run("export", TORCH_ID, "-o", "image.tar")
            assert docker("load", "-i", workspace / "image.tar").stdout.startswith("Loaded")
            docker("rmi", f"{workspace.repository}:{TORCH_ID}")

            failed = workspace.write(steps=["echo it broke; false"]).build(status=1)[TORCH_ID]
            assert "it broke" in failed["error"]["message"]
            assert f"{workspace.repository}:{TORCH_ID}" in workspace.run("clean", "*").stdout
            assert "not built" not in workspace.run("list").stdout
            assert "local" not in workspace.run("list").stdout
        finally:
            subprocess.run(["umount", "--quiet", f"{home}/store/overlay"])
