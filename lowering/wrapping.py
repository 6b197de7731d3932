"""Integers of 8 and 16 bits are held in int32, so their overflow has to be spelled out."""

from lowering.bounds import Interval
from lowering.value import Value
from tosa_ref import DType


def wrapped(x: Value, bounds: Interval, limits: tuple[int, int]) -> Value:
    """An int32 within `bounds`, wrapped around to a narrower type that has these `limits`."""
    least, greatest = limits
    if least <= bounds[0] and bounds[1] <= greatest:
        return x
    mask = greatest - least
    if least == 0:
        return x & mask
    if bounds[1] - least > DType.INT32.limits[1]:
        x = x & mask
    return ((x - least) & mask) + least
