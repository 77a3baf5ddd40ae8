"""Which images are a project's own, and which commit an image is said to be of."""

import shutil
from dataclasses import replace

import pytest

from imagebuild.build.provenance import Provenance
from imagebuild.engine.ledger import record
from imagebuild.matrix.plan import Plan
from imagebuild.model.errors import FailedError
from imagebuild.model.recipe import CopiedFile
from tests.support.git import commit, git, write_files
from tests.support.recipes import made_up_recipe

RECIPE, IMAGE = made_up_recipe(), "sha256:abc"
REVISION = "org.opencontainers.image.revision"


@pytest.fixture(autouse=True)
def _own_ledger(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def project(folder, repository="app"):
    write_files(folder, {"matrix.yaml": ""})
    return Provenance(Plan(folder / "matrix.yaml", repository, None, (), (), ()))


def checkout(folder, origin=None):
    commit(folder, {"matrix.yaml": "", "app.py": str(folder)})
    commit(folder, {"README": ""})
    if origin:
        git(folder, "remote", "add", "origin", origin)
    return folder


def clone(source, folder, *options, origin=None):
    git(source, "clone", "--quiet", *options, source.as_uri(), folder)
    if origin:
        git(folder, "remote", "set-url", "origin", origin)
    return folder


def may_replace(one, other, *, built_here=False, labels=None):
    if built_here:
        record(IMAGE, other.plan.file)
    try:
        one.require_own("app:id", other.labels(RECIPE) if labels is None else labels, [IMAGE])
    except FailedError as error:
        assert "`repository` of its own" in error.remedy  # noqa: PT017
        return False
    return True


@pytest.mark.parametrize(
    "addresses",
    [
        ("git@example.org:Acme/ml.git", "https://ci:s3cret@example.org/acme/ml"),
        ("ssh://git@example.org:22/acme/ml.git/", "work-alias:acme/ml"),
        ("git@ssh.example.org:v3/acme/team/ml", "https://example.org/acme/team/_git/ml"),
        (None, None),
    ],
)
@pytest.mark.parametrize("options", [(), ("--depth=1",)], ids=["whole", "shallow"])
def test_every_checkout_is_the_same_project(tmp_path, addresses, options):
    first = checkout(tmp_path / "first", addresses[0])
    second = clone(first, tmp_path / "elsewhere", *options, origin=addresses[1])
    one, other = project(first), project(second)
    assert other.ownership.marks.items() <= one.ownership.marks.items()
    assert may_replace(one, other)
    assert may_replace(other, one, built_here=True)
    assert not [word for word in ("s3cret", tmp_path.name) if word in str(other.labels(RECIPE))]


def test_two_repositories_of_one_name_are_two_projects(tmp_path):
    one, other = (project(checkout(tmp_path / owner / "app")) for owner in "ab")
    assert not may_replace(one, other)
    assert may_replace(replace(one, take_over=True), other)


def test_shallow_clones_are_told_apart_by_their_origins(tmp_path):
    template = checkout(tmp_path / "template")
    one, other = (
        project(clone(template, tmp_path / name, "--depth=1", origin=f"git@example.org:a/{name}"))
        for name in ("speech", "vision")
    )
    assert not may_replace(one, other)


def test_two_folders_of_one_repository_are_two_projects(tmp_path):
    checkout(tmp_path)
    assert not may_replace(project(tmp_path / "a/app"), project(tmp_path / "b/app"))


def test_without_git_the_name_decides_and_on_one_machine_the_folder(tmp_path):
    one, other = project(tmp_path / "a/app"), project(tmp_path / "b/app")
    assert not may_replace(project(tmp_path / "c", "web"), other)
    assert may_replace(project(tmp_path / "b/app", "ghcr.io/acme/app"), other)
    assert may_replace(one, other)
    assert not may_replace(one, other, built_here=True)
    shutil.rmtree(tmp_path / "b")  # as if it had moved
    assert may_replace(one, other, labels={})


def test_a_project_stays_itself_when_its_history_is_rewritten(tmp_path):
    commit(tmp_path, {"app.py": ""})
    labels = project(tmp_path).labels(RECIPE)
    git(tmp_path, "commit", "--quiet", "--amend", "--message", "Better words")
    assert may_replace(project(tmp_path), project(tmp_path), built_here=True, labels=labels)


def test_a_runner_may_check_two_projects_out_at_one_path(tmp_path):
    labels = project(checkout(tmp_path / "job", "git@example.org:acme/speech")).labels(RECIPE)
    shutil.rmtree(tmp_path / "job")
    other = project(checkout(tmp_path / "job", "git@example.org:acme/vision"))
    assert not may_replace(other, other, built_here=True, labels=labels)


def test_an_image_with_no_identity_is_anyones_unless_this_machine_built_it(tmp_path):
    one, other = (project(checkout(tmp_path / name)) for name in "ab")
    assert may_replace(one, other, labels={})
    assert not may_replace(one, other, labels={}, built_here=True)
    assert may_replace(other, other, labels={})
    assert may_replace(project(clone(tmp_path / "b", tmp_path / "c")), other, labels={})


@pytest.mark.parametrize(
    ("change", "is_dirty"),
    [
        (lambda folder: None, False),
        (lambda folder: (folder / "app.py").touch(), False),
        (lambda folder: write_files(folder, {"pushed.json": "{}"}), False),
        (lambda folder: write_files(folder, {"app.py": "edited"}), True),
        (lambda folder: write_files(folder, {"matrix.yaml": "edited"}), True),
        (lambda folder: write_files(folder, {"né/new.py": ""}), True),
        (lambda folder: commit(folder / "né", {"new.py": ""}), True),
        (lambda folder: (folder / "app.py").unlink(), True),
        (lambda folder: git(folder, "mv", "app.py", "main.py"), True),
    ],
)
def test_the_revision_is_dirty_if_the_commit_does_not_hold_the_image(tmp_path, change, is_dirty):
    provenance = project(folder := tmp_path / "service")
    head = commit(tmp_path, {"service/app.py": ""})
    change(folder)
    files = {str(path): CopiedFile(path, 0o644, "") for path in folder.rglob("*.py")}
    revision = provenance.labels(replace(RECIPE, project=files))[REVISION]
    assert revision == (f"{head}-dirty" if is_dirty else head)


def test_there_is_no_revision_outside_git(tmp_path):
    assert REVISION not in project(tmp_path).labels(RECIPE)
