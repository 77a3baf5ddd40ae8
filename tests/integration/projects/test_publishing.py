"""What is published is the code that was hashed, whatever happens in the folder meanwhile."""

import json
import shlex

import pytest

from imagebuild import Project
from imagebuild.model.progress import Reporter
from tests.support.cli import COMMAND
from tests.support.containers import output_in
from tests.support.git import commit, git
from tests.support.processes import output_of
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.slow


def test_switching_branches_during_a_build_fails_it(workspace, site_env, monkeypatch):
    class Switching(Reporter):
        def step(self, image, name):
            git(workspace.folder, "switch", "--quiet", "other")

    def build_while_switching():
        [result] = Project.load(workspace / "matrix.yaml", reporter=Switching()).build()
        git(workspace.folder, "switch", "--quiet", "main")
        return result

    for name, value in site_env.items():
        monkeypatch.setenv(name, value)
    (workspace / "matrix.yaml").unlink()
    commit(workspace.folder, {"app.py": "other"})
    git(workspace.folder, "branch", "other")
    workspace.write(project=".")
    for code in ("first", "edited"):  # a whole build, and then one that replaces the top layer
        (workspace / "app.py").write_text(code)
        git(workspace.folder, "add", "app.py")
        git(workspace.folder, "commit", "--quiet", "--message", code)
        assert "app.py changed during the build" in build_while_switching().error.message
        assert workspace.build()[TORCH_ID]["status"] == "built"
        assert output_in(f"{workspace.repository}:{TORCH_ID}", "cat", "/app/app.py") == code


def test_the_outputs_of_one_command_do_not_make_the_image_stale_for_the_next(workspace):
    script = f"""
        imagebuild() {{ {shlex.join(COMMAND)} "$@"; }}
        imagebuild build 2>&1 | tee build.log
        imagebuild verify {TORCH_ID} --junit report.xml --json > report.json
        imagebuild verify --write-probe probe.py
        imagebuild export {TORCH_ID}
        imagebuild push --json > pushed.json
        imagebuild catalog --output public
        imagebuild build --json > built.json
    """
    with running_registry() as registry:
        workspace.repository = f"{registry.host}/ml"
        commit(workspace.write(project=".").folder, {"app.py": ""})
        env = [f"{name}={value}" for name, value in workspace.env.items()]
        output_of("env", *env, "bash", "-eo", "pipefail", "-c", script, cwd=workspace)
    for name, status in (("pushed.json", "pushed"), ("built.json", "unchanged")):
        assert json.loads((workspace / name).read_text())["images"][0]["status"] == status
    assert output_in(f"{workspace.repository}:{TORCH_ID}", "ls", "-A", "/app") == "app.py"
