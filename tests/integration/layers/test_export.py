"""`imagebuild export`, with the programs that read its files."""

import gzip
import hashlib
import json
import os
import secrets
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.support.cli import COMMAND, imagebuild
from tests.support.engines import running_engine
from tests.support.layers import image_files, import_files
from tests.support.tools import conda_program

FILES = {"note.txt": b"exported"}


@pytest.fixture(scope="module")
def image(engine):
    reference = f"imagebuild-test-{secrets.token_hex(4)}:small"
    import_files(engine, reference, FILES)
    yield reference
    engine.remove_image(reference)


@pytest.fixture(scope="module")
def archive(image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert "docker load -i small.tar" in imagebuild("export", image, cwd=folder).stderr
    assert [file.name for file in folder.iterdir()] == ["small.tar"]
    return folder / "small.tar"


@pytest.fixture
def apptainer_env(tmp_path):
    path = f"{conda_program('apptainer') / 'bin'}:{os.environ['PATH']}"
    return {"PATH": path, "APPTAINER_CONFIGDIR": str(tmp_path / "apptainer")}


def run(*command, env, cwd=None):
    done = subprocess.run(command, env=os.environ | env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("release", ["20", "28"])
def test_docker_loads_it_under_its_tag(archive, image, release):
    with running_engine(release, isolated=True) as other:
        run("docker", "load", "-i", archive, env=other.env)
        assert image_files(other.connect(), image)["note.txt"][1] == b"exported"


def test_podman_loads_it_as_the_same_image(archive, image, engine):
    prefix = conda_program("podman")
    with tempfile.TemporaryDirectory(prefix="podman-") as home:  # its paths must be short
        shutil.copytree(prefix / "etc/containers", Path(home, ".config/containers"))
        Path(home, "containers.conf").write_text(
            f'[network]\nnetwork_config_dir = "{home}"\n'
            f'[engine]\nlock_type = "file"\nevents_logger = "none"\ntmp_dir = "{home}/tmp"\n'
        )
        env = {
            "HOME": home,
            "CONTAINERS_CONF": f"{home}/containers.conf",
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        }
        podman = ["podman", "--storage-driver=vfs", f"--root={home}/s", f"--runroot={home}/r"]
        run(*podman, "load", "-i", archive, env=env)
        layers = run(*podman, "inspect", "--format={{index .RootFS.Layers 0}}", image, env=env)
    assert layers.split() == list(engine.image(image).diff_ids)


def test_apptainer_reads_it(archive, apptainer_env, tmp_path):
    build = ["apptainer", "build", "--disable-cache", "--sandbox", tmp_path / "root"]
    run(*build, f"oci-archive:{archive}", env=apptainer_env)
    assert (tmp_path / "root/note.txt").read_bytes() == b"exported"


def test_a_sif_holds_the_files(image, apptainer_env, tmp_path):
    imagebuild("export", image, "-o", "new folder/a:b.sif", cwd=tmp_path, env=apptainer_env)
    sif = tmp_path / "new folder/a:b.sif"
    assert list(sif.parent.iterdir()) == [sif]

    table = run("apptainer", "sif", "list", sif, env=apptainer_env).splitlines()
    position = next(row for row in table if "Squashfs" in row).split("|")[3].partition("-")[0]
    assert (
        run("unsquashfs", "-o", position, "-cat", sif, "note.txt", env=apptainer_env) == "exported"
    )


def test_standard_output_gets_the_same_archive(archive, image):
    piped = subprocess.run([*COMMAND, "export", image, "-o", "-"], capture_output=True, check=True)
    assert piped.stdout == archive.read_bytes()


def test_an_id_of_the_matrix_is_exported_with_every_layer(
    built_workspace, built_image, engine, tmp_path
):
    built_workspace.run("export", built_image.rpartition(":")[2], "-o", tmp_path / "torch.tar")
    with tarfile.open(tmp_path / "torch.tar") as packed:
        [listed] = json.load(packed.extractfile("manifest.json"))
        diff_ids = []
        for name in listed["Layers"]:
            with gzip.open(packed.extractfile(name)) as tar:
                diff_ids.append(f"sha256:{hashlib.file_digest(tar, 'sha256').hexdigest()}")
    assert (listed["RepoTags"], tuple(diff_ids)) == (
        [built_image],
        engine.image(built_image).diff_ids,
    )


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["imagebuild-test-absent:1"], "has no image"),
        (["any:1", "-o", "."], "not a plain file"),
        (["any:1", "--format", "sif", "-o", "-"], "cannot go to standard output"),
    ],
)
def test_bad_usage_writes_nothing(arguments, said, tmp_path):
    assert said in imagebuild("export", *arguments, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())
