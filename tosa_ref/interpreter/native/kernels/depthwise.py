"""DEPTHWISE_CONV2D, with one channel to each vector lane."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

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
from tosa_ref.interpreter.native.kernels import elementwise
from tosa_ref.interpreter.native.kernels.bounds import safe_bias, sum_bound
from tosa_ref.interpreter.native.kernels.movement import dense, matrix_size, new_rows, reshape
from tosa_ref.interpreter.native.kernels.windows import Window, lines, placements
from tosa_ref.interpreter.native.language import (
    Pointer,
    Span,
    Value,
    Variable,
    interleaved,
    joined,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.runner import precomputed
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View, aligned
from tosa_ref.ir.dtypes import Array, Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

_CHANNELS_AT_ONCE = 32
# This is a multiple of every processor's GROUP.
_TAPS_AT_ONCE = 4
# The taps in the order in which `_slide_3x3` pairs them. Tap 9 has a weight of zero.
_SLIDING_TAPS = [0, 3, 1, 4, 6, 7, 2, 5, 9, 8]
# Sliding starts afresh in each tile.
_LEAST_SLIDING_ROWS = 24


def _tap_by_tap(
    tile: Tile,
    out: Matrix,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    zero_point: Value,
    *window: Any,
    dilated: bool,
) -> None:
    with placements(tile, x, window, dilated) as (row, placed):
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


def _locate_taps(
    tile: Tile, out: Matrix, x: Tensor, padding: Tensor, down: Tensor, across: Tensor
) -> None:
    """Where each tap's pixel is, in bytes after the start of `x`. See `_tap_offsets`."""
    with lines(tile, (x.shape[0], down.shape[0], across.shape[0])) as ((batch, y), rows, moved):
        line = down.moved(y * down.strides[0])
        with tile.loop(*rows) as row, tile.loop(0, tile.columns, _TAPS_AT_ONCE) as tap:
            taps = Span(tap, _TAPS_AT_ONCE)
            offsets = line[taps] + across.moved((row + moved) * across.strides[0])[taps]
            inside = offsets + batch * x.strides[0]
            out.row(row)[taps] = where(offsets < 0, padding.address - x.address, inside)


def _tap_offsets(x: View, window: Window, axis: int) -> View:
    """For each position along an axis, and each tap, that axis's part of the pixel's offset.

    Where the tap falls on padding, the part is so far below zero that the sum is too.
    """
    extent, _, before, stride, dilation = (field[axis] for field in window)
    taps = np.indices(window.kernel, np.int64)[axis].ravel()
    places = np.arange(extent, dtype=np.int64)[:, None] * stride - before + taps * dilation
    inside = (places >= 0) & (places < x.shape[axis + 1])
    offsets = np.where(inside, places * x.strides[axis + 1], -(2**61))
    return View.of(np.pad(offsets, [(0, 0), (0, -taps.size % _TAPS_AT_ONCE)], "edge"))


def _channel_order(width: int) -> Array:
    """The order of a run of channels in which their taps are quickest to interleave.

    x86 interleaves within each 128 bits of a register, and 16-bit values fill two such results.
    """
    order = np.arange(width)
    if LEFT.itemsize == 1 or width == LANES:
        return order
    return order.reshape(-1, LANES // 4, GROUP, 4).transpose(0, 2, 1, 3).ravel()


def _grouped(taps: Sequence[Value]) -> list[Value]:
    """`GROUP` pixels of a run of channels, as `dot`'s left factors in `_channel_order`."""
    order = GROUP * _channel_order(taps[0].lanes)[:, None] + np.arange(GROUP)
    return interleaved(taps).pick(order.ravel().tolist()).parts(GROUP * LANES)


def _in_order(sums: Sequence[Value]) -> Value:
    return joined(sums).pick(_channel_order(len(sums) * LANES).argsort().tolist())


def _group_by_group(
    tile: Tile,
    out: Matrix,
    offsets: Matrix,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    *,
    width: int,
) -> None:
    """`weights` is [runs, groups, width, GROUP]. The last run of channels may overlap another."""
    zero, planes = tile.constant(0, np.int32, LANES), plane_count(x.dtype, LEFT)
    with tile.loop(0, tile.rows) as row, tile.loop(0, weights.shape[0]) as run:
        first = minimum(run * width, tile.columns - width)
        source, channels = x.moved(first * x.dtype.itemsize), Span(first, width)
        sums = [[Variable(zero) for _ in range(width // LANES)] for _ in range(planes)]
        with tile.loop(0, weights.shape[1]) as group:
            pixels = [
                source.moved(offsets.row(row)[group * GROUP + i])[Span(0, width)]
                for i in range(GROUP)
            ]
            rights = weights.moved(run * weights.strides[0] + group * weights.strides[1])
            for totals, taps in zip(sums, zip(*(as_planes(pixel, LEFT) for pixel in pixels))):
                for v, (total, left) in enumerate(zip(totals, _grouped(taps))):
                    right = rights[Span(v * GROUP * LANES, GROUP * LANES)]
                    total.value = dot(total.value, left, right)
        result = bias[channels]
        for plane, totals in enumerate(sums):
            result += _in_order([total.value for total in totals]).to(out.dtype) << 8 * plane
        out.row(row)[channels] = result


def _slide_3x3(
    tile: Tile,
    out: Matrix,
    x: Tensor,
    padding: Tensor,
    down: Tensor,
    weights: Tensor,
    bias: Tensor,
    line_length: Value,
    before: Value,
) -> None:
    """As `_group_by_group`, but each step along a line reads and pairs only one new column.

    The pairs are the upper two pixels of each column, and neighbours in the lowest row.
    """
    width = 2 * LANES
    with lines(tile, (x.shape[0], down.shape[0], line_length)) as ((batch, y), rows, moved):
        offsets = [down.moved(y * down.strides[0])[3 * i] for i in range(3)]
        image = x.address + batch * x.strides[0]
        # A row of padding has no pixel that lies inside.
        lengths = [where(offset < 0, 0, x.shape[2]) for offset in offsets]
        with tile.loop(0, weights.shape[0]) as run:
            channels = Span(minimum(run * width, tile.columns - width), width)
            rights = weights.moved(run * weights.strides[0])

            def column(row: Value) -> list[Value]:
                place = row + moved - before
                addresses = (
                    where(
                        place.unsigned() < length,
                        image + offset + place * x.strides[2],
                        padding.address,
                    )
                    for offset, length in zip(offsets, lengths)
                )
                return [Pointer(address, x.dtype)[channels].to(LEFT) for address in addresses]

            left, middle = column(rows[0]), column(rows[0] + 1)
            start = (left[:2], middle[:2], [left[2], middle[2]])
            kept = [[Variable(part) for part in _grouped(pair)] for pair in start]
            lowest = Variable(middle[2])
            with tile.loop(*rows) as row:
                right = column(row + 2)
                pairs = [[part.value for part in pair] for pair in kept]
                pairs += [_grouped(right[:2]), _grouped([lowest.value, right[2]])]
                sums = [tile.constant(0, np.int32, LANES)] * 2
                for (group, pair), v in product(enumerate(pairs), (0, 1)):
                    sums[v] = dot(sums[v], pair[v], rights[Span((2 * group + v) * width, width)])
                out.row(row)[channels] = bias[channels] + _in_order(sums)
                for variables, pair in zip(kept, (pairs[1], pairs[3], pairs[4])):
                    variables[0].value, variables[1].value = pair
                lowest.value = right[2]


def _convolve_groups(
    schedule: Schedule, node: Node, x: View, w: Array, bias: Array, window: Window
) -> View:
    """Give several taps at a time to the processor's dot product. `w` is [taps, channels]."""
    (taps, channels), zero_point = w.shape, int(node.attrs["input_zp"])
    slides = LEFT.itemsize == 2 and channels >= 2 * LANES and window.kernel == (3, 3)
    slides = slides and window.stride[1] == window.dilation[1] == 1
    width = 2 * LANES if slides else _CHANNELS_AT_ONCE if channels >= _CHANNELS_AT_ONCE else LANES
    runs = np.arange(0, channels, width).clip(max=channels - width)[:, None] + _channel_order(width)
    padded = np.pad(w, [(0, -taps % GROUP), (0, 0)])
    grouped = (padded[_SLIDING_TAPS] if slides else padded).reshape(-1, GROUP, channels)
    weights = aligned(grouped[..., runs].transpose(2, 0, 3, 1).astype(RIGHT))
    start = bias - (zero_point + plane_offset(x.dtype, LEFT)) * w.sum(0, np.int64)
    rows, padding = node.size // channels, View.of(np.full(channels, zero_point, x.dtype))
    sums, out = new_rows(node.dtype.numpy, node.shape)
    constants = View.of(weights), View.of(aligned(start.astype(sums.dtype)))
    down, size, work = _tap_offsets(x, window, 0), (rows, channels), node.size * taps
    if slides:
        schedule.start_stage(rows, _LEAST_SLIDING_ROWS)
        line = window.extent[1], window.before[1]
        schedule.call(_slide_3x3, size, out, x, padding, down, *constants, *line, work=work)
        return sums
    _, offsets = new_rows(WORD, (rows, down.shape[1]))
    across = _tap_offsets(x, window, 1)
    schedule.call(_locate_taps, (rows, offsets.columns), offsets, x, padding, down, across)
    schedule.call(_group_by_group, size, out, offsets, x, *constants, work=work, width=width)
    return sums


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
    copies = x.laid_out((*x.shape, channels // x.shape[3]), (*x.strides, 0))
    x = dense(schedule, reshape(schedule, copies, (*x.shape[:3], channels)))
    window = Window(node.shape[1:3], node.inputs[1].shape[:2], pad[::2], stride, dilation)
    fits_dot = not is_float and not weight_zp and taps <= MOST_PRODUCTS and channels >= LANES
    if fits_dot and addend and w.buffer.constant is not None:
        weights = w.values().reshape(taps, channels)
        return _convolve_groups(schedule, node, x, weights, addend.values(), window)
    accumulator = (
        np.float32 if is_float else np.int32 if sum_bound(node, taps) < 2**31 else np.int64
    )
    w = reshape(schedule, w, (taps, channels))
    centred = precomputed(
        schedule,
        lambda early: elementwise.apply(early, _centred, accumulator, w.shape, w, int(weight_zp)),
        w,
    )
    offsets = View.of(np.zeros(1, np.int64)) if addend is None else addend
    offsets = dense(schedule, offsets.broadcast((channels,)))
    sums, rows = new_rows(offsets.dtype, node.shape)
    arguments = (rows, x, centred, offsets, int(input_zp), *window)
    size, work = matrix_size(node.shape), node.size * taps
    schedule.call(_tap_by_tap, size, *arguments, work=work, dilated=window.dilated)
    if addend is None:
        return elementwise.with_checked_bias(schedule, sums, bias, node.dtype)
    return sums


RULES: dict[str, Callable[..., View]] = {Op.DEPTHWISE_CONV2D: _depthwise_conv}
