"""The facts that only a GPU can give."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from . import sums
from .driver import describe_driver
from .facts import CRASH, FAILED, GPU_STEPS, StepOutcome
from .frameworks import framework_probe
from .steps import Channel, StepError, isolated


def gather(channel: Channel, name: str) -> None:
    driver = describe_driver()
    channel.send(framework=name, driver=driver)
    if not driver.devices:
        return
    try:
        isolated(partial(_exercise, channel, name, len(driver.devices)))
    except StepError as error:
        channel.outcome(CRASH, StepOutcome(FAILED, str(error)))


def _exercise(channel: Channel, name: str, count: int) -> None:
    framework = framework_probe(name)
    gpus = "1 GPU" if count == 1 else f"{count} GPUs"

    def on_each_gpu(compute: Callable[[int], Any], expected: Any) -> str:
        for gpu in range(count):
            sums.expect(compute(gpu), expected)
        return f"the right result on {gpus}"

    def all_reduce() -> str:
        given, expected = sums.shares(count)
        sums.expect(framework.all_reduce(given), expected)
        return f"the right sum over {gpus}"

    steps: tuple[Callable[[], str], ...] = (
        framework.own_check,
        partial(on_each_gpu, framework.product, sums.PRODUCT),
        partial(on_each_gpu, framework.convolution, sums.CONVOLUTION),
        all_reduce,
    )
    for step_name, step in zip(GPU_STEPS, steps):
        channel.attempt(step_name, step)
