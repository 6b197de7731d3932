"""Complex tensors. TOSA has none, so one is held as floats with a last axis of length two.

That is also its shape at a port. Lowerings see its two parts, and the optimizer later removes the
joining and splitting between one operator and the next.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lowering.value import Value, concat, full
from tosa_ref import DType


@dataclass(frozen=True)
class Complex:
    """The real and imaginary parts, in fp32 and of one shape."""

    real: Value
    imag: Value

    @classmethod
    def of(cls, x: Complex | Value | complex) -> Complex:
        if isinstance(x, Complex):
            return x
        if isinstance(x, Value):
            return cls(x.cast(DType.FP32), full(x.shape, 0, DType.FP32))
        return cls(full((), x.real, DType.FP32), full((), x.imag, DType.FP32))

    @classmethod
    def from_pairs(cls, pairs: Value) -> Complex:
        return cls(*(pairs.narrow(-1, part, 1).without([-1]) for part in (0, 1)))

    def pairs(self) -> Value:
        return concat([self.real.unsqueeze(-1), self.imag.unsqueeze(-1)], -1)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.real.shape

    def each(self, function: Callable[[Value], Value]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __mul__(self, other: Complex | Value | complex) -> Complex:
        return bilinear(Value.__mul__, self, other)


def bilinear(
    product: Callable[[Value, Value], Value],
    a: Complex | Value | complex,
    b: Complex | Value | complex,
) -> Complex:
    """A product of complex operands from that of real ones. One of the two may be real."""
    if isinstance(a, Value | int | float):
        return Complex.of(b).each(lambda part: product(Complex.of(a).real, part))
    if isinstance(b, Value | int | float):
        return Complex.of(a).each(lambda part: product(part, Complex.of(b).real))
    a, b = Complex.of(a), Complex.of(b)
    return Complex(
        product(a.real, b.real) - product(a.imag, b.imag),
        product(a.real, b.imag) + product(a.imag, b.real),
    )
