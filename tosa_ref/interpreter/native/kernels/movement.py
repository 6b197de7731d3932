"""Operators that move values. Most only change strides, and a copy is made when one is needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosa_ref.interpreter.native.calling import Matrix, Tensor, Tile
from tosa_ref.interpreter.native.language import Pointer, Value
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.runner import precomputed
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import Rows, View, with_merged_axes
from tosa_ref.ir.dtypes import Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

# A row of this many elements takes longer to find than to copy, so columns are copied instead.
_FEW_CHANNELS = 4


def unravel(index: Value, shape: Sequence[Value]) -> list[Value]:
    """The position of an element on each axis. The length of the first axis is not used."""
    position = []
    for length in shape[:0:-1]:
        position.append(index % length)
        index = index // length
    return [index, *position[::-1]][: len(shape)]


def _copy(tile: Tile, out: Matrix | Tensor, x: Tensor) -> None:
    bits, itemsize = np.dtype(f"u{x.dtype.itemsize}"), x.dtype.itemsize
    step = out.strides[-1] if isinstance(out, Tensor) else tile.constant(itemsize)
    adjacent = step.equals(itemsize) & x.strides[-1].equals(itemsize)
    repeated = step.equals(itemsize) & x.strides[-1].equals(0)
    with tile.loop(0, tile.rows) as row:
        position = [*unravel(tile.first_row + row, x.shape[:-1]), tile.first_column]

        def start(tensor: Tensor) -> Pointer:
            return tensor.moved(sum(i * s for i, s in zip(position, tensor.strides)), bits)

        source = start(x)
        target = start(out) if isinstance(out, Tensor) else out.moved(row * out.stride, bits)
        with tile.when(adjacent):
            for span in tile.spans(tile.columns, 4 * LANES // itemsize):
                target[span] = source[span]
        with tile.when(repeated):
            for span in tile.spans(tile.columns, 4 * LANES // itemsize):
                target[span] = source[0]
        with tile.when(~(adjacent | repeated)), tile.loop(0, tile.columns) as column:
            target.moved(column * step)[0] = source.moved(column * x.strides[-1])[0]


def matrix_size(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def new_rows(dtype: Any, shape: Shape) -> tuple[View, Rows]:
    """Room for a result, as a tensor and as a matrix."""
    view = View.empty(dtype, shape)
    rows = view.rows()
    assert rows is not None
    return view, rows


def as_rows(schedule: Schedule, x: View, shared: bool = True) -> Rows:
    """A tensor as a matrix, copied tile by tile if need be. `shared` allows one repeated column."""
    rows = x.rows()
    if rows is None or (rows.shared and not shared):
        _, rows = new_rows(x.dtype, x.shape)
        (source,) = with_merged_axes(x, keep_last=True)
        schedule.call(_copy, matrix_size(x.shape), rows, source, whole_rows=False)
    return rows


def assign(schedule: Schedule, out: View, x: View) -> View:
    """`out[...] = x`."""
    if out.size:
        target, source = with_merged_axes(out, x.broadcast(out.shape))
        if len(target.shape) > 1 and target.shape[-1] <= _FEW_CHANNELS < target.shape[-2]:
            target, source = _swap_last_axes(target), _swap_last_axes(source)
        schedule.call(_copy, matrix_size(target.shape), target, source, whole_rows=False)
    return out


def copied(schedule: Schedule, x: View) -> View:
    return assign(schedule, View.empty(x.dtype, x.shape), x)


def dense(schedule: Schedule, x: View) -> View:
    return x if x.dense else copied(schedule, x)


def _swap_last_axes(x: View) -> View:
    return x.transposed(*range(len(x.shape) - 2), -1, -2)


def reshape(schedule: Schedule, x: View, shape: Shape) -> View:
    if result := x.reshaped(shape):
        return result
    if (
        len(shape) > 2
        and x.shape[-2:] == shape[-2:]
        and x.strides[-2] == x.dtype.itemsize != x.strides[-1]
    ):
        # Transposed matrices stay so, since they are then copied a vector at a time.
        flipped = (*shape[:-2], shape[-1], shape[-2])
        return _swap_last_axes(reshape(schedule, dense(schedule, _swap_last_axes(x)), flipped))
    result = dense(schedule, x).reshaped(shape)
    assert result is not None
    return result


def _reverse(schedule: Schedule, node: Node, x: View, axis: int) -> View:
    flipped = [i == axis for i in range(node.rank)]
    start = [(length - 1) * flip for length, flip in zip(x.shape, flipped)]
    return x.sliced(start, x.shape, [-1 if flip else 1 for flip in flipped])


def _tile(schedule: Schedule, node: Node, x: View, multiples: Shape) -> View:
    shape = [length for pair in zip(multiples, x.shape) for length in pair]
    strides = [step for stride in x.strides for step in (0, stride)]
    return reshape(schedule, x.laid_out(shape, strides), node.shape)


def _concat(schedule: Schedule, node: Node, *parts: View, axis: int) -> View:
    out, start = View.empty(parts[0].dtype, node.shape), [0] * node.rank
    for part in parts:
        assign(schedule, out.sliced(start, part.shape or (1,)), part)
        start[axis] += part.shape[axis] if part.shape else 1
    return out


def _pad(schedule: Schedule, node: Node, x: View, padding: Shape, pad_const: float) -> View:
    out = assign(
        schedule, View.empty(x.dtype, node.shape), View.of(np.full((), pad_const, x.dtype))
    )
    assign(schedule, out.sliced(padding[::2], x.shape), x)
    return out


def _checked_index(tile: Tile, index: Value, length: Value) -> Value:
    index = index.to(np.int64)
    message = "the index {} is outside an axis of size {}"
    tile.require((index >= 0) & (index < length), message, index, length)
    return index


def _copy_bytes(tile: Tile, target: Pointer, source: Pointer, count: Value) -> None:
    for span in tile.spans(count, 4 * LANES):
        target[span] = source[span]


def _gather_rows(tile: Tile, out: Matrix, values: Tensor, indices: Tensor) -> None:
    with tile.loop(0, tile.rows) as row:
        batch = (tile.first_row + row) // indices.shape[1]
        index = _checked_index(tile, indices[tile.first_row + row], values.shape[1])
        source = values.moved(batch * values.strides[0] + index * values.strides[1])
        _copy_bytes(tile, out.row(row), source, tile.columns)


def _scatter_rows(tile: Tile, out: Tensor, seen: Tensor, indices: Tensor, updates: Tensor) -> None:
    """Each row is a batch. `seen` starts as zeros, one for each index."""
    with tile.loop(tile.first_row, tile.first_row + tile.rows) as batch:
        written = seen.moved(batch * seen.strides[0])
        with tile.loop(batch * indices.shape[1], (batch + 1) * indices.shape[1]) as update:
            index = _checked_index(tile, indices[update], out.shape[1])
            tile.require(written[index].equals(0), "the index {} is written twice", index)
            written[index] = tile.constant(1)
            target = out.moved(batch * out.strides[0] + index * out.strides[1])
            _copy_bytes(tile, target, updates.moved(update * out.shape[2]), out.shape[2])


def _as_bytes(x: View) -> View:
    """A tensor whose last axis is contiguous, with that axis counted in bytes."""
    shape, strides = (*x.shape[:-1], x.shape[-1] * x.dtype.itemsize), (*x.strides[:-1], 1)
    return View(x.buffer, np.dtype(np.uint8), shape, strides, x.offset)


def _gather(schedule: Schedule, node: Node, values: View, indices: View) -> View:
    if values.strides[-1] != values.dtype.itemsize:
        values = precomputed(schedule, lambda early: copied(early, values), values)
    out = View.empty(values.dtype, node.shape)
    raw = _as_bytes(out)
    arguments = (as_rows(schedule, raw), _as_bytes(values), dense(schedule, indices))
    schedule.call(_gather_rows, matrix_size(raw.shape), *arguments)
    return out


def _scatter(schedule: Schedule, node: Node, values: View, indices: View, updates: View) -> View:
    out = copied(schedule, values)
    seen = copied(schedule, View.of(np.zeros((), np.uint8)).broadcast(node.shape[:2]))
    operands = (dense(schedule, indices), _as_bytes(dense(schedule, updates)))
    schedule.call(_scatter_rows, (node.shape[0], updates.size), _as_bytes(out), seen, *operands)
    return out


RULES: dict[str, Callable[..., View]] = {
    Op.CONCAT: _concat,
    Op.GATHER: _gather,
    Op.IDENTITY: lambda schedule, node, x: x,
    Op.PAD: _pad,
    Op.RESHAPE: lambda schedule, node, x, shape: reshape(schedule, x, node.shape),
    Op.REVERSE: _reverse,
    Op.SCATTER: _scatter,
    Op.SLICE: lambda schedule, node, x, start, size: x.sliced(start, node.shape),
    Op.TILE: _tile,
    Op.TRANSPOSE: lambda schedule, node, x, perms: x.transposed(*perms),
}
