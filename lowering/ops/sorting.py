"""Sorting, and the statistics that need it."""

from typing import Any

import numpy as np

from lowering.composites import Composite
from lowering.frontend.torch_operators import aten
from lowering.ops.arithmetic import ceil, floor, round_half_to_even
from lowering.ops.reductions import as_numbers, first_maximum
from lowering.ops.taking import require_few_pairs
from lowering.ordering import LONGEST_ROW, order
from lowering.registry import Unsupported, call, lowers
from lowering.value import (
    Operand,
    Value,
    constant,
    corrected,
    float_only,
    full,
    like,
    operator,
    select,
)
from tosa_ref import DType, Op


def _rows(x: Value, dim: int | None) -> Value:
    """A matrix whose rows run along the axis, or one row of all the elements."""
    x = as_numbers(x)
    if dim is None or x.rank == 0:
        return x.reshape(1, -1)
    return x.move(dim, -1).reshape(-1, x.shape[dim])


def _along(rows: Value, dim: int) -> Value:
    """Rows as the result, in which they run along the axis."""
    shape = list(call().shape)
    if shape:
        shape.append(shape.pop(dim))
    return rows.reshape(*shape).move(-1, dim)


def _positions(rows: Value, count: int, descending: bool = False) -> Value:
    length = rows.shape[1]
    if length > LONGEST_ROW:
        raise Unsupported(f"it sorts {length:,} elements, and the limit is {LONGEST_ROW:,}")
    if length == 1:
        return full(rows.shape, 0, DType.INT32)
    if rows.dtype.is_float:
        return rows.apply(Composite.ORDER, count=count, descending=descending)
    return order(rows, count, descending).cast(DType.INT32)


def _at(rows: Value, positions: Value) -> Value:
    return operator(Op.GATHER, rows.unsqueeze(2), positions.cast(DType.INT32)).without([2])


@lowers(aten.topk.default)
def topk(
    x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    if k == 0:
        raise Unsupported("TOSA has no empty tensors")
    rows = _rows(x, dim)
    positions = _positions(rows, k, largest)
    return _along(_at(rows, positions), dim), _along(positions, dim)


@lowers(aten.sort.default, aten.sort.stable)
def sort(
    x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Value, Value]:
    return topk(x, x.shape[dim] if x.rank else 1, dim, descending)


@lowers(aten.argsort.default, aten.argsort.stable)
def argsort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Value:
    return sort(x, dim, descending)[1]


@lowers(aten.msort.default)
def msort(x: Value) -> Value:
    return sort(x, 0)[0]


def _element_and_position(rows: Value, position: Value) -> tuple[Value, Value]:
    return _at(rows, position).reshape(*call().shape), position.reshape(*call().shape)


@lowers(aten.kthvalue.default)
def kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    rows = _rows(x, dim)
    return _element_and_position(rows, _positions(rows, k).narrow(1, k - 1, 1))


def _count_of_numbers(rows: Value) -> Value:
    """How many elements of each row are not NaN."""
    return rows.eq(rows).cast(DType.FP32).sum(1)


def _median(x: Value, dim: int | None, ignore_nan: bool) -> Any:
    """The lower of the two middle elements. Unless NaN is ignored, the first NaN wins."""
    rows = _rows(x, dim)
    middle = (rows.shape[1] - 1) // 2
    positions = _positions(rows, middle + 1)
    position = positions.narrow(1, middle, 1)
    if rows.dtype.is_float and ignore_nan:
        place = floor((_count_of_numbers(rows) - 1).clamp(0) * 0.5)
        position = corrected(_at(positions, place), position)
    elif rows.dtype.is_float:
        is_nan = ~rows.eq(rows)
        first_nan = is_nan.cast(DType.FP32).apply(Op.ARGMAX, axis=1).unsqueeze(1)
        has_nan = is_nan.reduce(Op.REDUCE_ANY, [1])
        position = corrected(select(has_nan, first_nan, position), position)
    results = _element_and_position(rows, position)
    return results[0] if dim is None else results


@lowers(aten.median.default, aten.median.dim)
def median(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(x, dim, ignore_nan=False)


@lowers(aten.nanmedian.default, aten.nanmedian.dim)
def nanmedian(x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median(x, dim, ignore_nan=True)


def _interpolated(ascending: Value, places: Value, how: str) -> Value:
    """The elements of sorted rows at places that need not be whole numbers."""

    def at(whole: Value) -> Value:
        return _at(ascending, whole.expand(ascending.shape[0], whole.shape[1]))

    rounding = {"lower": floor, "higher": ceil, "nearest": round_half_to_even}.get(how)
    if rounding:
        return at(rounding(places))
    below, above = at(floor(places)), at(ceil(places))
    weight = like(0.5, places) if how == "midpoint" else places - floor(places)
    gap = above - below
    # PyTorch starts from the nearer end.
    simple = below + gap * weight
    return corrected(select(weight < 0.5, simple, above - gap * (1 - weight)), simple)


@lowers(aten.quantile, aten.nanquantile)
def quantile(
    x: Value,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Value:
    rows = _rows(x, dim)
    length, q = rows.shape[1], like(q, rows).reshape(1, -1)
    if q.array is not None and not ((q.array >= 0) & (q.array <= 1)).all():
        raise Unsupported("a quantile is not from 0 to 1")
    ascending, numbers = _at(rows, _positions(rows, length)), _count_of_numbers(rows)
    places = q * (length - 1)
    if call().node.target in (aten.nanquantile.default, aten.nanquantile.scalar):
        places_among_nan = q * (numbers - 1).clamp(0)
    else:
        places_among_nan = select(numbers < length, length - 1, places)
    y = corrected(
        *(_interpolated(ascending, at, interpolation) for at in (places_among_nan, places))
    )
    return y.permute(1, 0).reshape(*call().shape)


@lowers(aten.mode.default)
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    """The least of the commonest values, at its last position."""
    rows = _rows(x, dim)
    length = rows.shape[1]
    require_few_pairs(rows.size * length)
    positions = _positions(rows, length)
    ascending = _at(rows, positions)
    ascending = float_only(ascending) if rows.dtype.is_float else ascending
    # The count of equal elements so far first peaks at the end of the longest run.
    so_far = constant(np.arange(length), DType.INT32)
    equal = ascending.unsqueeze(2).eq(ascending.unsqueeze(1)) & (so_far <= so_far.unsqueeze(1))
    counts = equal.cast(DType.INT32).sum(2).without([2])
    return _element_and_position(rows, _at(positions, first_maximum(counts, 1).unsqueeze(1)))
