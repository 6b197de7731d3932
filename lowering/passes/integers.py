"""Integers in TOSA: int64 becomes int32, or fp32 for operators that a target has only in float."""

from collections.abc import Iterable

import numpy as np

from lowering.bounds import Bounds, Interval, hull, magnitude
from lowering.build import cast, mapped_subgraphs, rebuilt, scalar_value
from tosa_ref import DType, Graph, Node, Target, const, make, supports
from tosa_ref.ir.operators import COMPARISONS, INDEXING, Op

LARGEST_EXACT_IN_FP32 = 1 << 24  # Every integer up to this is a float32.
# The largest integer that may enter a branch or a loop, leaving room to compute with it in fp32.
SUBGRAPH_OPERAND_LIMIT = 1 << 22
_INTEGER_TYPES = (DType.INT32, DType.INT64)


def _data_operands(node: Node) -> tuple[Node, ...]:
    """The operands that hold a node's data, rather than indices or conditions."""
    if node.op in INDEXING:
        return node.inputs[::2]
    return node.inputs[1:] if node.op == Op.SELECT else node.inputs


def is_computed_in_float(node: Node, target: Target) -> bool:
    """Whether this is an integer operator that the target has only for floats."""
    operands = _data_operands(node)
    return (
        bool(operands)
        and operands[0].dtype in _INTEGER_TYPES
        and node.op not in (Op.CAST, Op.RESCALE, Op.RESULT)
        and node.results is None
        and not supports(target, node.op, DType.INT32)
        and supports(target, node.op, DType.FP32)
    )


def excess(nodes: Iterable[Node], bounds: Bounds, target: Target) -> str | None:
    """The reason that an integer among these nodes may be inexact on the target, or None."""
    for node in nodes:
        if (
            node.dtype is DType.INT64
            and node.results is None
            and magnitude(bounds[node]) >= 1 << 31
        ):
            return "its int64 values are not provably within 32 bits"
        if node.results is not None:
            integers = [operand for operand in node.inputs if operand.dtype in _INTEGER_TYPES]
            if any(magnitude(bounds[operand]) > SUBGRAPH_OPERAND_LIMIT for operand in integers):
                return "an integer that enters its subgraph is not provably small"
        elif is_computed_in_float(node, target):
            carried = (node, *_data_operands(node))
            # Rounding keeps order, so comparing with a small constant is exact for any int32.
            known = [value for value in map(scalar_value, node.inputs) if value is not None]
            if node.op in COMPARISONS and known and abs(known[0]) < LARGEST_EXACT_IN_FP32:
                continue
            if any(magnitude(bounds[value]) > LARGEST_EXACT_IN_FP32 for value in carried):
                return f"{target} has no int32 {node.op}, and its values may not be exact in fp32"
    return None


def input_limits(graph: Graph, target: Target) -> dict[Node, Interval]:
    """For each integer input, the widest range over which the graph is provably exact."""
    base = {node: Bounds()[node] for node in graph.inputs if node.dtype in _INTEGER_TYPES}
    relevant = [n for n in graph.nodes if any(v.dtype in _INTEGER_TYPES for v in (n, *n.inputs))]

    def widened(bits: int) -> dict[Node, Interval]:
        int32_min, int32_max = DType.INT32.limits
        top = min(1 << bits, int32_max)
        # `excess` judges an int64 by its magnitude, so only an int32 may reach the very lowest.
        bottom = {DType.INT32: max(-(1 << bits), int32_min), DType.INT64: -top}
        return {node: hull(interval, (bottom[node.dtype], top)) for node, interval in base.items()}

    for bits in range(31, 0, -1) if base else ():
        if not excess(relevant, Bounds(widened(bits)), target):
            return widened(bits)
    return base


def narrowed(graph: Graph) -> Graph:
    """The graph with int32 for int64. `excess` must have found nothing in it."""

    def narrow(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.results is not None:
            return rebuilt(node, inputs, **mapped_subgraphs(node, narrowed))
        if node.dtype is not DType.INT64:
            redundant = node.op == Op.CAST and inputs[0].dtype is node.dtype
            return inputs[0] if redundant else rebuilt(node, inputs)
        if node.op == Op.INPUT:
            return Node(Op.INPUT, (), node.attrs, DType.INT32, node.shape, name=node.name)
        if node.op == Op.CONST:
            return const(node.array.astype(np.int32), DType.INT32)
        new = (
            cast(inputs[0], DType.INT32)
            if node.op == Op.CAST
            else make(node.op, *inputs, **{k: v for k, v in node.attrs.items() if k != "out_type"})
        )
        new.origins = new.origins or node.origins
        return new

    return graph.mapped(narrow)
