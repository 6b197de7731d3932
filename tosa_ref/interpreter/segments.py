"""Finds the runs of operators that compiled kernels can do without a return to Python."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tosa_ref.interpreter.kernels import KERNELS
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Graph, Node
from tosa_ref.ir.operators import CONSTANTS, Op

if TYPE_CHECKING:
    from tosa_ref.interpreter.native.segment import Segment


def _operators(names: str) -> frozenset[str]:
    return frozenset(Op[name] for name in names.split())


_PRODUCTS = _operators("CONV2D CONV3D FULLY_CONNECTED MATMUL TRANSPOSE_CONV2D")
_ON_BOOLEANS = _operators(
    "BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CAST EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR "
    "LOGICAL_XOR REDUCE_ALL REDUCE_ANY SELECT"
)
_ON_INTEGERS = _ON_BOOLEANS | _operators(
    "ABS ADD ARITHMETIC_RIGHT_SHIFT AVG_POOL2D CLAMP CLZ DEPTHWISE_CONV2D GREATER GREATER_EQUAL "
    "INTDIV LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT MAXIMUM MAX_POOL2D MINIMUM MUL NEGATE "
    "REDUCE_MAX REDUCE_MIN REDUCE_SUM RESCALE SUB TABLE"
)
_ON_FLOAT32 = _operators("DEPTHWISE_CONV2D")
_VIEWS = _operators("IDENTITY RESHAPE REVERSE SLICE TRANSPOSE")
_MOVES = _VIEWS | _operators("CONCAT PAD TILE")
# Placing a segment's buffers takes time that grows faster than their number.
_MOST_MEMBERS = 2048


def is_native(node: Node) -> bool:
    """Whether an operator's arithmetic is done by a compiled kernel."""
    if node.dynamic or not node.inputs:
        return False
    dtype = node.inputs[-1 if node.op == Op.SELECT else 0].dtype
    if node.op in _PRODUCTS:
        return all(x.dtype.is_int and x.dtype.bits <= 16 for x in node.inputs[:2])
    if node.op == Op.CAST and node.dtype.is_float:
        return False
    if dtype.is_int:
        return node.op in _ON_INTEGERS
    return node.op in {DType.BOOL: _ON_BOOLEANS, DType.FP32: _ON_FLOAT32}.get(dtype, ())


def constant_values(graph: Graph) -> dict[Node, Array]:
    """The values of the constants, and of the operators that only give views of them."""
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        if node.op in CONSTANTS:
            values[node] = node.array
        elif node.op in _VIEWS and not node.dynamic and node.inputs[0] in values:
            values[node] = np.asarray(KERNELS[node.op](values[node.inputs[0]], **node.attrs))
    return values


def segmented(
    nodes: Sequence[Node], graph: Graph, replaced: Container[str], stateful: Container[str]
) -> Iterator[list[Node]]:
    """The nodes in an order in which they can run. Each list of several is a segment."""

    def computes(node: Node) -> bool:
        return node.op not in replaced and is_native(node)

    def moves(node: Node) -> bool:
        return node.op in _MOVES and node.op not in replaced and not node.dynamic

    # NumPy moves values well, so a move joins a segment only if that segment needs its result.
    feeds: set[Node] = set()
    for node in reversed(nodes):
        if computes(node) or (moves(node) and not feeds.isdisjoint(graph.users[node])):
            feeds.add(node)
    members: dict[Node, None] = {}
    for node in nodes:
        follows = any(operand in members for operand in node.operands)
        joins = node in feeds or (follows and moves(node))
        ends = len(members) >= _MOST_MEMBERS if joins else follows or node.op in stateful
        if members and ends:
            yield list(members)
            members = {}
        if joins:
            members[node] = None
        else:
            # An operator that does not depend on the segment so far runs ahead of it.
            yield [node]
    if members:
        yield list(members)


def new_segment(
    nodes: Sequence[Node], outputs: Sequence[Node], constants: Mapping[Node, Array], version: str
) -> Segment:
    # LLVM takes a while to load, so that waits until an operator needs it.
    from tosa_ref.interpreter.native.segment import Segment

    return Segment(nodes, outputs, constants, version)
