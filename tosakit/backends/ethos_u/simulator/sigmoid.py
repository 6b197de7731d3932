"""The 16-bit tanh and sigmoid, which interpolate in a table of the sigmoid function.

The table has 512 segments, each with a base and a slope. A U85 loads it like any other, and a U55
or U65 has it built in. An input of 3 * 4096 stands for 1.
"""

from functools import cache
from typing import TypeAlias

import numpy as np

from tosa_ref.ir.dtypes import Array

Table: TypeAlias = tuple[Array, Array]

_SEGMENTS_PER_SIDE = 256
_HALF = 1 << 15  # The table holds sigmoid(x) - 1/2, in units of 2**-16.
# The entries are sigmoid(i / 24), rounded. Arm's table is one higher at these.
_RAISED = (
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41,
    43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
)  # fmt: skip


def tanh(values: Array, table: Table) -> Array:
    """Uses tanh(x) = 2 * sigmoid(2 * x) - 1, and rounds halves away from zero."""
    exact = _interpolated(values, table, fraction_bits=8)
    rounded: Array = exact + (1 << 7) - (values < 0) >> 8
    return rounded


def logistic(values: Array, table: Table) -> Array:
    exact = _interpolated(values, table, fraction_bits=9) + (_HALF << 9)
    rounded: Array = np.clip(exact + (1 << 9) - (values < 0) >> 10, 1, _HALF - 1)
    return rounded


def _interpolated(values: Array, table: Table, fraction_bits: int) -> Array:
    largest = (_SEGMENTS_PER_SIDE << fraction_bits) - 1
    segment, fraction = np.divmod(np.clip(values, -largest, largest), 1 << fraction_bits)
    bases, slopes = (column[segment + _SEGMENTS_PER_SIDE] for column in table)
    exact: Array = (bases << fraction_bits) + slopes * fraction
    return exact


@cache
def built_in_table() -> Table:
    steps = np.arange(_SEGMENTS_PER_SIDE)
    upper = np.rint(2 * _HALF / (1 + np.exp(-steps / 24))).astype(np.int64) - _HALF
    upper[list(_RAISED)] += 1
    # The function is odd, and the outermost segment on each side is flat.
    points = np.concatenate([-upper[-1:], -upper[:0:-1], upper, upper[-1:]])
    return points[:-1], np.diff(points)
