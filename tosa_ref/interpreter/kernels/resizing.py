"""RESIZE, which works on one spatial axis after the other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels.checks import require_range
from tosa_ref.ir.dtypes import Array, Shape
from tosa_ref.ir.operators import Op


def resize(x: Array, scale: Shape, offset: Shape, border: Shape, mode: str) -> Array:
    is_float, bilinear = x.dtype.kind == "f", mode == "BILINEAR"
    if bilinear and not is_float:
        x = x.astype(np.int32 if x.dtype == np.int8 else np.int64)
    # The axis that grows less goes first, so that no step is larger than both ends.
    for i in sorted((0, 1), key=lambda i: (scale[2 * i] / scale[2 * i + 1], -i)):
        (up, down), last = scale[2 * i : 2 * i + 2], x.shape[i + 1] - 1
        whole, part = np.divmod(np.arange(offset[i], last * up + border[i] + 1, down), up)
        low, high = np.maximum(whole, 0), np.minimum(whole + 1, last)
        if not bilinear:
            nearest = np.where(2 * part >= up, high, low)
            require_range(nearest, 0, last, "the position")
            x = x.take(nearest, i + 1)
            continue
        require_range(low, 0, last, "the position")
        unit = 1 if is_float else up
        share = (part / up if is_float else part).astype(x.dtype).reshape(-1, *[1] * (2 - i))
        x = x.take(low, i + 1) * (unit - share) + x.take(high, i + 1) * share
    return x


KERNELS: dict[str, Callable[..., Any]] = {
    Op.RESIZE: resize,
}
