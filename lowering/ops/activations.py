"""Activation functions, and the layers that are random only in training."""

import math

from lowering.frontend.torch_operators import aten
from lowering.ops.elementary import exp, expm1, in_fp32, log1p
from lowering.registry import Unsupported, lowers
from lowering.value import Value, corrected, full, select
from tosa_ref import DType
from tosa_ref.ir.operators import Op

_GELU_CUBIC_COEFFICIENT = 0.044715
_MISH_IS_LINEAR_FROM = 20  # Beyond it, the factor of x rounds to one, and `n` could overflow.


@lowers(aten.relu.default)
def relu(x: Value) -> Value:
    return x.clamp(0)


@lowers(aten.relu6.default)
def relu6(x: Value) -> Value:
    return x.clamp(0, 6)


@lowers(aten.hardtanh.default)
def hardtanh(x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return x.clamp(min_val, max_val)


@lowers(aten.leaky_relu.default)
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return select(x >= 0, x, x * negative_slope)


@lowers(aten._prelu_kernel.default)
def prelu(x: Value, weight: Value) -> Value:
    return corrected(select(x >= 0, x, x * weight), x.clamp(0) + x.clamp(high=0) * weight)


@in_fp32(aten.hardsigmoid.default)
def hardsigmoid(x: Value) -> Value:
    return (x + 3).clamp(0, 6) * (1 / 6)


@in_fp32(aten.hardswish.default)
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@in_fp32(aten.silu.default)
def silu(x: Value) -> Value:
    return x * x.apply(Op.SIGMOID)


@in_fp32(aten.gelu.default)
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 * u).
        return x * (x * (x * x * _GELU_CUBIC_COEFFICIENT + 1) * math.sqrt(8 / math.pi)).apply(
            Op.SIGMOID
        )
    return x * 0.5 * ((x * math.sqrt(0.5)).apply(Op.ERF) + 1)


@in_fp32(aten.elu.default)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return select(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@in_fp32(aten.softplus.default)
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = x * beta
    return select(scaled > threshold, x, log1p(exp(scaled)) / beta)


@in_fp32(aten.mish.default)
def mish(x: Value) -> Value:
    """With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2)."""
    e = exp(x.clamp(high=_MISH_IS_LINEAR_FROM))
    n = e * (e + 2)
    return x * (n / (n + 2))


@in_fp32(aten.log_sigmoid.default)
def log_sigmoid(x: Value) -> Value:
    return x.clamp(high=0) - log1p(exp(-abs(x)))


@lowers(aten.dropout.default, aten.feature_dropout.default)
@lowers(aten.alpha_dropout.default, aten.feature_alpha_dropout.default)
def dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Unsupported("TOSA has no random numbers")
    return x


@lowers(aten.native_dropout.default)
def native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    return dropout(x, p, train is not False), full(x.shape, True, DType.BOOL)


@lowers(aten.rrelu.default)
def rrelu(
    x: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: object
) -> Value:
    return leaky_relu(dropout(x, 1, training), (lower + upper) / 2)
