"""The manual's recipes, read from its pages, do what it says. Most are joined into one service."""

import gzip
import json
import os
import secrets
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from imagebuild.oci.manifests import LAYER_TYPE, OciImage, blob_of, digest_of
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.containers import output_in
from tests.support.git import pyproject, write_files
from tests.support.index import serve_index
from tests.support.manual import examples, joined_matrix
from tests.support.processes import output_of
from tests.support.registry import running_registry
from tests.support.small_image import _archive
from tests.support.workspace import TORCH_ID, Workspace

pytestmark = [pytest.mark.extended, pytest.mark.slow]

RECIPES = (
    ("steps.md", "Steps"),
    ("steps.md", "Extending a variable"),
    ("steps.md", "An entry point"),
    ("steps.md", "Secrets"),
    ("steps.md", "Building the project"),
    ("downloads.md", "Put a model in an image"),
    ("downloads.md", "Files from addresses and images"),
    ("matrix.md", "Tags"),
    ("building.md", "A slim image"),
)
TOKEN = secrets.token_hex(12)
SETUP = """
import os, setuptools
print("the build has", os.environ["MODEL_TOKEN"], "and", os.environ["BUILD_WITH_CUDA"])
assert os.path.isdir("/var/cache/app")
setuptools.setup(packages=["app"])
"""
PROJECT = {
    "pyproject.toml": pyproject("app", "triton"),
    "setup.py": SETUP,
    "app/__init__.py": "",
    "app/__main__.py": "import sys\nprint('app', *sys.argv[1:])",
    "app/warm_cache.py": "import sys\nopen(f'{sys.argv[1]}/warm', 'w').close()",
    "app/fetch_model.py": (
        "import os, sys\n"
        "open(f'{sys.argv[1]}/length', 'w').write(str(len(os.environ['MODEL_TOKEN'])))"
    ),
    "tools/hello": "#!/bin/sh\necho hello",
}


def run_script(workspace, script):
    """Run a block of the manual in the workspace, whose registry stands for the manual's."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | workspace.env | {"PATH": path}
    local = script.replace("ghcr.io/acme", workspace.repository.rpartition("/")[0])
    return output_of("sh", "-ec", local, cwd=workspace.folder, env=env)


def inside(image, script):
    return output_in(image, "-c", script, flags=["--entrypoint=sh"])


def publish_one_file(reference, name, content):
    layer = _archive({name: content})
    rootfs = {"type": "layers", "diff_ids": [digest_of(layer)]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    registry = Registry(Reference.parse(reference), Site())
    manifest, _ = registry.upload_image(
        OciImage(config, (blob_of(gzip.compress(layer), LAYER_TYPE),))
    )
    registry.put_manifest(manifest, reference.rpartition(":")[2])


@pytest.fixture(scope="module")
def service(tmp_path_factory, site_env, engine):
    """The project of all the recipes, built by the command that the one for secrets shows."""
    home = tmp_path_factory.mktemp("manual")
    (home / "model-token").write_text(TOKEN)
    folder = write_files(home / "service", PROJECT)
    (folder / "tools/hello").chmod(0o755)
    served = write_files(
        home / "served", {"detector.pt": "weights", "tool-1.2": "#!/bin/sh\necho tool"}
    )
    with running_registry() as server, serve_index(served) as web:
        publish_one_file(f"{server.host}/astral-sh/uv:0.9", "uv", b"another image's")
        swaps = (
            ("https://example.com/weights", f"{web.root}/files"),
            ("https://example.com", f"{web.root}/files"),
            ("ghcr.io", server.host),
        )
        workspace = Workspace(folder, site_env, f"{server.host}/acme/staging")
        workspace.write(**joined_matrix(*RECIPES, swaps=swaps))
        try:
            run_script(workspace, *examples("steps.md", "Secrets", "sh"))
            yield workspace
        finally:
            workspace.remove_images(engine)


@pytest.fixture(scope="module")
def image(service):
    return f"{service.repository}:{TORCH_ID}"


def test_a_step_runs_before_the_code_and_another_as_the_user(image):
    assert inside(image, "id -un; stat -c %U /var/cache/app/warm").split() == ["app", "app"]


def test_the_path_is_extended(image):
    assert inside(image, "hello; command -v python").split() == ["hello", "/opt/python/bin/python"]


def test_the_entry_point_gets_the_command_or_the_arguments(service):
    printed = run_script(service, *examples("steps.md", "An entry point", "sh"))
    assert printed.splitlines()[:2] == ["app serve", "app migrate"]


def test_a_step_and_the_projects_build_get_the_secret_and_nothing_keeps_it(service, image, engine):
    script = 'cat /models/length; echo " ${MODEL_TOKEN-unset} ${BUILD_WITH_CUDA-unset}"'
    assert inside(image, script) == f"{len(TOKEN)} unset unset"
    assert "the build has *** and 1" in (service / f".imagebuild/logs/{TORCH_ID}.log").read_text()
    assert TOKEN not in json.dumps([engine.api.inspect_image(image), engine.api.history(image)])
    written = [path for path in service.folder.rglob("*") if path.is_file()]
    assert [path for path in written if TOKEN.encode() in path.read_bytes()] == []


def test_the_model_is_found_with_no_network(image):
    found = "hf download --quiet Xenova/all-MiniLM-L6-v2 config.json"
    assert json.loads(inside(image, f'cat "$({found})"'))["hidden_size"] == 384


def test_files_come_from_addresses_and_from_another_image(image):
    printed = inside(image, "tool; cat /models/detector.pt; echo; cat /usr/local/bin/uv")
    assert printed.splitlines() == ["tool", "weights", "another image's"]


def test_the_slim_image_has_no_compiler_no_rdma_and_no_triton(image):
    script = "command -v g++; ldconfig -p | grep verbs; pip list | grep -io '^triton\\|^torch'"
    assert inside(image, script) == "torch"


def test_tags_of_your_own_follow_a_promotion_and_a_rollback(service):
    def publish(release):
        matrix = yaml.safe_load((service / "matrix.yaml").read_text())
        service.write(**matrix | {"release": release}).run("push")
        return staging.digest(f"{release}-cuda12.8")

    def moving_tags():
        return {production.digest(tag) for tag in ("latest", TORCH_ID, f"{TORCH_ID}-1")}

    staging = Registry(Reference.parse(service.repository), Site())
    production = Registry(Reference.parse(service.repository.replace("/staging", "/ml")), Site())
    promote, roll_back, release = examples("publishing.md", "Promoting and rolling back", "sh")

    good = publish("1.0.0")
    run_script(service, promote.replace("1.1.0", "1.0.0"))
    faulty = publish("1.1.0")
    assert None not in (good, faulty)
    assert staging.digest("latest") == faulty != good

    run_script(service, promote)
    assert moving_tags() == {faulty}
    run_script(service, roll_back)
    assert moving_tags() == {good}
    assert production.digest("1.1.0-cuda12.8") == faulty
    mended = publish("1.2.0-rc.1")
    run_script(service, release)
    assert moving_tags() == {mended}

    run_script(service, *examples("publishing.md", "What an image holds", "sh"))
    sbom = json.loads((service / "sbom.json").read_text())
    assert sbom["metadata"]["component"]["version"] == mended
    assert {"app", "torch", "python", "libc6"} <= {each["name"] for each in sbom["components"]}


def test_a_service_is_built_on_a_base_and_follows_it_when_asked(tmp_path, site_env, engine):
    def follow(heading, name):
        workspace = Workspace(tmp_path / name, site_env, f"{server.host}/acme/{name}")
        [matrix] = examples("bases.md", heading, "yaml")
        write_files(workspace.folder, {"matrix.yaml": matrix.replace("ghcr.io", server.host)})
        cleanup.callback(workspace.remove_images, engine)
        run_script(workspace, *examples("bases.md", heading, "sh"))
        return workspace

    def published(workspace):
        return Registry(Reference.parse(workspace.repository), Site()).read_image(TORCH_ID)

    with running_registry() as server, ExitStack() as cleanup:
        base = follow("Publish a base", "base")
        search = follow("Build on it", "search")
        below, above = (list(published(each).blobs.values()) for each in (base, search))
        assert above[: len(below)] == below
        assert inside(f"{search.repository}:{TORCH_ID}", "command -v flask").endswith("/flask")

        raised = (base / "matrix.yaml").read_text().replace("1.0.0", "1.1.0")
        (base / "matrix.yaml").write_text(raised)
        run_script(base, *examples("bases.md", "Publish a base", "sh"))
        search.run("lock")
        assert published(base).digest not in (search / "matrix.lock").read_text()
        run_script(search, *examples("bases.md", "When the base moves", "sh"))
        assert published(base).digest in (search / "matrix.lock").read_text()
