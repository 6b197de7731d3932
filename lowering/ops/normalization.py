"""Norms and softmax."""

from collections.abc import Sequence

import torch

from lowering.registry import call, lowers
from lowering.value import Value

aten = torch.ops.aten


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight.cast(x.dtype)
    return x if bias is None else x + bias.cast(x.dtype)


def _per_channel(parameter: Value | None, x: Value) -> Value | None:
    return None if parameter is None else parameter.wide().reshape(-1, *[1] * (x.rank - 2))


def _standardized(x: Value, axes: Sequence[int], eps: float, center: bool = True) -> Value:
    return x.wide().apply("NORM", axes=tuple(axes), eps=eps, center=center)


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm_inference(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> tuple[Value]:
    scale = _affine((variance.wide() + eps).apply("RSQRT"), weight, None)
    shift = _affine(-mean.wide(), scale, bias)
    return (_affine(x.wide(), _per_channel(scale, x), _per_channel(shift, x)),)


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_of_the_batch(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> tuple[Value]:
    y = _standardized(x, [0, *range(2, x.rank)], eps)
    return (_affine(y, _per_channel(weight, x), _per_channel(bias, x)),)


@lowers(aten.batch_norm.default)
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Value:
    if training or mean is None or variance is None:
        return batch_norm_of_the_batch(x, weight, bias, training, momentum, eps)[0]
    return batch_norm_inference(x, weight, bias, mean, variance, momentum, eps)[0]


@lowers(aten.layer_norm.default)
def layer_norm(
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return _affine(_standardized(x, range(x.rank - len(shape), x.rank), eps), weight, bias)


@lowers(aten.softmax.int, aten._softmax.default)
def softmax(x: Value, dim: int, dtype: object = None, log: bool = False) -> Value:
    y = x.cast(call().dtype or x.dtype).with_rank(max(x.rank, 1))
    return y.apply("SOFTMAX", axis=y.axis(dim), log=log).reshape(*x.shape)


@lowers(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    return softmax(x, dim, log=True)
