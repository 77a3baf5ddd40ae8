"""Addresses and models under `files` are pinned, and keep their pins."""

import hashlib
import json

import pytest

from tests.support.hub import REPOSITORY, serve_hub
from tests.support.index import USER, serve_index

pytestmark = pytest.mark.extended

MODEL = f"hf://{REPOSITORY}"


def pins(workspace):
    return json.loads((workspace / "matrix.lock").read_text()).get("downloads", [])


def test_a_model_keeps_its_commit_until_it_is_upgraded(workspace):
    def lock(*arguments, status=0, env=None, **entry):
        workspace.write(files=[{"source": MODEL, **entry}])
        return workspace.run("lock", *arguments, env=hub.env | (env or {}), status=status).stderr

    with serve_hub(token="a-reader") as hub:
        first = hub.commit({"config.json": b"{}", "a.bin": b"weights", "onnx/b.bin": b"other"})
        assert "set HF_TOKEN" in lock(status=1, env={"HF_TOKEN": "another"})
        assert "no such revision" in lock(status=1, source=f"{MODEL}@v2")
        assert "matches *.pt" in lock(status=1, include=["*.json", "*.pt"])
        lock(exclude="onnx/*")
        [pin] = pins(workspace)
        assert pin["revision"] == first
        assert {file["path"]: file["sha256"] for file in pin["files"]} == {
            "a.bin": hashlib.sha256(b"weights").hexdigest(),
            "config.json": hashlib.sha256(b"{}").hexdigest(),
        }
        assert hub.downloads == [("config.json", None)]
        assert hub.url not in (workspace / "matrix.lock").read_text()

        second = hub.commit({"config.json": b"{}", "a.bin": b"better"})
        assert f"{MODEL}@main is not locked" in lock("--check", status=1)
        assert "Resolving" not in lock()
        assert [(pin["revision"], len(pin["files"])) for pin in pins(workspace)] == [(first, 3)]
        assert f"{REPOSITORY} {first[:12]} -> {second[:12]}" in lock(
            "--upgrade-package", REPOSITORY
        )

    workspace.write().run("lock", "--check", status=1)
    workspace.run("lock")
    assert pins(workspace) == []


def test_a_page_that_shows_a_file_is_not_taken_for_it(workspace, tmp_path):
    with serve_index(tmp_path) as server:
        server.pages["/blob/model.pt"] = page = "\n<!DOCTYPE html><title>model.pt</title>"
        entry = {"source": f"{server.root}/blob/model.pt", "destination": "/models/"}
        assert "gives a web page" in workspace.write(files=[entry]).run("lock", status=1).stderr
        entry["checksum"] = hashlib.sha256(page.encode()).hexdigest()
        workspace.write(files=[entry]).run("lock")


@pytest.mark.parametrize("by_mirror", [False, True])
def test_an_address_is_read_with_its_login(workspace, tmp_path, by_mirror):
    (tmp_path / "table.csv").write_bytes(b"1,2")
    with serve_index(tmp_path, password="opensesame") as server:
        address = f"{server.root}/files/table.csv"
        (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login {USER} password opensesame")
        env = {"HOME": str(tmp_path)}
        if by_mirror:
            address = f"{server.root}/elsewhere/table.csv"
            mirrors = {f"{server.root}/elsewhere": f"{server.root}/files"}
            (tmp_path / "site.yaml").write_text(json.dumps({"mirrors": {"downloads": mirrors}}))
            env["IMAGEBUILD_SETTINGS"] = str(tmp_path / "site.yaml")
        workspace.write(files=[{"source": address, "destination": "/data/"}])
        workspace.run("lock", status=3)
        workspace.run("lock", env=env)
    file = {"sha256": hashlib.sha256(b"1,2").hexdigest(), "size": 3}
    assert pins(workspace) == [{"kind": "address", "address": address, "files": [file]}]
