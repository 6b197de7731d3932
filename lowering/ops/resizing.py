"""Interpolation: TOSA's RESIZE where it gives PyTorch's result, and else one axis at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from lowering.composites import Composite, expands
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import overload_name
from lowering.ops.taking import take
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, constant
from tosa_ref import Array, TosaError
from tosa_ref.ir.operators import Op
from tosa_ref.spec.verifier import LEVELS, limit_objection

_MAX_UPSCALE = LEVELS["8k"].scale
# PyTorch computes its sample points in float32, so they may differ this much from exact ones.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 3e-7, 1e-6


def resampled(x: Value, axis: int, positions: Array, weights: Array) -> Value:
    """Along one axis, each output is a weighted sum of inputs. Both arrays are [outputs, taps]."""
    taps = {"positions": np.asarray(positions), "weights": np.asarray(weights)}
    return x.wide().apply(Composite.RESAMPLE, axis=x.axis(axis), **taps)


@expands(Composite.RESAMPLE)
def resampled_by_gathering(x: Value, axis: int, positions: Array, weights: Array) -> Value:
    rows = x.move(axis, 0)
    taps = take(rows.reshape(x.shape[axis], -1), 0, positions)
    y = (taps * constant(weights[..., None], taps.dtype)).sum(1)
    return y.reshape(len(positions), *rows.shape[1:]).move(0, axis)


def taps_of(matrix: Array) -> tuple[Array, Array]:
    """The positions and weights of the entries in each row that are not zero.

    A row with fewer entries repeats its last position and splits that weight among the repeats.
    Filling it with zero weights would be wrong, because zero times infinity is NaN.
    """
    counts = np.maximum((matrix != 0).sum(1, keepdims=True), 1)
    ranks = np.minimum(np.arange(counts.max()), counts - 1)
    positions = np.take_along_axis(np.argsort(matrix == 0, 1, kind="stable"), ranks, 1)
    shares = np.where(ranks == counts - 1, counts.max() - counts + 1, 1)
    return positions, np.take_along_axis(matrix, positions, 1) / shares


class _Grid(NamedTuple):
    """RESIZE along one axis: output `i` samples the input at `(i * down + offset) / up`."""

    up: int
    down: int
    offset: int

    def points(self, count: int) -> Array:
        return (np.arange(count) * self.down + self.offset) / self.up

    def border(self, old: int, new: int) -> int:
        return (new - 1) * self.down + self.offset - (old - 1) * self.up


def _candidate_grids(old: int, new: int) -> Iterator[_Grid]:
    up, down = new // math.gcd(old, new), old // math.gcd(old, new)
    if old == new:
        yield _Grid(1, 1, 0)
    yield _Grid(2 * up, 2 * down, down - up)
    yield _Grid(up, down, -(up // 2))
    if min(old, new) > 1:
        common = math.gcd(old - 1, new - 1)
        yield _Grid((new - 1) // common, (old - 1) // common, 0)


def _resized(x: Value, mode: str, points: Sequence[Array]) -> Value | None:
    """A RESIZE that samples these points on each axis, if the target has one."""
    if x.rank != 4 or not x.dtype.is_float:
        return None

    def fits(grid: _Grid, wanted: Array, old: int) -> bool:
        own = grid.points(len(wanted))
        own = (np.floor(own + 0.5) if mode == "NEAREST" else own).clip(0, old - 1)
        return grid.up <= _MAX_UPSCALE * grid.down and np.allclose(
            own, wanted, _RELATIVE_ERROR, _ABSOLUTE_ERROR
        )

    sizes = [(old, len(wanted)) for old, wanted in zip(x.shape[2:], points)]
    choices = [
        [grid for grid in _candidate_grids(old, new) if fits(grid, wanted, old)]
        for (old, new), wanted in zip(sizes, points)
    ]
    target = call().target
    for rows, columns in product(*choices):
        try:
            y = x.move(1, -1).apply(
                Op.RESIZE,
                scale=(*rows[:2], *columns[:2]),
                offset=(rows.offset, columns.offset),
                border=(rows.border(*sizes[0]), columns.border(*sizes[1])),
                mode=mode,
            )
        except TosaError:
            continue
        if not limit_objection(y.node, target):
            return y.move(-1, 1)
    return None


def _scales(x: Value, given: Sequence[Any], named: dict[str, Any]) -> list[float | None]:
    """The scale of each axis, which overloads take as one list or as separate arguments."""
    if overload_name(call().node.target) == "vec":
        given = given[0] or ()
    names = ["scales"] if x.rank == 3 else ["scales_d", "scales_h", "scales_w"][5 - x.rank :]
    return [given[i] if i < len(given) else named.get(name) for i, name in enumerate(names)]


def _pytorch_kernel() -> Callable[..., torch.Tensor]:
    return call().node.target.overloadpacket.default  # type: ignore[union-attr,no-any-return]


@lowers(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
@lowers(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d)
@lowers(aten._upsample_nearest_exact3d)
def nearest(x: Value, output_size: Any, *scales: Any, **named: Any) -> Value:
    # Resizing the coordinates themselves gives PyTorch's choice, with its rounding.
    coordinates = torch.from_numpy(np.indices(x.shape[2:], np.float32))[:, None]
    chosen = _pytorch_kernel()(coordinates, call().shape[2:], *_scales(x, scales, named))
    points = [
        np.moveaxis(plane[0], axis, 0).reshape(plane.shape[axis + 1], -1)[:, 0]
        for axis, plane in enumerate(chosen.long().numpy())
    ]
    if call().shape != x.shape and (y := _resized(x, "NEAREST", points)) is not None:
        return y
    for axis, positions in enumerate(points, start=2):
        x = take(x, axis, positions)
    return x


def _linear_points(old: int, new: int, align_corners: bool, scale: float | None) -> Array:
    outputs = np.arange(new, dtype=np.float32)
    if old == new:
        return outputs
    if align_corners:
        return (outputs * np.float32((old - 1) / max(new - 1, 1))).clip(0, old - 1)
    ratio = float(np.float32(1 / scale if scale else old / new))
    return ((outputs.astype(np.float64) + 0.5) * ratio - 0.5).astype(np.float32).clip(0, old - 1)


def _require_floats(x: Value) -> None:
    if not x.dtype.is_float:
        raise Unsupported("PyTorch interpolates bytes in a fixed-point form that has no lowering")


@lowers(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(x: Value, output_size: Any, align_corners: bool, *scales: Any, **named: Any) -> Any:
    _require_floats(x)
    sizes = zip(x.shape[2:], call().shape[2:], _scales(x, scales, named))
    points = [_linear_points(old, new, align_corners, scale) for old, new, scale in sizes]
    if call().shape != x.shape and (y := _resized(x, "BILINEAR", points)) is not None:
        return y
    for axis, at in enumerate(points, start=2):
        if len(at) != x.shape[axis]:
            below = at.astype(int)
            positions = np.stack([below, np.minimum(below + 1, x.shape[axis] - 1)], 1)
            x = resampled(x, axis, positions, np.stack([1 - (at - below), at - below], 1))
    return x


@lowers(aten.upsample_bicubic2d, aten._upsample_bicubic2d_aa, aten._upsample_bilinear2d_aa)
def filtered(x: Value, output_size: Any, align_corners: bool, *scales: Any, **named: Any) -> Any:
    _require_floats(x)
    if "_aa" in str(call().node.target) and call().shape[3] == 1 < call().shape[2] != x.shape[2]:
        raise Unsupported("PyTorch's antialiasing to a width of one is not separable")
    for axis, scale in enumerate(_scales(x, scales, named), start=2):
        # The weights are PyTorch's response to a one at each position.
        old, new = x.shape[axis], call().shape[axis]
        impulses = torch.eye(old).reshape(old, 1, 1, old)
        matrix = _pytorch_kernel()(impulses, (1, new), align_corners, None, scale).reshape(old, new)
        if not torch.equal(matrix, impulses.reshape(old, old)):
            x = resampled(x, axis, *taps_of(matrix.T.numpy()))
    return x
