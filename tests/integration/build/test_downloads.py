"""Models, downloads and files of other images, assembled and from the Dockerfile."""

import gzip
import hashlib
import json
import os
from dataclasses import replace

import pytest

from imagebuild.oci.manifests import LAYER_TYPE, OciImage, blob_of, digest_of
from imagebuild.oci.reference import Reference
from imagebuild.oci.registry import Registry
from imagebuild.site.settings import Site
from tests.support.hub import REPOSITORY, serve_hub
from tests.support.index import serve_index
from tests.support.registry import running_registry
from tests.support.small_image import _archive
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.extended

LOAD = f"""python -c "
import os, huggingface_hub as hub
assert os.getuid()
assert open(hub.hf_hub_download('{REPOSITORY}', 'a b/it\\'s.json')).read() == '{{}}'
assert os.path.getsize(hub.snapshot_download('{REPOSITORY}') + '/model.bin') == 3 << 20
assert os.stat(os.environ['HF_HUB_CACHE']).st_mode & 0o7777 == 0o1777"
"""
TESTS = [
    LOAD,
    'test "$(tool) $(stat -c %a /tmp)" = "hello 1777" && test -L /bin',
    'test "$(ls /models) $(cat /models/*/*)" = "a b {}"',
    "test \"$(cd /opt/kit && echo * && cat new link /usr/local/new)\" = 'link new\n222'",
]


def publish_kit(name):
    """Its second layer removes one file and replaces another."""
    layers = [
        _archive({"kit": None, "kit/old": b"0", "kit/new": b"1", "kit/link": "new", "k": "kit"}),
        _archive({"kit/.wh.old": b"", "kit/new": b"2", "other": b"3"}),
    ]
    rootfs = {"type": "layers", "diff_ids": [digest_of(layer) for layer in layers]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()
    image = OciImage(config, tuple(blob_of(gzip.compress(each), LAYER_TYPE) for each in layers))
    registry = Registry(Reference.parse(name), Site())
    registry.put_manifest(registry.upload_image(image)[0], "1")


@pytest.mark.slow
@pytest.mark.parametrize("how", ["--engine=docker", "--no-splice"])
def test_downloads_are_in_place_and_an_edit_fetches_none(workspace, tmp_path, how):
    (tmp_path / "tool").write_text("#!/bin/sh\necho hello")
    (workspace / "app.py").write_text("")
    with serve_hub("a-reader") as hub, serve_index(tmp_path) as server, running_registry() as held:
        hub.commit({"a b/it's.json": b"{}", "model.bin": os.urandom(3 << 20)})
        hub.drops.add("model.bin")
        publish_kit(kit := f"{held.host}/kit:1")
        files = [
            {"source": f"hf://{REPOSITORY}"},
            {"source": f"hf://{REPOSITORY}", "include": "*.json", "destination": "/models"},
            {"source": f"{server.root}/elsewhere/tool", "destination": "/bin", "chmod": "755"},
            {"image": kit, "source": "/k", "destination": "/opt/kit"},
            {"image": kit, "source": "/kit/new", "destination": "/usr/local"},
        ]
        settings = {"project": ".", "packages": {"pip": ["huggingface-hub"]}, "tests": TESTS}
        mirrors = {"downloads": {f"{server.root}/elsewhere/": f"{server.root}/files"}}
        (tmp_path / "site.yaml").write_text(json.dumps({"mirrors": mirrors}))
        env = workspace.env | hub.env | {"IMAGEBUILD_SETTINGS": str(tmp_path / "site.yaml")}
        workspace = replace(workspace, env=env).write(files=files, **settings)
        result = workspace.build(how)[TORCH_ID]
        first, resumed = [part for path, part in hub.downloads if path == "model.bin"]
        assert first is None
        assert resumed not in (None, "bytes=0-")
    assert "a-reader" not in (workspace / result["log"]).read_text()
    if how == "--engine=docker":  # BuildKit asks the registry of the other image each time
        (workspace / "app.py").write_text("# edited")
        assert workspace.build(how)[TORCH_ID]["status"] == "built"


def test_a_file_that_has_changed_is_refused(workspace, tmp_path):
    (tmp_path / "table").write_bytes(b"other")
    with serve_index(tmp_path) as server:
        checksum = hashlib.sha256(workspace.repository.encode()).hexdigest()
        entry = {"source": f"{server.root}/files/table", "destination": "/t", "checksum": checksum}
        result = workspace.write(files=[entry]).build(status=None)[TORCH_ID]
    assert f"not the locked {checksum}" in result["error"]["message"]
