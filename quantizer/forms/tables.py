"""Functions of one integer, by TABLE."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quantizer.forms.fixed_point import (
    RESCALE_LIMIT,
    Fixed,
    as_int32,
    int32_at_scale,
    int32_scalar,
    on_grid,
)
from quantizer.grids import Grid
from quantizer.policy import Policy
from quantizer.tuning import TUNING
from tosa_ref import Array, DType, Node, make, objection
from tosa_ref.ir.operators import Op

Function: TypeAlias = Callable[[Array], Array]
# TOSA's int16 table interpolates along this many segments, each of this many inputs.
SEGMENTS, SEGMENT_LENGTH = 512, 128
# INTDIV gives an accurate reciprocal only while the divisor varies by no more than this factor.
_MAX_RANGE_TO_DIVIDE = 2048
# Up to this factor, one table of a reciprocal is as accurate as that of the exponentials before it.
_MAX_RANGE_FOR_ONE_TABLE = 9
# A mantissa is at least 1/4. Tables hold their function from just below that, and are flat before.
_MIN_MANTISSA = 0.24
# As int16, a mantissa of 1 lies a little below the top, clear of the table's last segment.
_MANTISSA_GRID = Grid(DType.INT16, 1 / 32000)
# The largest magnitudes of 1 / sqrt(m), 1 / m and log(m) on a mantissa, rounded up.
_MAX_INVERSE_ROOT, _MAX_RECIPROCAL, _MAX_LOGARITHM = 2.05, 4.2, 1.5


def _sampled(function: Function, points: Array) -> Array:
    """The function at some points. Where it is NaN, values come from the neighbouring points."""
    with np.errstate(all="ignore"):
        values = np.clip(np.asarray(function(points), np.float64), -1e300, 1e300)
    defined = ~np.isnan(values)
    return np.interp(points, points[defined], values[defined]) if defined.any() else 0 * points


def without_flat_ends(
    function: Function, span: tuple[float, float], result: Grid
) -> tuple[float, float]:
    """The span without the ends where the function is flat, as saturating there is harmless."""
    points = np.linspace(*span, 2049)
    values = np.clip(_sampled(function, points), *result.span)
    low, high = (np.flatnonzero(abs(values - values[end]) > result.scale / 4) for end in (0, -1))
    if not len(low) or not len(high):
        return span
    return float(points[low[0] - 1]), float(points[high[-1] + 1])


def minus_relu(function: Function) -> Function:
    return lambda x: function(x) - np.maximum(x, 0)


def relu_correction_grids(
    function: Function, span: tuple[float, float]
) -> tuple[Grid, Grid] | None:
    """The int16 input and output grids for a table of `function - ReLU`.

    It is None unless the function differs from ReLU only near zero, as GELU does.
    """
    values = _sampled(minus_relu(function), np.linspace(*span, 8193))
    result = Grid.spanning(values.min() * 1.1, values.max() * 1.1, 16)
    coarse = Grid(DType.INT16, result.scale * 64)
    low, high = without_flat_ends(minus_relu(function), span, coarse)
    if max(-low, high, result.span[1]) > max(-span[0], span[1]) / TUNING.min_range_per_correction:
        return None
    return Grid.spanning(low, high, 16), result


def table_sqnr(function: Function, sample: Array, source: Grid, result: Grid) -> float:
    """How well an int8 table gives the function on a sample, in decibels."""
    exact = np.nan_to_num(function(sample), posinf=0, neginf=0).astype(np.float64)
    rounded = function(source.dequantize(source.quantize(sample)))
    noise = np.square(result.dequantize(result.quantize(rounded)) - exact).sum()
    # A few outliers must not hide what the table does to all the rest.
    magnitudes = np.abs(exact)
    signal = np.square(
        np.minimum(magnitudes, np.quantile(magnitudes, TUNING.table_signal_quantile) or np.inf)
    ).sum()
    return float(10 * np.log10((signal + 1e-30) / (noise + 1e-35)))


def _table(x: Node, entries: Array) -> Node:
    return make(Op.TABLE, x, table=np.ascontiguousarray(entries, x.dtype.numpy))


def int8_lookup(x: Fixed, function: Function, result: Grid) -> Fixed:
    """From int8 to int8. Rounding to the two grids is the only error."""
    values = _sampled(function, x.grid.dequantize(np.arange(-128, 128)))
    return Fixed.on(_table(x.node, result.quantize(np.clip(values, *result.span))), result)


def int16_lookup(x: Fixed, function: Function, largest: float, policy: Policy) -> Fixed:
    """From int16 to int32, by interpolation. Results saturate at `largest`."""
    step = largest / 32767

    def levels(points: Array) -> Array:
        return np.clip(_sampled(function, points * x.scale) / step, -32767, 32767)

    if policy.has_wide_table_for(x.node):
        # Interpolating adds 7 bits to the result.
        entries = np.rint(levels((np.arange(SEGMENTS + 1.0) - SEGMENTS // 2) * SEGMENT_LENGTH))
        if np.abs(np.diff(entries)).max() > 32767:  # TABLE cannot climb further in one segment.
            entries, step = np.trunc(entries / 2), step * 2
        y = Fixed(_table(x.node, entries), step / 128, 0, float(np.abs(entries).max() * 128 + 1))
        return y if policy.cheap_wide_tables else on_grid(y, Grid(DType.INT16, step))

    # Three int8 tables give the two bytes of the value at the nearest knot, and the slope there.
    knots = np.arange(-128, 128) * 256.0
    index = on_grid(x, Grid(DType.INT8, x.scale * 256))
    values = np.rint(levels(knots))
    high = np.floor(values / 256)
    slopes = (levels(knots + 128) - levels(knots - 128)) / 256
    slope_step = max(float(np.abs(slopes).max()) / 127, 1e-12)
    offset = make(Op.SUB, as_int32(x).node, int32_at_scale(index, x.scale).node)
    slope = as_int32(Fixed(_table(index.node, np.rint(slopes / slope_step)), 1.0, 0, 127))
    parts = [
        Fixed(_table(index.node, high), step * 256, 0, 128),
        Fixed(_table(index.node, values - high * 256 - 128), step, -128, 255),
        Fixed(make(Op.MUL, slope.node, offset), step * slope_step, 0, 127 * 256),
    ]
    a, b, c = (int32_at_scale(part, step / 128) for part in parts)
    total = make(Op.ADD, make(Op.ADD, a.node, b.node), c.node)
    return Fixed(total, step / 128, 0, a.max_integer + b.max_integer + c.max_integer)


def _mantissa_and_exponent(total: Fixed) -> tuple[Fixed, Node]:
    """Split a positive integer into mantissa / 4**exponent, with a mantissa from 1/4 to 1.

    The mantissa has 31 fractional bits. A power of four has an exact square root.
    """
    node = total.node
    spare_bits = make(Op.SUB, make(Op.CLZ, node), int32_scalar(2, node))
    exponent = make(Op.ARITHMETIC_RIGHT_SHIFT, spare_bits, int32_scalar(1, node), round=True)
    shifted = make(Op.LOGICAL_LEFT_SHIFT, node, make(Op.ADD, exponent, exponent))
    return Fixed(shifted, 2.0**-31, 0, 2.0**31), exponent


def _of_mantissa(
    mantissa: Fixed, function: Function, largest: float, policy: Policy, precise: bool
) -> Fixed:
    """A function of a mantissa by table: a 16-bit one if that is cheap or `precise` is set."""
    if precise or policy.prefers_wide_table:
        return int16_lookup(on_grid(mantissa, _MANTISSA_GRID), function, largest, policy)
    x = on_grid(mantissa, Grid.spanning(0, 1, 8))
    return as_int32(int8_lookup(x, function, Grid.spanning(0, largest, 8)))


def _by_one_table(total: Fixed, function: Function, minimum: float, policy: Policy) -> Fixed | None:
    """A monotonic function of a positive total, if it varies too little to need an exponent."""
    if total.max_real > _MAX_RANGE_FOR_ONE_TABLE * minimum or not policy.fuses_rescales:
        return None
    x = on_grid(total, Grid.spanning(0, total.max_real, 16))
    # The first segment that is read starts below the minimum.
    least = minimum - SEGMENT_LENGTH * x.scale
    largest = float(np.abs(function(np.array([least, total.max_real]))).max())
    return as_int32(int16_lookup(x, lambda v: function(np.maximum(v, least)), largest, policy))


def inverse_root(total: Fixed, policy: Policy, precise: bool) -> Fixed:
    """1 / sqrt(total), for any total of at least one step."""
    mantissa, exponent = _mantissa_and_exponent(total)
    root = _of_mantissa(
        mantissa, lambda v: np.maximum(v, _MIN_MANTISSA) ** -0.5, _MAX_INVERSE_ROOT, policy, precise
    )
    root = as_int32(root, 2.0**15)
    node = make(Op.LOGICAL_LEFT_SHIFT, root.node, exponent)
    return Fixed(node, root.scale / np.sqrt(2.0**31 * total.scale), 0, root.max_integer * 2.0**15)


def reciprocal(total: Fixed, minimum: float, policy: Policy, precise: bool) -> Fixed:
    """1 / total, for a total that is never below `minimum`."""
    if direct := _by_one_table(total, np.reciprocal, minimum, policy):
        return direct
    dynamic_range = total.max_real / minimum
    can_divide = not objection(make(Op.INTDIV, total.node, total.node), policy.target)
    can_divide = can_divide and dynamic_range <= _MAX_RANGE_TO_DIVIDE
    if can_divide and total.node.size <= policy.most_divisions:
        # The divisor and the quotient share 30 bits.
        total = int32_at_scale(total, max(total.scale, minimum * np.sqrt(dynamic_range) / 2**15))
        node = make(Op.INTDIV, int32_scalar(1 << 30, total.node), total.node)
        return Fixed(node, 2.0**-30 / total.scale, 0, 2.0**30 * total.scale / minimum * 1.01)
    total = int32_at_scale(total, total.max_real / RESCALE_LIMIT)
    mantissa, exponent = _mantissa_and_exponent(total)
    inverse = _of_mantissa(
        mantissa,
        lambda v: 1 / np.maximum(v, _MIN_MANTISSA),
        _MAX_RECIPROCAL,
        policy,
        precise or can_divide,
    )
    inverse = as_int32(inverse, minimum / total.scale)
    node = make(Op.LOGICAL_LEFT_SHIFT, inverse.node, make(Op.ADD, exponent, exponent))
    scale = inverse.scale / (2.0**31 * total.scale)
    return Fixed(node, scale, 0, 1.02 / minimum / scale)


def logarithm(total: Fixed, policy: Policy, minimum: float) -> Fixed:
    """log(total), for a total that is never below `minimum`."""
    if direct := _by_one_table(total, np.log, minimum, policy):
        return direct
    mantissa, exponent = _mantissa_and_exponent(total)
    mantissa_log = _of_mantissa(
        mantissa,
        lambda v: np.log(np.maximum(v, _MIN_MANTISSA)),
        _MAX_LOGARITHM,
        policy,
        precise=True,
    )
    mantissa_log = as_int32(mantissa_log)
    exponent_log = make(
        Op.MUL, exponent, int32_scalar(round(np.log(4) / mantissa_log.scale), exponent)
    )
    offset = np.log(2.0**31 * total.scale) / mantissa_log.scale
    node = make(
        Op.ADD,
        make(Op.SUB, mantissa_log.node, exponent_log),
        int32_scalar(round(offset), exponent_log),
    )
    return Fixed(
        node,
        mantissa_log.scale,
        0,
        mantissa_log.max_integer + 15 * np.log(4) / mantissa_log.scale + abs(offset),
    )
