"""Operators that keep the grid of their operand: movement, pools, clamps and pins."""

import numpy as np

from lowering.build import build, rebuilt
from lowering.composites import Composite
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, clamped, int32, plain, requantized
from quantizer.grids import Grid
from tosa_ref import DType, Node, const, make, supports
from tosa_ref.ir.operators import JOINING, MOVEMENT, Op

_LARGE_TABLE = 1 << 16


@form(*MOVEMENT, Op.MAX_POOL2D, Op.REDUCE_MAX, Op.REDUCE_MIN)
def move(b: Builder, node: Node) -> Fixed:
    x = b.movable(node)
    if node.op == Op.MAX_POOL2D and not supports(b.target, node.op, x.dtype):
        x = b.narrow(node.inputs[0], 16 if supports(b.target, node.op, DType.INT16) else 8)
    return x.holding(rebuilt(node, (x.node,)))


@form(Op.AVG_POOL2D)
def average(b: Builder, node: Node) -> Fixed:
    x = b.operand(node)
    window = {name: node.attrs[name] for name in ("kernel", "stride", "pad")}
    zero_points = {"input_zp": x.zero_point, "output_zp": x.zero_point}
    return x.holding(make(Op.AVG_POOL2D, x.node, **window, **zero_points))


@form(Op.PAD)
def pad(b: Builder, node: Node) -> Fixed:
    fill, grid = node.attrs["pad_const"], b.plan.grids[node]
    if not fill or grid is None:
        x = b.movable(node)
        return x.holding(rebuilt(node, (x.node,), pad_const=x.zero_point))
    x = b.exactly(node.inputs[0], grid)
    return x.holding(rebuilt(node, (x.node,), pad_const=int(grid.quantize(fill))))


@form(*JOINING)
def join(b: Builder, node: Node) -> Fixed:
    floats = [operand for operand in node.inputs if operand.dtype.is_float]
    grid = b.plan.grids[node]
    if grid is None:
        parts = b.aligned(floats, b.ranges.depths.get(node, 0))
    else:
        parts = [b.exactly(operand, grid) for operand in floats]
    if grid and grid.bits == 16 and node.op == Op.CONCAT:
        # The specification has CONCAT of int16, but Arm's profile check refuses it.
        parts = [plain(part) for part in parts]
    new = {operand: part.node for operand, part in zip(floats, parts)}
    joined = rebuilt(node, tuple(new.get(v) or b.real(v) for v in node.inputs))
    return max(parts, key=lambda part: part.peak).holding(joined)


@form(Op.GATHER)
def gather(b: Builder, node: Node) -> Fixed:
    table, indices = node.inputs[0], b.real(node.inputs[1])
    planned = b.plan.grids[node]
    if table.op != Op.CONST or (planned and planned.bits == 8):
        x = b.movable(node)
        return x.holding(make(Op.GATHER, x.node, indices))
    if b.plan.bits(node) == 16 or table.size < _LARGE_TABLE or table.shape[2] < 16:
        x = b.narrow(table, 16)
        return x.holding(make(Op.GATHER, x.node, indices))
    # A large embedding is int8 with a scale for each row, which is looked up beside it.
    values = b.constant(table)
    sizes = np.maximum(values.max(2, keepdims=True), -values.min(2, keepdims=True))
    unit = max(float(sizes.max()), 1e-30) / 32767
    factors = np.maximum(np.ceil(sizes / np.float32(unit)), 1).clip(max=32767)
    levels = np.empty(values.shape, np.int8)
    for start in range(0, values.shape[1], 1024):
        part = np.s_[:, start : start + 1024]
        levels[part] = np.rint(values[part] * (127 / unit / factors[part]).astype(np.float32))
    whole = np.broadcast_to(levels, table.shape), np.broadcast_to(factors, (*table.shape[:2], 1))
    rows, scales = (
        make(Op.GATHER, const(a, t), indices) for a, t in zip(whole, (DType.INT8, DType.INT16))
    )
    product = make(Op.MUL, build(Op.CAST, rows, out_type=DType.INT16), scales)
    return Fixed(product, unit / 127, 0, 127 * 32767)


@form(Op.RESIZE)
def resize(b: Builder, node: Node) -> Fixed:
    x = b.movable(node)
    if not supports(b.target, Op.RESIZE, x.dtype):
        x = b.narrow(node.inputs[0], 8)
    attrs = {name: node.attrs[name] for name in ("scale", "offset", "border", "mode")}
    resized = make(Op.RESIZE, x.node, **attrs)
    if node.attrs["mode"] == "NEAREST":
        return x.holding(resized)
    # The weights of the four neighbours add up to this, zero point and all.
    total = node.attrs["scale"][0] * node.attrs["scale"][2]
    return x.holding(requantized(resized, 1 / total, x.dtype))


@form(Op.CLAMP)
def clamp(b: Builder, node: Node) -> Fixed:
    return _between(b, b.movable(node), node.attrs["min_val"], node.attrs["max_val"])


def _between(b: Builder, x: Fixed, low: float, high: float) -> Fixed:
    if x.dtype is not DType.INT32:
        least, greatest = x.dtype.limits
        # With a scale for each channel, the grid was chosen so that one pair of ends serves all.
        ends = int(x.grid.quantize(low).min()), int(x.grid.quantize(high).max())
        if ends == (least, greatest):
            return x
        holds = np.all(x.grid.span[0] <= high) and np.all(low <= x.grid.span[1])
        if holds and supports(b.target, Op.CLAMP, x.dtype):
            return x.holding(make(Op.CLAMP, x.node, min_val=ends[0], max_val=ends[1]))
    reach = max(x.worst, low, -high)
    x = plain(x, 2.0**28 * x.worst / reach) if reach > x.worst else plain(x)
    return clamped(x, low / x.scale, high / x.scale)


@form(Composite.PIN)
def pin(b: Builder, node: Node) -> Fixed:
    grid = Grid.of_pin(node)
    low, high = (
        (node.attrs[end] - node.attrs["zero_point"]) * grid.scale for end in ("low", "high")
    )
    return _between(b, b.exactly(node.inputs[0], grid), low, high)


@form(Composite.QUANTIZE)
def quantize(b: Builder, node: Node) -> Node:
    levels = plain(pin(b, node)).node
    return make(Op.ADD, levels, int32(node.attrs["zero_point"], levels))
