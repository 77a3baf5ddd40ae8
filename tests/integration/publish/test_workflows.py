import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from imagebuild.scaffold import ci
from imagebuild.scaffold.ci import own_source, pipeline_files, workflow_files
from imagebuild.site.credentials import find_credentials
from tests.support.cli import ROOT, imagebuild
from tests.support.debian import archive_address
from tests.support.git import write_files
from tests.support.hosts import write_program
from tests.support.processes import output_of
from tests.support.tools import conda_program, debian_files
from tests.support.workspace import Workspace

OURS = workflow_files("matrix.yaml", source=".")
SEVERAL = {"matrix.yaml": ("GITHUB_TOKEN",), "services/api/matrix.yaml": ("HF_TOKEN",)}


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
def test_linters_pass_them(linter, users, tmp_path):
    write_files(tmp_path, pipeline_files(SEVERAL, ".", "github"))
    tools = [Path(sys.executable).parent, conda_program("actionlint", "shellcheck") / "bin"]
    env = os.environ | {"PATH": os.pathsep.join([*map(str, tools), os.environ["PATH"]])}
    folders = (ROOT, users, tmp_path)
    files = [file for folder in folders for file in folder.glob(".github/workflows/*")]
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


@pytest.mark.parametrize("workflow", ["check-images.yml", "publish-images.yml"])
@pytest.mark.parametrize("as_root", ["yes", ""])
def test_a_hosted_runner_builds_as_root_with_its_own_path(workflow, as_root, tmp_path):
    step = yaml.safe_load(OURS[f".github/workflows/{workflow}"])["jobs"]["build"]["steps"][-1]
    write_program(tmp_path, "sudo", '#!/bin/sh\nshift\nWHO=root PATH=/usr/bin:/bin exec "$@"\n')
    env = write_program(tmp_path, "imagebuild", '#!/bin/sh\necho "${WHO:-user}" "$@"\n')
    env |= {"IMAGES": "a b", "ENGINE": "none", "AS_ROOT": as_root}

    printed = output_of("bash", "-ec", step["run"], env=env).strip()

    push = " --push --hold" if workflow.startswith("publish") else ""
    assert printed == f"{'root' if as_root else 'user'} build --engine none{push} a b"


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


def test_gitlabs_files_and_each_planned_pipeline_fit_its_schema(tmp_path):
    imagebuild("init", "--ci", "gitlab", cwd=tmp_path)
    planned = imagebuild("plan", "--format", "gitlab", cwd=tmp_path).stdout
    (tmp_path / "planned.yml").write_text(planned)
    (tmp_path / "empty.yml").write_text(json.dumps(ci.gitlab_jobs([])))
    files = [*workflow_files("matrix.yaml", None, "gitlab"), "planned.yml", "empty.yml"]
    write_files(tmp_path / "several", pipeline_files(SEVERAL, None, "gitlab"))
    files += [f"several/{name}" for name in files[:2]]
    schema = ["--builtin-schema=vendor.gitlab-ci", "--data-transform=gitlab-ci"]
    output_of(sys.executable, "-m", "check_jsonschema", *schema, *files, cwd=tmp_path)

    kinds = yaml.safe_load((tmp_path / ".gitlab/image-jobs.yml").read_text())
    jobs = [job for job in json.loads(planned).values() if "extends" in job]
    assert len(jobs) == 2
    assert all(job["extends"] in kinds for job in jobs)


def test_a_projects_own_pipeline_stays(tmp_path):
    (tmp_path / ".gitlab-ci.yml").write_text("mine")
    assert "Add `.gitlab/images.yml`" in imagebuild("init", "--ci", "gitlab", cwd=tmp_path).stderr
    assert (tmp_path / ".gitlab-ci.yml").read_text() == "mine"
    assert "stages:" in (tmp_path / ".gitlab/images.yml").read_text()


def test_a_jobs_own_token_goes_only_to_its_own_registry(tmp_path, monkeypatch):
    def logins(**variables):
        env = {"GITHUB_ACTOR": "a", "GITHUB_TOKEN": "job", "DOCKER_CONFIG": str(tmp_path / "old")}
        said = imagebuild("login", "new", cwd=tmp_path, env=env | variables).stderr
        found = map(find_credentials, ["ghcr.io", "docker.io"])
        return [each and each.password for each in found], "no login for docker.io" in said

    Workspace(tmp_path, repository="acme/ml").write()
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "new"))
    assert logins() == (["job", None], True)
    own = {"IMAGEBUILD_REGISTRY_USER": "acme", "IMAGEBUILD_REGISTRY_PASSWORD": "hub"}
    assert logins(**own) == (["job", "hub"], False)
    assert (tmp_path / "new/config.json").stat().st_mode & 0o077 == 0


def test_the_tests_find_debian_from_a_source_like_a_hosted_runners(tmp_path, monkeypatch):
    (tmp_path / "mirrors.txt").write_text(usual := archive_address())
    (tmp_path / "runner.list").write_text(f"deb mirror+file:{tmp_path}/mirrors.txt noble main\n")
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc::SourceList "/dev/null"; Dir::Etc::SourceParts "{tmp_path}";'
    )
    debian_files("mmdebstrap")  # which a runner gets from its own archive
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    found = archive_address.__wrapped__()
    assert found.startswith("http")
    assert found.endswith(usual[-len("/debian/") :])
