"""Sampling an image or a volume at points that a grid gives."""

import math
from itertools import product
from typing import NamedTuple

from lowering.frontend.torch_operators import aten
from lowering.ops.arithmetic import floor, round_half_to_even
from lowering.registry import call, lowers
from lowering.value import Value, operator, select
from tosa_ref import DType
from tosa_ref.ir.operators import Op

# PyTorch's numbers for the interpolation modes and the padding modes.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75


class _Tap(NamedTuple):
    position: Value
    weight: Value | None


def _inside_image(coordinate: Value, length: int, padding: int, align_corners: bool) -> Value:
    """A coordinate, brought inside as the padding mode says."""
    if padding == _REFLECTION and length > 1:
        low, span = (0.0, length - 1) if align_corners else (-0.5, length)
        coordinate = coordinate - low
        coordinate = abs(coordinate - floor(coordinate / (2 * span) + 0.5) * (2 * span)) + low
    if padding == _ZEROS:
        return coordinate
    return select(coordinate > 0, coordinate.clamp(high=length - 1), 0)  # NaN becomes zero.


def _cubic_weights(t: Value) -> list[Value]:
    def inner(d: Value) -> Value:
        return (d * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * d * d + 1

    def outer(d: Value) -> Value:
        return (((d - 5) * d + 8) * d - 4) * _CUBIC_SLOPE

    return [outer(t + 1), inner(t), inner(1 - t), outer(2 - t)]


def _taps(
    normalized: Value, length: int, mode: int, padding: int, align_corners: bool
) -> list[_Tap]:
    coordinate = (
        (normalized + 1) * ((length - 1) / 2)
        if align_corners
        else (normalized + 1) * (length / 2) - 0.5
    )
    if mode == _BICUBIC:
        below = floor(coordinate)
        return [
            _Tap(_inside_image(below + step, length, padding, align_corners), weight)
            for step, weight in enumerate(_cubic_weights(coordinate - below), start=-1)
        ]
    coordinate = _inside_image(coordinate, length, padding, align_corners)
    if mode == _NEAREST:
        return [_Tap(round_half_to_even(coordinate), None)]
    below = floor(coordinate)
    return [_Tap(below, 1 - (coordinate - below)), _Tap(below + 1, coordinate - below)]


def _index(position: Value, length: int) -> Value:
    """An index into an axis that has one zero after its end, for all that lies outside."""
    inside = (position > -0.5) & (position < length - 0.5)
    return select(inside, position, length).clamp(0, length).cast(DType.INT32)


@lowers(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    batch, channels, *space = x.shape
    padded = x.wide().pad([(0, 0), (0, 0), *[(0, 1)] * len(space)])
    rows = padded.move(1, -1).reshape(batch, -1, channels)
    points = grid.wide().reshape(batch, -1, len(space))
    axes = []
    for axis, length in enumerate(space):
        normalized = points.narrow(2, len(space) - 1 - axis, 1)
        stride = math.prod(padded.shape[axis + 3 :])
        taps = _taps(normalized, length, mode, padding, align_corners)
        axes.append(
            [_Tap(_index(coordinate, length) * stride, weight) for coordinate, weight in taps]
        )
    terms = []
    for corner in product(*axes):
        index = sum((tap.position for tap in corner[1:]), corner[0].position)
        term = operator(Op.GATHER, rows, index.without([2]))
        weights = [tap.weight for tap in corner if tap.weight is not None]
        terms.append(term * math.prod(weights[1:], start=weights[0]) if weights else term)
    return sum(terms[1:], terms[0]).move(-1, 1).reshape(*call().shape)
