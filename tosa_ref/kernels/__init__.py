"""The kernels: plain functions from arrays to arrays, with attributes as keywords.

No kernel changes its operands, and any may return a view of one.
"""

from collections.abc import Callable
from typing import Any

from tosa_ref.kernels import conversion, elementwise, movement, pooling, products, reduction

Kernel = Callable[..., Any]

ARITHMETIC: dict[str, Kernel] = (
    elementwise.KERNELS | reduction.KERNELS | pooling.KERNELS | products.KERNELS
)
"""These see fp16, bf16 and fp8 as float32, and their results are rounded afterwards."""

KERNELS: dict[str, Kernel] = ARITHMETIC | movement.KERNELS | conversion.KERNELS
