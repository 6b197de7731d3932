"""Integer convolutions and MATMUL, as products of two matrices of bytes.

Processors multiply narrow integers, and add a few products to each 32-bit lane. So each factor is
shifted to fit the type that the instruction takes, and if that is a byte, a 16-bit factor is split
into two planes, of its low and high bytes.
With `a` and `b` as the shifted factors, and `a0` and `b0` as their shifted zero points,

    sum((a - a0) * (b - b0)) = sum(a * b) - b0 * sum(a) - a0 * sum(b - b0).

The left factor is packed as one row for each position of the window, with `b0 * sum(a)` at its
start. The right is packed as panels of a few vectors' width, which start with the last term.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.interpreter.cost import MACS_PER_STEP
from tosa_ref.interpreter.native.calling import WORD, Matrix, Tensor, Tile
from tosa_ref.interpreter.native.instructions import (
    GROUP,
    LEFT,
    MOST_PRODUCTS,
    RIGHT,
    as_planes,
    dot,
    plane_count,
    plane_offset,
)
from tosa_ref.interpreter.native.kernels.bounds import safe_bias, zero_points
from tosa_ref.interpreter.native.kernels.elementwise import with_checked_bias
from tosa_ref.interpreter.native.kernels.movement import assign, dense, new_rows, reshape
from tosa_ref.interpreter.native.kernels.windows import Window, placements
from tosa_ref.interpreter.native.language import (
    Pointer,
    Span,
    Value,
    Variable,
    interleaved,
    maximum,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import LANES, REGISTERS
from tosa_ref.interpreter.native.runner import precomputed
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import CACHE_LINE, View
from tosa_ref.ir.dtypes import Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

_QUAD = 4
"""The depth is packed and multiplied in steps of this many elements."""
_VECTOR_BYTES = _QUAD * LANES
_BYTE = np.dtype(np.int8)
_ROW_HEADER = WORD.itemsize
# Weights of this size stay in the second-level cache from one tile to the next.
_CACHED_WEIGHT_BYTES = 1 << 18
_ROWS_FOR_CACHED_WEIGHTS, _ROWS_FOR_FAR_WEIGHTS = 24, 96


def _plane_bytes(quads: Any) -> Any:
    """The room for one plane of a patch. A whole vector may be written at its last element."""
    return quads * _QUAD * LEFT.itemsize + _VECTOR_BYTES


def _pack_patches(
    tile: Tile,
    out: Matrix,
    x: Tensor,
    zero_point: Value,
    other_zero_point: Value,
    quads: Value,
    *window: Any,
    dilated: bool,
    with_sums: bool,
) -> None:
    channels, lanes = x.shape[-1], _VECTOR_BYTES // max(x.dtype.itemsize, LEFT.itemsize)
    padding = zero_point.to(x.dtype).spread(lanes)
    with placements(tile, x, window, dilated) as (row, placed):
        depth = math.prod(placed.kernel, start=channels)
        planes = [
            out.row(row).moved(_plane_bytes(quads) * plane + _ROW_HEADER, LEFT)
            for plane in range(plane_count(x.dtype, LEFT))
        ]

        def store(start: Value, values: Value) -> None:
            for plane, part in zip(planes, as_planes(values, LEFT)):
                plane[Span(start, lanes)] = part

        inside = math.prod((high - low for low, high in placed.ranges), start=channels)
        with tile.when(inside < depth), tile.loop(0, depth, lanes) as start:
            store(start, padding)
        # Without dilation, the taps along the last axis lie next to each other.
        run = math.prod((high - low for low, high in placed.ranges[-1:]), start=channels)
        with placed.taps(whole_runs=not dilated) as (pixel, tap):
            for span in tile.spans(channels if dilated else run, lanes):
                # What follows a run is padding, or else a later run overwrites it.
                values = (
                    pixel[span]
                    if (mask := span.mask) is None
                    else where(mask, pixel[span], padding)
                )
                store(tap * channels + span.start, values)
        if with_sums:
            total = Variable(tile.constant(0, np.int64, LANES))
            zero, ones = tile.constant(0, np.int32, LANES), tile.constant(1, RIGHT, GROUP * LANES)
            for span in tile.spans(depth, GROUP * LANES):
                for index, plane in enumerate(planes):
                    total.value += dot(zero, plane[span], ones) << 8 * index
            out.row(row).moved(0, WORD)[0] = total.value.reduce("add") * other_zero_point


def _pack_panels(
    tile: Tile,
    out: Matrix,
    w: Tensor,
    bias: Tensor,
    zero_point: Value,
    other_zero_point: Value,
    vectors: Value,
) -> None:
    """Each row is one panel of one batch of `w`, which is [batch, depth, columns]."""
    (_, depth, columns), (batch_step, depth_step, column_step) = w.shape, w.strides
    planes, width = w.dtype.itemsize, vectors * LANES
    panels, step = (columns + width - 1) // width, vectors * planes * _VECTOR_BYTES
    offsets = tile.lane_numbers(LANES).to(np.int64) * column_step
    zero, ones = tile.constant(0, np.int32, LANES), tile.constant(1, LEFT, GROUP * LANES)
    with tile.loop(0, tile.rows) as row, tile.loop(0, vectors) as vector:
        batch, panel = (tile.first_row + row) // panels, (tile.first_row + row) % panels
        first = panel * width + vector * LANES
        span = Span(0, LANES, maximum(minimum(columns - first, LANES), 0))
        source = w.moved(batch * batch_step + minimum(first, columns - 1) * column_step)
        target = out.row(row).moved(width * WORD.itemsize + vector * planes * _VECTOR_BYTES, _BYTE)
        total = Variable(tile.constant(0, np.int64, LANES))

        def store(quad: Value, values: Value) -> None:
            """`values` has the four elements of the first column, then those of the next."""
            for index, plane in enumerate(as_planes(values, _BYTE)):
                sums, place = zero, target.moved(quad * step + index * _VECTOR_BYTES)
                for at in range(0, _QUAD, GROUP):
                    order = [_QUAD * lane + at + i for lane in range(LANES) for i in range(GROUP)]
                    place[Span(at * LANES, GROUP * LANES)] = groups = plane.pick(order)
                    sums = dot(sums, ones, groups)
                total.value += sums << 8 * index

        whole_quads = depth // _QUAD
        by_depth, by_columns = depth_step.equals(planes), column_step.equals(planes)
        with tile.when(by_depth), tile.loop(0, whole_quads) as quad:
            words = source.moved(quad * _QUAD * planes, f"u{_QUAD * planes}")
            store(quad, words.gather(offsets, span.mask).view(w.dtype))
        with tile.when(by_columns & ~by_depth), tile.loop(0, whole_quads) as quad:
            rows = [source.moved((quad * _QUAD + i) * depth_step)[span] for i in range(_QUAD)]
            store(quad, interleaved(rows))
        # What is left is read one element at a time, and filled up with what `store` makes zero.
        done = where(by_depth | by_columns, whole_quads, 0)
        with tile.loop(done, (depth + _QUAD - 1) // _QUAD) as quad:
            values, whole = tile.spare(w.dtype, _QUAD * LANES), Span(0, _QUAD * LANES)
            values[whole] = tile.constant(-plane_offset(w.dtype, _BYTE))
            count = minimum(depth - quad * _QUAD, _QUAD)
            with tile.loop(0, minimum(columns - first, LANES)) as lane, tile.loop(0, count) as i:
                element = source.moved(lane * column_step + (quad * _QUAD + i) * depth_step)
                values[lane * _QUAD + i] = element[0]
            store(quad, values[whole])
        centred = total.value - depth * zero_point
        start = bias.moved(minimum(first, columns - 1) * bias.dtype.itemsize)[span].to(np.int64)
        out.row(row).moved(0, WORD)[Span(vector * LANES, LANES)] = (
            start - centred * other_zero_point
        )


class _Block(NamedTuple):
    """The part of the result whose sums are held in registers, and the planes of each factor."""

    height: int
    vectors: int
    left_planes: int
    right_planes: int


def _multiply(
    tile: Tile,
    out: Matrix,
    patches: Matrix,
    panels: Tensor,
    batch_rows: Value,
    quads: Value,
    *,
    block: _Block,
    with_sums: bool,
) -> None:
    width, end = block.vectors * LANES, tile.first_row + tile.rows
    spare, itemsize = tile.spare(out.dtype, block.height * width), out.dtype.itemsize
    with tile.loop(tile.first_row // batch_rows, (end - 1) // batch_rows + 1) as batch:
        top = maximum(batch * batch_rows, tile.first_row) - tile.first_row
        bottom = minimum((batch + 1) * batch_rows, end) - tile.first_row
        # The rows that do not fill a block go one at a time.
        rest = bottom - (bottom - top) % block.height
        passes = (rest - top) // block.height + bottom - rest
        # The next panel is fetched into the cache at this many bytes a step, while one is in use.
        pace = (passes + block.vectors * block.right_planes * _VECTOR_BYTES - 1) // passes
        with tile.loop(0, tile.columns, width) as column:
            number = (tile.first_column + column) // width
            panel = panels.moved(batch * panels.strides[0] + number * panels.strides[1])
            starts = [
                panel.moved(0, WORD)[Span(v * LANES, LANES)].to(out.dtype)
                for v in range(block.vectors)
            ]
            ahead = _Prefetch(Variable(panel.address + panels.strides[1]), pace)
            # A panel that crosses the edge of the result goes by way of the stack.
            length = tile.columns - column
            whole = length >= width
            stride = where(whole, out.stride, width * itemsize)
            for height, start, stop in ((block.height, top, rest), (1, rest, bottom)):
                with tile.loop(start, stop, height) as first:
                    lefts = [
                        _opaque(patches.row(first + i), patches.row(stop)) for i in range(height)
                    ]
                    sums = _block_sums(tile, lefts, panel, quads, block, starts, ahead)
                    corner = out.row(first).moved(column * itemsize)
                    target = Pointer(where(whole, corner.address, spare.address), out.dtype)
                    for (i, v), total in sums.items():
                        correction = lefts[i].moved(0, WORD)[0] if with_sums else 0
                        target.moved(i * stride)[Span(v * LANES, LANES)] = total.value - correction
                    with tile.when(~whole), tile.loop(0, height) as row:
                        target = corner.moved(row * out.stride)
                        with tile.loop(0, length) as at:
                            target[at] = spare[row * width + at]


def _opaque(row: Pointer, end: Pointer) -> Pointer:
    """The same place. If LLVM saw how rows are related, it would add them up in the inner loop."""
    return Pointer(minimum(row.address, end.address), row.dtype)


class _Prefetch(NamedTuple):
    address: Variable
    pace: Value


def _block_sums(
    tile: Tile,
    lefts: list[Pointer],
    panel: Pointer,
    quads: Value,
    block: _Block,
    starts: list[Value],
    ahead: _Prefetch,
) -> dict[tuple[int, int], Variable]:
    """For each row and each vector of columns in a block, its start plus its sum of products."""
    cells = list(product(range(len(lefts)), range(block.vectors)))
    planes = list(product(range(block.left_planes), range(block.right_planes)))
    weights = panel.moved(block.vectors * LANES * WORD.itemsize, _BYTE)
    totals = {(i, v): Variable(starts[v]) for i, v in cells}
    dtype, count = starts[0].dtype, block.vectors * block.right_planes

    def add_products(sums: dict[Any, Variable], start: Value | int, stop: Value) -> None:
        with tile.loop(start, stop) as quad:
            Pointer(ahead.address.value, _BYTE).prefetch()
            ahead.address.value += ahead.pace
            vectors = weights.moved(quad * count * _VECTOR_BYTES)
            for at in range(0, _QUAD, GROUP):
                rights = [
                    vectors[Span(i * _VECTOR_BYTES + at * LANES, GROUP * LANES)].to(RIGHT)
                    for i in range(count)
                ]
                for (i, left), p in product(enumerate(lefts), range(block.left_planes)):
                    plane = left.moved(_plane_bytes(quads) * p + _ROW_HEADER)
                    group = plane.moved(
                        (quad * _QUAD + at) * LEFT.itemsize, f"u{GROUP * LEFT.itemsize}"
                    )
                    repeated = group[0].spread(LANES).view(LEFT)
                    for v, q in product(range(block.vectors), range(block.right_planes)):
                        total = sums[(i, v), (p, q)]
                        total.value = dot(total.value, repeated, rights[v * block.right_planes + q])

    if dtype == np.int32 and len(planes) == 1:
        # The result is known to fit, so it does no harm if a sum wraps on the way.
        add_products({(cell, (0, 0)): total for cell, total in totals.items()}, 0, quads)
        return totals
    most = MOST_PRODUCTS // _QUAD
    with tile.loop(0, quads, most) as start:
        zero = tile.constant(0, np.int32, LANES)
        sums = {key: Variable(zero) for key in product(cells, planes)}
        add_products(sums, start, minimum(start + most, quads))
        for (cell, (p, q)), total in sums.items():
            totals[cell].value += total.value.to(dtype) << 8 * (p + q)
    return totals


def _choose_block(rows: int, columns: int, left_planes: int, right_planes: int) -> _Block:
    """The block that wastes least on the matrix's edges, and among those the largest."""
    # Beside its arithmetic, each block costs about as much as a quarter of a row or vector.
    widths = [max(1, n // right_planes) for n in ([1, 2, 3, 4] if REGISTERS == 32 else [1, 2])]
    vectors = min(widths, key=lambda n: -(-columns // (n * LANES)) * (n + 0.25))
    heights = [n // left_planes for n in (6, 4)]
    # A row by itself takes about twice as long as one in a block.
    height = min(heights, key=lambda n: rows // n * (n + 0.25) + rows % n * 2)
    return _Block(height, vectors, left_planes, right_planes)


def _convolve(
    schedule: Schedule, node: Node, x: View, w: View, bias: View | None, window: Window
) -> View:
    """`w` is [batch, depth, columns], and its batch is either one or that of `x`."""
    batches, depth, columns = w.shape
    shape = (x.shape[0], *window.extent, columns)
    rows, quads = math.prod(shape[:-1]), -(-depth // _QUAD)
    block = _choose_block(rows // batches, columns, plane_count(x.dtype, LEFT), w.dtype.itemsize)
    x_zp, w_zp = zero_points(node)
    a0, b0 = x_zp + plane_offset(x.dtype, LEFT), w_zp + plane_offset(w.dtype, _BYTE)
    addend = safe_bias(node, bias, depth)

    def pack(early: Schedule) -> View:
        width = block.vectors * LANES
        size = width * (WORD.itemsize + quads * _QUAD * block.right_planes)
        start = dense(early, (addend or View.of(np.zeros(1, np.int64))).broadcast((columns,)))
        packed, out = new_rows(np.uint8, (batches, -(-columns // width), size))
        arguments = (out, w, start, b0, a0, block.vectors)
        early.call(_pack_panels, (packed.size // size, size), *arguments)
        return packed

    panels, x = precomputed(schedule, pack, w), dense(schedule, x)
    length = _ROW_HEADER + _plane_bytes(quads) * block.left_planes
    # Rows an odd number of cache lines apart do not compete for the same places in the cache.
    length = length if length < 8 * CACHE_LINE else (-(-length // CACHE_LINE) | 1) * CACHE_LINE
    _, patches = new_rows(np.uint8, (rows, length))
    # Each tile reads all its weights, so it needs more rows if those come from far away.
    far = panels.size // batches > _CACHED_WEIGHT_BYTES
    least_rows = _ROWS_FOR_FAR_WEIGHTS if far else _ROWS_FOR_CACHED_WEIGHTS
    # With too few rows for two tiles, all patches are made first and the columns are divided.
    by_columns = far and rows < 2 * least_rows
    schedule.start_stage(rows, 1 if by_columns else least_rows)
    arguments = (patches, x, x_zp, b0, quads, *window)
    schedule.call(
        _pack_patches, (rows, length), *arguments, dilated=window.dilated, with_sums=bool(b0)
    )
    if by_columns:
        schedule.start_stage(rows, rows, column_multiple=block.vectors * LANES)
    sums, out = new_rows(node.dtype.numpy if addend else np.int64, shape)
    schedule.call(
        _multiply,
        (rows, columns),
        *(out, patches._replace(shared=True), panels, rows // batches, quads),
        work=max(rows, MACS_PER_STEP // 4) * columns * depth // MACS_PER_STEP,
        whole_rows=False,
        block=block,
        with_sums=bool(b0),
    )
    return sums if addend else with_checked_bias(schedule, sums, bias, node.dtype)


def _pointwise(extent: Shape) -> Window:
    ones = (1,) * len(extent)
    return Window(extent, ones, (0,) * len(extent), ones, ones)


def _as_matrix(schedule: Schedule, w: View) -> View:
    """Weights of [channels, ...] as [1, depth, channels]."""
    shape = (1, w.shape[0], w.size // w.shape[0])
    matrix = w.reshaped(shape) or precomputed(schedule, lambda early: reshape(early, w, shape), w)
    return matrix.transposed(0, 2, 1)


def _conv(schedule: Schedule, node: Node, x: View, w: View, bias: View, **attrs: Any) -> View:
    window = Window(
        node.shape[1:-1], w.shape[1:-1], attrs["pad"][::2], attrs["stride"], attrs["dilation"]
    )
    if window == _pointwise(x.shape[1:-1]):
        return _fully_connected(schedule, node, x, w, bias)
    return _convolve(schedule, node, x, _as_matrix(schedule, w), bias, window)


def _fully_connected(
    schedule: Schedule, node: Node, x: View, w: View, bias: View, **_: Any
) -> View:
    rows = reshape(schedule, x, (x.size // x.shape[-1], x.shape[-1]))
    sums = _convolve(schedule, node, rows, _as_matrix(schedule, w), bias, _pointwise(()))
    return reshape(schedule, sums, node.shape)


def _matmul(schedule: Schedule, node: Node, a: View, b: View, **_: Any) -> View:
    rows = reshape(schedule, a, (a.size // a.shape[-1], a.shape[-1]))
    return reshape(schedule, _convolve(schedule, node, rows, b, None, _pointwise(())), node.shape)


def _transpose_conv(
    schedule: Schedule, node: Node, x: View, w: View, bias: View, **attrs: Any
) -> View:
    """The results that are a stride apart all use the same taps, as an ordinary convolution."""
    stride, before = attrs["stride"], attrs["out_pad"][::2]
    out = View.empty(node.dtype.numpy, node.shape)
    if any(step > taps for step, taps in zip(stride, w.shape[1:3])):
        assign(schedule, out, bias)
    for phase in product(*map(range, map(min, stride, w.shape[1:3]))):
        first = [(p + pad) % step for p, pad, step in zip(phase, before, stride)]
        extent = tuple(-((f - n) // step) for f, n, step in zip(first, node.shape[1:], stride))
        if min(extent) <= 0:
            continue
        kernel = tuple(-((p - n) // step) for p, n, step in zip(phase, w.shape[1:], stride))
        last = [p + (taps - 1) * step for p, taps, step in zip(phase, kernel, stride)]
        padding = tuple(
            (t + pad - f) // step for t, pad, f, step in zip(last, before, first, stride)
        )
        taps = w.sliced(
            (0, *last, 0), (w.shape[0], *kernel, w.shape[3]), (1, -stride[0], -stride[1], 1)
        )
        window = Window(extent, kernel, padding, (1, 1), (1, 1))
        sums = _convolve(schedule, node, x, _as_matrix(schedule, taps), bias, window)
        assign(schedule, out.sliced((0, *first, 0), sums.shape, (1, *stride, 1)), sums)
    return out


RULES: dict[str, Callable[..., View]] = {
    Op.CONV2D: _conv,
    Op.CONV3D: _conv,
    Op.FULLY_CONNECTED: _fully_connected,
    Op.MATMUL: _matmul,
    Op.TRANSPOSE_CONV2D: _transpose_conv,
}
