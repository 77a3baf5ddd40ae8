"""The real forward-compatibility driver in an image. With no GPU, it can only be loaded."""

import os
from dataclasses import replace

import pytest

from imagebuild.compat.forward import forward_packages
from imagebuild.lock.lockfile import format_lock, read_lock
from imagebuild.model.stack import ForwardDriver
from tests.support.tools import conda_program
from tests.support.workspace import TORCH_ID

pytestmark = pytest.mark.slow

LOADS = """
import ctypes
assert "Driver License" in open("/opt/forward-driver/licenses/LICENSE").readline()
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value)
"""


@pytest.fixture
def aided(workspace, built_workspace):
    """The made-up torch is for CUDA 12, which never needs one, so its lock is given the driver."""
    lock = read_lock(built_workspace / "matrix.lock")
    image, package = lock.images[TORCH_ID], forward_packages()["590.48.01"]
    stack = replace(image.stack, forward_driver=ForwardDriver(package.version, ("470",)))
    image = replace(image, stack=stack, forward_driver=(package.file,))
    (workspace / "matrix.lock").write_text(format_lock(replace(lock, images={TORCH_ID: image})))
    return workspace


def assert_only_on_request(workspace, *flags, env=None):
    command = ["--", "python", "-c", LOADS]
    on = ["-e", "IMAGEBUILD_FORWARD_DRIVER=yes"]
    assert workspace.run("run", TORCH_ID, *flags, *on, *command, env=env).stdout == "13010\n"
    unaided = workspace.run("run", TORCH_ID, *flags, *command, env=env, status=1)
    assert "libcuda.so.1: cannot open" in unaided.stderr


def test_an_assembled_image_has_it_in_an_engine_and_in_apptainer(aided):
    assert aided.build()[TORCH_ID]["status"] == "built"
    assert_only_on_request(aided)
    assert "too old for this CUDA" in aided.run("why", "cuda-compat-impl").stdout

    env = {"PATH": f"{os.environ['PATH']}:{conda_program('apptainer')}/bin"}
    aided.run("export", TORCH_ID, "--format=sif", env=env)
    assert_only_on_request(aided, "--engine=apptainer", env=env | {"APPTAINER_NO_PRIVS": "1"})


def test_the_dockerfile_gives_the_same(aided):
    assert aided.build("--no-splice")[TORCH_ID]["status"] == "built"
    assert_only_on_request(aided)
