"""Masks: huge values that only mean "leave this out", and must never set a scale."""

from collections import defaultdict
from collections.abc import Callable

from lowering.bounds import Interval, magnitude
from lowering.build import scalar_value, unbroadcast
from lowering.composites import Composite
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import MOVEMENT, Op

_ANYWHERE, _BEFORE_SOFTMAX = 1e30, 5e3
_CARRIERS = MOVEMENT | {
    Op.ADD,
    Op.SUB,
    Op.MUL,
    Op.SELECT,
    Op.CONCAT,
    Op.PAD,
    Composite.FUNCTION,
    Op.CLAMP,
    Op.MAXIMUM,
}
_UNMASKED = (-_ANYWHERE, _ANYWHERE)


def ordinary_values(graph: Graph) -> dict[Node, Interval]:
    """For each tensor, the open interval outside which a value is a mask.

    On the way into a softmax, models also mask with -1e4 or -1e9.
    """
    ordinary: dict[Node, Interval] = defaultdict(lambda: _UNMASKED)
    for node in reversed(graph.nodes):
        low, high = (
            (-_BEFORE_SOFTMAX, _ANYWHERE) if node.op == Composite.SOFTMAX else ordinary[node]
        )
        if (low, high) == _UNMASKED or node.op == Composite.FUNCTION:
            continue
        for position, operand in enumerate(node.inputs):
            if operand.op in _CARRIERS or operand.op in (Op.CONST, Op.INPUT):
                subtracted = node.op == Op.SUB and position == 1
                ordinary[operand] = (-high, -low) if subtracted else (low, high)
    return ordinary


def mask_depths(
    graph: Graph,
    ordinary: dict[Node, Interval],
    observed: set[Node],
    seen: Callable[[Node], Interval | None],
) -> dict[Node, float]:
    """For each tensor that may hold a mask, a magnitude that masks as well as any greater one."""
    masked = set(observed)
    for node in graph.nodes:
        if not node.dtype.is_float:
            continue
        least, greatest = ordinary[node]
        if (node.op in MOVEMENT and node.inputs[0] in masked) or (
            (least, greatest) != _UNMASKED
            and (
                not masked.isdisjoint(node.inputs)
                or not all(least < value < greatest for value in _own_extremes(node))
            )
        ):
            masked.add(node)
    depths: dict[Node, float] = defaultdict(float)
    for node in reversed(graph.nodes):
        if node in masked:
            # Adding anything that was seen must leave it out of a softmax's reach.
            depths[node] = max(depths[node], 3 * magnitude(seen(node) or (0, 0)) + 32)
            factor = min(abs(scalar_value(v) or 1) for v in node.inputs) if node.op == Op.MUL else 1
            for operand in masked.intersection(node.inputs):
                depths[operand] = max(depths[operand], depths[node] / factor)
    return dict(depths)


def _own_extremes(node: Node) -> list[float]:
    """The constants that a node itself can put into its result."""
    if node.op == Op.CONST:
        values = unbroadcast(node.array)
        return [float(values.min()), float(values.max())]
    if node.op == Composite.FUNCTION:
        steps = [step for step in node.attrs["chain"].steps if step.op in (Op.SELECT, Op.MUL)]
        return [scalar_value(v) or 0 for step in steps for v in step.inputs]
    return [node.attrs.get("pad_const", 0)]
