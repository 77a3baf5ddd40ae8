"""`--refresh`, `--force` and `--free`. The tests share one small image, and each finds it built."""

import json
import secrets
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests

import imagebuild
from tests.support.containers import docker, output_in
from tests.support.registry import running_registry
from tests.support.tools import CACHE
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID, Workspace

STEP = "cat /proc/sys/kernel/random/uuid > /installed"


@dataclass(frozen=True)
class Project:
    workspace: Workspace
    host: str
    base: str
    wheel: Path  # no other test has it

    def build(self, *flags, **options):
        return self.workspace.build(*flags, **options)[TORCH_ID]

    def push(self, *flags):
        env = {"IMAGEBUILD_REPOSITORY": f"{self.host}/debian"}
        [result] = json.loads(self.workspace.run("push", "--json", *flags, env=env).stdout)[
            "images"
        ]
        return result

    def published_image(self):
        address = f"http://{self.host}/v2/debian/manifests/{TORCH_ID}"
        accepted = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
        return requests.get(address, headers=accepted, timeout=60).json()["config"]["digest"]


@pytest.fixture(scope="module")
def project(tmp_path_factory, site_env, wheel_index, base_image, engine):
    name = f"zz{secrets.token_hex(4)}"
    wheel = make_wheel(wheel_index.folder, name, "1", {f"{name}.py": ""})
    workspace = Workspace(tmp_path_factory.mktemp("flags"), site_env)
    with running_registry() as server:
        base = f"{server.host}/debian:12-slim"
        workspace.write(base=base, steps=[STEP], packages={"pip": [name]})
        workspace.run("lock")  # while the registry is empty, so the base is not pinned
        docker("tag", base_image, base)
        docker("push", base)
        yield Project(workspace, server.host, base, wheel)
    workspace.remove_images(engine)
    docker("rmi", base, check=False)


def installation(result):
    return output_in(result["reference"], "cat", "/installed")


@pytest.mark.slow
def test_refresh_pulls_the_base_over_the_local_copy(project, base_image, engine, tmp_path):
    with tarfile.open(tmp_path / "outdated.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("outdated"))
    docker("import", tmp_path / "outdated.tar", project.base)
    outdated = engine.image(project.base)
    built = engine.image(project.build("--refresh")["image"])
    assert engine.image(project.base).id == engine.image(base_image).id
    engine.remove_image(outdated.id)
    assert built.diff_ids[0] == engine.image(base_image).diff_ids[0] != outdated.diff_ids[0]


@pytest.mark.slow
def test_refresh_runs_commands_again_on_the_same_base(project):
    before = installation(project.build())
    refreshed = project.build("--refresh")
    assert refreshed["status"] == "built"
    assert installation(refreshed) != before


@pytest.mark.slow
def test_force_builds_and_pushes_a_recipe_that_is_up_to_date(project, engine):
    first = project.build()
    installed = installation(first)
    assert project.push()["status"] == "pushed"
    assert project.build()["status"] == "unchanged"

    forced = project.build("--force")
    assert (forced["status"], forced["image"]) == ("built", first["image"])
    assert installation(forced) == installed

    refreshed = project.build("--refresh")
    assert project.push()["status"] == "unchanged"
    assert project.published_image() == first["image"]
    assert project.push("--force")["status"] == "pushed"
    assert project.published_image() == refreshed["image"] != first["image"]


@pytest.mark.slow
def test_free_removes_the_image_and_its_downloads(project, engine, tmp_path):
    kept = project.build()
    # A cache of its own, so that the other tests keep their downloads.
    shared, own = CACHE / "integration/imagebuild", tmp_path / "imagebuild"
    [download] = shared.glob(f"downloads/*/{project.wheel.name}")
    for folder in (shared / "reports", download.parent):
        shutil.copytree(folder, own / folder.relative_to(shared))
    (unrelated := own / "downloads" / ("0" * 64) / "other-1-py3-none-any.whl").parent.mkdir()
    unrelated.touch()

    freed = project.build("--free", env={"XDG_CACHE_HOME": str(tmp_path)})
    assert (freed["passed"], freed["image"]) == (True, kept["image"])
    assert engine.find_image(kept["reference"]) is None
    assert engine.find_image(kept["image"]) is None
    assert list(own.glob("downloads/*/*.whl")) == [unrelated]


@pytest.mark.slow
def test_free_leaves_nothing_of_one_python_in_the_engine_when_the_next_starts(
    workspace, engine, monkeypatch
):
    for name, value in workspace.env.items():
        monkeypatch.setenv(name, value)
    unique = f"true # {workspace.repository}"  # so that each image is loaded to run it
    workspace.write({"python": ["3.11", "3.12"]}, steps=[unique])
    staged = {}

    class Watcher(imagebuild.Reporter):
        def step(self, image, name):
            tags = [
                tag for each in engine.images_labelled("imagebuild.made=stack") for tag in each.tags
            ]
            staged.setdefault(name, []).append(len(tags))

    project = imagebuild.Project.load(workspace / "matrix.yaml", reporter=Watcher())
    assert [result.error for result in project.build(free=True)] == [None, None]
    first, second = staged["getting the base image"]
    assert staged["verify"][0] > second == first
