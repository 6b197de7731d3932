"""Quotients and remainders. TOSA divides only integers, and rounds towards zero."""

import math

import torch
from torch import fx

from lowering.composites import Composite, expands
from lowering.frontend.torch_operators import aten, prims
from lowering.ops.arithmetic import floor, round_half_to_even, trunc, unrounded
from lowering.ops.exact import is_power_of_two, last_bit_matters, quotient, residual
from lowering.registry import call, lowers
from lowering.value import Operand, Value, aligned, corrected, first_tensor, like, operator, select
from tosa_ref import DType
from tosa_ref.ir.operators import Op

_LARGEST_SECOND_QUOTIENT = 2**22  # Up to here, the quotient is off by less than one.
_LARGEST_EXACT_INTEGER = 2**24  # In fp32.
_HUGE = 2.0**64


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


def _type_of_steps() -> DType:
    """The type to which PyTorch rounds each step of a float division.

    It is the result's type, unless one divisor serves every element.
    """
    divisor = call().node.args[1]
    traced = divisor.meta["val"] if isinstance(divisor, fx.Node) else None
    varies = isinstance(traced, torch.Tensor) and any(
        length > 1 and stride for length, stride in zip(traced.shape, traced.stride())
    )
    return (varies and call().dtype) or DType.FP32


@lowers(aten.div, aten.true_divide, prims.div, promote=True)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    a, b = _as_wide_values(a, unrounded(b))
    if a.dtype.is_int:
        return operator(Op.INTDIV, a, b)
    if rounding_mode == "trunc":
        return trunc(quotient(a, b).cast(_type_of_steps()))
    return quotient(a, b) if last_bit_matters() else a / b


@lowers(aten.floor_divide, promote=True)
def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = _as_wide_values(a, unrounded(b))
    if a.dtype.is_int:
        if _are_never_negative(a, b):
            return operator(Op.INTDIV, a, b)
        return operator(Op.INTDIV, a, b) - _has_opposite_sign(fmod(a, b), b).cast(a.dtype)
    whole = floor(quotient(a, b))
    if (dtype := _type_of_steps()) is not DType.FP32:
        return corrected(_floor_divide_in_steps(a, b, dtype), whole)
    # The quotient may have been rounded up to a whole number. An infinite `a` gives NaN.
    rest = select(whole.eq(0), a, residual(a, whole, b))
    precise = select(b.eq(0), whole, select(_has_opposite_sign(rest, b), whole - 1, whole) + a * 0)
    return corrected(precise, whole)


def _floor_divide_in_steps(a: Value, b: Value, dtype: DType) -> Value:
    """PyTorch's steps, each rounded to a narrow float. The result may not be the true floor."""

    def rounded(x: Value) -> Value:
        return x.cast(dtype).wide()

    # Beside a huge quotient the remainder is lost in rounding, and `fmod` would give NaN.
    rest = select(abs(a / b) > _LARGEST_EXACT_INTEGER, a * 0, fmod(a, b))
    y = rounded(quotient(rounded(a - rest), b))
    y = select(_has_opposite_sign(rest, b), rounded(y - 1), y)
    whole = floor(y)
    return select(b.eq(0), a / b, select(y - whole > 0.5, whole + 1, whole))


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
    # `residual` overflows near fp32's largest number, so huge operands are scaled down.
    scale = select(abs(b) > _HUGE, 1 / _HUGE, 1)
    size, modulus = abs(a) * scale, abs(b) * scale
    # Subtracting a multiple twice is exact for quotients up to 2**45. A larger one gives NaN.
    rest = residual(size, floor(quotient(size, modulus)), modulus)
    multiples = floor(rest / modulus + 0.5)
    rest = residual(rest, multiples, modulus)
    rest = select(
        abs(multiples) <= _LARGEST_SECOND_QUOTIENT, select(rest < 0, rest + modulus, rest), math.nan
    )
    rest = rest * select(abs(b) > _HUGE, _HUGE, 1)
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
