"""One real image of each framework. The architectures are those that cuobjdump lists."""

from typing import NamedTuple

import pytest

from tests.support.backends import verify_image
from tests.support.sabotage import by_name, failures


class Case(NamedTuple):
    framework: str
    cuda: str
    python: str
    sass: str
    ptx: str = ""
    serves_h800: bool = True


CASES = [
    Case("torch==2.8.0", "12.8", "3.12", "70 75 80 86 90 100 120"),
    Case("torch==2.14.1", "13.0", "3.13", "75 80 86 90 100 120"),
    # It has an extension whose library is optional.
    Case("torch==2.16.0", "13.2", "3.14", "75 80 86 90 100 120"),
    Case("torch==1.13.1", "11.7", "3.10", "37 50 60 70 75 80 86", serves_h800=False),
    Case("tensorflow==2.20.0", "12.8", "3.12", "60 70 80 89 90", "90"),
    Case("jax==0.7.2", "12.8", "3.12", "50 60 70 80 90 100 120", "120"),
    Case("onnxruntime==1.23.2", "12.8", "3.11", "60 70 75 80 86 90a", "90"),
    # Its provider links to the driver, and opens cuDNN late.
    Case("onnxruntime==1.31.1", "13.0", "3.13", "75 80 86 89 90a 120a"),
    # One of its 666 fatbins has sm_90.
    Case("paddle==2.6.2", "11.8", "3.10", "61 70 75 80 86", serves_h800=False),
]


@pytest.fixture
def image(real_workspace, case):
    """Removed after its test: a disk holds only a few."""
    workspace = real_workspace(framework=case.framework, cuda=case.cuda, python=case.python)
    [result] = workspace.build().values()
    yield result["reference"]
    workspace.run("clean", "*")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.framework)
def test_the_tag_is_true(engine, image, case):
    report = verify_image(engine, image, gpus=["A100"])
    assert (report.passed, failures(report.checks)) == (True, {})

    checks = by_name(report.checks)
    proofs = ("native-libraries", "cuda-runtime", "cudnn", "numpy", "computation", "any-user")
    assert {checks[name].status for name in proofs} == {"passed"}
    assert checks["cuda-runtime"].detail.startswith(case.cuda)
    targets = [f"sm_{t}" for t in case.sass.split()] + [f"compute_{t}" for t in case.ptx.split()]
    assert checks["gpu-architectures"].detail.startswith(f"{' '.join(targets)}, in ")

    if not case.serves_h800:
        for_h800 = verify_image(engine, image, gpus=["H800"])
        assert failures(for_h800.checks) == {"gpu-architectures": {"gpu-arch-unsupported"}}
