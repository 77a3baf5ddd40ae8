"""`imagebuild.container`, for testcontainers."""

import pytest
from testcontainers.core.config import testcontainers_config

import imagebuild
from tests.support.hosts import V100, with_nvidia_smi
from tests.support.small_image import read_report

testcontainers_config.ryuk_disabled = True  # its image would have to be pulled


@pytest.fixture
def report(gpu_engine, monkeypatch, tmp_path):
    for name, value in (gpu_engine | with_nvidia_smi(tmp_path / "bin", V100)).items():
        monkeypatch.setenv(name, value)

    def of(container):
        with container.with_command("sh") as running:
            return read_report(running.exec(["report"]).output.decode())

    return of


def test_it_has_the_images_needs_and_keeps_them_beside_the_callers_own(
    report, gpu_image, memlock_kib, capfd
):
    container = imagebuild.container(gpu_image)
    assert capfd.readouterr() == ("", "")
    found = report(container.with_kwargs(user="4321").with_env("TEXT", "mine"))
    assert (found["shm_kib"], found["stack_kib"]) == (str(1024**2), str(32 * 1024))
    assert (found["memlock_kib"], found["gpus"]) == (memlock_kib, "all")
    assert (found["uid"], found["TEXT"], found["IMAGEBUILD_LAUNCHED"]) == ("4321", "mine", "1")


def test_its_needs_can_be_overridden(report, gpu_image):
    needs = imagebuild.NeedOverrides(shm_size="2g", gpus="none")
    found = report(imagebuild.container(gpu_image, needs))
    assert (found["shm_kib"], found["gpus"]) == (str(2 * 1024**2), "")
    assert found["NVIDIA_VISIBLE_DEVICES"] == "void"
