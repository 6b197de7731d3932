"""Where a tensor's elements lie, and the C expressions that index them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tosa_ref import Array, DType, Shape
from tosakit.codegen.syntax import grouped, linear

Position = Sequence[tuple[str, int]]
"""An element, by the index and the extent of each loop that counts through a tensor in C order."""


@dataclass(eq=False)
class Buffer:
    """A piece of the arena."""

    size_bytes: int


def dense_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def nested(periods: Iterable[int]) -> bool:
    """Whether one nest of loops can have a loop end at each of these counts of elements."""
    return all(outer % inner == 0 for inner, outer in pairwise(sorted(set(periods) - {0})))


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view of a buffer, or of a flat constant array. Offsets and strides count elements."""

    storage: Buffer | Array
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def new(dtype: DType, shape: Shape) -> "Tensor":
        buffer = Buffer(math.prod(shape) * dtype.numpy.itemsize)
        return Tensor(buffer, dtype, shape, dense_strides(shape))

    @staticmethod
    def of(array: Array, dtype: DType) -> "Tensor":
        flat = np.ascontiguousarray(array, dtype.numpy).reshape(-1)
        return Tensor(flat, dtype, array.shape, dense_strides(array.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.numpy.itemsize

    @property
    def array(self) -> Array | None:
        """The elements, if they are constant."""
        if isinstance(self.storage, Buffer):
            return None
        strides = [stride * self.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(self.storage[self.offset :], self.shape, strides)

    @property
    def runs(self) -> list[tuple[int, int, int]]:
        """The axes, innermost first, with neighbours merged where one stride serves both.

        Each is the count of elements inside one step, the count inside the axis, and the stride.
        """
        runs: list[tuple[int, int, int]] = []
        inner = 1
        for extent, stride in zip(self.shape[::-1], self.strides[::-1]):
            if extent > 1 and runs and stride == runs[-1][2] * (inner // runs[-1][0]):
                runs[-1] = (runs[-1][0], inner * extent, runs[-1][2])
            elif extent > 1:
                runs.append((inner, inner * extent, stride))
            inner *= max(extent, 1)
        return runs

    @property
    def periods(self) -> set[int]:
        return {outer for _, outer, _ in self.runs}

    @property
    def is_dense(self) -> bool:
        return [stride for *_, stride in self.runs] in ([], [1])

    @property
    def inner_stride(self) -> int:
        return self.runs[0][2] if self.runs else 0

    def broadcast(self, shape: Shape) -> "Tensor":
        strides = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides)]
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(strides)) + (*strides,))

    def box(self, start: Shape, size: Shape) -> "Tensor":
        return replace(self, shape=size, offset=self.offset + int(np.dot(start, self.strides)))

    def along(self, axis: int, start: int, length: int) -> "Tensor":
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def transposed(self, perms: Sequence[int]) -> "Tensor":
        shape, strides = (tuple(axes[i] for i in perms) for axes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Shape) -> "Tensor | None":
        """The same elements in another shape, if no copy is needed."""
        inners, runs = dense_strides(shape), self.runs
        if self.is_dense or not self.size:
            return replace(self, shape=shape, strides=inners)
        if not self.periods <= {*inners, self.size}:
            return None
        strides = [
            sum(step * (inner // low) for low, high, step in runs if low <= inner < high)
            for inner in inners
        ]
        return replace(self, shape=shape, strides=tuple(strides))

    def index(self, position: Position) -> str:
        """An element's distance from the first. The loops and the periods must be `nested`."""
        terms = []
        for (name, extent), inner in zip(position, dense_strides(tuple(n for _, n in position))):
            for run_inner, run_outer, stride in reversed(self.runs):
                low, high = max(inner, run_inner), min(inner * extent, run_outer)
                if low < high and name != "0":
                    text = name if low == inner else f"{grouped(name)} / {low // inner}"
                    text = text if high == inner * extent else f"{grouped(text)} % {high // low}"
                    terms.append((text, stride * (low // run_inner)))
        return linear(*terms)
