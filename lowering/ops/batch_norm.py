"""Batch and instance norm: inference, training and gradients, in each of PyTorch's spellings."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from lowering.frontend.torch_operators import aten
from lowering.ops.normalization import affine, channel_affine, moments, per_channel, standardized
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value
from tosa_ref.ir.operators import Op

Parameter: TypeAlias = Value | None
Results: TypeAlias = tuple[Value | None, ...]


def _batch_axes(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@lowers(aten._native_batch_norm_legit_no_training.default, aten._batch_norm_no_update.default)
def inference(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> tuple[Value]:
    weight, bias = (None if v is None else per_channel(v, x) for v in (weight, bias))
    scale = affine((per_channel(variance, x) + eps).apply(Op.RSQRT), weight, None)
    return (affine(x.wide(), scale, affine(-per_channel(mean, x), scale, bias)),)


@lowers(aten._native_batch_norm_legit_functional.default)
def functional(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    running_mean: Parameter,
    running_variance: Parameter,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    """The output, the saved mean and inverse deviation, and the new running mean and variance."""
    if not training:
        if running_mean is None or running_variance is None:
            raise Unsupported("it has no running statistics to normalize with")
        (y,) = inference(x, weight, bias, running_mean, running_variance, momentum, eps)
        return y, None, None, running_mean, running_variance
    y = channel_affine(standardized(x, _batch_axes(x), eps), weight, bias)
    mean, variance = moments(x, _batch_axes(x))
    count = x.size // x.shape[1]

    def updated(running: Parameter, of_batch: Value, factor: float) -> Parameter:
        if running is None:
            return None
        return (per_channel(running, x) * (1 - momentum) + of_batch * (momentum * factor)).reshape(
            -1
        )

    return (
        y,
        mean.reshape(-1),
        (variance + eps).apply(Op.RSQRT).reshape(-1),
        updated(running_mean, mean, 1),
        updated(running_variance, variance, count / (count - 1) if count > 1 else math.nan),
    )


@lowers(aten._batch_norm_with_update_functional.default)
def with_update(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Results:
    results = functional(x, weight, bias, mean, variance, True, momentum, eps)
    return *results[:3], None, *results[3:]


@lowers(aten._native_batch_norm_legit.no_stats)
def without_statistics(
    x: Value, weight: Parameter, bias: Parameter, training: bool, momentum: float, eps: float
) -> Results:
    return functional(x, weight, bias, None, None, training, momentum, eps)[:3]


@lowers(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def native(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    variance: Parameter,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    if training and (mean is not None or variance is not None):
        raise Unsupported("it updates its running statistics in place")
    return functional(x, weight, bias, mean, variance, training, momentum, eps)[:3]


@lowers(aten.batch_norm.default)
def batch_norm(*arguments: Any) -> Parameter:
    return native(*arguments[:-1])[0]


@lowers(aten.instance_norm.default)
def instance_norm(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    variance: Parameter,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Parameter:
    if use_input_stats and mean is None and variance is None:
        return channel_affine(standardized(x, range(2, x.rank), eps), weight, bias)
    return native(x, weight, bias, mean, variance, use_input_stats, momentum, eps)[0]


@lowers(aten.native_batch_norm_backward.default, aten.batch_norm_backward.default)
def backward(
    gradient: Value,
    x: Value,
    weight: Parameter,
    running_mean: Parameter,
    running_variance: Parameter,
    saved_mean: Parameter,
    saved_inverse: Parameter,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
    reserve: Parameter = None,
) -> Results:
    """The gradients of the input, the scale and the bias."""
    mean, spread = (saved_mean, saved_inverse) if training else (running_mean, running_variance)
    if mean is None or spread is None:
        raise Unsupported("it lacks the statistics of its forward pass")
    inverse = per_channel(spread, x) if training else (per_channel(spread, x) + eps).apply(Op.RSQRT)
    gradient, normalized = gradient.wide(), (x.wide() - per_channel(mean, x)) * inverse
    bias_gradient, scale_gradient = (
        v.sum(*_batch_axes(x)) for v in (gradient, gradient * normalized)
    )
    input_gradient = None
    if 0 in call().wanted:
        if training:
            inverse_count = x.shape[1] / x.size
            gradient = (
                gradient
                - bias_gradient * inverse_count
                - normalized * (scale_gradient * inverse_count)
            )
        input_gradient = gradient * channel_affine(inverse, weight, None)
    return input_gradient, scale_gradient.reshape(-1), bias_gradient.reshape(-1)
