"""Small computations with known answers. The numbers are whole, so even TF32 is exact."""

from __future__ import annotations

from typing import Any, Callable

from .steps import StepError, WrongResultError

SIDE = 16
FILTER = [[1.0, 0.0, -1.0], [2.0, 1.0, 0.0], [0.0, -2.0, 1.0]]


def _square(side: int, entry: Callable[[int, int], float]) -> list[list[float]]:
    """Return the square matrix that has `entry(row, column)` in each place."""
    rows = []
    for row in range(side):
        rows.append([entry(row, column) for column in range(side)])
    return rows


def _product_at(row: int, column: int) -> float:
    """Return one entry of MATRIX times itself."""
    return sum(MATRIX[row][k] * MATRIX[k][column] for k in range(SIDE))


def _convolution_at(row: int, column: int) -> float:
    """Return one entry of FILTER slid over MATRIX, with no padding and no flip."""
    total = 0.0
    for i in range(3):
        for j in range(3):
            total += FILTER[i][j] * MATRIX[row + i][column + j]
    return total


MATRIX = _square(SIDE, lambda row, column: float((3 * row + 5 * column) % 7 - 3))
PRODUCT = _square(SIDE, _product_at)
CONVOLUTION = _square(SIDE - 2, _convolution_at)

_TOLERANCE = 0.1  # cuDNN may go through a Fourier or Winograd transform


def expect(result: Any, expected: Any) -> None:
    """Raise WrongResultError unless two lists hold the same numbers, whatever their nesting."""
    got = _flatten(result)
    wanted = _flatten(expected)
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
    given = []
    for rank in range(1, count + 1):
        given.append([float(rank + position) for position in range(SIDE)])
    sums = [sum(column) for column in zip(*given)]
    return given, [sums] * count


def _flatten(value: Any) -> list[float]:
    if isinstance(value, (list, tuple)):
        numbers = []
        for item in value:
            numbers.extend(_flatten(item))
        return numbers
    return [float(value)]
