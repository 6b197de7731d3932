"""Integers of 8 and 16 bits are held in int32, so their overflow has to be spelled out."""

from lowering.bounds import Interval
from lowering.value import Value, elementwise
from tosa_ref import DType, Op, Target, supports


def wrapped(x: Value, bounds: Interval, limits: tuple[int, int], target: Target) -> Value:
    """An int32 within `bounds`, wrapped around to a narrower type that has these `limits`."""
    least, greatest = limits
    if least <= bounds[0] and bounds[1] <= greatest:
        return x
    bits = (greatest - least).bit_length()
    if least == 0:
        return _low_bits(x, bits, target)
    if bounds[1] - least > DType.INT32.limits[1]:
        x = _low_bits(x, bits, target)
    return _low_bits(x - least, bits, target) + least


def _low_bits(x: Value, bits: int, target: Target) -> Value:
    if supports(target, Op.BITWISE_AND, DType.INT32):
        return x & ((1 << bits) - 1)
    at_the_top = elementwise(Op.LOGICAL_LEFT_SHIFT, x, 32 - bits)
    return elementwise(Op.LOGICAL_RIGHT_SHIFT, at_the_top, 32 - bits)
