"""Gathers the facts of the GPU tier. Each GPU has its own process, so one fault spoils one card."""

from __future__ import annotations

import os
import signal
from functools import partial
from typing import Callable, Sequence

from . import workload
from .compilers import run_compiled_kernel
from .driver import check_card, describe_driver
from .facts import (
    ALL_REDUCE,
    CRASH,
    FAILED,
    GPU_READY,
    GPU_STEPS,
    ProbeRequest,
    StepOutcome,
    on_gpu,
)
from .frameworks import framework_probe
from .steps import ForkedCall, HostChannel, StepError, run_forked

_SHARE_OF_TIME = 0.6  # for the single GPUs, so that a hang leaves time for the all-reduce


def gpu_tier(channel: HostChannel, request: ProbeRequest, name: str) -> None:
    """Send what the driver reports, each GPU's outcomes, and an all-reduce over those that pass."""
    driver = describe_driver()
    channel.send(framework=name, driver=driver)
    seconds = max(1, int(request.seconds * _SHARE_OF_TIME))
    calls = [
        ForkedCall(partial(_test_gpu, channel, name, index, device.capability, seconds))
        for index, device in enumerate(driver.devices)
    ]
    sound = []
    for index, call in enumerate(calls):
        if _run_reporting_crash(channel, on_gpu(CRASH, index), call.result):
            sound.append(index)
    if sound:
        step = partial(channel.attempt, ALL_REDUCE, partial(_all_reduce, name, sound))
        _run_reporting_crash(channel, CRASH, partial(run_forked, step))


def _run_reporting_crash(channel: HostChannel, name: str, call: Callable[[], bool]) -> bool:
    """Return the result of a forked call or, if it died, send how under `name`."""
    try:
        return call()
    except StepError as error:
        channel.outcome(name, StepOutcome(FAILED, str(error)))
        return False


def _test_gpu(
    channel: HostChannel, name: str, index: int, capability: Sequence[int], seconds: int
) -> bool:
    """Run the steps on one GPU, and return True if it is fit for the all-reduce."""
    signal.alarm(seconds)
    _show_only([index])
    if not channel.attempt(on_gpu(GPU_READY, index), partial(run_forked, check_card)):
        return False
    framework = framework_probe(name)

    def computed(compute: Callable[[int], object], expected: object) -> str:
        workload.expect(compute(0), expected)
        return "the right result"

    steps: tuple[Callable[[], str], ...] = (
        framework.check_gpu,
        partial(computed, framework.product, workload.PRODUCT),
        partial(computed, framework.convolution, workload.CONVOLUTION),
        partial(run_compiled_kernel, "".join(map(str, capability))),
    )
    passed = [channel.attempt(on_gpu(key, index), step) for key, step in zip(GPU_STEPS, steps)]
    return passed[1]  # it can compute


def _all_reduce(name: str, indexes: list[int]) -> str:
    _show_only(indexes)
    given, expected = workload.all_reduce_vectors(len(indexes))
    workload.expect(framework_probe(name).all_reduce(given), expected)
    noun = "GPUs" if len(indexes) > 1 else "GPU"
    return f"the right sum over {len(indexes)} {noun}"


def _show_only(indexes: list[int]) -> None:
    """Hide the other GPUs. A scheduler may have chosen some already, and those count from 0."""
    chosen = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(chosen[i] if chosen else str(i) for i in indexes)
