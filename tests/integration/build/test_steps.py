"""What an ordinary Dockerfile does, with no template: steps, secrets, paths and an entry point."""

import json
import secrets

import pytest

from tests.support.containers import output_in
from tests.support.git import pyproject, write_files
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.extended

WAYS = pytest.mark.parametrize(
    "how", ["--engine=docker", "--engine=none", pytest.param("--no-splice", marks=pytest.mark.slow)]
)
SETUP = """
import os, subprocess, setuptools
print("the build has", os.environ["HUB_TOKEN"])
subprocess.run(["tool"], check=True)
setuptools.setup(py_modules=["serve"])
"""
MAKE_TOOL = (
    "test ! -e serve.py; mkdir -p /opt/tool; printf '#!/bin/sh\\necho made' > /opt/tool/tool;"
    " chmod +x /opt/tool/tool"
)
TESTS = [
    'test "$(tool) $PYTHONPATH $(stat -c %U /data/who) $(cat /data/who)" = "made /lib1 app app"',
    'test -z "$HUB_TOKEN" && test ! -e /run/secrets/HUB_TOKEN && test "$(cat /length)" = 24',
]


@WAYS
def test_steps_get_their_user_their_place_and_their_secrets(workspace, engine, how):
    token = secrets.token_hex(12)
    serve = "import sys\nif __name__ == '__main__': print(*sys.argv[1:])"
    setup = f"{SETUP}# {workspace.repository}"  # so that no result of another test is used
    files = {"pyproject.toml": pyproject("serve"), "setup.py": setup, "serve.py": serve}
    write_files(workspace.folder, files)
    workspace.write(
        project=".",
        user="app",
        secrets=["HUB_TOKEN"],
        env={"PATH": "/opt/tool:$PATH", "PYTHONPATH": "${PYTHONPATH}:/lib1"},
        steps=[
            'echo "the step has $HUB_TOKEN"; echo ${#HUB_TOKEN} > /length; install -do app /data',
            {"run": 'test -n "$HUB_TOKEN"; touch ~/mine; id -un > /data/who', "user": "app"},
            {"run": f"{MAKE_TOOL} # {workspace.repository}", "before": "project"},
        ],
        entrypoint="python -m serve",
        command=["--fast"],
        tests=TESTS,
    )
    refused = workspace.run("build", how, status=2)
    assert "not set here: HUB_TOKEN" in refused.stderr
    assert not (workspace / "matrix.lock").exists()

    result = workspace.build(how, env={"HUB_TOKEN": token})[TORCH_ID]
    log = (workspace / result["log"]).read_text()
    assert "the step has ***" in log
    assert "the build has ***" in log
    written = [path for path in workspace.folder.rglob("*") if path.is_file()]
    assert [path for path in written if token.encode() in path.read_bytes()] == []
    assert workspace.build(how)[TORCH_ID]["status"] == "unchanged"
    if how != "--engine=docker":
        return

    image = result["reference"]
    assert (output_in(image), output_in(image, "--slow")) == ("--fast", "--slow")
    assert token not in json.dumps([engine.api.inspect_image(image), engine.api.history(image)])
    (workspace / "serve.py").write_text(f"{serve}  # edited")
    result = workspace.build(how, env={"HUB_TOKEN": secrets.token_hex(12)})[TORCH_ID]
    log = (workspace / result["log"]).read_text()
    assert "== the step `test -n" in log
    assert "== the step `test !" not in log


@WAYS
def test_a_step_that_saves_a_secret_fails(workspace, how):
    token = secrets.token_hex(12)
    step = 'mkdir -p ~/.hub; echo "token=$HUB_TOKEN" > ~/.hub/login; touch -d 1999-01-01 ~/.hub/*'
    workspace.write(secrets=["HUB_TOKEN"], steps=[step])
    result = workspace.build(how, env={"HUB_TOKEN": token}, status=1)[TORCH_ID]
    assert "the secret HUB_TOKEN was written to /root/.hub/login" in result["error"]["message"]
    assert token not in json.dumps(result)


def test_a_slim_image_has_no_compiler_and_its_packages_are_compiled(workspace):
    setup = "import setuptools, subprocess\nsubprocess.run(['g++', '-v'])\nsetuptools.setup()"
    files = {"pyproject.toml": pyproject("serve"), "setup.py": setup, "src/serve.py": ""}
    write_files(workspace.folder, files)
    image = workspace.write(project=".", slim=True).build()[TORCH_ID]["reference"]
    assert output_in(image, "sh", "-c", "command -v gcc g++; ldconfig -p | grep verbs; :") == ""


def test_an_ssh_server_gets_its_keys_at_the_start_and_none_from_the_image(workspace):
    workspace.write(
        packages={"apt": ["openssh-server"]},
        command="mkdir -p /run/sshd && exec /usr/sbin/sshd -D",
        ports=[22],
        tests=["test -e /etc/ssh/sshd_config && ! ls /etc/ssh/ssh_host_*"],
    )
    checks = workspace.build("--engine=none")[TORCH_ID]["checks"]
    statuses = {check["name"]: check["status"] for check in checks}
    assert (statuses["test:1"], statuses["service"]) == ("passed", "passed")
