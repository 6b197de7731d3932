"""Finds raw readings that the model itself normalizes, such as a pressure beside a voltage.

In 8 bits, the largest reading would set steps so coarse that nothing is left of the others.
"""

from collections.abc import Sequence

import numpy as np

from lowering.bounds import Interval, hull
from lowering.composites import Composite
from quantizer.calibration.ranges import Ranges
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, INDEXING, MOVEMENT, Op

_SUMS = (
    MOVEMENT
    | INDEXING
    | {*(Op.ADD, Op.SUB, Op.NEGATE, Op.CONCAT, Op.PAD, Op.REDUCE_SUM, Composite.MEAN)}
)
_WEIGHTLESS = _SUMS | {
    *(Op.MUL, Op.ABS, Op.CLAMP, Op.MAXIMUM, Op.MINIMUM, Op.SELECT, Op.REDUCE_MAX),
    *(Composite.FUNCTION, Composite.NORM),
}
# Readings are raw if their 8-bit steps come out this many times as coarse as the result's own.
_MOST_STEP_GROWTH = 8
# Fewer values than this for each channel say too little about its spread.
_LEAST_ROWS = 8


def linear_in_inputs(nodes: Sequence[Node], graph: Graph) -> set[Node]:
    """Those of the nodes that are linear in the inputs, or in what is made of them without weights.

    So a transform still counts if its signal is first clipped, or brought to one loudness.
    """
    # A pin without an origin is a port's fixed scale.
    ports = {node for node in graph.nodes if node.op == Composite.PIN and not node.origins}
    linear = ports | {node for node in nodes if node.op in (Op.INPUT, Op.CAST)}
    weightless = set(linear)
    for node in nodes:
        operands = _computed_floats(node)
        if operands and weightless.issuperset(operands) and node.op in _WEIGHTLESS:
            weightless.add(node)
            linear.add(node)
        scales = node.op in (Op.MUL, Op.MATMUL) and len(operands) == 1
        filters = node.op in CONVOLUTIONS and operands == [node.inputs[0]]
        if operands and linear.issuperset(operands) and (node.op in _SUMS or scales or filters):
            linear.add(node)
    return linear - ports


def normalized_readings(linear: Sequence[Node], ranges: Ranges) -> set[Node]:
    """The operators that would magnify the rounding of an 8-bit port far beyond their own."""
    found = set()
    spans: dict[Node, float] = {}  # What the 255 steps of a port come to, at each tensor.
    for node in linear:
        operands = _computed_floats(node)
        summary, width = ranges.summary(node), _width(ranges.observed(node) or (0, 0))
        if node.op == Op.INPUT:
            is_exact = summary and summary.all_integers and width < 256
            spans[node] = 0 if is_exact else width
        elif not operands or not all(x in spans for x in operands):
            continue
        elif node.op in (Op.CONV2D, Op.CONV3D):
            if spans[operands[0]] and _reads_unlike_channels(node, ranges):
                found.add(node)
        elif node.op in _SUMS or (node.op == Op.MUL and len(operands) == 1):
            factors = (np.abs(x.array).max() for x in node.inputs if x.op == Op.CONST)
            gain = float(next(factors)) if node.op == Op.MUL else 1
            spans[node] = gain * max(spans[x] for x in operands)
            if node.op in (Op.ADD, Op.SUB, Op.MUL) and spans[node] > _MOST_STEP_GROWTH * width > 0:
                found.add(node)
    return found


def _computed_floats(node: Node) -> list[Node]:
    return [x for x in node.inputs if x.op != Op.CONST and x.dtype.is_float]


def _width(seen: Interval) -> float:
    low, high = hull(seen, (0, 0))
    return high - low


def _reads_unlike_channels(conv: Node, ranges: Ranges) -> bool:
    """Whether a layer's weights hold a normalization, which the optimizer folds into them."""
    x, weight = conv.inputs[:2]
    summary = ranges.summaries.get(x)
    if summary is None or summary.channel_low is None or summary.channel_high is None:
        return False
    gains = np.linalg.norm(weight.array.reshape(-1, x.shape[-1]), axis=0)
    signal = np.linalg.norm(gains * (summary.channel_high - summary.channel_low))
    steps = np.linalg.norm(gains) * _width((summary.low, summary.high))
    return summary.count >= _LEAST_ROWS * len(gains) and bool(
        steps > _MOST_STEP_GROWTH * signal > 0
    )
