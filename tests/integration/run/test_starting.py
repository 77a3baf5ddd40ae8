"""`run.sh` and `imagebuild run` must give a container the same things."""

import os
import pty
import shutil
import signal
import subprocess
from itertools import pairwise

import pytest

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import GIB, MIB
from tests.support.cli import COMMAND
from tests.support.hosts import AWKWARD, V100, with_nvidia_smi
from tests.support.small_image import own_namespace, read_report

WAYS = ["run.sh", "imagebuild run"]


@pytest.fixture(params=WAYS)
def starter(request, tmp_path, folder):
    return starter_for(request.param, tmp_path, folder)


def starter_for(way, tmp_path, folder):
    """Gives the arguments for Popen. A setting is a variable for one, an option for the other."""

    def arguments(image, *command, env=None, **settings):
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | (env or {})
        if way == "run.sh":
            launch = Launch("elsewhere:1", "small", RuntimeNeeds(shm_size=GIB, stack=32 * MIB))
            script = tmp_path / "run.sh"
            script.write_bytes(launcher_files("docker", launch)["run.sh"].data)
            env |= {f"IMAGEBUILD_{k.upper()}": v for k, v in (settings | {"image": image}).items()}
            return {"args": ["sh", script, *command], "env": env, "cwd": folder, "text": True}
        options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
        words = [*COMMAND, "run", *options, image, "--", *command]
        return {"args": words, "env": env, "cwd": folder, "text": True}

    return arguments


def finish(arguments, status=0, stdin=""):
    result = subprocess.run(**arguments, input=stdin, capture_output=True, timeout=120)
    assert result.returncode == status, result.stderr
    return result


def test_needs_and_text_arrive_and_the_command_runs_once(starter, image, memlock_kib, folder):
    script = 'cat >> ran; report "$@"; exit 7'
    arguments = starter(image, "sh", "-c", script, "sh", *AWKWARD)

    result = finish(arguments, status=7, stdin="once\n")

    report = read_report(result.stdout)
    assert (report["shm_kib"], report["stack_kib"]) == (str(1024**2), str(32 * 1024))
    assert report["memlock_kib"] == memlock_kib
    assert ("memlock" in result.stderr) == (memlock_kib != "unlimited")
    assert report["arguments"] == AWKWARD
    assert (folder / "ran").read_text() == "once\n"
    assert (report["uid"], report["home"], report["terminal"]) == (str(os.getuid()), "writable", "")
    assert report["first_process"] == "docker-init"
    assert report["ipc"] != own_namespace("ipc")
    assert (report["IMAGEBUILD_LAUNCHED"], report["NVIDIA_VISIBLE_DEVICES"]) == ("1", "void")
    assert "on the CPU" in result.stderr


def test_gpus_by_index_on_an_engine_with_no_bridge(starter, gpu_engine, gpu_image, tmp_path):
    env = gpu_engine | with_nvidia_smi(tmp_path / "bin", V100)

    result = finish(starter(gpu_image, env=env, gpus="0,1", ipc="host"))

    report = read_report(result.stdout)
    assert report["gpus"] == "0,1"
    assert report["ipc"] == own_namespace("ipc")
    assert report["network"] == own_namespace("net")
    assert "no usable bridge" in result.stderr


def test_gpus_that_were_asked_for_are_not_gone_without(starter, image, folder):
    result = finish(starter(image, "touch", "ran", gpus="all"), status=1)

    assert "GPUs were asked for" in result.stderr
    assert not (folder / "ran").exists()


def test_a_terminal_is_passed_on(starter, gpu_engine, gpu_image, folder):
    ours, theirs = pty.openpty()
    arguments = starter(gpu_image, "sh", "-c", "tty > terminal", env=gpu_engine, gpus="none")
    try:
        subprocess.run(**arguments, stdin=theirs, stdout=theirs, check=True, timeout=120)
    finally:
        os.close(ours)
        os.close(theirs)

    assert (folder / "terminal").read_text().startswith("/dev/")


def test_a_signal_reaches_the_program_and_leaves_no_container(starter, gpu_engine, gpu_image):
    script = "trap 'exit 42' TERM; echo ready; sleep 100 & wait"
    arguments = starter(gpu_image, "sh", "-c", script, env=gpu_engine, gpus="none")

    with subprocess.Popen(**arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=60) == 42

    assert subprocess.check_output(["docker", "ps", "-aq"], env=arguments["env"]) == b""


def test_no_engine_is_one_clear_message(starter, tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}

    result = finish(starter("small:1", env=env), status=3)

    assert result.stderr.startswith("error: No container engine answers.")


def flags_given(arguments, image, tmp_path):
    """The flags of the container that was started, as a `docker` on the PATH saw them."""
    spy, record = tmp_path / "spy/docker", tmp_path / "spy/arguments"
    spy.parent.mkdir(exist_ok=True)
    spy.write_text(
        f'#!/bin/sh\ncase "$*" in *" the-command") printf "%s\\0" "$@" > {record}; exit; esac\n'
        f'exec {shutil.which("docker")} "$@"\n'
    )
    spy.chmod(0o755)
    arguments["env"]["PATH"] = f"{spy.parent}:{arguments['env']['PATH']}"
    finish(arguments)
    words = record.read_text().split("\0")
    flags = set()
    for word, value in pairwise(words[1 : words.index(image) + 1]):
        if word.startswith("--"):
            flags.add((word, "" if value.startswith("--") or value == image else value))
    return flags - {("--group-add", str(os.getgid()))}  # the user has that group anyway


@pytest.mark.parametrize(
    "settings", [{}, {"gpus": "none", "shm_size": "2g"}, {"gpus": "0,1", "ipc": "host"}]
)
def test_both_give_the_engine_the_same_flags(settings, gpu_engine, gpu_image, tmp_path, folder):
    env = gpu_engine | with_nvidia_smi(tmp_path / "bin", V100)
    script, command = (
        starter_for(way, tmp_path, folder)(gpu_image, "the-command", env=env, **settings)
        for way in WAYS
    )
    flags = flags_given(command, gpu_image, tmp_path)
    assert flags == flags_given(script, gpu_image, tmp_path)
    assert ("--ulimit", f"stack={32 * MIB}") in flags
