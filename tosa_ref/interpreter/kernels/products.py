"""Convolutions and MATMUL.

Each takes a `cache`, where it keeps its prepared weights if those are the same in every run.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tosa_ref.interpreter.kernels.checks import extremes, narrowed
from tosa_ref.interpreter.kernels.exact import Weights
from tosa_ref.interpreter.kernels.pooling import overlap
from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.operators import Op

Cache = list[Weights] | None
_BLOCK_VALUES, _BLOCK_ROWS = 1 << 17, 256


def _weights(cache: Cache, prepare: Callable[[], Weights]) -> Weights:
    if cache is None:
        return prepare()
    if not cache:
        cache.append(prepare())
    return cache[0]


def _sums(shape: Shape, x: Array, weights: Weights) -> Array:
    """Room for the sums, in a type that they cannot overflow."""
    if x.dtype.kind not in "iu":
        return np.empty(shape, np.float32)
    return np.empty(shape, np.int32 if weights.bound < 2**31 else np.int64)


def _finished(sums: Array, weights: Weights, bias: Array | None, dtype: DType) -> Array:
    if dtype.is_float:
        if bias is None:
            return sums
        if bias.dtype != np.float32:
            sums = sums.astype(bias.dtype).astype(np.float32)
        return _add_rows(sums, bias.astype(np.float32, copy=False))
    low, high = (0, 0) if bias is None else extremes(bias)
    if weights.bound + max(-low, high) <= dtype.limits[1]:
        sums = sums.astype(dtype.numpy, copy=False)
        return sums if bias is None else _add_rows(sums, bias)
    sums = narrowed(sums, dtype, "sum")
    return sums if bias is None else narrowed(sums + bias.astype(np.int64), dtype)


def _add_rows(sums: Array, bias: Array) -> Array:
    """Add in place. Whole image rows make NumPy's inner loop long when there are few channels."""
    width, channels = sums.shape[-2:]
    rows = sums.reshape(-1, width * channels)
    rows += np.tile(bias, width) if len(bias) > 1 else bias
    return sums


def _centred(x: Array, zero_point: int, dtype: np.dtype[Any]) -> Array:
    if x.dtype == dtype and not zero_point:
        return np.require(x, requirements="A")
    values = x.astype(dtype, order="C")
    if zero_point:
        values -= zero_point
    return values


def _windows(
    x: Array,
    zero_point: int,
    dtype: np.dtype[Any],
    kernel: Shape,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
) -> Array:
    """A view [N, *positions, *taps, C] of the input less its zero point, padded with zeros."""
    steps, gaps, pads, counts = list(stride), list(dilation), list(pad), []
    for i, taps in enumerate(kernel):
        length, before = x.shape[i + 1], pad[2 * i]
        padded = before + length + pad[2 * i + 1]
        counts.append((padded - 1 - (taps - 1) * gaps[i]) // steps[i] + 1)
        if padded > 2 * max(length, counts[i] * taps):
            # Most of the padding would never be read, so pick out the places that are.
            places = (
                np.add.outer(np.arange(counts[i]) * steps[i], np.arange(taps) * gaps[i]) - before
            )
            x = x.take(places.ravel(), i + 1, mode="clip")
            np.moveaxis(x, i + 1, 0)[((places < 0) | (places >= length)).ravel()] = zero_point
            steps[i], gaps[i], pads[2 * i : 2 * i + 2] = taps, 1, (0, 0)
    if any(pads):
        before_all, extent = pads[::2], x.shape[1:-1]
        source = np.empty(
            (len(x), *map(sum, zip(before_all, extent, pads[1::2])), x.shape[-1]), dtype
        )
        for axis, (first, length) in enumerate(zip(before_all, extent), 1):
            along = source.swapaxes(0, axis)
            along[:first] = along[first + length :] = 0
        inside = source[:, *(slice(first, first + n) for first, n in zip(before_all, extent))]
        if zero_point:
            np.subtract(x, zero_point, out=inside, dtype=dtype)
        else:
            inside[...] = x
    else:
        source = np.ascontiguousarray(_centred(x, zero_point, dtype))
    batch, *spatial, channel = source.strides
    return as_strided(
        source,
        (len(x), *counts, *kernel, x.shape[-1]),
        (
            batch,
            *(s * n for s, n in zip(spatial, steps)),
            *(s * n for s, n in zip(spatial, gaps)),
            channel,
        ),
        writeable=False,
    )


def _blocks(shape: Shape, size: int) -> Iterator[tuple[int | slice, ...]]:
    """Indices that cut an array of this shape into contiguous pieces of about `size` elements."""
    axis = next(i for i in range(len(shape)) if math.prod(shape[i + 1 :]) <= size)
    pieces = max(1, round(math.prod(shape[axis:]) / size))
    step = max(1, -(-shape[axis] // pieces))
    for outer in np.ndindex(*shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def conv(
    x: Array,
    w: Array,
    bias: Array,
    input_zp: int,
    weight_zp: int,
    acc_type: DType,
    local_bound: bool,
    cache: Cache = None,
    **window: Shape,
) -> Array:
    channels, depth = len(w), math.prod(w.shape[1:])
    weights = _weights(
        cache,
        lambda: Weights(
            np.ascontiguousarray(w.reshape(channels, depth)).T, weight_zp, x.dtype, input_zp
        ),
    )
    windows = _windows(x, input_zp, weights.matrix.dtype, w.shape[1:-1], **window)
    positions = windows.shape[: x.ndim - 1]
    sums = _sums((*positions, channels), x, weights)
    rows = max(_BLOCK_VALUES // max(depth, channels), min(_BLOCK_ROWS, (32 << 20) // depth), 1)
    for block in _blocks(positions, rows):
        patches = np.ascontiguousarray(windows[block]).reshape(-1, depth)
        weights.multiply(patches, sums[block].reshape(-1, channels))
    return _finished(sums, weights, bias, acc_type)


def fully_connected(x: Array, w: Array, bias: Array, **attrs: Any) -> Array:
    return conv(x[:, None], w[:, None], bias, pad=(0, 0), stride=(1,), dilation=(1,), **attrs)[:, 0]


def depthwise_conv(
    x: Array,
    w: Array,
    bias: Array,
    input_zp: int,
    weight_zp: int,
    acc_type: DType,
    local_bound: bool,
    cache: Cache = None,
    **window: Shape,
) -> Array:
    height, width, _, copies = w.shape
    weights = _weights(
        cache,
        lambda: Weights(w.reshape(height * width, -1), weight_zp, x.dtype, input_zp, split=False),
    )
    if copies > 1:
        x = x.repeat(copies, axis=3)
    windows = _windows(x, input_zp, weights.matrix.dtype, (height, width), **window)
    taps = weights.matrix.reshape(height, width, -1)
    shape = (*windows.shape[:3], x.shape[3])
    if windows.strides[2] == x.shape[3] * windows.itemsize and shape[1] >= height * width // 2:
        # Neighbouring windows are adjacent in memory, so a whole row is one long inner loop.
        rows = windows.transpose(0, 1, 3, 4, 2, 5).reshape(*shape[:2], height, width, -1)
        values = np.einsum("nhijk,ijk->nhk", rows, np.tile(taps, shape[2])).reshape(shape)
    else:
        values = np.einsum("nhwijc,ijc->nhwc", windows, taps)
    sums = values.astype(_sums((), x, weights).dtype, order="C", copy=False)
    return _finished(sums, weights, bias, acc_type)


def transpose_conv(
    x: Array,
    w: Array,
    bias: Array,
    out_pad: Shape,
    stride: Shape,
    input_zp: int,
    weight_zp: int,
    acc_type: DType,
    local_bound: bool,
    cache: Cache = None,
) -> Array:
    channels, height, width, depth = w.shape
    weights = _weights(
        cache,
        lambda: Weights(
            w.transpose(1, 2, 3, 0).reshape(-1, channels), weight_zp, x.dtype, input_zp, split=False
        ),
    )
    taps = np.ascontiguousarray(weights.matrix).reshape(height, width, depth, channels)
    values = _centred(x, input_zp, taps.dtype)
    extent = [
        (x.shape[i + 1] - 1) * stride[i] + sum(out_pad[2 * i : 2 * i + 2]) + w.shape[i + 1]
        for i in (0, 1)
    ]
    total = np.zeros((len(x), *extent, channels), taps.dtype)
    for i, j in np.ndindex(height, width):
        rows_in, rows_out = overlap(x.shape[1], extent[0], stride[0], i + out_pad[0])
        columns_in, columns_out = overlap(x.shape[2], extent[1], stride[1], j + out_pad[2])
        part = values[:, rows_in, columns_in]
        product = part.reshape(-1, depth) @ taps[i, j]
        total[:, rows_out, columns_out] += product.reshape(*part.shape[:3], channels)
    sums = total.astype(_sums((), x, weights).dtype, copy=False)
    return _finished(sums, weights, bias, acc_type)


def _for_blas(x: Array) -> Array:
    """NumPy falls back on a slow loop unless a matrix has whole rows or columns."""
    rows, columns = x.strides[-2:]
    whole_rows = columns == x.itemsize and rows >= x.shape[-1] * x.itemsize
    whole_columns = rows == x.itemsize and columns >= x.shape[-2] * x.itemsize
    return x if whole_rows or whole_columns else np.ascontiguousarray(x)


def matmul(a: Array, b: Array, a_zp: int, b_zp: int, out_type: DType, cache: Cache = None) -> Array:
    weights = _weights(cache, lambda: Weights(_for_blas(b), b_zp, a.dtype, a_zp))
    sums = _sums((*a.shape[:2], b.shape[2]), a, weights)
    weights.multiply(_for_blas(_centred(a, a_zp, weights.matrix.dtype)), sums)
    return _finished(sums, weights, None, out_type)


KERNELS: dict[str, Callable[..., Any]] = {
    Op.CONV2D: conv,
    Op.CONV3D: conv,
    Op.DEPTHWISE_CONV2D: depthwise_conv,
    Op.FULLY_CONNECTED: fully_connected,
    Op.MATMUL: matmul,
    Op.TRANSPOSE_CONV2D: transpose_conv,
}
