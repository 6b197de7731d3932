"""CAST and RESCALE."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.errors import UnpredictableError
from tosa_ref.interpreter.kernels.checks import extremes, narrowed, require_range
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.operators import Op

_BLOCK = 1 << 15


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
    multipliers, shifts = multiplier.astype(np.int64), shift.astype(np.int64)
    reach = _checked_reach(rows, input_zp, multipliers, shifts, output_zp, scale32)
    # float64 is twice as fast as int64. It is exact if it holds every product, or at least those
    # that do not saturate.
    longest = int(shifts.max())
    exact = (reach * int(multipliers.max())) + ((abs(output_zp) + 1) << longest) < 2**53
    in_floats = exact or longest + out_type.bits < 53
    nudges = (shifts > 31) << 30 if rounding_mode == "DOUBLE_ROUND" and longest > 31 else None
    step = max(1, min(len(rows), _BLOCK // len(shift)))
    factors = [multipliers, shifts, 1 << shifts - 1, nudges]
    if in_floats:
        factors = [v if v is None else np.ldexp(v, -shift) for v in (multipliers, nudges)]
    if len(shift) > 1:
        # Repeated for a whole block, so that NumPy's inner loop is long.
        factors = [v if v is None else np.tile(v, step) for v in factors]
    flat, step = rows.ravel(), step * len(shift)
    result = np.empty(x.size, f"u{out_type.numpy.itemsize}" if output_unsigned else out_type.numpy)
    kind = np.float64 if in_floats else np.int64
    scale: Callable[..., None] = _scale_floats if in_floats else _scale_integers
    for start in range(0, x.size, step):
        values: Array = flat[start : start + step].astype(kind)
        if input_zp:
            values -= input_zp
        scale(values, output_zp, *[v if v is None else v[: len(values)] for v in factors])
        if out_type.bits < 32 or output_unsigned:
            values.clip(kind(low), kind(high), out=values)
        result[start : start + step] = values
    return result.view(out_type.numpy).reshape(x.shape)


def _scale_floats(values: Array, zero_point: int, scales: Array, nudges: Array | None) -> None:
    values *= scales
    if nudges is not None:
        values += np.copysign(nudges, values)
    values += zero_point + 0.5
    np.floor(values, out=values)


def _scale_integers(
    values: Array,
    zero_point: int,
    multipliers: Array,
    shifts: Array,
    halves: Array,
    nudges: Array | None,
) -> None:
    if nudges is not None:
        halves = halves + np.where(values < 0, -nudges, nudges)
    values *= multipliers
    values += halves
    values >>= shifts
    if zero_point:
        values += zero_point


def _checked_reach(
    rows: Array, input_zp: int, multipliers: Array, shifts: Array, output_zp: int, scale32: bool
) -> int:
    """Check that every value has a defined result, and give a bound on their magnitudes."""
    info, shortest = np.iinfo(rows.dtype), int(shifts.min())

    def is_safe(low: int, high: int) -> bool:
        if scale32:
            return max(input_zp - low, high - input_zp + 1) <= 1 << shortest - 1
        return max(input_zp - low, high - input_zp) * int(multipliers.max()) >> shortest < 2**30

    # The type's range is cheapest to try, then the tensor's, and last each channel's.
    low, high = int(info.min), int(info.max)
    if not is_safe(low, high):
        low, high = extremes(rows)
    if not is_safe(low, high):
        ends = np.stack([rows.min(0), rows.max(0)]).astype(np.int64) - input_zp
        halves = 1 << shifts - 1
        if not scale32:
            scaled = (ends * multipliers + halves) >> shifts
            narrowed(np.stack([scaled, scaled + output_zp]), DType.INT32)
        elif (outside := (ends < -halves) | (ends >= halves)).any():
            end, channel = np.argwhere(outside)[0]
            raise UnpredictableError(
                f"the value {ends[end, channel]} is too large for a shift of {shifts[channel]}"
            )
    return max(input_zp - low, high - input_zp)


KERNELS: dict[str, Callable[..., Any]] = {Op.CAST: cast, Op.RESCALE: rescale}
