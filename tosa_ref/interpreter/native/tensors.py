"""Tensors as a plan sees them: places in memory that hold nothing until it runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.ir.dtypes import Array, Shape

CACHE_LINE = 64


def aligned_bytes(size: int) -> Array:
    """Memory that starts a cache line. Vectors that cross from one line to another load slowly."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def aligned(array: Array) -> Array:
    """A contiguous copy that starts a cache line."""
    copy = aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory. It starts `offset` bytes after the address in a run's slot `base`."""

    size: int
    constant: Array | None = None
    base: int | None = None
    offset: int = 0


class Rows(NamedTuple):
    """A matrix of which a kernel is given only the tile that it works on.

    `stride` is in bytes. If `shared`, every column of the tile gets the start of its row.
    """

    buffer: Buffer
    dtype: np.dtype[Any]
    columns: int
    stride: int
    offset: int = 0
    shared: bool = False


class View(NamedTuple):
    """A tensor with strides in bytes, as in NumPy. A kernel may use any part of it."""

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def empty(cls, dtype: Any, shape: Shape) -> View:
        dtype = np.dtype(dtype)
        size = math.prod(shape) * dtype.itemsize
        return cls(Buffer(size), dtype, shape, _dense_strides(shape, dtype.itemsize))

    @classmethod
    def of(cls, array: Array) -> View:
        return cls(Buffer(array.nbytes, array), array.dtype, array.shape, array.strides)

    def values(self) -> Array:
        """The elements of a constant, uncopied."""
        assert self.buffer.constant is not None
        start = self.buffer.constant.ctypes.data + self.offset
        layout = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        interface = {**layout, "data": (start, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.buffer))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dense(self) -> bool:
        step = self.dtype.itemsize
        for length, stride in zip(self.shape[::-1], self.strides[::-1]):
            if length > 1 and stride != step:
                return False
            step *= length
        return True

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], moved: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + moved)

    def transposed(self, *axes: int) -> View:
        return self.laid_out([self.shape[i] for i in axes], [self.strides[i] for i in axes])

    def sliced(self, start: Sequence[int], size: Sequence[int], steps: Sequence[int] = ()) -> View:
        strides = [a * b for a, b in zip(self.strides, steps)] if steps else self.strides
        return self.laid_out(size, strides, sum(a * b for a, b in zip(start, self.strides)))

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        strides = [stride if length > 1 else 0 for length, stride in zip(self.shape, self.strides)]
        return self.laid_out(shape, [0] * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in another shape, if strides can express that."""
        if self.dense:
            return self.laid_out(shape, _dense_strides(shape, self.dtype.itemsize))
        (merged,) = with_merged_axes(self)
        runs, strides = list(zip(merged.shape, merged.strides)), []
        for length in reversed(shape):
            left, stride = runs.pop() if runs else (1, 0)
            if left % length:
                return None
            strides.append(stride)
            if left > length:
                runs.append((left // length, stride * length))
        return self.laid_out(shape, strides[::-1])

    def rows(self) -> Rows | None:
        """This as a matrix whose columns are the last axis, if the other axes can be merged."""
        columns, itemsize = self.shape[-1] if self.shape else 1, self.dtype.itemsize
        if self.dense:
            stride = columns * itemsize if self.size > columns else 0
            return Rows(self.buffer, self.dtype, columns, stride, self.offset)
        matrix = self.reshaped((self.size // columns, columns))
        if matrix is None or (columns > 1 and matrix.strides[1] not in (0, itemsize)):
            return None
        shared = not matrix.strides[1] if columns > 1 else not matrix.strides[0]
        stride = matrix.strides[0] if matrix.shape[0] > 1 else 0
        return Rows(self.buffer, self.dtype, 1 if shared else columns, stride, self.offset, shared)


def _dense_strides(shape: Shape, step: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(strides[::-1])


def with_merged_axes(*views: View, keep_last: bool = False) -> list[View]:
    """Views of one shape with as few axes as all of them allow, and at least one."""
    shape: list[int] = []
    strides: list[list[int]] = []
    for axis, length in enumerate(views[0].shape):
        steps = [view.strides[axis] for view in views]
        kept = keep_last and axis == len(views[0].shape) - 1
        if length == 1 and not kept:
            continue
        if shape and not kept and strides[-1] == [step * length for step in steps]:
            length *= shape.pop()
            strides.pop()
        shape.append(length)
        strides.append(steps)
    if not shape:
        return [view.laid_out((1,), (view.dtype.itemsize,)) for view in views]
    return [view.laid_out(shape, steps) for view, steps in zip(views, zip(*strides))]
