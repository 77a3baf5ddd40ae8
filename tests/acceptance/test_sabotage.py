"""Each fault once on a real framework, made with real wheels where one has the fault."""

import subprocess

import pytest
from uv import find_uv_bin

from imagebuild.model.layout import NVIDIA_TARGET, site_packages
from imagebuild.site.network import child_environment
from imagebuild.site.settings import load_site
from tests.support.backends import verify_image
from tests.support.sabotage import altered, by_name, causes, failures, library_for_a_newer_glibc

TORCH = {"framework": "torch==2.8.0", "cuda": "12.8", "python": "3.12"}
OLD_TORCH = {"framework": "torch==1.13.1", "cuda": "11.7", "python": "3.10"}
ONNX_RUNTIME = {"framework": "onnxruntime==1.23.2", "cuda": "12.8", "python": "3.11"}
PADDLE = {"framework": "paddle==2.6.2", "cuda": "11.8", "python": "3.10"}


@pytest.fixture
def checks_after(engine, real_image):
    def verify(cell, **changes):
        with altered(engine, real_image(**cell), **changes) as image:
            return verify_image(engine, image).checks

    return verify


@pytest.fixture
def unpacked(tmp_path):
    def unpack(requirement, cell):
        options = ["--no-deps", "--no-cache", "--python-version", cell["python"]]
        command = [find_uv_bin(), "pip", "install", *options, "--target", tmp_path, requirement]
        subprocess.run(command, env=child_environment(load_site()), check=True)
        return tmp_path

    return unpack


def test_cudnn_deleted(checks_after):
    checks = checks_after(TORCH, remove=[f"{NVIDIA_TARGET}/nvidia/cudnn"])
    assert causes(checks) == {"cudnn-mismatch"}


def test_cudnn_deleted_where_the_framework_would_go_on_with_the_cpu(checks_after):
    checks = checks_after(ONNX_RUNTIME, remove=[f"{NVIDIA_TARGET}/nvidia/cudnn"])
    assert by_name(checks)["computation"].status == "passed"
    assert causes(checks) == {"cudnn-mismatch"}


def test_cudnn_of_another_major_first_on_the_path(checks_after, unpacked):
    cudnn = unpacked("nvidia-cudnn-cu11==9.1.0.70", PADDLE) / "nvidia/cudnn/lib"
    files = {
        "/new/libcudnn.so": cudnn / "libcudnn.so.9",
        "/new/libcudnn_graph.so.9": cudnn / "libcudnn_graph.so.9",
    }
    checks = checks_after(PADDLE, files=files, env={"LD_LIBRARY_PATH": "/new"})
    assert failures(checks) == {"cudnn": {"cudnn-mismatch", "native-library-path"}}
    assert "9.1.0 from /new/libcudnn.so" in by_name(checks)["cudnn"].detail


def test_an_older_nccl_swapped_in(checks_after, unpacked):
    path = "nvidia/nccl/lib/libnccl.so.2"
    old = unpacked("nvidia-nccl-cu12==2.26.2", TORCH) / path
    checks = checks_after(TORCH, files={f"{NVIDIA_TARGET}/{path}": old})
    assert causes(checks) == {"nccl-mismatch"}
    assert "2.26.2" in by_name(checks)["nccl"].detail


def test_the_cpu_wheel_in_place_of_the_gpu_one(checks_after, unpacked):
    """As pip leaves it: the CPU wheel's files are written over the GPU wheel's."""
    cpu = unpacked("onnxruntime==1.23.2", ONNX_RUNTIME)
    files = {f"{site_packages('3.11')}/{path.name}": path for path in cpu.glob("onnxruntime*")}
    assert "cpu-build" in failures(checks_after(ONNX_RUNTIME, files=files))["cuda-build"]


def test_numpy_2_under_a_numpy_1_build(checks_after, unpacked):
    """As pip leaves it. The old record would list libraries that are gone."""
    site = site_packages("3.10")
    files = {f"{site}/{p.name}": p for p in unpacked("numpy==2.2.6", OLD_TORCH).glob("numpy*")}
    old = [f"{site}/{name}" for name in ("numpy", "numpy.libs", "numpy-1.26.4.dist-info")]
    assert causes(checks_after(OLD_TORCH, remove=old, files=files)) == {"numpy-abi"}


def test_a_library_that_needs_a_newer_glibc(checks_after, tmp_path):
    path = f"{site_packages('3.12')}/torch/lib/libfuture.so"
    checks = checks_after(TORCH, files={path: library_for_a_newer_glibc(tmp_path)})
    assert causes(checks) == {"glibc-too-old"}


def installed(folder):
    return {f"{site_packages('3.12')}/{p.name}": p for p in folder.iterdir() if p.is_dir()}


def errors(checks):
    return {(f.cause.value, f.message) for check in checks for f in check.findings if f.is_error}


@pytest.mark.parametrize(
    ("requirement", "cause"),
    [
        ("torchvision==0.21.0", "package-conflict"),  # made for another torch
        ("torchaudio==2.11.0", "cuda-mismatch"),
    ],
)
def test_a_wheel_for_another_stack_is_named(checks_after, unpacked, requirement, cause):
    checks = checks_after(TORCH, files=installed(unpacked(requirement, TORCH)))
    name = requirement.partition("=")[0]
    assert (cause, True) in {(c, name in message) for c, message in errors(checks)}
    assert by_name(checks)["package-libraries"].status == "failed"


def test_a_packages_deleted_library_is_named(checks_after, unpacked):
    folder = unpacked("pillow==11.3.0", TORCH)
    next(folder.glob("pillow.libs/libjpeg*")).unlink()
    found = errors(checks_after(TORCH, files=installed(folder)))
    assert any("pillow" in message and "libjpeg" in message for _, message in found)


def test_a_package_with_no_code_for_a_target_is_named(engine, real_image, unpacked):
    files = installed(unpacked("xformers==0.0.32.post1", TORCH))
    with altered(engine, real_image(**TORCH), files=files) as image:
        assert not errors(verify_image(engine, image, gpus=["A100"]).checks)
        ((cause, message),) = errors(verify_image(engine, image, gpus=["V100"]).checks)
    assert (cause, "xformers" in message) == ("gpu-arch-unsupported", True)
