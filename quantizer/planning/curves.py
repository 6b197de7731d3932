"""Describes a pointwise function by how it acts on magnitudes, octave by octave.

All is found by sampling the function, so it does not matter how the model spells it.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lowering.bounds import Interval, magnitude
from quantizer.chains import Chain
from tosa_ref import Array, Node, Op

_ROOTS = (Op.LOG, Op.RSQRT, Op.RECIPROCAL, Op.POW)
_TRANSCENDENTAL = (Op.EXP, Op.SIGMOID, Op.TANH, Op.ERF, Op.SIN, Op.COS)
# A table starts this many octaves above the largest operand that calibration saw.
_OCTAVES_OF_HEADROOM = 12
# It reaches down to where the function is flat, as eps makes it, if that is within the first
# number of octaves. Otherwise it spans the second.
_MOST_OCTAVES, _USUAL_OCTAVES = 96, 72
# Every table has at least this many segments.
_SEGMENTS = 256
# Values count as equal if they differ by less than this share.
_TOLERANCE = 1e-3
# A function is steep if, in this lowest share of its operand's range, it strays from a straight
# line by this share of its rise. Evenly spaced steps are then too coarse for small operands.
_LOW_SHARE, _STEEP_BEND = 1 / 32, 0.1
# A table by octaves cannot hold a function that bends more than this within one segment.
_MOST_BEND_IN_A_SEGMENT = 0.05


@dataclass(frozen=True)
class Curve:
    function: Chain
    octaves: Interval
    """The base-2 logarithms of the least and the greatest magnitude that its table tells apart."""
    symmetry: Literal["even", "odd"] | None
    """Without one, a negative operand counts as zero."""
    is_steep: bool
    """Whether it needs its operand's relative precision, as a logarithm or a root does."""
    is_positive: bool
    """Whether it is never negative for a positive operand."""
    power: int | None
    """1 or 2, if the function is only a multiple of that power of a magnitude."""


def curve_of(chain: Chain, seen: Interval, floor: float = 0) -> Curve | None:
    """The curve of a function whose operand was seen in a range, if it has one.

    On no data is the operand below `floor`.
    """
    has_root, top = _has_root(chain), magnitude(seen)
    if not top or (not has_root and any(step.op in _TRANSCENDENTAL for step in chain.steps)):
        return None
    with np.errstate(all="ignore"):
        symmetry = _symmetry(chain, top)
        if symmetry is None and seen[0] < -_TOLERANCE * top:
            return None
        octaves = _octaves(chain, top)
        points = np.exp2(np.linspace(*octaves, 2 * _SEGMENTS + 1))
        values = chain(points).astype(np.float64)
        if not _is_smooth(values[points <= top]):
            return None
        if _jumps_at_zero(chain, values[points <= top]):
            return None
        is_steep = has_root and _is_steep(chain, floor, top)
        # The square of the very lowest points may be too small for float32.
        upper = slice(len(points) // 3, None)
        power = next((p for p in (1, 2) if _is_constant((values / points**p)[upper])), None)
        return Curve(chain, octaves, symmetry, is_steep, not (values < 0).any(), power)


def _has_root(chain: Chain) -> bool:
    """Whether a logarithm, a root or a division reads the operand by way of mere arithmetic."""
    bent: set[Node] = set()
    for step in chain.steps:
        if step.op in _TRANSCENDENTAL or not bent.isdisjoint(step.inputs):
            bent.add(step)
    return any(step.op in _ROOTS and step not in bent for step in chain.steps)


def _symmetry(chain: Chain, top: float) -> Literal["even", "odd"] | None:
    points = np.geomspace(top * _TOLERANCE, top, 64)
    right, left = chain(points), chain(-points)
    if np.allclose(left, right, _TOLERANCE, 0):
        return "even"
    return "odd" if np.allclose(left, -right, _TOLERANCE, 0) else None


def _octaves(chain: Chain, top: float) -> Interval:
    highest = math.log2(top) + _OCTAVES_OF_HEADROOM
    # A quarter of an octave apart, from the lowest up to the calibrated top.
    points = np.arange(highest - _MOST_OCTAVES, math.log2(top), 0.25)
    at_zero = chain(np.zeros(1))
    flat = np.isclose(chain(np.exp2(points)), at_zero, _TOLERANCE**1.5, 0) & np.isfinite(at_zero)
    count = int(np.cumprod(flat).sum())
    return (float(points[count - 1]) if count else highest - _USUAL_OCTAVES), highest


def _is_smooth(values: Array) -> bool:
    """Whether a straight line between every other value comes near the one between them."""
    if len(values) < 3 or not np.isfinite(values).all():
        return False
    bends = np.abs(values[1:-1] - (values[:-2] + values[2:]) / 2)
    # The last few octaves hold most operands, so their results set the scale of an error.
    usual = np.abs(values[-len(values) // 8 :]).max()
    return bool((bends <= _MOST_BEND_IN_A_SEGMENT * np.maximum(abs(values[1:-1]), usual)).all())


def _jumps_at_zero(chain: Chain, values: Array) -> bool:
    """Whether zero is a special case, as in `x != 0`. A table by octaves has no entry for it."""
    jump, trend = float(chain(np.zeros(1))[0]) - values[0], values[0] - values[1]
    return bool(abs(jump) > _TOLERANCE * np.abs(values).max() and not jump * trend > 0)


def _is_steep(chain: Chain, floor: float, top: float) -> bool:
    start, middle, end = chain(floor + np.linspace(0, top * _LOW_SHARE, 3)).astype(np.float64)
    bend = abs(middle - (start + end) / 2)
    return not math.isfinite(start) or bool(bend > _STEEP_BEND * abs(end - start) > 0)


def _is_constant(values: Array) -> bool:
    return bool(values[0] and np.allclose(values, values[0], _TOLERANCE**1.5, 0))
