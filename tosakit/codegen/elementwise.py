"""Evaluates a group's operators on one element, and loops over a group that has nothing else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from tosa_ref import Array, DType, Node
from tosa_ref.ir.operators import ELEMENTWISE
from tosakit.codegen.arena import ALIGNMENT, Overlap
from tosakit.codegen.arithmetic import Range, Scalars, Value, limits_of, number
from tosakit.codegen.formulas import compute
from tosakit.codegen.layers import Layer
from tosakit.codegen.syntax import indices, loops
from tosakit.codegen.tensors import Position, Tensor
from tosakit.codegen.vectors import NoVectorForm, lane_loop


def range_of(array: Array) -> Range:
    return (0, 0) if array.dtype.kind == "f" else (int(array.min()), int(array.max()))


@dataclass
class Element:
    """One element of a loop nest, or with vectors, a few along the innermost loop.

    `result` is given if the loop writes it in order, and never more than `ahead` elements
    beyond the first that it has yet to read. It may then overlap an operand.
    """

    layer: Layer
    c: Scalars
    position: Position
    result: Tensor | None = None
    ahead: int = 0

    def _stride(self, x: Tensor) -> int:
        """The distance between the elements of two turns of the innermost loop."""
        extent, run = self.position[-1][1], min(x.periods, default=1)
        if extent > run and run % self.c.lanes:
            # A vector would reach from one run of evenly spaced elements into the next.
            raise NoVectorForm
        return x.inner_stride if extent > 1 else 0

    def load(self, x: Tensor, name: str = "x") -> Value:
        bounds = limits_of(x.dtype)
        if isinstance(stored := x.storage, np.ndarray):
            bits = stored.view(f"u{x.itemsize}")
            if (bits == bits[0]).all():
                return number(stored[0].item())
            bounds = range_of(stored)
        pointer = self.layer.reads(x, name, self._overlap(x))
        value = self.c.load(pointer, x.index(self.position), x.dtype, self._stride(x), bounds)
        if x.dtype is DType.BOOL:
            # A caller may store true as any byte but zero, and later steps trust the range.
            return self.c.minimum(self.c.mask(value._replace(low=-128, high=127), 255), number(1))
        return value

    def _overlap(self, x: Tensor) -> Overlap | None:
        y = self.result
        if y is None or not x.is_dense or x.size != y.size:
            return None
        lead = self.ahead * y.itemsize
        if y.itemsize > x.itemsize:
            lead += y.size * (y.itemsize - x.itemsize) + ALIGNMENT
        return Overlap(lead, in_place=x.itemsize == y.itemsize)

    def store(self, y: Tensor, value: Value) -> None:
        self.c.store(self.layer.writes(y), y.index(self.position), y.dtype, self._stride(y), value)

    def per_channel(self, node: Node, array: Array, dtype: DType, name: str) -> Value:
        shape = array.shape if len(array) > 1 else ()
        return self.load(Tensor.of(array.reshape(shape), dtype).broadcast(node.shape), name)

    def look_up(self, array: Array, dtype: DType, index: Value) -> Value:
        table = self.layer.table(array, dtype, "table")
        return self.c.look_up(table, index, dtype, range_of(array))

    def evaluate(
        self,
        members: Iterable[Node],
        tensors: Mapping[Node, Tensor],
        known: Mapping[Node, Value] = {},
    ) -> dict[Node, Value]:
        values = dict(known)
        for node in members:
            operands = [
                values[x] if x in values else self.load(operand(node, tensors[x]))
                for x in node.inputs
            ]
            values[node] = compute(self.c, self, node, *operands)
        return values


def operand(node: Node, x: Tensor) -> Tensor:
    return x.broadcast(node.shape) if node.op in ELEMENTWISE else x


def loop_nest(size: int, periods: Iterable[int]) -> list[tuple[str, int]]:
    """Loops that count through so many elements, one of which ends at each period."""
    extents = [outer // inner for inner, outer in pairwise(sorted({1, size, *periods}))] or [1]
    return [*indices((f"i{n}" for n in count()), extents[:0:-1]), ("c", extents[0])]


def elementwise(
    layer: Layer, members: Sequence[Node], tensors: Mapping[Node, Tensor], y: Tensor
) -> list[str]:
    periods = {node.shape[-1] for node in members if node.attrs.get("per_channel")}
    for node in members:
        periods.update(*(operand(node, tensors[x]).periods for x in node.inputs if x in tensors))
    nest = loop_nest(y.size, periods)

    def build(c: Scalars) -> None:
        element = Element(layer, c, nest, y)
        element.store(y, element.evaluate(members, tensors)[members[-1]])

    return loops(nest[:-1], lane_loop(*nest[-1], build))
