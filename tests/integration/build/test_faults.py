import os
import signal
import subprocess
import time

import pytest

from imagebuild.engine.containers import LABEL
from tests.support.cli import COMMAND
from tests.support.tools import free_port
from tests.support.workspace import TORCH_ID


def only_error(result):
    [line] = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return line


def test_a_named_engine_that_does_not_answer(workspace, tmp_path):
    env = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    result = workspace.run("build", "--engine=docker", env=env, status=3)
    assert "No container engine answers" in only_error(result)


def without_namespaces(workspace, *arguments, env=None):
    """Run imagebuild where no further namespace may be made, as on a hardened host."""
    script = (
        'for kind in user mnt; do echo 0 > /proc/sys/user/max_${kind}_namespaces; done; exec "$@"'
    )
    return subprocess.run(
        ["unshare", "--user", "--map-root-user", "sh", "-ec", script, "sh", *COMMAND, *arguments],
        cwd=workspace,
        env=os.environ | workspace.env | (env or {}),
        capture_output=True,
        text=True,
    )


def test_a_host_with_no_namespaces_uses_the_engine_or_says_what_to_allow(built_workspace, tmp_path):
    served = without_namespaces(built_workspace, "build", "--engine=none")
    assert served.returncode == 0, served.stderr
    assert "The container engine is used after all" in served.stderr

    env = {"DOCKER_HOST": f"unix://{tmp_path}/none.sock"}
    refused = without_namespaces(built_workspace, "build", env=env)
    assert refused.returncode == 3
    assert "No container engine answers" in only_error(refused)
    assert "administrator" in refused.stderr


def test_an_unknown_id(workspace):
    result = workspace.run("build", "torch2.8.0-cuda12.8-py3.21", status=2)
    assert "No image" in only_error(result)
    assert TORCH_ID in result.stderr


@pytest.mark.parametrize("locked", [False, True])
@pytest.mark.slow
def test_no_network(workspace, built_workspace, tmp_path, locked, engine):
    if locked:
        (workspace / "matrix.lock").write_bytes((built_workspace / "matrix.lock").read_bytes())
    dead = f"http://127.0.0.1:{free_port()}"
    mirrors = ("PYTHON_INDEX", "CONDA_CHANNEL", "APT_MIRROR")
    env = {f"IMAGEBUILD_{name}": dead for name in mirrors} | {"XDG_CACHE_HOME": str(tmp_path)}
    result = workspace.run("build", env=env, status=3)
    assert "Connection refused" in only_error(result)
    assert engine.find_image(f"{workspace.repository}:{TORCH_ID}") is None


def test_a_full_disk(workspace, built_workspace, tmp_path):
    (workspace / "matrix.lock").write_bytes((built_workspace / "matrix.lock").read_bytes())
    script = 'mount -t tmpfs -o size=2m none "$XDG_CACHE_HOME" && exec "$@"'
    (tmp_path / "small").mkdir()
    result = subprocess.run(
        ["unshare", "--mount", "--map-root-user", "sh", "-c", script, "sh", *COMMAND, "build"],
        cwd=workspace,
        env=os.environ | workspace.env | {"XDG_CACHE_HOME": str(tmp_path / "small")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 3, result.stderr
    assert "disk is full" in only_error(result)
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_an_interrupted_build_tags_nothing_and_the_next_one_finishes(workspace, engine):
    reference = f"{workspace.repository}:{TORCH_ID}"
    slow = f"sleep 3 # {workspace.repository}"  # so that no build ends before its signal
    workspace.write(steps=[slow], tests=["sleep 3"])
    for step, number, jobs in [
        ("adding the packages and files", signal.SIGKILL, 1),
        (f"the step `{slow}`", signal.SIGINT, 2),
        ("verify", signal.SIGINT, 1),
    ]:
        with subprocess.Popen(
            [*COMMAND, "build", f"--jobs={jobs}"],
            cwd=workspace,
            env=os.environ | workspace.env,
            stderr=subprocess.PIPE,
            text=True,
        ) as build:
            assert any(line == f"{TORCH_ID}: {step}\n" for line in build.stderr)
            time.sleep(1 if step == "verify" else 0)
            build.send_signal(number)
            assert "Traceback" not in build.stderr.read()
        assert build.returncode in (-signal.SIGKILL, 130)
        assert engine.find_image(reference) is None
        assert engine.api.containers(filters={"label": LABEL}) == []
        workspace.run("render", "--check")
    assert workspace.build()[TORCH_ID]["status"] == "built"


def test_a_killed_build_tags_nothing_and_holds_nothing(workspace, built_workspace, engine):
    (workspace / "matrix.lock").write_bytes((built_workspace / "matrix.lock").read_bytes())
    workspace.write(tests=["sleep 1"])
    env = os.environ | workspace.env
    with subprocess.Popen(
        [*COMMAND, "build"], cwd=workspace, env=env, stderr=subprocess.PIPE, text=True
    ) as build:
        assert any(line == f"{TORCH_ID}: verify\n" for line in build.stderr)
        build.kill()
    for container in engine.api.containers(all=True, filters={"label": LABEL, "status": "created"}):
        engine.remove_container(container["Id"])  # a later run would, after ten minutes

    assert engine.find_image(f"{workspace.repository}:{TORCH_ID}") is None
    assert workspace.build()[TORCH_ID]["status"] == "built"
