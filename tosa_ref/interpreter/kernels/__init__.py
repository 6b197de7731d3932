"""The NumPy kernels: plain functions from arrays to arrays, with attributes as keywords.

Integer arithmetic is in `native`. No kernel changes its operands, and any may return a view of one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels import (
    conversion,
    elementwise,
    movement,
    products,
    reduction,
    resizing,
)
from tosa_ref.ir.operators import Op

Kernel = Callable[..., Any]

ARITHMETIC: dict[str, Kernel] = (
    elementwise.KERNELS | reduction.KERNELS | resizing.KERNELS | products.KERNELS
)
"""These see fp16, bf16 and fp8 as float32, and their results are rounded afterwards."""

KERNELS: dict[str, Kernel] = ARITHMETIC | movement.KERNELS | conversion.KERNELS

KERNELS_0_80: dict[str, Kernel] = KERNELS | {
    Op.CAST: partial(conversion.cast, nan_is_zero=True),
    Op.POW: np.power,
}
"""TOSA 0.80 defines results that 1.0 leaves undefined."""
