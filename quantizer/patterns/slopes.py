"""Recognizes functions with one slope on each side of zero, where the slopes differ by channel.

PReLU is one, however the model spells it. As one operator it rounds only its result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowering.build import rebuilt, unbroadcast
from lowering.composites import Composite
from lowering.value import Value, select
from tosa_ref import Array, DType, Graph, Node, Op, evaluate, ordered
from tosa_ref.ir.operators import COMPARISONS

# If all operands of these are multiplied by a positive number, then so is the result.
_SCALING = (Op.ADD, Op.SUB, Op.NEGATE, Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.CLAMP, Op.SELECT)


class _Slopes(NamedTuple):
    """A function that is fixed by its values at -1 and 1. A comparison is constant on each side."""

    source: Node
    at_minus_one: Array
    at_one: Array


def with_prelus_whole(graph: Graph, precision: Callable[[Node], object]) -> Graph:
    found: dict[Node, _Slopes] = {}
    for node in graph.nodes:
        if slopes := _slopes_of(node, found):
            found[node] = slopes
    new: dict[Node, Node] = {}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        new[node] = rebuilt(node, inputs)
        if node in found and node.dtype.is_float:
            source, at_minus_one, at_one = found[node]
            steps = [step for step in ordered([node], {source}) if step.inputs]
            is_prelu = len(steps) > 1 and (at_one == 1).all() and (at_minus_one != 0).any()
            by_channel = any(x.op == Op.CONST and x.size > 1 for v in steps for x in v.inputs)
            if is_prelu and by_channel and len(set(map(precision, steps))) == 1:
                new[node] = _prelu(Value(new[source]), -at_minus_one).node
                origins = tuple(dict.fromkeys(o for step in steps for o in step.origins))
                for part in ordered([new[node]], {new[source]}):
                    part.origins = origins if part.inputs else ()
        return new[node]

    return graph.mapped(visit)


def _slopes_of(node: Node, found: dict[Node, _Slopes]) -> _Slopes | None:
    computed = [x for x in node.inputs if x.op != Op.CONST]
    sources = {found[x].source if x in found else x for x in computed}
    if len(sources) != 1 or not _scales_with_operands(node):
        return None
    (source,) = sources
    if source.dtype is not DType.FP32 or source.shape != node.shape:
        return None

    one = np.ones((1,) * node.rank, np.float32)

    def ends(x: Node) -> tuple[Array, Array]:
        if x.op == Op.CONST:
            return unbroadcast(x.array), unbroadcast(x.array)
        return found[x][1:] if x in found else (-one, one)

    slopes = _Slopes(source, *(evaluate(node, *side) for side in zip(*map(ends, node.inputs))))
    is_finite = np.isfinite(slopes.at_minus_one).all() and np.isfinite(slopes.at_one).all()
    return slopes if is_finite and slopes.at_one.size <= max(node.shape, default=1) else None


def _scales_with_operands(node: Node) -> bool:
    constants = [x.array for x in node.inputs if x.op == Op.CONST]
    if node.op == Op.MUL:
        return len(constants) == 1
    if node.op not in _SCALING and node.op not in COMPARISONS:
        return False
    ends = [node.attrs[end] for end in ("min_val", "max_val") if end in node.attrs]
    return all(end == 0 or np.isinf(end) for end in ends) and not any(
        unbroadcast(values).any() for values in constants
    )


def _prelu(x: Value, slopes: Array) -> Value:
    """With equal slopes it is a chain of scalars, and so becomes a table like any function."""
    if np.ptp(slopes) == 0:
        return select(x >= 0, x, x * slopes.item(0))
    return x.apply(Composite.PRELU, slopes=slopes)
