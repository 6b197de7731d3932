"""Elementwise arithmetic and reductions, which work in int32, and functions, which are tables."""

from dataclasses import replace

import numpy as np

from lowering.bounds import Bounds, magnitude
from lowering.build import cast, rebuilt, scalar_value, split_constant
from lowering.composites import Composite
from lowering.registry import Unsupported
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, clamped, int32, on_grid, plain, requantized, summed
from quantizer.forms.tables import beside_relu, narrow_lookup, wide_lookup
from quantizer.grids import Grid
from tosa_ref import DType, Node, const, make
from tosa_ref.ir.operators import COMPARISONS, Op

_FACTOR_PEAK = 2.0**15


@form(Op.ADD, Op.SUB)
def add(b: Builder, node: Node) -> Fixed:
    x, y = _fused_summands(b, node) or b.aligned(node.inputs, b.ranges.depths.get(node, 0))
    return Fixed(make(node.op, x.node, y.node), x.scale, 0, x.peak + y.peak)


def _fused_summands(b: Builder, node: Node) -> list[Fixed] | None:
    """Operands scaled just as the device's adder scales them, so that the sum takes one pass."""
    if (shifts := b.policy.adder_shifts) is None:
        return None
    bits = max((b.wide(v).dtype.bits for v in node.inputs if v.op != Op.CONST), default=16)
    values = [b.narrow(v, min(bits, 16)) if v.op == Op.CONST else b.wide(v) for v in node.inputs]
    if bits > 16 or any(np.ndim(x.scale) for x in values):
        return None
    coarsest = max(x.scale for x in values)
    alike = all(x.scale == coarsest for x in values)
    scale = coarsest / 2 ** (
        shifts.otherwise if bits == 16 or alike else shifts.unlike_8_bit_scales
    )
    return [
        Fixed(
            requantized(x.node, x.scale / scale, DType.INT32, x.zero_point),
            scale,
            0,
            x.peak * x.scale / scale + 1,
        )
        for x in values
    ]


@form(Op.MAXIMUM, Op.MINIMUM, Op.SELECT)
def choose(b: Builder, node: Node) -> Fixed:
    x, y = b.aligned(node.inputs[-2:], b.ranges.depths.get(node, 0))
    chosen = rebuilt(node, (*map(b.real, node.inputs[:-2]), x.node, y.node))
    return Fixed(chosen, x.scale, 0, max(x.peak, y.peak))


@form(*COMPARISONS)
def compare(b: Builder, node: Node) -> Node:
    # An infinite constant must meet the masks of the other side, which are at its depth or beyond.
    computed = [v for v in node.inputs if v.op != Op.CONST]
    depth = max((b.ranges.depths.get(v, 0) for v in computed), default=0) * 0.9
    x, y = b.aligned(node.inputs, depth)
    if depth:
        x, y = (clamped(v, -depth / v.scale, depth / v.scale) for v in (x, y))
    return make(node.op, x.node, y.node)


@form(Op.ABS)
def absolute(b: Builder, node: Node) -> Fixed:
    x = plain(b.wide(node.inputs[0]))
    return x.holding(make(Op.ABS, x.node))


@form(Op.NEGATE)
def negate(b: Builder, node: Node) -> Fixed:
    return _negated(b.wide(node.inputs[0]))


def _negated(x: Fixed) -> Fixed:
    x = plain(x)
    return x.holding(make(Op.SUB, int32(0, x.node), x.node))


@form(Op.MUL)
def multiply(b: Builder, node: Node) -> Fixed:
    for position, other in enumerate(reversed(node.inputs)):
        if factor := scalar_value(other):
            x = b.operand(node, position)
            x = _negated(x) if factor < 0 else x
            return replace(x, scale=x.scale * min(abs(factor), 1e38))
    if pair := split_constant(node):
        return _times_constant(
            b, _factor(b, pair[0]), next(v for v in node.inputs if v is not pair[0])
        )
    x, y = (_factor(b, operand) for operand in node.inputs)
    if not x.dtype is y.dtype is DType.INT16:
        x, y = plain(x), plain(y)
    return Fixed(make(Op.MUL, x.node, y.node), x.scale * y.scale, 0, x.peak * y.peak)


def _factor(b: Builder, node: Node) -> Fixed:
    """Within 16 bits, so that a product fits in 32."""
    x = b.wide(node)
    return x if np.ndim(x.scale) == 0 and x.peak <= _FACTOR_PEAK else b.narrow(node, 16)


def _times_constant(b: Builder, x: Fixed, constant: Node) -> Fixed:
    values = b.constant(constant)
    x = x if x.dtype is DType.INT16 else plain(x)
    peak = float(min(2**30 // max(x.peak, 1), x.dtype.limits[1], 2**24))
    grid = Grid(x.dtype, (float(np.abs(values).max()) or 1) / peak)
    factors = const(np.broadcast_to(grid.quantize(values), constant.shape), x.dtype)
    return Fixed(make(Op.MUL, x.node, factors), x.scale * grid.scale, 0, x.peak * peak)


@form(Op.REDUCE_SUM)
def total(b: Builder, node: Node) -> Fixed:
    return summed(b.wide(node.inputs[0]), node.attrs["axis"])


@form(Composite.MEAN)
def mean(b: Builder, node: Node) -> Fixed:
    return averaged(b.wide(node.inputs[0]), node.attrs["axes"])


def averaged(x: Fixed, axes: tuple[int, ...]) -> Fixed:
    for axis in reversed(axes):
        length, x = x.node.shape[axis], summed(x, axis)
        x = replace(x, scale=x.scale / length)
    return x


@form(Op.ARGMAX)
def argmax(b: Builder, node: Node) -> Node:
    x, axis = b.wide(node.inputs[0]), node.attrs["axis"]
    if x.dtype is not DType.INT8 or np.ndim(x.scale):
        # Only the greatest of each row stays at zero, so int8 makes no ties.
        x = on_grid(below_the_greatest(x, axis), Grid(DType.INT8, plain(x).scale))
    return make(Op.ARGMAX, x.node, axis=axis)


def below_the_greatest(x: Fixed, axis: int) -> Fixed:
    """Each element less the greatest along an axis."""
    # Narrow types are reduced as they are, since not every device can reduce int32.
    x = x if x.dtype.bits <= 16 and not np.ndim(x.scale) else plain(x)
    greatest = plain(x.holding(make(Op.REDUCE_MAX, x.node, axis=axis)))
    return Fixed(make(Op.SUB, plain(x).node, greatest.node), x.scale, 0, 2 * x.peak)


@form(Op.CAST)
def convert(b: Builder, node: Node) -> Fixed | Node:
    x = node.inputs[0]
    if not x.dtype.is_float:
        return Fixed(cast(b.real(x), DType.INT32), 1.0, 0, max(magnitude(Bounds()[x]), 1))
    value = plain(b.wide(x))
    if node.dtype is DType.BOOL:
        return make(Op.LOGICAL_NOT, make(Op.EQUAL, value.node, int32(0, value.node)))
    raise Unsupported("an integer computed from quantized floats would not be exact")


@form(Composite.FUNCTION)
def function(b: Builder, node: Node) -> Fixed:
    if node in b.plan.bends:
        return _relu_and_bend(b, node, *b.plan.bends[node])
    x, chain, result = b.operand(node), node.attrs["chain"], b.plan.table_result(node)
    wide = node in b.plan.interpolated
    if wide and x.dtype is DType.INT8:
        x = on_grid(x, Grid(DType.INT16, x.scale / 128))
    elif x.dtype is DType.INT32:
        x = on_grid(x, Grid.spanning(-x.worst, x.worst, 16))
    if result is None:
        values = np.nan_to_num(chain(np.linspace(*x.grid.span, 1025)), posinf=0, neginf=0)
        result = Grid.spanning(values.min(), values.max(), 16 if wide else 8)
    if wide:
        return wide_lookup(x, chain, result.span[1], b.policy)
    return narrow_lookup(x, chain, result)


def _relu_and_bend(b: Builder, node: Node, source: Grid, result: Grid) -> Fixed:
    """Outliers take the straight part, which is exact, and leave the table's steps to the bend."""
    x, difference = plain(b.wide(node.inputs[0])), beside_relu(node.attrs["chain"])
    if b.policy.has_wide_table:
        bent = wide_lookup(on_grid(x, source), difference, result.span[1], b.policy)
    else:
        source, result = (Grid.spanning(*grid.span, 8) for grid in (source, result))
        bent = narrow_lookup(on_grid(x, source), difference, result)
    straight, bent = b.aligned([clamped(x, 0, np.inf), bent])
    return Fixed(make(Op.ADD, straight.node, bent.node), bent.scale, 0, straight.peak + bent.peak)
