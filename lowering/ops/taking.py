"""Reading and writing along one axis by position: the base of indexing, pools and resizing."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lowering.registry import Unsupported, call
from lowering.value import Value, concat, constant, operator, select
from tosa_ref import Array, DType
from tosa_ref.ir.operators import Op

_MAX_RUNS = 6  # Constant positions that need more slices than this become one GATHER.
_MAX_TABLE = 1 << 12  # The longest axis whose indices are checked by a look-up table.
_MAX_PAIRS = 1 << 25  # The most elements in a tensor that compares all of one set with another.


class _Run(NamedTuple):
    start: int
    length: int
    step: int


def _runs(positions: Array) -> list[_Run] | None:
    """The positions as a few arithmetic progressions, if they are."""
    runs: list[_Run] = []
    while len(positions):
        if len(runs) == _MAX_RUNS:
            return None
        steps = np.diff(positions)
        length = 1 + int(np.argmax(np.append(steps != steps[:1], True)))
        if length == 2 and steps[0] != 1 and len(positions) > 2:
            length = 1
        runs.append(_Run(int(positions[0]), length, int(steps[0]) if length > 1 else 1))
        positions = positions[length:]
    return runs


def _read_run(x: Value, axis: int, run: _Run) -> Value:
    start, length, step = run
    if step == 0:
        return x.narrow(axis, start, 1).expand(*x.shape_with(axis, length))
    if step > 0:
        return x.strided(axis, start, length, step)
    return x.strided(axis, start + (length - 1) * step, length, -step).apply(Op.REVERSE, axis=axis)


def take(x: Value, dim: int, index: Value | ArrayLike) -> Value:
    """`x` with one axis replaced by the axes of the index. A few constant runs become slices."""
    index = index if isinstance(index, Value) else constant(index, DType.INT32)
    axis = x.axis(dim)
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if index.array is not None:
        positions = index.array.reshape(-1)
        _require_within(positions, 0, x.shape[axis])
        if runs := _runs(positions):
            return concat([_read_run(x, axis, run) for run in runs], axis).reshape(*shape)
        count = int(np.argmax(positions != positions[0]))
        if count > 1 and np.array_equal(positions, positions[::count].repeat(count)):
            return take(x, axis, positions[::count]).repeated(axis, count).reshape(*shape)
    rows = x.move(axis, 0)
    y = operator(Op.GATHER, rows.reshape(1, x.shape[axis], -1), as_indices(index, 1, -1))
    return y.reshape(index.size, *rows.shape[1:]).move(0, axis).reshape(*shape)


def as_indices(index: Value, *shape: int) -> Value:
    return index.cast(DType.INT32).reshape(*shape)


def _require_within(positions: Array, low: int, length: int) -> None:
    if ((positions < low) | (positions >= length)).any():
        raise Unsupported(f"an index is out of range for an axis of length {length}")


def checked_index(index: Value, length: int, wrap: bool = False) -> Value:
    """An index from 0 to `length - 1`, counted from the end where it is negative, if `wrap`.

    Looking it up in a table makes any other value an error at run time.
    """
    first = -length if wrap else 0
    if index.array is not None:
        _require_within(index.array, first, length)
        return constant(index.array.astype(np.int64) % length, DType.INT32)
    low, high = call().bounds[index.node]
    if low >= 0 and high < length:
        return index.cast(DType.INT32)
    index = wrap_negative(index, length) if wrap else index
    if length > _MAX_TABLE:
        # The table is made at run time. It is as long as the axis, so that an error names its size.
        zero = take(constant([0], DType.INT32).tile(length), 0, index)
        return index.clamp(0, length - 1).cast(DType.INT32) + zero
    return take(constant(np.arange(length), DType.INT32), 0, index)


def wrap_negative(index: Value, length: int) -> Value:
    """An index with the length added where it is negative.

    One that is out of range keeps its value, so that the error shows the number that was given.
    """
    if index.array is not None:
        return checked_index(index, length, wrap=True)
    if call().bounds[index.node][0] >= 0:
        return index
    return index + ((index < 0) & (index >= -length)).cast(index.dtype) * length


def require_few_pairs(pairs: int) -> None:
    if pairs > _MAX_PAIRS:
        raise Unsupported(f"in TOSA it would have to test {pairs:,} pairs of elements")


def _are_distinct(index: Value) -> bool:
    """Whether no row can repeat an index, as with distinct constants plus one shared offset."""
    if index.shape[1] == 1:
        return True
    node = index.node
    while node.op in (Op.RESHAPE, Op.CAST, Op.ADD) and node.dtype.is_int:
        varying = [operand for operand in node.inputs if operand.size > 1]
        if len(varying) != 1:
            return False
        node = varying[0]
    if node.op != Op.CONST or not node.dtype.is_int:
        return False
    return bool(np.diff(np.sort(node.array.reshape(index.shape))).all())


def put(x: Value, index: Value, updates: Value) -> Value:
    """`x[n, index[n, w]] = updates[n, w]` on [N, K, C]. Of repeated indices, the last wins.

    A computed index may have one row, which then serves every n.
    """
    (batch, length, _), count = x.shape, index.shape[1]
    if index.array is not None:
        _require_within(index.array, 0, length)
        sources = np.tile(np.arange(length), (batch, 1))
        np.put_along_axis(sources, index.array, length + np.arange(count), 1)
        both = concat([x, updates], 1)
        if (sources == sources[0]).all():
            return take(both, 1, sources[0])
        return operator(Op.GATHER, both, constant(sources, DType.INT32))
    if _are_distinct(index):
        return operator(Op.SCATTER, x, index.cast(DType.INT32).expand(batch, count), updates)
    require_few_pairs(index.size * count)
    # Each write that a later one replaces goes to a spare row of its own.
    index, order = checked_index(index, length), constant(np.arange(count), DType.INT32)
    overwritten_later = index.unsqueeze(2).eq(index.unsqueeze(1)) & (order > order.unsqueeze(1))
    index = select(overwritten_later.reduce(Op.REDUCE_ANY, [2]).without([2]), order + length, index)
    index = index.expand(batch, count)
    return operator(Op.SCATTER, x.pad_axis(1, 0, count), index, updates).narrow(1, 0, length)


_REDUCERS = {
    "sum": (Op.REDUCE_SUM, Op.ADD, 0.0),
    "mean": (Op.REDUCE_SUM, Op.ADD, 0.0),
    "prod": (Op.REDUCE_PRODUCT, Op.MUL, 1.0),
    "amax": (Op.REDUCE_MAX, Op.MAXIMUM, -math.inf),
    "amin": (Op.REDUCE_MIN, Op.MINIMUM, math.inf),
}


def accumulate(x: Value, index: Value, updates: Value, how: str, include_self: bool) -> Value:
    """Like `put`, but the values that are written to one position are reduced."""
    reduction, combination, neutral = _REDUCERS[how]
    if x.dtype is DType.BOOL or (x.dtype.is_int and how != "sum"):
        raise Unsupported(f"its {how} of {x.dtype} values has no lowering")
    x, updates, length = x.wide(), updates.wide(), x.shape[1]
    if include_self and how != "mean" and _are_distinct(index):
        old = operator(Op.GATHER, x, index.cast(DType.INT32))
        return put(x, index, operator(combination, old, updates))
    require_few_pairs(length * updates.size)
    positions = constant(np.arange(length).reshape(1, -1, 1, 1), DType.INT32)
    hits = positions.eq(checked_index(index, length).reshape(x.shape[0], 1, -1, 1))
    y = select(hits, updates.unsqueeze(1), neutral).reduce(reduction, [2]).without([2])
    y = operator(combination, x, y) if include_self else y
    if how == "mean":
        count = hits.cast(y.dtype).sum(2).without([2])
        y = y / (count + 1 if include_self else count)
    return y if include_self else select(hits.reduce(Op.REDUCE_ANY, [2]).without([2]), y, x)
