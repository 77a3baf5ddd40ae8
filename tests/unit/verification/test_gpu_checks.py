"""The judging of the GPU tier, on made-up facts."""

import pytest

from imagebuild.model.report import Report, Tier
from imagebuild.probe.facts import (
    ALL_REDUCE,
    GPU_READY,
    GPU_STEPS,
    DeviceInfo,
    DriverInfo,
    Facts,
    StepOutcome,
    on_gpu,
)
from imagebuild.verification.evidence import ProbeResult
from imagebuild.verification.gpu import gpu_checks
from imagebuild.verification.verifier import with_earlier_gpu_tier
from tests.support.evidence import claiming, evidence
from tests.support.sabotage import causes, failures

CARD, PASCAL = DeviceInfo("NVIDIA H100", (9, 0)), DeviceInfo("P100", (6, 0))
DONE, WRONG = StepOutcome("done"), StepOutcome("wrong", "it gave 3, not 2")
FELL_BACK = StepOutcome("failed", "it fell back to the CPU from GPU 0")
FULL = StepOutcome("failed", "RuntimeError: CUDA error: out of memory")
BUSY = {GPU_READY: StepOutcome("failed", "only 9 of its 81920 MiB are free")}
SKIPPED = ["skipped"] * 5


def host(*devices, version="570.124.06"):
    return DriverInfo(True, version, list(devices))


def steps(outcome=DONE, **others):
    return {GPU_READY: DONE} | dict.fromkeys(GPU_STEPS, outcome) | others


def judge(driver, *cards, required=False, static=None, all_reduce=DONE, **answer):
    """`cards` holds the outcomes on each GPU."""
    outcomes = {on_gpu(k, i): v for i, card in enumerate(cards) for k, v in card.items()}
    if all_reduce:
        outcomes[ALL_REDUCE] = all_reduce
    finished = answer.pop("finished", True)
    facts = Facts(framework="torch", driver=driver, outcomes=outcomes, finished=finished)
    return gpu_checks(static or evidence(), ProbeResult(facts, **answer), required)


def report(*arguments, **options):
    return Report("id", tuple(judge(*arguments, **options)))


def statuses(checks):
    return [check.status.value for check in checks]


def warnings(checks):
    return {f.cause.value: f.message for c in checks for f in c.findings if not f.is_error}


def test_it_passes_only_when_every_step_did():
    assert report(host(CARD), steps()).tiers_passed == (Tier.GPU,)
    fell_back = steps() | {"gpu-matmul": FELL_BACK}
    assert set(failures(judge(host(CARD, CARD), steps(), fell_back))) == {"gpu-matmul"}


def test_a_crash_fails_its_step_and_the_later_ones_do_not_pass():
    outcomes = {
        GPU_READY: DONE,
        "gpu-framework": StepOutcome("started"),
        "crash": StepOutcome("failed", "killed by SIGBUS"),
    }
    assert statuses(judge(host(CARD), outcomes))[:4] == ["failed", "skipped", "skipped", "skipped"]


def test_no_gpu_is_a_skip_unless_one_is_required():
    absent = DriverInfo(offered=False, error="libcuda.so.1: cannot open shared object file")
    assert statuses(judge(absent)) == SKIPPED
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
def test_a_hosts_fault_only_warns_unless_a_gpu_is_required(error, cause):
    broken = DriverInfo(offered=True, error=error)
    assert (statuses(judge(broken)), set(warnings(judge(broken)))) == (SKIPPED, {cause})
    assert causes(judge(broken, required=True)) == {cause}


@pytest.mark.parametrize("busy", [BUSY, steps(FULL)], ids=["before", "during"])
def test_one_busy_gpu_of_eight_is_a_warning(busy):
    cards = [steps()] * 3 + [busy] + [steps()] * 4
    checks = judge(host(*[CARD] * 8), *cards)
    assert statuses(checks) == ["passed"] * 5
    assert "GPU 3" in warnings(checks)["no-gpu-access"]
    assert checks[1].detail.endswith("on 7 GPUs")
    assert causes(judge(host(*[CARD] * 8), *cards, required=True)) == {"no-gpu-access"}


def test_a_hang_warns_and_names_flags_that_build_has():
    hung = {GPU_READY: DONE, "gpu-framework": StepOutcome("started")}
    checks = judge(host(CARD), hung, finished=False, timed_out=True)
    assert statuses(checks) == SKIPPED
    assert "--gpus" in checks[0].findings[0].remedy


HUNG, TIMED_OUT = StepOutcome("started"), {"finished": False, "timed_out": True}
ALARMED = {
    GPU_READY: DONE,
    "gpu-framework": HUNG,
    "crash": StepOutcome("failed", "killed by SIGALRM"),
}


@pytest.mark.parametrize(
    ("second_card", "answer"),
    [
        (steps(), {"all_reduce": HUNG, **TIMED_OUT}),
        (steps(), {"all_reduce": None, **TIMED_OUT}),
        (steps(), {"all_reduce": FULL}),
        (ALARMED, {}),
        ({GPU_READY: HUNG, "crash": ALARMED["crash"]}, {}),
    ],
    ids=["all-reduce hangs", "never starts", "is cut short", "a card hangs", "hangs at once"],
)
def test_a_tier_with_an_unfinished_step_has_not_passed(second_card, answer):
    saved = Report.from_json(report(host(CARD, CARD), steps(), second_card, **answer).as_json())
    assert (saved.tiers_passed, saved.failed_on_gpu) == ((), False)
    assert with_earlier_gpu_tier(saved, report(host(CARD), steps(WRONG))).failed_on_gpu


def test_a_report_from_before_the_mark_shows_its_unfinished_step_too():
    saved = report(host(CARD), steps(), all_reduce=HUNG, **TIMED_OUT).as_json()
    del saved["checks"][-1]["unfinished"]
    assert Report.from_json(saved).tiers_passed == ()


def test_a_step_that_does_not_apply_and_a_card_that_is_taken_leave_the_tier_passed():
    no_compiler = steps() | {"gpu-jit": StepOutcome("skipped", "there is no NVRTC")}
    assert report(host(CARD, CARD), no_compiler, BUSY).tiers_passed == (Tier.GPU,)


def test_an_unsuited_gpu_does_not_keep_the_others_from_being_tested():
    checks = judge(host(PASCAL, CARD), steps(FELL_BACK), steps())
    assert statuses(checks) == ["passed"] * 5
    assert "gpu-arch-unsupported" in warnings(checks)


@pytest.mark.parametrize(
    ("driver", "cause"),
    [(host(CARD, version="470.82.01"), "driver-too-old"), (host(PASCAL), "gpu-arch-unsupported")],
)
def test_a_host_that_the_labels_rule_out_does_not_fail_the_image(driver, cause):
    assert statuses(judge(driver, steps(FELL_BACK))) == SKIPPED
    assert causes(judge(driver, steps(FELL_BACK), required=True)) == {cause}
    assert "gpu-matmul" in failures(judge(driver, steps(FELL_BACK), static=evidence(claims=None)))


def test_a_wrong_result_counts_on_any_gpu_and_outlasts_a_run_without_one():
    wrong = report(host(PASCAL), steps(FULL) | {"gpu-matmul": WRONG})
    assert wrong.failed_on_gpu
    assert with_earlier_gpu_tier(report(host(CARD), BUSY), wrong).failed_on_gpu
    assert not with_earlier_gpu_tier(report(host(CARD), steps()), wrong).failed_on_gpu


def test_a_framework_without_nccl_has_no_all_reduce():
    static = evidence(claiming(nccl=None), loaded={"nccl": []})
    assert [check.name for check in judge(host(CARD), steps(), static=static)] == list(GPU_STEPS)


@pytest.mark.parametrize(("framework", "count"), [("onnxruntime", 4), ("unknown", 5), (None, 5)])
def test_a_loaded_nccl_is_tried_unless_the_framework_is_known_to_use_none(framework, count):
    assert len(judge(host(CARD), steps(), static=evidence(framework=framework))) == count


def test_a_probe_that_stops_early_fails():
    assert set(failures(judge(None, finished=False))) == {"gpu-probe"}
