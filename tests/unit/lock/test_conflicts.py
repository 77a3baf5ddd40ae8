import pytest

from imagebuild.lock.packages import duplicate_stacks, replacements
from imagebuild.model.locked import LockedFile

FIXED = {"torch": "2.8.0+cu126", "nvidia-cudnn-cu12": "9.10.2.21"}


def found(cuda, *names):
    resolution = {name: LockedFile(name, "1", "", "", 0) for name in names}
    return [(name, each.cause) for name, each in duplicate_stacks(resolution, cuda)]


@pytest.mark.parametrize(
    ("original", "twin"),
    [
        ("onnxruntime-gpu", "onnxruntime"),
        ("paddlepaddle-gpu", "paddlepaddle"),
        ("tensorflow", "tensorflow-cpu"),
    ],
)
def test_a_twin_conflicts_only_beside_the_gpu_build(original, twin):
    assert found("12.8", original, twin) == [(twin, "cpu-build")]
    assert found("12.8", "torch", twin) == []


@pytest.mark.parametrize(
    ("cuda", "name"),
    [
        ("12.8", "nvidia-cublas"),
        ("12.8", "nvidia-nccl-cu13"),
        ("13.0", "nvidia-cublas-cu12"),
        ("12.8", "cupy-cuda11x"),
        ("12.8", "jax-cuda13-plugin"),
    ],
)
def test_another_cuda_major_is_noticed(cuda, name):
    assert found(cuda, name) == [(name, "cuda-mismatch")]


def test_harmless_neighbours_pass():
    assert not found("12.8", "nvidia-ml-py", "cupy-cuda12x", "cuda-bindings", "spconv-cu120")
    assert not found("13.0", "nvidia-cublas", "onnxruntime-gpu", "onnxruntime-extensions")


def test_a_requirement_may_agree_with_the_axes_but_not_replace_them():
    assert not list(replacements(["Torch==2.8.0", "nvidia_cudnn_cu12>=9", "six"], ["apex"], FIXED))
    conflicts = list(replacements(["nvidia_cudnn_cu12==9.12.*"], ["torch"], FIXED))
    assert conflicts[0].message.startswith("torch, compiled from source, would replace")
    assert conflicts[1].message.endswith("the image's nvidia-cudnn-cu12 9.10.2.21.")
    assert len(conflicts) == 2
    assert "`cudnn` axis" in conflicts[1].remedy
