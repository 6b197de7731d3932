"""Integer convolutions and MATMUL, as products of two matrices of bytes.

Processors multiply unsigned by signed bytes, four to each 32-bit lane. So the left factor is
shifted to be unsigned, and a 16-bit factor is split into two planes, of its low and high bytes.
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
from tosa_ref.interpreter.native.kernels.bounds import safe_bias, zero_points
from tosa_ref.interpreter.native.kernels.elementwise import with_checked_bias
from tosa_ref.interpreter.native.kernels.movement import assign, dense, new_rows, reshape
from tosa_ref.interpreter.native.kernels.windows import Placed, Window
from tosa_ref.interpreter.native.language import (
    Pointer,
    Span,
    Value,
    Variable,
    maximum,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import FEATURES, LANES, REGISTERS
from tosa_ref.interpreter.native.runner import precomputed
from tosa_ref.interpreter.native.schedule import CACHE_LINE, Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

_GROUP = 4
"""The bytes that one lane multiplies and adds at a time."""
_VECTOR_BYTES = _GROUP * LANES
# This many groups of 255 * 128 still fit in a 32-bit lane.
_MOST_GROUPS = 1 << 14
_ROW_HEADER = WORD.itemsize
# Weights of this size stay in the second-level cache from one tile to the next.
_CACHED_WEIGHT_BYTES = 1 << 18
_ROWS_FOR_CACHED_WEIGHTS, _ROWS_FOR_FAR_WEIGHTS = 24, 96
_HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES and LANES > 4


def _dot(total: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each 32-bit lane the products of the four bytes that the factors have there."""
    code, bits = total.code, 32 * LANES
    if _HAS_VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{bits}"
        return code.call(name, np.int32, LANES, total, unsigned, signed)
    # x86's older product of bytes saturates, so the even and odd bytes are widened to 16 bits.
    a, b = unsigned.view(np.uint16), signed.view(np.int16)
    for left, right in ((a & 255, b << 8 >> 8), (a >> 8, b >> 8)):
        if LANES > 4:
            name = "llvm.x86.avx2.pmadd.wd" if LANES == 8 else "llvm.x86.avx512.pmaddw.d.512"
            total += code.call(name, np.int32, LANES, left, right)
        else:
            products = (right * left).to(np.int32)
            total += products.pick(range(0, 2 * LANES, 2)) + products.pick(range(1, 2 * LANES, 2))
    return total


def _pack_patches(
    tile: Tile,
    out: Matrix,
    x: Tensor,
    zero_point: Value,
    other_zero_point: Value,
    groups: Value,
    *window: Any,
    dilated: bool,
    with_sums: bool,
) -> None:
    channels, lanes = x.shape[-1], _VECTOR_BYTES // x.dtype.itemsize

    def shifted(values: Value) -> Value:
        return values.unsigned() ^ 1 << values.bits - 1

    with tile.loop(0, tile.rows) as row:
        placed = Placed(tile, x, window, row, dilated)
        depth = math.prod(placed.kernel, start=channels)
        planes = [
            out.row(row).moved(groups * _GROUP * plane + _ROW_HEADER)
            for plane in range(x.dtype.itemsize)
        ]

        def store(start: Value | int, span: Span, values: Value) -> None:
            for index, plane in enumerate(planes):
                plane.moved(start)[span] = shifted(values) >> 8 * index

        inside = math.prod((high - low for low, high in placed.ranges), start=channels)
        with tile.when(inside < depth):
            for span in tile.spans(depth, lanes):
                store(0, span, zero_point.to(x.dtype))
        # Without dilation, the taps along the last axis lie next to each other.
        run = math.prod((high - low for low, high in placed.ranges[-1:]), start=channels)
        with placed.taps(whole_runs=not dilated) as (pixel, tap):
            for span in tile.spans(channels if dilated else run, lanes):
                store(tap * channels, span, pixel[span])
        if with_sums:
            total = Variable(tile.constant(0, np.int64, LANES))
            ones = tile.constant(0x01010101, np.int32, LANES)
            for span in tile.spans(depth, _VECTOR_BYTES):
                for index, plane in enumerate(planes):
                    sums = _dot(tile.constant(0, np.int32, LANES), plane[span].view(np.int32), ones)
                    total.value += sums << 8 * index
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
    zero, ones = (tile.constant(n, np.int32, LANES) for n in (0, 0x01010101))
    with tile.loop(0, tile.rows) as row, tile.loop(0, vectors) as vector:
        batch, panel = (tile.first_row + row) // panels, (tile.first_row + row) % panels
        first = panel * width + vector * LANES
        span = tile.span(first, columns)._replace(start=0)
        source = w.moved(batch * batch_step + first * column_step)
        target = out.row(row).moved(
            width * WORD.itemsize + vector * planes * _VECTOR_BYTES, np.int32
        )
        total = Variable(tile.constant(0, np.int64, LANES))

        def store(group: Value, values: Value) -> None:
            """`values` has the four elements of the first column, then those of the next."""
            for plane in range(planes):
                word = (values >> 8 * plane).to(np.int8).view(np.int32)
                target.moved(group * step + plane * _VECTOR_BYTES)[Span(0, LANES)] = word
                total.value += _dot(zero, ones, word) << 8 * plane

        def shifted(values: Value) -> Value:
            """Make the low byte of a 16-bit value a signed one, which takes 128 off the value."""
            return values ^ 128 if planes == 2 else values

        def interleaved(rows: list[Value]) -> Value:
            wide = [shifted(x).unsigned().to(f"u{_GROUP * planes}") for x in rows]
            return sum((x << 8 * planes * i for i, x in enumerate(wide[1:], 1)), wide[0]).view(
                w.dtype
            )

        whole_groups = depth // _GROUP
        by_depth, by_columns = depth_step.equals(planes), column_step.equals(planes)
        with tile.when(by_depth), tile.loop(0, whole_groups) as group:
            words = source.moved(group * _GROUP * planes, f"u{_GROUP * planes}")
            store(group, shifted(words.gather(offsets, span.mask).view(w.dtype)))
        with tile.when(by_columns & ~by_depth), tile.loop(0, whole_groups) as group:
            rows = [source.moved((group * _GROUP + i) * depth_step)[span] for i in range(_GROUP)]
            store(group, interleaved(rows))
        # What is left is read one element at a time, and filled up to a whole group with zeros.
        done = where(by_depth | by_columns, whole_groups, 0)
        with tile.loop(done, (depth + _GROUP - 1) // _GROUP) as group:
            values = Variable(tile.constant(0, w.dtype, _GROUP * LANES))
            count = minimum(depth - group * _GROUP, _GROUP)
            with tile.loop(0, minimum(columns - first, LANES)) as lane, tile.loop(0, count) as i:
                element = source.moved(lane * column_step + (group * _GROUP + i) * depth_step)[0]
                here = tile.lane_numbers(_GROUP * LANES).equals(lane * _GROUP + i)
                values.value = where(here, shifted(element), values.value)
            store(group, values.value)
        centred = total.value - depth * zero_point
        start = bias.moved(first * bias.dtype.itemsize)[span].to(np.int64)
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
    groups: Value,
    *,
    block: _Block,
    with_sums: bool,
) -> None:
    width, end = block.vectors * LANES, tile.first_row + tile.rows
    with tile.loop(tile.first_row // batch_rows, (end - 1) // batch_rows + 1) as batch:
        top = maximum(batch * batch_rows, tile.first_row) - tile.first_row
        bottom = minimum((batch + 1) * batch_rows, end) - tile.first_row
        with tile.loop(0, tile.columns, width) as column:
            number = (tile.first_column + column) // width
            panel = panels.moved(batch * panels.strides[0] + number * panels.strides[1])
            spans = [tile.span(column + v * LANES, tile.columns) for v in range(block.vectors)]
            with tile.loop(top, bottom, block.height) as first:
                # Rows past the end repeat the last one, and write the same results again.
                rows = [minimum(first + i, bottom - 1) for i in range(block.height)]
                lefts, outs = [patches.row(i) for i in rows], [out.row(i) for i in rows]
                sums = _block_sums(tile, lefts, panel, groups, block, out.dtype)
                for v, span in enumerate(spans):
                    start = panel.moved(0, WORD)[Span(v * LANES, LANES)].to(out.dtype)
                    for i, (left, target) in enumerate(zip(lefts, outs)):
                        result = sums[i, v].value + start
                        target[span] = result - left.moved(0, WORD)[0] if with_sums else result


def _block_sums(
    tile: Tile, lefts: list[Pointer], panel: Pointer, groups: Value, block: _Block, dtype: Any
) -> dict[tuple[int, int], Variable]:
    """The sums of products for each row and each vector of columns in a block."""
    cells = list(product(range(block.height), range(block.vectors)))
    planes = list(product(range(block.left_planes), range(block.right_planes)))
    weights = panel.moved(block.vectors * LANES * WORD.itemsize, np.int32)
    totals = {cell: Variable(tile.constant(0, dtype, LANES)) for cell in cells}

    def add_groups(start: Value | int, stop: Value) -> None:
        zero = tile.constant(0, np.int32, LANES)
        sums = {key: Variable(zero) for key in product(cells, planes)}
        with tile.loop(start, stop) as group:
            count = block.vectors * block.right_planes
            vectors = weights.moved(group * count * _VECTOR_BYTES)
            rights = [vectors[Span(i * LANES, LANES)] for i in range(count)]
            for (i, left), p in product(enumerate(lefts), range(block.left_planes)):
                word = left.moved(groups * _GROUP * p + _ROW_HEADER, np.int32)[group].spread(LANES)
                for v, q in product(range(block.vectors), range(block.right_planes)):
                    total = sums[(i, v), (p, q)]
                    total.value = _dot(total.value, word, rights[v * block.right_planes + q])
        for (cell, (p, q)), total in sums.items():
            totals[cell].value += total.value.to(dtype) << 8 * (p + q)

    if dtype == np.int32:
        # The result is known to fit, so it does no harm if a sum wraps on the way.
        add_groups(0, groups)
    else:
        with tile.loop(0, groups, _MOST_GROUPS) as start:
            add_groups(start, minimum(start + _MOST_GROUPS, groups))
    return totals


def _choose_block(rows: int, columns: int, left_planes: int, right_planes: int) -> _Block:
    """The block that wastes least on the matrix's edges, and among those the largest."""

    def best(length: int, sizes: list[int]) -> int:
        # A block of one more row or vector costs about this much less for each.
        return min(sizes, key=lambda size: -(-length // size) * (size + 0.25))

    widths = [1, 2, 3, 4] if REGISTERS == 32 else [1, 2]
    heights = [1, 4, 6] if REGISTERS == 32 or _HAS_VNNI else [1, 4]
    height = best(rows, [max(1, n // left_planes) for n in heights])
    vectors = best(-(-columns // LANES), [max(1, n // right_planes) for n in widths])
    return _Block(height, vectors, left_planes, right_planes)


def _convolve(
    schedule: Schedule, node: Node, x: View, w: View, bias: View | None, window: Window
) -> View:
    """`w` is [batch, depth, columns], and its batch is either one or that of `x`."""
    batches, depth, columns = w.shape
    shape = (x.shape[0], *window.extent, columns)
    rows, groups = math.prod(shape[:-1]), -(-depth // _GROUP)
    block = _choose_block(rows // batches, columns, x.dtype.itemsize, w.dtype.itemsize)
    x_zp, w_zp = zero_points(node)
    a0, b0 = x_zp + (1 << 8 * x.dtype.itemsize - 1), w_zp - 128 * (block.right_planes - 1)
    addend = safe_bias(node, bias, depth)

    def pack(early: Schedule) -> View:
        width = block.vectors * LANES
        size = width * (WORD.itemsize + groups * _GROUP * block.right_planes)
        start = dense(early, (addend or View.of(np.zeros(1, np.int64))).broadcast((columns,)))
        packed, out = new_rows(np.uint8, (batches, -(-columns // width), size))
        arguments = (out, w, start, b0, a0, block.vectors)
        early.call(_pack_panels, (packed.size // size, size), *arguments)
        return packed

    panels, x = precomputed(schedule, pack, w), dense(schedule, x)
    length = _ROW_HEADER + groups * _GROUP * block.left_planes
    # Rows an odd number of cache lines apart do not compete for the same places in the cache.
    length = length if length < 8 * CACHE_LINE else (-(-length // CACHE_LINE) | 1) * CACHE_LINE
    _, patches = new_rows(np.uint8, (rows, length))
    # Each tile reads all its weights, so it needs more rows if those come from far away.
    far = panels.size // batches > _CACHED_WEIGHT_BYTES
    least_rows = _ROWS_FOR_FAR_WEIGHTS if far else _ROWS_FOR_CACHED_WEIGHTS
    # With too few rows for two tiles, all patches are made first and the columns are divided.
    by_columns = far and rows < 2 * least_rows
    schedule.start_stage(rows, 1 if by_columns else least_rows)
    arguments = (patches, x, x_zp, b0, groups, *window)
    schedule.call(
        _pack_patches, (rows, length), *arguments, dilated=window.dilated, with_sums=bool(b0)
    )
    if by_columns:
        schedule.start_stage(rows, rows, column_multiple=block.vectors * LANES)
    sums, out = new_rows(node.dtype.numpy if addend else np.int64, shape)
    schedule.call(
        _multiply,
        (rows, columns),
        *(out, patches._replace(shared=True), panels, rows // batches, groups),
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
