from dataclasses import replace

import pytest

from imagebuild.probe.facts import PackageInfo
from imagebuild.verification.static import requirements_check
from tests.support.evidence import CLAIMS, FACTS, evidence
from tests.support.sabotage import causes


def faults(*packages, claims=CLAIMS):
    return causes([requirements_check(evidence(claims, packages=[*FACTS.packages, *packages]))])


@pytest.mark.parametrize(
    ("requirement", "met"),
    [
        ("Torch>=2", True),
        ("torch<2", False),
        ("absent", False),
        ("absent; python_version < '3.12'", True),
        ("absent; python_version == '3.12'", False),
        ("absent; extra == 'test'", True),
        ("not a requirement!", True),
    ],
)
def test_requirements_are_read_for_the_images_python(requirement, met):
    assert faults(PackageInfo("app", "1", [requirement])) == (
        set() if met else {"package-conflict"}
    )


def test_an_extra_counts_once_another_package_asks_for_it():
    toolkit = PackageInfo("toolkit", "1", ["blas; extra == 'blas'", "app[loop]"])
    assert faults(PackageInfo("app", "1", ["toolkit"]), toolkit) == set()
    assert faults(PackageInfo("app", "1", ["toolkit[blas]"]), toolkit) == {"package-conflict"}


def test_only_a_declared_override_may_leave_a_range():
    newer = PackageInfo("nvidia-cudnn-cu12", "9.12.0.46")
    claims = replace(CLAIMS, libraries={newer.name: newer.version})
    assert faults(newer, claims=claims) == {"cudnn-mismatch"}
    assert faults(newer, claims=replace(claims, overrides=(newer.name,))) == set()


def test_an_nvidia_wheel_must_be_the_locked_one():
    claims = replace(CLAIMS, libraries={"nvidia-cublas-cu12": "12.8.4.1"})
    assert faults(PackageInfo("nvidia-cublas-cu12", "12.9.1.4"), claims=claims) == {
        "package-conflict"
    }


def test_in_a_foreign_image_only_the_frameworks_own_needs_fail():
    assert faults(PackageInfo("app", "1", ["absent"]), claims=None) == set()
    assert faults(PackageInfo("torch", "2.8.0", ["nvidia-nccl-cu12"]), claims=None) == set()
    assert faults(PackageInfo("torch", "2.8.0", ["sympy"]), claims=None) == {"package-conflict"}
