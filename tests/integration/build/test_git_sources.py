"""A package from a remote Git repository is compiled with its submodules and its history."""

import functools
import http.server
import threading

import pytest

from tests.support.git import commit, git, pyproject, write_files
from tests.support.workspace import TORCH_ID

SETUP = """
import os, setuptools
assert os.path.isdir(".git") and open("vendored/word").read() == "inner"
setuptools.setup(py_modules=["outer"])
"""


@pytest.fixture
def served(tmp_path):
    """The address at which the folder `served` is, as plain files."""
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.extended
def test_it_is_checked_out_once_and_only_if_it_must_be_compiled(workspace, served, tmp_path):
    inner, outer = tmp_path / "served/inner", tmp_path / "served/outer"
    commit(write_files(inner, {"word": "inner"}), {})
    git(inner, "update-server-info")
    files = {"pyproject.toml": pyproject("outer"), "setup.py": SETUP, "outer.py": ""}
    commit(write_files(outer, files), {})
    git(outer, "submodule", "--quiet", "add", f"{served}/inner/.git", "vendored")
    source = {"name": "outer", "git": f"{served}/outer/.git", "cuda": False}
    source["commit"] = commit(outer, {})
    git(outer, "update-server-info")

    workspace.write(packages={"source": [source]}, verify={"imports": ["outer"]})
    log = workspace / workspace.build("--engine=none")[TORCH_ID]["log"]
    assert "== fetching outer" in log.read_text()

    outer.rename(tmp_path / "gone")
    assert workspace.build("--engine=docker")[TORCH_ID]["status"] == "built"
    assert "outer (" not in log.read_text()
