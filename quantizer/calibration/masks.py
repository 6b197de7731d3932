"""Masks: huge values that only mean "leave this out", and must never set a scale."""

from collections import defaultdict
from collections.abc import Callable

from lowering.bounds import Interval, magnitude
from lowering.build import scalar_value, unbroadcast
from lowering.composites import Composite
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import MOVEMENT, Op

# A value counts as a mask from this magnitude up, or from the second on the way into a softmax.
_MASK_THRESHOLD, _SOFTMAX_MASK_THRESHOLD = 1e30, 5e3
# A logit this far below the others has a probability that rounds to zero.
_SOFTMAX_MARGIN = 32
# The operators that can pass a mask from an operand to their result.
_MASK_CARRIERS = MOVEMENT | {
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
DEFAULT_INTERVAL = (-_MASK_THRESHOLD, _MASK_THRESHOLD)


def unmasked_intervals(graph: Graph) -> dict[Node, Interval]:
    """For each tensor, the open interval outside which a value is a mask.

    On the way into a softmax, models also mask with -1e4 or -1e9.
    """
    unmasked: dict[Node, Interval] = defaultdict(lambda: DEFAULT_INTERVAL)
    for node in reversed(graph.nodes):
        low, high = (
            (-_SOFTMAX_MASK_THRESHOLD, _MASK_THRESHOLD)
            if node.op == Composite.SOFTMAX
            else unmasked[node]
        )
        if (low, high) == DEFAULT_INTERVAL or node.op == Composite.FUNCTION:
            continue
        for position, operand in enumerate(node.inputs):
            if operand.op in _MASK_CARRIERS or operand.op in (Op.CONST, Op.INPUT):
                subtracted = node.op == Op.SUB and position == 1
                unmasked[operand] = (-high, -low) if subtracted else (low, high)
    return unmasked


def find_mask_magnitudes(
    graph: Graph,
    unmasked: dict[Node, Interval],
    seen_with_masks: set[Node],
    observed_range: Callable[[Node], Interval | None],
) -> dict[Node, float]:
    """For each tensor that may hold a mask, the finite magnitude that will stand for it."""
    masked = set(seen_with_masks)
    for node in graph.nodes:
        if not node.dtype.is_float:
            continue
        least, greatest = unmasked[node]
        if (node.op in MOVEMENT and node.inputs[0] in masked) or (
            (least, greatest) != DEFAULT_INTERVAL
            and (
                not masked.isdisjoint(node.inputs)
                or not all(least < value < greatest for value in _constants_in_result(node))
            )
        ):
            masked.add(node)
    mask_magnitudes: dict[Node, float] = defaultdict(float)
    for node in reversed(graph.nodes):
        if node in masked:
            # A masked logit must stay far below the rest, even after an observed value is added.
            mask_magnitudes[node] = max(
                mask_magnitudes[node],
                3 * magnitude(observed_range(node) or (0, 0)) + _SOFTMAX_MARGIN,
            )
            factor = min(abs(scalar_value(v) or 1) for v in node.inputs) if node.op == Op.MUL else 1
            for operand in masked.intersection(node.inputs):
                mask_magnitudes[operand] = max(
                    mask_magnitudes[operand], mask_magnitudes[node] / factor
                )
    return dict(mask_magnitudes)


def _constants_in_result(node: Node) -> list[float]:
    """The constants that a node itself can put into its result."""
    if node.op == Op.CONST:
        values = unbroadcast(node.array)
        return [float(values.min()), float(values.max())]
    if node.op == Composite.FUNCTION:
        steps = [step for step in node.attrs["chain"].steps if step.op in (Op.SELECT, Op.MUL)]
        return [scalar_value(v) or 0 for step in steps for v in step.inputs]
    return [node.attrs.get("pad_const", 0)]
