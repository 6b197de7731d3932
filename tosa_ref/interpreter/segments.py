"""Finds the runs of operators that compiled kernels can do without a return to Python."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tosa_ref.interpreter.kernels import KERNELS
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Graph, Node
from tosa_ref.ir.operators import CONSTANTS, INDEXING, MATRIX_PRODUCTS, MOVEMENT, Op

if TYPE_CHECKING:
    from tosa_ref.interpreter.native.segment import Segment


def _operators(names: str) -> frozenset[str]:
    return frozenset(Op[name] for name in names.split())


_ON_BOOLEANS = _operators(
    "BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR CAST EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR "
    "LOGICAL_XOR REDUCE_ALL REDUCE_ANY SELECT"
)
_ON_INTEGERS = _ON_BOOLEANS | _operators(
    "ABS ADD ARITHMETIC_RIGHT_SHIFT AVG_POOL2D CLAMP CLZ DEPTHWISE_CONV2D GREATER GREATER_EQUAL "
    "INTDIV LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT MAXIMUM MAX_POOL2D MINIMUM MUL NEGATE "
    "REDUCE_MAX REDUCE_MIN REDUCE_SUM RESCALE SUB TABLE"
)
ON_FLOATS = _operators("AVG_POOL2D DEPTHWISE_CONV2D ERF EXP MAX_POOL2D REDUCE_SUM SIGMOID")
"""Compiled kernels do these in float32, to which narrower floats are converted."""
# These give the same float32 results compiled as in NumPy, which does them where fusing is no gain.
_FUSIBLE = _operators(
    "ABS ADD CLAMP EQUAL GREATER GREATER_EQUAL MAXIMUM MINIMUM MUL NEGATE RECIPROCAL REDUCE_MAX "
    "REDUCE_MIN RSQRT SELECT SUB"
)
_LEAST_FUSED_SIZE = 1 << 13
# NumPy does these by changing strides, without a copy.
_VIEWS = MOVEMENT - {Op.TILE}
_MOVES = MOVEMENT | INDEXING | {Op.CONCAT, Op.PAD}
# Placing a segment's buffers takes time that grows faster than their number.
_MOST_MEMBERS = 2048


def is_native(node: Node) -> bool:
    """Whether an operator's arithmetic is done by a compiled kernel."""
    if node.dynamic or not node.inputs:
        return False
    dtype = node.inputs[-1 if node.op == Op.SELECT else 0].dtype
    if node.op in MATRIX_PRODUCTS:
        return all(x.dtype.is_int and x.dtype.bits <= 16 and x.size for x in node.inputs[:2])
    if node.op == Op.CAST and node.dtype.is_float:
        return False
    if dtype.is_int:
        return node.op in _ON_INTEGERS
    return node.op in {DType.BOOL: _ON_BOOLEANS, DType.FP32: ON_FLOATS}.get(dtype, ())


def _is_fusible(node: Node) -> bool:
    plain = node.op in _FUSIBLE and not node.dynamic and node.attrs.get("nan_mode") != "IGNORE"
    return plain and node.inputs[-1].dtype is DType.FP32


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
        if node.op in replaced:
            return False
        return is_native(node) or (_is_fusible(node) and node.size >= _LEAST_FUSED_SIZE)

    def moves(node: Node) -> bool:
        if node.op not in _MOVES or node.op in replaced or node.dynamic:
            return False
        return all(x.size for x in (node, *node.inputs))

    # NumPy moves values well, so a move joins a segment only if that segment needs its result.
    feeds: set[Node] = set()
    for node in reversed(nodes):
        if computes(node) or (moves(node) and not feeds.isdisjoint(graph.users[node])):
            feeds.add(node)
    members: dict[Node, None] = {}
    for node in nodes:
        follows = any(operand in members for operand in node.operands)
        joins = node in feeds or (
            follows and (moves(node) or (_is_fusible(node) and node.op not in replaced))
        )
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
