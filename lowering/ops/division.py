"""Quotients and remainders. TOSA divides only integers, and rounds towards zero."""

import math

from lowering.composites import Composite, expands
from lowering.frontend.torch_operators import aten, prims
from lowering.ops.arithmetic import floor, round_half_to_even, trunc
from lowering.ops.exact import is_power_of_two, last_bit_matters, quotient, residual
from lowering.registry import call, lowers
from lowering.value import Operand, Value, aligned, corrected, first_tensor, like, operator, select
from tosa_ref.ir.operators import Op

_LARGEST_SECOND_QUOTIENT = 2**22  # Up to here, the quotient is off by less than one.


def _as_wide_values(a: Operand, b: Operand) -> list[Value]:
    """As in PyTorch's division, a Python number keeps fp32's precision only as the divisor."""
    tensor = first_tensor(a, b)
    return aligned([like(a, tensor).wide(), like(b, tensor.wide()).wide()])


def _remainder_operands(a: Operand, b: Operand) -> list[Value]:
    """For a remainder, PyTorch rounds the divisor to the tensor's type too."""
    return _as_wide_values(a, like(b, first_tensor(a, b)))


def _are_never_negative(a: Value, b: Value) -> bool:
    return all(call().bounds[x.node][0] >= 0 for x in (a, b))


def _is_small_constant(b: Value) -> bool:
    """Whether a remainder plus this divisor surely fits in int32."""
    return b.array is not None and bool(abs(b.array).max() < 1 << 30)


def _is_number(b: Value) -> bool:
    """Whether a divisor is one constant, which makes a quantized remainder one table."""
    return b.array is not None and b.size == 1


def _has_opposite_sign(remainder: Value, b: Value) -> Value:
    """Where a remainder is not zero and has the other sign than the divisor."""
    return select(b < 0, remainder > 0, remainder < 0)


@lowers(aten.div, aten.true_divide, prims.div, promote=True)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    a, b = _as_wide_values(a, b)
    if a.dtype.is_int:
        return operator(Op.INTDIV, a, b)
    if rounding_mode == "trunc":
        # PyTorch rounds the quotient to a narrow float first, unless there is only one divisor.
        y = quotient(a, b)
        return trunc(y if b.size == 1 else y.cast(call().dtype or a.dtype))
    return quotient(a, b) if last_bit_matters() else a / b


@lowers(aten.floor_divide, promote=True)
def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = _as_wide_values(a, b)
    if a.dtype.is_int:
        if _are_never_negative(a, b):
            return operator(Op.INTDIV, a, b)
        return operator(Op.INTDIV, a, b) - _has_opposite_sign(fmod(a, b), b).cast(a.dtype)
    whole = floor(quotient(a, b))
    # The quotient may have been rounded up to a whole number. An infinite `a` gives NaN.
    rest = select(whole.eq(0), a, residual(a, whole, b))
    precise = select(b.eq(0), whole, select(_has_opposite_sign(rest, b), whole - 1, whole) + a * 0)
    return corrected(precise, whole)


@expands(Composite.FMOD)
def _rough_remainder(a: Value, b: Value) -> Value:
    return a - trunc(a / b) * b


@lowers(aten.fmod, prims.fmod, promote=True)
def fmod(a: Operand, b: Operand) -> Value:
    a, b = _remainder_operands(a, b)
    if a.dtype.is_int:
        return a - operator(Op.INTDIV, a, b) * b
    if is_power_of_two(b):
        return _rough_remainder(a, b)
    simple = _rough_remainder(a, b) if _is_number(b) else operator(Composite.FMOD, a, b)
    size, modulus = abs(a), abs(b)
    # Subtracting a multiple twice is exact for quotients up to 2**45. A larger one gives NaN.
    rest = residual(size, floor(quotient(size, modulus)), modulus)
    multiples = floor(rest / modulus + 0.5)
    rest = residual(rest, multiples, modulus)
    rest = select(
        abs(multiples) <= _LARGEST_SECOND_QUOTIENT, select(rest < 0, rest + modulus, rest), math.nan
    )
    return corrected(select(size < modulus, a, select(a < 0, -rest, rest)), simple)


@lowers(aten.remainder, prims.remainder, promote=True)
def remainder(a: Operand, b: Operand) -> Value:
    a, b = _remainder_operands(a, b)
    rest = fmod(a, b)
    if a.dtype.is_float:
        simple = a - floor(a / b) * b
        if is_power_of_two(b):
            return simple
        precise = select(_has_opposite_sign(rest, b), rest + b, rest)
        return corrected(precise, simple) if _is_number(b) else precise
    if _are_never_negative(a, b):
        return rest
    return (
        fmod(rest + b, b)
        if _is_small_constant(b)
        else rest + b * _has_opposite_sign(rest, b).cast(a.dtype)
    )


@lowers(aten.round.decimals)
def round_to_decimals(x: Value, decimals: int) -> Value:
    x, unit = _as_wide_values(x, 10.0 ** abs(decimals))
    if decimals < 0:
        return round_half_to_even(quotient(x, unit)) * unit
    return quotient(round_half_to_even(x * unit), unit)
