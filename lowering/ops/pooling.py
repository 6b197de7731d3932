"""Pools over the last one, two or three axes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from lowering.ops.convolution import trimmed
from lowering.ops.resizing import resampled, taps_of
from lowering.ops.taking import take
from lowering.ops.windows import Window, adaptive_windows, flat_positions, members, plain_windows
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, constant, corrected, maximum, operator, select
from tosa_ref import Array, DType
from tosa_ref.ir.operators import Op

aten = torch.ops.aten
_MAX_SEPARATE_TAPS = 5


def _pool2d(op: str, x: Value, windows: Sequence[Window]) -> Value:
    kernel, stride = [w.kernel for w in windows], [w.stride for w in windows]
    if kernel == stride == [1, 1]:
        return x
    pads = [w.padding(length) for w, length in zip(windows, x.shape[1:])]
    x, pad = trimmed(x, pads, kernel, stride)
    return x.apply(op, kernel=kernel, stride=stride, pad=pad)


def _pool(op: str, x: Value, windows: Sequence[Window]) -> Value:
    """TOSA's pool, which leaves padding out. Three axes take two steps."""
    outer, space = x.shape[: -len(windows)], x.shape[-len(windows) :]
    channels = outer[-1] if outer else 1
    y = x.reshape(-1, channels, *space).move(1, -1)
    if len(windows) == 1:
        y = _pool2d(op, y.unsqueeze(1), [Window(), *windows])
    else:
        y = _pool2d(op, y.reshape(-1, *y.shape[-3:]), windows[-2:])
    if len(windows) == 3:
        plane = y.shape[1] * y.shape[2]
        y = _pool2d(
            op, y.reshape(-1, space[0], plane, channels), [windows[0], Window(outputs=plane)]
        )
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
        raise Unsupported("TOSA's average of integers rounds otherwise than PyTorch's")
    windows = plain_windows(call().shape, kernel_size, stride, padding)
    if count_include_pad and not divisor_override:
        x = x.pad([(0, 0)] * (x.rank - len(windows)) + [(w.before, w.before) for w in windows])
        windows = [w._replace(before=0) for w in windows]
    y = _pool(Op.AVG_POOL2D, x, windows)
    if not divisor_override:
        return y
    counts = [w.within(0, length) for w, length in zip(windows, x.shape[-len(windows) :])]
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
    windows = plain_windows(call().shape, kernel_size, stride, padding, dilation)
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
            matrix = members(positions, x.shape[axis])
            x = resampled(x, axis, *taps_of(matrix / matrix.sum(1, keepdims=True)))
    return x


def _shared_out(gradient: Value, matrices: Sequence[Array]) -> Value:
    """The gradient of a pool that is an [outputs, inputs] matrix on each of the last axes."""
    for axis, matrix in enumerate(matrices, start=gradient.rank - len(matrices)):
        gradient = resampled(gradient, axis, *taps_of(matrix.T))
    return gradient


@lowers(aten._adaptive_avg_pool2d_backward.default, aten._adaptive_avg_pool3d_backward.default)
def adaptive_avg_pool_backward(gradient: Value, x: Value) -> Value:
    _, taps = adaptive_windows(x.shape, gradient.shape)
    matrices = map(members, taps, x.shape[-len(taps) :])
    return _shared_out(gradient, [matrix / matrix.sum(1, keepdims=True) for matrix in matrices])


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
    windows, matrices = plain_windows(gradient.shape, kernel_size, stride, padding), []
    for w, length in zip(windows, x.shape[-len(windows) :]):
        margin = w.before * count_include_pad
        divisors = 1 if divisor_override else w.within(-margin, length + margin)[:, None]
        matrices.append(members(w.taps(length), length) / divisors)
    return _shared_out(gradient, matrices) / (divisor_override or 1)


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
    """Each position asks the few windows that hold it whether it was their maximum."""
    windows = plain_windows(gradient.shape, kernel_size, stride, padding, dilation)
    space, pooled = x.shape[-len(windows) :], gradient.shape[-len(windows) :]
    holders = [taps_of(members(w.taps(n), n).T)[0] for w, n in zip(windows, space)]
    asked = np.sort(flat_positions(holders, pooled))
    own = np.where(np.diff(asked, prepend=-1), np.arange(len(asked))[:, None], -1)
    gradients, winners = (
        take(v.reshape(-1, math.prod(pooled)), 1, asked) for v in (gradient.wide(), indices)
    )
    return select(winners.eq(constant(own, winners.dtype)), gradients, 0).sum(2).reshape(*x.shape)
