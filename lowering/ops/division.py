"""Quotients and remainders. TOSA divides only integers, and rounds towards zero."""

import math

import torch

from lowering.ops.arithmetic import floor, round_half_to_even, trunc
from lowering.ops.exact import is_power_of_two, last_bit_matters, quotient, residual
from lowering.registry import call, lowers
from lowering.value import Operand, Value, aligned, corrected, like, operator, select
from tosa_ref.ir.operators import Op

aten, prims = torch.ops.aten, torch.ops.prims


def _operands(a: Operand, b: Operand) -> list[Value]:
    model = next(x for x in (a, b) if isinstance(x, Value)).wide()
    return aligned([like(x, model).wide() for x in (a, b)])


def _is_small_constant(b: Value) -> bool:
    return b.array is not None and bool(abs(b.array).max() < 1 << 30)


def _opposed(remainder: Value, b: Value) -> Value:
    """Where a remainder is not zero and has the other sign than the divisor."""
    return select(b < 0, remainder > 0, remainder < 0)


@lowers(aten.div, aten.true_divide, prims.div, promote=True)
def div(a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    a, b = _operands(a, b)
    if a.dtype.is_int:
        return operator(Op.INTDIV, a, b)
    if rounding_mode == "trunc":
        return trunc(quotient(a, b).cast(call().dtype or a.dtype))
    return quotient(a, b) if last_bit_matters() else a / b


@lowers(aten.floor_divide, promote=True)
def floor_divide(a: Operand, b: Operand) -> Value:
    a, b = _operands(a, b)
    if a.dtype.is_int:
        if call().bounds[a.node][0] >= 0 and call().bounds[b.node][0] >= 0:
            return operator(Op.INTDIV, a, b)
        return operator(Op.INTDIV, a, b) - _opposed(fmod(a, b), b).cast(a.dtype)
    whole = floor(quotient(a, b))
    # The quotient may have been rounded up to a whole number. An infinite `a` gives NaN.
    left = select(whole.eq(0), a, residual(a, whole, b))
    precise = select(b.eq(0), whole, select(_opposed(left, b), whole - 1, whole) + a * 0)
    return corrected(precise, whole)


@lowers(aten.fmod, prims.fmod, promote=True)
def fmod(a: Operand, b: Operand) -> Value:
    a, b = _operands(a, b)
    if a.dtype.is_int:
        return a - operator(Op.INTDIV, a, b) * b
    simple = a - trunc(a / b) * b
    if is_power_of_two(b):
        return simple
    size, step = abs(a), abs(b)
    # Two exact reductions serve quotients up to 2**45. Any that is left unreduced gives NaN.
    left = residual(size, floor(quotient(size, step)), step)
    turns = floor(left / step + 0.5)
    left = residual(left, turns, step)
    left = select(abs(turns) <= 2**22, select(left < 0, left + step, left), math.nan)
    return corrected(select(size < step, a, select(a < 0, -left, left)), simple)


@lowers(aten.remainder, prims.remainder, promote=True)
def remainder(a: Operand, b: Operand) -> Value:
    a, b = _operands(a, b)
    left = fmod(a, b)
    if a.dtype.is_float:
        simple = a - floor(a / b) * b
        if is_power_of_two(b):
            return simple
        return corrected(select(_opposed(left, b), left + b, left), simple)
    if call().bounds[a.node][0] >= 0 and call().bounds[b.node][0] >= 0:
        return left
    return (
        fmod(left + b, b) if _is_small_constant(b) else left + b * _opposed(left, b).cast(a.dtype)
    )


@lowers(aten.round.decimals)
def round_to_decimals(x: Value, decimals: int) -> Value:
    x, unit = _operands(x, 10.0 ** abs(decimals))
    if decimals < 0:
        return round_half_to_even(quotient(x, unit)) * unit
    return quotient(round_half_to_even(x * unit), unit)
