"""A failed step is named with its line and its cause, and one command opens a shell there."""

import pytest

from tests.support.git import pyproject, write_files
from tests.support.workspace import TORCH_ID

STEP = "echo 'fatal: the cause' >&2; seq 20; false"


def line_of(workspace, text):
    lines = (workspace / "matrix.yaml").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize("sandbox", ["docker", "none"])
def test_a_step_is_named_and_a_shell_opens_before_it(workspace, sandbox):
    steps = [f"echo {workspace.repository} > /before", f"touch /during; {STEP}"]
    workspace.write(steps=steps, env={"GREETING": "hello"})
    error = workspace.build(f"--engine={sandbox}", status=1)[TORCH_ID]["error"]

    headline = error["message"].splitlines()[0]
    assert headline.startswith(f"matrix.yaml:{line_of(workspace, '/during')}: the step `touch")
    assert headline.endswith("failed: fatal: the cause")
    assert error["remedy"].endswith(f"imagebuild shell {TORCH_ID}")

    typed = "cat /before; echo $GREETING; test -e /during || exit 7"
    shell = workspace.run("shell", TORCH_ID, f"--engine={sandbox}", stdin=typed, status=7)
    assert shell.stdout.split() == [workspace.repository, "hello"]
    assert (
        "the step"
        not in (workspace / f".imagebuild/logs/{TORCH_ID}.shell.log")
        .read_text()
        .split("The image is as")[0]
    )


@pytest.mark.extended
@pytest.mark.parametrize(("sandbox", "disk"), [("docker", "engine's disk"), ("none", "the cache")])
def test_a_step_with_no_room_names_the_disk(workspace, sandbox, disk):
    workspace.write(steps=["head -c 1 /dev/zero > /dev/full"])
    error = workspace.build(f"--engine={sandbox}", status=3)[TORCH_ID]["error"]
    assert disk in error["message"]


@pytest.mark.extended
def test_a_build_that_needs_more_than_it_declares_gets_the_whole_image(workspace):
    setup = f"import six, setuptools  # {workspace.repository}\nsetuptools.setup()"
    files = {"sly/pyproject.toml": pyproject("sly"), "sly/setup.py": setup, "sly/src/sly.py": ""}
    write_files(workspace.folder, files)
    source = {"name": "sly", "path": "sly", "cuda": False}
    workspace.write(packages={"pip": ["six"], "source": [source]})

    result = workspace.build("--engine=none")[TORCH_ID]
    assert "it gets the whole image" in (workspace / result["log"]).read_text()


def test_more_layers_than_docker_can_pull_are_refused_before_any_step_runs(workspace):
    (workspace / "note").write_text("")
    files = [{"source": "note", "destination": f"/srv/{number}"} for number in range(20)]
    workspace.write(steps=[f"touch /{number}" for number in range(100)], files=files)
    result = workspace.build("--engine=none", status=2)[TORCH_ID]
    assert "Docker's limit is 125" in result["error"]["message"]
    assert "the step" not in (workspace / result["log"]).read_text()
