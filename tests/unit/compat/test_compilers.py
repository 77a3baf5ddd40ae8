import pytest

from imagebuild.compat.bases import nvcc_targets


@pytest.mark.parametrize(
    ("capabilities", "cuda", "expected"),
    [
        ([(8, 0), (9, 0)], "12.8", ["8.0", "9.0"]),
        ([(10, 3)], "12.9", ["10.3"]),
        ([(10, 3)], "12.8", ["10.0"]),  # not 10.1, which is a Jetson's
        ([(10, 0), (10, 3), (12, 1)], "12.8", ["10.0", "12.0"]),
        ([(9, 0), (10, 0), (12, 0)], "12.4", ["9.0+PTX"]),
        ([(7, 0), (7, 5)], "13.0", ["7.5"]),
    ],
)
def test_nvcc_gets_only_targets_that_it_knows(capabilities, cuda, expected):
    assert nvcc_targets(capabilities, cuda) == expected
