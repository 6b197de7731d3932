"""Reading and writing by index."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lowering.build import inverse
from lowering.frontend.torch_operators import aten
from lowering.ops.logic import as_result
from lowering.ops.taking import accumulate, as_indices, checked_index, put, take, wrap_negative
from lowering.registry import Unsupported, call, lowers
from lowering.value import Operand, Value, constant, operator, select
from tosa_ref import DType
from tosa_ref.ir.operators import Op

# A device copies each scattered row on its own, so shorter rows are first joined by a transpose.
_MIN_SCATTERED_ROW = 16


@lowers(aten.embedding.default)
def embedding(weight: Value, indices: Value, *_: Any, **__: Any) -> Value:
    return take(weight, 0, indices)


@lowers(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value) -> Value:
    return take(x.with_rank(max(x.rank, 1)), dim, index).reshape(*call().shape)


@lowers(aten.take.default)
def take_flat(x: Value, index: Value) -> Value:
    return take(x.reshape(-1), 0, wrap_negative(index, x.size))


def _cropped(x: Value, shape: Sequence[int]) -> Value:
    """The first elements of `x` along each axis, up to this shape."""
    for axis, length in enumerate(shape):
        x = x.narrow(axis, 0, length)
    return x


def _as_rows(x: Value, dim: int) -> Value:
    """The tensor as GATHER and SCATTER take it: [N, K, 1], with the given axis as K."""
    return x.move(dim, -1).reshape(-1, x.shape[dim], 1)


def _from_rows(rows: Value, shape: Sequence[int], dim: int) -> Value:
    others = [n for axis, n in enumerate(shape) if axis != dim % len(shape)]
    return rows.reshape(*others, shape[dim]).move(-1, dim)


@lowers(aten.gather.default)
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    shape = index.shape
    x, index = (v.with_rank(max(x.rank, 1)) for v in (x, index))
    x = _cropped(x, index.shape_with(dim, x.shape[dim]))
    positions = as_indices(_as_rows(index, dim), -1, index.shape[dim])
    if positions.array is not None:
        positions = checked_index(positions, x.shape[dim])
    if positions.array is not None and (positions.array == positions.array[0]).all():
        return take(x, dim, positions.array[0]).reshape(*shape)
    return _from_rows(operator(Op.GATHER, _as_rows(x, dim), positions), index.shape, dim).reshape(
        *shape
    )


def _put_or_accumulate(
    x: Value, index: Value, updates: Value, how: str | None, include_self: bool
) -> Value:
    how = {"add": "sum", "multiply": "prod"}.get(how or "", how)
    return accumulate(x, index, updates, how, include_self) if how else put(x, index, updates)


@lowers(aten.scatter, aten.scatter_reduce.two)
def scatter(
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if index.size == 0:
        return x
    x, index = (v.with_rank(max(x.rank, 1)) for v in (x, index))
    source = as_result(source)
    source = _cropped(source, index.shape) if source.rank else source.expand(*index.shape)
    part = _cropped(x, index.shape_with(dim, x.shape[dim]))
    positions = _as_rows(index, dim).without([2])
    rows = _put_or_accumulate(
        _as_rows(part, dim), positions, _as_rows(source, dim), reduce, include_self
    )
    y = _from_rows(rows, part.shape, dim).cast(x.dtype)
    for axis in reversed(range(x.rank)):
        around = _cropped(x, part.shape[:axis])
        y = overwritten(around, y, axis, np.arange(y.shape[axis]))
    return y.reshape(*call().shape)


@lowers(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(x, dim, index, source, "sum")


def overwritten(x: Value, updates: Value, dim: int, positions: Any) -> Value:
    """`x` with the updates at known positions along one axis."""
    if updates.size == 0:
        return x
    length = x.shape[dim]
    sources = np.arange(length)
    sources[positions] = length + np.arange(updates.shape[dim])
    if np.array_equal(sources, length + np.arange(length)):
        return updates
    return take(operator(Op.CONCAT, x, updates, axis=x.axis(dim)), dim, sources)


@lowers(aten.index_reduce.default)
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, how: str | None, include_self: bool = True
) -> Value:
    if index.size == 0:
        return x
    row = math.prod(x.shape[x.axis(dim) + 1 :]) if x.rank else 1
    if how is None and index.array is None and row >= _MIN_SCATTERED_ROW:
        # The leading axes are SCATTER's batch, so a cache is written without being transposed.
        rows, updates = x.reshape(-1, x.shape[dim], row), source.reshape(-1, index.size, row)
        return put(rows, index.reshape(1, -1), updates).reshape(*x.shape)
    rows, source = (v.with_rank(max(x.rank, 1)).move(dim, 0) for v in (x, source))
    flat, updates = rows.reshape(1, rows.shape[0], -1), source.reshape(1, index.size, -1)
    y = _put_or_accumulate(flat, index.reshape(1, -1), updates, how, include_self)
    return y.reshape(*rows.shape).move(0, dim).reshape(*x.shape)


@lowers(aten.index_copy.default)
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return index_reduce(x, dim, index, source, None)


@lowers(aten.index_add.default)
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: float = 1) -> Value:
    return index_reduce(x, dim, index, source if alpha == 1 else source * alpha, "sum")


class _Selection(NamedTuple):
    """Advanced indexing, as one index into the merged indexed axes."""

    source: Value
    """The tensor, with the indexed axes merged into one."""
    axis: int
    positions: Value
    order: list[int]
    """The permutation that brought the indexed axes together."""


def _indices_by_axis(indices: Sequence[Value | None]) -> dict[int, Value]:
    """The integer index of each indexed axis. A known mask stands for its true positions."""
    flat: list[Value | None] = []
    traced = next(operand for operand in call().node.args if isinstance(operand, list))
    if any(v is not None and v.meta["val"].dtype is torch.uint8 for v in traced):
        raise Unsupported("it takes a uint8 tensor as a mask")
    for index in indices:
        if index is None or index.dtype is not DType.BOOL:
            flat.append(index)
        elif index.array is None or index.rank == 0:
            raise Unsupported("how many elements its mask selects depends on the data")
        else:
            flat += [constant(positions, DType.INT32) for positions in index.array.nonzero()]
    return {axis: index for axis, index in enumerate(flat) if index is not None}


def _selection(x: Value, indices: dict[int, Value]) -> _Selection:
    axes = list(indices)
    # The result's new axes replace the indexed ones if those are neighbours, and else come first.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [axis for axis in range(x.rank) if axis not in axes]
    order[first:first] = axes
    if len(axes) == 1:
        index = wrap_negative(indices[axes[0]], x.shape[axes[0]])
    else:
        index, *rest = (checked_index(indices[axis], x.shape[axis], wrap=True) for axis in axes)
        for axis, inner in zip(axes[1:], rest):
            index = index * x.shape[axis] + inner
    y = x.permute(*order)
    merged = y.reshape(*y.shape[:first], -1, *y.shape[first + len(axes) :])
    return _Selection(merged, first, index, order)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    source, axis, positions, _ = _selection(x, _indices_by_axis(indices))
    return take(source, axis, positions)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    values = as_result(values)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype is DType.BOOL:
        ((axis, mask),) = given
        after = x.rank - axis - mask.rank
        if values.size == math.prod(values.shape[max(values.rank - after, 0) :]):
            values = values.without(range(values.rank - after))
            mask = mask.reshape(*mask.shape, *[1] * after)
            return select(mask, x + values if accumulate else values, x)
    by_axis = _indices_by_axis(indices)
    if any(index.size == 0 for index in by_axis.values()):
        return x
    source, axis, positions, order = _selection(x, by_axis)
    shape = (*source.shape[:axis], *positions.shape, *source.shape[axis + 1 :])
    values = values.without(range(values.rank - len(shape))).expand(*shape)
    values = values.reshape(*source.shape_with(axis, positions.size))
    y = index_reduce(source, axis, positions, values, "sum" if accumulate else None)
    return y.reshape(*(x.shape[i] for i in order)).permute(*inverse(order))


@lowers(aten.one_hot.default)
def one_hot(index: Value, num_classes: int = -1) -> Value:
    classes = constant(np.arange(num_classes), DType.INT32)
    return checked_index(index, num_classes).unsqueeze(-1).eq(classes)


@lowers(aten.put.default)
def put_flat(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    how = "sum" if accumulate else None
    y = index_reduce(x.reshape(-1), 0, wrap_negative(index, x.size), source.reshape(-1), how)
    return y.reshape(*x.shape)


def _clamped(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    return [None if v is None else v.clamp(-n, n - 1) for v, n in zip(indices, x.shape)]


@lowers(aten._unsafe_masked_index.default)
def masked_index(x: Value, mask: Value, indices: Sequence[Value | None], fill: float) -> Value:
    return select(mask, index(x, _clamped(x, indices)), as_result(fill))


@lowers(aten._unsafe_masked_index_put_accumulate.default)
def masked_index_add(
    x: Value, mask: Value, indices: Sequence[Value | None], values: Value
) -> Value:
    return index_put(x, _clamped(x, indices), select(mask, values, 0), accumulate=True)
