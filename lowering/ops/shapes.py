"""Views, copies and other changes of shape."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from lowering.build import inverse
from lowering.frontend.torch_operators import aten, prims
from lowering.ops.indexing import overwritten
from lowering.ops.logic import as_result
from lowering.ops.taking import take
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, concat
from tosa_ref.ir.operators import Op


@lowers(aten.view.default, aten.view_copy.default, aten._unsafe_view.default, aten.view_as.default)
@lowers(aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
@lowers(aten.squeeze, aten.squeeze_copy, aten.unsqueeze.default, aten.unsqueeze_copy.default)
@lowers(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default)
@lowers(aten.lift_fresh_copy.default, aten.detach_copy.default, aten.alias_copy.default)
@lowers(prims.view_of, prims.squeeze, prims.collapse_view, prims.split_dim, prims.reshape)
def reshape(x: Value, *_: Any, **__: Any) -> Value:
    return x.reshape(*call().shape)


@lowers(aten.permute.default, aten.permute_copy.default, prims.transpose)
def permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permute(*dims)


@lowers(aten.transpose.int, aten.transpose_copy.int, aten.t.default)
def transpose(x: Value, dim0: int = 0, dim1: int = -1) -> Value:
    swap = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.permute(*(swap.get(axis, axis) for axis in range(x.rank)))


@lowers(aten.expand.default, aten.expand_copy.default, aten.expand_as.default)
def expand(x: Value, *_: Any, **__: Any) -> Value:
    return x.expand(*call().shape)


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(x: Value, shape: Sequence[int], axes: Sequence[int]) -> Value:
    own = dict(zip(axes, x.shape))
    return x.reshape(*(own.get(axis, 1) for axis in range(len(shape)))).expand(*shape)


@lowers(aten.repeat.default)
def repeat(x: Value, repeats: Sequence[int]) -> Value:
    return x.with_rank(len(repeats)).tile(*repeats)


@lowers(aten.repeat_interleave.self_int)
def repeat_interleave(x: Value, repeats: int, dim: int | None = None, **_: Any) -> Value:
    return x.reshape(-1).repeated(0, repeats) if dim is None else x.repeated(dim, repeats)


@lowers(aten.slice.Tensor, aten.slice_copy.Tensor)
def slice_(
    x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    positions = range(x.shape[dim])[start:end:step]
    return x.strided(dim, positions.start, len(positions), step)


@lowers(aten.narrow.default, aten.narrow_copy.default)
def narrow(x: Value, dim: int, start: int, length: int) -> Value:
    return x.narrow(dim, start % x.shape[dim], length)


@lowers(aten.select.int, aten.select_copy.int)
def select_(x: Value, dim: int, index: int) -> Value:
    return x.narrow(dim, index % x.shape[dim], 1).without([dim])


@lowers(aten.split, aten.split_with_sizes.default, aten.split_with_sizes_copy.default)
@lowers(aten.chunk.default, aten.split_copy.Tensor)
def split(x: Value, _: Any, dim: int = 0) -> list[Value | None]:
    lengths = [part.shape[dim] for part in call().node.meta["val"]]
    ends = zip(accumulate(lengths), lengths)
    return [x.narrow(dim, end - length, length) if length else None for end, length in ends]


@lowers(aten.unbind.int, aten.unbind_copy.int)
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [select_(x, dim, index) for index in range(x.shape[dim])]


@lowers(aten.cat.default, prims.cat)
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    return concat([as_result(x) for x in tensors if x.size], dim)


@lowers(aten.stack.default)
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat([x.unsqueeze(dim) for x in tensors], dim)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    x: Value,
    source: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    return overwritten(x, as_result(source), dim, slice(start, end, step)) if source.size else x


@lowers(aten.select_scatter.default)
def select_scatter(x: Value, source: Value, dim: int, index: int) -> Value:
    return overwritten(x, as_result(source).unsqueeze(dim), dim, [index])


@lowers(aten.flip.default, prims.rev)
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = x.apply(Op.REVERSE, axis=x.axis(dim))
    return x


@lowers(aten.roll.default)
def roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(x.reshape(-1), shifts, [0]).reshape(*x.shape)
    for shift, dim in zip(shifts, dims):
        x = take(x, dim, np.roll(np.arange(x.shape[dim]), shift))
    return x


@lowers(aten.unfold.default, aten.unfold_copy.default)
def unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    if x.rank == 0:
        return x.reshape(1)
    starts = np.arange(0, x.shape[dimension] - size + 1, step)
    return take(x, dimension, starts[:, None] + np.arange(size)).move(x.axis(dimension) + 1, -1)


def _order_ending_with(x: Value, dim1: int, dim2: int) -> list[int]:
    """The order of axes that puts these two last."""
    last = [x.axis(dim1), x.axis(dim2)]
    return [*(axis for axis in range(x.rank) if axis not in last), *last]


def _diagonal_positions(rows: int, columns: int, offset: int) -> Any:
    return np.arange(rows * columns).reshape(rows, columns).diagonal(offset)


@lowers(aten.diagonal.default, aten.diagonal_copy.default)
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = x.permute(*_order_ending_with(x, dim1, dim2))
    *batch, rows, columns = x.shape
    return take(x.reshape(*batch, -1), -1, _diagonal_positions(rows, columns, offset))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(
    x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    order = _order_ending_with(x, dim1, dim2)
    x = x.permute(*order)
    *batch, rows, columns = x.shape
    positions = _diagonal_positions(rows, columns, offset)
    y = overwritten(x.reshape(*batch, -1), source.cast(x.dtype), -1, positions)
    return y.reshape(*x.shape).permute(*inverse(order))


def _storage_positions(size: Sequence[int], stride: Sequence[int], offset: int | None) -> Any:
    traced = call().node.all_input_nodes[0].meta["val"]
    stored = traced.untyped_storage().nbytes() // traced.element_size()
    if not traced.is_contiguous() or traced.storage_offset() or stored != traced.numel():
        raise Unsupported("it reads the memory behind a view")
    positions = np.tensordot(np.array(stride, int), np.indices(size), 1) + (offset or 0)
    if positions.max() >= stored:
        raise Unsupported("it reads beyond its operand")
    return positions


@lowers(aten.as_strided.default, aten.as_strided_copy.default, prims.as_strided)
def as_strided(
    x: Value, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Value:
    return take(x.reshape(-1), 0, _storage_positions(size, stride, storage_offset))


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(
    x: Value,
    source: Value,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> Value:
    positions = _storage_positions(size, stride, storage_offset).reshape(-1)
    if len(np.unique(positions)) < len(positions):
        raise Unsupported("it writes some elements more than once")
    return overwritten(x.reshape(-1), as_result(source).reshape(-1), 0, positions).reshape(*x.shape)


@lowers(aten.pixel_shuffle.default)
def pixel_shuffle(x: Value, factor: int) -> Value:
    blocks = x.reshape(math.prod(call().shape[:-2]), factor, factor, *x.shape[-2:])
    return blocks.permute(0, 3, 1, 4, 2).reshape(*call().shape)


@lowers(aten.pixel_unshuffle.default)
def pixel_unshuffle(x: Value, factor: int) -> Value:
    height, width = call().shape[-2:]
    blocks = x.reshape(-1, height, factor, width, factor)
    return blocks.permute(0, 2, 4, 1, 3).reshape(*call().shape)
