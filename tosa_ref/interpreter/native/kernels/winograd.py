"""3x3 convolutions by Winograd's F(2x2, 3x3), which needs 16 products for 36.

Each 4x4 patch of the input and each kernel is transformed, the 16 pairs are multiplied and summed
over the channels, and a third transform gives 2x2 results. The kernels' transform is doubled along
each axis, so all values are integers and the sums are exactly four times the results.

The transformed factors need 16 bits, so this pays only where bytes are multiplied in 16 bits too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosa_ref.interpreter.cost import MACS_PER_STEP
from tosa_ref.interpreter.native.calling import Matrix, Tensor, Tile
from tosa_ref.interpreter.native.instructions import LEFT
from tosa_ref.interpreter.native.kernels.bounds import safe_bias, sum_bound, zero_points
from tosa_ref.interpreter.native.kernels.matrices import (
    ROW_HEADER,
    STEP,
    choose_block,
    multiply,
    new_patches,
    pack_patches,
    wide_panels,
)
from tosa_ref.interpreter.native.kernels.movement import dense, new_rows, unravel
from tosa_ref.interpreter.native.kernels.windows import Window
from tosa_ref.interpreter.native.language import Span, Value, minimum
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Node

_POINTS = 16
_INT16_LANES = 2 * LANES
# With fewer channels the transforms cost more than they save. With fewer patches, reading the
# transformed weights does, since they take 3.6 times the memory.
_LEAST_CHANNELS, _LEAST_PATCHES = 32, 36
_PATCHES_IN_A_TILE = 24


def _of_input(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    return [a - c, b + c, c - b, b - d]


def _of_kernel(a: Any, b: Any, c: Any) -> list[Any]:
    return [a + a, a + c + b, a + c - b, c + c]


def _of_sums(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
    return [a + b + c, b - c - d]


def _along_both_axes(transform: Callable[..., list[Any]], square: Sequence[Any]) -> list[Any]:
    """A square's elements go in and come out row by row."""
    side = math.isqrt(len(square))
    columns = [transform(*square[column::side]) for column in range(side)]
    return [element for row in zip(*columns) for element in transform(*row)]


def _transform_patches(tile: Tile, out: Matrix, patches: Matrix, channels: Value) -> None:
    """Each point's channels are filled up to whole vectors, with values that meet zero weights."""
    padded = channels + _INT16_LANES - 1 & -_INT16_LANES
    with tile.loop(0, tile.rows) as row, tile.loop(0, channels, _INT16_LANES) as first:
        source, target = (x.row(row).moved(ROW_HEADER, LEFT) for x in (patches, out))
        pixels = [source[Span(first + i * channels, _INT16_LANES)] for i in range(_POINTS)]
        for i, point in enumerate(_along_both_axes(_of_input, pixels)):
            target[Span(first + i * padded, _INT16_LANES)] = point


def _transform_sums(tile: Tile, out: Tensor, sums: Matrix, bias: Tensor, padded: Value) -> None:
    batches, height, width, channels = out.shape
    with tile.loop(0, tile.rows) as row:
        batch, y, x = unravel(tile.first_row + row, (batches, height >> 1, width >> 1))
        corner = out.moved(batch * out.strides[0] + 2 * (y * out.strides[1] + x * out.strides[2]))
        with tile.loop(0, channels, LANES) as start:
            span = Span(minimum(start, channels - LANES), LANES)
            points = [sums.row(row)[Span(span.start + i * padded, LANES)] for i in range(_POINTS)]
            for i, fourfold in enumerate(_along_both_axes(_of_sums, points)):
                pixel = corner.moved(i // 2 * out.strides[1] + i % 2 * out.strides[2])
                pixel[span] = (fourfold >> 2) + bias[span]


def suits(node: Node, w: View, bias: View, window: Window) -> bool:
    depth = w.size // w.shape[0]
    return (
        LEFT.itemsize == 2
        and (window.kernel, window.stride, window.dilation) == ((3, 3), (1, 1), (1, 1))
        and node.inputs[0].dtype is DType.INT8
        and min(w.shape[0], w.shape[-1]) >= _LEAST_CHANNELS
        and node.shape[0] * math.prod(n // 2 for n in window.extent) >= _LEAST_PATCHES
        and w.buffer.constant is not None
        and not zero_points(node)[1]
        and 4 * sum_bound(node, depth) < 2**31
        and safe_bias(node, bias, depth) is not None
    )


def convolve(
    schedule: Schedule, node: Node, x: View, w: Array, bias: Array, window: Window
) -> View:
    """The sums may wrap on the way, since `suits` has shown that four times each result fits."""
    (columns, _, _, channels), (zero_point, _) = w.shape, zero_points(node)
    extent = tuple(-(-length // 2) for length in window.extent)
    rows = x.shape[0] * math.prod(extent)
    block = choose_block(rows, columns, 1, 1)
    taps = list(w.transpose(1, 2, 3, 0).astype(LEFT, order="C").reshape(9, channels, columns))
    panels = wide_panels(np.stack(_along_both_axes(_of_kernel, taps)), block.vectors)
    count = panels.shape[1]
    panels = panels.laid_out((1, _POINTS * count, panels.shape[2]), (0, *panels.strides[1:]))
    depth, width = channels + -channels % _INT16_LANES, count * block.vectors * LANES
    x = dense(schedule, x)

    schedule.start_stage(rows, _PATCHES_IN_A_TILE)
    patches, points = (new_patches(rows, _POINTS * n) for n in (channels, depth))
    squares = window._replace(extent=extent, kernel=(4, 4), stride=(2, 2))
    arguments = (patches, x, zero_point, 0, _POINTS * channels // STEP, *squares)
    schedule.call(pack_patches, (rows, patches.columns), *arguments, dilated=False, with_sums=False)
    schedule.call(_transform_patches, (rows, points.columns), points, patches, channels)
    _, sums = new_rows(np.int32, (rows, _POINTS * width))
    schedule.call(
        multiply,
        (rows, sums.columns),
        *(sums, points._replace(shared=True), panels, rows, -(-channels // STEP)),
        *(count, depth * LEFT.itemsize),
        work=rows * sums.columns * channels // MACS_PER_STEP,
        block=block,
        with_sums=False,
    )
    out = View.empty(np.int32, (x.shape[0], *(2 * length for length in extent), columns))
    start = View.of((bias - zero_point * w.sum((1, 2, 3), np.int64)).astype(np.int32))
    schedule.call(_transform_sums, (rows, columns), out, sums, start, width)
    return out.sliced((0, 0, 0, 0), node.shape)
