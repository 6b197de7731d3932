"""Fixed-point tensors, and arithmetic on them that no input can overflow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowering.build import build, cast, scalar
from quantizer.grids import Grid, Scale
from quantizer.policy import AdderShifts
from tosa_ref import Array, DType, Node, const, make
from tosa_ref.ir.operators import Op

# The largest magnitude that a RESCALE may produce before it saturates to its output type.
# Beyond it, TOSA leaves the result undefined.
RESCALE_LIMIT = float(1 << 29) - 2
# The smallest and largest shift that RESCALE takes.
_MIN_SHIFT, _MAX_SHIFT = 2, 62
# A constant factor needs no more bits than float32 gave it.
_MAX_CONSTANT_FACTOR = 2**24
# The integer weight that stands for one. It is large so that the bias has fine steps.
_UNIT_WEIGHT = 64
# A factor may be rounded if one step of it moves the product by no more than this share of a step.
_MOST_FACTOR_ERROR = 1 / 4


@dataclass(frozen=True)
class Fixed:
    """An integer node that stands for the real tensor (node - zero_point) * scale."""

    node: Node
    scale: Scale
    zero_point: int
    max_integer: Scale
    """The most that |integer - zero_point| can be on any input, seen in calibration or not."""

    @classmethod
    def on(cls, node: Node, grid: Grid) -> "Fixed":
        """A node that may hold any integer of a grid."""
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
    def is_per_tensor_int32(self) -> bool:
        """Whether it is int32 with one scale, as the arithmetic operators need."""
        return self.dtype is DType.INT32 and not np.ndim(self.scale)

    @property
    def max_real(self) -> float:
        """The largest real magnitude that it can stand for, on any input."""
        return float(np.max(self.max_integer * self.scale))

    def with_node(self, node: Node) -> "Fixed":
        """Another node on the same grid, with no larger values."""
        return replace(self, node=node)


def int32_scalar(value: float, like: Node) -> Node:
    """A constant that broadcasts against `like`."""
    return scalar(int(value), DType.INT32, like.rank)


def _multipliers(ratio: Any, bits: int) -> tuple[Any, Any]:
    """ratio = multiplier / 2**shift, as nearly as TOSA's ranges for the two allow."""
    ratio = np.atleast_1d(np.asarray(ratio, np.float64))
    shift = np.clip(bits - np.frexp(ratio)[1], _MIN_SHIFT, _MAX_SHIFT)
    multiplier = np.minimum(np.rint(np.ldexp(ratio, shift)), (1 << bits) - 1)
    return multiplier.astype(np.int32 if bits == 31 else np.int16), shift.astype(np.int8)


def requantized(x: Node, ratio: Any, dtype: DType, input_zp: int = 0, output_zp: int = 0) -> Node:
    """A RESCALE by `ratio`. The caller must keep the result within `RESCALE_LIMIT`."""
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


def int32_at_scale(x: Fixed, scale: float) -> Fixed:
    """As int32 at the given scale, which must be coarse enough that no input overflows."""
    if x.is_per_tensor_int32 and x.scale == scale:
        return x
    assert x.max_real / scale <= RESCALE_LIMIT * 1.001, "the caller must leave room"
    # A channel that can only be zero may have any ratio at all. The bound allows for the rounding
    # of the multiplier and of the result.
    ratio = np.minimum(x.scale / scale, RESCALE_LIMIT / np.maximum(x.max_integer, 1))
    return Fixed(
        _rescale(x, ratio, DType.INT32), scale, 0, float(np.max(x.max_integer * ratio)) * 1.0001 + 1
    )


def as_int32(x: Fixed, max_integer: float = RESCALE_LIMIT) -> Fixed:
    """As int32 with one scale, no zero point and no integer beyond `max_integer`.

    The scale is kept if the integers fit. Otherwise it is the finest at which they do.
    """
    if x.is_per_tensor_int32 and x.max_integer <= max_integer:
        return x
    if x.dtype.bits <= 16 and not np.ndim(x.scale) and x.max_integer <= max_integer:
        return Fixed(_rescale(x, 1.0, DType.INT32), x.scale, 0, x.max_integer)
    return int32_at_scale(x, max(x.max_real, 1e-30) / (max_integer * 0.999 - 1))


def on_grid(x: Fixed, grid: Grid) -> Fixed:
    """Requantized to a grid, saturating at its ends."""
    if grid.matches(x.grid):
        return x
    # From this ratio up, every integer but zero saturates anyway.
    saturating_ratio = 2.0 ** min(grid.bits, 28)
    ratio = np.minimum(x.scale / grid.scale, saturating_ratio)
    if np.max(x.max_integer * ratio) > RESCALE_LIMIT:
        # Clamp first, so that RESCALE stays defined for values that will saturate.
        x = x if x.is_per_tensor_int32 else as_int32(x)
        ratio = np.minimum(x.scale / grid.scale, saturating_ratio)
        limit = np.minimum(np.floor(RESCALE_LIMIT / ratio), x.max_integer)
        x = clamped(x, -limit, limit)
    return Fixed.on(_rescale(x, ratio, grid.dtype, grid.zero_point), grid)


def clamped(x: Fixed, low: Any, high: Any) -> Fixed:
    """An int32 tensor clamped between two integers, which may differ by channel."""
    node = x.node
    for op, end, never_reached in (
        (Op.MAXIMUM, low, low <= -x.max_integer),
        (Op.MINIMUM, high, high >= x.max_integer),
    ):
        if not np.all(never_reached):
            ends = np.rint(np.clip(end, -2 * RESCALE_LIMIT, 2 * RESCALE_LIMIT))
            node = build(
                op,
                node,
                const(ends.reshape((1,) * (node.rank - ends.ndim) + ends.shape), DType.INT32),
            )
    ends = np.clip(-x.max_integer, low, high), np.clip(x.max_integer, low, high)
    return Fixed(node, x.scale, 0, float(np.max(np.abs(ends))) + 1)


def scaled_for_adder(values: Sequence[Fixed], shifts: AdderShifts) -> list[Fixed]:
    """Narrow tensors as int32 on one scale, just as a device's adder scales its operands."""
    coarsest = max(x.scale for x in values)
    is_unlike = any(x.scale != coarsest for x in values)
    has_8_bits = all(x.dtype is DType.INT8 for x in values)
    shift = shifts.unlike_8_bit_scales if is_unlike and has_8_bits else shifts.otherwise
    scale = coarsest / 2**shift
    return [
        Fixed(
            _rescale(x, x.scale / scale, DType.INT32), scale, 0, x.max_integer * x.scale / scale + 1
        )
        for x in values
    ]


def summed(x: Fixed, axis: int) -> Fixed:
    """The sum along an axis, at a scale where it cannot overflow."""
    length = x.node.shape[axis]
    x = as_int32(x, RESCALE_LIMIT / length)
    return Fixed(make(Op.REDUCE_SUM, x.node, axis=axis), x.scale, 0, x.max_integer * length)


def multiplied(a: Fixed, b: Fixed, max_real: float, max_integer: float = RESCALE_LIMIT) -> Fixed:
    """The product of two int32 tensors, shifted right until it fits within `max_integer`.

    `max_real` is the caller's bound on the real product.
    """
    scale = a.scale * b.scale
    shift = int(np.clip(np.ceil(np.log2(max(max_real / scale / max_integer, 1))), 0, _MAX_SHIFT))
    scale *= 2.0**shift
    return Fixed(make(Op.MUL, a.node, b.node, shift=shift), scale, 0, max_real / scale + 1)


def picked_on_grid(op: str, x: Fixed, y: Fixed, grid: Grid) -> Fixed:
    """A MAXIMUM or MINIMUM. Rounding keeps the order of values, so it may come first.

    The RESCALEs around the operator then keep the scale, which lets a device fuse them all.
    """
    operands = (requantized(on_grid(v, grid).node, 1.0, DType.INT32) for v in (x, y))
    return Fixed.on(requantized(make(op, *operands), 1.0, grid.dtype), grid)


def multiplied_onto(x: Fixed, factor: Fixed, max_real: float, grid: Grid) -> Fixed | None:
    """The product of two int32 tensors on a grid, if the small `factor` can be rescaled instead.

    A device then needs no pass for the last RESCALE, as it only saturates or follows int16 factors.
    """
    narrow = Grid.spanning(0, factor.max_real, 16)
    if x.max_integer <= 2**15 and x.max_real * narrow.scale <= grid.scale * _MOST_FACTOR_ERROR:
        factor = as_int32(on_grid(factor, narrow))
        product = make(Op.MUL, x.node, factor.node)
        return on_grid(Fixed(product, x.scale * factor.scale, 0, x.max_integer * 2**15), grid)
    ratio = x.scale * factor.scale / grid.scale
    shift = min(math.floor(math.log2(RESCALE_LIMIT / (factor.max_integer * ratio))), 31)
    if (
        max(x.max_integer, 1) / 2.0**shift > _MOST_FACTOR_ERROR
        or max_real / grid.scale > RESCALE_LIMIT
    ):
        return None
    product = make(Op.MUL, x.node, _rescale(factor, ratio * 2**shift, DType.INT32), shift=shift)
    return Fixed.on(requantized(product, 1.0, grid.dtype, 0, grid.zero_point), grid)


def times_constant(x: Fixed, values: Array, largest: float = 0) -> Fixed:
    """The product with a constant, which is quantized as finely as the product allows.

    Constants that are given the same `largest` magnitude have products on the same scale.
    """
    x = x if x.dtype is DType.INT16 else as_int32(x)
    max_integer = float(
        min(2**30 // max(x.max_integer, 1), x.dtype.limits[1], _MAX_CONSTANT_FACTOR)
    )
    grid = Grid(x.dtype, (largest or float(np.abs(values).max()) or 1) / max_integer)
    factors = grid.quantize(values).reshape((1,) * (x.node.rank - values.ndim) + values.shape)
    product = make(Op.MUL, x.node, const(factors, x.dtype))
    return Fixed(product, x.scale * grid.scale, 0, x.max_integer * max_integer)


def on_channel_grid_by_product(x: Fixed, grid: Grid) -> Fixed:
    """As `on_grid`, for a device on which only a convolution's RESCALE has scales by channel."""
    if x.dtype is not DType.INT16:
        x = on_grid(x, grid.in_16_bits())
    steps = times_constant(x, 1 / grid.scale)
    return replace(on_grid(steps, replace(grid, scale=1.0)), scale=grid.scale)


def depthwise_sum(x: Fixed, window: tuple[int, int], weight: Any = 1, bias: Any = 0) -> Node:
    """For each channel, the accumulator of a window times its weight, plus a bias."""
    channels = x.node.shape[-1]
    weights = const(np.full((*window, 1, channels), weight).swapaxes(2, 3), DType.INT8)
    accumulator = DType.INT32 if x.dtype is DType.INT8 else DType.INT48
    biases = const(np.broadcast_to(bias, channels), accumulator)
    attrs = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}
    return make(Op.DEPTHWISE_CONV2D, x.node, weights, biases, input_zp=x.zero_point, **attrs)


def affine_by_convolution(x: Fixed, factors: Any, offsets: Any) -> Fixed:
    """An image times a factor plus an offset for each channel, as a depthwise convolution.

    The factors go into the scales of the result, so the RESCALE applies them without rounding them.
    """
    steps = np.broadcast_to(x.scale * factors, x.node.shape[-1])
    scale = np.maximum(abs(steps) / _UNIT_WEIGHT, np.abs(offsets) / RESCALE_LIMIT).clip(1e-30)
    weight, bias = np.rint(steps / scale), np.rint(offsets / scale)
    total = depthwise_sum(x, (1, 1), weight, bias)
    return Fixed(total, scale, 0, x.max_integer * abs(weight) + abs(bias))


def to_float(x: Fixed) -> Node:
    """Dequantize inside the graph, for an operator that stays in float."""
    if x.dtype is DType.INT48 or x.zero_point:
        x = as_int32(x)
    scale = np.reshape(x.scale, (1,) * (x.node.rank - np.ndim(x.scale)) + np.shape(x.scale))
    return make(Op.MUL, cast(x.node, DType.FP32), const(scale, DType.FP32))


def from_float(x: Node, grid: Grid) -> Fixed:
    """Quantize inside the graph, after an operator that stayed in float."""
    inverse = np.reshape(
        1 / grid.scale, (1,) * (x.rank - np.ndim(grid.scale)) + np.shape(grid.scale)
    )
    levels = make(Op.MUL, x, const(inverse, DType.FP32))
    levels = make(Op.ADD, levels, scalar(grid.zero_point, DType.FP32, x.rank))
    return Fixed.on(cast(levels, grid.dtype), grid)
