"""`run` and `run.sh` on one table of hosts. The engine is a stand-in that each row describes."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from itertools import pairwise

import pytest

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.claims import to_labels
from imagebuild.model.errors import EngineError
from imagebuild.model.layout import ENTRYPOINT
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.service import Service
from imagebuild.model.sizes import GIB
from imagebuild.run.host import find_engine
from tests.support.cli import COMMAND, imagebuild
from tests.support.hosts import OLD, V100, with_nvidia_smi, write_program

# `cdi` are the devices that start. `refuses` has the engine's answer to each flag that it does not
# take, `works` names those that it takes after all, and `nofile` and `memlock` are its limits.
ENGINE = f"""#!{sys.executable} -IS
import json, os, re, sys
host, words = json.loads(os.environ["HOST"]), sys.argv[1:]
line = " ".join(words)
if words[0] == "info":
    print(json.dumps(host["info"]) if "json" in line else host["summary"])
elif words[0] == "network":
    sys.exit(not host["bridge"])
elif line.startswith("image inspect") and "--format" not in line:
    image = {{"Id": "sha256:1", "Architecture": "amd64", "Size": 1, "RootFS": {{}}}}
    print(json.dumps([image | {{"Config": {{"Labels": host["labels"]}}}}]))
elif words[0] == "run":
    if set(re.findall(r"nvidia.com/gpu=(\\w+)", line)) - set(host["cdi"]):
        sys.exit("unresolvable CDI devices")
    for flag, answer in host["refuses"].items():
        if flag in words and flag not in host["works"]:
            sys.exit(answer)
    if "/proc/absent" in line:
        sys.exit("exec: /proc/absent: no such file or directory")
    if "/proc/self/limits" in line:
        print("Max open files %s %s files" % tuple(host["nofile"]))
        print("Max locked memory %s %s bytes" % (host["memlock"], host["memlock"]))
    if "--interactive" in words:
        print(json.dumps(words))
"""
EVERY, GPU = ["0", "1", "all"], "nvidia.com/gpu"
NO_TOOLKIT = {
    "--gpus": 'could not select device driver "" with capabilities: [[gpu]]',
    "--runtime": "unknown or invalid runtime name: nvidia",
}
MISMATCH = "nvidia-container-cli: initialization error: driver/library version mismatch"
WITH_RUNTIME = {"Runtimes": {"nvidia": {}}}
SNAP = WITH_RUNTIME | {"OperatingSystem": "Ubuntu Core 24", "DockerRootDir": "/var/snap/docker/x"}
BY_HOOK, BY_CDI = "--gpus all", f"--device {GPU}=all"
# A row expects these flags only if it names them.
UNUSUAL = ("--gpus", "--device", "--runtime", "--ulimit nofile", "--network", "--userns")


@dataclass(frozen=True)
class Row:
    """A host, and what a container must get there."""

    gets: tuple = ()  # flags with their values
    says: tuple = ()  # a part of each warning
    gpus: str = "all"
    engine: str = "docker"
    cdi: list = field(default_factory=list)
    file: tuple = ()  # the kind and the devices of a CDI file
    lists: list = field(default_factory=list)  # the devices that the engine has discovered
    works: tuple = ()
    refuses: dict = field(default_factory=lambda: NO_TOOLKIT)
    info: dict = field(default_factory=dict)
    uids: int = 0  # the ranges of a rootless Podman
    bridge: bool = True
    nofile: tuple = (1048576, 1048576)
    memlock: str = "unlimited"


HOOK, WSL2 = Row(works=("--gpus",)), Row(works=("--gpus",), cdi=["all"], file=(GPU, ["all"]))
CPU, PODMAN = Row(gpus="none"), Row(engine="podman", cdi=EVERY)
HOSTS = {
    "the hook alone": replace(HOOK, gets=(BY_HOOK,)),
    "CDI and the hook": replace(HOOK, gets=(BY_CDI,), cdi=EVERY, file=(GPU, EVERY)),
    "CDI by index": Row((f"--device {GPU}=1",), gpus="1", cdi=EVERY, file=(GPU, EVERY)),
    "CDI for management only": replace(HOOK, gets=(BY_HOOK,), file=(f"management.{GPU}", EVERY)),
    "CDI of an earlier driver": replace(HOOK, gets=(BY_HOOK,), file=(GPU, EVERY)),
    "WSL2": replace(WSL2, gets=(BY_CDI,)),
    "WSL2 by index": replace(WSL2, gets=('--gpus "device=0"',), gpus="0"),
    "a remote engine that lists CDI": replace(HOOK, gets=(BY_CDI,), cdi=EVERY, lists=EVERY),
    "a remote engine that does not": replace(HOOK, gets=(BY_CDI,), cdi=EVERY, info=WITH_RUNTIME),
    "no toolkit": Row(says=("on the CPU",), gpus="auto"),
    "a toolkit that fails": Row(
        says=(MISMATCH,),
        gpus="auto",
        refuses=dict.fromkeys(NO_TOOLKIT, MISMATCH),
        info=WITH_RUNTIME,
    ),
    "NVIDIA's runtime alone": Row(
        ("--runtime nvidia", "--env NVIDIA_VISIBLE_DEVICES=1"),
        gpus="1",
        works=("--runtime",),
        info=WITH_RUNTIME,
    ),
    "the snap, in /tmp": Row(
        ("--runtime nvidia",), ("snap cannot see",), works=("--runtime",), info=SNAP
    ),
    "Docker 29": replace(CPU, gets=("--ulimit nofile=524288",), nofile=(1024, 524288)),
    "no ceiling": replace(CPU, gets=("--ulimit nofile=524288",), nofile=(1024, 1073741816)),
    "rootless Docker": replace(
        CPU,
        gets=("--ulimit nofile=4096", "--ulimit memlock=65536", "--user 0:0"),
        says=("memlock",),
        info={"SecurityOptions": ["name=rootless"]},
        nofile=(1024, 4096),
        memlock="65536",
    ),
    "no bridge": replace(CPU, gets=("--network host",), says=("no usable bridge",), bridge=False),
    "Podman": replace(PODMAN, gets=(BY_CDI, "--security-opt label=disable")),
    "Podman 4, which ignores --gpus": Row(
        says=("on the CPU",), gpus="auto", engine="podman", works=("--gpus",)
    ),
    "rootless Podman": replace(PODMAN, gets=(BY_CDI, "--userns keep-id"), uids=2),
    "Podman with one uid and no init": replace(
        PODMAN,
        gets=(BY_CDI, "--user 0:0"),
        says=("catatonit",),
        uids=1,
        refuses={"--init": "lookup init binary: not found"},
    ),
}


def described(row, specs):
    """What the engine says of itself: as JSON, and in the words that the script asks for."""
    if row.engine == "podman":
        host = {"hostname": "node", "security": {"rootless": bool(row.uids)}}
        host["idMappings"] = {"uidmap": [{}] * row.uids}
        info = {"host": host, "store": {"graphRoot": "/"}, "version": {"Version": "4.9.3"}}
        return {"info": info, "summary": f"{json.dumps(bool(row.uids))} {row.uids}"}
    info = {"ServerVersion": "29.0.0", "DockerRootDir": "/", "CDISpecDirs": [str(specs)]} | row.info
    info["DiscoveredDevices"] = [{"ID": f"{GPU}={name}"} for name in row.lists]
    keys = ("SecurityOptions", "OperatingSystem", "DockerRootDir")
    return {"info": info, "summary": " ".join(str(info.get(key)) for key in keys)}


@pytest.fixture
def start(tmp_path, no_registry):
    """Returns the engine's arguments for the container, and the warnings of the start."""

    def start(way, row, *words, service=Service(), cache=None):
        specs = tmp_path / "cdi"
        specs.mkdir(exist_ok=True)
        if row.file:
            kind, names = row.file
            devices = "".join(f'- name: "{name}"\n' for name in names)
            (specs / "nvidia.yaml").write_text(f"kind: {kind}\ndevices:\n{devices}")
        needs = RuntimeNeeds(shm_size=GIB, infiniband="none")
        labels = to_labels(replace(OLD, needs=needs, service=service))
        write_program(tmp_path / "bin", row.engine, ENGINE)
        env = os.environ | with_nvidia_smi(tmp_path / "bin", V100.replace("535.", "570."))
        env["HOST"] = json.dumps(vars(row) | described(row, specs) | {"labels": labels})
        env["XDG_CACHE_HOME"] = str(tmp_path / (cache or f"cache of {way}"))
        command = [*COMMAND, "run", f"--engine={row.engine}", f"--gpus={row.gpus}", "image:1"]
        if way == "run.sh":
            launch = Launch("image:1", "n", needs, service=service)
            [script] = launcher_files(row.engine, launch).values()
            (tmp_path / "run.sh").write_bytes(script.data)
            command = ["sh", "run.sh"]
            env["IMAGEBUILD_GPUS"] = row.gpus
        done = subprocess.run(
            [*command, *words], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), done.stderr.splitlines()

    return start


def flags_in(words):
    """Each flag with its value, less the mounts from a cache, which each way has its own of."""
    flags = set()
    for word, value in pairwise(words):
        if word.startswith("--") and "cache of" not in value:
            flags.add(word if value.startswith("--") else f"{word} {value}")
    return flags - {f"--group-add {os.getgid()}"}  # the user has that group anyway


@pytest.mark.parametrize("row", HOSTS.values(), ids=HOSTS)
def test_both_ways_give_each_host_the_same_flags_and_warnings(start, row):
    given = []
    for way in ("run", "run.sh"):
        words, warnings = start(way, row)
        given.append(flags := flags_in(words))
        assert {f for f in flags if f in row.gets or f.startswith(UNUSUAL)} == set(row.gets), way
        assert len(warnings) == len(row.says), warnings
        assert all(part in line for part, line in zip(row.says, warnings, strict=True)), warnings
    assert given[0] == given[1]


@pytest.mark.parametrize("ways", [("run", "run.sh"), ("run.sh", "run")])
def test_a_fact_about_the_host_is_told_once_until_it_changes(start, ways):
    row = Row(gpus="auto", bridge=False, memlock="65536")

    assert len(start(ways[0], row, cache="shared")[1]) == 3
    [again] = start(ways[1], row, cache="shared")[1]
    assert "on the CPU" in again  # which is about this run
    assert "memlock" in start("run.sh", replace(row, memlock="8388608"), cache="shared")[1][-1]


@pytest.mark.parametrize("way", ["run", "run.sh"])
def test_every_truncated_file_in_the_cache_is_made_again(start, way, tmp_path):
    row = replace(HOSTS["rootless Docker"], gpus="all", works=("--gpus",))
    words, _ = start(way, row, cache="cache")
    files = {path: path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file()}
    for path, data in files.items():
        path.write_bytes(data[: len(data) // 2])

    assert start(way, row, cache="cache")[0] == words
    assert {path: path.read_bytes() for path in files} == files


def test_doctor_names_the_snap_and_guesses_its_route_with_no_image(tmp_path):
    row = Row(info=SNAP)
    env = write_program(tmp_path, "docker", ENGINE)
    env |= {
        "HOST": json.dumps(vars(row) | described(row, tmp_path)),
        "XDG_CACHE_HOME": str(tmp_path),
    }

    printed = imagebuild("doctor", env=env, cwd=tmp_path).stdout

    assert "docker 29.0.0, a snap" in printed
    assert "NVIDIA's runtime" in printed
    assert "can mount only what is in /home" in printed


def test_an_entry_point_gets_the_arguments_in_its_own_folder_unless_it_is_replaced(start):
    service = Service(working_dir="/app", entrypoint=("python", "app.py"))
    for way in ("run", "run.sh"):
        words, _ = start(way, CPU, "input", service=service)
        assert words[-2:] == ["image:1", "input"]
        assert ("--workdir", "/app") in pairwise(words)
    words, _ = start("run", CPU, "--entrypoint=ls", "input", service=service)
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
