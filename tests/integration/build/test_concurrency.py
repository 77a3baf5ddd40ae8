"""Runs at the same time, and runs that are killed."""

import os
import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import imagebuild
from imagebuild.util.locks import using_cache
from tests.support.cli import COMMAND
from tests.support.processes import wait_until
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID


def at_once(count, task):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: task(), range(count)))


@pytest.mark.extended
def test_two_builds_that_push_and_free_both_pass(built_workspace, workspace):
    shutil.copy(built_workspace / "matrix.lock", workspace)
    with running_registry() as server:
        env = {"IMAGEBUILD_REPOSITORY": f"{server.host}/ml"}
        results = at_once(2, lambda: workspace.build("--push", "--free", env=env)[TORCH_ID])
    assert sorted(each["status"] for each in results) == ["built", "unchanged"]
    assert results[0]["digest"] == results[1]["digest"]
    workspace.run("render", "--check")


def test_a_build_leaves_no_thread_and_a_failed_clean_up_only_warns(
    built_workspace, workspace, monkeypatch
):
    class Notes(imagebuild.Reporter):
        def message(self, text):
            said.append(text)

    def refuse(*_):
        raise OSError("refused")

    shutil.copy(built_workspace / "matrix.lock", workspace)
    monkeypatch.setenv("IMAGEBUILD_PYTHON_INDEX", workspace.env["IMAGEBUILD_PYTHON_INDEX"])
    monkeypatch.setattr("imagebuild.build.builder.free_image", refuse)
    said, before = [], set(threading.enumerate())

    [result] = imagebuild.Project.load(workspace / "matrix.yaml", reporter=Notes()).build(free=True)

    assert result.error is None
    assert f"warning: {TORCH_ID} could not be removed: refused" in said
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive(), thread


def test_clean_waits_for_other_runs_and_needs_no_engine(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    (downloads := tmp_path / "imagebuild/downloads").mkdir(parents=True)
    with using_cache(print):
        clean = subprocess.Popen(
            [*COMMAND, "clean"], cwd=tmp_path, stderr=subprocess.PIPE, text=True
        )
        assert "Waiting" in clean.stderr.readline()
        assert downloads.exists()
    assert "Only the cache is cleaned" in clean.communicate()[1]
    assert (clean.returncode, downloads.exists()) == (0, False)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_killed_export_leaves_no_login_and_no_part_of_a_file(built_image, tmp_path, number):
    env = {"TMPDIR": str(tmp_path), "IMAGEBUILD_APT_MIRROR": "http://me:secret@127.0.0.1:9/debian"}
    export = [*COMMAND, "export", built_image, "-o", tmp_path / "out/image.tar"]
    with subprocess.Popen(export, env=os.environ | env) as process:
        wait_until(lambda: any(tmp_path.glob("out/*")) and any(tmp_path.rglob("*.netrc")), tmp_path)
        wait_until(lambda: any(each.stat().st_size for each in tmp_path.glob("out/*")), tmp_path)
        process.send_signal(number)
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGHUP)
    if number == signal.SIGKILL:
        subprocess.run(export, env=os.environ | env, check=True)
        (tmp_path / "out/image.tar").unlink()
    assert [each.name for each in tmp_path.rglob("*")] == ["out"]
