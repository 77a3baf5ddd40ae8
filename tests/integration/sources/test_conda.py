import subprocess
import sys
from dataclasses import replace

import pytest

from imagebuild.fetch import conda
from imagebuild.model.errors import FailedError, NetworkError
from imagebuild.model.stack import Platform
from imagebuild.site.network import child_environment
from imagebuild.site.settings import load_site
from tests.support.index import USER, serve_index


@pytest.fixture(scope="module")
def files():
    """Small packages, of which zlib's pkg-config file holds its prefix."""
    return conda.solve(["zlib=1.3"], Platform.AMD64, "2.36", load_site())


def tree(root):
    return {
        str(path.relative_to(root)): (
            path.lstat().st_mode,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in root.rglob("*")
    }


def run_script(files, folder, site):
    (folder / "list").write_text(conda.package_list(files))
    command = [sys.executable, conda.INSTALL_SCRIPT, folder / "list", folder / "script", "/opt/z"]
    return subprocess.run(command, env=child_environment(site), capture_output=True, text=True)


def test_the_host_and_the_script_behind_a_private_mirror_make_one_tree(
    files, tmp_path, monkeypatch
):
    conda.install(files, tmp_path / "host", "/opt/z", load_site())
    assert "prefix=/opt/z\n" in (tmp_path / "host/lib/pkgconfig/zlib.pc").read_text()
    assert not (tmp_path / "host/conda-meta").exists()

    with serve_index(tmp_path, password="hunter2", tls=True) as mirror:
        address = mirror.conda_url.replace("://", f"://{USER}:hunter2@")
        settings = tmp_path / "settings.yaml"
        settings.write_text(f"version: 1\nmirrors: {{conda: '{address}'}}\nca: {mirror.ca}\n")
        monkeypatch.setenv("IMAGEBUILD_SETTINGS", str(settings))
        result = run_script(files, tmp_path, load_site())
    assert result.returncode == 0, result.stderr
    assert {path for _, path, _ in mirror.requests} == {f"/conda-forge/{f.filename}" for f in files}
    assert tree(tmp_path / "script") == tree(tmp_path / "host")


def test_the_script_refuses_a_wrong_hash(files, tmp_path):
    result = run_script([replace(files[-1], sha256="0" * 64)], tmp_path, load_site())
    assert result.returncode == 1
    assert f"not the locked {'0' * 64}" in result.stderr
    assert not tree(tmp_path / "script")


def test_a_version_that_does_not_exist_is_refused():
    with pytest.raises(FailedError, match=r"has no python=3\.99"):
        conda.solve(["python=3.99"], Platform.AMD64, "2.36", load_site())


def test_a_mirror_that_refuses_is_a_network_error(tmp_path):
    with serve_index(tmp_path, password="hunter2") as mirror:
        site = replace(load_site(), conda_channel=mirror.conda_url)
        with pytest.raises(NetworkError, match="401"):
            conda.solve(["zlib"], Platform.AMD64, "2.36", site)


def test_a_tool_is_fetched_once_and_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    said = []
    prefix = conda.conda_tool("bzip2", load_site(), said.append)
    subprocess.run([prefix / "bin/bzip2", "--help"], check=True, capture_output=True)
    assert conda.conda_tool("bzip2", load_site(), said.append) == prefix
    assert len(said) == 1
