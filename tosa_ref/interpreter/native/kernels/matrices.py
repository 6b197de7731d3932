"""The product of two matrices of integers, and the packing of its factors.

Processors multiply narrow integers, and add a few products to each 32-bit lane. So each factor is
shifted to fit the type that the instruction takes, and if that is a byte, a 16-bit factor is split
into two planes, of its low and high bytes. With `a` and `b` as the shifted factors, and `a0` and
`b0` as their shifted zero points,

    sum((a - a0) * (b - b0)) = sum(a * b) - b0 * sum(a) - a0 * sum(b - b0).

The left factor is packed as one row for each position of the window, with `b0 * sum(a)` at its
start. The right is packed as panels of a few vectors' width, which start with the last term.
"""

import math
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.interpreter.native.calling import WORD, Matrix, Tensor, Tile
from tosa_ref.interpreter.native.instructions import (
    GROUP,
    LEFT,
    MOST_PRODUCTS,
    RIGHT,
    RUN,
    Sums,
    as_planes,
    dot,
    plane_count,
    plane_offset,
)
from tosa_ref.interpreter.native.kernels.movement import new_rows
from tosa_ref.interpreter.native.kernels.windows import placements
from tosa_ref.interpreter.native.language import (
    Pointer,
    Span,
    Value,
    Variable,
    interleaved,
    joined,
    maximum,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import LANES, REGISTERS
from tosa_ref.interpreter.native.tensors import CACHE_LINE, Rows, View, aligned_bytes
from tosa_ref.ir.dtypes import Array

_QUAD = 4
STEP = max(_QUAD, RUN)
"""The depth is packed and multiplied in steps of this many elements."""
_VECTOR_BYTES = _QUAD * LANES
_STEP_ELEMENTS = STEP * LANES
"""What one step takes from one plane of a vector of columns."""
BYTE = np.dtype(np.int8)
ROW_HEADER = WORD.itemsize


def _plane_bytes(steps: Any) -> Any:
    """The room for one plane of a patch. A whole vector may be written at its last element."""
    return steps * STEP * LEFT.itemsize + _VECTOR_BYTES


def new_patches(rows: int, depth: int, planes: int = 1) -> Rows:
    """Room for a packed left factor."""
    length = ROW_HEADER + _plane_bytes(-(-depth // STEP)) * planes
    # Rows an odd number of cache lines apart do not compete for the same places in the cache.
    length = length if length < 8 * CACHE_LINE else (-(-length // CACHE_LINE) | 1) * CACHE_LINE
    return new_rows(np.uint8, (rows, length))[1]


def pack_patches(
    tile: Tile,
    out: Matrix,
    x: Tensor,
    zero_point: Value,
    other_zero_point: Value,
    steps: Value,
    *window: Any,
    dilated: bool,
    with_sums: bool,
) -> None:
    channels, lanes = x.shape[-1], _VECTOR_BYTES // max(x.dtype.itemsize, LEFT.itemsize)
    padding = zero_point.to(x.dtype).spread(lanes)
    # This is the last place in `x` from which a whole vector can be read.
    last = x.address + x.shape[0] * x.strides[0] - lanes * x.dtype.itemsize
    with placements(tile, x, window, dilated) as (row, placed):
        depth = math.prod(placed.kernel, start=channels)
        planes = [
            out.row(row).moved(_plane_bytes(steps) * plane + ROW_HEADER, LEFT)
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
        thin = tile.constant(0, np.bool_)
        if placed.kernel and not dilated:
            # An image's first layer has runs of less than a vector. Inside, they need no masks.
            reach = sum((taps - 1) * step for taps, step in zip(placed.kernel, placed.steps))
            thin = inside.equals(depth) & (run <= lanes) & (placed.corner.address + reach <= last)
            with tile.when(thin), placed.taps(whole_runs=True) as (pixel, tap):
                store(tap * channels, pixel[Span(0, lanes)])
        with tile.when(~thin), placed.taps(whole_runs=not dilated) as (pixel, tap):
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


def pack_panels(
    tile: Tile,
    out: Matrix,
    w: Tensor,
    bias: Tensor,
    zero_point: Value,
    other_zero_point: Value,
    vectors: Value,
) -> None:
    """Each row is one panel of one batch of `w`, which is [batch, depth, columns]."""
    (_, depth, columns), (batch_step, _, column_step) = w.shape, w.strides
    planes, width = w.dtype.itemsize, vectors * LANES
    panels, step_bytes = (columns + width - 1) // width, vectors * planes * _STEP_ELEMENTS
    offsets = tile.lane_numbers(LANES).to(np.int64) * column_step
    zero, ones = tile.constant(0, np.int32, LANES), tile.constant(1, LEFT, GROUP * LANES)
    with tile.loop(0, tile.rows) as row, tile.loop(0, vectors) as vector:
        batch, panel = (tile.first_row + row) // panels, (tile.first_row + row) % panels
        first = panel * width + vector * LANES
        span = Span(0, LANES, maximum(minimum(columns - first, LANES), 0))
        source = w.moved(batch * batch_step + minimum(first, columns - 1) * column_step)
        target = out.row(row).moved(width * WORD.itemsize + vector * planes * _STEP_ELEMENTS, BYTE)
        total = Variable(tile.constant(0, np.int64, LANES))

        with tile.loop(0, (depth + STEP - 1) // STEP) as step:
            quads = [
                _read_quad(tile, w, source, offsets, span, step * STEP + at)
                for at in range(0, STEP, _QUAD)
            ]
            for index, parts in enumerate(zip(*(as_planes(quad, BYTE) for quad in quads))):
                place = target.moved(step * step_bytes + index * _STEP_ELEMENTS)
                plane, sums = joined(parts), zero
                for at in range(0, STEP, RUN):
                    place[Span(at * LANES, RUN * LANES)] = _of_each_column(plane, at, RUN)
                for at in range(0, STEP, GROUP):
                    sums = dot(sums, ones, _of_each_column(plane, at, GROUP))
                total.value += sums << 8 * index
        centred = total.value - depth * zero_point
        start = bias.moved(minimum(first, columns - 1) * bias.dtype.itemsize)[span].to(np.int64)
        out.row(row).moved(0, WORD)[Span(vector * LANES, LANES)] = (
            start - centred * other_zero_point
        )


def _read_quad(
    tile: Tile, w: Tensor, source: Pointer, offsets: Value, columns: Span, start: Value
) -> Value:
    """From the depth `start`, four elements of the first column, then those of the next."""
    (_, depth_step, column_step), size = w.strides, w.dtype.itemsize
    corner, count = source.moved(start * depth_step), minimum(w.shape[1] - start, _QUAD)
    by_depth, by_columns = depth_step.equals(size), column_step.equals(size)
    # Where the depth ends, it keeps what `as_planes` makes zero.
    values = Variable(tile.constant(-plane_offset(w.dtype, BYTE), w.dtype, _QUAD * LANES))
    whole = count.equals(_QUAD)
    with tile.when(whole & by_depth):
        words = corner.moved(0, f"u{_QUAD * size}").gather(offsets, columns.mask)
        values.value = words.view(w.dtype)
    with tile.when(whole & by_columns & ~by_depth):
        values.value = interleaved([corner.moved(i * depth_step)[columns] for i in range(_QUAD)])
    with tile.when(~(whole & (by_depth | by_columns))):
        assert columns.length is not None
        spare, everything = tile.spare(w.dtype, _QUAD * LANES), Span(0, _QUAD * LANES)
        spare[everything] = values.value
        with tile.loop(0, columns.length) as lane, tile.loop(0, count) as i:
            spare[lane * _QUAD + i] = corner.moved(lane * column_step + i * depth_step)[0]
        values.value = spare[everything]
    return values.value


def _of_each_column(quads: Value, start: int, count: int) -> Value:
    """Out of joined quads, `count` elements of the first column, then those of the next."""
    places = product(range(LANES), range(start, start + count))
    return quads.pick([(i // _QUAD * LANES + lane) * _QUAD + i % _QUAD for lane, i in places])


class Block(NamedTuple):
    """The part of the result whose sums are held in registers, and the planes of each factor."""

    height: int
    vectors: int
    left_planes: int
    right_planes: int


def multiply(
    tile: Tile,
    out: Matrix,
    patches: Matrix,
    panels: Tensor,
    batch_rows: Value,
    steps: Value,
    *sections: Value,
    block: Block,
    with_sums: bool,
) -> None:
    """`panels` is [batch, panel, contents].

    Several products may stand side by side. `sections` then gives the panels that each one has,
    and the bytes that it has of a patch.
    """
    width, end = block.vectors * LANES, tile.first_row + tile.rows
    spare, itemsize = tile.spare(out.dtype, block.height * width), out.dtype.itemsize
    with tile.loop(tile.first_row // batch_rows, (end - 1) // batch_rows + 1) as batch:
        top = maximum(batch * batch_rows, tile.first_row) - tile.first_row
        bottom = minimum((batch + 1) * batch_rows, end) - tile.first_row
        # The rows that do not fill a block go one at a time.
        rest = bottom - (bottom - top) % block.height
        passes = (rest - top) // block.height + bottom - rest
        # The next panel is fetched into the cache at this many bytes a step, while one is in use.
        step_bytes = block.vectors * block.right_planes * _STEP_ELEMENTS * panels.dtype.itemsize
        pace = (passes + step_bytes - 1) // passes
        with tile.loop(0, tile.columns, width) as column:
            number = (tile.first_column + column) // width
            panel = panels.moved(batch * panels.strides[0] + number * panels.strides[1])
            section = number // sections[0] * sections[1] if sections else 0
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
                    # If LLVM saw how rows are related, it would add them up in the inner loop.
                    left = patches.row(first).moved(section).opaque()
                    lefts = [left.moved(i * patches.stride).opaque() for i in range(height)]
                    sums = _block_sums(tile, lefts, panel, steps, block, starts, ahead)
                    corner = out.row(first).moved(column * itemsize)
                    target = Pointer(where(whole, corner.address, spare.address), out.dtype)
                    for (i, v), total in sums.items():
                        correction = lefts[i].moved(0, WORD)[0] if with_sums else 0
                        target.moved(i * stride)[Span(v * LANES, LANES)] = total - correction
                    with tile.when(~whole, likely=False), tile.loop(0, height) as row:
                        computed = spare.moved(row * width * itemsize)
                        corner.moved(row * out.stride).copy_from(computed, length)


class _Prefetch(NamedTuple):
    address: Variable
    pace: Value


def _block_sums(
    tile: Tile,
    lefts: list[Pointer],
    panel: Pointer,
    steps: Value,
    block: Block,
    starts: list[Value],
    ahead: _Prefetch,
) -> dict[tuple[int, int], Value]:
    """For each row and each vector of columns in a block, its start plus its sum of products."""
    cells = list(product(range(len(lefts)), range(block.vectors)))
    weights, size = panel.moved(block.vectors * LANES * WORD.itemsize), panel.dtype.itemsize
    dtype, count = starts[0].dtype, block.vectors * block.right_planes

    def plus_products(initial: list[Value], start: Value | int, stop: Value) -> list[list[Value]]:
        """Each plane of a row counts as a row, and each plane of a vector as a vector."""
        sums = Sums([initial] * len(lefts) * block.left_planes)
        with tile.loop(start, stop) as step:
            Pointer(ahead.address.value, BYTE).prefetch()
            ahead.address.value += ahead.pace
            vectors = weights.moved(step * count * _STEP_ELEMENTS * size)
            for at in range(0, STEP, RUN):
                planes = [
                    left.moved(_plane_bytes(steps) * p + ROW_HEADER, LEFT)
                    for left, p in product(lefts, range(block.left_planes))
                ]
                sums.add_products(
                    [plane.moved((step * STEP + at) * LEFT.itemsize) for plane in planes],
                    [vectors.moved((i * STEP + at) * LANES * size) for i in range(count)],
                )
        return sums.values()

    if dtype == np.int32 and block.left_planes == block.right_planes == 1:
        # The result is known to fit, so it does no harm if a sum wraps on the way.
        sums = plus_products(starts, 0, steps)
        return {(i, v): sums[i][v] for i, v in cells}
    totals = {(i, v): Variable(starts[v]) for i, v in cells}
    most = MOST_PRODUCTS // STEP
    with tile.loop(0, steps, most) as start:
        zeros = [tile.constant(0, np.int32, LANES)] * count
        sums = plus_products(zeros, start, minimum(start + most, steps))
        for (i, v), p, q in product(cells, range(block.left_planes), range(block.right_planes)):
            part = sums[i * block.left_planes + p][v * block.right_planes + q]
            totals[i, v].value += part.to(dtype) << 8 * (p + q)
    return {cell: total.value for cell, total in totals.items()}


def wide_panels(w: Array, vectors: int) -> View:
    """As `pack_panels`, for int16 constants that `dot` takes as they are, and with no start."""
    (batches, _, columns), width = w.shape, vectors * LANES
    padded = np.pad(w, [(0, 0), (0, -w.shape[1] % STEP), (0, -columns % width)])
    count, header = padded.shape[2] // width, width * WORD.itemsize // w.itemsize
    panels = aligned_bytes(padded.nbytes + batches * count * header * w.itemsize).view(w.dtype)
    panels = panels.reshape(batches, count, -1)
    panels[..., :header] = 0
    parts = padded.reshape(batches, -1, STEP // GROUP, GROUP, count, vectors, LANES)
    ordered = parts.transpose(0, 4, 1, 5, 2, 6, 3)
    target = panels[..., header:].reshape(ordered.shape)
    for i in range(GROUP):  # NumPy is slow to copy along a short axis.
        target[..., i] = ordered[..., i]
    return View.of(panels)


def choose_block(rows: int, columns: int, left_planes: int, right_planes: int) -> Block:
    """The block that wastes least on the matrix's edges, and among those the largest."""
    # Beside its arithmetic, each block costs about as much as a quarter of a row or vector.
    widths = [max(1, n // right_planes) for n in ([1, 2, 3, 4] if REGISTERS == 32 else [1, 2])]
    vectors = min(widths, key=lambda n: -(-columns // (n * LANES)) * (n + 0.25))
    # Without an instruction for `dot`, the products need registers that a taller block would take.
    heights = [n // left_planes for n in ((6, 4) if GROUP * LEFT.itemsize == _QUAD else (4,))]
    # A row by itself takes about twice as long as one in a block.
    height = min(heights, key=lambda n: rows // n * (n + 0.25) + rows % n * 2)
    return Block(height, vectors, left_planes, right_planes)
