"""RESCALE, which multiplies by `multiplier / 2**shift` and rounds.

Each 32-bit formula gives twice the result, rounded down, so that adding one and halving rounds it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels.checks import extremes, require_range
from tosa_ref.interpreter.native.instructions import saturated, shifted_product
from tosa_ref.interpreter.native.kernels.elementwise import Formula, apply, fitted, require
from tosa_ref.interpreter.native.language import Value, clip, where
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View, aligned
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

_TOO_LARGE = "the value {} is too large for a shift of {}"
# Many processors cannot shift signed 64-bit lanes, so a product is first raised above zero.
_RAISE = 1 << 62


def _nudge(value: Value, applies: Value | None, double_round: bool) -> Value:
    """What rounding twice adds to the product. It `applies` to shifts above 31."""
    zero = value.code.constant(0, np.int32)
    if not double_round:
        return zero.to(np.int64)
    nudge = where(value < 0, zero - 2**30, 2**30)
    return nudge if applies is None else where(applies, nudge, 0)


def _by_shifts(value: Value, left: Value, right: Value, double_round: bool) -> Value:
    """For a multiplier that is a power of two."""
    return value << left >> right


def _by_high_word(value: Value, multiplier: Value, right: Value, double_round: bool) -> Value:
    """For shifts above 32, which leave nothing of the product's low word."""
    _, high = shifted_product(value, multiplier, _nudge(value, None, double_round), 0)
    return high >> right


def _by_raising(
    value: Value, multiplier: Value, left: Value, right: Value, double_round: bool
) -> Value:
    """For any shift. One below 32 is made up to that, since the value must leave room for it."""
    raised = value << left
    require((raised >> left).equals(value), _TOO_LARGE, value, 32 - left)
    low, _ = shifted_product(raised, multiplier, _nudge(value, left.equals(0), double_round), 31)
    return low >> right


def _scale(
    x: Value,
    input_zp: Value,
    output_zp: Value,
    *factors: Value,
    doubled: Formula,
    limits: tuple[int, int] | None,
    double_round: bool,
) -> Value:
    value = x.to(np.int32) - input_zp if x.bits < 32 else x
    twice = doubled(value, *(factor.to(np.int32) for factor in factors), double_round)
    if not limits:
        return twice + 1 >> 1
    if doubled is _by_high_word:
        # This is small enough to take the zero point before it is halved, which saves a step.
        return saturated(twice + (2 * output_zp + 1) >> 1, *limits)
    return saturated((twice + 1 >> 1) + output_zp, *limits)


def _scale_in_64_bits(
    x: Value,
    input_zp: Value,
    output_zp: Value,
    multiplier: Value,
    shift: Value,
    raised_half: Value,
    excess: Value,
    limits: tuple[int, int] | None,
    scale32: bool,
    double_round: bool,
) -> Value:
    """For wider values and 16-bit multipliers, whose results may overflow."""
    value = x.to(np.int64) - input_zp if x.bits < 32 else x.to(np.int64)
    if scale32:
        require(((value >> shift - 1) + 1).unsigned() <= 1, _TOO_LARGE, value, shift)
    product = value * multiplier.to(np.uint32) + _nudge(value, shift > 31, double_round)
    result = ((product + raised_half).unsigned() >> shift).view(np.int64) - excess
    result = fitted(result, DType.INT32)
    if not limits:
        return result
    if limits[0] == -(2**15):  # int16 has no zero point.
        return clip(result.to(np.int32), *limits)
    return clip(fitted(result + output_zp, DType.INT32).to(np.int32), *limits)


def _rescale(
    schedule: Schedule,
    node: Node,
    x: View,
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
) -> View:
    require_range(multiplier, 0, 2**31 - 1, "the multiplier")
    require_range(shift, 2, 62, "the shift")
    low, high = out_type.limits
    if input_unsigned:
        input_zp %= 1 << 8 * x.dtype.itemsize
        x = x._replace(dtype=np.dtype(f"u{x.dtype.itemsize}"))
    if output_unsigned:
        low, high, output_zp = 0, high - low, output_zp % (1 << out_type.bits)
    saturates = out_type.bits < 32 or output_unsigned
    options: dict[str, Any] = {
        "limits": (low, min(high, 2**31 - 1)) if saturates else None,
        "double_round": rounding_mode == "DOUBLE_ROUND",
    }
    multiplier, shift = multiplier.astype(np.int32), shift.astype(np.int32)
    formula: Formula = _scale
    least, _ = extremes(shift)
    # A narrow value less its zero point needs one bit more than its type has.
    bits = min(8 * x.dtype.itemsize + 1, 32)
    factors: tuple[Array, ...]
    if not scale32 or (x.dtype.itemsize >= 4 and x.dtype != np.int32):
        formula, options["scale32"], shift = (
            _scale_in_64_bits,
            bool(scale32),
            shift.astype(np.int64),
        )
        factors = (multiplier, shift, _RAISE + (1 << shift - 1), _RAISE >> shift)
    elif multiplier.tolist() == [2**30] and least >= bits and not options["double_round"]:
        options["doubled"] = _by_shifts
        factors = (np.maximum(31 - shift, 0), np.maximum(shift - 31, 0))
    elif least > 32:
        options["doubled"], factors = _by_high_word, (multiplier, shift - 33)
    else:
        options["doubled"] = _by_raising
        factors = (multiplier, np.maximum(32 - shift, 0), np.maximum(shift - 32, 0))
    operands = [
        View.of(aligned(values)) if len(values) > 1 else int(values[0]) for values in factors
    ]
    zero_points = (int(input_zp), int(output_zp))
    return apply(
        schedule, formula, out_type.numpy, node.shape, x, *zero_points, *operands, **options
    )


RULES: dict[str, Callable[..., View]] = {Op.RESCALE: _rescale}
