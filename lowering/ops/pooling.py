"""Pools over the last one, two or three axes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from lowering.frontend.torch_operators import aten
from lowering.ops.convolution import trimmed
from lowering.ops.resizing import resampled, taps_of
from lowering.ops.taking import take
from lowering.ops.windows import (
    Window,
    adaptive_windows,
    flat_positions,
    regular_windows,
    window_matrix,
)
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, constant, corrected, maximum, operator, select
from tosa_ref import Array, DType
from tosa_ref.ir.operators import Op

_MAX_SEPARATE_TAPS = 5  # A longer window is gathered and reduced, not sliced once for each tap.


def _pool2d(op: str, x: Value, windows: Sequence[Window]) -> Value:
    kernel, stride = [w.kernel for w in windows], [w.stride for w in windows]
    if kernel == stride == [1, 1]:
        return x
    pads = [w.padding(length) for w, length in zip(windows, x.shape[1:])]
    x, pad = trimmed(x, pads, kernel, stride)
    return x.apply(op, kernel=kernel, stride=stride, pad=pad)


def _pool(op: str, x: Value, windows: Sequence[Window]) -> Value:
    """TOSA's pool, which does not count padding. A pool over three axes takes two of them."""
    outer, space = x.shape[: -len(windows)], x.shape[-len(windows) :]
    channels = outer[-1] if outer else 1
    y = x.reshape(-1, channels, *space).move(1, -1)
    if len(windows) == 1:
        y = _pool2d(op, y.unsqueeze(1), [Window(), *windows])
    else:
        y = _pool2d(op, y.reshape(-1, *y.shape[-3:]), windows[-2:])
    if len(windows) == 3:
        # Devices pool many channels at once, so a single one takes the columns as its channels.
        depth = channels if channels > 1 else y.shape[2]
        plane = math.prod(y.shape[1:]) // depth
        y = _pool2d(op, y.reshape(-1, space[0], plane, depth), [windows[0], Window(outputs=plane)])
    sizes = [w.outputs for w in windows]
    return y.reshape(-1, *sizes, channels).move(-1, 1).reshape(*outer, *sizes)


@lowers(aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if not x.dtype.is_float:
        raise Unsupported("TOSA's average of integers rounds differently from PyTorch's")
    windows = regular_windows(call().shape, kernel_size, stride, padding)
    if count_include_pad and not divisor_override:
        x = x.pad([(0, 0)] * (x.rank - len(windows)) + [(w.before, w.before) for w in windows])
        windows = [w._replace(before=0) for w in windows]
    y = _pool(Op.AVG_POOL2D, x, windows)
    if not divisor_override:
        return y
    counts = [w.count_within(0, length) for w, length in zip(windows, x.shape[-len(windows) :])]
    return y * constant(reduce(np.multiply.outer, counts) / divisor_override, y.dtype)


def _largest(x: Value, taps: Sequence[Array]) -> Value:
    """The maximum over windows that are given as [outputs, taps] positions for each last axis."""
    for axis, positions in enumerate(taps, start=x.rank - len(taps)):
        if positions.shape[1] <= _MAX_SEPARATE_TAPS:
            x = reduce(maximum, (take(x, axis, column) for column in positions.T))
        else:
            x = take(x, axis, positions).reduce(Op.REDUCE_MAX, [axis + 1]).without([axis + 1])
    return x


def _index_of_largest(x: Value, taps: Sequence[Array]) -> Value:
    count = len(taps)
    flat = flat_positions(taps, x.shape[-count:])
    windows = take(x.reshape(-1, math.prod(x.shape[-count:])), 1, flat)
    tap = windows.apply(Op.ARGMAX, axis=2)
    if x.dtype.is_float:  # PyTorch gives the last NaN of a window.
        order = constant(np.arange(flat.shape[1]), DType.INT32)
        last_nan = select(windows.eq(windows), 0, order).reduce(Op.REDUCE_MAX, [2]).without([2])
        tap = corrected(maximum(tap, last_nan), tap)
    table = constant(flat[..., None], DType.INT32)
    return operator(Op.GATHER, table, tap.permute(1, 0)).permute(1, 0, 2).reshape(*call().shape)


def _max_pool(x: Value, windows: Sequence[Window] | None, taps: Sequence[Array]) -> Any:
    y = _pool(Op.MAX_POOL2D, x, windows) if windows else _largest(x, taps)
    if isinstance(call().node.meta["val"], torch.Tensor):
        return y
    return y, _index_of_largest(x, taps) if 1 in call().wanted else None


@lowers(aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default)
@lowers(aten.max_pool1d_with_indices, aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    windows = regular_windows(call().shape, kernel_size, stride, padding, dilation)
    taps = [w.taps(length) for w, length in zip(windows, x.shape[-len(windows) :])]
    return _max_pool(x, windows if all(w.dilation == 1 for w in windows) else None, taps)


@lowers(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Value, output_size: Sequence[int]) -> Any:
    return _max_pool(x, *adaptive_windows(x.shape, call().shape))


@lowers(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(x: Value, output_size: Sequence[int]) -> Value:
    windows, taps = adaptive_windows(x.shape, call().shape)
    axes = range(x.rank - len(taps), x.rank)
    if all(len(positions) == 1 for positions in taps):
        return x.mean(*axes)
    if windows:
        return _pool(Op.AVG_POOL2D, x, windows)
    for axis, positions in zip(axes, taps):
        if len(positions) != x.shape[axis]:
            matrix = window_matrix(positions, x.shape[axis])
            x = resampled(x, axis, *taps_of(matrix / matrix.sum(1, keepdims=True)))
    return x


def _pool_gradient(gradient: Value, matrices: Sequence[Array]) -> Value:
    """The gradient of a pool that is an [outputs, inputs] matrix on each of the last axes."""
    for axis, matrix in enumerate(matrices, start=gradient.rank - len(matrices)):
        gradient = resampled(gradient, axis, *taps_of(matrix.T))
    return gradient


@lowers(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_avg_pool_backward(gradient: Value, x: Value) -> Value:
    _, taps = adaptive_windows(x.shape, gradient.shape)
    matrices = map(window_matrix, taps, x.shape[-len(taps) :])
    return _pool_gradient(gradient, [matrix / matrix.sum(1, keepdims=True) for matrix in matrices])


@lowers(aten.avg_pool2d_backward.default, aten.avg_pool3d_backward.default)
def avg_pool_backward(
    gradient: Value,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    windows, matrices = regular_windows(gradient.shape, kernel_size, stride, padding), []
    for w, length in zip(windows, x.shape[-len(windows) :]):
        margin = w.before * count_include_pad
        divisors = 1 if divisor_override else w.count_within(-margin, length + margin)[:, None]
        matrices.append(window_matrix(w.taps(length), length) / divisors)
    return _pool_gradient(gradient, matrices) / (divisor_override or 1)


@lowers(aten.max_pool2d_with_indices_backward, aten.max_pool3d_with_indices_backward)
def max_pool_backward(
    gradient: Value,
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: Value,
) -> Value:
    """Each input sums the gradients of those windows that contain it and chose it as maximum."""
    windows = regular_windows(gradient.shape, kernel_size, stride, padding, dilation)
    space, pooled = x.shape[-len(windows) :], gradient.shape[-len(windows) :]
    containing = [taps_of(window_matrix(w.taps(n), n).T)[0] for w, n in zip(windows, space)]
    candidates = np.sort(flat_positions(containing, pooled))
    # A window that is listed twice must count once, so its repeats get a position that none has.
    position = np.where(np.diff(candidates, prepend=-1), np.arange(len(candidates))[:, None], -1)
    gradients, argmaxes = (
        take(v.reshape(-1, math.prod(pooled)), 1, candidates) for v in (gradient.wide(), indices)
    )
    was_chosen = argmaxes.eq(constant(position, argmaxes.dtype))
    return select(was_chosen, gradients, 0).sum(2).reshape(*x.shape)
