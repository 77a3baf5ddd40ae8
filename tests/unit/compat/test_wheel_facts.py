import io
import zipfile
from dataclasses import dataclass

import pytest

from imagebuild.compat.binaries import half_bundled_cudnn
from imagebuild.compat.wheels import read_builds, read_stamps
from imagebuild.frameworks.framework import LibraryNeed
from imagebuild.model.stack import Platform
from imagebuild.probe.facts import NativeLibrary


@dataclass
class Index:
    files: list
    lines: list

    def filenames(self, project, version):
        return self.files

    def requirements(self, project, filename):
        return self.lines


FILES = [
    "torch-9.0.0-cp313-cp313-manylinux_2_28_x86_64.whl",
    "torch-9.0.0-cp39-cp39-manylinux_2_34_x86_64.manylinux_2_35_x86_64.whl",
    "torch-9.0.0-cp314-cp314t-manylinux_2_28_x86_64.whl",
    "torch-9.0.0-cp313-cp313-manylinux_2_28_aarch64.whl",
    "torch-9.0.0-cp312-cp312-win_amd64.whl",
    "torch-9.0.0.tar.gz",
]
LINES = [
    'cuda-toolkit[cudart]==13.2.2; platform_machine == "x86_64"',
    'nvidia-cudnn-cu13==9.28.1.4; platform_machine == "x86_64"',
    'nvidia_nccl_cu13 (==2.32.3) ; platform_machine == "x86_64"',
    'numpy<2; extra == "old"',
    "filelock",
]


def test_a_build_is_read_from_names_and_metadata():
    [build] = read_builds("torch", "9.0.0", Platform.AMD64, Index(FILES, LINES))
    assert (build.cuda, build.cuda_range) == ("13.2", ("13.2", "13.2"))
    assert (build.pythons, build.glibc, build.numpy) == (("3.9", "3.13"), "2.34", "")
    assert (build.cudnn, build.nccl) == (
        LibraryNeed("9.28.1.4", "9.28.1.4"),
        LibraryNeed("2.32.3", "2.32.3"),
    )
    assert not build.gpu_code


def test_a_wheel_that_asks_for_no_cuda_is_no_build():
    assert read_builds("torch", "9.0.0", Platform.ARM64, Index(FILES, LINES)) == ()


def test_a_range_accepts_its_whole_major():
    lines = ["nvidia-cuda-runtime~=13.1; extra == 'cuda'", "nvidia-cudnn-cu13~=9.0; extra=='cudnn'"]
    [build] = read_builds("onnxruntime", "9.0.0", Platform.AMD64, Index(FILES, lines))
    assert (build.cuda_range, build.cudnn, build.nccl) == (("13.1", "13"), LibraryNeed("9.0"), None)


def test_stamps():
    with zipfile.ZipFile(io.BytesIO(), "w") as wheel:
        wheel.writestr("torch/version.py", "debug = False\ncuda: Optional[str] = '13.2'\n")
        assert read_stamps("torch", wheel) == {"cuda": "13.2"}


@pytest.mark.parametrize(
    ("names", "cudnn", "warns"),
    [
        (["libcudnn-463fd6d5.so.8.9.7"], "9.5.1.17", True),
        (["libcudnn-463fd6d5.so.8.9.7"], "8.9.7.29", False),
        (["libcudnn-463fd6d5.so.8.9.7", "libcudnn_ops_infer.so.8"], "9.5.1.17", False),
    ],
)
def test_a_wheel_with_only_the_front_of_another_cudnn_is_noticed(names, cudnn, warns):
    libraries = [NativeLibrary(f"speech.libs/{name}") for name in names]
    assert bool(list(half_bundled_cudnn("speech", libraries, cudnn))) == warns
