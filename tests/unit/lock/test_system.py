import pytest

from imagebuild.model.stack import Platform
from imagebuild.resolve.request import TargetSystem

TAGS = [
    "py3-none-any",
    "cp39-abi3-manylinux2014_x86_64",
    "cp312-cp312-manylinux_2_17_x86_64",
    "cp312-cp312-manylinux_2_28_x86_64",
    "cp312-cp312-manylinux_2_39_x86_64",
    "cp312-cp312-musllinux_1_2_x86_64",
    "cp312-cp312-manylinux_2_28_aarch64",
    "cp313-cp313t-manylinux_2_28_x86_64",
    "cp38-cp38-linux_x86_64",
]


@pytest.mark.parametrize(
    ("python", "glibc", "platform", "tag"),
    [
        ("3.12.1", "2.36", Platform.AMD64, "cp312-cp312-manylinux_2_28_x86_64"),
        ("3.12.1", "2.41", Platform.AMD64, "cp312-cp312-manylinux_2_39_x86_64"),
        ("3.12.1", "2.17", Platform.AMD64, "cp312-cp312-manylinux_2_17_x86_64"),
        ("3.12.1", "2.36", Platform.ARM64, "cp312-cp312-manylinux_2_28_aarch64"),
        ("3.13.0", "2.36", Platform.AMD64, "cp39-abi3-manylinux2014_x86_64"),
        ("3.8.20", "2.36", Platform.AMD64, "cp38-cp38-linux_x86_64"),
        ("3.11.0", "2.36", Platform.ARM64, "py3-none-any"),
    ],
)
def test_the_most_specific_wheel_that_runs_there_is_chosen(python, glibc, platform, tag):
    wheels = [f"a-1-{each}.whl" for each in TAGS]
    assert TargetSystem(python, glibc, platform).best_wheel(wheels) == f"a-1-{tag}.whl"


def test_the_highest_build_number_wins_and_nonsense_is_ignored():
    system = TargetSystem("3.12.1", "2.36", Platform.AMD64)
    wheels = ["a-1-2-py3-none-any.whl", "a-1-10-py3-none-any.whl", "a.whl"]
    assert system.best_wheel(wheels) == "a-1-10-py3-none-any.whl"
    assert system.best_wheel(["a-1-py3-none-win_amd64.whl"]) is None
