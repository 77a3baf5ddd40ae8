"""Images that imagebuild did not make."""

import zipfile
from pathlib import Path

import pytest

from imagebuild.model.report import Status, Tier
from tests.support.backends import verify_image
from tests.support.engines import running_engine
from tests.support.fake_driver import write_driver
from tests.support.fake_torch import NEWER, write_stack
from tests.support.hosts import with_gpu_hook
from tests.support.sabotage import altered, by_name, failures
from tests.support.tools import conda_program

pytestmark = pytest.mark.extended

HOME = "/root/conda"
ENV = {"PATH": f"/bin:{HOME}/bin"}


@pytest.fixture
def files(tmp_path):
    """Python 3.7 in root's home, with the made-up torch, and its libraries in the system's."""
    python = conda_program("python=3.7")
    folders = "__pycache__ collections ctypes email encodings importlib json lib-dynload urllib"
    wanted = ["bin/python3.7", "lib/libffi.so*", "lib/libz.so*", "lib/python3.7/*.py"]
    wanted += [f"lib/python3.7/{folder}" for folder in folders.split()]
    (tmp_path / "private").mkdir(mode=0o700)
    files = {"/root": tmp_path / "private"} | {
        f"{HOME}/{path.relative_to(python)}": path
        for pattern in wanted
        for path in python.glob(pattern)
    }
    files[f"{HOME}/bin/python"] = files.pop(f"{HOME}/bin/python3.7")
    for wheel in write_stack(tmp_path, pythons=["3.7"])[len(NEWER) :]:
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                if name.startswith("torch"):
                    files[f"{HOME}/lib/python3.7/site-packages/{name}"] = archive.read(name)
                elif ".so" in name:
                    files[f"/usr/lib/{Path(name).name}"] = archive.read(name)
    return files


def test_an_image_that_promises_nothing_is_judged_fairly(engine, base_image, files):
    with altered(engine, base_image, files=files, env=ENV) as image:
        report = verify_image(engine, image, gpus=["A100"])

    checks = by_name(report.checks)
    assert (report.passed, failures(report.checks)) == (True, {})
    assert checks["python"].detail.startswith("3.7.")
    assert checks["nccl"].detail == "2.27.3 from /usr/lib/libnccl.so.2"
    assert {checks[name].status for name in ("any-user", "torch.compile")} == {Status.SKIPPED}


def test_falling_back_to_the_cpu_fails_the_gpu_tier(engine, base_image, files, tmp_path):
    """The engine's GPU hook and the driver are stand-ins."""
    files["/usr/lib/libcuda.so.1"] = write_driver(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", with_gpu_hook(tmp_path / "hook")["PATH"])
        with running_engine("20") as running:
            patch.undo()
            with_gpu = running.connect()
            list(with_gpu.api.load_image(engine.api.get_image(base_image)))
            with altered(with_gpu, base_image, files=files, env=ENV) as image:
                report = verify_image(with_gpu, image)

    assert (report.passed, report.tiers_passed) == (False, (Tier.STATIC,))
    assert "fell back to the CPU" in by_name(report.checks)["gpu-matmul"].detail


def test_an_image_without_python_fails_and_says_so(engine, base_image):
    report = verify_image(engine, base_image)
    assert not report.passed
    assert "no python3 or python" in report.checks[0].detail
