"""Moves a large factor that makes a mask to where the places that are kept get exactly zero.

Otherwise they would hold a large number on the way, which leaves no bits for the ordinary values.
"""

from lowering.build import behind, rebuilt, scalar_value, split_constant
from lowering.composites import Composite
from lowering.value import Value
from tosa_ref import Graph, Node, originating
from tosa_ref.ir.operators import MOVEMENT, Op

_LEAST_FACTOR = 64
# Beside a larger number, float32 itself rounds the logits away.
_MAX_BOOST = 2.0**17


def with_masks_from_zero(graph: Graph) -> Graph:
    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = rebuilt(node, inputs)
        with originating(node.origins):
            if node.op in (Op.ADD, Op.SUB) and node.dtype.is_float:
                return _factored(new) or new
            return (node.op == Composite.SOFTMAX and _unboosted(new)) or new

    return graph.mapped(convert)


def _large_product(node: Node) -> tuple[Value, float] | None:
    """(x, factor), if a tensor is x times a large number, perhaps rearranged."""
    if node.op in MOVEMENT:
        found = _large_product(node.inputs[0])
        return found and (found[0].apply(node.op, **node.attrs), found[1])
    pair = split_constant(node) if node.op == Op.MUL else None
    if pair is None or pair[1].size > 1 or abs(factor := float(pair[1].item())) < _LEAST_FACTOR:
        return None
    return Value(pair[0]), factor


def _factored(node: Node) -> Node | None:
    """`mask * 1e9 - 1e9` as `(mask - 1) * 1e9`."""
    for position, operand in enumerate(node.inputs):
        constant, product = scalar_value(node.inputs[1 - position]), _large_product(operand)
        if product and constant is not None and abs(constant) == abs(product[1]):
            x, factor = product
            signs = (1, -1 if node.op == Op.SUB else 1)
            factor, constant = factor * signs[position], constant * signs[1 - position]
            return ((x + constant / factor) * factor).node
    return None


def _unboosted(softmax: Node) -> Node | None:
    """A softmax of `x + 1e4 * mask`, which raises the kept places, as one that lowers the rest."""
    logits = softmax.inputs[0]
    for x, term in (logits.inputs, logits.inputs[::-1]) if logits.op == Op.ADD else ():
        product = _large_product(term)
        if product and 0 < product[1] < _MAX_BOOST:
            mask, factor = product
            if behind(mask.node, MOVEMENT).op in (Op.CAST, Op.INPUT):
                lowered = (mask - mask.reduce(Op.REDUCE_MAX, [softmax.attrs["axis"]])) * factor
                return rebuilt(softmax, ((Value(x) + lowered).node,))
    return None
