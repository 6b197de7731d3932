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
    maximum,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import LANES, REGISTERS
from tosa_ref.interpreter.native.tensors import CACHE_LINE, Rows, View, aligned_bytes
from tosa_ref.ir.dtypes import Array

QUAD = 4
"""The depth is packed and multiplied in steps of this many elements."""
_VECTOR_BYTES = QUAD * LANES
BYTE = np.dtype(np.int8)
ROW_HEADER = WORD.itemsize


def _plane_bytes(quads: Any) -> Any:
    """The room for one plane of a patch. A whole vector may be written at its last element."""
    return quads * QUAD * LEFT.itemsize + _VECTOR_BYTES


def new_patches(rows: int, depth: int, planes: int = 1) -> Rows:
    """Room for a packed left factor."""
    length = ROW_HEADER + _plane_bytes(-(-depth // QUAD)) * planes
    # Rows an odd number of cache lines apart do not compete for the same places in the cache.
    length = length if length < 8 * CACHE_LINE else (-(-length // CACHE_LINE) | 1) * CACHE_LINE
    return new_rows(np.uint8, (rows, length))[1]


def pack_patches(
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
            out.row(row).moved(_plane_bytes(quads) * plane + ROW_HEADER, LEFT)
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
        target = out.row(row).moved(width * WORD.itemsize + vector * planes * _VECTOR_BYTES, BYTE)
        total = Variable(tile.constant(0, np.int64, LANES))

        by_depth, by_columns = depth_step.equals(planes), column_step.equals(planes)
        with tile.loop(0, (depth + QUAD - 1) // QUAD) as quad:
            corner, count = (
                source.moved(quad * QUAD * depth_step),
                minimum(depth - quad * QUAD, QUAD),
            )
            # It gets the four elements of the first column, then those of the next. Where the
            # depth ends, it keeps what `as_planes` makes zero.
            values = Variable(tile.constant(-plane_offset(w.dtype, BYTE), w.dtype, QUAD * LANES))
            whole = count.equals(QUAD)
            with tile.when(whole & by_depth):
                words = corner.moved(0, f"u{QUAD * planes}").gather(offsets, span.mask)
                values.value = words.view(w.dtype)
            with tile.when(whole & by_columns & ~by_depth):
                values.value = interleaved(
                    [corner.moved(i * depth_step)[span] for i in range(QUAD)]
                )
            with tile.when(~(whole & (by_depth | by_columns))):
                spare, everything = tile.spare(w.dtype, QUAD * LANES), Span(0, QUAD * LANES)
                spare[everything] = values.value
                with (
                    tile.loop(0, minimum(columns - first, LANES)) as lane,
                    tile.loop(0, count) as i,
                ):
                    spare[lane * QUAD + i] = corner.moved(lane * column_step + i * depth_step)[0]
                values.value = spare[everything]
            for index, plane in enumerate(as_planes(values.value, BYTE)):
                sums, place = zero, target.moved(quad * step + index * _VECTOR_BYTES)
                for at in range(0, QUAD, GROUP):
                    order = [QUAD * lane + at + i for lane in range(LANES) for i in range(GROUP)]
                    place[Span(at * LANES, GROUP * LANES)] = groups = plane.pick(order)
                    sums = dot(sums, ones, groups)
                total.value += sums << 8 * index
        centred = total.value - depth * zero_point
        start = bias.moved(minimum(first, columns - 1) * bias.dtype.itemsize)[span].to(np.int64)
        out.row(row).moved(0, WORD)[Span(vector * LANES, LANES)] = (
            start - centred * other_zero_point
        )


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
    quads: Value,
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
        step = block.vectors * block.right_planes * _VECTOR_BYTES * panels.dtype.itemsize
        pace = (passes + step - 1) // passes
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
                    lefts = [
                        _opaque(patches.row(first + i), patches.row(stop)).moved(section)
                        for i in range(height)
                    ]
                    sums = _block_sums(tile, lefts, panel, quads, block, starts, ahead)
                    corner = out.row(first).moved(column * itemsize)
                    target = Pointer(where(whole, corner.address, spare.address), out.dtype)
                    for (i, v), total in sums.items():
                        correction = lefts[i].moved(0, WORD)[0] if with_sums else 0
                        target.moved(i * stride)[Span(v * LANES, LANES)] = total.value - correction
                    with tile.when(~whole, likely=False), tile.loop(0, height) as row:
                        computed = spare.moved(row * width * itemsize)
                        corner.moved(row * out.stride).copy_from(computed, length)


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
    block: Block,
    starts: list[Value],
    ahead: _Prefetch,
) -> dict[tuple[int, int], Variable]:
    """For each row and each vector of columns in a block, its start plus its sum of products."""
    cells = list(product(range(len(lefts)), range(block.vectors)))
    planes = list(product(range(block.left_planes), range(block.right_planes)))
    weights = panel.moved(block.vectors * LANES * WORD.itemsize)
    totals = {(i, v): Variable(starts[v]) for i, v in cells}
    dtype, count = starts[0].dtype, block.vectors * block.right_planes

    def add_products(sums: dict[Any, Variable], start: Value | int, stop: Value) -> None:
        with tile.loop(start, stop) as quad:
            Pointer(ahead.address.value, BYTE).prefetch()
            ahead.address.value += ahead.pace
            vectors = weights.moved(quad * count * QUAD * LANES * weights.dtype.itemsize)
            for at in range(0, QUAD, GROUP):
                rights = [
                    vectors[Span((i * QUAD + at) * LANES, GROUP * LANES)].to(RIGHT)
                    for i in range(count)
                ]
                for (i, left), p in product(enumerate(lefts), range(block.left_planes)):
                    plane = left.moved(_plane_bytes(quads) * p + ROW_HEADER)
                    group = plane.moved(
                        (quad * QUAD + at) * LEFT.itemsize, f"u{GROUP * LEFT.itemsize}"
                    )
                    repeated = group[0].spread(LANES).view(LEFT)
                    for v, q in product(range(block.vectors), range(block.right_planes)):
                        total = sums[(i, v), (p, q)]
                        total.value = dot(total.value, repeated, rights[v * block.right_planes + q])

    if dtype == np.int32 and len(planes) == 1:
        # The result is known to fit, so it does no harm if a sum wraps on the way.
        add_products({(cell, (0, 0)): total for cell, total in totals.items()}, 0, quads)
        return totals
    most = MOST_PRODUCTS // QUAD
    with tile.loop(0, quads, most) as start:
        zero = tile.constant(0, np.int32, LANES)
        sums = {key: Variable(zero) for key in product(cells, planes)}
        add_products(sums, start, minimum(start + most, quads))
        for (cell, (p, q)), total in sums.items():
            totals[cell].value += total.value.to(dtype) << 8 * (p + q)
    return totals


def wide_panels(w: Array, vectors: int) -> View:
    """As `pack_panels`, for int16 constants that `dot` takes as they are, and with no start."""
    (batches, _, columns), width = w.shape, vectors * LANES
    padded = np.pad(w, [(0, 0), (0, -w.shape[1] % QUAD), (0, -columns % width)])
    count, header = padded.shape[2] // width, width * WORD.itemsize // w.itemsize
    panels = aligned_bytes(padded.nbytes + batches * count * header * w.itemsize).view(w.dtype)
    panels = panels.reshape(batches, count, -1)
    panels[..., :header] = 0
    parts = padded.reshape(batches, -1, QUAD // GROUP, GROUP, count, vectors, LANES)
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
    # Without a dot product of bytes, the products need registers that a taller block would take.
    heights = [n // left_planes for n in ((6, 4) if GROUP == QUAD else (4,))]
    # A row by itself takes about twice as long as one in a block.
    height = min(heights, key=lambda n: rows // n * (n + 0.25) + rows % n * 2)
    return Block(height, vectors, left_planes, right_planes)
