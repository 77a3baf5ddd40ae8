from dataclasses import replace

import pytest

from tests.support.containers import docker
from tests.support.workspace import TORCH_ID


@pytest.mark.extended
def test_clean_removes_only_what_imagebuild_made(workspace, built_image, engine, tmp_path):
    cache = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    (workspace / "notes.txt").write_text("mine")
    (tmp_path / "cache/other").mkdir(parents=True)
    ours = workspace.build(env=cache)[TORCH_ID]
    container = docker("create", ours["image"]).stdout.strip()
    derived = docker("commit", container, f"{workspace.repository}:derived").stdout.strip()
    docker("rm", container)

    listed = workspace.run("clean", "--dry-run", env=cache).stdout
    assert ours["reference"] in listed
    assert engine.find_image(ours["reference"])

    assert workspace.run("clean", env=cache).stdout == listed
    assert engine.find_image(ours["reference"]) is None
    assert not (tmp_path / "cache/imagebuild/downloads").exists()
    assert engine.image(derived).tags == (f"{workspace.repository}:derived",)
    assert engine.find_image(built_image)
    assert (workspace / "notes.txt").exists()
    assert (tmp_path / "cache/other").exists()


def test_clean_leaves_the_image_of_another_matrix_in_the_same_repository(
    built_workspace, built_image, tmp_path
):
    other = replace(built_workspace, folder=tmp_path).write({"python": "3.11"})
    assert built_image in built_workspace.run("clean", "--dry-run").stdout
    assert built_image not in other.run("clean", "--dry-run").stdout
