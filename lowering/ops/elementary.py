"""Powers, exponentials, logarithms and trigonometry, each to float32 accuracy."""

import math
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from numpy.polynomial import Chebyshev, Polynomial

from lowering.bounds import magnitude
from lowering.build import scalar_value
from lowering.frontend.torch_operators import aten, prims
from lowering.ops.arithmetic import floor, is_odd, signbit
from lowering.ops.exact import last_bit_matters, square_root
from lowering.ops.taking import take
from lowering.registry import Unsupported, call, lowers
from lowering.value import (
    Operand,
    Value,
    constant,
    corrected,
    elementwise,
    first_tensor,
    full,
    like,
    maximum,
    minimum,
    select,
)
from tosa_ref import DType
from tosa_ref.ir.operators import Op

Function = Callable[..., Value]
_MAX_MULTIPLIED_POWER = 16
_SQUARE_SWAMPS_ONE = 1e9  # Beyond it, x * x + 1 rounds to x * x, and later overflows.
_EXP2_LIMIT = 200  # Beyond it, a power of two is zero or infinite in float32.
_LARGEST_NORMAL_EXPONENT = 126  # 2**126 and 2**-126 are both normal in float32.
# A count of periods has at most 16 bits, so its product with a number of 8 bits is exact.
_MOST_PERIODS, _BITS_OF_A_PART = 2**16, 8
# TOSA promises LOG near one and TANH near zero only an absolute error. Functions that exist to be
# accurate near zero therefore use a polynomial within this distance of it.
_NEAR_ZERO = 0.5


def in_fp32(*operators: Any) -> Callable[[Function], Function]:
    """Register a float function of several steps, which would lose accuracy in a narrower type."""

    def register(function: Function) -> Function:
        @wraps(function)
        def widened(*args: Any, **kwargs: Any) -> Value:
            return function(*(x.wide() if isinstance(x, Value) else x for x in args), **kwargs)

        lowers(*operators, promote=True)(widened)
        return function

    return register


@cache
def _coefficients(
    function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float, degree: int
) -> list[float]:
    def sampled(u: Any) -> Any:
        return function(torch.from_numpy((u + 1) * (high - low) / 2 + low)).numpy()

    return list(Chebyshev.interpolate(sampled, degree).convert(kind=Polynomial).coef)


def fitted(
    function: Callable[[torch.Tensor], torch.Tensor], x: Value, low: float, high: float, degree: int
) -> Value:
    """A smooth function on an interval, as the polynomial through its Chebyshev points."""
    *rest, second, first = _coefficients(function, low, high, degree)
    u = (x - (high + low) / 2) * (2 / (high - low))
    y = u * first + second
    for coefficient in reversed(rest):
        y = y * u + coefficient
    return y


def _register_tosa_operator(name: str) -> None:
    @lowers(getattr(aten, name).default, promote=True)
    def native(x: Value) -> Value:
        return x.apply(name.upper())


for _name in ["exp", "log", "rsqrt", "reciprocal", "sigmoid", "tanh", "erf"]:
    _register_tosa_operator(_name)


def exp(x: Value) -> Value:
    return x.apply(Op.EXP)


def log(x: Value) -> Value:
    return x.apply(Op.LOG)


def _without_periods(x: Value, period: float, parts: int) -> tuple[Value, Value]:
    """An angle less the nearest multiple of a period, and how many periods that is.

    TOSA lets SIN and COS err in proportion to the angle. This is Cody and Waite's reduction: the
    period is subtracted in parts, of which all but the last are short enough to multiply exactly.
    """
    count = select(abs(x) < _MOST_PERIODS * period, floor(x * (1 / period) + 0.5), 0)
    for _ in range(parts - 1):
        unit = 2.0 ** (math.frexp(period)[1] - _BITS_OF_A_PART)
        part = period // unit * unit
        x, period = x - count * part, period - part
    return x - count * period, count


def _periodic(op: str, x: Value) -> Value:
    simple = x.apply(op)
    if magnitude(call().bounds[x.node]) <= math.tau:
        return simple
    angle, _ = _without_periods(x.wide(), math.tau, parts=3)
    return corrected(angle.apply(op).cast(x.dtype), simple)


@lowers(aten.sin.default, promote=True)
def sin(x: Value) -> Value:
    return _periodic(Op.SIN, x)


@lowers(aten.cos.default, promote=True)
def cos(x: Value) -> Value:
    return _periodic(Op.COS, x)


def root(x: Value) -> Value:
    """The square root. This form is right for zero and infinity too."""
    return x.apply(Op.RSQRT).reciprocal()


@in_fp32(aten.sqrt.default, prims.sqrt)
def sqrt(x: Value) -> Value:
    return square_root(x) if last_bit_matters() else root(x)


def _power_by_squaring(x: Value, count: int) -> Value:
    if count == 1:
        return x
    half = _power_by_squaring(x, count // 2)
    return half * half * x if count % 2 else half * half


@lowers(aten.pow, prims.pow, promote=True)
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and isinstance(exponent, Value):
        known = scalar_value(exponent.node)
        if known is not None and abs(known) != 0.5:  # Only a Python 0.5 means a square root.
            return power(base, known).with_rank(max(base.rank, exponent.rank))
    tensor = first_tensor(base, exponent)
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent == 0:
            return full(base.shape, 1, base.dtype)
        if abs(exponent) == 0.5:
            return sqrt(base.wide()) if exponent > 0 else base.apply(Op.RSQRT)
        if abs(exponent) <= _MAX_MULTIPLIED_POWER and exponent == int(exponent):
            x = base if exponent == 2 else base.wide()
            return _power_by_squaring(x if exponent > 0 else x.reciprocal(), abs(int(exponent)))
    if not tensor.dtype.is_float:
        raise Unsupported("TOSA has no integer powers")
    # PyTorch rounds a Python number to the tensor's type, be it the base or the exponent.
    return _general_power(*(like(x, tensor).wide() for x in (base, exponent)))


def _general_power(a: Value, b: Value) -> Value:
    size = abs(a)
    # TOSA defines POW only for these operands. For others the result is 0, 1, infinite or NaN.
    regular, finite = (size > 0) & (size < math.inf), abs(b) < math.inf
    y = elementwise(Op.POW, select(regular, size, 1), select(finite, b, 1))
    limit = select(b.eq(0) | (size.eq(1) & b.eq(b)) | a.eq(1), 1, exp(log(size) * b))
    y = select(regular & finite, y, limit)
    if call().bounds[a.node][0] > 0:
        return corrected(y, elementwise(Op.POW, a, b))
    whole = floor(b).eq(b)
    y = select(signbit(a) & (whole & is_odd(b)), -y, y)
    y = select(regular & (a < 0) & ~whole, math.nan, y)
    # An exponent that was rounded is seldom whole. The cosine gives its sign all the same.
    sign = select(a < 0, (b * math.pi).apply(Op.COS), 1)
    return corrected(y, elementwise(Op.POW, size, b) * sign)


@in_fp32(aten.exp2.default)
def exp2(x: Value) -> Value:
    number = x.eq(x)
    return select(
        number, elementwise(Op.POW, 2, select(number, x.clamp(-_EXP2_LIMIT, _EXP2_LIMIT), 0)), x
    )


def _expm1_over_argument(x: torch.Tensor) -> torch.Tensor:
    return x.expm1() / x


@in_fp32(aten.expm1.default)
def expm1(x: Value) -> Value:
    near = x * fitted(_expm1_over_argument, x, -_NEAR_ZERO, _NEAR_ZERO, 5)
    return select(abs(x) < _NEAR_ZERO, near, exp(x) - 1)


def _atanh_over_argument(square: torch.Tensor) -> torch.Tensor:
    return square.sqrt().atanh() / square.sqrt()


@in_fp32(aten.log1p.default)
def log1p(x: Value) -> Value:
    """Near zero it is 2 atanh(x / (x + 2))."""
    ratio = x * (x + 2).reciprocal()
    largest = _NEAR_ZERO / (2 - _NEAR_ZERO)
    near = ratio * 2 * fitted(_atanh_over_argument, ratio * ratio, 0, largest**2, 4)
    return select(abs(x) < _NEAR_ZERO, near, log(x + 1))


def _logarithm(x: Value, base: float) -> Value:
    """The logarithm to a base, exact at the base's powers where the last bit matters."""
    y = log(x) * (1 / math.log(base))
    if not last_bit_matters():
        return y
    largest_exponent = int(_LARGEST_NORMAL_EXPONENT / math.log2(base))
    nearest = floor(select(abs(y) < largest_exponent, y, 0) + 0.5).clamp(
        -largest_exponent, largest_exponent
    )
    powers = constant(
        [base**exponent for exponent in range(-largest_exponent, largest_exponent + 1)], x.dtype
    )
    is_power = take(powers, 0, (nearest + largest_exponent).cast(DType.INT32)).eq(x)
    return corrected(select(is_power, nearest, y), y)


@in_fp32(aten.log2.default)
def log2(x: Value) -> Value:
    return _logarithm(x, 2)


@in_fp32(aten.log10.default)
def log10(x: Value) -> Value:
    return _logarithm(x, 10)


@in_fp32(aten.logaddexp.default)
def logaddexp(a: Value, b: Value) -> Value:
    gap = select(a.eq(b), 0, abs(a - b))  # Equal infinities have no difference.
    return maximum(a, b) + log1p(exp(-gap))


@in_fp32(aten.hypot.default)
def hypot(a: Value, b: Value) -> Value:
    a, b = abs(a), abs(b)
    ratio = _smaller_over_larger(a, b)
    infinite = a.eq(math.inf) | b.eq(math.inf)
    without_overflow = select(infinite, math.inf, maximum(a, b) * root(ratio * ratio + 1))
    return corrected(without_overflow, root(a * a + b * b))


def _smaller_over_larger(a: Value, b: Value) -> Value:
    """The smaller of two sizes over the larger: zero for two zeros, one for two infinities."""
    low, high = minimum(a, b), maximum(a, b)
    return select(low.eq(0), 0, select(low.eq(high), 1, low / high))


@in_fp32(aten.cosh.default)
def cosh(x: Value) -> Value:
    half = exp(abs(x) * 0.5)  # exp(x) overflows before cosh(x) does.
    return half * 0.5 * half + (half * half).reciprocal() * 0.5


def _sinh_over_argument(square: torch.Tensor) -> torch.Tensor:
    return square.sqrt().sinh() / square.sqrt()


@in_fp32(aten.sinh.default)
def sinh(x: Value) -> Value:
    near = x * fitted(_sinh_over_argument, x * x, 0, _NEAR_ZERO**2, 2)
    return select(abs(x) < _NEAR_ZERO, near, x.apply(Op.TANH) * cosh(x))


@in_fp32(aten.asinh.default)
def asinh(x: Value) -> Value:
    size, square = abs(x), x * x
    y = select(
        size > _SQUARE_SWAMPS_ONE,
        log(size) + math.log(2),
        log1p(size + square / (root(square + 1) + 1)),
    )
    return select(x < 0, -y, y)


@in_fp32(aten.acosh.default)
def acosh(x: Value) -> Value:
    over = x - 1
    return select(
        x > _SQUARE_SWAMPS_ONE, log(x) + math.log(2), log1p(over + root(over) * root(x + 1))
    )


@in_fp32(aten.atanh.default)
def atanh(x: Value) -> Value:
    size = abs(x)
    y = log1p(size * 2 / (1 - size)) * 0.5
    return select(x < 0, -y, y)


@in_fp32(aten.tan.default)
def tan(x: Value) -> Value:
    angle, quarters = _without_periods(x, math.pi / 2, parts=4)
    sine, cosine, odd = angle.apply(Op.SIN), angle.apply(Op.COS), is_odd(quarters)
    precise = select(odd, -cosine, sine) / select(odd, sine, cosine)
    return corrected(precise, x.apply(Op.SIN) / x.apply(Op.COS))


def _atan_over_argument(square: torch.Tensor) -> torch.Tensor:
    return square.sqrt().atan() / square.sqrt()


def _small_atan(x: Value) -> Value:
    """The arctangent, for `x` from -1 to 1."""
    return x * fitted(_atan_over_argument, x * x, 0, 1, 8)


@in_fp32(aten.atan.default)
def atan(x: Value) -> Value:
    small = abs(x) <= 1
    y = _small_atan(select(small, x, x.reciprocal()))
    return select(small, y, select(x < 0, -math.pi / 2, math.pi / 2) - y)


@in_fp32(aten.atan2.default)
def atan2(y: Value, x: Value) -> Value:
    angle = _small_atan(_smaller_over_larger(abs(y), abs(x)))
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = select(signbit(x), math.pi - angle, angle)
    return select(signbit(y), -angle, angle)


@in_fp32(aten.asin.default)
def asin(x: Value) -> Value:
    return _small_atan(x / (root((1 - x) * (x + 1)) + 1)) * 2


@in_fp32(aten.acos.default)
def acos(x: Value) -> Value:
    size = abs(x)
    angle = _small_atan(root((1 - size) / (size + 1))) * 2
    return select(x < 0, math.pi - angle, angle)
