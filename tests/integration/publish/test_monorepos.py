"""Several matrices of one Git repository, built for real, that publish to one image repository."""

import json

import pytest
import yaml

from imagebuild.oci.manifests import VERSION
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.git import commit, git
from tests.support.registry import running_registry
from tests.support.workspace import TORCH, TORCH_ID, Workspace

pytestmark = pytest.mark.extended
OCI = "org.opencontainers.image."


def test_each_matrix_keeps_its_folders_tags_and_catalogue(tmp_path, site_env, engine, monkeypatch):
    def matrix(**settings):
        return yaml.safe_dump({"repository": name, "matrix": TORCH} | settings)

    def run(command, file, *arguments, **options):
        return workspace.run(command, "-f", file, *arguments, **options)

    for variable in ("GITHUB_REPOSITORY", "CI_PROJECT_URL"):
        monkeypatch.delenv(variable, raising=False)
    with running_registry() as server:
        name = f"{server.host}/acme/ml"
        registry = Registry(Reference.parse(name), Site())
        workspace = Workspace(tmp_path, site_env, name)
        head = commit(
            tmp_path,
            {
                "matrix.yaml": matrix(release="1.0.0-rc.1", tags=["latest"]),
                "serve.yaml": matrix(env={"ROLE": "serve"}),
                "worker/matrix.yaml": matrix(name="worker", release="0.1.0-rc.1"),
            },
        )
        git(tmp_path, "remote", "add", "origin", "https://ci:s3cret@example.org/acme/ml.git")
        try:
            run("build", "matrix.yaml", "--push")
            first = registry.read_image("latest")
            labels = [first.labels[OCI + key] for key in ("version", "source", "revision")]
            assert labels == ["1.0.0-rc.1", "https://example.org/acme/ml", head]

            refusal = run("build", "serve.yaml", "--push", status=1).stderr
            assert "it was built for matrix.yaml" in refusal
            assert (tmp_path / f"dockerfiles/{TORCH_ID}@serve/Dockerfile").is_file()
            for file in ("matrix.yaml", "serve.yaml"):
                run("render", file, "--check")
            run("catalog", "matrix.yaml")
            assert "image of matrix.yaml" in run("catalog", "serve.yaml").stderr
            pages = [tmp_path / folder / "catalog.json" for folder in ("catalog", "catalog/serve")]
            assert [len(json.loads(page.read_text())["images"]) for page in pages] == [1, 0]
            run("catalog", "matrix.yaml")
            assert 'href="./serve/index.html"' in (tmp_path / "catalog/index.html").read_text()

            run("build", "worker/matrix.yaml", "--push")
            assert registry.digest(f"{TORCH_ID}-worker") not in (None, first.digest)
            local = json.loads(run("sbom", "matrix.yaml", TORCH_ID).stdout)
            published = json.loads(run("sbom", "matrix.yaml", f"{name}:latest").stdout)
            assert local["components"] == published["components"]
            found = json.loads(run("sbom", "serve.yaml", TORCH_ID).stdout)["components"]
            assert {"torch", "python", "libc6"} < {each["name"] for each in found}

            (tmp_path / "matrix.yaml").write_text(matrix(release="1.0.0", tags=["latest"]))
            [result] = json.loads(run("build", "matrix.yaml", "--push", "--json").stdout)["images"]
            second = registry.read_image("latest")
            assert (result["status"], second.labels[VERSION]) == ("unchanged", "1.0.0")
            assert second.blobs == first.blobs

            def pruned(file):
                printed = run("prune", file, "--older-than", "0", "--json").stdout
                return {each["digest"] for each in json.loads(printed)["manifests"]}

            assert first.digest in pruned("matrix.yaml")
            assert pruned("worker/matrix.yaml") == pruned("serve.yaml") == set()
        finally:
            workspace.remove_images(engine)
