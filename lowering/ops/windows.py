"""Which input positions each window of a pool reads. These positions are called its taps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowering.ops.convolution import per_axis
from lowering.registry import Unsupported, call
from tosa_ref import Array


class Window(NamedTuple):
    """How a pool moves along one axis."""

    kernel: int = 1
    stride: int = 1
    before: int = 0
    """The padding at the start of the axis."""
    outputs: int = 1
    dilation: int = 1

    def positions(self) -> Array:
        """The positions that are read, as [outputs, kernel]. Some may lie in the padding."""
        starts: Array = np.arange(self.outputs)[:, None] * self.stride - self.before
        return np.add(starts, np.arange(self.kernel) * self.dilation)

    def padding(self, length: int) -> tuple[int, int]:
        return self.before, max(0, int(self.positions().max()) + 1 - length)

    def count_within(self, low: int, high: int) -> Array:
        """How many positions of each window lie in a range."""
        positions = self.positions()
        return np.asarray(((positions >= low) & (positions < high)).sum(1))

    def taps(self, length: int) -> Array:
        """The positions, with each one in the padding replaced by its window's nearest real one."""
        positions = self.positions()
        inside = (positions >= 0) & (positions < length)
        if not inside.any(1).all():
            raise Unsupported("some of its windows read only padding")
        first = np.where(inside, positions, length).min(1, keepdims=True)
        return positions.clip(first, np.where(inside, positions, 0).max(1, keepdims=True))


def _pooled_axes() -> int:
    """How many axes the operator pools, as its name says."""
    return next(count for count in (1, 2, 3) if f"pool{count}d" in str(call().node.target))


def regular_windows(
    pooled: Sequence[int], kernel: Any, stride: Any, padding: Any, dilation: Any = 1
) -> list[Window]:
    """The windows that give a result of this shape."""
    count = _pooled_axes()
    kernel, stride, padding, dilation = (
        per_axis(values, count) for values in (kernel, stride or kernel, padding, dilation)
    )
    return list(map(Window, kernel, stride, padding, pooled[-count:], dilation))


def adaptive_windows(
    shape: Sequence[int], pooled: Sequence[int]
) -> tuple[list[Window] | None, list[Array]]:
    """The windows, if they are evenly spaced and of one size, and the taps for each axis."""
    count = _pooled_axes()
    windows, taps = [], []
    for old, new in zip(shape[-count:], pooled[-count:]):
        outputs = np.arange(new)[:, None]
        starts, ends = outputs * old // new, -(-(outputs + 1) * old // new)
        kernel = int((ends - starts).max())
        taps.append(np.minimum(starts + np.arange(kernel), ends - 1))
        windows.append(Window(kernel, max(old // new, 1) if new > 1 else 1, 0, new))
    regular = all(np.array_equal(w.positions(), own) for w, own in zip(windows, taps))
    return windows if regular else None, taps


def window_matrix(taps: Array, length: int) -> Array:
    """[outputs, length], with a one where a window reads a position."""
    matrix = np.zeros((len(taps), length))
    np.put_along_axis(matrix, taps, 1, 1)
    return matrix


def flat_positions(taps: Sequence[Array], lengths: Sequence[int]) -> Array:
    """[outputs, taps] positions for each axis, as one such array for the merged axes."""
    flat = np.zeros((1, 1), int)
    for positions, length in zip(taps, lengths):
        flat = flat[:, None, :, None] * length + positions[None, :, None, :]
        flat = flat.reshape(flat.shape[0] * flat.shape[1], -1)
    return flat
