"""Small computations with known answers. The numbers are whole, so even TF32 is exact."""

from __future__ import annotations

from typing import Any

from .steps import StepError, WrongResultError

SIDE = 16
MATRIX = [[float((3 * row + 5 * col) % 7 - 3) for col in range(SIDE)] for row in range(SIDE)]
FILTER = [[1.0, 0.0, -1.0], [2.0, 1.0, 0.0], [0.0, -2.0, 1.0]]

# MATRIX times itself.
PRODUCT = [[sum(a * b for a, b in zip(row, column)) for column in zip(*MATRIX)] for row in MATRIX]
# FILTER slid over MATRIX, with no padding and no flip.
CONVOLUTION = [
    [
        sum(FILTER[i][j] * MATRIX[row + i][col + j] for i in range(3) for j in range(3))
        for col in range(SIDE - 2)
    ]
    for row in range(SIDE - 2)
]

_TOLERANCE = 0.1  # cuDNN may go through a Fourier or Winograd transform


def expect(result: Any, expected: Any) -> None:
    """Raise WrongResultError unless two lists hold the same numbers, whatever their nesting."""
    got, wanted = _flatten(result), _flatten(expected)
    if len(got) != len(wanted):
        raise WrongResultError(f"the result has {len(got)} numbers, not {len(wanted)}")
    for position, (number, right) in enumerate(zip(got, wanted)):
        if not abs(number - right) <= _TOLERANCE:  # negated, so that NaN fails too
            raise WrongResultError(f"number {position} of the result is {number}, not {right}")


def expect_device(on_gpu: bool, gpu: int | None) -> None:
    """Raise StepError if a result that was asked of a GPU was computed on the CPU."""
    if gpu is not None and not on_gpu:
        raise StepError(f"it fell back to the CPU from GPU {gpu}")


def all_reduce_vectors(count: int) -> tuple[list[list[float]], list[list[float]]]:
    """Return each GPU's input to an all-reduce, and what each must hold after it."""
    given = [[float(rank + position) for position in range(SIDE)] for rank in range(1, count + 1)]
    return given, [[sum(column) for column in zip(*given)]] * count


def _flatten(value: Any) -> list[float]:
    if isinstance(value, (list, tuple)):
        return [number for item in value for number in _flatten(item)]
    return [float(value)]
