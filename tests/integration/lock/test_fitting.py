"""Wheels are judged by their binaries. Each here declares nothing about what it was made for."""

from functools import partial

import pytest

from imagebuild.matrix.plan import load_plan
from imagebuild.model.errors import FailedError
from imagebuild.render.recipes import recipes_for
from tests.support.extensions import NUMPY_1, TAG, extension_wheel, library

OLD, NEW = "_ZN3c103oldEv", "_ZN3c103newEv"
FAULTS = {
    "cuda-mismatch": {"links": ["libcudart.so.13"]},
    "package-conflict": {"uses": [NEW]},
    "gpu-arch-unsupported": {"sass": ["90"]},
}
SOUND = {"links": ["libcudart.so.12"], "uses": [OLD], "sass": ["80", "90"]}


@pytest.fixture
def publish(project):
    for path in project.index.folder.glob("torch-*"):
        path.unlink()
    files = {"torch/lib/libc10.so": library("libc10.so", defines=[OLD])}
    project.publish("torch", "2.8.0", *project.torch_pins(), files=files, tag=TAG)
    runtime = {"nvidia/cuda_runtime/lib/libcudart.so.12": library("libcudart.so.12")}
    project.publish("nvidia-cuda-runtime-cu12", "12.8.90", files=runtime)
    return partial(extension_wheel, project.index.folder)


def wanting(project, *pip, **settings):
    return project.write(packages={"pip": list(pip)}, targets={"gpus": ["A100"]}, **settings)


def refusal(project):
    with pytest.raises(FailedError) as caught:
        project.lock()
    (finding,) = caught.value.findings
    return finding


@pytest.mark.parametrize("cause", FAULTS)
def test_a_pin_is_refused_with_the_release_that_no_pin_falls_back_to(project, publish, cause):
    publish("ops", "1.0", **SOUND)
    publish("ops", "2.0", **SOUND)
    publish("ops", "3.0", **SOUND | FAULTS[cause])
    finding = refusal(wanting(project, "ops==3.0"))
    assert (finding.cause, "ops 3.0" in finding.message) == (cause, True)
    assert finding.remedy.startswith("ops==2.0 fits")
    assert wanting(project, "ops").versions()["ops"] == "2.0"
    assert wanting(project, "ops==3.0", verify={"excuse": ["ops"]}).versions()["ops"] == "3.0"


def test_the_search_goes_back_as_far_as_it_takes(project, publish):
    publish("ops", "1.0", **SOUND)
    for minor in range(1, 15):
        publish("ops", f"1.{minor}", **SOUND | FAULTS["package-conflict"])
    assert wanting(project, "ops").versions()["ops"] == "1.0"


def test_a_companion_that_names_no_framework_gets_its_release_for_this_one(project):
    for version in ("0.5", "0.7.0", "0.9.1"):
        project.publish("torchcodec", version)
    assert wanting(project, "torchcodec").versions()["torchcodec"] == "0.7.0"


def test_a_dependency_without_code_for_a_target_is_named_with_its_origin(project, publish):
    publish("attention", "1.0", sass=["90"])
    project.publish("server", "1.0", "attention==1.0", "torch==2.8.0")
    finding = refusal(wanting(project, "server"))
    assert finding.cause == "gpu-arch-unsupported"
    assert "attention 1.0 has no code for the A100" in finding.message
    assert "through server" in finding.message


def test_an_extension_for_numpy_1_gets_numpy_1(project, publish):
    project.publish("numpy", "1.26.4")
    publish("vision", "1.0", "numpy", source=NUMPY_1)
    assert wanting(project, "vision").versions()["numpy"] == "1.26.4"
    assert refusal(wanting(project, "vision", "numpy>=2")).cause == "numpy-abi"


def test_alternatives_for_other_cudas_are_no_fault(project, publish):
    files = {
        f"bits/libbits_cuda{major}.so": library(links=[f"libcudart.so.{major}"])
        for major in (11, 12, 13)
    }
    publish("bits", "1.0", files=files)
    assert wanting(project, "bits==1.0").image().system_libraries == ()


def test_a_system_library_comes_by_itself_and_the_dockerfile_says_why(project, publish):
    publish("vision", "1.0", links=["libGL.so.1", "libc.so.6", "libcuda.so.1"])
    lock = wanting(project, "vision").lock()
    (image,) = lock.images.values()
    assert [(each.package, each.needed_by) for each in image.system_libraries] == [
        ("libgl1", "vision")
    ]
    (recipe,) = recipes_for(load_plan(project.workspace / "matrix.yaml"), lock)
    dockerfile = recipe.context["Dockerfile"].data.decode()
    assert "install-apt.sh libgl1" in dockerfile
    assert [line for line in dockerfile.split("\n") if "libGL.so.1" in line and "vision" in line]


def test_of_two_wheels_with_the_same_files_one_is_kept(project):
    for name in ("opencv", "opencv-headless"):
        project.publish(name, "1.0", files={"cv2/__init__.py": f"# {name}"})
    project.publish("augment", "1.0", "opencv-headless")
    image = wanting(project, "opencv", "augment").image()
    assert image.left_out == (("opencv-headless", "opencv"),)
    assert "opencv-headless" not in project.versions(image)
    assert [line for line in project.said if "write the same files" in line]


def test_the_gpu_build_satisfies_a_need_for_its_cpu_twin(project):
    for name in ("onnxruntime", "onnxruntime-gpu"):
        project.publish(name, "1.23.2", files={"onnxruntime/__init__.py": "#"})
    project.publish("speech", "1.0", "onnxruntime>=1.14")
    project.write({"framework": "onnxruntime==1.23.2"}, packages={"pip": ["speech"]})
    assert project.image().left_out == (("onnxruntime", "onnxruntime-gpu"),)


def test_a_second_lock_downloads_no_wheel(project, publish, tmp_path, monkeypatch):
    project.lock()  # for Python, whose list of packages is in the usual cache
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    wheel = publish("ops", "1.0", **SOUND)
    wanting(project, "ops").lock()
    assert None in project.index.downloads(wheel.name)
    project.lock_file.unlink()
    project.index.requests.clear()
    project.lock()
    assert None not in project.index.downloads(wheel.name)  # uv asks for ranges of it


def test_no_framework_is_cuda_and_python_alone(project):
    image = project.write({"framework": "none"}).image()
    assert image.id == "cuda12.8-py3.12"
    assert {"nvidia-cudnn-cu12", "nvidia-nccl-cu12"} <= project.versions(image).keys()
    assert "torch" not in project.versions(image)


@pytest.mark.parametrize("line", ["torch==2.*", "torch==2.8.0; sys_platform == 'darwin'"])
def test_a_wheel_that_only_seems_to_pin_the_framework_has_its_symbols_checked(
    project, publish, line
):
    publish("ops", "1.0", line, **SOUND | FAULTS["package-conflict"])
    assert refusal(wanting(project, "ops==1.0")).cause == "package-conflict"
