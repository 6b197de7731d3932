"""Layer, group and RMS norms, and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.composites import Composite
from lowering.frontend.torch_operators import aten
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, corrected, select
from tosa_ref.ir.operators import Op


def affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight.cast(x.dtype)
    return x if bias is None else x + bias.cast(x.dtype)


def per_channel(parameter: Value, x: Value) -> Value:
    if parameter.size != x.shape[1]:
        raise Unsupported(f"a parameter has {parameter.size} elements for {x.shape[1]} channels")
    return parameter.wide().reshape(1, -1, *[1] * (x.rank - 2))


def channel_affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    return affine(x, *(None if v is None else per_channel(v, x) for v in (weight, bias)))


def standardized(x: Value, axes: Sequence[int], eps: float, center: bool = True) -> Value:
    return x.wide().apply(Composite.NORM, axes=tuple(axes), eps=eps, center=center)


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the biased variance. Two passes keep it accurate when the mean is large."""
    mean = x.wide().mean(*axes)
    deviation = x.wide() - mean
    return mean, (deviation * deviation).mean(*axes)


def _with_statistics(y: Value, x: Value, axes: Sequence[int], eps: float) -> tuple[Value, ...]:
    if call().wanted <= {0}:
        return (y,)
    mean, variance = moments(x, axes)
    shape = call().node.meta["val"][1].shape
    return y, mean.reshape(*shape), (variance + eps).apply(Op.RSQRT).reshape(*shape)


@lowers(aten.layer_norm.default)
def layer_norm(
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Value:
    return affine(standardized(x, range(x.rank - len(shape), x.rank), eps), weight, bias)


@lowers(aten.native_layer_norm.default)
def native_layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    y = layer_norm(x, shape, weight, bias, eps)
    return _with_statistics(y, x, range(x.rank - len(shape), x.rank), eps)


@lowers(aten.rms_norm.default)
def rms_norm(
    x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    axes = range(x.rank - len(shape), x.rank)
    return affine(standardized(x, axes, eps, center=False), weight, None)


@lowers(aten.group_norm.default)
def group_norm(
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Value:
    y = standardized(x.reshape(x.shape[0], groups, -1), [2], eps)
    return channel_affine(y.reshape(*x.shape), weight, bias)


@lowers(aten.native_group_norm.default)
def native_group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Value, ...]:
    y = group_norm(x.reshape(batch, channels, area), groups, weight, bias, eps).reshape(*x.shape)
    return _with_statistics(y, x.reshape(batch, groups, -1), [2], eps)


@lowers(aten.softmax.int, aten._softmax.default)
def softmax(x: Value, dim: int, dtype: object = None, log: bool = False) -> Value:
    y = x.cast(call().dtype or x.dtype).with_rank(max(x.rank, 1))
    return y.apply(Composite.SOFTMAX, axis=y.axis(dim), log=log).reshape(*x.shape)


@lowers(aten.log_softmax.int, aten._log_softmax.default)
def log_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    return softmax(x, dim, log=True)


@lowers(aten._safe_softmax.default)
def safe_softmax(x: Value, dim: int, dtype: Any = None) -> Value:
    """A row that is wholly masked gives zeros."""
    y = softmax(x, dim)
    return corrected(select(x.reduce(Op.REDUCE_MAX, [dim]).eq(-math.inf), 0, y), y)
