"""Convolutions and MATMUL of floats, on BLAS.

Each takes a `cache`, where it keeps its prepared weights if those are the same in every run.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tosa_ref.ir.dtypes import Array, Shape
from tosa_ref.ir.operators import Op

Cache = list[Array] | None
# A convolution copies its windows in blocks of about this many values, so that they stay in the
# cache. A block has enough rows to keep BLAS efficient, unless that would make it huge.
_BLOCK_VALUES, _BLOCK_ROWS, _MOST_BLOCK_VALUES = 1 << 17, 256, 32 << 20
_FEW_CHANNELS = 64


def _widened(x: Array) -> Array:
    """Integers come here only from graphs that TOSA would refuse, such as products of int32."""
    return x.astype(np.int64 if x.dtype.kind in "iu" else np.float32, copy=not x.flags.aligned)


def _weights(cache: Cache, prepare: Callable[[], Array]) -> Array:
    if cache is None:
        return _widened(prepare())
    if not cache:
        cache.append(_widened(prepare()))
    return cache[0]


def with_bias(sums: Array, bias: Array) -> Array:
    """Narrow floats are rounded before their bias is added."""
    return _add_rows(_widened(sums.astype(bias.dtype, copy=False)), _widened(bias))


def _add_rows(sums: Array, bias: Array) -> Array:
    """Add in place. Whole image rows make NumPy's inner loop long when there are few channels."""
    width, channels = sums.shape[-2:]
    if 1 < len(bias) < _FEW_CHANNELS:
        rows = sums.reshape(-1, width * channels)
        rows += np.tile(bias, width)
    else:
        sums += bias
    return sums


def _windows(
    x: Array,
    kernel: Shape,
    pad: Shape,
    stride: Shape,
    dilation: Shape,
) -> Array:
    """A view [N, *positions, *taps, C] of the input, padded with zeros."""
    x = _widened(x)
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
            np.moveaxis(x, i + 1, 0)[((places < 0) | (places >= length)).ravel()] = 0
            steps[i], gaps[i], pads[2 * i : 2 * i + 2] = taps, 1, (0, 0)
    if any(pads):
        before_all, extent = pads[::2], x.shape[1:-1]
        source = np.empty(
            (len(x), *map(sum, zip(before_all, extent, pads[1::2])), x.shape[-1]), x.dtype
        )
        for axis, (first, length) in enumerate(zip(before_all, extent), 1):
            along = source.swapaxes(0, axis)
            along[:first] = along[first + length :] = 0
        inside = source[:, *(slice(first, first + n) for first, n in zip(before_all, extent))]
        inside[...] = x
    else:
        source = np.ascontiguousarray(x)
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
    pad: Shape,
    stride: Shape,
    dilation: Shape,
    cache: Cache,
    **_: Any,
) -> Array:
    channels, depth = len(w), math.prod(w.shape[1:])
    weights = _weights(cache, lambda: np.ascontiguousarray(w.reshape(channels, depth)).T)
    if depth == x.shape[-1] and not any(pad) and math.prod(stride) == 1:
        products = _for_blas(_widened(x).reshape(-1, depth)) @ weights
        return with_bias(products.reshape(*x.shape[:-1], channels), bias)
    windows = _windows(x, w.shape[1:-1], pad, stride, dilation)
    positions = windows.shape[: x.ndim - 1]
    sums = np.empty((*positions, channels), weights.dtype)
    least_rows = min(_BLOCK_ROWS, _MOST_BLOCK_VALUES // depth)
    rows = max(_BLOCK_VALUES // max(depth, channels), least_rows, 1)
    for block in _blocks(positions, rows):
        patches = np.ascontiguousarray(windows[block]).reshape(-1, depth)
        np.matmul(patches, weights, out=sums[block].reshape(-1, channels))
    return with_bias(sums, bias)


def fully_connected(x: Array, w: Array, bias: Array, **attrs: Any) -> Array:
    return conv(x[:, None], w[:, None], bias, pad=(0, 0), stride=(1,), dilation=(1,), **attrs)[:, 0]


def _overlap(dense: int, strided: int, stride: int, offset: int) -> tuple[slice, slice]:
    """Each `i` in `range(dense)` and its `i * stride + offset`, if that is in `range(strided)`."""
    first = max(0, -(offset // stride))
    count = min(dense, (strided - 1 - offset) // stride + 1) - first
    if count <= 0:
        return slice(0), slice(0)
    start = first * stride + offset
    return slice(first, first + count), slice(start, start + (count - 1) * stride + 1, stride)


def transpose_conv(
    x: Array, w: Array, bias: Array, out_pad: Shape, stride: Shape, cache: Cache, **_: Any
) -> Array:
    channels, height, width, depth = w.shape
    taps = _weights(cache, lambda: np.ascontiguousarray(w.transpose(1, 2, 3, 0)))
    values = _widened(x)
    extent = [
        (x.shape[i + 1] - 1) * stride[i] + sum(out_pad[2 * i : 2 * i + 2]) + w.shape[i + 1]
        for i in (0, 1)
    ]
    total = np.zeros((len(x), *extent, channels), taps.dtype)
    for i, j in np.ndindex(height, width):
        rows_in, rows_out = _overlap(x.shape[1], extent[0], stride[0], i + out_pad[0])
        columns_in, columns_out = _overlap(x.shape[2], extent[1], stride[1], j + out_pad[2])
        part = values[:, rows_in, columns_in]
        product = part.reshape(-1, depth) @ taps[i, j]
        total[:, rows_out, columns_out] += product.reshape(*part.shape[:3], channels)
    return with_bias(total, bias)


def _for_blas(x: Array) -> Array:
    """NumPy falls back on a slow loop unless a matrix has whole rows or columns."""
    rows, columns = x.strides[-2:]
    whole_rows = columns == x.itemsize and rows >= x.shape[-1] * x.itemsize
    whole_columns = rows == x.itemsize and columns >= x.shape[-2] * x.itemsize
    return x if whole_rows or whole_columns else np.ascontiguousarray(x)


def matmul(a: Array, b: Array, cache: Cache, **_: Any) -> Any:
    return _for_blas(_widened(a)) @ _weights(cache, lambda: _for_blas(b))


KERNELS: dict[str, Callable[..., Any]] = {
    Op.CONV2D: conv,
    Op.CONV3D: conv,
    Op.FULLY_CONNECTED: fully_connected,
    Op.MATMUL: matmul,
    Op.TRANSPOSE_CONV2D: transpose_conv,
}
