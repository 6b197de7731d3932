"""CAST to and from floats."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.errors import UnpredictableError
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.operators import Op

_LARGEST_FLOAT64_IN_INT64 = 2**63 - 1024


def cast(x: Array, out_type: DType, nan_is_zero: bool = False) -> Any:
    if x.dtype == out_type.numpy:
        return x
    if x.dtype.kind in "biu":
        if out_type is DType.BF16 and x.itemsize > 2:
            x = _rounded_to_odd(x)
        elif out_type.is_float and out_type.bits < 32:
            x = x.astype(np.float32)
        return x.astype(out_type.numpy)
    x = x.astype(np.float32, copy=False)
    if not out_type.is_int:
        return x.astype(out_type.numpy, copy=False)
    if not nan_is_zero and np.isnan(x).any():
        raise UnpredictableError(f"NaN has no {out_type} value")
    low, high = out_type.limits
    whole = np.rint(x, dtype=np.float32 if out_type.bits <= 16 else np.float64)
    whole = np.where(whole != whole, 0, np.clip(whole, low, min(high, _LARGEST_FLOAT64_IN_INT64)))
    return whole.astype(out_type.numpy)


def _rounded_to_odd(x: Array) -> Any:
    """Integers as float32 such that a second rounding, to bf16, gives what a single one would."""
    near = x.astype(np.float32)
    error = x - near.astype(np.float64)
    even = near.view(np.int32) & 1 == 0
    other = np.nextafter(near, np.copysign(np.inf, error).astype(np.float32))
    return np.where(even & (error != 0), other, near)


KERNELS: dict[str, Callable[..., Any]] = {Op.CAST: cast}
