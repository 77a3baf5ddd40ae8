"""A closed network: every source through one mirror, with a password and a private CA."""

import gzip
import tarfile
from pathlib import Path

import pytest
import yaml

from tests.support.index import USER, serve_index
from tests.support.workspace import TORCH_ID

PASSWORD = "mirror-password-7f3a"


def holds_any(stream, secrets):
    tail = b""
    while chunk := stream.read(2**22):
        if any(secret in tail + chunk for secret in secrets):
            return True
        tail = chunk[-200:]
    return False


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--no-splice", "--engine=docker", "--engine=none"])
def test_a_build_goes_through_the_mirror_and_keeps_no_secret(workspace, wheel_index, tmp_path, way):
    workspace.write(packages={"apt": ["tree"]}, steps=["pip download --dest /tmp --no-deps six"])
    workspace.run("render")
    committed = {p: p.read_bytes() for p in Path(workspace).rglob("*") if p.is_file()}

    with serve_index(wheel_index.folder, password=PASSWORD, tls=True) as mirror:
        addresses = {"python": mirror.url, "conda": mirror.conda_url, "apt": mirror.apt_url}
        mirrors = {k: v.replace("://", f"://{USER}:{PASSWORD}@") for k, v in addresses.items()}
        settings = tmp_path / "settings.yaml"
        settings.write_text(
            yaml.safe_dump({"version": 1, "mirrors": mirrors, "ca": str(mirror.ca)})
        )
        workspace.env = {"IMAGEBUILD_SETTINGS": str(settings), "XDG_CACHE_HOME": str(tmp_path)}
        # With --no-splice the Dockerfile's own clients do all the downloading.
        run = workspace.run("build", way, "--verbose")
        workspace.run("export", TORCH_ID, "-o", tmp_path / "image.tar")
        secrets = [PASSWORD.encode(), mirror.ca.read_bytes().splitlines()[2]]

    asked = {path.split("/")[1] for _, path, _ in mirror.requests}
    assert asked >= {"simple", "files", "conda-forge", "debian"}
    assert {path: path.read_bytes() for path in committed} == committed
    assert PASSWORD not in run.stdout + run.stderr
    for path in Path(workspace).rglob("*"):
        assert path.is_dir() or not any(secret in path.read_bytes() for secret in secrets), path

    # The archive has every layer, the history and the labels.
    leaks = {}
    with tarfile.open(tmp_path / "image.tar") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            blob = archive.extractfile(member)
            is_layer = blob.peek(2).startswith(b"\x1f\x8b")
            leaks[member.name] = holds_any(
                gzip.GzipFile(fileobj=blob) if is_layer else blob, secrets
            )
    assert len(leaks) > 10
    assert not any(leaks.values())
