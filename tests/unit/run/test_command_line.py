"""`doctor`, `launcher` and `run --dry-run` on a machine with no engine."""

import json
from dataclasses import replace

import pytest
import yaml

from imagebuild.model.sizes import GIB, MIB
from imagebuild.run.diagnosis import diagnose
from imagebuild.run.host import Host, HostEngine, HostGpu
from tests.support.cli import imagebuild
from tests.support.hosts import V100, with_nvidia_smi

MATRIX = """
version: 1
repository: 127.0.0.1:1/ml
runtime: {shm_size: 2g, ipc: private}
include:
  - {framework: torch==2.6.0, cuda: 12.4, python: 3.12}
  - {framework: torch==2.9.1, cuda: 13.0, python: 3.12, runtime: {ipc: host}}
"""
OLD_ID, NEW_ID = "torch2.6.0-cuda12.4-py3.12", "torch2.9.1-cuda13.0-py3.12"


@pytest.fixture
def call(tmp_path):
    (tmp_path / "matrix.yaml").write_text(MATRIX)
    with_nvidia_smi(tmp_path / "bin", V100)

    def call(*arguments, status=0):
        return imagebuild(*arguments, cwd=tmp_path, env={"PATH": f"{tmp_path}/bin"}, status=status)

    return call


def test_doctor_needs_no_engine_and_its_profile_travels(call, tmp_path):
    printed = call("doctor", "--json").stdout
    (tmp_path / "node.json").write_text(printed)
    (tmp_path / "bin/nvidia-smi").unlink()

    profile = json.loads(printed)
    assert (profile["driver"], profile["engine"]) == ("535.104.05", None)
    assert "no-engine" in [finding["cause"] for finding in profile["findings"]]
    assert [(i["id"], i["verdict"] == "refused") for i in profile["images"]] == [
        (OLD_ID, False),
        (NEW_ID, True),
    ]
    assert call("doctor", "--host", "node.json", "--json").stdout == printed


@pytest.mark.parametrize(
    ("changes", "cause", "status"),
    [
        ({"fabric_manager": "stopped"}, "fabric-manager", "failed"),
        ({"driver_problem": "Driver/library version mismatch"}, "no-gpu-access", "failed"),
        ({"engine": HostEngine("docker")}, "no-gpu-access", "warn"),
        ({"shm_size": 64 * MIB}, "shm-too-small", "warn"),
        ({"memlock": 65536}, "memlock-too-low", "warn"),
        ({"disk_free": GIB}, "disk-full", "warn"),
    ],
)
def test_each_fault_of_a_host_has_a_remedy(changes, cause, status):
    healthy = Host((HostGpu(0, "H800", "9.0"),), "535.104.05", engine=HostEngine("apptainer"))

    [topic] = [topic for topic in diagnose(replace(healthy, **changes)) if topic.finding]

    assert (topic.finding.cause, topic.status) == (cause, status)
    assert topic.finding.remedy


def test_a_dry_run_needs_an_engine_unless_a_profile_describes_one(call, tmp_path):
    profile = {"format": 1, "gpus": [], "engine": {"name": "podman"}}
    (tmp_path / "node.json").write_text(json.dumps(profile))

    assert call("run", OLD_ID, "--dry-run", "--host", "node.json").stdout.startswith("podman run")
    assert "No container engine" in call("run", OLD_ID, "--dry-run", status=3).stderr


def test_a_launcher_for_an_id_needs_only_the_matrix(call):
    def pod(id_, *more):
        job = yaml.safe_load(call("launcher", id_, "--for", "kubernetes", *more).stdout)
        return job["spec"]["template"]["spec"]

    plain = pod(OLD_ID, "--", "python", "-c", "1")

    assert plain["containers"][0]["image"] == f"127.0.0.1:1/ml:{OLD_ID}"
    assert plain["containers"][0]["args"] == ["python", "-c", "1"]
    assert plain["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": 1}}
    assert plain["volumes"][0]["emptyDir"]["sizeLimit"] == "2Gi"
    assert pod(f"127.0.0.1:1/ml:{NEW_ID}")["hostIPC"]


def test_a_launcher_for_an_id_is_checked_against_the_named_host(call, tmp_path):
    gpus = [{"index": 0, "name": "V100", "capability": "7.0"}]
    (tmp_path / "node.json").write_text(json.dumps({"format": 1, "gpus": gpus}))

    said = call("launcher", NEW_ID, "--for", "slurm", "--host", "node.json").stderr

    assert "CUDA 13.0 no longer supports" in said


def test_torchrun_is_the_default_only_where_it_exists(call, tmp_path):
    jax = "  - {framework: jax==0.6.2, cuda: 12.8, python: 3.12}\n"
    (tmp_path / "matrix.yaml").write_text(MATRIX + jax)

    def script(id_):
        return call("launcher", id_, "--for", "slurm", "--nodes", "2").stdout

    assert "set -- torchrun" in script(OLD_ID)
    assert "set -- torchrun" not in script("jax0.6.2-cuda12.8-py3.12")


def test_a_launcher_replaces_its_own_files_and_no_others(call, tmp_path):
    arguments = ["launcher", OLD_ID, "--for", "module", "--image", "/apps/t.sif", "-o", "apps"]
    call(*arguments)
    python = tmp_path / "apps/wrappers" / OLD_ID / "python"
    assert b"/apps/t.sif" in python.with_name("in-image").read_bytes()
    python.write_text("mine")

    assert "imagebuild did not write it" in call(*arguments, status=2).stderr
    assert python.read_text() == "mine"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["launcher", OLD_ID + "0", "--for", "slurm"], 2, f"Did you mean {OLD_ID}"),
        (["launcher", OLD_ID, "--for", "pbs"], 2, "no launcher for 'pbs'"),
        (["launcher", OLD_ID, "--for", "compose", "--image", "t.sif"], 2, "cannot start the file"),
        (["launcher", "UPPER:case", "--for", "docker"], 2, "is not an image reference"),
        (["run", OLD_ID, "-v", "/absent:/data"], 2, "no /absent to mount"),
        (["run", OLD_ID], 3, "No container engine is installed"),
    ],
)
def test_mistakes_get_one_clear_message(call, arguments, status, message):
    assert message in call(*arguments, status=status).stderr


def test_a_module_with_a_name_of_its_own_keeps_torchrun(call, tmp_path):
    call("launcher", OLD_ID, "--for", "module", "--name", "myjob", "-o", "apps")
    assert (tmp_path / "apps/wrappers/myjob/torchrun").is_file()
