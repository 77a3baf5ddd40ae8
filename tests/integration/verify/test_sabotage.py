"""Each fault is one thin layer on a sound image of the made-up torch."""

import pytest

from imagebuild.model.layout import NVIDIA_TARGET, site_packages
from tests.support.backends import verify_image
from tests.support.fake_torch import library_path, version_file, write_nvidia_library
from tests.support.sabotage import altered, by_name, causes, failures, library_for_a_newer_glibc

TORCH = f"{site_packages('3.12')}/torch"


@pytest.fixture(params=["docker", "bubblewrap"])
def checks_after(request, engine, built_image):
    in_store = request.param == "bubblewrap"

    def verify(**changes):
        with altered(engine, built_image, in_store=in_store, **changes) as image:
            report = verify_image(None if in_store else engine, image)
        assert report.sandbox == request.param
        return report.checks

    return verify


def test_cudnn_deleted(checks_after):
    checks = checks_after(remove=[f"{NVIDIA_TARGET}/nvidia/cudnn"])
    assert causes(checks) == {"cudnn-mismatch"}


def test_cudnn_of_another_major_first_on_the_path(checks_after, tmp_path):
    old = write_nvidia_library(tmp_path / "libcudnn.so.9", "cudnn", "8.9.6")
    checks = checks_after(files={"/old/libcudnn.so.9": old}, env={"LD_LIBRARY_PATH": "/old"})
    assert failures(checks) == {"cudnn": {"cudnn-mismatch", "native-library-path"}}
    assert "8.9.6 from /old/libcudnn.so.9" in by_name(checks)["cudnn"].detail


def test_an_older_nccl_swapped_in(checks_after, tmp_path):
    old = write_nvidia_library(tmp_path / "libnccl.so.2", "nccl", "2.26.2")
    checks = checks_after(files={f"{NVIDIA_TARGET}/{library_path('nccl')}": old})
    assert causes(checks) == {"nccl-mismatch"}
    assert "2.26.2" in by_name(checks)["nccl"].detail


def test_the_cpu_wheel_in_place_of_the_gpu_one(checks_after):
    checks = checks_after(files={f"{TORCH}/version.py": version_file(cuda=None)})
    assert causes(checks) == {"cpu-build"}


def test_numpy_2_under_a_numpy_1_build(checks_after):
    checks = checks_after(files={f"{TORCH}/version.py": version_file(numpy=1)})
    assert causes(checks) == {"numpy-abi"}


def test_a_library_that_needs_a_newer_glibc(checks_after, tmp_path):
    checks = checks_after(files={f"{TORCH}/lib/libfuture.so": library_for_a_newer_glibc(tmp_path)})
    assert causes(checks) == {"glibc-too-old"}
