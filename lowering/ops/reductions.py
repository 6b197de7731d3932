"""Reductions and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lowering.composites import Composite, expands
from lowering.frontend.torch_operators import aten, prims
from lowering.ops.arithmetic import larger, smaller
from lowering.ops.elementary import exp, log, logaddexp, power, root
from lowering.ops.logic import as_result
from lowering.ops.normalization import moments
from lowering.registry import call, lowers
from lowering.value import Value, concat, constant, corrected, full, select
from tosa_ref import DType, supports
from tosa_ref.ir.operators import Op

Dims: TypeAlias = Sequence[int] | int | None


def _axes(x: Value, dim: Dims) -> list[int]:
    """No axis, or an empty list, means every axis."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [x.axis(dim) for dim in dims] if x.rank else []


def _in_result_shape(x: Value) -> Value:
    return x.reshape(*call().shape)


def _reduced(x: Value, op: str, dim: Dims) -> Value:
    """Neighbouring axes are merged, so that one operator reduces them all."""
    axes = sorted(axis for axis in _axes(x, dim) if x.shape[axis] > 1)
    if len(axes) > 2 and axes[-1] - axes[0] < len(axes) and op != Op.REDUCE_SUM:
        x, axes = x.reshape(*x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :]), axes[:1]
    return _in_result_shape(x.reduce(op, axes))


@lowers(aten.sum, prims.sum)
def sum_(x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    x = as_result(x).wide()
    if x.dtype.is_float and x.size == math.prod(call().shape):
        return _in_result_shape(x + 0)  # A sum starts from 0.0, so that of -0.0 alone is 0.0.
    return _reduced(x, Op.REDUCE_ANY if x.dtype is DType.BOOL else Op.REDUCE_SUM, dim)


@lowers(aten.prod, prims.prod)
def prod(x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    x = as_result(x).wide()
    return _reduced(x, Op.REDUCE_ALL if x.dtype is DType.BOOL else Op.REDUCE_PRODUCT, dim)


@lowers(aten.mean, promote=True)
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: object = None) -> Value:
    return _in_result_shape(x.mean(*_axes(x, dim)))


@lowers(aten.amax.default, aten.max.default, prims.amax)
def amax(x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return _reduced(x, Op.REDUCE_ANY if x.dtype is DType.BOOL else Op.REDUCE_MAX, dim)


@lowers(aten.amin.default, aten.min.default, prims.amin)
def amin(x: Value, dim: Dims = None, keepdim: bool = False, **_: Any) -> Value:
    return _reduced(x, Op.REDUCE_ALL if x.dtype is DType.BOOL else Op.REDUCE_MIN, dim)


@lowers(aten.any)
def any_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    x = x.cast(DType.BOOL)
    return x if dim in ([], ()) else amax(x, dim)


@lowers(aten.all)
def all_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    x = x.cast(DType.BOOL)
    return x if dim in ([], ()) else amin(x, dim)


def as_numbers(x: Value) -> Value:
    """Booleans as int32, so that they can be ordered."""
    return x.cast(DType.INT32) if x.dtype is DType.BOOL else x


def first_maximum(x: Value, axis: int) -> Value:
    """ARGMAX, which takes no int32, so integers are brought into int8 if the target has that."""
    if x.dtype.is_int and supports(call().target, Op.ARGMAX, DType.INT8):
        low, high = call().bounds[x.node]
        if high - low < 256 and max(-low, high) < 1 << 30:
            x = x - (low + 128)
        else:
            x = x.eq(x.reduce(Op.REDUCE_MAX, [axis]))
        x = x.cast(DType.INT8)
    return x.apply(Op.ARGMAX, axis=axis)


@lowers(aten.argmax.default)
def argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or x.rank == 0:
        x, dim = x.reshape(-1), 0
    return _in_result_shape(first_maximum(as_numbers(x), x.axis(dim)))


@lowers(aten.argmin.default)
def argmin(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return argmax(-x if x.dtype.is_float else -1 - as_numbers(x), dim)


@lowers(aten.max.dim)
def max_with_index(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return amax(x, dim), argmax(x, dim)


@lowers(aten.min.dim)
def min_with_index(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return amin(x, dim), argmin(x, dim)


@lowers(aten.var_mean.correction)
def var_mean(
    x: Value, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    center, biased = moments(x.wide(), _axes(x, dim))
    count = x.size // center.size
    degrees_of_freedom = count - (1 if correction is None else correction)
    variance = biased * (count / degrees_of_freedom if degrees_of_freedom > 0 else math.inf)
    return _in_result_shape(variance), _in_result_shape(center)


@lowers(aten.var.correction)
def var(x: Value, dim: Dims = None, **options: Any) -> Value:
    return var_mean(x, dim, **options)[0]


@lowers(aten.std_mean.correction)
def std_mean(x: Value, dim: Dims = None, **options: Any) -> tuple[Value, Value]:
    variance, center = var_mean(x, dim, **options)
    return root(variance), center


@lowers(aten.std.correction)
def std(x: Value, dim: Dims = None, **options: Any) -> Value:
    return std_mean(x, dim, **options)[0]


@lowers(aten.linalg_vector_norm.default, promote=True)
def vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    x, axes = x.wide(), _axes(x, dim)
    if ord == 0:
        return _in_result_shape((~x.eq(0)).cast(x.dtype).sum(*axes))
    if math.isinf(ord) or x.size == math.prod(call().shape):
        return (amax if ord > 0 else amin)(abs(x), dim)
    if ord == 2:
        return _in_result_shape(root((x * x).sum(*axes)))
    return _in_result_shape(power(power(abs(x), ord).sum(*axes), 1 / ord))


@lowers(aten.logsumexp.default, promote=True)
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    x, axes = x.wide(), _axes(x, dim)
    top = x.reduce(Op.REDUCE_MAX, axes)
    top = corrected(select(abs(top) < math.inf, top, 0), top)
    return _in_result_shape(log(exp(x - top).sum(*axes)) + top)


def _scan_distances(x: Value, dim: int) -> list[int]:
    """The shifts of a parallel scan, which doubles the span that it covers in each step."""
    return [1 << step for step in range((x.shape[dim] - 1).bit_length())] if x.rank else []


def _scan(x: Value, dim: int, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
    for distance in _scan_distances(x, dim):
        x = combine(x.pad_axis(dim, distance, -distance, neutral), x)
    return x


def running_total(x: Value, dim: int) -> Value:
    if x.dtype.is_float and x.rank:
        return x.apply(Composite.CUMSUM, axis=x.axis(dim))
    return running_total_by_doubling(x, dim)


@expands(Composite.CUMSUM)
def running_total_by_doubling(x: Value, axis: int) -> Value:
    return _scan(x, axis, Value.__add__, 0)


@lowers(aten.cumsum.default)
def cumsum(x: Value, dim: int, dtype: object = None) -> Value:
    return running_total(as_result(x).wide(), dim)


@lowers(aten.cumprod.default)
def cumprod(x: Value, dim: int, dtype: object = None) -> Value:
    return _scan(as_result(x).wide(), dim, Value.__mul__, 1)


@lowers(aten.logcumsumexp.default)
def logcumsumexp(x: Value, dim: int) -> Value:
    return _scan(x.wide(), dim, logaddexp, -math.inf)


def _running_extreme(
    x: Value, dim: int, pick: Callable[[Value, Value], Value]
) -> tuple[Value, Value]:
    if x.rank == 0:
        return x, full((), 0, DType.INT32)
    best, length = x, x.shape[dim]
    for distance in _scan_distances(x, dim):
        earlier = concat([best.narrow(dim, 0, distance), best.pad_axis(dim, 0, -distance)], dim)
        best = pick(earlier, best)
    # The last position that holds the extreme, or NaN, counts.
    positions = constant(np.arange(length), DType.INT32).with_rank(x.rank).move(-1, dim)
    return best, _scan(select(x.eq(best) | ~x.eq(x), positions, 0), dim, larger, 0)


@lowers(aten.cummax.default)
def cummax(x: Value, dim: int) -> tuple[Value, Value]:
    return _running_extreme(x, dim, larger)


@lowers(aten.cummin.default)
def cummin(x: Value, dim: int) -> tuple[Value, Value]:
    return _running_extreme(x, dim, smaller)
