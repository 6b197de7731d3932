"""Operators that slide a window over a channels-last tensor, one channel to each vector lane."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.interpreter.kernels.checks import require_range
from tosa_ref.interpreter.native.calling import Matrix, Tensor, Tile
from tosa_ref.interpreter.native.kernels import elementwise
from tosa_ref.interpreter.native.kernels.elementwise import greater, lesser, running_sum
from tosa_ref.interpreter.native.kernels.movement import (
    dense,
    matrix_size,
    new_rows,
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


class Placed(NamedTuple):
    """A `Window` at one position, inside a kernel. It knows which taps are not padding."""

    corner: Pointer
    kernel: Sequence[Value]
    steps: tuple[Value, ...] = ()
    ranges: tuple[tuple[Value, Value], ...] = ()

    @contextmanager
    def taps(self, whole_runs: bool = False) -> Iterator[tuple[Pointer, Value]]:
        """Loop over the taps, giving each one's pixel and its number in the kernel.

        With `whole_runs`, only the first tap along the last axis is visited.
        """
        code = self.corner.address.code
        pixel, number = self.corner, code.constant(0)
        with ExitStack() as loops:
            for axis, (low, high) in enumerate(self.ranges):
                once = whole_runs and axis == len(self.ranges) - 1
                tap = low if once else loops.enter_context(code.loop(low, high))
                pixel, number = (
                    pixel.moved(tap * self.steps[axis]),
                    number * self.kernel[axis] + tap,
                )
            yield pixel, number


@contextmanager
def placements(
    tile: Tile, x: Tensor, window: Sequence[Any], dilated: bool
) -> Iterator[tuple[Value, Placed]]:
    """Loop over the tile's rows, giving each one's number and the window at its position."""
    extent, kernel, before, stride, dilation = window

    def along_next_axis(placed: Placed, place: Value) -> Placed:
        axis = len(placed.steps)
        start, gap = place * stride[axis] - before[axis], dilation[axis] if dilated else 1
        low, high = (
            minimum((maximum(edge - start, 0) + gap - 1) // gap, kernel[axis])
            for edge in (0, x.shape[axis + 1])
        )
        corner, step = placed.corner.moved(start * x.strides[axis + 1]), x.strides[axis + 1] * gap
        return Placed(corner, kernel, (*placed.steps, step), (*placed.ranges, (low, high)))

    if not extent:
        with tile.loop(0, tile.rows) as row:
            yield row, Placed(x.moved((tile.first_row + row) * x.strides[0]), kernel)
        return
    with lines(tile, (x.shape[0], *extent)) as ((batch, *outer), rows, moved):
        line = reduce(along_next_axis, outer, Placed(x.moved(batch * x.strides[0]), kernel))
        with tile.loop(*rows) as row:
            yield row, along_next_axis(line, row + moved)


@contextmanager
def lines(
    tile: Tile, shape: Sequence[Value]
) -> Iterator[tuple[list[Value], tuple[Value, Value], Value]]:
    """Loop over the tile's rows as positions in a shape, a whole line of its last axis at a time.

    It gives the line's position, the range of its rows, and what to add to a row's number to get
    its place in the line.
    """
    done = Variable(tile.constant(0))
    with tile.repeat(lambda: done.value < tile.rows):
        first = done.value
        *outer, last = unravel(tile.first_row + first, shape)
        done.value = end = minimum(first + shape[-1] - last, tile.rows)
        yield outer, (first, end), last - first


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
    with placements(tile, x, window, dilated=False) as (row, placed):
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
    Op.MAX_POOL2D: _max_pool,
}
