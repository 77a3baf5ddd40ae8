"""The real Compose, on an engine of our own with a stand-in GPU."""

import json
import os

import pytest

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch, Mount
from imagebuild.model.needs import RunDefaults
from imagebuild.model.service import Service
from imagebuild.model.sizes import MIB
from imagebuild.util.files import write_atomically
from tests.support.engines import running_engine
from tests.support.hosts import AWKWARD, with_gpu_hook
from tests.support.processes import output_of
from tests.support.small_image import load, read_report, small_image
from tests.support.tools import conda_program

pytestmark = pytest.mark.extended


def test_the_service_gets_its_needs(write_launcher, data_folder, tmp_path, monkeypatch):
    compose = conda_program("docker-compose") / "bin/docker-compose"
    file = write_launcher(
        "compose",
        "small:1",
        needs={"memlock": MIB},
        command=("report", *AWKWARD, "y", "1e3"),
        mounts=(Mount(str(data_folder), "/data", read_only=True),),
        variables=(("TEXT", " ".join(AWKWARD[:6])),),
        gpu_count=2,
    )
    (tmp_path / "site.yaml").write_text("services: {main: {network_mode: none}}")
    monkeypatch.setenv("PATH", with_gpu_hook(tmp_path / "hook")["PATH"])

    with running_engine("20") as engine:
        env = os.environ | engine.env | {"IMAGEBUILD_USER": "12345:12345", "PWD": str(data_folder)}
        load(small_image(), "small:1", env=env)
        files = ["-f", file, "-f", tmp_path / "site.yaml"]
        said = output_of(compose, *files, "run", "--rm", "main", env=env, cwd=data_folder)

    report = read_report(said)
    assert (report["shm_kib"], report["stack_kib"]) == (str(1024**2), str(32 * 1024))
    assert (report["memlock_kib"], report["gpus"], report["uid"]) == ("1024", "0,1", "12345")
    assert report["arguments"] == [*AWKWARD, "y", "1e3"]
    assert report["TEXT"] == " ".join(AWKWARD[:6])
    assert report["data"] == report["files"] == "samples.bin"


def test_a_matrixs_mounts_ports_and_variables_reach_compose_and_editors(tmp_path):
    defaults = RunDefaults(("./data:/data", "~/m:/m:ro", "kept:/k"), ("8888",), ("TOKEN", "A=$b"))
    launch = Launch("small:1", "small", service=Service(ports=("8000",))).with_defaults(
        defaults, None
    )
    [file] = launcher_files("compose", launch).values()
    write_atomically(path := tmp_path / "dockerfiles/small/compose.yaml", file.data)
    compose = conda_program("docker-compose") / "bin/docker-compose"

    said = output_of(
        compose, "-f", path, "config", "--format=json", env={"HOME": "/h", "TOKEN": "t"}
    )

    service = json.loads(said)["services"]["main"]
    assert [each["source"] for each in service["volumes"][1:]] == [
        f"{tmp_path}/data",
        "/h/m",
        "kept",
    ]
    assert [(each["host_ip"], each["target"]) for each in service["ports"]] == [("127.0.0.1", 8888)]
    assert (service["environment"]["TOKEN"], service["environment"]["A"]) == ("t", "$$b")
    editor = json.loads(launcher_files("devcontainer", launch)["devcontainer.json"].data)
    assert "type=bind,source=${localWorkspaceFolder}/data,destination=/data" in editor["mounts"]
    assert (editor["forwardPorts"], editor["runArgs"][:2]) == ([8000, 8888], ["--shm-size", "8g"])
