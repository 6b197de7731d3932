"""Operators that move values. Most only change strides, and a copy is made when one is needed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tosa_ref.interpreter.native.calling import Matrix, Tensor, Tile
from tosa_ref.interpreter.native.language import Pointer, Value
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import Rows, View, with_merged_axes
from tosa_ref.ir.dtypes import Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op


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
        schedule.call(_copy, matrix_size(target.shape), target, source, whole_rows=False)
    return out


def dense(schedule: Schedule, x: View) -> View:
    return x if x.dense else assign(schedule, View.empty(x.dtype, x.shape), x)


def reshape(schedule: Schedule, x: View, shape: Shape) -> View:
    result = x.reshaped(shape) or dense(schedule, x).reshaped(shape)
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


RULES: dict[str, Callable[..., View]] = {
    Op.CONCAT: _concat,
    Op.IDENTITY: lambda schedule, node, x: x,
    Op.PAD: _pad,
    Op.RESHAPE: lambda schedule, node, x, shape: reshape(schedule, x, node.shape),
    Op.REVERSE: _reverse,
    Op.SLICE: lambda schedule, node, x, start, size: x.sliced(start, node.shape),
    Op.TILE: _tile,
    Op.TRANSPOSE: lambda schedule, node, x, perms: x.transposed(*perms),
}
