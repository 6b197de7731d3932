"""Floating-point tensors made of two int32 ones, and arithmetic on them that cannot overflow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowering.value import Value, constant, elementwise, maximum, minimum
from quantizer.forms.fixed_point import (
    RESCALE_LIMIT,
    Fixed,
    as_int32,
    int32_at_scale,
    multiplied,
    on_grid,
    requantized,
)
from quantizer.forms.tables import int16_lookup
from quantizer.grids import Grid
from quantizer.policy import Policy
from tosa_ref import Array, DType, Op, Target, make, objection

# Every mantissa is below 2**30 in magnitude, and a normal one is at least half of that.
_BITS = 30
_LONGEST_SHIFT = 31
# A mantissa that may have this many unused bits is still precise enough to add or multiply.
_MOST_SPARE_BITS = 8
# The product of two integers up to this size needs no exponent.
_SMALL_FACTOR = 2.0**15
# The exponent of a constant zero, which is below that of any other number.
ZERO_EXPONENT = -512
# A logarithm has this many fractional bits, and this bound as an integer.
_LOG_BITS, _MAX_LOG = 16, 2.0**28
# As fixed point, an expected value has up to the first number of bits. The second saturates.
_EXPECTED_BITS, _SATURATING_BITS = 23, 28
# Bounds on log2(m) for a normal mantissa m, and on 2**x for x up to a half, with some room.
_MAX_MANTISSA_LOG, _MAX_FRACTION_POWER = 1.2, 1.5


@dataclass(frozen=True)
class Floating:
    """real = mantissa * scale * 2**exponent. The exponent may broadcast, and None is zero."""

    mantissa: Value
    scale: float
    exponent: Value | None
    max_mantissa: float
    signed: bool
    spare_bits: int = _BITS
    """How many bits a mantissa other than zero may be short of a normal one."""

    @classmethod
    def of(cls, x: Fixed) -> "Floating":
        x = as_int32(x)
        return cls(Value(x.node), float(x.scale), None, float(x.max_integer), signed=True)

    @classmethod
    def of_constant(cls, values: Array) -> "Floating":
        fractions, exponents = np.frexp(np.asarray(values, np.float32))
        mantissa = constant(np.ldexp(fractions, _BITS), DType.INT32)
        exponent = constant(np.where(fractions, exponents - _BITS, ZERO_EXPONENT), DType.INT32)
        return cls(mantissa, 1.0, exponent, 2.0**_BITS, bool((fractions < 0).any()), 0)

    @property
    def fixed_mantissa(self) -> Fixed:
        return Fixed(self.mantissa.node, self.scale, 0, self.max_mantissa)

    @property
    def exponents(self) -> Value:
        """The exponent of each element."""
        assert self.exponent is not None
        return self.exponent.expand(*self.mantissa.shape)

    def moved(self, move: Callable[[Value], Value]) -> "Floating":
        exponent = None if self.exponent is None else move(self.exponents)
        return replace(self, mantissa=move(self.mantissa), exponent=exponent)

    def times(self, factor: float) -> "Floating":
        x = replace(self, mantissa=0 - self.mantissa, signed=True) if factor < 0 else self
        return replace(x, scale=x.scale * abs(factor))

    def absolute(self) -> "Floating":
        return replace(self, mantissa=abs(self.mantissa), signed=False) if self.signed else self

    def normal(self, spare_bits: int = _MOST_SPARE_BITS) -> "Floating":
        """The same numbers, with mantissas that leave at most so many bits unused."""
        if self.spare_bits <= spare_bits:
            return self
        shift = self.absolute().mantissa.apply(Op.CLZ) - (32 - _BITS)
        exponent = (0 if self.exponent is None else self.exponent) - shift
        mantissa = elementwise(Op.LOGICAL_LEFT_SHIFT, self.mantissa, shift)
        return Floating(mantissa, self.scale, exponent, 2.0**_BITS, self.signed, 0)

    def at_scale(self, scale: float) -> "Floating":
        """The same normal numbers at another scale."""
        assert self.exponent is not None
        octaves = math.ceil(math.log2(self.scale / scale) - 1e-9)
        x = replace(
            self, scale=scale, exponent=self.exponent + octaves if octaves else self.exponent
        )
        if (factor := round(self.scale / scale * 2.0 ** (_BITS - octaves))) >= 2**_BITS:
            return x
        mantissa = elementwise(Op.MUL, self.mantissa, factor, shift=_BITS)
        return replace(x, mantissa=mantissa, spare_bits=x.spare_bits + 1)

    def at_exponent(self, exponent: Value) -> Value:
        """The mantissas for exponents that are no less than their own."""
        assert self.exponent is not None
        return shifted_right(self.mantissa, minimum(exponent - self.exponent, _LONGEST_SHIFT))

    def fixed(self, largest: float) -> Fixed:
        """In fixed point, for values of up to about `largest`. Far larger ones saturate."""
        if self.exponent is None:
            return self.fixed_mantissa
        octaves = round(math.log2(largest / self.scale)) - _EXPECTED_BITS
        right = (octaves - self.exponent).clamp(0, _LONGEST_SHIFT)
        left = (self.exponent - octaves).clamp(0, _SATURATING_BITS)
        limit = shifted_right(constant(2**_SATURATING_BITS, DType.INT32).expand(*left.shape), left)
        levels = minimum(shifted_right(self.mantissa, right), limit)
        levels = maximum(levels, 0 - limit) if self.signed else levels
        levels = elementwise(Op.LOGICAL_LEFT_SHIFT, levels, left)
        return Fixed(levels.node, self.scale * 2.0**octaves, 0, 2.0**_SATURATING_BITS)


def shifted_right(x: Value, bits: Value | int) -> Value:
    return elementwise(Op.ARITHMETIC_RIGHT_SHIFT, x, bits, round=True)


def product(a: Floating, b: Floating) -> Floating:
    signed = a is not b and (a.signed or b.signed)
    if all(x.exponent is None and x.max_mantissa <= _SMALL_FACTOR for x in (a, b)):
        left, right = a.fixed_mantissa, b.fixed_mantissa
        return replace(
            Floating.of(multiplied(left, right, left.max_real * right.max_real)), signed=signed
        )
    if a is b:
        a = b = a.absolute().normal(_MOST_SPARE_BITS // 2)
    elif b.exponent is None:
        a, b = a.normal(0), _filling_its_bits(b)
    elif a.exponent is None:
        return product(b, a)
    else:
        a, b = (x.normal(_MOST_SPARE_BITS // 2) for x in (a, b))
    assert a.exponent is not None
    mantissa = elementwise(Op.MUL, a.mantissa, b.mantissa, shift=_LONGEST_SHIFT)
    exponent = a.exponent if b.exponent is None else a.exponent + b.exponent
    scale, bound = a.scale * b.scale * 2.0**_LONGEST_SHIFT, 2.0 ** (2 * _BITS - _LONGEST_SHIFT)
    return Floating(mantissa, scale, exponent, bound, signed, a.spare_bits + b.spare_bits + 2)


def _filling_its_bits(x: Floating) -> Floating:
    """A fixed-point factor needs no exponent to keep the absolute precision that it has."""
    if (bits := int(math.log2(RESCALE_LIMIT / max(x.max_mantissa, 1)))) < 2:
        return x
    return Floating.of(int32_at_scale(x.fixed_mantissa, x.scale / 2**bits))


def on_one_scale(parts: Sequence[Floating]) -> list[Floating]:
    first, *others = (x.normal() for x in parts)
    return [first, *(x.at_scale(first.scale) for x in others)]


def combined(op: str, a: Floating, b: Floating) -> Floating:
    """An ADD, a SUB or a MAXIMUM."""
    signed = op == Op.SUB or a.signed or b.signed
    if a.exponent is None and b.exponent is None:
        left, right = a.fixed_mantissa, b.fixed_mantissa
        scale = (left.max_real + right.max_real) / (0.999 * RESCALE_LIMIT)
        mantissa = elementwise(op, *(Value(int32_at_scale(x, scale).node) for x in (left, right)))
        return Floating(mantissa, scale, None, RESCALE_LIMIT, signed)
    # A constant takes the other's scale at no cost.
    step = -1 if a.mantissa.array is not None else 1
    a, b = on_one_scale((a, b)[::step])[::step]
    assert a.exponent is not None and b.exponent is not None
    exponent = maximum(a.exponent, b.exponent) + 2
    mantissa = elementwise(op, a.at_exponent(exponent), b.at_exponent(exponent))
    spare_bits = _BITS if signed else max(a.spare_bits, b.spare_bits) + 2
    return Floating(mantissa, a.scale, exponent, 2.0 ** (_BITS - 1), signed, spare_bits)


def with_one_exponent(x: Floating, axes: Sequence[int], room: int, target: Target) -> Floating:
    """With one exponent along some axes, at which the largest mantissa leaves `room` bits free."""
    x = x.normal(2)
    assert x.exponent is not None
    exponent = greatest(x.exponent.with_rank(x.mantissa.rank), axes, 0, target) + room
    return Floating(x.at_exponent(exponent), x.scale, exponent, 2.0 ** (_BITS - room), x.signed)


def greatest(x: Value, axes: Sequence[int], dropped_bits: int, target: Target) -> Value:
    """The maximum along some axes, of integers that fit in 16 bits without their lowest few."""
    if not objection(make(Op.REDUCE_MAX, x.node, axis=0), target):
        return x.reduce(Op.REDUCE_MAX, axes)
    narrow = Value(requantized(x.node, 2.0**-dropped_bits, DType.INT16))
    return Value(
        requantized(narrow.reduce(Op.REDUCE_MAX, axes).node, 2.0**dropped_bits, DType.INT32)
    )


def total(x: Floating, axis: int, target: Target) -> Floating:
    x = with_one_exponent(x, [axis], x.mantissa.shape[axis].bit_length(), target)
    return replace(x, mantissa=x.mantissa.sum(axis), max_mantissa=2.0**_BITS)


def octaves_of(x: Floating, span: tuple[float, float], policy: Policy) -> Fixed:
    """log2(x) less the middle of a span, in int16. It saturates at the ends, as for x <= 0."""
    x = replace(x, signed=False, mantissa=maximum(x.mantissa, 0)) if x.signed else x
    x = x.normal(0)
    assert x.exponent is not None
    fraction = on_grid(
        Fixed(x.mantissa.node, 2.0**-_BITS, 0, 2.0**_BITS), Grid(DType.INT16, 2.0**-15)
    )
    least = 2.0**-_MAX_MANTISSA_LOG
    log = int16_lookup(fraction, lambda v: np.log2(np.maximum(v, least)), _MAX_MANTISSA_LOG, policy)
    offset = round((_BITS + math.log2(x.scale) - span[0]) * 2**_LOG_BITS)
    above_span = (
        Value(int32_at_scale(log, 2.0**-_LOG_BITS).node) + x.exponent * 2**_LOG_BITS + offset
    )
    # Any mantissa but zero is larger than any logarithm, so this only sends zero to the bottom.
    above_span = minimum(above_span, x.mantissa)
    half = (span[1] - span[0]) / 2
    centred = Fixed((above_span - round(half * 2**_LOG_BITS)).node, 2.0**-_LOG_BITS, 0, _MAX_LOG)
    return on_grid(centred, Grid(DType.INT16, half / 32767))


def power_of_two(x: Fixed, policy: Policy) -> Floating:
    steps = Value(int32_at_scale(x, 2.0**-_LOG_BITS).node)
    exponent = shifted_right(steps, _LOG_BITS)
    rest = Fixed((steps - exponent * 2**_LOG_BITS).node, 2.0**-_LOG_BITS, 0, 2.0 ** (_LOG_BITS - 1))
    power = int16_lookup(
        on_grid(rest, Grid(DType.INT16, 2.0**-15)), np.exp2, _MAX_FRACTION_POWER, policy
    )
    # From the root of a half to the root of two, these are normal but for one bit.
    mantissa = int32_at_scale(power, _MAX_FRACTION_POWER * 1.02 / RESCALE_LIMIT)
    return Floating(Value(mantissa.node), mantissa.scale, exponent, RESCALE_LIMIT, False, 3)
