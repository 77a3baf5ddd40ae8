from datetime import datetime

import pytest
from packaging.version import Version

from imagebuild.model.stack import Platform
from imagebuild.resolve.ages import releases_of_same_period
from imagebuild.resolve.fitting import twins
from imagebuild.resolve.reconcile import replacements
from imagebuild.resolve.request import TargetSystem
from imagebuild.resolve.wheel_contents import WheelListing

SYSTEM = TargetSystem("3.12.0", "2.36", Platform.AMD64)
FIXED = {"torch": "2.8.0+cu126", "nvidia-cudnn-cu12": "9.10.2.21"}


def listing(*paths, requires=()):
    return WheelListing(list(requires), {path: len(path) for path in paths}, 0, SYSTEM)


def test_wheels_that_write_the_same_modules_are_twins():
    full, headless = listing("cv2/a.py", "cv2/b.py", "cv2/qt.py"), listing("cv2/a.py", "cv2/b.py")
    assert list(twins({"full": full, "headless": headless, "six": listing("six.py")})) == [
        ("full", "headless")
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (listing("a/x.py", "tests/t.py", "setup.py"), listing("tests/t.py", "setup.py", "b.py")),
        (listing("ns/__init__.py", "ns/a.py", "ns/b.py"), listing("ns/__init__.py", "ns/c.py")),
        (listing("a/x.py", requires=["other>=1"]), listing("a/x.py")),
    ],
    ids=["stray files", "a namespace", "one requires the other"],
)
def test_other_shared_files_make_no_twins(one, other):
    assert not list(twins({"one": one, "other": other}))


def test_a_requirement_may_agree_with_the_axes_but_not_replace_them():
    assert not list(replacements(["Torch==2.8.0", "nvidia_cudnn_cu12>=9", "six"], ["apex"], FIXED))
    conflicts = list(replacements(["nvidia_cudnn_cu12==9.12.*"], ["torch"], FIXED))
    assert conflicts[0].message.startswith("torch, compiled from source, would replace")
    assert conflicts[1].message.endswith("the image's nvidia-cudnn-cu12 9.10.2.21.")
    assert len(conflicts) == 2
    assert "`cudnn` axis" in conflicts[1].remedy


def test_the_releases_of_a_frameworks_time_end_where_its_next_minor_begins():
    def dated(**days):
        return {Version(v[1:].replace("_", ".")): datetime(2025, *day) for v, day in days.items()}

    torch = dated(v2_8_0=(8, 6), v2_8_1=(11, 1), v2_9_0=(10, 15))
    codec = dated(v0_5=(7, 23), v0_6=(8, 5), v0_7=(9, 8), v0_8=(10, 14), v0_9=(12, 4))
    assert releases_of_same_period(codec, torch, "2.8.1") == [Version("0.6"), Version("0.7")]
    assert (
        releases_of_same_period(codec, torch, "2.9.0") == []
    )  # nothing is too late for the newest
    assert releases_of_same_period(codec, {}, "2.8.0") == []  # a mirror that tells no dates


@pytest.mark.parametrize(
    ("lines", "is_pinned"),
    [
        (["torch==2.8.0"], True),
        (["torch (>=2,==2.8.*)"], True),
        (["torch==2.2.2; sys_platform == 'darwin'", "torch==2.8.0; os_name == 'posix'"], True),
        (["torch==2.*"], False),
        (["torch==2.8.0; sys_platform == 'darwin'", "torch"], False),
        (["torch==2.8.0; python_version < '3.10'"], False),
        (["torch==2.8.0; platform_machine == 'aarch64'"], False),
        (["torch==2.8.0; extra == 'gpu'"], False),
        (["torch>=1.9.*"], False),
    ],
)
def test_only_a_pin_that_holds_here_makes_a_wheel_one_for_that_release(lines, is_pinned):
    assert ("torch" in listing(requires=lines).pinned) == is_pinned
