"""Operators that stay whole until legalization, so that the quantizer sees what they mean."""

import math
from collections.abc import Callable
from typing import Any

from lowering.value import Value
from tosa_ref import DType, Node, TensorType, define

EXPANSIONS: dict[str, Callable[..., Value]] = {}
_MAX_KERNEL = 8192


def _same_type(x: Node, **_: Any) -> TensorType:
    return x.type


def _composite(
    name: str, infer: Callable[..., TensorType] = _same_type
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    define(name, infer)

    def register(expansion: Callable[..., Value]) -> Callable[..., Value]:
        EXPANSIONS[name] = expansion
        return expansion

    return register


def _reduced_type(x: Node, axes: tuple[int, ...]) -> TensorType:
    return TensorType(x.dtype, tuple(1 if i in axes else n for i, n in enumerate(x.shape)))


@_composite("MEAN", _reduced_type)
def mean(x: Value, axes: tuple[int, ...]) -> Value:
    if x.rank == 4 and axes == (1, 2) and max(x.shape[1:3]) <= _MAX_KERNEL:
        return x.apply("AVG_POOL2D", kernel=x.shape[1:3], stride=(1, 1), pad=(0, 0, 0, 0))
    return x.wide().sum(*axes) * (1 / math.prod(x.shape[axis] for axis in axes))


@_composite("NORM")
def norm(x: Value, axes: tuple[int, ...], eps: float, center: bool) -> Value:
    """Zero mean, if `center`, and unit mean square over some axes. Statistics are in fp32."""
    x = x.wide()
    if center:
        x = x - mean(x, axes)
    return x * (mean(x * x, axes) + eps).apply("RSQRT")


@_composite("SOFTMAX")
def softmax(x: Value, axis: int, log: bool) -> Value:
    x = x.wide()
    x = x - x.reduce("REDUCE_MAX", [axis])
    exponentials = x.apply("EXP")
    total = exponentials.sum(axis)
    return x - total.apply("LOG") if log else exponentials / total


def _levels(x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    """The nearest multiple of the scale, as an integer. CAST rounds ties to even."""
    return (x.wide() / scale).clamp(low - zero_point, high - zero_point).cast(DType.INT32)


@_composite("QUANTIZE", lambda x, **_: TensorType(DType.INT32, x.shape))
def quantize(x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    return _levels(x, scale, zero_point, low, high) + zero_point


@_composite("PIN")
def pin(x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    """A value rounded to a grid that was chosen elsewhere: quantize, then dequantize."""
    return _levels(x, scale, zero_point, low, high).cast(DType.FP32) * scale


def expand(node: Node) -> Node:
    return EXPANSIONS[node.op](Value(node.inputs[0]), **node.attrs).cast(node.dtype).node
