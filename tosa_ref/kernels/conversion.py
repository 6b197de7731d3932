"""CAST and RESCALE."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.dtypes import Array, DType
from tosa_ref.errors import UnpredictableError
from tosa_ref.kernels.checks import narrowed, require_range

_BLOCK = 1 << 14


def cast(x: Array, out_type: DType) -> Any:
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
    low, high = out_type.limits
    whole = np.rint(x, dtype=np.float32 if out_type.bits <= 16 else np.float64)
    whole = np.where(whole != whole, 0, np.clip(whole, low, min(high, 2**63 - 1024)))
    return whole.astype(out_type.numpy)


def _rounded_to_odd(x: Array) -> Any:
    """Integers as float32 such that a second rounding, to bf16, gives what a single one would."""
    near = x.astype(np.float32)
    error = x - near.astype(np.float64)
    even = near.view(np.int32) & 1 == 0
    other = np.nextafter(near, np.copysign(np.inf, error).astype(np.float32))
    return np.where(even & (error != 0), other, near)


def rescale(
    x: Array,
    multiplier: Array,
    shift: Array,
    out_type: DType,
    input_zp: int,
    output_zp: int,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> Array:
    require_range(multiplier, 0, 2**31 - 1, "the multiplier")
    require_range(shift, 2, 62, "the shift")
    low, high = out_type.limits
    if input_unsigned:
        x, input_zp = x.view(f"u{x.itemsize}"), input_zp % (1 << 8 * x.itemsize)
    if output_unsigned:
        low, high, output_zp = 0, high - low, output_zp % (1 << out_type.bits)
    rows = x.reshape(-1, len(shift))
    step = max(1, min(len(rows), _BLOCK // len(shift)))
    multipliers, shifts = (np.tile(v.astype(np.int64), (step, 1)) for v in (multiplier, shift))
    halves = 1 << shifts - 1
    result = np.empty(rows.shape, out_type.numpy)
    for start in range(0, len(rows), step):
        values = rows[start : start + step].astype(np.int64)
        count = len(values)
        values -= input_zp
        if scale32 and ((values < -halves[:count]) | (values >= halves[:count])).any():
            raise UnpredictableError("a value is too large for its shift")
        nudge = 0
        if rounding_mode == "DOUBLE_ROUND":
            nudge = np.where(values < 0, -(2**30), 2**30) * (shifts[:count] > 31)
        values = (values * multipliers[:count] + halves[:count] + nudge) >> shifts[:count]
        narrowed(values, DType.INT32)
        values += output_zp
        narrowed(values, DType.INT32)
        result[start : start + step] = np.clip(values, low, high)
    return result.reshape(x.shape)


KERNELS: dict[str, Callable[..., Any]] = {"CAST": cast, "RESCALE": rescale}
