"""Functions of one integer, by TABLE."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from quantizer.forms.fixed_point import ROOM, Fixed, int32, on_grid, plain, widened
from quantizer.grids import Grid
from quantizer.policy import Policy
from tosa_ref import Array, DType, Node, make, objection
from tosa_ref.ir.operators import Op

Function: TypeAlias = Callable[[Array], Array]
_MOST_TERMS_TO_DIVIDE = 2048


def _sampled(function: Function, points: Array) -> Array:
    """Where the function is undefined, it takes the values of the nearest points where it is."""
    with np.errstate(all="ignore"):
        values = np.clip(np.asarray(function(points), np.float64), -1e300, 1e300)
    defined = ~np.isnan(values)
    return np.interp(points, points[defined], values[defined]) if defined.any() else 0 * points


def trimmed(function: Function, span: tuple[float, float], result: Grid) -> tuple[float, float]:
    """The span, less its ends where the function is flat: saturating there changes nothing."""
    points = np.linspace(*span, 2049)
    values = np.clip(_sampled(function, points), *result.span)
    low, high = (np.flatnonzero(abs(values - values[end]) > result.scale / 4) for end in (0, -1))
    if not len(low) or not len(high):
        return span
    return float(points[low[0] - 1]), float(points[high[-1] + 1])


def beside_relu(function: Function) -> Function:
    return lambda x: function(x) - np.maximum(x, 0)


def bend(function: Function, span: tuple[float, float]) -> tuple[Grid, Grid] | None:
    """If a function is ReLU but for a bend near zero, as GELU is, the int16 grids of that bend."""
    values = _sampled(beside_relu(function), np.linspace(*span, 8193))
    result = Grid.spanning(values.min() * 1.1, values.max() * 1.1, 16)
    coarse = Grid(DType.INT16, result.scale * 64)
    low, high = trimmed(beside_relu(function), span, coarse)
    if max(-low, high, result.span[1]) > max(-span[0], span[1]) / 3:
        return None
    return Grid.spanning(low, high, 16), result


def table_sqnr(function: Function, sample: Array, source: Grid, result: Grid) -> float:
    """How well an int8 table gives the function on a sample, in decibels."""
    exact = np.nan_to_num(function(sample), posinf=0, neginf=0).astype(np.float64)
    rounded = function(source.dequantize(source.quantize(sample)))
    noise = np.square(result.dequantize(result.quantize(rounded)) - exact).sum()
    # A few outliers must not hide what the table does to all the rest.
    sizes = np.abs(exact)
    signal = np.square(np.minimum(sizes, np.quantile(sizes, 0.95) or np.inf)).sum()
    return float(10 * np.log10((signal + 1e-30) / (noise + 1e-35)))


def _table(x: Node, entries: Array) -> Node:
    return make(Op.TABLE, x, table=np.ascontiguousarray(entries, x.dtype.numpy))


def narrow_lookup(x: Fixed, function: Function, result: Grid) -> Fixed:
    """From int8 to int8: exact, but for the two grids."""
    values = _sampled(function, x.grid.dequantize(np.arange(-128, 128)))
    return Fixed.on(_table(x.node, result.quantize(np.clip(values, *result.span))), result)


def wide_lookup(x: Fixed, function: Function, largest: float, policy: Policy) -> Fixed:
    """From int16 to int32, by interpolation. Results saturate at `largest`."""
    step = largest / 32767

    def levels(points: Array) -> Array:
        return np.clip(_sampled(function, points * x.scale) / step, -32767, 32767)

    if policy.has_wide_table:
        entries = np.rint(levels(np.arange(-256, 257) * 128.0))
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
    offset = make(Op.SUB, plain(x).node, widened(index, x.scale).node)
    slope = plain(Fixed(_table(index.node, np.rint(slopes / slope_step)), 1.0, 0, 127))
    parts = [
        Fixed(_table(index.node, high), step * 256, 0, 128),
        Fixed(_table(index.node, values - high * 256 - 128), step, -128, 255),
        Fixed(make(Op.MUL, slope.node, offset), step * slope_step, 0, 127 * 256),
    ]
    a, b, c = (widened(part, step / 128) for part in parts)
    total = make(Op.ADD, make(Op.ADD, a.node, b.node), c.node)
    return Fixed(total, step / 128, 0, a.peak + b.peak + c.peak)


def _normalized(total: Fixed) -> tuple[Fixed, Node]:
    """A positive integer as m / 4**k, with m from 1/4 to 1 in int16: (m, k)."""
    node = total.node
    zeros = make(Op.SUB, make(Op.CLZ, node), int32(2, node))
    quarters = make(Op.ARITHMETIC_RIGHT_SHIFT, zeros, int32(1, node), round=True)
    shifted = make(Op.LOGICAL_LEFT_SHIFT, node, make(Op.ADD, quarters, quarters))
    return Fixed(shifted, 2.0**-31, 0, 2.0**31), quarters


def _of_mantissa(m: Fixed, function: Function, largest: float, policy: Policy, fine: bool) -> Fixed:
    if fine or policy.prefers_wide_table:
        return wide_lookup(on_grid(m, Grid(DType.INT16, 1 / 32000)), function, largest, policy)
    x = on_grid(m, Grid.spanning(0, 1, 8))
    return plain(narrow_lookup(x, function, Grid.spanning(0, largest, 8)))


def inverse_root(total: Fixed, policy: Policy, fine: bool) -> Fixed:
    """1 / sqrt(total), for any total of at least one step."""
    m, quarters = _normalized(total)
    root = _of_mantissa(m, lambda v: np.maximum(v, 0.24) ** -0.5, 2.05, policy, fine)
    root = plain(root, 2.0**15)
    node = make(Op.LOGICAL_LEFT_SHIFT, root.node, quarters)
    return Fixed(node, root.scale / np.sqrt(2.0**31 * total.scale), 0, root.peak * 2.0**15)


def reciprocal(total: Fixed, least: float, policy: Policy, fine: bool) -> Fixed:
    """1 / total, for a total that is never below `least`."""
    terms = total.worst / least
    if terms <= _MOST_TERMS_TO_DIVIDE and not objection(
        make(Op.INTDIV, total.node, total.node), policy.target
    ):
        # The divisor and the quotient share 30 bits.
        total = widened(total, max(total.scale, least * np.sqrt(terms) / 2**15))
        node = make(Op.INTDIV, int32(1 << 30, total.node), total.node)
        return Fixed(node, 2.0**-30 / total.scale, 0, 2.0**30 * total.scale / least * 1.01)
    total = widened(total, total.worst / ROOM)
    m, quarters = _normalized(total)
    inverse = _of_mantissa(m, lambda v: 1 / np.maximum(v, 0.24), 4.2, policy, fine)
    inverse = plain(inverse, least / total.scale)
    node = make(Op.LOGICAL_LEFT_SHIFT, inverse.node, make(Op.ADD, quarters, quarters))
    scale = inverse.scale / (2.0**31 * total.scale)
    return Fixed(node, scale, 0, 1.02 / least / scale)


def logarithm(total: Fixed, policy: Policy) -> Fixed:
    """log(total), for any total of at least one step."""
    m, quarters = _normalized(total)
    part = _of_mantissa(m, lambda v: np.log(np.maximum(v, 0.24)), 1.5, policy, fine=True)
    part = plain(part)
    whole = make(Op.MUL, quarters, int32(round(np.log(4) / part.scale), quarters))
    offset = np.log(2.0**31 * total.scale) / part.scale
    node = make(Op.ADD, make(Op.SUB, part.node, whole), int32(round(offset), whole))
    return Fixed(node, part.scale, 0, part.peak + 15 * np.log(4) / part.scale + abs(offset))
