"""Recognizes activations that are x times a gate, as hardswish, SiLU, GELU and Mish are.

An error in the gate shrinks with x, so a small channel keeps its relative precision. In a table of
the function itself, every channel shares the absolute error that the largest one causes.
"""

from dataclasses import dataclass

import numpy as np

from lowering.bounds import Interval
from quantizer.forms.tables import Function, without_flat_ends
from quantizer.grids import Grid
from tosa_ref import Array

# A gate must be shut below the negative of this, and wide open above it.
_FAR = 32.0
# Values count as equal if they differ by less than this share of the open gate.
_TOLERANCE = 1e-5
# Nearer to zero than this, dividing by x would magnify float32's rounding.
_NEAR_ZERO = 2.0**-10


@dataclass(frozen=True)
class Gate:
    function: Function
    """The activation itself."""
    top: float
    """The gate's value when it is wide open."""
    ramp_end: float | None
    """If the gate rises in a straight line from -ramp_end to ramp_end, it needs no table."""

    def __call__(self, x: Array) -> Array:
        x = np.where(np.abs(x) < _NEAR_ZERO, _NEAR_ZERO, x)
        return np.asarray(self.function(x) / x)

    def grids(self, bits: int) -> tuple[Grid, Grid]:
        """The input and output grids of the gate's table."""
        result = Grid.spanning(0, self.top, bits)
        return Grid.spanning(*self._span(result), bits), result

    def _span(self, result: Grid) -> Interval:
        if self.ramp_end:
            return -self.ramp_end, self.ramp_end
        return without_flat_ends(self, (-_FAR, _FAR), result)

    @property
    def reach(self) -> float:
        """How far below zero the gate is shut. Nothing that far down needs to be told apart."""
        return -self._span(Grid.spanning(0, self.top, 8))[0]


def gate_of(function: Function) -> Gate | None:
    """The function's gate, if it is x times a smooth one that goes from zero to a constant."""
    points = np.linspace(-_FAR, _FAR, 2048)
    with np.errstate(all="ignore"):
        values = function(points) / points
        shut, top = function(np.array([-8 * _FAR, 8 * _FAR])) / (8 * _FAR)
    if not 0 < top < np.inf:
        return None
    tolerance = _TOLERANCE * top
    bounded = np.all((-tolerance <= values) & (values <= top + tolerance))
    flat = max(abs(shut), abs(values[0]), abs(values[-1] - top)) <= tolerance
    if not (bounded and flat and np.abs(np.diff(values)).max() < top / 16):
        return None
    # A ramp through half of the top at zero is fixed by any other point on it.
    middle = int(np.abs(values - 0.75 * top).argmin())
    with np.errstate(all="ignore"):
        end = points[middle] / (2 * values[middle] / top - 1)
        ramp = np.clip(points / end + 1, 0, 2) * top / 2
    is_ramp = np.abs(ramp - values).max() <= tolerance
    return Gate(function, float(top), float(end) if is_ramp else None)
