"""Elementwise arithmetic and reductions, which work in int32, and functions, which are tables."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from lowering.bounds import magnitude
from lowering.build import (
    cast,
    rebuilt,
    reshape,
    scalar_value,
    split_constant,
    squarest_divisor,
    unbroadcast,
)
from lowering.composites import Composite
from lowering.registry import Unsupported
from quantizer.calibration.finite_masks import result_at
from quantizer.forms.affine import in_one_step
from quantizer.forms.builder import Builder, form
from quantizer.forms.dense_tables import dense_lookup
from quantizer.forms.fixed_point import (
    Fixed,
    as_int32,
    clamped,
    depthwise_sum,
    int32_scalar,
    multiplied,
    on_grid,
    picked_on_grid,
    scaled_for_adder,
    summed,
    times_constant,
)
from quantizer.forms.gated import gated
from quantizer.forms.integers import graded_lookup, in_integers, is_looked_up, looked_up
from quantizer.forms.tables import int8_lookup, int16_lookup, minus_relu
from quantizer.grids import Grid
from tosa_ref import Array, DType, Node, const, make
from tosa_ref.ir.operators import COMPARISONS, Op

# Two integers up to this size have a product that fits in int32.
_MAX_FACTOR = 2.0**15


@form(Op.ADD, Op.SUB)
def add(builder: Builder, node: Node) -> Fixed:
    if all(v.op != Op.CONST for v in node.inputs) and (exact := in_integers(builder, node)):
        return exact
    if affine := in_one_step(builder, node):
        return affine
    x, y = _fused_summands(builder, node) or builder.aligned(
        node.inputs, builder.ranges.mask_magnitudes.get(node, 0)
    )
    return Fixed(make(node.op, x.node, y.node), x.scale, 0, x.max_integer + y.max_integer)


def _fused_summands(builder: Builder, node: Node) -> list[Fixed] | None:
    """Operands scaled just as the device's adder scales them, so that the sum takes one pass."""
    if (shifts := builder.policy.adder_shifts) is None:
        return None
    bits = max(
        (builder.full_precision(v).dtype.bits for v in node.inputs if v.op != Op.CONST), default=16
    )
    values = [
        builder.on_own_grid(v, min(bits, 16)) if v.op == Op.CONST else builder.full_precision(v)
        for v in node.inputs
    ]
    if bits > 16 or any(np.ndim(x.scale) for x in values):
        return None
    return scaled_for_adder(values, shifts)


@form(Op.MAXIMUM, Op.MINIMUM, Op.SELECT)
def choose(builder: Builder, node: Node) -> Fixed:
    grid = builder.plan.grids[node]
    is_narrow = (
        grid and grid.bits <= 16 and not grid.per_channel and builder.policy.result_bits < 32
    )
    if grid and is_narrow and node.op != Op.SELECT and node not in builder.ranges.mask_magnitudes:
        x, y = (builder.on_exact_grid(operand, grid) for operand in node.inputs)
        return picked_on_grid(node.op, x, y, grid)
    x, y = builder.aligned(node.inputs[-2:], builder.ranges.mask_magnitudes.get(node, 0))
    chosen = rebuilt(node, (*map(builder.unquantized, node.inputs[:-2]), x.node, y.node))
    return Fixed(chosen, x.scale, 0, max(x.max_integer, y.max_integer))


@form(*COMPARISONS)
def compare(builder: Builder, node: Node) -> Node:
    stand_ins = builder.ranges.stand_ins
    computed = [v for v in node.inputs if v.op != Op.CONST]
    masked = [v for v in computed if v in stand_ins.magnitudes]
    if not masked or len(computed) > 1:
        return make(node.op, *(v.node for v in builder.aligned(node.inputs)))
    # All masks are clamped to one magnitude, and the constant is put in its place beside that.
    threshold, values = stand_ins.threshold(masked[0]), stand_ins.values[masked[0]]
    operands = [
        const(_beside_masks(unbroadcast(v.array), values, threshold), v.dtype)
        if v.op == Op.CONST
        else v
        for v in node.inputs
    ]
    aligned = builder.aligned(operands)
    end = int(aligned[0].grid.quantize(np.float32(threshold)))
    x, y = (clamped(v, -end, end) if old in masked else v for old, v in zip(operands, aligned))
    return make(node.op, x.node, y.node)


def _beside_masks(constant: Array, masks: Collection[float], threshold: float) -> Array:
    """A constant that compares with masks at `threshold` as it does with their true values."""
    placed = constant.astype(np.float64).clip(-threshold, threshold)
    for sign in (-1, 1):
        if sizes := [np.float32(sign * value) for value in masks if sign * value > 0]:
            is_far = sign * constant >= threshold
            placed = np.where(is_far & (sign * constant < min(sizes)), 0.9 * placed, placed)
            placed = np.where(is_far & (sign * constant > max(sizes)), 1.1 * placed, placed)
    return placed


@form(Composite.FMOD)
def remainder(builder: Builder, node: Node) -> Fixed:
    """On one scale, the integers' own remainder is exact, however large the quotient."""
    a, b = builder.aligned(node.inputs)
    is_zero = make(Op.EQUAL, b.node, int32_scalar(0, b.node))
    divisor = make(Op.ADD, b.node, cast(is_zero, DType.INT32))
    multiple = make(Op.MUL, make(Op.INTDIV, a.node, divisor), divisor)
    return b.with_node(make(Op.SUB, a.node, multiple))


@form(Op.ABS)
def absolute(builder: Builder, node: Node) -> Fixed:
    x = as_int32(builder.full_precision(node.inputs[0]))
    return x.with_node(make(Op.ABS, x.node))


@form(Op.NEGATE)
def negate(builder: Builder, node: Node) -> Fixed:
    return _negated(builder.full_precision(node.inputs[0]))


def _negated(x: Fixed) -> Fixed:
    x = as_int32(x)
    return x.with_node(make(Op.SUB, int32_scalar(0, x.node), x.node))


@form(Op.MUL)
def multiply(builder: Builder, node: Node) -> Fixed:
    # A scalar factor needs no operator, since it only changes the scale.
    for position, other in enumerate(reversed(node.inputs)):
        if factor := scalar_value(other):
            x = builder.operand(node, position)
            x = _negated(x) if factor < 0 else x
            return replace(x, scale=x.scale * min(abs(factor), 1e38))
    if affine := in_one_step(builder, node):
        return affine
    if pair := split_constant(node):
        constant = next(v for v in node.inputs if v is not pair[0])
        x = builder.factor_of_constant(_factor(builder, node, pair[0]))
        return times_constant(x, np.broadcast_to(builder.constant_values(constant), constant.shape))
    for exact, other in (node.inputs, node.inputs[::-1]):
        if is_looked_up(builder, exact):
            # One over a length spans too much for 16 bits, so it keeps all of its own.
            x, y = looked_up(builder, exact), as_int32(builder.full_precision(other))
            return multiplied(y, x, x.max_real * y.max_real)
    x, y = (_factor(builder, node, operand) for operand in node.inputs)
    if not x.dtype is y.dtype is DType.INT16:
        x, y = as_int32(x), as_int32(y)
    return Fixed(make(Op.MUL, x.node, y.node), x.scale * y.scale, 0, x.max_integer * y.max_integer)


def _factor(builder: Builder, product: Node, node: Node) -> Fixed:
    """An operand of MUL, within 16 bits so that the product fits in 32."""
    x = builder.full_precision(node)
    return (
        x
        if np.ndim(x.scale) == 0 and x.max_integer <= _MAX_FACTOR
        else builder.narrowed(product, node, 16)
    )


@form(Op.REDUCE_SUM)
def total(builder: Builder, node: Node) -> Fixed:
    return summed(builder.full_precision(node.inputs[0]), node.attrs["axis"])


@form(Composite.MEAN)
def mean(builder: Builder, node: Node) -> Fixed:
    x = builder.full_precision(node.inputs[0])
    is_narrow = x.dtype.bits <= 16 and not np.ndim(x.scale)
    return (
        _pooled(x) if builder.policy.pools(node) and is_narrow else averaged(x, node.attrs["axes"])
    )


def _pooled(x: Fixed) -> Fixed:
    """An image's mean in 16 bits: a depthwise convolution sums the rows, and a pool the columns.

    One pool over the whole image takes up to ten times the cycles, and rounds at the input's scale.
    """
    _, height, width, channels = x.node.shape
    if height == 1:
        height = squarest_divisor(width)
        width //= height
    image = x.with_node(reshape(x.node, (1, height, width, channels)))
    sums = Fixed(depthwise_sum(image, (height, 1)), x.scale / height, 0, x.max_integer * height)
    row = on_grid(sums, Grid.spanning(0, x.max_real, 16))
    window = {"kernel": (1, width), "stride": (1, 1), "pad": (0, 0, 0, 0)}
    return row.with_node(make(Op.AVG_POOL2D, row.node, **window)) if width > 1 else row


def averaged(x: Fixed, axes: tuple[int, ...]) -> Fixed:
    for axis in reversed(axes):
        length, x = x.node.shape[axis], summed(x, axis)
        x = replace(x, scale=x.scale / length)
    return x


@form(Op.ARGMAX)
def argmax(builder: Builder, node: Node) -> Node:
    x, axis = builder.reducible(node, builder.full_precision(node.inputs[0])), node.attrs["axis"]
    if x.dtype is not DType.INT8 or np.ndim(x.scale):
        # ARGMAX takes int8. Once the maximum is subtracted, saturating to int8 adds no ties.
        x = on_grid(minus_maximum(x, axis), Grid(DType.INT8, as_int32(x).scale))
    return make(Op.ARGMAX, x.node, axis=axis)


def minus_maximum(x: Fixed, axis: int) -> Fixed:
    """Each element minus the maximum along an axis."""
    # Narrow types are reduced as they are, since not every device can reduce int32.
    x = x if x.dtype.bits <= 16 and not np.ndim(x.scale) else as_int32(x)
    difference = make(Op.SUB, as_int32(x).node, as_int32(greatest(x, axis)).node)
    return Fixed(difference, x.scale, 0, 2 * x.max_integer)


def greatest(x: Fixed, axis: int) -> Fixed:
    return x.with_node(make(Op.REDUCE_MAX, x.node, axis=axis))


@form(Op.CAST)
def convert(builder: Builder, node: Node) -> Fixed | Node:
    x = node.inputs[0]
    if not x.dtype.is_float:
        return Fixed(
            cast(builder.unquantized(x), DType.INT32),
            1.0,
            0,
            max(magnitude(builder.ranges.integers.bounds[x]), 1),
        )
    value = as_int32(builder.full_precision(x))
    if node.dtype is DType.BOOL:
        return make(Op.LOGICAL_NOT, make(Op.EQUAL, value.node, int32_scalar(0, value.node)))
    raise Unsupported("an integer computed from quantized floats would not be exact")


@form(Composite.FUNCTION)
def function(builder: Builder, node: Node) -> Fixed:
    if node in builder.ranges.lookups:
        return looked_up(builder, node)
    if node in builder.ranges.integers.graded and node not in builder.ranges.mask_magnitudes:
        return graded_lookup(builder, node)
    if masks := builder.ranges.stand_ins.replaced.get(node):
        return _replacing_masks(builder, node, masks)
    if node in builder.plan.gates:
        return gated(builder, node)
    if node in builder.plan.relu_corrections:
        return _relu_plus_correction(builder, node, *builder.plan.relu_corrections[node])
    x, chain, result = (
        builder.operand(node),
        node.attrs["chain"],
        builder.plan.table_output_grid(node),
    )
    interpolates = node in builder.plan.interpolated
    if interpolates and x.dtype is DType.INT8:
        x = on_grid(x, Grid(DType.INT16, x.scale / 128))
    elif x.dtype is DType.INT32:
        x = on_grid(x, Grid.spanning(-x.max_real, x.max_real, 16))
    if result is None:
        # Without calibration, the result's range is what the function gives over the input's grid.
        values = np.nan_to_num(chain(np.linspace(*x.grid.span, 1025)), posinf=0, neginf=0)
        result = Grid.spanning(values.min(), values.max(), 16 if interpolates else 8)
    if interpolates:
        dense = dense_lookup(builder, node, x, result)
        return dense or int16_lookup(x, chain, result.span[1], builder.policy)
    return int8_lookup(x, chain, result)


def _replacing_masks(builder: Builder, node: Node, masks: Collection[float]) -> Fixed:
    """A function that looks for masks. Its table takes what stands for a mask as the mask."""
    threshold = builder.ranges.stand_ins.threshold(node.inputs[0])

    def function(x: Array) -> Array:
        for value in masks:
            x = np.where(math.copysign(1, value) * x >= threshold, value, x)
        return result_at(node, x)

    x = on_grid(builder.full_precision(node.inputs[0]), Grid.spanning(0, 1.05 * threshold, 16))
    span = builder.ranges.expected_range(node, 16) or (0, threshold)
    return int16_lookup(x, function, magnitude(span) or 1, builder.policy)


def _relu_plus_correction(builder: Builder, node: Node, source: Grid, result: Grid) -> Fixed:
    """An exact ReLU plus a table of the difference, so that outliers do not coarsen the table."""
    x, difference = (
        as_int32(builder.full_precision(node.inputs[0])),
        minus_relu(node.attrs["chain"]),
    )
    if builder.policy.has_wide_table:
        correction = int16_lookup(on_grid(x, source), difference, result.span[1], builder.policy)
    else:
        source, result = (Grid.spanning(*grid.span, 8) for grid in (source, result))
        correction = int8_lookup(on_grid(x, source), difference, result)
    relu, correction = builder.aligned([clamped(x, 0, np.inf), correction])
    return Fixed(
        make(Op.ADD, relu.node, correction.node),
        correction.scale,
        0,
        relu.max_integer + correction.max_integer,
    )
