"""RESCALE, which multiplies by `multiplier / 2**shift` and rounds.

Most 32-bit methods give twice the result, rounded down, so that adding one and halving rounds it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels.checks import extremes, require_range
from tosa_ref.interpreter.native.instructions import WideProduct, halved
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


def _raised(value: Value, left: Value, checked: bool) -> Value:
    """A shift below 32 is made up to that, since the value must leave room for it."""
    raised = value << left
    if checked:
        require((raised >> left).equals(value), _TOO_LARGE, value, 32 - left)
    return raised


def _by_shifts(value: Value, left: Value, right: Value, checked: bool) -> Value:
    """For a multiplier of `2**30`."""
    return _raised(value, left, checked) >> right + 1


def _by_high_word(
    value: Value, multiplier: Value, next_multiplier: Value, right: Value, double_round: bool
) -> Value:
    """For shifts above 32, which leave nothing of the product's low word."""
    nudge = _nudge(value, None, double_round)
    return WideProduct(value, multiplier, nudge, next_multiplier).word(32) >> right


def _by_raising(
    value: Value,
    multiplier: Value,
    next_multiplier: Value,
    left: Value,
    right: Value,
    double_round: bool,
    checked: bool,
) -> Value:
    """For any shift."""
    raised, nudge = _raised(value, left, checked), _nudge(value, left.equals(0), double_round)
    return WideProduct(raised, multiplier, nudge, next_multiplier).word(31) >> right


def _by_left_shift(value: Value, left: Value) -> Value:
    """For a narrow value times a power of two, with nothing to round."""
    return value << left


def _by_rounded_high_word(
    value: Value, multiplier: Value, next_multiplier: Value, left: Value, checked: bool
) -> Value:
    """For shifts of up to 32."""
    half = value.code.constant(2**31)
    return WideProduct(_raised(value, left, checked), multiplier, half, next_multiplier).word(32)


_ROUNDED = (_by_left_shift, _by_rounded_high_word)
"""These give an int32 result as it is, and not doubled."""


def _scale(
    x: Value,
    input_zp: Value,
    output_zp: Value,
    *factors: Value,
    method: Formula,
    limits: tuple[int, int] | None,
    **options: bool,
) -> Value:
    value = x.to(np.int32) - input_zp if x.bits < 32 else x
    scaled = method(value, *(factor.to(np.int32) for factor in factors), **options)
    if method in _ROUNDED:
        return scaled
    return halved(scaled, output_zp, *limits) if limits else scaled + 1 >> 1


def _quickest_method(
    multiplier: Array, shift: Array, bits: int, saturates: bool, double_round: bool
) -> tuple[tuple[Array, ...], dict[str, Any]]:
    """The factors and the options for `_scale`, on values of so many bits."""
    least, most = extremes(shift)
    checked, power_of_two = least < bits, multiplier.tolist() == [2**30]
    if power_of_two and most <= 30 and not (checked or saturates):
        return (30 - shift,), {"method": _by_left_shift}
    multipliers = multiplier, np.concatenate([multiplier[1:], multiplier[:1]])
    shifts = np.maximum(32 - shift, 0), np.maximum(shift - 32, 0)
    if power_of_two and not double_round:
        return shifts, {"method": _by_shifts, "checked": checked}
    if least > 32:
        return (*multipliers, shift - 33), {"method": _by_high_word, "double_round": double_round}
    if most <= 32 and not (saturates or double_round):
        return (*multipliers, shifts[0]), {"method": _by_rounded_high_word, "checked": checked}
    options = {"method": _by_raising, "double_round": double_round, "checked": checked}
    return (*multipliers, *shifts), options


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
    limits = (low, min(high, 2**31 - 1)) if saturates else None
    double_round = rounding_mode == "DOUBLE_ROUND"
    multiplier, shift = multiplier.astype(np.int32), shift.astype(np.int32)
    formula: Formula
    if scale32 and (x.dtype.itemsize < 4 or x.dtype == np.int32):
        # A narrow value less its zero point needs one bit more than its type has.
        formula, bits = _scale, min(8 * x.dtype.itemsize + 1, 32)
        factors, options = _quickest_method(multiplier, shift, bits, saturates, double_round)
    else:
        formula, shift = _scale_in_64_bits, shift.astype(np.int64)
        factors = (multiplier, shift, _RAISE + (1 << shift - 1), _RAISE >> shift)
        options = {"scale32": bool(scale32), "double_round": double_round}
    operands: list[View | int] = [x, int(input_zp), int(output_zp)]
    operands += [View.of(aligned(f)) if len(f) > 1 else int(f[0]) for f in factors]
    return apply(schedule, formula, out_type.numpy, node.shape, *operands, limits=limits, **options)


RULES: dict[str, Callable[..., View]] = {Op.RESCALE: _rescale}
