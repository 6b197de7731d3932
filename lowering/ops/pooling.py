"""Pools over the last one, two or three axes."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from lowering.ops.convolution import per_axis, trimmed
from lowering.ops.resizing import resampled, taps_of
from lowering.ops.taking import take
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, constant, maximum, operator, select
from tosa_ref import Array, DType

aten = torch.ops.aten
_MAX_SEPARATE_TAPS = 5


class _Window(NamedTuple):
    """How a pool moves along one axis."""

    kernel: int = 1
    stride: int = 1
    before: int = 0
    outputs: int = 1
    dilation: int = 1

    def positions(self) -> Array:
        """[outputs, kernel], with those in the padding."""
        starts = np.arange(self.outputs)[:, None] * self.stride - self.before
        return starts + np.arange(self.kernel) * self.dilation

    def padding(self, length: int) -> tuple[int, int]:
        return self.before, max(0, int(self.positions().max()) + 1 - length)

    def taps(self, length: int) -> Array:
        """The positions, with the nearest real one of its window for each in the padding."""
        positions = self.positions()
        inside = (positions >= 0) & (positions < length)
        if not inside.any(1).all():
            raise Unsupported("some of its windows read only padding")
        first = np.where(inside, positions, length).min(1, keepdims=True)
        return positions.clip(first, np.where(inside, positions, 0).max(1, keepdims=True))


def _pooled_axes() -> int:
    """How many axes the operator pools, as its name says."""
    return next(count for count in (1, 2, 3) if f"pool{count}d" in str(call().node.target))


def _windows(kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> list[_Window]:
    count = _pooled_axes()
    kernel, stride, padding, dilation = (
        per_axis(values, count) for values in (kernel, stride or kernel, padding, dilation)
    )
    return list(map(_Window, kernel, stride, padding, call().shape[-count:], dilation))


def _pool2d(op: str, x: Value, windows: Sequence[_Window]) -> Value:
    kernel, stride = [w.kernel for w in windows], [w.stride for w in windows]
    if kernel == stride == [1, 1]:
        return x
    pads = [w.padding(length) for w, length in zip(windows, x.shape[1:])]
    x, pad = trimmed(x, pads, kernel, stride)
    return x.apply(op, kernel=kernel, stride=stride, pad=pad)


def _pool(op: str, x: Value, windows: Sequence[_Window]) -> Value:
    """TOSA's pool, which leaves padding out. Three axes take two steps."""
    outer, space = x.shape[: -len(windows)], x.shape[-len(windows) :]
    channels = outer[-1] if outer else 1
    y = x.reshape(-1, channels, *space).move(1, -1)
    if len(windows) == 1:
        y = _pool2d(op, y.unsqueeze(1), [_Window(), *windows])
    else:
        y = _pool2d(op, y.reshape(-1, *y.shape[-3:]), windows[-2:])
    if len(windows) == 3:
        plane = y.shape[1] * y.shape[2]
        y = _pool2d(
            op, y.reshape(-1, space[0], plane, channels), [windows[0], _Window(outputs=plane)]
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
    windows = _windows(kernel_size, stride, padding)
    if count_include_pad and not divisor_override:
        x = x.pad([(0, 0)] * (x.rank - len(windows)) + [(w.before, w.before) for w in windows])
        windows = [w._replace(before=0) for w in windows]
    y = _pool("AVG_POOL2D", x, windows)
    if not divisor_override:
        return y
    counts = [
        ((w.positions() >= 0) & (w.positions() < length)).sum(1)
        for w, length in zip(windows, x.shape[-len(windows) :])
    ]
    return y * constant(reduce(np.multiply.outer, counts) / divisor_override, y.dtype)


def _largest(x: Value, taps: Sequence[Array]) -> Value:
    """The maximum over windows that are given as [outputs, taps] positions for each last axis."""
    for axis, positions in enumerate(taps, start=x.rank - len(taps)):
        if positions.shape[1] <= _MAX_SEPARATE_TAPS:
            x = reduce(maximum, (take(x, axis, column) for column in positions.T))
        else:
            x = take(x, axis, positions).reduce("REDUCE_MAX", [axis + 1]).without([axis + 1])
    return x


def _index_of_largest(x: Value, taps: Sequence[Array]) -> Value:
    count = len(taps)
    flat = np.zeros((1, 1), int)
    for positions, length in zip(taps, x.shape[-count:]):
        flat = flat[:, None, :, None] * length + positions[None, :, None, :]
        flat = flat.reshape(flat.shape[0] * flat.shape[1], -1)
    windows = take(x.reshape(-1, math.prod(x.shape[-count:])), 1, flat)
    tap = windows.apply("ARGMAX", axis=2)
    if x.dtype.is_float and not call().quantized:  # PyTorch gives the last NaN of a window.
        order = constant(np.arange(flat.shape[1]), DType.INT32)
        tap = maximum(
            tap, select(windows.eq(windows), 0, order).reduce("REDUCE_MAX", [2]).without([2])
        )
    table = constant(flat[..., None], DType.INT32)
    return operator("GATHER", table, tap.permute(1, 0)).permute(1, 0, 2).reshape(*call().shape)


def _max_pool(x: Value, windows: Sequence[_Window] | None, taps: Sequence[Array]) -> Any:
    y = _pool("MAX_POOL2D", x, windows) if windows else _largest(x, taps)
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
    windows = _windows(kernel_size, stride, padding, dilation)
    taps = [w.taps(length) for w, length in zip(windows, x.shape[-len(windows) :])]
    return _max_pool(x, windows if all(w.dilation == 1 for w in windows) else None, taps)


def _adaptive_taps(x: Value) -> tuple[list[_Window] | None, list[Array]]:
    """The windows, if they are those of a plain pool, and each axis's positions."""
    count = _pooled_axes()
    windows, taps = [], []
    for old, new in zip(x.shape[-count:], call().shape[-count:]):
        outputs = np.arange(new)[:, None]
        starts, ends = outputs * old // new, -(-(outputs + 1) * old // new)
        kernel = int((ends - starts).max())
        taps.append(np.minimum(starts + np.arange(kernel), ends - 1))
        windows.append(_Window(kernel, max(old // new, 1) if new > 1 else 1, 0, new))
    regular = all(np.array_equal(w.positions(), own) for w, own in zip(windows, taps))
    return windows if regular else None, taps


@lowers(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Value, output_size: Sequence[int]) -> Any:
    return _max_pool(x, *_adaptive_taps(x))


@lowers(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(x: Value, output_size: Sequence[int]) -> Value:
    windows, taps = _adaptive_taps(x)
    axes = range(x.rank - len(taps), x.rank)
    if all(len(positions) == 1 for positions in taps):
        return x.mean(*axes)
    if windows:
        return _pool("AVG_POOL2D", x, windows)
    for axis, positions in zip(axes, taps):
        if len(positions) != x.shape[axis]:
            members = np.zeros((len(positions), x.shape[axis]))
            np.put_along_axis(members, positions, 1, 1)
            x = resampled(x, axis, *taps_of(members / members.sum(1, keepdims=True)))
    return x
