"""An image that is published with zstd, and the engines that pull it."""

import json
import shutil

import pytest

import imagebuild
from imagebuild.backends import Backends
from imagebuild.oci.manifests import ZSTD_TYPE
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.oci.store import Store
from imagebuild.publish.publisher import Publisher
from imagebuild.site.settings import Site, load_site
from tests.support.engines import running_engine
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def published(built_workspace, tmp_path_factory):
    """The shared image, pushed with gzip and then with zstd."""
    folder = shutil.copytree(built_workspace, tmp_path_factory.mktemp("zstd") / "project")
    with running_registry() as server:
        name = f"{server.host}/ml"
        env = built_workspace.env | {"IMAGEBUILD_REPOSITORY": name}
        workspace = Workspace(folder, env, built_workspace.repository)
        workspace.registry, workspace.image = (
            Registry(Reference.parse(name), Site()),
            f"{name}:{TORCH_ID}",
        )
        workspace.run("push")
        workspace.as_gzip = workspace.registry.read_image(TORCH_ID)
        workspace.jobs = workspace.write(compression="zstd").run(
            "plan", "--changed", "--format=github"
        )
        workspace.run("push")
        yield workspace


def test_it_is_the_same_image_in_fewer_bytes(published):
    image, before = published.registry.read_image(TORCH_ID), published.as_gzip
    assert {layer["mediaType"] for layer in image.manifest.json()["layers"]} == {ZSTD_TYPE}
    assert (image.config_digest, before.compression) == (before.config_digest, "gzip")
    assert image.size < before.size
    assert TORCH_ID in published.jobs.stdout
    assert json.loads(published.run("push", "--json").stdout)["images"][0]["status"] == "unchanged"


def test_another_machine_finds_its_layers_in_the_registry(published, monkeypatch):
    image = published.registry.read_image(TORCH_ID)
    monkeypatch.setenv("IMAGEBUILD_REPOSITORY", published.env["IMAGEBUILD_REPOSITORY"])
    monkeypatch.setattr(Store, "zstd_blob", lambda *_: pytest.fail("compressed again"))
    plan, site, store = (
        imagebuild.Project.load(published / "matrix.yaml").plan(),
        load_site(),
        Store(None),
    )
    publisher = Publisher(plan, Backends(None, site, print), site, print)
    for diff_id in image.diff_ids:
        publisher.upload_early(store.find_layer(diff_id))


@pytest.mark.slow
def test_docker_28_pulls_both_and_is_told_of_igzip_only_for_gzip(published, engine):
    in_gzip = f"{published.env['IMAGEBUILD_REPOSITORY']}@{published.as_gzip.manifest.digest}"
    lacks_igzip = not shutil.which("igzip")
    with running_engine("28") as current:
        said = published.run(
            "run", published.image, "--", "python", "-c", "import torch", env=current.env
        )
        assert "igzip" not in said.stderr
        assert (
            "igzip" in published.run("run", in_gzip, "--", "true", env=current.env).stderr
        ) == lacks_igzip
        assert ("igzip" in published.run("doctor", env=current.env).stdout) == lacks_igzip


@pytest.mark.slow
def test_docker_20_is_told_why_it_cannot_pull_it(published, engine):
    with running_engine("20") as old:
        is_old = old.connect().info["ServerVersion"].startswith("20.")  # it is the host's program
        said = published.run("run", published.image, "--", "true", env=old.env, status=int(is_old))
        assert ("uses zstd, which Docker 20" in said.stderr) == is_old
        assert ("pulls no images in zstd" in published.run("doctor", env=old.env).stdout) == is_old
