"""Where accounts and steps go, which tags a build gets, and what a slim image refuses."""

from dataclasses import replace

import pytest

from imagebuild.model.cell import Content, ProjectCode, ShellStep, SourcePackage
from imagebuild.model.errors import InputError
from imagebuild.model.locked import LockedSource
from imagebuild.model.service import Service
from imagebuild.model.steps import CopyProject, RunCommand
from imagebuild.render.versions import git_tags_for
from tests.support.git import commit, git, pyproject, write_files
from tests.unit.render.test_recipes import TORCH, dockerfile, varied

AS_APP = ShellStep("warm", user="app")
EARLY = ShellStep("fetch", before_project=True)


@pytest.mark.parametrize(
    ("steps", "order"),
    [
        ((), ["account", "code"]),
        (("cd /app; ./setup app.py",), ["code", "cd", "account"]),
        (("useradd -u 7 app", "chown app /x"), ["code", "useradd", "account", "chown"]),
        (("echo app", "adduser app"), ["code", "echo", "adduser", "account"]),
        (("make", AS_APP, EARLY), ["fetch", "code", "make", "account", "warm"]),
        ((EARLY,), ["fetch", "account", "code"]),
    ],
)
def test_the_account_is_made_when_a_step_first_needs_it(tmp_path, steps, order):
    write_files(tmp_path, {"app.py": ""})
    changes = {"content": Content(steps=steps), "service": Service(user="app")}
    seen = []
    for step in varied(tmp_path, project=ProjectCode("."), **changes).steps:
        if isinstance(step, CopyProject):
            seen.append("code")
        elif isinstance(step, RunCommand) and step.is_users:
            seen.append(step.title.split()[0])
        elif isinstance(step, RunCommand) and "useradd" in step.arguments[-1]:
            seen.append("account")
    assert seen == order


@pytest.mark.parametrize(("user", "mode"), [("", 0o600), ("0:0", 0o600), ("1000", 0o644)])
def test_a_private_file_is_opened_only_for_an_image_that_has_a_user(tmp_path, user, mode):
    (write_files(tmp_path, {"app.py": ""}) / "app.py").chmod(0o600)
    recipe = varied(tmp_path, project=ProjectCode("."), service=Service(user=user))
    assert recipe.project["app.py"].mode == mode
    assert ("chmod -R a+rX" in dockerfile(recipe)) == (mode == 0o644)


def test_a_build_gets_the_newest_reachable_tag_of_each_series(tmp_path):
    source = LockedSource(SourcePackage("demo", path="."), "0", None, ())
    write_files(tmp_path, {"pyproject.toml": pyproject("demo")})
    assert git_tags_for(source, tmp_path) is None
    write_files(tmp_path, {"setup.py": "import versioneer"})
    assert git_tags_for(source, tmp_path) == ()
    for tag in ("v1.9.0", "docs-3", "v1.10.0", "v2.0.0"):
        commit(tmp_path, {"news": tag})
        git(tmp_path, "tag", tag)
    git(tmp_path, "checkout", "--quiet", "HEAD~")
    assert git_tags_for(source, tmp_path) == ("docs-3", "v1.10.0")


def test_a_slim_image_is_refused_for_what_compiles_at_run_time():
    with pytest.raises(InputError, match="triton compiles the launcher") as caught:
        varied(slim=True)
    assert "exclude_dependencies: [triton]" in caught.value.remedy
    wheels = tuple(wheel for wheel in TORCH.locked.wheels if wheel.name != "triton")
    locked = replace(TORCH.locked, wheels=wheels)
    with pytest.raises(InputError, match="the add-on devel"):
        varied(locked=locked, slim=True, own_addons=("devel",))
    text = dockerfile(varied(locked=locked, slim=True))
    assert "g++" not in text
    assert "ibverbs" not in text
