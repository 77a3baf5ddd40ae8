import pytest

from imagebuild.model.stack import Platform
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
