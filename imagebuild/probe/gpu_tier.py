"""Gathers the facts that need a GPU."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from . import workload
from .driver import describe_driver
from .facts import CRASH, FAILED, GPU_STEPS, StepOutcome
from .frameworks import framework_probe
from .steps import HostChannel, StepError, run_forked


def gather(channel: HostChannel, name: str) -> None:
    """Send what the driver reports and, if it has a GPU, the outcomes of the GPU steps."""
    driver = describe_driver()
    channel.send(framework=name, driver=driver)
    if not driver.devices:
        return
    try:
        run_forked(partial(_run_gpu_steps, channel, name, len(driver.devices)))
    except StepError as error:
        channel.outcome(CRASH, StepOutcome(FAILED, str(error)))


def _run_gpu_steps(channel: HostChannel, name: str, count: int) -> None:
    framework = framework_probe(name)
    gpus = "1 GPU" if count == 1 else f"{count} GPUs"

    def on_each_gpu(compute: Callable[[int], Any], expected: Any) -> str:
        for gpu in range(count):
            workload.expect(compute(gpu), expected)
        return f"the right result on {gpus}"

    def all_reduce() -> str:
        given, expected = workload.all_reduce_vectors(count)
        workload.expect(framework.all_reduce(given), expected)
        return f"the right sum over {gpus}"

    steps: tuple[Callable[[], str], ...] = (
        framework.check_gpu,
        partial(on_each_gpu, framework.product, workload.PRODUCT),
        partial(on_each_gpu, framework.convolution, workload.CONVOLUTION),
        all_reduce,
    )
    for step_name, step in zip(GPU_STEPS, steps):
        channel.attempt(step_name, step)
