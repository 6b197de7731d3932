"""Operators that move values without computing on them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tosa_ref.errors import UnpredictableError
from tosa_ref.interpreter.kernels.checks import extremes
from tosa_ref.ir.dtypes import Array, Shape
from tosa_ref.ir.operators import Op


def concat(*parts: Array, axis: int) -> Array:
    return np.concatenate([np.atleast_1d(part) for part in parts], axis)


def pad(x: Array, padding: Shape, pad_const: float) -> Array:
    before, after = padding[::2], padding[1::2]
    result = np.full(tuple(map(sum, zip(before, x.shape, after))), pad_const, x.dtype)
    result[_box(before, x.shape)] = x
    return result


def _box(start: Shape, size: Shape) -> tuple[slice, ...]:
    return tuple([slice(first, first + count) for first, count in zip(start, size)])


def _require_within(indices: Array, size: int) -> None:
    for index in extremes(indices) if indices.size else ():
        if not 0 <= index < size:
            raise UnpredictableError(f"the index {index} is outside an axis of size {size}")


def gather(values: Array, indices: Array) -> Any:
    _require_within(indices, values.shape[1])
    return values[np.arange(len(values))[:, None], indices]


def scatter(values: Array, indices: Array, updates: Array) -> Array:
    _require_within(indices, values.shape[1])
    ascending = np.sort(indices, axis=1)
    if (repeated := ascending[:, 1:][ascending[:, 1:] == ascending[:, :-1]]).size:
        raise UnpredictableError(f"the index {repeated[0]} is written twice")
    result = values.copy()
    result[np.arange(len(values))[:, None], indices] = updates
    return result


KERNELS: dict[str, Callable[..., Any]] = {
    Op.CONCAT: concat,
    Op.GATHER: gather,
    Op.IDENTITY: lambda x: x,
    Op.PAD: pad,
    Op.RESHAPE: lambda x, shape: x.reshape(shape),
    Op.RESULT: lambda results, index: results[index],
    Op.REVERSE: np.flip,
    Op.SCATTER: scatter,
    Op.SELECT: np.where,
    Op.SLICE: lambda x, start, size: x[_box(start, size)],
    Op.TILE: lambda x, multiples: np.tile(x, multiples),
    Op.TRANSPOSE: lambda x, perms: x.transpose(perms),
}
