"""Error, gamma and Bessel functions, as polynomials fitted to PyTorch's float64 ones."""

import math

import torch
from torch import Tensor, special

from lowering.frontend.torch_operators import aten, prims
from lowering.ops.arithmetic import floor
from lowering.ops.elementary import exp, fitted, in_fp32, log, power, root
from lowering.registry import Unsupported, lowers
from lowering.value import Value, select

_ALL_FLOATS_ARE_INTEGERS = 2**23  # From here on, float32 has no fraction bits.
# erfinv is fitted in w = -log(1 - x * x), by one polynomial for the centre and one for the tail.
_ERFINV_TAIL = 5
_LARGEST_W = 104  # Minus the logarithm of the smallest float32.
_SUMMED_TERMS = 8  # Polygamma sums this many terms of its series, and estimates the rest.
_HIGHEST_DERIVATIVE = 8


def _erfcx_over_t(t: Tensor) -> Tensor:
    return torch.div(special.erfcx(2 / t - 2), t)


def _erfcx_of_abs(x: Value) -> Value:
    t = 2 / (abs(x) + 2)
    return t * fitted(_erfcx_over_t, t, 0, 1, 12)


@in_fp32(aten.special_erfcx.default, prims.erfcx)
def erfcx(x: Value) -> Value:
    y = _erfcx_of_abs(x)
    return select(x < 0, exp(x * x) * 2 - y, y)


@in_fp32(aten.erfc.default, prims.erfc)
def erfc(x: Value) -> Value:
    y = _erfcx_of_abs(x) * exp(-x * x)
    return select(x < 0, 2 - y, y)


def _erfinv_ratio(w: Tensor) -> Tensor:
    """erfinv(x) / x, where w = -log(1 - x * x)."""
    x = (-(-w).expm1()).sqrt()
    return torch.div(special.ndtri((-w).exp() / (2 + 2 * x)), -math.sqrt(2) * x)


def _erfinv_ratio_of_log(log_w: Tensor) -> Tensor:
    return _erfinv_ratio(log_w.exp()) / (log_w / 2).exp()


def _erfinv(x: Value, one_minus_square: Value) -> Value:
    w = -log(one_minus_square)
    tail = root(w) * fitted(
        _erfinv_ratio_of_log, log(w), math.log(_ERFINV_TAIL), math.log(_LARGEST_W), 12
    )
    ratio = select(w < _ERFINV_TAIL, fitted(_erfinv_ratio, w, 0, _ERFINV_TAIL, 9), tail)
    return x * select(w.eq(math.inf), w, ratio)


@in_fp32(aten.erfinv.default, prims.erf_inv)
def erfinv(x: Value) -> Value:
    return _erfinv(x, (1 - x) * (x + 1))


@in_fp32(aten.special_ndtri.default, prims.ndtri)
def ndtri(p: Value) -> Value:
    return _erfinv(p * 2 - 1, p * (1 - p) * 4) * math.sqrt(2)


def _lgamma_without_roots(x: Tensor) -> Tensor:
    return x.lgamma() / ((x - 1) * (x - 2))


def _sinc_of_square(square: Tensor) -> Tensor:
    return square.sqrt().sinc()


def _offset_from_nearest_integer(x: Value) -> Value:
    return select(abs(x) < _ALL_FLOATS_ARE_INTEGERS, x - floor(x + 0.5), 0)


def _sin_pi_over_pi(x: Value) -> Value:
    """For `x` within one half of zero."""
    return x * fitted(_sinc_of_square, x * x, 0, 0.25, 5)


@in_fp32(aten.lgamma.default, prims.lgamma)
def lgamma(x: Value) -> Value:
    """A polynomial below 3, Stirling's series above, and the reflection formula below zero."""
    size = abs(x)
    small = size < 1
    near = select(small, size, size - 1) * select(small, size - 1, size - 2)
    near = near * fitted(_lgamma_without_roots, select(small, size + 1, size), 1, 3, 13)
    r = 1 / (size * size)
    stirling = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / size
    far = (size - 0.5) * (log(size) - 1) + (math.log(2 * math.pi) - 1) / 2 + stirling
    y = select(size < 3, select(small, near - log(size), near), far)
    reflected = -log(abs(_sin_pi_over_pi(_offset_from_nearest_integer(x)))) - log(size) - y
    return select((x < 0) & (size < math.inf), reflected, y)


@in_fp32(aten.digamma.default, prims.digamma)
def digamma(x: Value) -> Value:
    """The asymptotic series at x + 4, brought back by the recurrence and reflected below zero."""
    start = select(x < 0, 1 - x, x)
    far = start + 4
    r = 1 / (far * far)
    y = log(far) - 0.5 / far - r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r / 240)))
    for step in reversed(range(4)):
        y = y - 1 / (start + step if step else start)
    turn = _offset_from_nearest_integer(x)
    cotangent = _sin_pi_over_pi(0.5 - abs(turn)) / _sin_pi_over_pi(turn)
    return select(x < 0, select(turn.eq(0), math.nan, y - cotangent * math.pi), y)


def _hurwitz_zeta(order: int, x: Value) -> Value:
    """The sum of (x + k) ** -order, for a positive x. Euler-Maclaurin gives its tail."""
    r = (x + _SUMMED_TERMS).reciprocal()
    y = r * (order * (order + 1) * (order + 2) / -720)
    y = (1 / (order - 1) + r * (0.5 + r * (order / 12 + r * y))) * power(r, order - 1)
    for step in reversed(range(_SUMMED_TERMS)):
        y = y + power(x + step, -order)
    return y


@lowers(aten.polygamma.default, promote=True)
def polygamma(n: int, x: Value) -> Value:
    """Below zero, the terms on each side of the nearest poles are summed apart."""
    x, order = x.wide(), n + 1
    if n == 0:
        return digamma(x)
    if n > _HIGHEST_DERIVATIVE:
        raise Unsupported(f"its order is {n}, and the limit is {_HIGHEST_DERIVATIVE}")
    y = _hurwitz_zeta(order, select(x < 0, x - floor(x), x))
    negative_terms = _hurwitz_zeta(order, floor(x) + 1 - x) - _hurwitz_zeta(order, 1 - x)
    sign = -1 if order % 2 else 1
    return select(x < 0, y + negative_terms * sign, y) * (sign * math.factorial(n))


def _i0e_over_root(t: Tensor) -> Tensor:
    return torch.div(special.i0e(4 / t - 4), t.sqrt())


def _i1e_over_root(t: Tensor) -> Tensor:
    return torch.div(special.i1e(4 / t - 4), t.sqrt() * (1 - t))


@in_fp32(aten.special_i0e.default, prims.bessel_i0e)
def i0e(x: Value) -> Value:
    t = 4 / (abs(x) + 4)
    return root(t) * fitted(_i0e_over_root, t, 0, 1, 19)


@in_fp32(aten.special_i1e.default, prims.bessel_i1e)
def i1e(x: Value) -> Value:
    t = 4 / (abs(x) + 4)
    return root(t) * fitted(_i1e_over_root, t, 0, 1, 19) * select(t.eq(0), 0, x * t * 0.25)


@in_fp32(aten.i0.default, aten.special_modified_bessel_i0.default, prims.bessel_i0)
def i0(x: Value) -> Value:
    return i0e(x) * exp(abs(x))


@in_fp32(aten.special_i1.default, aten.special_modified_bessel_i1.default, prims.bessel_i1)
def i1(x: Value) -> Value:
    return i1e(x) * exp(abs(x))


@in_fp32(aten.angle.default)
def angle(x: Value) -> Value:
    return select(x < 0, math.pi, select(x >= 0, 0, x))
