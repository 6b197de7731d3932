"""Float arithmetic to the last bit, for results that are about to be rounded to integers."""

import math

from torch import fx

from lowering.frontend.torch_operators import aten, prims
from lowering.frontend.torch_private import packet_of
from lowering.registry import call
from lowering.value import Value, corrected, scaled_for_division, select
from tosa_ref.ir.operators import Op

_VELTKAMP_FACTOR = 2**12 + 1  # 12 is half of float32's 24 significant bits.
_SEARCH_DEPTH = 4  # How many operators ahead to look for a step function.

_STEP_FUNCTIONS = frozenset(
    {aten.floor, aten.ceil, aten.trunc, aten.fix, aten.round, aten.frac, aten.remainder, aten.fmod}
    | {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge}
)
_PASS_ERRORS_ON = frozenset(
    {aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.clamp, aten.clone}
)
_CASTS = frozenset({aten.to, aten._to_copy, aten.type_as, prims.convert_element_type})


def last_bit_matters() -> bool:
    """Whether the result goes on to a step function, where 41 / 41 must not be just below one."""
    return _reaches_step(call().node, _SEARCH_DEPTH)


def _reaches_step(node: fx.Node, depth: int) -> bool:
    for user in node.users:
        packet = packet_of(user)
        if packet in _STEP_FUNCTIONS or (
            packet in _CASTS and not user.meta["val"].is_floating_point()
        ):
            return True
        follow = packet in _PASS_ERRORS_ON or getattr(user.target, "is_view", False)
        if follow and depth and _reaches_step(user, depth - 1):
            return True
    return False


def is_power_of_two(x: Value) -> bool:
    return x.array is not None and x.size == 1 and abs(math.frexp(x.array.item())[0]) == 0.5


def _split(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split into two floats of 12 bits, whose products are exact."""
    scaled = x * _VELTKAMP_FACTOR
    high = scaled - (scaled - x)
    return high, x - high


def residual(x: Value, a: Value, b: Value) -> Value:
    """`x - a * b` without rounding the product, which must be near `x` or zero."""
    (a_high, a_low), (b_high, b_low), product = _split(a), _split(b), a * b
    rounding_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return x - product - rounding_error


def _plus_correction(x: Value, correction: Value) -> Value:
    """A correction that is NaN, as at infinities, is left out."""
    return select(abs(correction) > 0, x + correction, x)


def quotient(a: Value, b: Value) -> Value:
    """`a / b`, rounded once."""
    simple = a / b
    if is_power_of_two(b):
        return simple
    a, b = scaled_for_division(a, b)
    inverse = b.reciprocal()
    estimate = a * inverse
    return corrected(_plus_correction(estimate, residual(a, estimate, b) * inverse), simple)


def square_root(x: Value) -> Value:
    """The square root, rounded once."""
    inverse = x.apply(Op.RSQRT)
    estimate = inverse.reciprocal()
    return corrected(
        _plus_correction(estimate, residual(x, estimate, estimate) * inverse * 0.5), estimate
    )
