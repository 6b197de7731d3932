"""Functions of float32, within four units in the last place."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tosa_ref.interpreter.native.language import Value, matched, minimum, where

# Adding this leaves a float's nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# The logarithm of two is taken in two parts, and the first has few bits so that it is exact.
_LOG_2_HIGH = round(math.log(2) * 512) / 512
_EXP_UNDERFLOWS, _EXP_OVERFLOWS = -104, 89
_ERF_IS_ONE = 4


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total, *lower = matched(x, *coefficients[::-1])[1:]
    for coefficient in lower:
        total = total.apply("fmuladd", x, coefficient)
    return total


def _fitted(function: Callable[[float], float], end: float, degree: int) -> list[float]:
    """The coefficients of a polynomial that follows a function from zero to `end`."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (0, end))
    return [float(c) for c in series.convert(kind=Polynomial).coef]


def exp(x: Value) -> Value:
    vanishes = x < _EXP_UNDERFLOWS
    x = minimum(where(vanishes, 0, x), _EXP_OVERFLOWS)
    shifted = x * (1 / math.log(2)) + _ROUNDER
    whole = shifted - _ROUNDER
    rest = x - whole * _LOG_2_HIGH - whole * (math.log(2) - _LOG_2_HIGH)
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(8)])
    # The power of two comes in halves, since the whole may be beyond the range of an exponent.
    power = shifted.view(np.int32) - int(np.float32(_ROUNDER).view(np.int32))
    for half in (power >> 1, power - (power >> 1)):
        result *= (half + 127 << 23).view(np.float32)
    return where(vanishes, 0, result)


def sigmoid(x: Value) -> Value:
    # The exponent is never positive, so that large negative inputs keep their precision.
    small = exp(-x.apply("fabs"))
    return where(x >= 0, 1, small) / (small + 1)


def erf(x: Value) -> Value:
    size = minimum(x.apply("fabs"), _ERF_IS_ONE)
    ratio = _fitted(lambda square: math.erf(square**0.5) / square**0.5, 1, 6)
    logarithm = _fitted(lambda excess: math.log(math.erfc(1 + excess)), _ERF_IS_ONE - 1, 9)
    near, far = size * _polynomial(size * size, ratio), 1 - exp(_polynomial(size - 1, logarithm))
    return where(size < 1, near, far).apply("copysign", x)
