"""An edit costs what it changed, and no result is carried over that it could have changed."""

import json
import re
import shutil
from dataclasses import replace

import pytest

from tests.support.containers import output_in
from tests.support.git import commit, write_files
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.extended

SITE = "/opt/python/lib/python3.12/site-packages"
FILES = {
    "app/train.py": "LOSS = 1\n",
    "app/server.py": "import helper\n",
    "app/helper.py": "open('data/words.txt')",
    "app/data/words.txt": "one",
}
SETTINGS = {
    "project": "app",
    "tests": ["python -c 'import train; assert train.LOSS < 5'"],
    "verify": {"imports": ["server"]},
}
USERS_CODE = {"import:server", "test:1", "code", "program:server.py", "program:train.py"}


@pytest.fixture(scope="module")
def first(tmp_path_factory, site_env, engine):
    workspace = Workspace(write_files(tmp_path_factory.mktemp("edits"), FILES), site_env)
    workspace.image = workspace.write(**SETTINGS).build()[TORCH_ID]["image"]
    engine.tag(workspace.image, f"{workspace.repository}:first")
    yield workspace
    workspace.remove_images(engine)


@pytest.fixture
def edit(first, engine):
    """Build with these files and settings changed, starting from the first image."""
    added = []

    def build(written, *flags, status=0, **settings):
        added.extend(written)
        write_files(first.folder, written)
        return first.write(**SETTINGS | settings).build(*flags, status=status)[TORCH_ID]

    yield build
    for name in added:
        (first / name).unlink()
    shutil.rmtree(first / "app")  # an empty folder would be in the image too
    write_files(first.folder, FILES)
    engine.tag(first.image, f"{first.repository}:{TORCH_ID}")


def fresh(result):
    static = (check for check in result["checks"] if check["tier"] == "static")
    return {check["name"] for check in static if "carried_from" not in check}


def failed(result):
    return {check["name"] for check in result["checks"] if check["status"] == "failed"}


def test_an_edit_replaces_the_top_layer_and_runs_only_the_users_code(first, edit, engine):
    result = edit({"app/train.py": "LOSS = 2\n", "app/data/new/more.txt": "two"})

    assert fresh(result) == USERS_CODE
    assert {check.get("carried_from") for check in result["checks"]} == {first.image, None}
    assert engine.image(result["image"]).diff_ids[:-1] == engine.image(first.image).diff_ids[:-1]
    steps = re.findall(r"^== (.+) \(", (first / result["log"]).read_text(), re.MULTILINE)
    assert steps == [
        "getting the base image",
        "adding the packages and files",
        "loading the image into the engine",
        "verify",
        "built",
    ]
    assert first.build()[TORCH_ID]["status"] == "unchanged"


def test_an_edit_that_breaks_a_test_fails_and_the_tag_stays(first, edit, engine):
    result = edit({"app/train.py": "LOSS = 9\n"}, status=1)

    assert failed(result) == {"test:1"}
    assert engine.image(f"{first.repository}:{TORCH_ID}").id == first.image
    assert engine.image(result["image"]).tags == ()


def test_an_import_runs_again_if_it_reached_the_edited_module(edit):
    result = edit({"app/helper.py": "raise OSError('broken')"}, status=1)
    assert (failed(result), fresh(result)) == ({"import:server"}, USERS_CODE)


def test_deleting_a_file_that_the_projects_module_reads_fails(first, edit):
    (first / "app/data/words.txt").unlink()
    assert failed(edit({}, status=1)) == {"import:server"}


def test_another_folder_of_the_same_name_takes_the_tag_only_when_asked(
    first, edit, engine, tmp_path
):
    other = replace(first, folder=shutil.copytree(first, tmp_path / first.folder.name))
    write_files(other.folder, {"app/train.py": "LOSS = 3\n"})
    refused = other.build("--force", status=1)[TORCH_ID]
    assert "another project's image" in refused["error"]["message"]
    assert engine.image(refused["reference"]).id == first.image

    head = commit(other.folder, {})
    write_files(other.folder, {"app/train.py": "LOSS = 4\n"})
    labels = engine.image(other.build("--take-over")[TORCH_ID]["reference"]).labels
    assert labels["org.opencontainers.image.revision"] == f"{head}-dirty"
    assert "root=" in labels["imagebuild.project"]


def test_a_file_that_shadows_the_framework_fails(edit):
    assert "framework" in failed(edit({"app/torch.py": ""}, status=1))


def test_a_file_that_replaces_a_library_fails(edit):
    copy = {"source": "fake.so", "destination": f"{SITE}/torch/lib/libtorch_cuda.so"}
    result = edit({"fake.so": "not a library"}, status=1, files=[copy])
    assert "framework" in fresh(result)
    assert failed(result)


def test_results_are_carried_over_an_edit_under_files_too(edit):
    result = edit({"notes.txt": ""}, files=[{"source": "notes.txt", "destination": "/srv/"}])
    assert fresh(result) == USERS_CODE


def test_one_more_package_adds_little_and_is_compiled_alone(first, edit, engine):
    result = edit({}, packages={"pip": ["six"]})

    before, after = (set(engine.image(each).diff_ids) for each in (first.image, result["image"]))
    assert len(after - before) == 2  # its bucket, and that one's bytecode
    assert "framework" in fresh(result)
    paths = "import json, six, torch; print(json.dumps([m.__cached__ for m in (json, six, torch)]))"
    paths = json.loads(output_in(result["image"], "python", "-Bc", paths))
    assert output_in(result["image"], "ls", *paths).split() == sorted(paths)
