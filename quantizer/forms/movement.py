"""Operators that keep the grid of their operand: movement, pools, clamps and pins."""

import numpy as np

from lowering.build import build, rebuilt
from lowering.composites import Composite
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, as_int32, clamped, int32_scalar, requantized
from quantizer.grids import Grid
from quantizer.tuning import TUNING
from tosa_ref import DType, Node, const, make, supports
from tosa_ref.ir.operators import JOINING, MOVEMENT, Op


@form(*MOVEMENT, Op.MAX_POOL2D, Op.REDUCE_MAX, Op.REDUCE_MIN)
def move(builder: Builder, node: Node) -> Fixed:
    x = builder.movable_operand(node)
    if node.op in (Op.REDUCE_MAX, Op.REDUCE_MIN):
        x = builder.reducible(node, x)
    if node.op == Op.MAX_POOL2D and not supports(builder.target, node.op, x.dtype):
        x = builder.narrowed(
            node, node.inputs[0], 16 if supports(builder.target, node.op, DType.INT16) else 8
        )
    return x.with_node(rebuilt(node, (x.node,)))


@form(Op.PAD)
def pad(builder: Builder, node: Node) -> Fixed:
    fill, grid = node.attrs["pad_const"], builder.plan.grids[node]
    if not fill or grid is None:
        x = builder.movable_operand(node)
        return x.with_node(rebuilt(node, (x.node,), pad_const=x.zero_point))
    x = builder.on_exact_grid(node.inputs[0], grid)
    return x.with_node(rebuilt(node, (x.node,), pad_const=int(grid.quantize(fill))))


@form(*JOINING)
def join(builder: Builder, node: Node) -> Fixed:
    floats = [operand for operand in node.inputs if operand.dtype.is_float]
    grid = builder.plan.grids[node]
    if grid is None:
        parts = builder.aligned(floats, builder.ranges.mask_magnitudes.get(node, 0))
    else:
        parts = [builder.on_exact_grid(operand, grid) for operand in floats]
    if grid and grid.bits == 16 and node.op == Op.CONCAT:
        # The specification has CONCAT of int16, but Arm's profile check refuses it.
        parts = [as_int32(part) for part in parts]
    new = {operand: part.node for operand, part in zip(floats, parts)}
    joined = rebuilt(node, tuple(new.get(v) or builder.unquantized(v) for v in node.inputs))
    return max(parts, key=lambda part: part.max_integer).with_node(joined)


@form(Op.GATHER)
def gather(builder: Builder, node: Node) -> Fixed:
    table, indices = node.inputs[0], builder.unquantized(node.inputs[1])
    planned = builder.plan.grids[node]
    if table in builder.plan.tied_tables.values() and builder.plan.bits(node) != 16:
        return _int8_embedding(builder, table, indices)
    if table.op != Op.CONST or (planned and planned.bits == 8):
        x = builder.movable_operand(node)
        return x.with_node(make(Op.GATHER, x.node, indices))
    if (
        builder.plan.bits(node) == 16
        or table.size < TUNING.min_int8_embedding_size
        or table.shape[2] < TUNING.min_int8_embedding_row
    ):
        x = builder.on_own_grid(table, 16)
        return x.with_node(make(Op.GATHER, x.node, indices))
    return _int8_embedding(builder, table, indices)


def _int8_embedding(builder: Builder, table: Node, indices: Node) -> Fixed:
    """Gathers int8 rows, and an int16 scale for each row, and multiplies the two."""
    levels, factors, unit = builder.int8_rows(table)
    stored = np.broadcast_to(levels, table.shape), np.broadcast_to(factors, (*table.shape[:2], 1))
    rows, scales = (
        make(Op.GATHER, const(a, t), indices) for a, t in zip(stored, (DType.INT8, DType.INT16))
    )
    product = make(Op.MUL, build(Op.CAST, rows, out_type=DType.INT16), scales)
    return Fixed(product, unit, 0, 127 * 32767)


@form(Op.RESIZE)
def resize(builder: Builder, node: Node) -> Fixed:
    x = builder.movable_operand(node)
    if not supports(builder.target, Op.RESIZE, x.dtype):
        x = builder.narrowed(node, node.inputs[0], 8)
    attrs = {name: node.attrs[name] for name in ("scale", "offset", "border", "mode")}
    resized = make(Op.RESIZE, x.node, **attrs)
    if node.attrs["mode"] == "NEAREST":
        return x.with_node(resized)
    # RESIZE leaves its result multiplied by the sum of the four weights, zero point included.
    total = node.attrs["scale"][0] * node.attrs["scale"][2]
    return x.with_node(requantized(resized, 1 / total, x.dtype))


@form(Op.CLAMP)
def clamp(builder: Builder, node: Node) -> Fixed:
    return _clamp_to(
        builder, builder.movable_operand(node), node.attrs["min_val"], node.attrs["max_val"]
    )


def _clamp_to(builder: Builder, x: Fixed, low: float, high: float) -> Fixed:
    if x.dtype is not DType.INT32:
        least, greatest = x.dtype.limits
        # With a scale for each channel, the grid was chosen so that one pair of ends serves all.
        ends = int(x.grid.quantize(low).min()), int(x.grid.quantize(high).max())
        if ends == (least, greatest):
            return x
        overlaps = np.all(x.grid.span[0] <= high) and np.all(low <= x.grid.span[1])
        if overlaps and supports(builder.target, Op.CLAMP, x.dtype):
            return x.with_node(make(Op.CLAMP, x.node, min_val=ends[0], max_val=ends[1]))
    # Clamp in int32, on a scale that also holds an interval that lies outside the tensor's range.
    largest_end = max(x.max_real, low, -high)
    x = as_int32(x, 2.0**28 * x.max_real / largest_end) if largest_end > x.max_real else as_int32(x)
    return clamped(x, low / x.scale, high / x.scale)


@form(Composite.PIN)
def pin(builder: Builder, node: Node) -> Fixed:
    grid = Grid.of_pin(node)
    low, high = (
        (node.attrs[end] - node.attrs["zero_point"]) * grid.scale for end in ("low", "high")
    )
    return _clamp_to(builder, builder.on_exact_grid(node.inputs[0], grid), low, high)


@form(Composite.QUANTIZE)
def quantize(builder: Builder, node: Node) -> Node:
    levels = as_int32(pin(builder, node)).node
    return make(Op.ADD, levels, int32_scalar(node.attrs["zero_point"], levels))
