"""Elementwise arithmetic and rounding."""

import math

from lowering.frontend.torch_operators import aten, prims
from lowering.registry import call, lowers
from lowering.value import Operand, Value, elementwise, full, like, maximum, minimum, select
from tosa_ref import DType
from tosa_ref.ir.operators import Op

_SMALLEST_FP16_FACTOR, _LARGEST_FP16_FACTOR = 2**-14, 2**15


def _widened_for(x: Operand, factor: Operand) -> Operand:
    """PyTorch keeps a Python number in fp32, which matters where it is beyond fp16's range."""
    if isinstance(factor, Value) or not isinstance(x, Value) or factor == 0:
        return x
    return x if _SMALLEST_FP16_FACTOR <= abs(factor) < _LARGEST_FP16_FACTOR else x.wide()


def unrounded(b: Operand) -> Operand:
    """The second operand of a product or quotient, as PyTorch reads it.

    A tensor of one element is read in fp32, even where the result is a narrower float.
    """
    if not isinstance(b, Value) or b.size > 1 or b.dtype not in (DType.FP16, DType.BF16):
        return b
    given: Value = call().arguments[1]
    return b if given.dtype is b.dtype else given.cast(DType.FP32)


@lowers(aten.add.Tensor, aten.add.Scalar, prims.add, promote=True)
def add(a: Value, b: Operand, alpha: float = 1) -> Value:
    if call().dtype is DType.BOOL:
        return elementwise(Op.LOGICAL_OR, a, b if alpha else False).expand(*call().shape)
    return a + (b if alpha == 1 else b * alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar, prims.sub, promote=True)
def sub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a - (b if alpha == 1 else b * alpha)


@lowers(aten.rsub, promote=True)
def rsub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return b - (a if alpha == 1 else a * alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, prims.mul, promote=True)
def mul(a: Operand, b: Operand) -> Value:
    op = Op.LOGICAL_AND if call().dtype is DType.BOOL else Op.MUL
    if (factor := unrounded(b)) is not b:
        return elementwise(op, a.wide() if isinstance(a, Value) else a, factor)
    return elementwise(op, _widened_for(a, b), _widened_for(b, a))


@lowers(aten.neg.default, prims.neg)
def neg(x: Value) -> Value:
    return -x


@lowers(aten.abs.default, prims.abs)
def absolute(x: Value) -> Value:
    return abs(x)


@lowers(aten.sign.default, aten.sgn.default, prims.sign)
def sign(x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return x
    return select(x > 0, 1, select(x < 0, -1, 0, x.dtype)) if x.dtype.is_float else x.clamp(-1, 1)


@lowers(aten.signbit.default, prims.signbit)
def signbit(x: Value) -> Value:
    if not x.dtype.is_float:
        return x.cast(DType.INT64) < 0
    return minimum(x, x.reciprocal()) < 0  # The reciprocal of -0.0 is negative.


@lowers(aten.copysign, promote=True)
def copysign(a: Value, b: Operand) -> Value:
    return select(signbit(like(b, a)), -abs(a), abs(a))


@lowers(aten.maximum.default, prims.maximum, promote=True)
def larger(a: Value, b: Operand) -> Value:
    return a | b if a.dtype is DType.BOOL else maximum(a, b)


@lowers(aten.minimum.default, prims.minimum, promote=True)
def smaller(a: Value, b: Operand) -> Value:
    return a & b if a.dtype is DType.BOOL else minimum(a, b)


@lowers(aten.fmax.default, promote=True)
def fmax(a: Value, b: Value) -> Value:
    return select((a >= b) | ~b.eq(b), a, b) if a.dtype.is_float else larger(a, b)


@lowers(aten.fmin.default, promote=True)
def fmin(a: Value, b: Value) -> Value:
    return select((a <= b) | ~b.eq(b), a, b) if a.dtype.is_float else smaller(a, b)


@lowers(aten.clamp, aten.clip, aten.clamp_min, promote=True)
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if not isinstance(low, Value) and not isinstance(high, Value):
        unordered = math.isnan(low) or math.isnan(high)
        return full(x.shape, math.nan, x.dtype) if unordered else x.clamp(low, high)
    x = x if min is None else larger(x, min)
    return x if max is None else smaller(x, max)


@lowers(aten.clamp_max, promote=True)
def clamp_max(x: Value, max: Operand) -> Value:
    return clamp(x, None, max)


@lowers(aten.floor.default, prims.floor)
def floor(x: Value) -> Value:
    return x.apply(Op.FLOOR) if x.dtype.is_float else x


@lowers(aten.ceil.default, prims.ceil)
def ceil(x: Value) -> Value:
    return x.apply(Op.CEIL) if x.dtype.is_float else x


@lowers(aten.trunc.default, prims.trunc)
def trunc(x: Value) -> Value:
    return select(x < 0, ceil(x), floor(x)) if x.dtype.is_float else x


def is_odd(whole: Value) -> Value:
    half = whole * 0.5
    return half > floor(half)


@lowers(aten.round.default, prims.round)
def round_half_to_even(x: Value) -> Value:
    if not x.dtype.is_float:
        return x
    below = floor(x)
    fraction = x - below
    return select((fraction > 0.5) | (fraction.eq(0.5) & is_odd(below)), ceil(x), below)
