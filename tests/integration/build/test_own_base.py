"""An image on a published imagebuild image: what it reuses, inherits, refuses and follows."""

import json
import shutil
from dataclasses import dataclass

import pytest
import yaml

from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.containers import output_in
from tests.support.git import pyproject, write_files
from tests.support.index import serve_index
from tests.support.registry import running_registry
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.slow

MARKED = {"entrypoint": "export MARK=of-the-base", "check": "true", "steps": "mkdir /once"}


@dataclass
class Team:
    host: str
    workspace: Workspace
    wheels: object

    def publish(self, tag, *pip):
        """The base has a private wheel, whose index is gone afterwards."""
        private = self.wheels.parent / f"private-{tag}"
        make_wheel(private, "acme-private", "1.0", {"acme_private.py": ""})
        with serve_index(private, pass_on=False) as index:
            self.workspace.write(
                packages={
                    "pip": ["acme-private", *pip],
                    "index": [{"url": index.url, "packages": ["acme-private"]}],
                },
                define_addons={"marked": MARKED},
                addons=["marked"],
                env={"LD_LIBRARY_PATH": "/of-the-base"},
                user="app",
                runtime={"shm_size": "3g"},
                tests=['test "$PWD" = /workspace'],
                tags=[tag],
            )
            self.workspace.build("--push")
        shutil.rmtree(private)
        return f"{self.workspace.repository}:{tag}"

    def service(self, folder, base, **settings):
        folder.mkdir(exist_ok=True)
        document = {"repository": f"{self.host}/{folder.name}", "base": base, **settings}
        (folder / "matrix.yaml").write_text(yaml.safe_dump(document))
        return Workspace(folder, self.workspace.env, document["repository"])


@pytest.fixture(scope="module")
def team(tmp_path_factory, wheel_index, engine):
    wheels = shutil.copytree(wheel_index.folder, tmp_path_factory.mktemp("team") / "wheels")
    for version in ("1.0", "2.0"):
        make_wheel(wheels, "shelf", version, {"shelf.py": ""}, requires=["lamp; extra == 'lit'"])
    make_wheel(wheels, "lamp", "1.0", {"lamp.py": "", "nvidia/lamp/__init__.py": "ON = 1"})
    make_wheel(wheels, "ladder", "1.0", {"ladder.py": ""}, requires=["shelf>=2"])
    with running_registry() as server, serve_index(wheels) as index:
        env = {"IMAGEBUILD_PYTHON_INDEX": index.url}
        workspace = Workspace(tmp_path_factory.mktemp("base"), env, f"{server.host}/base")
        yield Team(server.host, workspace, wheels)
        workspace.remove_images(engine)


@pytest.fixture(scope="module")
def base(team):
    return team.publish("one", "shelf==1.0")


def blobs_of(name):
    reference = Reference.parse(name)
    image = Registry(reference, Site()).read_image(reference.version)
    return [blob.digest for blob in image.blobs.values()]


@pytest.mark.parametrize("how", ["--engine=docker", "--engine=none", "--no-splice"])
def test_the_stack_is_reused_and_the_rest_is_inherited(team, base, tmp_path, engine, how):
    folder = tmp_path / f"serve{how.strip('-').replace('=', '-')}"
    needs = pyproject("serve", "torch", "shelf[lit]", "acme-private>=1")
    write_files(folder, {"pyproject.toml": needs, "serve.py": "import lamp, acme_private"})
    test = "python -c 'import serve, nvidia.lamp' && ls /opt/python/lib/*/site-*/__pycache__/lamp.*"
    service = team.service(folder, base, project=".", tests=[test])
    try:
        result = service.build("--push", how)[TORCH_ID]
        passed = {check["name"] for check in result["checks"] if check["status"] == "passed"}
        assert {"addon:marked", "import:acme-private", "test:1"} <= passed
        assert "test:2" not in passed
        locked = json.loads((folder / "matrix.lock").read_text())["images"][TORCH_ID]
        assert locked["wheels"] == ["pypi/lamp-1.0-py3-none-any.whl"]
        assert blobs_of(result["reference"])[: len(blobs_of(base))] == blobs_of(base)
        assert result["uploaded"] < 500_000

        sbom = json.loads(service.run("sbom", result["reference"]).stdout)
        listed = {(each["name"], each["version"]) for each in sbom["components"]}
        assert {("shelf", "1.0"), ("lamp", "1.0"), ("serve", "1.0"), ("torch", "2.8.0")} <= listed
        assert service.build("--push", how)[TORCH_ID]["status"] == "unchanged"
        if how != "--engine=none":
            image = result["reference"]
            said = output_in(image, "sh", "-c", "echo $MARK $LD_LIBRARY_PATH $(id -un) $PWD")
            assert said == "of-the-base /of-the-base app /app"
            assert engine.find_image(image).labels["imagebuild.runtime.shm-size"] == "3g"
    finally:
        service.remove_images(engine)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"packages": {"pip": ["shelf>=2"]}}, ["shelf>=2", "has shelf 1.0"]),
        ({"packages": {"pip": ["ladder"]}}, ["shelf>=2", "shelf==1.0"]),
        ({"packages": {"pip": ["acme-private==3"]}}, ["acme-private==3", "has acme-private 1.0"]),
        ({"packages": {"conda": ["ffmpeg"]}}, ["lacks ffmpeg"]),
        ({"matrix": {"python": "3.11"}}, ["Python 3.11", "has 3.12."]),
        (
            {"matrix": {"framework": "torch==2.7.0", "cuda": "12.8", "python": "3.12"}},
            ["torch 2.7.0", "has torch 2.8.0"],
        ),
        ({"slim": True}, ["has a compiler"]),
    ],
)
def test_a_clash_is_refused_with_both_versions(team, base, tmp_path, settings, words):
    said = team.service(tmp_path / "clash", base, **settings).run("lock", status=1).stderr
    assert [word for word in words if word not in said] == []


def test_a_tag_that_moves_is_followed_only_when_asked(team, tmp_path):
    service = team.service(tmp_path / "follower", team.publish("stable", "shelf==1.0"))
    service.run("lock")
    old = shutil.copy(service / "matrix.lock", tmp_path / "old.lock")
    team.publish("stable", "shelf==2.0")
    service.run("lock")
    assert (service / "matrix.lock").read_text() == old.read_text()
    assert "shelf 1.0 -> 2.0" in service.run("lock", "--refresh-base").stderr
    service.run("lock", "--check")
    [image] = json.loads(service.run("diff", old, "--json").stdout)["images"]
    assert {"name": "shelf", "old": "1.0", "new": "2.0"} in image["packages"]
