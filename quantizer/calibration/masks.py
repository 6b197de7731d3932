"""Masks: huge values that only mean "leave this out", and must never set a scale."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from lowering.bounds import Interval, magnitude
from lowering.build import behind, scalar_value, split_constant
from lowering.composites import Composite
from lowering.masks import FINITE_MASK_THRESHOLD, MASK_THRESHOLD
from quantizer.calibration.finite_masks import (
    MASK_MARGIN,
    FiniteMask,
    constants_in_result,
)
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import MOVEMENT, Op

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
# Their results hold masks only where all their operands do, which calibration shows.
_LEAVE_MASKS_OUT = (Op.REDUCE_MAX, Op.REDUCE_MIN, Op.MAX_POOL2D, Op.MINIMUM)
DEFAULT_INTERVAL = (-MASK_THRESHOLD, MASK_THRESHOLD)


def unmasked_intervals(graph: Graph, finite: Iterable[FiniteMask] = ()) -> dict[Node, Interval]:
    """For each tensor, the open interval outside which a value is a mask.

    On the way into a softmax, models also mask with -1e4 or -1e9.
    """
    unmasked: dict[Node, Interval] = defaultdict(lambda: DEFAULT_INTERVAL)
    for node in reversed(graph.nodes):
        low, high = (
            (-FINITE_MASK_THRESHOLD, MASK_THRESHOLD)
            if node.op == Composite.SOFTMAX
            else unmasked[node]
        )
        if (low, high) == DEFAULT_INTERVAL or node.op == Composite.FUNCTION:
            continue
        for position, operand in enumerate(node.inputs):
            if operand.op in _MASK_CARRIERS or operand.op in (Op.CONST, Op.INPUT):
                subtracted = node.op == Op.SUB and position == 1
                unmasked[operand] = (-high, -low) if subtracted else (low, high)
    for mask in finite:
        for node in mask.values:
            (low, high), (least, greatest) = unmasked[node], mask.unmasked(node)
            unmasked[node] = max(low, least), min(high, greatest)
    return unmasked


def attention_mask_inputs(
    graph: Graph, observed_range: Callable[[Node], Interval | None]
) -> set[Node]:
    """The inputs that are added to a softmax's logits. They may hold masks that were never seen."""
    found, unmasked = set(), unmasked_intervals(graph)
    for node in graph.nodes:
        if node.op == Op.ADD and unmasked[node] != DEFAULT_INTERVAL:
            for term, logits in (node.inputs, node.inputs[::-1]):
                term = behind(term, MOVEMENT)
                if term.op == Op.SELECT:  # Attention first clears the rows that are wholly masked.
                    term = behind(term.inputs[1], MOVEMENT)
                if term.op == Op.INPUT and (observed_range(term) == (0, 0) or _is_product(logits)):
                    found.add(term)
    return found


def _is_product(node: Node) -> bool:
    """Whether a tensor is a matrix product, perhaps scaled, and with biases or masks added."""
    node = behind(node, MOVEMENT)
    if node.op in (Op.MUL, Op.ADD) and (pair := split_constant(node)):
        return _is_product(pair[0])
    if node.op in (Op.ADD, Op.SELECT):
        return any(behind(operand, MOVEMENT).op == Op.MATMUL for operand in node.inputs)
    return node.op == Op.MATMUL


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
        if node.op in _LEAVE_MASKS_OUT:
            continue
        if (node.op in MOVEMENT and node.inputs[0] in masked) or (
            (least, greatest) != DEFAULT_INTERVAL
            and (
                not masked.isdisjoint(node.inputs)
                or not all(least < value < greatest for value in constants_in_result(node))
            )
        ):
            masked.add(node)
    mask_magnitudes: dict[Node, float] = defaultdict(float)
    for node in reversed(graph.nodes):
        if node in masked:
            # A masked logit must stay far below the rest, even after an observed value is added.
            mask_magnitudes[node] = max(
                mask_magnitudes[node],
                3 * magnitude(observed_range(node) or (0, 0)) + MASK_MARGIN,
            )
            factor = min(abs(scalar_value(v) or 1) for v in node.inputs) if node.op == Op.MUL else 1
            for operand in masked.intersection(node.inputs):
                mask_magnitudes[operand] = max(
                    mask_magnitudes[operand], mask_magnitudes[node] / factor
                )
    return dict(mask_magnitudes)
