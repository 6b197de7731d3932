"""Operators that slide a window over a channels-last tensor, one channel to each vector lane."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.interpreter.kernels.checks import require_range
from tosa_ref.interpreter.native.calling import Matrix, Tensor, Tile
from tosa_ref.interpreter.native.kernels import elementwise
from tosa_ref.interpreter.native.kernels.bounds import safe_bias, sum_bound
from tosa_ref.interpreter.native.kernels.elementwise import greater, lesser, running_sum
from tosa_ref.interpreter.native.kernels.movement import (
    dense,
    matrix_size,
    new_rows,
    reshape,
    unravel,
)
from tosa_ref.interpreter.native.language import (
    Pointer,
    Value,
    Variable,
    clip,
    maximum,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.runner import precomputed
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

# Up to this many windows may overlap before pooling is done in two passes.
_MOST_OVERLAP = 9


class Window(NamedTuple):
    """For each spatial axis: the positions, the taps, the padding before, and the two steps."""

    extent: Shape
    kernel: Shape
    before: Shape
    stride: Shape
    dilation: Shape

    @property
    def dilated(self) -> bool:
        return any(gap > 1 for gap in self.dilation)


class Placed:
    """A `Window` at one position, inside a kernel. It knows which taps are not padding."""

    def __init__(
        self, tile: Tile, x: Tensor, window: Sequence[Any], row: Value, dilated: bool
    ) -> None:
        extent, self.kernel, before, stride, dilation = window
        batch, *position = unravel(tile.first_row + row, (x.shape[0], *extent))
        self._tile, self._corner = tile, x.moved(batch * x.strides[0])
        self._steps: list[Value] = []
        self.ranges: list[tuple[Value, Value]] = []
        for axis, place in enumerate(position):
            start, gap = place * stride[axis] - before[axis], dilation[axis] if dilated else 1
            low, high = (
                minimum((maximum(edge - start, 0) + gap - 1) // gap, self.kernel[axis])
                for edge in (0, x.shape[axis + 1])
            )
            self._corner = self._corner.moved(start * x.strides[axis + 1])
            self._steps.append(x.strides[axis + 1] * gap)
            self.ranges.append((low, high))

    @contextmanager
    def taps(self, whole_runs: bool = False) -> Iterator[tuple[Pointer, Value]]:
        """Loop over the taps, giving each one's pixel and its number in the kernel.

        With `whole_runs`, only the first tap along the last axis is visited.
        """
        pixel, number = self._corner, self._tile.constant(0)
        with ExitStack() as loops:
            for axis, (low, high) in enumerate(self.ranges):
                once = whole_runs and axis == len(self.ranges) - 1
                tap = low if once else loops.enter_context(self._tile.loop(low, high))
                pixel, number = (
                    pixel.moved(tap * self._steps[axis]),
                    number * self.kernel[axis] + tap,
                )
            yield pixel, number


def _depthwise(
    tile: Tile,
    out: Matrix,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    zero_point: Value,
    *window: Any,
    dilated: bool,
) -> None:
    with tile.loop(0, tile.rows) as row:
        placed = Placed(tile, x, window, row, dilated)
        for span in tile.spans(tile.columns, 4 * LANES, 2 * LANES, LANES):
            total = Variable(tile.constant(0, weights.dtype, span.lanes))
            with placed.taps() as (pixel, tap):
                value, weight = (
                    pixel[span].to(weights.dtype),
                    weights.moved(tap * weights.strides[0]),
                )
                if x.dtype.kind == "f":
                    total.value = value.apply("fmuladd", weight[span], total.value)
                else:
                    total.value += (value - zero_point) * weight[span]
            out.row(row)[span] = bias[span] + total.value


def _centred(x: Value, zero_point: Value) -> Value:
    return x if x.dtype.kind == "f" else x.to(np.int64) - zero_point


def _depthwise_conv(
    schedule: Schedule,
    node: Node,
    x: View,
    w: View,
    bias: View,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    input_zp: int,
    weight_zp: int,
    **_: Any,
) -> View:
    taps, channels = w.shape[0] * w.shape[1], node.shape[3]
    is_float = node.dtype.is_float
    addend = bias if is_float else safe_bias(node, bias, taps)
    accumulator = (
        np.float32 if is_float else np.int32 if sum_bound(node, taps) < 2**31 else np.int64
    )
    w = reshape(schedule, w, (taps, channels))
    weights = precomputed(
        schedule,
        lambda early: elementwise.apply(early, _centred, accumulator, w.shape, w, int(weight_zp)),
        w,
    )
    copies = x.laid_out((*x.shape, channels // x.shape[3]), (*x.strides, 0))
    x = dense(schedule, reshape(schedule, copies, (*x.shape[:3], channels)))
    offsets = View.of(np.zeros(1, np.int64)) if addend is None else addend
    offsets = dense(schedule, offsets.broadcast((channels,)))
    window = Window(node.shape[1:3], node.inputs[1].shape[:2], pad[::2], stride, dilation)
    sums, rows = new_rows(offsets.dtype, node.shape)
    arguments = (rows, x, weights, offsets, int(input_zp), *window)
    size, work = matrix_size(node.shape), node.size * taps
    schedule.call(_depthwise, size, *arguments, work=work, dilated=window.dilated)
    if addend is None:
        return elementwise.with_checked_bias(schedule, sums, bias, node.dtype)
    return sums


def _greater_number(a: Value, b: Value) -> Value:
    """The maximum, which is NaN only if both are."""
    return where(a.equals(a), maximum(a, b), b)


def neutral(combine: elementwise.Formula, dtype: np.dtype[Any]) -> float:
    """The value that changes nothing when it is combined with another."""
    if combine is _greater_number:
        return math.nan
    if combine not in (greater, lesser):
        return 0
    if dtype.kind == "f":
        return -math.inf if combine is greater else math.inf
    return np.iinfo(dtype).min if combine is greater else np.iinfo(dtype).max


def accumulator_of(combine: elementwise.Formula, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Floats are summed in float64, so that a long sum keeps its precision."""
    return np.dtype(np.float64) if combine is running_sum and dtype.kind == "f" else dtype


def _pool(tile: Tile, out: Matrix, x: Tensor, *window: Any, combine: elementwise.Formula) -> None:
    wide = accumulator_of(combine, out.dtype)
    with tile.loop(0, tile.rows) as row:
        placed = Placed(tile, x, window, row, dilated=False)
        for span in tile.spans(tile.columns, 4 * LANES, LANES):
            tile.span_in_use = span
            total = Variable(tile.constant(neutral(combine, wide), wide, span.lanes))
            with placed.taps() as (pixel, _):
                total.value = combine(total.value, pixel[span].to(wide))
            out.row(row)[span] = total.value


def pool(
    schedule: Schedule, combine: elementwise.Formula, dtype: Any, x: View, window: Window
) -> View:
    """Combine the elements of each window, without its padding, in a result of this type."""
    shape = (x.shape[0], *window.extent, x.shape[-1])
    taps = math.prod(map(min, window.kernel, x.shape[1:]))
    x = dense(schedule, x)
    result, rows = new_rows(dtype, shape)
    work = result.size * taps
    schedule.call(_pool, matrix_size(shape), rows, x, *window, work=work, combine=combine)
    return result


def _pool_2d(
    schedule: Schedule,
    combine: elementwise.Formula,
    dtype: Any,
    node: Node,
    x: View,
    kernel: Shape,
    stride: Shape,
    pad: Shape,
) -> View:
    window = Window(node.shape[1:3], kernel, pad[::2], stride, (1, 1))
    if math.prod(kernel) <= _MOST_OVERLAP * math.prod(stride):
        return pool(schedule, combine, dtype, x, window)
    # Windows that overlap a lot are cheaper one axis after the other. The axis that shrinks more
    # goes first, so that no step is larger than both ends.
    for axis in (1, 0) if node.shape[1] > x.shape[1] else (0, 1):
        untouched = Window(x.shape[1:3], (1, 1), (0, 0), (1, 1), (1, 1))
        fields = [
            (ours[0], other[1]) if axis == 0 else (other[0], ours[1])
            for ours, other in zip(window, untouched)
        ]
        x = pool(schedule, combine, dtype, x, Window(*fields))
    return x


def _max_pool(schedule: Schedule, node: Node, x: View, nan_mode: str, **window: Shape) -> View:
    combine = _greater_number if nan_mode == "IGNORE" and node.dtype.is_float else greater
    return _pool_2d(schedule, combine, x.dtype, node, x, **window)


def _average(
    total: Value, offset: Value, multiplier: Value, shift: Value, zero_point: Value, result: DType
) -> Value:
    centred = elementwise.fitted(total.to(np.int64) - offset, DType.INT32, "sum")
    mean = (centred * multiplier >> shift - 1) + 1 >> 1
    return clip(mean + zero_point, *result.limits)


def _window_sizes(shape: Shape, kernel: Shape, stride: Shape, pad: Shape) -> Array:
    """How many elements each window covers without its padding, as [1, height, width, 1]."""
    lengths = []
    for length, taps, step, before, after in zip(shape[1:], kernel, stride, pad[::2], pad[1::2]):
        starts = np.arange(-before, length + after - taps + 1, step)
        lengths.append(np.minimum(starts + taps, length) - np.maximum(starts, 0))
    return np.expand_dims(np.outer(*lengths), (0, 3))


def _avg_pool(
    schedule: Schedule,
    node: Node,
    x: View,
    input_zp: int,
    output_zp: int,
    acc_type: DType,
    **window: Shape,
) -> View:
    counts = _window_sizes(x.shape, **window)
    if node.dtype.is_float:
        sums = _pool_2d(schedule, Value.__add__, np.float64, node, x, **window)
        divisors = View.of(counts.astype(np.float64))
        return elementwise.apply(schedule, Value.__truediv__, x.dtype, node.shape, sums, divisors)
    bits = np.frexp(counts - 1)[1].astype(np.int64)
    require_range(bits, 0, 32, "the logarithm of the window's size")
    narrow = int(counts.max()) << 8 * x.dtype.itemsize < 2**32
    sums = _pool_2d(schedule, Value.__add__, np.int32 if narrow else np.int64, node, x, **window)
    factors = map(View.of, (counts * input_zp, ((2**30 + 1) << bits) // counts, bits + 30))
    operands: list[View | int] = [sums, *factors, int(output_zp)]
    return elementwise.apply(schedule, _average, x.dtype, node.shape, *operands, result=node.dtype)


RULES: dict[str, Callable[..., View]] = {
    Op.AVG_POOL2D: _avg_pool,
    Op.DEPTHWISE_CONV2D: _depthwise_conv,
    Op.MAX_POOL2D: _max_pool,
}
