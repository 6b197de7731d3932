"""Finds masks such as -100 or -1e9, which only their use tells apart from ordinary numbers.

A large value may be a mask if it reaches nothing but operators that leave it out, as a maximum
does. Calibration then settles it: the other values must all be far smaller.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lowering.bounds import Interval, magnitude
from lowering.build import scalar_value, unbroadcast
from lowering.composites import Composite
from lowering.masks import FINITE_MASK_THRESHOLD, MASK_GAP, MASK_THRESHOLD
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import MOVEMENT, Op

MASK_MARGIN = 32
"""What stands for a mask is at least this far out, where a probability rounds to zero."""
_LEAST_MASK = 2 * MASK_MARGIN
# What the model is given, or gives, can be a mask only from here down.
_PORT_MASK = -2 * FINITE_MASK_THRESHOLD
_CARRY = MOVEMENT | {Op.CONCAT, Op.PAD, Op.SELECT, Op.ADD, Op.SUB}
_PICK_GREATEST = (Op.REDUCE_MAX, Op.MAX_POOL2D, Op.MAXIMUM)
_PICK_LEAST = (Op.REDUCE_MIN, Op.MINIMUM)


@dataclass(frozen=True)
class FiniteMask:
    """A value that may be a mask."""

    source: Node
    values: dict[Node, float]
    """What it is in each tensor that it can reach."""

    def unmasked(self, node: Node) -> Interval:
        half = self.values[node] / 2
        return (half, MASK_THRESHOLD) if half < 0 else (-MASK_THRESHOLD, half)

    def is_confirmed(self, observed: Mapping[Node, Interval]) -> bool:
        """Whether calibration bears it out, given each tensor's range without such values."""
        sizes = {node: magnitude(observed[node]) for node in self.values if node in observed}
        # A factor is a mask only if it multiplies zeros and ones.
        products = (size for n, size in sizes.items() if n.op == Op.MUL and self.source in n.inputs)
        if self.source.op == Op.CONST and any(products):
            return False
        return any(sizes.values()) and all(
            size * MASK_GAP <= abs(self.values[node]) for node, size in sizes.items()
        )


def finite_masks(graph: Graph) -> list[FiniteMask]:
    found = []
    for node in graph.nodes:
        for value in _candidates(node, graph) if node.dtype.is_float else ():
            if _LEAST_MASK <= abs(value) < MASK_THRESHOLD and (
                values := _reach(node, value, graph)
            ):
                found.append(FiniteMask(node, values))
    return found


def constants_in_result(node: Node) -> list[float]:
    """The constants that a node itself can put into its result."""
    if node.op == Op.CONST:
        values = unbroadcast(node.array)
        return [float(values.min()), float(values.max())]
    if node.op == Composite.FUNCTION:
        steps = [step for step in node.attrs["chain"].steps if step.op in (Op.SELECT, Op.MUL)]
        return [scalar_value(v) or 0 for step in steps for v in step.inputs]
    return [node.attrs.get("pad_const", 0)]


def _candidates(node: Node, graph: Graph) -> Iterator[float]:
    if node.op == Op.INPUT:
        yield _PORT_MASK
    elif node.op == Op.CONST:
        if all(user.op in _CARRY or user.op == Op.MUL for user in graph.users[node]):
            values = unbroadcast(node.array)
            for end in set(constants_in_result(node)):
                if np.all((values == end) | (np.abs(values) <= abs(end) / MASK_GAP)):
                    yield end
    elif node.op in (Op.PAD, Composite.FUNCTION):
        yield from set(constants_in_result(node))


def _reach(source: Node, value: float, graph: Graph) -> dict[Node, float] | None:
    """The value in each tensor that carries it, or None if some operator would compute with it."""
    values, pending, picked = {source: value}, [source], {}
    while pending:
        node = pending.pop()
        value = values[node]
        if node in graph.outputs and value > _PORT_MASK / 2:
            return None
        for user in graph.users[node]:
            if user.op in (_PICK_GREATEST if value < 0 else _PICK_LEAST):
                picked[user] = value  # It comes through where a whole row is masked.
            elif not _leaves_out(user, value):
                if (carried := _carried(user, node, value, node is source)) is None:
                    return None
                if user not in values:
                    values[user] = carried
                    pending.append(user)
    for node, value in list(picked.items()):
        pending = [node]
        while pending:
            picked[node := pending.pop()] = value
            pending += [user for user in graph.users[node] if user.op in MOVEMENT]
    return picked | values


def _leaves_out(reader: Node, value: float) -> bool:
    """Whether an operator gives the same for any value as far out as a mask."""
    if reader.op == Op.CLAMP:
        return bool(abs(reader.attrs["min_val" if value < 0 else "max_val"]) < MASK_MARGIN)
    if reader.op == Composite.FUNCTION:
        with np.errstate(all="ignore"):
            near, far = reader.attrs["chain"](np.array([np.sign(value) * MASK_MARGIN, value]))
        return bool(np.isfinite(far) and np.isclose(near, far, atol=1e-6))
    if reader.op == Composite.ORDER:
        return True
    is_softmax = reader.op == Composite.SOFTMAX and not reader.attrs["log"]
    return value < 0 and (is_softmax or reader.op == Op.ARGMAX)


def _carried(reader: Node, operand: Node, value: float, is_source: bool) -> float | None:
    """What a mask becomes in an operator's result, if it is still a mask there."""
    if reader.op == Op.NEGATE or (reader.op == Op.SUB and operand is reader.inputs[1]):
        return -value
    if reader.op == Op.MUL:
        if is_source and operand.op == Op.CONST:
            return value if operand.size == 1 else None
        factor = next(filter(None, map(scalar_value, reader.inputs)), 0)
        return value * factor if abs(value * factor) >= _LEAST_MASK else None
    is_log_softmax = reader.op == Composite.SOFTMAX and value < 0
    return value if reader.op in _CARRY or reader.op == Op.GATHER or is_log_softmax else None
