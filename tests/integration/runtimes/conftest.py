import os
import subprocess

import pytest

from imagebuild.launchers import launcher_files
from imagebuild.launchers.launch import Launch
from imagebuild.model.needs import RuntimeNeeds
from imagebuild.model.sizes import GIB, MIB
from imagebuild.util.files import write_atomically
from tests.support.hosts import OLD
from tests.support.kubernetes import running_api_server
from tests.support.small_image import docker_archive, small_image
from tests.support.tools import conda_program


@pytest.fixture
def write_launcher(tmp_path):
    """Writes a launcher into a folder with an awkward name, and gives its main file."""

    def write(runtime, image, *, needs=None, **settings):
        needs = RuntimeNeeds(shm_size=GIB, stack=32 * MIB, **(needs or {}))
        files = launcher_files(runtime, Launch(image, OLD.id, needs, **settings))
        folder = tmp_path / "my launcher, 数据"
        for name, file in files.items():
            write_atomically(folder / name, file.data, executable=file.executable)
        return folder / next(iter(files))

    return write


@pytest.fixture
def data_folder(tmp_path):
    folder = tmp_path / 'the "data", $HOME\'s 数据'
    folder.mkdir()
    (folder / "samples.bin").touch()
    return folder


@pytest.fixture(scope="package")
def apptainer_env(tmp_path_factory):
    return os.environ | {
        "PATH": f"{os.environ['PATH']}:{conda_program('apptainer') / 'bin'}",
        "APPTAINER_CACHEDIR": str(tmp_path_factory.mktemp("apptainer")),
        "APPTAINER_CONFIGDIR": str(tmp_path_factory.mktemp("apptainer")),
        "APPTAINER_NO_PRIVS": "1",  # or root asks for capabilities that a test machine may lack
    }


@pytest.fixture(scope="package")
def sif(apptainer_env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sif")
    (folder / "image.tar").write_bytes(docker_archive(small_image(OLD), "small:1"))
    command = ["apptainer", "build", "my image.sif", "docker-archive:image.tar"]
    subprocess.run(command, cwd=folder, env=apptainer_env, check=True, capture_output=True)
    return str(folder / "my image.sif")


@pytest.fixture(scope="package")
def api_server(tmp_path_factory):
    """Kubernetes' real API server. With no nodes, it checks and stores pods but starts none."""
    with running_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server
