"""pixi's manifest and lock, as files that a matrix names."""

import pytest

from imagebuild.projects.packages import read_project_file
from tests.support.git import write_files

MANIFEST = """
[dependencies]
python = "3.11.*"
ffmpeg = ">=6"
[target.osx-arm64.dependencies]
mlx = "*"
[pypi-dependencies]
six = "*"
tool = { git = "https://example.com/tool.git", branch = "main" }
[feature.cuda]
system-requirements = { cuda = "12.0" }
target.linux-64.pypi-dependencies.torch = { version = ">=2.7", index = "https://example.com/cu126" }
[environments]
gpu = ["cuda"]
"""
CHANNEL = "https://example.com/channel/linux-64"
LOCK = f"""version: 6
environments:
  default:
    channels: [{{url: "https://example.com/channel/"}}]
    packages:
      linux-64:
      - conda: {CHANNEL}/python-3.11.9-h0_0.conda
      - conda: {CHANNEL}/ffmpeg-6.1.2-h0_0.conda
      - conda: {CHANNEL}/numpy-1.26.4-h0_0.conda
      - pypi: https://example.com/six-1.16.0-py3-none-any.whl
      - pypi: git+https://example.com/tool.git?branch=main#{"c" * 40}
packages:
- conda: {CHANNEL}/python-3.11.9-h0_0.conda
- conda: {CHANNEL}/ffmpeg-6.1.2-h0_0.conda
- conda: {CHANNEL}/numpy-1.26.4-h0_0.conda
  depends: ["python >=3.11"]
- pypi: https://example.com/six-1.16.0-py3-none-any.whl
  name: six
  version: 1.16.0
  sha256: {"a" * 64}
- pypi: git+https://example.com/tool.git?branch=main#{"c" * 40}
  name: tool
  version: "1.0"
"""


def test_an_environment_has_the_default_feature_and_its_own_for_linux(tmp_path):
    write_files(tmp_path, {"pixi.toml": MANIFEST})
    plain = read_project_file("pixi.toml", tmp_path)
    assert (plain.requirements, plain.python) == (("six",), ("==3.11.*",))
    assert plain.dependencies.environment == ("ffmpeg >=6",)
    gpu = read_project_file("pixi.toml", tmp_path, groups=["gpu"])
    assert (gpu.requirements, gpu.cuda) == (("six", "torch>=2.7"), ("12",))
    assert [index.packages for index in gpu.dependencies.indexes] == [("torch",)]
    with pytest.raises(ValueError, match="no environment or feature 'gpus'"):
        read_project_file("pixi.toml", tmp_path, groups=["gpus"])


def test_the_lock_pins_files_commits_and_conda_packages(tmp_path):
    write_files(tmp_path, {"pixi.toml": MANIFEST, "pixi.lock": LOCK})
    steering = read_project_file("pixi.lock", tmp_path).dependencies
    assert sorted(steering.kept_lines) == ["numpy==1.26.4", "six==1.16.0"]
    assert [file.sha256 for pin in steering.kept for file in pin.files] == ["a" * 64]
    assert [each.revision for each in steering.references] == ["c" * 40]
    assert steering.environment == ("ffmpeg ==6.1.2",)
    with pytest.raises(ValueError, match="no such environment"):
        read_project_file("pixi.lock", tmp_path, groups=["gpu"])


@pytest.mark.parametrize(
    "files",
    [
        {"pixi.lock": LOCK},
        {"pixi.toml": MANIFEST, "pixi.lock": "version: 99"},
        {"pixi.toml": MANIFEST, "pixi.lock": "]["},
        {"pixi.toml": "dependencies = 1", "pixi.lock": LOCK},
    ],
)
def test_a_broken_file_is_named(tmp_path, files):
    write_files(tmp_path, files)
    with pytest.raises(ValueError, match=r"pixi\."):
        read_project_file("pixi.lock", tmp_path)
