"""Passes on to later tensors that one can be larger than calibration showed.

An embedding has rows that were never looked up, and integers have limits beyond their samples.
"""

from collections.abc import Callable, Mapping

import numpy as np

from lowering.bounds import Bounds, Interval, hull, magnitude
from lowering.build import behind
from lowering.composites import Composite
from quantizer.calibration.finite_masks import result_at
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT, POOLS, Op

MAX_GROWTH = 256
"""Beyond this factor, making room would round away the values that calibration saw."""
# Up to this factor, the usual headroom will do.
_LEAST_GROWTH = 1.5
_MULTIPLY = {*CONVOLUTIONS, Op.MATMUL, Op.MUL, Op.REDUCE_SUM, Composite.MEAN}
_ADD_OR_PICK = {
    *(*MOVEMENT, *JOINING, *POOLS, Op.ADD, Op.SUB, Op.NEGATE, Op.ABS, Op.SELECT, Op.PAD),
    *(Op.MAXIMUM, Op.MINIMUM, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.GATHER, Op.RESIZE),
}
_SAMPLED_POINTS = 257


def grown_ranges(
    graph: Graph, known: Mapping[Node, Interval], seen: Callable[[Node], Interval | None]
) -> dict[Node, Interval]:
    """Estimates for the tensors after those whose true range is `known`, up to a normalization."""
    factors: dict[Node, float] = {}
    sizes: dict[Node, float] = {}
    grown: dict[Node, Interval] = {}
    for node in graph.nodes:
        operands = [v for v in node.inputs if v in factors]
        if not node.dtype.is_float or not (operands or node in known):
            continue
        if (interval := seen(node)) is None:
            # A view, or a convolution that only a clamp reads, has no range of its own.
            factors[node] = max((factors[v] for v in operands), default=1)
            sizes[node] = max((sizes[v] for v in operands), default=0)
            continue
        size = magnitude(interval)
        if node in known:
            estimate = known[node]
        elif node.op == Composite.FUNCTION:
            estimate = _of_function(node, grown.get(operands[0]))
        else:
            factor = _factor(node, size, {v: (factors[v], sizes[v]) for v in operands})
            estimate = interval[0] * factor, interval[1] * factor
            least, greatest = Bounds(dict.fromkeys(node.inputs, (-np.inf, np.inf)))[node]
            estimate = max(estimate[0], least), min(estimate[1], greatest)
        if size and _LEAST_GROWTH * size < magnitude(estimate) <= MAX_GROWTH * size:
            factors[node], sizes[node] = magnitude(estimate) / size, size
            grown[node] = hull(estimate, interval)
    return {node: interval for node, interval in grown.items() if node not in known}


def _factor(node: Node, size: float, operands: Mapping[Node, tuple[float, float]]) -> float:
    """How much a result may grow, given each growing operand's own factor and size."""
    if node.op == Op.MUL and all(v.op != Op.CONST for v in node.inputs):
        # A factor such as one over a length grows only as the other one shrinks.
        operands = {
            v: own for v, own in operands.items() if behind(v, MOVEMENT).op != Composite.FUNCTION
        }
    largest = max((factor for factor, _ in operands.values()), default=1)
    if node.op in _MULTIPLY or node.op == Op.CLAMP:
        return largest
    if node.op not in _ADD_OR_PICK or not size:
        return 1
    return min(largest, 1 + sum((factor - 1) * own for factor, own in operands.values()) / size)


def _of_function(node: Node, operand: Interval | None) -> Interval:
    if operand is None:
        return 0, 0
    values = result_at(node, np.linspace(*operand, _SAMPLED_POINTS))
    values = np.nan_to_num(values, posinf=0, neginf=0)
    return float(values.min()), float(values.max())
