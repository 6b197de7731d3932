"""Integer convolutions and MATMUL, as products of two matrices."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from tosa_ref.interpreter.cost import MACS_PER_STEP
from tosa_ref.interpreter.native.calling import WORD
from tosa_ref.interpreter.native.instructions import (
    LEFT,
    plane_count,
    plane_offset,
)
from tosa_ref.interpreter.native.kernels import winograd
from tosa_ref.interpreter.native.kernels.bounds import safe_bias, zero_points
from tosa_ref.interpreter.native.kernels.elementwise import with_checked_bias
from tosa_ref.interpreter.native.kernels.matrices import (
    BYTE,
    STEP,
    choose_block,
    multiply,
    new_patches,
    pack_panels,
    pack_patches,
)
from tosa_ref.interpreter.native.kernels.movement import assign, dense, new_rows, reshape
from tosa_ref.interpreter.native.kernels.windows import Window
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.runner import precomputed
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

# Weights of this size stay in the second-level cache from one tile to the next.
_CACHED_WEIGHT_BYTES = 1 << 18
_ROWS_FOR_CACHED_WEIGHTS = 24
# Products in 16 bits are slow enough that fewer rows hide the wait for the others.
_ROWS_FOR_FAR_WEIGHTS = 96 if LEFT.itemsize == 1 else 36
# A tile of whole rows this long would push the results of its own operators out of the cache.
_LONG_ROW = 768


def _convolve(
    schedule: Schedule, node: Node, x: View, w: View, bias: View | None, window: Window
) -> View:
    """`w` is [batch, depth, columns], and its batch is either one or that of `x`."""
    batches, depth, columns = w.shape
    shape = (x.shape[0], *window.extent, columns)
    rows, steps = math.prod(shape[:-1]), -(-depth // STEP)
    block = choose_block(rows // batches, columns, plane_count(x.dtype, LEFT), w.dtype.itemsize)
    x_zp, w_zp = zero_points(node)
    a0, b0 = x_zp + plane_offset(x.dtype, LEFT), w_zp + plane_offset(w.dtype, BYTE)
    addend = safe_bias(node, bias, depth)

    def pack(early: Schedule) -> View:
        width = block.vectors * LANES
        size = width * (WORD.itemsize + steps * STEP * block.right_planes)
        start = dense(early, (addend or View.of(np.zeros(1, np.int64))).broadcast((columns,)))
        packed, out = new_rows(BYTE, (batches, -(-columns // width), size))
        arguments = (out, w, start, b0, a0, block.vectors)
        early.call(pack_panels, (packed.size // size, size), *arguments)
        return packed

    panels, x = precomputed(schedule, pack, w), dense(schedule, x)
    patches = new_patches(rows, depth, block.left_planes)
    # Each tile reads all its weights, so it needs more rows if those come from far away.
    far = panels.size // batches > _CACHED_WEIGHT_BYTES
    least_rows = _ROWS_FOR_FAR_WEIGHTS if far else _ROWS_FOR_CACHED_WEIGHTS
    # With long rows, or too few for two tiles, patches are made first and columns are divided.
    few = rows < 2 * least_rows
    by_columns = far and (few or columns >= _LONG_ROW)
    schedule.start_stage(rows, 1 if by_columns else least_rows)
    arguments = (patches, x, x_zp, b0, steps, *window)
    schedule.call(
        pack_patches,
        (rows, patches.columns),
        *arguments,
        dilated=window.dilated,
        with_sums=bool(b0),
    )
    if by_columns:
        schedule.start_stage(
            rows, rows if few else least_rows, column_multiple=block.vectors * LANES
        )
    sums, out = new_rows(node.dtype.numpy if addend else np.int64, shape)
    schedule.call(
        multiply,
        (rows, columns),
        *(out, patches._replace(shared=True), panels, rows // batches, steps),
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
    if winograd.suits(node, w, bias, window):
        return winograd.convolve(schedule, node, x, w.values(), bias.values(), window)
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
