"""Fixed-point tensors, and arithmetic on them that no input can overflow."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.build import build, cast, scalar
from quantizer.grids import Grid, Scale
from tosa_ref import DType, Node, const, make
from tosa_ref.ir.operators import Op

# RESCALE's result is defined only below this, before it saturates to its type.
ROOM = float(1 << 29) - 2


@dataclass(frozen=True)
class Fixed:
    """An integer node that stands for a real tensor."""

    node: Node
    scale: Scale
    zero_point: int
    peak: Scale
    """The most that |integer - zero_point| can be on any input, seen in calibration or not."""

    @classmethod
    def on(cls, node: Node, grid: Grid) -> "Fixed":
        low, high = grid.dtype.limits
        return cls(
            node, grid.scale, grid.zero_point, max(high - grid.zero_point, grid.zero_point - low)
        )

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def grid(self) -> Grid:
        return Grid(self.dtype, self.scale, self.zero_point)

    @property
    def is_plain(self) -> bool:
        """Whether it is int32 with one scale, as the arithmetic operators need."""
        return self.dtype is DType.INT32 and not np.ndim(self.scale)

    @property
    def worst(self) -> float:
        """The greatest magnitude that it can stand for."""
        return float(np.max(self.peak * self.scale))

    def holding(self, node: Node) -> "Fixed":
        """Another node on the same grid, with no larger values."""
        return replace(self, node=node)


def int32(value: float, like: Node) -> Node:
    return scalar(int(value), DType.INT32, like.rank)


def _multipliers(ratio: Any, bits: int) -> tuple[Any, Any]:
    """ratio = multiplier / 2**shift, as nearly as TOSA's ranges for the two allow."""
    ratio = np.atleast_1d(np.asarray(ratio, np.float64))
    shift = np.clip(bits - np.frexp(ratio)[1], 2, 62)
    multiplier = np.minimum(np.rint(np.ldexp(ratio, shift)), (1 << bits) - 1)
    return multiplier.astype(np.int32 if bits == 31 else np.int16), shift.astype(np.int8)


def requantized(x: Node, ratio: Any, dtype: DType, input_zp: int = 0, output_zp: int = 0) -> Node:
    """A RESCALE. The caller sees to it that the result stays within `ROOM`."""
    scale32 = x.dtype is not DType.INT48
    multiplier, shift = _multipliers(ratio, 31 if scale32 else 15)
    return make(
        Op.RESCALE,
        x,
        multiplier=multiplier,
        shift=shift,
        out_type=dtype,
        input_zp=input_zp,
        output_zp=output_zp,
        scale32=scale32,
        per_channel=len(multiplier) > 1,
    )


def _rescale(x: Fixed, ratio: Any, dtype: DType, zero_point: int = 0) -> Node:
    return requantized(x.node, ratio, dtype, x.zero_point, zero_point)


def widened(x: Fixed, scale: float) -> Fixed:
    """As int32, at a scale that leaves room for the worst case."""
    if x.is_plain and x.scale == scale:
        return x
    assert x.worst / scale <= ROOM * 1.001, "the caller must leave room"
    # A channel that can only be zero may have any ratio at all.
    ratio = np.minimum(x.scale / scale, ROOM / np.maximum(x.peak, 1))
    return Fixed(
        _rescale(x, ratio, DType.INT32), scale, 0, float(np.max(x.peak * ratio)) * 1.0001 + 1
    )


def plain(x: Fixed, peak: float = ROOM) -> Fixed:
    """As int32 within `peak`: unchanged if it can be, and otherwise as finely as fits."""
    if x.is_plain and x.peak <= peak:
        return x
    if x.dtype.bits <= 16 and not np.ndim(x.scale) and x.peak <= peak:
        return Fixed(_rescale(x, 1.0, DType.INT32), x.scale, 0, x.peak)
    return widened(x, max(x.worst, 1e-30) / (peak * 0.999 - 1))


def on_grid(x: Fixed, grid: Grid) -> Fixed:
    """Rounded to a grid, and saturated at its ends."""
    if grid.matches(x.grid):
        return x
    # From this ratio up, every integer but zero saturates anyway.
    ratio = np.minimum(x.scale / grid.scale, 2.0 ** min(grid.bits, 28))
    if np.max(x.peak * ratio) > ROOM:
        x = x if x.is_plain else plain(x)
        ratio = np.minimum(x.scale / grid.scale, 2.0 ** min(grid.bits, 28))
        limit = np.minimum(np.floor(ROOM / ratio), x.peak)
        x = clamped(x, -limit, limit)
    return Fixed.on(_rescale(x, ratio, grid.dtype, grid.zero_point), grid)


def clamped(x: Fixed, low: Any, high: Any) -> Fixed:
    """A plain tensor between two integers, or two for each channel."""
    node = x.node
    for op, end, idle in ((Op.MAXIMUM, low, low <= -x.peak), (Op.MINIMUM, high, high >= x.peak)):
        if not np.all(idle):
            ends = np.rint(np.clip(end, -2 * ROOM, 2 * ROOM))
            node = build(
                op,
                node,
                const(ends.reshape((1,) * (node.rank - ends.ndim) + ends.shape), DType.INT32),
            )
    ends = np.clip(-x.peak, low, high), np.clip(x.peak, low, high)
    return Fixed(node, x.scale, 0, float(np.max(np.abs(ends))) + 1)


def summed(x: Fixed, axis: int) -> Fixed:
    length = x.node.shape[axis]
    x = plain(x, ROOM / length)
    return Fixed(make(Op.REDUCE_SUM, x.node, axis=axis), x.scale, 0, x.peak * length)


def multiplied(a: Fixed, b: Fixed, worst: float, peak: float = ROOM) -> Fixed:
    """The product of two plain tensors, which is known to stay within `worst`."""
    scale = a.scale * b.scale
    shift = int(np.clip(np.ceil(np.log2(max(worst / scale / peak, 1))), 0, 62))
    scale *= 2.0**shift
    return Fixed(make(Op.MUL, a.node, b.node, shift=shift), scale, 0, worst / scale + 1)


def to_float(x: Fixed) -> Node:
    if x.dtype is DType.INT48 or x.zero_point:
        x = plain(x)
    scale = np.reshape(x.scale, (1,) * (x.node.rank - np.ndim(x.scale)) + np.shape(x.scale))
    return make(Op.MUL, cast(x.node, DType.FP32), const(scale, DType.FP32))


def from_float(x: Node, grid: Grid) -> Fixed:
    inverse = np.reshape(
        1 / grid.scale, (1,) * (x.rank - np.ndim(grid.scale)) + np.shape(grid.scale)
    )
    levels = make(Op.MUL, x, const(inverse, DType.FP32))
    levels = make(Op.ADD, levels, scalar(grid.zero_point, DType.FP32, x.rank))
    return Fixed.on(cast(levels, grid.dtype), grid)
