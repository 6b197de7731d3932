"""Finds the tensors on which a decision rests, and so may not lose their large values."""

import numpy as np

from lowering.bounds import Interval
from lowering.build import behind, split_constant
from lowering.composites import Composite
from quantizer.tuning import TUNING
from tosa_ref import Graph, Node, ordered
from tosa_ref.ir.operators import COMPARISONS, CONVOLUTIONS, MOVEMENT, Op

_DECISIONS = (*COMPARISONS, Op.ARGMAX, Composite.ORDER, Op.REDUCE_MAX, Op.REDUCE_MIN)
# A function that gives probabilities has levelled off long before this input.
_FAR = 64.0


def decided_on(graph: Graph) -> list[Node]:
    """The computed floats that a comparison, a maximum or an argmax reads."""
    operands = (x for node in graph.nodes if node.op in _DECISIONS for x in node.inputs)
    return list(dict.fromkeys(x for x in operands if x.dtype.is_float and x.op != Op.CONST))


def before_decisions(graph: Graph) -> set[Node]:
    return set(ordered(decided_on(graph)))


def is_small(node: Node) -> bool:
    return node.size <= TUNING.small_tensor_size


def is_spatial(node: Node) -> bool:
    """Whether a node is a convolution over a picture or a signal, rather than a linear layer."""
    if node.op not in CONVOLUTIONS:
        return False
    shape = node.inputs[1].shape
    return bool(np.prod(shape[:2] if node.op == Op.DEPTHWISE_CONV2D else shape[1:-1]) > 1)


def is_deep(graph: Graph) -> bool:
    return sum(node.op in CONVOLUTIONS for node in graph.nodes) >= TUNING.layers_of_a_deep_network


def has_thin_ranges(graph: Graph) -> bool:
    """Whether a deep network has a hidden layer on one vector, as in a squeeze-and-excite block.

    Its neighbours see thousands of values of each channel in a call, but it sees only one.
    """
    layers = [node for node in graph.nodes if node.op in CONVOLUTIONS]
    on_vectors = [node for node in layers if set(node.shape[1:-1]) == {1}]
    before_pictures = set(ordered(filter(is_spatial, layers)))
    return is_deep(graph) and not before_pictures.isdisjoint(on_vectors)


def holds_scores(node: Node) -> bool:
    """Whether a tensor is logits or similarities: dot products, perhaps scaled and shifted.

    Only their order may matter, and two that saturate are tied.
    """
    node = behind(node, MOVEMENT)
    while node.op in (Op.ADD, Op.MUL) and (pair := split_constant(node)):
        node = behind(pair[0], MOVEMENT)
    if node.op == Op.REDUCE_SUM:
        product = behind(node.inputs[0], MOVEMENT)
        return product.op == Op.MUL and not split_constant(product)
    return node.op == Op.MATMUL or (node.op == Op.CONV2D and not is_spatial(node))


def probability_ranges(graph: Graph) -> dict[Node, Interval]:
    """Ranges that let a final probability go from 0 to 1, however seldom calibration saw it do so.

    They are for the probability, its views, and the score that it is made from.
    """
    ranges: dict[Node, Interval] = {}
    for last in filter(is_small, (*graph.outputs, *decided_on(graph))):
        function = behind(last, MOVEMENT)
        if function.op != Composite.FUNCTION or not holds_scores(function.inputs[0]):
            continue
        scores = np.linspace(-_FAR, _FAR, 1025)
        values = function.attrs["chain"](scores)
        if np.allclose(sorted(values[[0, -1]]), (0, 1), atol=1e-6) and np.ptp(values) <= 1:
            undecided = scores[np.abs(values - 0.5) < 0.5 - 2.0**-9]
            reach = float(np.abs(undecided).max(initial=0)) + 1
            ranges |= dict.fromkeys(with_sources(last), (0.0, 1.0))
            ranges |= dict.fromkeys(with_sources(function.inputs[0]), (-reach, reach))
    return ranges


def with_sources(node: Node) -> list[Node]:
    """A tensor, and those that it is only a rearrangement of."""
    return [node, *with_sources(node.inputs[0])] if node.op in MOVEMENT else [node]
