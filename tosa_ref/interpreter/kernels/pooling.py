"""Pooling and resizing, which work on one spatial axis after the other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels.checks import require_range
from tosa_ref.interpreter.kernels.reduction import without_nan
from tosa_ref.ir.dtypes import Array, Shape
from tosa_ref.ir.operators import Op


def overlap(dense: int, strided: int, stride: int, offset: int) -> tuple[slice, slice]:
    """Each `i` in `range(dense)` and its `i * stride + offset`, if that is in `range(strided)`."""
    first = max(0, -(offset // stride))
    count = min(dense, (strided - 1 - offset) // stride + 1) - first
    if count <= 0:
        return slice(0), slice(0)
    start = first * stride + offset
    return slice(first, first + count), slice(start, start + (count - 1) * stride + 1, stride)


def _spans(length: int, kernel: int, stride: int, before: int, after: int) -> tuple[Array, Array]:
    """Where each window starts and ends, without its padding."""
    starts = np.arange(-before, length + after - kernel + 1, stride)
    return np.maximum(starts, 0), np.minimum(starts + kernel, length)


def _pool(
    ufunc: np.ufunc, neutral: Any, x: Array, kernel: Shape, stride: Shape, pad: Shape
) -> Array:
    """Reduce each window, in the type of `neutral`, without ever building the padding."""
    # The axis that shrinks more goes first, so that no step is larger than both ends.
    axes = [
        (axis, _spans(x.shape[axis], kernel[i], stride[i], *pad[2 * i : 2 * i + 2]))
        for i, axis in enumerate((1, 2))
    ]
    if len(axes[0][1][0]) > x.shape[1]:
        axes.reverse()
    for axis, (starts, ends) in axes:
        shape = (*x.shape[:axis], len(starts), *x.shape[axis + 1 :])
        result = np.full(shape, neutral, neutral.dtype)
        source, target = np.moveaxis(x, axis, 0), np.moveaxis(result, axis, 0)
        if kernel[axis - 1] < len(starts):
            for tap in range(kernel[axis - 1]):
                offset = tap - pad[2 * axis - 2]
                outputs, inputs = overlap(len(target), len(source), stride[axis - 1], offset)
                ufunc(target[outputs], source[inputs], out=target[outputs])
        else:
            for i, (start, end) in enumerate(zip(starts, ends)):
                ufunc.reduce(source[start:end], dtype=result.dtype, out=target[i])
        x = result
    return x


def max_pool(x: Array, nan_mode: str, **window: Shape) -> Any:
    lowest = x.dtype.type(-np.inf)
    return without_nan(lambda y: _pool(np.maximum, lowest, y, **window), x, nan_mode, -np.inf)


def window_sizes(shape: Shape, kernel: Shape, stride: Shape, pad: Shape) -> Array:
    """How many elements each window covers, as [1, height, width, 1]."""
    spans = [_spans(shape[i + 1], kernel[i], stride[i], *pad[2 * i : 2 * i + 2]) for i in (0, 1)]
    return np.outer(*(ends - starts for starts, ends in spans))[None, :, :, None]


def avg_pool(x: Array, kernel: Shape, stride: Shape, pad: Shape, **_: Any) -> Any:
    sums = _pool(np.add, np.float64(0), x, kernel, stride, pad)
    return (sums / window_sizes(x.shape, kernel, stride, pad)).astype(x.dtype)


def resize(x: Array, scale: Shape, offset: Shape, border: Shape, mode: str) -> Array:
    is_float, bilinear = x.dtype.kind == "f", mode == "BILINEAR"
    if bilinear and not is_float:
        x = x.astype(np.int32 if x.dtype == np.int8 else np.int64)
    # The axis that grows less goes first, so that no step is larger than both ends.
    for i in sorted((0, 1), key=lambda i: (scale[2 * i] / scale[2 * i + 1], -i)):
        (up, down), last = scale[2 * i : 2 * i + 2], x.shape[i + 1] - 1
        whole, part = np.divmod(np.arange(offset[i], last * up + border[i] + 1, down), up)
        low, high = np.maximum(whole, 0), np.minimum(whole + 1, last)
        if not bilinear:
            nearest = np.where(2 * part >= up, high, low)
            require_range(nearest, 0, last, "the position")
            x = x.take(nearest, i + 1)
            continue
        require_range(low, 0, last, "the position")
        unit = 1 if is_float else up
        share = (part / up if is_float else part).astype(x.dtype).reshape(-1, *[1] * (2 - i))
        x = x.take(low, i + 1) * (unit - share) + x.take(high, i + 1) * share
    return x


KERNELS: dict[str, Callable[..., Any]] = {
    Op.AVG_POOL2D: avg_pool,
    Op.MAX_POOL2D: max_pool,
    Op.RESIZE: resize,
}
