import pytest
from packaging.requirements import Requirement

from imagebuild.compat.builds import choose_build, releases
from imagebuild.frameworks import FRAMEWORKS, index_address
from imagebuild.model.origins import VENDORS


def requirements(name, version, cuda):
    return set(FRAMEWORKS[name].requirements(choose_build(releases(name)[version], cuda)))


@pytest.mark.parametrize(
    ("name", "version", "cuda", "expected"),
    [
        ("torch", "1.13.1", "11.7", ["torch==1.13.1", "numpy<2", "setuptools<70"]),
        ("torch", "2.4.1", "12.1", ["torch==2.4.1", "setuptools"]),
        ("torch", "2.4.1", "12.4", ["torch==2.4.1+cu124", "setuptools"]),
        ("torch", "2.9.1", "12.8", ["torch==2.9.1", "setuptools"]),
        ("paddle", "3.2.0", "12.9", ["setuptools"]),
        ("torch", "2.8.0", "12.6", ["torch==2.8.0+cu126", "numpy"]),
        ("tensorflow", "2.13.1", "11.8", ["nvidia-cublas-cu11", "nvidia-cudnn-cu11>=8.6,<9"]),
        ("jax", "0.4.25", "11.8", ["jax-cuda11-plugin==0.4.25", "nvidia-cudnn-cu11>=8.8,<9"]),
        ("jax", "0.5.2", "12.3", ["jax==0.5.2", "jaxlib==0.5.1", "jax-cuda12-pjrt==0.5.1"]),
        (
            "paddle",
            "2.6.1",
            "12.0",
            ["paddlepaddle-gpu==2.6.1.post120", "nvidia-nccl-cu12>=2.7,<3"],
        ),
        ("onnxruntime", "1.31.1", "13.0", ["nvidia-cublas", "nvidia-cuda-runtime~=13.0"]),
    ],
)
def test_what_a_build_needs_is_asked_for(name, version, cuda, expected):
    assert set(expected) <= requirements(name, version, cuda)


@pytest.mark.parametrize(("name", "version"), [("tensorflow", "2.15.0"), ("onnxruntime", "1.23.2")])
def test_no_nccl_is_installed_that_would_not_be_used(name, version):
    assert not any("nccl" in text or "[" in text for text in requirements(name, version, "12.2"))


def test_a_library_is_asked_for_by_its_real_name_whatever_the_metadata_says():
    asked = requirements("onnxruntime", "1.27.0", "13.0")
    assert "nvidia-cuda-nvrtc~=13.0" in asked
    assert [text for text in asked if "-cu13" in text and "cudnn" not in text] == []


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_every_requirement_is_well_formed(name):
    builds = (build for release in releases(name).values() for build in release)
    texts = {text for build in builds for text in FRAMEWORKS[name].requirements(build)}
    main = FRAMEWORKS[name].project or "nvidia-cublas-cu12"
    assert main in {Requirement(text).name for text in texts}


def test_vendors_indexes():
    assert {framework.vendor for framework in FRAMEWORKS.values()} - {""} == set(VENDORS)
    assert index_address("pytorch-cu126") == "https://download.pytorch.org/whl/cu126"
    assert index_address("onnxruntime-cu12").endswith("/onnxruntime-cuda-12/pypi/simple/")
    with pytest.raises(KeyError):
        index_address("pypi")
