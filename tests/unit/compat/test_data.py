"""The data files are whole, and agree with what was measured by other means."""

import pytest

from imagebuild.compat.builds import releases
from imagebuild.compat.cuda import (
    cuda_pins,
    cuda_release,
    library_releases,
    toolkit,
    toolkits,
)
from imagebuild.compat.datafiles import DATA_FOLDER, FORMAT, load_data
from imagebuild.frameworks import FRAMEWORKS, index_address
from imagebuild.model.stack import Platform
from imagebuild.model.versions import starts_with
from imagebuild.probe.nvidia import library_of


def builds(framework):
    return [build for release in releases(framework).values() for build in release]


def rows(value):
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict) and isinstance(value, list):
            yield item
        elif isinstance(item, dict | list):
            yield from rows(item)


@pytest.mark.parametrize("name", sorted(path.name for path in DATA_FOLDER.iterdir()))
def test_every_row_has_its_source_or_is_unconfirmed(name):
    data = load_data(name)
    assert data["format"] == FORMAT
    for row in [data] if name.endswith(".json") else rows(data):
        assert row.get("source") or row["unconfirmed"]
    if "sources" in data:
        named = {key for row in rows(data) for key in row.get("source", "").split()}
        assert named == set(data["sources"])


@pytest.mark.parametrize("name", sorted(FRAMEWORKS.keys() - {"none"}))
def test_every_build_is_complete(name):
    assert starts_with(next(iter(releases(name))), FRAMEWORKS[name].oldest)
    for build in builds(name):
        assert cuda_release(build.cuda), build
        if build.source == "pypi":
            assert build.gpu_code, build
        else:
            assert index_address(build.source).startswith("https://")
        if build.cudnn.pinned:
            assert build.cudnn.pinned in library_releases("cudnn", build.cuda, build.platform)


def test_every_toolkit_has_its_driver():
    assert all(map(cuda_release, toolkits(Platform.AMD64)))


@pytest.mark.parametrize(
    ("framework", "cuda", "sass", "ptx"),
    [
        ("torch 2.8.0", "12.8", "70 75 80 86 90 100 120", ""),
        ("torch 2.14.1", "13.0", "75 80 86 90 100 120", ""),
        ("torch 1.13.1", "11.7", "37 50 60 70 75 80 86", ""),
        ("tf 2.20.0", "12.5", "60 70 80 89 90", "90"),
        ("jax 0.7.2", "12.9", "50 60 70 80 90 100 120", "120"),
        ("onnxruntime 1.23.2", "12.2", "60 70 75 80 86 90a", "90"),
        ("onnxruntime 1.31.1", "13.0", "75 80 86 89 90a 120a", ""),
        ("paddle 2.6.2", "11.8", "61 70 75 80 86", ""),
    ],
)
def test_architectures_equal_what_other_readers_list(judged, framework, cuda, sass, ptx):
    code = judged(framework, cuda).build.gpu_code
    assert (" ".join(code.sass), " ".join(code.ptx)) == (sass, ptx)


def pins(judgement):
    return cuda_pins(judgement.cell, judgement.build)


def test_frameworks_on_one_minor_share_its_wheels(judged):
    torch = pins(judged("torch 2.8.0", "12.8"))
    assert torch == pins(judged("onnxruntime 1.23.2", "12.8")) == toolkit("12.8.1").wheels


def test_a_build_keeps_its_own_pins(judged):
    assert pins(judged("tf 2.18.0", "12.5"))["nvidia-cublas-cu12"] == "12.5.3.2"
    assert pins(judged("torch 2.11.0", "13.0")) == toolkit("13.0.2").wheels
    assert pins(judged("torch 2.16.0", "13.2"))["nvidia-cublas"] == "13.4.3.11"


def test_a_wheel_that_the_build_wants_newer_is_left_open(judged):
    wheels = pins(judged("jax 0.6.2", "12.4"))
    assert "nvidia-cuda-nvcc-cu12" not in wheels
    assert wheels["nvidia-cuda-runtime-cu12"] == "12.4.127"


def test_what_counts_as_a_library():
    assert all(map(library_of, ["nvidia-cublas", "nvidia-cudnn-cu13", "nvidia-nvtx-cu11"]))
    assert not any(map(library_of, ["nvidia-ml-py", "cuda-bindings", "cuda-toolkit"]))
