"""Elementwise integer operators that read only one or two int8 tensors, as one lookup.

The table comes from running the operators themselves on every value, so the bits are the same. If
any value has no defined result they are left alone, so the errors are the same too.
"""

import math
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.errors import TosaError
from tosa_ref.interpreter.kernels import Kernel, conversion, elementwise
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Graph, Node, ordered
from tosa_ref.ir.operators import Op

_POINTWISE = frozenset([*elementwise.KERNELS, *conversion.KERNELS, Op.SELECT])
_BYTES = np.arange(256, dtype=np.uint8).view(np.int8)
# Below these sizes, for one and two sources, a table takes longer to make than it saves.
_LEAST_SIZE = {1: 1 << 10, 2: 1 << 14}
# Keeps planning linear, since a group that cannot be tabulated is tried again from each member.
_MOST_MEMBERS = 16


class Task(NamedTuple):
    """A node's value is `kernel(*values of operands)`."""

    operands: tuple[Node, ...]
    kernel: Kernel


def lookups(
    graph: Graph, bind: Callable[[Node], Kernel], opaque: Container[str]
) -> dict[Node, Task | None]:
    """The task that replaces each node's own, or None if the node no longer needs to run."""
    sources = _sources(graph, opaque)
    outputs = set(graph.outputs)
    tasks: dict[Node, Task | None] = {}
    covered: set[Node] = set()
    needed = set(outputs)
    for node in reversed(graph.nodes):
        if node in covered and node not in needed:
            tasks[node] = None
            continue
        operands = node.operands
        if node in sources and node not in covered:
            members = ordered([node], known=sources[node])
            worthwhile = node.op == Op.RESCALE or sum(m.op != Op.CONST for m in members) > 1
            if worthwhile and (table := _tabulated(members, sources[node], bind)) is not None:
                operands = sources[node]
                tasks[node] = Task(operands, partial(_look_up, table))
                covered.update(member for member in members if member.op != Op.CONST)
        needed.update(operands)
    return tasks


def _sources(graph: Graph, opaque: Container[str]) -> dict[Node, tuple[Node, ...]]:
    """For each node that can be looked up, the int8 tensors of which it is a function."""
    found: dict[Node, tuple[Node, ...]] = {}
    members: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op not in _POINTWISE or node.op in opaque or node.dynamic or node.dtype.is_float:
            continue
        if node.attrs.get("per_channel"):
            continue
        varying = [x for x in node.inputs if x.op != Op.CONST or x.size > 1]
        if not all(
            x.shape == node.shape and (x in found or x.dtype is DType.INT8) for x in varying
        ):
            continue
        # An int8 tensor with other users is computed anyway, so it is a source, not a member.
        inner = [
            x in found and (x.dtype is not DType.INT8 or len(graph.users[x]) == 1) for x in varying
        ]
        sources = tuple(
            {s: None for x, deep in zip(varying, inner) for s in (found[x] if deep else (x,))}
        )
        members[node] = 1 + sum(members[x] for x, deep in zip(varying, inner) if deep)
        if node.size >= _LEAST_SIZE.get(len(sources), math.inf) and members[node] <= _MOST_MEMBERS:
            found[node] = sources
    return found


def _tabulated(
    members: list[Node], sources: tuple[Node, ...], bind: Callable[[Node], Kernel]
) -> Any:
    values: dict[Node, Array] = dict(
        zip(sources, np.meshgrid(*[_BYTES] * len(sources), indexing="ij", sparse=True))
    )
    try:
        for node in members:
            if node.op == Op.CONST:
                values[node] = node.array.reshape(1)
            else:
                values[node] = bind(node)(*[values[operand] for operand in node.inputs])
    except TosaError:
        return None
    return np.broadcast_to(values[members[-1]], (256,) * len(sources)).ravel()


def _look_up(table: Array, first: Array, second: Array | None = None) -> Any:
    index: Array = first.view(np.uint8)
    if second is not None:
        index = np.multiply(index, 256, dtype=np.uint16)
        index += second.view(np.uint8)
    return elementwise.in_blocks(table.take, index)
