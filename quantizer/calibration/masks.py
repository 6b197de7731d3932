"""Masks: huge values that only mean "leave this out", and must never set a scale."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from lowering.bounds import Interval, magnitude
from lowering.build import behind, scalar_value, split_constant, unbroadcast
from lowering.composites import Composite
from lowering.masks import FINITE_MASK_THRESHOLD, MASK_THRESHOLD
from quantizer.calibration.finite_masks import (
    MASK_MARGIN,
    Mask,
    leaves_out,
    replaces,
)
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import COMPARISONS, MOVEMENT, Op

# The operators that can pass a mask from an operand to their result.
_MASK_CARRIERS = MOVEMENT | {
    Op.ADD,
    Op.SUB,
    Op.MUL,
    Op.NEGATE,
    Op.SELECT,
    Op.CONCAT,
    Op.PAD,
    Composite.FUNCTION,
    Op.CLAMP,
    Op.MAXIMUM,
}
# Their results hold masks only where all their operands do, which calibration shows.
_PICKS = (Op.REDUCE_MAX, Op.REDUCE_MIN, Op.MAX_POOL2D, Op.MINIMUM)
# A mask keeps its value, where a result shows it, up to these multiples of the ordinary values.
# The first leaves those 8 of 16 bits. The second is for one that calibration saw come through.
_MAX_KEPT_RATIO, _MAX_SEEN_RATIO = 2**8, 2**13
DEFAULT_INTERVAL = (-MASK_THRESHOLD, MASK_THRESHOLD)


def unmasked_intervals(graph: Graph, finite: Iterable[Mask] = ()) -> dict[Node, Interval]:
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
                unmasked[operand] = (-high, -low) if _negates(node, position) else (low, high)
    for mask in finite:
        for node in mask.values:
            (low, high), (least, greatest) = unmasked[node], mask.unmasked(node)
            unmasked[node] = max(low, least), min(high, greatest)
    return unmasked


def _negates(node: Node, position: int) -> bool:
    if node.op == Op.MUL:
        return (scalar_value(node.inputs[1 - position]) or 0) < 0
    return node.op == Op.NEGATE or (node.op == Op.SUB and position == 1)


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


class StandIns:
    """Finds the tensors that need room for a mask, and the finite magnitude that stands for it."""

    def __init__(
        self,
        graph: Graph,
        masks: Collection[Mask],
        unmasked: dict[Node, Interval],
        seen_with_masks: set[Node],
        observed_range: Callable[[Node], Interval | None],
    ) -> None:
        self._graph, self._observed = graph, observed_range
        self.values: dict[Node, set[float]] = defaultdict(set)
        """The true values of the masks in each tensor, as far as the model itself makes them."""
        self._kept: dict[Node, float] = {}
        self._sizes: dict[Node, float] = {}
        self.computed_with: dict[Node, float] = {}
        """The true value of each mask that calibration saw some operator compute with."""
        masked = seen_with_masks - _discarded(graph, seen_with_masks, unmasked)
        for mask in (mask for mask in masks if mask.source.op != Op.INPUT):
            for node, value in mask.values.items():
                self.values[node].add(value)
            masked |= self._on_the_way_to_results(mask, seen_with_masks)
            if unmasked[mask.source] != DEFAULT_INTERVAL:
                masked.add(mask.source)
        for node in graph.nodes:
            if node.dtype.is_float and _gets_masks(node, masked, unmasked[node]):
                masked.add(node)
        self.magnitudes = self._magnitudes(masked)
        self.replaced = {
            node: values
            for node in graph.nodes
            if node.op == Composite.FUNCTION and (x := node.inputs[0]) in masked
            if (values := [v for v in self.values[x] or (-math.inf, math.inf) if replaces(node, v)])
        }
        """For each function that looks for masks and replaces them, their true values."""

    def threshold(self, node: Node) -> float:
        """A magnitude between a tensor's ordinary values and what stands for its masks."""
        return 2 * self._size(node) + MASK_MARGIN / 2

    def _size(self, node: Node) -> float:
        if node not in self._sizes:
            self._sizes[node] = magnitude(self._observed(node) or (0, 0))
        return self._sizes[node]

    def _on_the_way_to_results(self, mask: Mask, seen_with_masks: set[Node]) -> set[Node]:
        """The tensors that bring a mask to a test for it, or to a result that shows its value."""
        values, pending = mask.values, []
        for node, value in values.items():
            readers = [user for user in self._graph.users[node] if user not in values]
            if node not in mask.carried:
                is_seen = node in seen_with_masks
                is_read = is_seen and not all(leaves_out(reader, value) for reader in readers)
                fits = abs(value) <= self._size(node) * (
                    _MAX_SEEN_RATIO if is_seen else _MAX_KEPT_RATIO
                )
                if fits and (is_read or node in self._graph.outputs):
                    self._kept[node] = max(self._kept.get(node, 0), abs(value) + self._size(node))
                if fits and is_read:
                    self.computed_with[node] = value
            if node in self._kept or any(_tests_for(reader, value) for reader in readers):
                pending.append(node)
        found = set(pending)
        while pending:
            earlier = {v for v in pending.pop().inputs if v in values} - found
            found |= earlier
            pending += earlier
        return found

    def _magnitudes(self, masked: set[Node]) -> dict[Node, float]:
        magnitudes = defaultdict(float, self._kept)
        for node in reversed(self._graph.nodes):
            if node in masked:
                # A masked logit must stay far below the rest, even once an ordinary value is added.
                magnitudes[node] = max(magnitudes[node], 3 * self._size(node) + MASK_MARGIN)
                for operand in masked.intersection(node.inputs):
                    needed = magnitudes[node] / self._least_factor(node, operand)
                    magnitudes[operand] = max(magnitudes[operand], needed)
        return dict(magnitudes)

    def _least_factor(self, node: Node, operand: Node) -> float:
        """How far an operator may shrink an operand's masks."""
        if node.op != Op.MUL:
            return 1
        low, high = self._observed(node.inputs[node.inputs[0] is operand]) or (0, 0)
        return min(abs(low), abs(high), 1) if low * high > 0 else 1


def _discarded(
    graph: Graph, seen_with_masks: set[Node], unmasked: dict[Node, Interval]
) -> set[Node]:
    """The tensors whose infinities are no masks, as in a quotient by zero that `where` drops."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if not node.inputs or node in graph.outputs or unmasked[node] != DEFAULT_INTERVAL:
            continue
        if all(
            (user.op == Op.SELECT and user not in seen_with_masks)
            or (user.op == Op.MUL and not split_constant(user))
            or (user in found and user.op in (*MOVEMENT, Op.MUL, Op.ADD, Op.SUB))
            for user in graph.users[node]
        ):
            found.add(node)
    return found


def _gets_masks(node: Node, masked: set[Node], unmasked: Interval) -> bool:
    """Whether a tensor holds masks, given which of the tensors before it do."""
    if node.op in MOVEMENT and node.inputs[0] in masked:
        return True
    if unmasked == DEFAULT_INTERVAL or node.op in _PICKS:
        return False
    if node.op == Op.CONST:
        values = unbroadcast(node.array)
        return not unmasked[0] < values.min() <= values.max() < unmasked[1]
    return not masked.isdisjoint(node.inputs)


def _tests_for(reader: Node, value: float) -> bool:
    if reader.op in COMPARISONS:
        return any(abs(scalar_value(v) or 0) >= MASK_MARGIN for v in reader.inputs)
    return reader.op == Composite.FUNCTION and replaces(reader, value)
