import json
import shutil

import pytest

from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.backends import backends_on
from tests.support.cli import imagebuild
from tests.support.registry import running_registry
from tests.support.small_image import small_image
from tests.support.workspace import TORCH_ID


@pytest.mark.slow
def test_two_locks_differ_by_package_and_by_bytes(built_workspace, workspace):
    shutil.copy(built_workspace / "matrix.lock", workspace)
    workspace.write(packages={"pip": ["jinja2"]}).run("lock")
    old = built_workspace / "matrix.lock"

    [changed] = json.loads(workspace.run("diff", old, "--json").stdout)["images"]

    assert [(p["name"], p["old"]) for p in changed["packages"]] == [
        ("jinja2", None),
        ("markupsafe", None),
    ]
    assert 100_000 < changed["bytes_to_pull"] <= changed["bytes_to_pull_classic"] < 5_000_000
    assert "| `markupsafe` | `-` |" in workspace.run("diff", old, "--format=markdown").stdout
    assert "No package" in workspace.run("diff", old, old).stdout
    assert "two locks or two images" in workspace.run("diff", old, TORCH_ID, status=2).stderr

    assert "the matrix -> jinja2 -> markupsafe" in workspace.run("why", "MarkupSafe").stdout
    assert (
        "the framework -> torch -> nvidia-nccl" in workspace.run("why", "nvidia_nccl_cu12").stdout
    )
    assert "Every image has" in workspace.run("why", "g++").stdout
    assert "markupsafe" in workspace.run("why", "markupsave", status=2).stderr.splitlines()[-1]
    assert "numpy" in workspace.run("size").stdout
    assert "not built" in workspace.run("list").stdout


def test_two_images_differ_by_package_and_by_layer(built_image, base_image):
    [changed] = json.loads(imagebuild("diff", base_image, built_image, "--json").stdout)["images"]
    parts = json.loads(imagebuild("size", built_image, "--json").stdout)

    added = {each["name"]: each["new"] for each in changed["packages"] if not each["old"]}
    assert added["torch"] == "2.8.0"
    assert {"g++ (deb)", "python"} < added.keys()
    assert "bash (deb)" not in added
    assert 0 < changed["bytes_to_pull"] < parts["size"]
    assert any("g++" in each["name"] for each in parts["parts"][:2])


def test_an_image_does_not_differ_from_itself_in_a_registry_that_has_no_sbom(built_image, engine):
    with running_registry() as server:
        with backends_on(engine) as backends:
            local = backends.default().images
            image = backends.store.in_gzip(local.read(local.find(built_image).id))
        registry = Registry(Reference.parse(f"{server.host}/ml"), Site())
        same, other = (
            f"{server.host}/ml@{registry.upload_image(each)[0].digest}"
            for each in (image, small_image())
        )

        assert imagebuild("diff", same, built_image).stdout == "No package or layer differs.\n"
        [changed] = json.loads(imagebuild("diff", other, built_image, "--json").stdout)["images"]
        assert (changed["packages"], changed["bytes_to_pull"] > 0) == ([], True)
