"""Functions with poles or jumps, which a TABLE cannot follow, by a GATHER from many entries.

A device without GATHER gets several TABLEs, each for one stretch of the input.
"""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from lowering.value import Value, constant, operator
from quantizer.calibration.finite_masks import result_at
from quantizer.forms.builder import Builder
from quantizer.forms.fixed_point import Fixed, as_int32, int32_scalar, on_grid
from quantizer.forms.tables import SEGMENT_LENGTH, int16_lookup
from quantizer.grids import Grid
from tosa_ref import Array, DType, Node, make, objection
from tosa_ref.ir.operators import Op

# The entries take up to 128 KiB, so they are used only where interpolating gives less than the
# first figure, and only as many of them as reach the second.
_POOR_DB, _GOAL_DB = 20, 35
_INDEX_BITS = (10, 12, 14, 16)
# Each TABLE takes several passes over the data, so there are few.
_TABLE_COUNTS = (1, 2, 4, 8, 16)
# At a pole or a jump, neighbouring operands give results this many 16-bit steps apart.
_LEAST_JUMP = 1024


def dense_lookup(builder: Builder, node: Node, x: Fixed, result: Grid) -> Fixed | None:
    """A FUNCTION of an int16 tensor, if interpolating it is poor and this is good."""
    summary = builder.ranges.summary(node.inputs[0])
    if summary is None or x.dtype is not DType.INT16 or result.bits != 16:
        return None
    sample = summary.sample.ravel()
    exact = np.nan_to_num(result_at(node, sample), posinf=0, neginf=0).astype(np.float64)

    def entries(step: float) -> Array:
        points = np.arange(-(2**15), 2**15, step) * x.scale
        return result.quantize(result_at(node, points))

    def decibels(values: Array) -> float:
        noise = np.square(result.dequantize(values) - exact).sum()
        return float(10 * np.log10((np.square(exact).sum() + 1e-30) / (noise + 1e-35)))

    levels = x.grid.quantize(sample).astype(np.int64) + 2**15

    def interpolated(spacing: int) -> float:
        return decibels(np.interp(levels, np.arange(0, 2**16, spacing), entries(spacing)))

    has_wide_table = builder.policy.has_wide_table_for(x.node)
    if interpolated(SEGMENT_LENGTH if has_wide_table else 2 * SEGMENT_LENGTH) >= _POOR_DB:
        return None
    if np.abs(np.diff(entries(1).astype(np.int32))).max() < _LEAST_JUMP:
        return None  # A smooth function has cheaper forms, which widening finds.
    for bits in _INDEX_BITS:
        step = 2 ** (16 - bits)
        table = entries(step)
        quality = decibels(table[np.minimum((levels + step // 2) // step, len(table) - 1)])
        if quality >= _GOAL_DB:
            break
    index = Value(as_int32(on_grid(x, Grid(DType.INT16, x.scale * step))).node) + len(table) // 2
    rows = constant(table.reshape(1, -1, 1), DType.INT16)
    found = operator(Op.GATHER, rows, index.clamp(high=len(table) - 1).reshape(1, -1))
    if not objection(found.node, builder.target):
        return Fixed.on(found.reshape(*node.shape).node, result) if quality >= _POOR_DB else None
    for count in _TABLE_COUNTS:
        if (quality := interpolated(SEGMENT_LENGTH // count)) >= _GOAL_DB:
            break
    is_good = quality >= _POOR_DB and builder.policy.has_wide_table
    return _by_stretches(builder, node, x, result, count) if is_good else None


def _by_stretches(builder: Builder, node: Node, x: Fixed, result: Grid, count: int) -> Fixed:
    """The sum of what the function gains within each stretch. Saturation keeps x in the stretch."""
    policy = replace(builder.policy, least_wide_table_size=0)
    whole, half = as_int32(x), 2**15 // count

    def function(points: Array) -> Array:
        return result.dequantize(result.quantize(result_at(node, points)))

    def gain(centre: int) -> Fixed:
        moved = Fixed(make(Op.SUB, whole.node, int32_scalar(centre, x.node)), x.scale, 0, 2**16)
        is_first = centre - half == -(2**15)
        start = 0 if is_first else function(np.array([(centre - half) * x.scale]))
        return int16_lookup(
            on_grid(moved, Grid(DType.INT16, x.scale / count)),
            lambda points: function(points + centre * x.scale) - start,
            2 * result.span[1],
            policy,
        )

    parts = builder.aligned([gain(centre) for centre in range(half - 2**15, 2**15, 2 * half)])
    total = reduce(partial(make, Op.ADD), (part.node for part in parts))
    return Fixed(total, parts[0].scale, 0, sum(part.max_integer for part in parts))
