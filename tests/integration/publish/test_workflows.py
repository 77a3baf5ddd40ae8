import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from imagebuild.publish import ci
from imagebuild.publish.ci import own_source, workflow_files
from tests.support.cli import ROOT, imagebuild
from tests.support.tools import conda_program

OURS = workflow_files("matrix.yaml", source=".")


@pytest.fixture(scope="module")
def users(tmp_path_factory):
    """A repository after `init --ci github`."""
    folder = tmp_path_factory.mktemp("repository")
    (folder / ".git").mkdir()
    imagebuild("init", "--ci", "github", "-f", "gpu/images.yaml", cwd=folder)
    return folder


def test_ours_are_those_that_users_get():
    """To update ours, run scripts/write_workflows.py."""
    assert {path: (ROOT / path).read_text() for path in OURS} == OURS


@pytest.mark.parametrize("linter", [["actionlint"], ["zizmor", "--offline", "--persona=pedantic"]])
def test_linters_pass_them(linter, users):
    tools = [Path(sys.executable).parent, conda_program("actionlint", "shellcheck") / "bin"]
    env = os.environ | {"PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]])}
    files = [file for folder in (ROOT, users) for file in folder.glob(".github/workflows/*")]
    result = subprocess.run([*linter, *files], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_command_names_the_users_matrix(users):
    jobs = [
        job for path in OURS for job in yaml.safe_load((users / path).read_text())["jobs"].values()
    ]
    lines = [line for job in jobs for s in job["steps"] for line in s.get("run", "").splitlines()]
    commands = [line for line in lines if "imagebuild " in line]
    assert len(commands) > 10
    assert all(" -f gpu/images.yaml" in command for command in commands)


def test_a_pull_request_can_write_nothing():
    check = yaml.safe_load(OURS[".github/workflows/check-images.yml"])
    assert check["permissions"] == {}
    assert {level for job in check["jobs"].values() for level in job["permissions"].values()} == {
        "read"
    }


def test_init_keeps_a_matrix_and_never_overwrites_a_workflow(tmp_path):
    (tmp_path / "matrix.yaml").write_text("mine")
    imagebuild("init", "--ci", "github", cwd=tmp_path)
    assert (tmp_path / "matrix.yaml").read_text() == "mine"
    first, second, _ = (tmp_path / path for path in OURS)
    first.unlink()
    second.write_text("edited")
    assert "exists already" in imagebuild("init", "--ci", "github", cwd=tmp_path, status=2).stderr
    assert (first.exists(), second.read_text()) == (False, "edited")


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        (None, "imagebuild==1.2.3"),
        ({"url": "file:///home/me/imagebuild"}, None),
        (
            {"url": "https://git.test/imagebuild", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "git+https://git.test/imagebuild@abc",
        ),
    ],
)
def test_runners_install_from_where_this_copy_came(monkeypatch, origin, expected):
    installed = SimpleNamespace(version="1.2.3", read_text=lambda _: origin and json.dumps(origin))
    monkeypatch.setattr(ci, "distribution", lambda _: installed)
    assert own_source() == expected
