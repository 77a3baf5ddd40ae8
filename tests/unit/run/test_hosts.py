"""`run` and `run.sh` on one table of hosts. The engine is a stand-in that each row describes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import pytest

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.claims import to_labels
from imagebuild.model.errors import EngineError
from imagebuild.model.layout import ENTRYPOINT
from imagebuild.model.service import Service
from imagebuild.run.host import find_engine
from tests.support.cli import COMMAND
from tests.support.hosts import OLD, V100, with_nvidia_smi, write_program

# `cdi` are the devices that start, `hook` says whether --gpus works, and `nofile` is the default.
ENGINE = f"""#!{sys.executable} -IS
import json, os, re, sys
host, words = json.loads(os.environ["HOST"]), sys.argv[1:]
line = " ".join(words)
if words[0] == "info":
    print(json.dumps(host["info"]) if "json" in line else "[]")
elif line.startswith("image inspect") and "--format" not in line:
    image = {{"Id": "sha256:1", "Architecture": "amd64", "Size": 1, "RootFS": {{}}}}
    print(json.dumps([image | {{"Config": {{"Labels": host["labels"]}}}}]))
elif words[0] == "run":
    if set(re.findall(r"nvidia.com/gpu=(\\w+)", line)) - set(host["cdi"]):
        sys.exit("unresolvable CDI devices")
    if "--gpus" in line and not host["hook"]:
        sys.exit('could not select device driver "" with capabilities: [[gpu]]')
    if "/proc/absent" in line:
        sys.exit("exec: /proc/absent: no such file or directory")
    if "/proc/self/limits" in line:
        print("Max open files %s %s files" % tuple(host["nofile"]))
        print("Max locked memory unlimited unlimited bytes")
    if "--interactive" in words:
        print(json.dumps(words))
"""
EVERY, GPU = ["0", "1", "all"], "nvidia.com/gpu"
BY_HOOK, BY_CDI = {("--gpus", "all")}, {("--device", f"{GPU}=all")}
HOSTS = {
    "the hook alone": ({"hook": True}, "all", BY_HOOK),
    "CDI and the hook": ({"hook": True, "cdi": EVERY, "file": (GPU, EVERY)}, "all", BY_CDI),
    "CDI by index": ({"cdi": EVERY, "file": (GPU, EVERY)}, "1", {("--device", f"{GPU}=1")}),
    "CDI for management only": (
        {"hook": True, "file": (f"management.{GPU}", EVERY)},
        "all",
        BY_HOOK,
    ),
    "CDI of an earlier driver": ({"hook": True, "file": (GPU, EVERY)}, "all", BY_HOOK),
    "WSL2": ({"hook": True, "cdi": ["all"], "file": (GPU, ["all"])}, "all", BY_CDI),
    "WSL2 by index": (
        {"hook": True, "cdi": ["all"], "file": (GPU, ["all"])},
        "0",
        {("--gpus", '"device=0"')},
    ),
    "a remote engine that lists CDI": ({"hook": True, "cdi": EVERY, "lists": EVERY}, "all", BY_CDI),
    "a remote engine that does not": ({"cdi": EVERY}, "all", BY_CDI),
    "no toolkit": ({}, "auto", set()),
    "Docker 29": ({"nofile": [1024, 524288]}, "none", {("--ulimit", "nofile=524288")}),
    "a rootless ceiling": ({"nofile": [1024, 4096]}, "none", {("--ulimit", "nofile=4096")}),
    "no ceiling": ({"nofile": [1024, 1073741816]}, "none", {("--ulimit", "nofile=524288")}),
}


@pytest.fixture
def start(tmp_path, no_registry):
    """Returns the engine's arguments for the container that a way of starting gives."""

    def start(way, row, *words, gpus="none", service=Service()):
        specs = tmp_path / "cdi"
        specs.mkdir(exist_ok=True)
        if "file" in row:
            kind, names = row["file"]
            devices = "".join(f'- name: "{name}"\n' for name in names)
            (specs / "nvidia.yaml").write_text(f"kind: {kind}\ndevices:\n{devices}")
        info = {"ServerVersion": "29.0.0", "DockerRootDir": "/", "CDISpecDirs": [str(specs)]}
        info["DiscoveredDevices"] = [{"ID": f"{GPU}={name}"} for name in row.get("lists", ())]
        labels = to_labels(replace(OLD, service=service))
        host = {"cdi": [], "hook": False, "nofile": [1048576] * 2, "info": info, "labels": labels}
        write_program(tmp_path / "bin", "docker", ENGINE)
        env = os.environ | with_nvidia_smi(tmp_path / "bin", V100)
        env |= {"HOST": json.dumps(host | row), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = [*COMMAND, "run", "--engine=docker", f"--gpus={gpus}", "image:1", *words]
        if way == "run.sh":
            [script] = launcher_files("docker", Launch("image:1", "n", service=service)).values()
            (tmp_path / "run.sh").write_bytes(script.data)
            command = ["sh", "run.sh", *words]
            env["IMAGEBUILD_GPUS"] = gpus
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return start


@pytest.mark.parametrize("way", ["run", "run.sh"])
@pytest.mark.parametrize(("row", "gpus", "expected"), HOSTS.values(), ids=HOSTS)
def test_each_host_gets_its_gpus_and_open_files(start, way, row, gpus, expected):
    pairs = pairwise(start(way, row, gpus=gpus))
    assert {(f, v) for f, v in pairs if f == "--gpus" or v.startswith((GPU, "nofile"))} == expected


def test_an_entry_point_gets_the_arguments_in_its_own_folder_unless_it_is_replaced(start):
    service = Service(working_dir="/app", entrypoint=("python", "app.py"))
    for way in ("run", "run.sh"):
        words = start(way, {}, "input", service=service)
        assert words[-2:] == ["image:1", "input"]
        assert ("--workdir", "/app") in pairwise(words)
    words = start("run", {}, "--entrypoint=ls", "input", service=service)
    assert words[-4:] == [f"--entrypoint={ENTRYPOINT}", "image:1", "ls", "input"]
    assert ("--workdir", "/workspace") in pairwise(words)


def test_a_silent_docker_host_rules_out_podman_but_not_apptainer(tmp_path, monkeypatch):
    """`build` does without an engine there, so its image must run."""
    write_program(tmp_path, "docker", "#!/bin/sh\nexit 1\n")
    write_program(tmp_path, "podman", """#!/bin/sh\necho '{"host": {}}'\n""")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    assert find_engine().name == "podman"

    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    with pytest.raises(EngineError, match="No container engine answers"):
        find_engine()
    write_program(tmp_path, "apptainer", "#!/bin/sh\n")
    assert find_engine() is None
    with pytest.raises(EngineError, match="No container engine answers"):
        find_engine("docker")
