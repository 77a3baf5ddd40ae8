"""The real scanners on the SBOM of a real image."""

import json
import os
import secrets
import shutil

import pytest

from imagebuild.lock.locking import current_lock
from imagebuild.matrix.plan import load_plan
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.publish.sbom import list_system_packages, make_sbom
from imagebuild.publish.scanning import scan
from imagebuild.render.recipes import recipes_for
from imagebuild.site.settings import Site
from tests.support.advisories import Advisory, grype_with, trivy_with
from tests.support.backends import backends_on
from tests.support.containers import output_in
from tests.support.registry import running_registry
from tests.support.workspace import TORCH_ID, Workspace


@pytest.fixture(scope="module")
def recipe(built_workspace):
    plan = load_plan(built_workspace / "matrix.yaml")
    return recipes_for(plan, current_lock(plan))[0]


@pytest.mark.parametrize(
    ("scanner", "database_with", "kinds"),
    [
        ("grype", grype_with, ("deb", "pypi", "conda")),
        pytest.param("trivy", trivy_with, ("deb", "pypi"), marks=pytest.mark.slow),
    ],
)
def test_the_scanner_finds_every_package(
    scanner, database_with, kinds, recipe, built_image, engine, tmp_path, monkeypatch
):
    with backends_on(engine) as backends:
        backend, info = backends.holding(built_image)
        packages = list_system_packages(backend, backend.images.read(info.id), info)
    sbom = make_sbom(recipe, "sha256:0", packages)
    sources = output_in(built_image, "dpkg-query", "-Wf", "${source:Package} ").split()
    known = {("deb", name) for name in sources}
    known |= {("pypi", each.name) for each in recipe.locked.wheels}
    known |= {("conda", each.name) for each in recipe.locked.python if "conda" in kinds}
    advisories = [Advisory(*each, f"CVE-2026-{n}") for n, each in enumerate(sorted(known), 1000)]
    for name, value in database_with(advisories, tmp_path).items():
        monkeypatch.setenv(name, value)

    found = scan(sbom, scanner, Site(), print)

    prefixes = tuple(f"pkg:{kind}/" for kind in kinds)
    components = json.loads(sbom)["components"]
    listed = {
        (c["name"], c["version"]) for c in components if c.get("purl", "").startswith(prefixes)
    }
    assert len(listed) > 100
    assert {(each.package, each.version) for each in found} == listed
    assert {(each.rating, bool(each.fixed_in)) for each in found} == {("high", True)}


def test_tags_move_only_when_nothing_severe_is_left(built_workspace, tmp_path):
    shutil.copy(built_workspace / "matrix.lock", tmp_path)
    advisories = [
        Advisory("pypi", "torch", "CVE-2026-1"),
        Advisory("deb", "glibc", "CVE-2026-2", "critical", fixed_in=""),
        Advisory("pypi", "numpy", "CVE-2026-3", "medium"),
    ]
    env = built_workspace.env | grype_with(advisories, tmp_path)
    with running_registry() as server:
        name = f"{server.host}/{secrets.token_hex(4)}"
        registry = Registry(Reference.parse(name), Site())
        workspace = Workspace(
            tmp_path, env | {"IMAGEBUILD_REPOSITORY": name}, built_workspace.repository
        )
        workspace.write(scan={"fail_on": "High", "only_fixed": True, "exceptions": "accepted.txt"})

        (tmp_path / "accepted.txt").write_text("CVE-2026-1 exp:2020-01-01  # no longer\n")
        said = workspace.run("push", status=1).stderr
        assert "CVE-2026-1 (high) in torch 2.8.0" in said
        assert "CVE-2026-2" not in said
        assert "CVE-2026-3" not in said

        (tmp_path / "accepted.txt").write_text("cve-2026-1  # we never load such files\n")
        no_database = {"GRYPE_DB_CACHE_DIR": os.fspath(tmp_path / "none")}
        assert "could not scan" in workspace.run("push", env=no_database, status=3).stderr
        assert registry.digest(TORCH_ID) is None

        workspace.run("push")
        assert registry.digest(TORCH_ID)
