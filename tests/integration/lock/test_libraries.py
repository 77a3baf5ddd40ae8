import pytest

from imagebuild.compat.cuda import toolkit
from imagebuild.model.errors import FailedError
from imagebuild.probe.nvidia import library_of
from tests.support.wheels import make_wheel
from tests.support.workspace import TORCH_ID

LINUX = "cp312-cp312-linux_x86_64"


def libraries(image):
    return {file for file in image.wheels if library_of(file.name)}


def test_explicit_versions_replace_the_frameworks_pins(project):
    image = project.write({"cudnn": "9.12", "nccl": "2.28"}).image()
    assert (image.stack.cudnn, image.stack.nccl) == ("9.12.0.46", "2.28.9")
    assert image.overrides == ("nvidia-cudnn-cu12", "nvidia-nccl-cu12")
    assert project.versions(image)["nvidia-cudnn-cu12"] == "9.12.0.46"


def test_a_version_within_the_declared_range_is_no_override(project):
    axes = {"framework": "onnxruntime==1.23.2", "cudnn": "9.12", "nccl": "2.27"}
    image = project.write(axes).image()
    assert (image.stack.cudnn, image.stack.nccl, image.overrides) == ("9.12.0.46", None, ())
    assert project.versions(image)["nvidia-nccl-cu12"] == "2.27.3"  # for other programs


def test_the_cuda_axis_sets_the_release_and_frameworks_share_it(project):
    frameworks = ["onnxruntime==1.23.2", "torch==2.8.0"]
    older = {"framework": "tensorflow==2.20.0", "cuda": "12.6", "python": "3.12"}
    images = project.write({"framework": frameworks}, include=[older]).lock().images
    assert libraries(images["onnxruntime1.23.2-cuda12.8-py3.12"]) < libraries(images[TORCH_ID])
    tensorflow, release = images["tensorflow2.20.0-cuda12.6-py3.12"], toolkit("12.6")
    assert (tensorflow.stack.cuda, tensorflow.overrides) == (release.release, ())
    for name in ("nvidia-cublas-cu12", "nvidia-cuda-runtime-cu12"):
        assert project.versions(tensorflow)[name] == release.wheels[name]


def test_auto_takes_a_cudnn_that_the_target_gpus_can_use(project):
    axes = {"framework": "onnxruntime==1.23.2"}
    assert project.write(axes).image().stack.cudnn == "9.13.0.50"
    assert project.write(axes, targets={"gpus": ["V100"]}).image().stack.cudnn == "9.10.2.21"


def test_a_vendors_index_serves_the_framework_and_its_companions_alone(project, vendor):
    pins = project.torch_pins("12.6")
    make_wheel(vendor.folder, "torch", "2.8.0+cu126", requires=pins, tag=LINUX)
    make_wheel(vendor.folder, "torchvision", "0.23.0+cu126", requires=["torch==2.8.0"], tag=LINUX)
    make_wheel(vendor.folder, "numpy", "9.0")
    project.publish("torchvision", "0.23.1", "torch==2.8.0")
    project.publish("timm", "1.0", "torchvision")
    image = project.write({"cuda": "12.6"}, packages={"pip": ["timm"]}).image()
    assert {(file.name, file.version) for file in image.wheels if file.source != "pypi"} == {
        ("torch", "2.8.0+cu126"),
        ("torchvision", "0.23.0+cu126"),
    }
    torch = next(file for file in image.wheels if file.name == "torch")
    assert torch.size == (vendor.folder / torch.filename).stat().st_size

    make_wheel(vendor.folder, "torchvision", "0.23.2+cu126", requires=["torch==2.8.0"], tag=LINUX)
    project.write({"cuda": "12.6"}, packages={"pip": ["timm", "torchvision"]})
    assert project.versions()["torchvision"] == "0.23.0+cu126"


def test_the_default_index_never_stands_in_for_a_vendors(project, vendor):
    project.publish("torch", "2.8.0+cu126", *project.torch_pins("12.6"))
    with pytest.raises(FailedError) as caught:
        project.write({"cuda": "12.6"}).lock()
    assert caught.value.findings[0].cause == "no-source"


def test_a_mirror_that_slips_in_the_cpu_build_is_caught(project):
    project.publish("torch", "2.8.0+cpu")
    with pytest.raises(FailedError) as caught:
        project.lock()
    assert caught.value.findings[0].cause == "cpu-build"


@pytest.mark.parametrize("ranges", [True, False])
def test_a_variant_that_only_the_contents_show_is_checked(project, vendor, ranges):
    def publish(cuda):
        files = {"paddle/version/__init__.py": f"cuda_version = '{cuda}'"}
        pins = project.torch_pins("12.6")
        make_wheel(vendor.folder, "paddlepaddle-gpu", "3.0.0", files, pins, LINUX)

    vendor.ranges = ranges
    publish("11.8")
    with pytest.raises(FailedError) as caught:
        project.write({"framework": "paddle==3.0.0", "cuda": "12.6"}).lock()
    assert "which is for CUDA 11.8" in caught.value.findings[0].message
    publish("12.6")
    assert project.image().stack.variant == "12.6"


def test_a_release_newer_than_the_data_is_judged_from_its_wheels(project, vendor):
    tag = "cp312-cp312-manylinux_2_28_x86_64"
    project.publish("torch", "2.99.0", *project.torch_pins(), tag=tag)
    make_wheel(vendor.folder, "torch", "2.99.0+cu126", None, project.torch_pins("12.6"), tag)
    axes = {"framework": "torch==2.99.0", "cuda": ["12.6", "12.8"], "python": ["3.11", "3.12"]}
    lock = project.write(axes).lock()
    assert [image.stack.variant for image in lock.images.values()] == ["12.6", "12.8"]
    assert lock.dropped["torch2.99.0-cuda12.8-py3.11"][0].cause == "python-unsupported"

    with pytest.raises(FailedError) as caught:
        project.write({"framework": "torch==2.99.0", "python": "3.11"}).lock()
    assert caught.value.findings[0].cause == "python-unsupported"


def test_a_cuda_newer_than_the_data_is_read_from_nvidias_own_list(project):
    for name in ("cublas", "cuda-runtime"):
        for version in ("13.0.1", "13.77.1", "13.78.1"):
            project.publish(f"nvidia-{name}", version)
    wheels = [f"nvidia-{name}==13.77.1.*; extra == 'all'" for name in ("cublas", "cuda-runtime")]
    project.publish("cuda-toolkit", "13.77.2", *wheels)
    project.publish("nvidia-cudnn-cu13", "9.24.0.43")
    needs = ["nvidia-cublas>=13", "nvidia-cuda-runtime>=13.0", "nvidia-cudnn-cu13>=9.24"]
    tag = "cp312-cp312-manylinux_2_28_x86_64"
    project.publish("jax-cuda13-plugin", "0.99.0", *needs, tag=tag)
    for name in ("jax", "jaxlib", "jax-cuda13-pjrt", "nvidia-cuda-nvrtc"):
        project.publish(name, "0.99.0")
    project.publish("nvidia-nccl-cu13", "2.30.7")
    image = project.write({"framework": "jax==0.99.0", "cuda": "13.77"}).image()
    assert (image.stack.cuda, project.versions(image)["nvidia-cublas"]) == ("13.77.2", "13.77.1")


def test_a_vendors_build_keeps_the_patch_release_that_it_pins(project, vendor):
    for name, version in toolkit("12.6.0").wheels.items():
        project.publish(name, version)
    make_wheel(vendor.folder, "torch", "2.8.0+cu126", None, project.torch_pins("12.6.0"), LINUX)
    image = project.write({"cuda": "12.6"}).image()
    assert (image.stack.cuda, image.overrides) == ("12.6.0", ())

    make_wheel(vendor.folder, "torch", "2.8.0+cu129", None, project.torch_pins("12.6.0"), LINUX)
    with pytest.raises(FailedError) as caught:
        project.write({"cuda": "12.9"}).lock()
    assert "which asks for CUDA 12.6" in caught.value.findings[0].message


def test_what_a_framework_needs_and_does_not_declare_is_locked(project):
    wheels = {**toolkit("12.1").wheels, "nvidia-cudnn-cu12": "9.1.0.70"}
    wheels["nvidia-nccl-cu12"] = "2.20.5"
    for name, version in wheels.items():
        project.publish(name, version)
    project.publish("torch", "2.4.1", *(f"{name}=={version}" for name, version in wheels.items()))
    assert "setuptools" not in project.versions()
    project.write({"framework": "torch==2.4.1", "cuda": "12.1"})
    assert project.versions()["setuptools"] == "80.0"


def test_an_image_with_nvcc_gets_ninja_and_the_profilers_header(project):
    versions = project.versions(project.write({"framework": "onnxruntime==1.23.2"}).image())
    assert not {"ninja", "nvidia-cuda-profiler-api-cu12"} & versions.keys()
    image = project.write({"framework": "onnxruntime==1.23.2"}, addons=["devel"]).image()
    versions = project.versions(image)
    assert (versions["ninja"], versions["nvidia-cuda-profiler-api-cu12"]) == ("1.11", "12.8.90")
