"""The judging of the GPU tier, on made-up facts."""

import pytest

from imagebuild.model.report import Report, Tier
from imagebuild.probe.facts import GPU_STEPS, DeviceInfo, DriverInfo, Facts, StepOutcome
from imagebuild.verify.evidence import ProbeResult
from imagebuild.verify.gpu import gpu_checks
from tests.support.evidence import claiming, evidence
from tests.support.sabotage import causes, failures

H100 = DriverInfo(True, "570.124.06", [DeviceInfo("NVIDIA H100", (9, 0))])
DONE = dict.fromkeys(GPU_STEPS, StepOutcome("done"))
FAILED = dict.fromkeys(GPU_STEPS, StepOutcome("failed", "it fell back to the CPU from GPU 0"))


def judge(driver, outcomes=None, required=False, static=None, finished=True):
    facts = Facts(framework="torch", driver=driver, outcomes=outcomes or {}, finished=finished)
    return gpu_checks(static or evidence(), ProbeResult(facts), required)


def statuses(checks):
    return [check.status.value for check in checks]


def test_it_passes_only_when_every_step_did():
    assert Report("id", tuple(judge(H100, DONE))).tiers_passed == (Tier.GPU,)
    fell_back = DONE | {"gpu-matmul": FAILED["gpu-matmul"]}
    assert set(failures(judge(H100, fell_back))) == {"gpu-matmul"}


def test_steps_that_a_crash_kept_from_running_fail():
    outcomes = {
        "gpu-framework": StepOutcome("started"),
        "crash": StepOutcome("failed", "killed by SIGBUS"),
    }
    assert statuses(judge(H100, outcomes)) == ["failed"] * 4


def test_no_gpu_is_a_skip_unless_one_is_required():
    absent = DriverInfo(offered=False, error="libcuda.so.1: cannot open shared object file")
    assert statuses(judge(absent)) == ["skipped"] * 4
    assert causes(judge(absent, required=True)) == {"no-gpu-access"}


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        ("OSError: libcuda.so.1: cannot open shared object file", "no-gpu-access"),
        ("cuInit failed with error 999: CUDA_ERROR_UNKNOWN: unknown error", "no-gpu-access"),
        (
            "cuInit failed with error 802: CUDA_ERROR_SYSTEM_NOT_READY: system not yet initialized",
            "fabric-manager",
        ),
    ],
)
def test_a_gpu_that_is_offered_and_cannot_be_reached_fails(error, cause):
    assert causes(judge(DriverInfo(offered=True, error=error))) == {cause}


@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        (DriverInfo(True, "470.82.01", [DeviceInfo("A100", (8, 0))]), "driver-too-old"),
        (DriverInfo(True, "570.124.06", [DeviceInfo("P100", (6, 0))]), "gpu-arch-unsupported"),
    ],
)
def test_a_host_that_the_labels_rule_out_does_not_fail_the_image(driver, cause):
    assert statuses(judge(driver, FAILED)) == ["skipped"] * 4
    assert causes(judge(driver, FAILED, required=True)) == {cause}
    assert statuses(judge(driver, FAILED, static=evidence(claims=None))) == ["failed"] * 4


def test_a_framework_without_nccl_has_no_all_reduce():
    static = evidence(claiming(nccl=None), loaded={"nccl": []})
    assert [check.name for check in judge(H100, DONE, static=static)] == list(GPU_STEPS[:3])


@pytest.mark.parametrize(("framework", "steps"), [("onnxruntime", 3), ("unknown", 4), (None, 4)])
def test_a_loaded_nccl_is_tried_unless_the_framework_is_known_to_use_none(framework, steps):
    assert len(judge(H100, DONE, static=evidence(framework=framework))) == steps


def test_a_probe_that_stops_early_fails():
    assert set(failures(judge(None, finished=False))) == {"gpu-probe"}
