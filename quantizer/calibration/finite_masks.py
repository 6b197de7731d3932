"""Follows each large value of a graph forward, to find whether it is a mask such as -100 or -1e9.

It may be one if it reaches nothing but operators that leave it out, as a maximum does.
Calibration then settles it: the other values must all be far smaller.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from lowering.bounds import Bounds, Interval, magnitude
from lowering.build import behind, scalar_value, split_constant, unbroadcast
from lowering.composites import Composite
from lowering.masks import FINITE_MASK_THRESHOLD, MASK_GAP, MASK_THRESHOLD
from quantizer.calibration.summary import Summary
from tosa_ref import Array, DType, Graph, Node
from tosa_ref.ir.operators import COMPARISONS, MOVEMENT, Op

MASK_MARGIN = 32
"""What stands for a mask is at least this far out, where a probability rounds to zero."""
_LEAST_MASK = 2 * MASK_MARGIN
# What the model is given can be a mask only from this magnitude up.
_PORT_MASK = 2 * FINITE_MASK_THRESHOLD
_CARRY = MOVEMENT | {Op.CONCAT, Op.PAD, Op.SELECT, Op.ADD, Op.SUB, Op.GATHER, Op.SCATTER}
_PICK_GREATEST = (Op.REDUCE_MAX, Op.MAX_POOL2D, Op.MAXIMUM)
_PICK_LEAST = (Op.REDUCE_MIN, Op.MINIMUM)
_PICKS = (*_PICK_GREATEST, *_PICK_LEAST)
_FOLLOWED_AFTER_A_PICK = MOVEMENT | {Op.NEGATE, Op.ABS, Op.MUL, Op.CLAMP, *_PICKS}
_FLAGS = np.array([0.0, 1.0])
_PROBES = np.outer((-1, 1), np.geomspace(1e-3, 1e4, 29)).ravel()


@dataclass(frozen=True)
class Mask:
    """A value that may be a mask."""

    source: Node
    carried: dict[Node, float]
    """What it is in each tensor that holds it wherever a place is masked."""
    picked: dict[Node, float] = field(default_factory=dict)
    """The same after a maximum or minimum, which gives it only if a whole row is masked."""

    @property
    def values(self) -> dict[Node, float]:
        return self.picked | self.carried

    @property
    def is_finite(self) -> bool:
        return abs(self.carried[self.source]) < MASK_THRESHOLD

    def unmasked(self, node: Node) -> Interval:
        half = self.carried.get(node, self.picked.get(node, 0)) / 2
        return (half, MASK_THRESHOLD) if half < 0 else (-MASK_THRESHOLD, half)

    def is_confirmed(self, summaries: Mapping[Node, Summary]) -> bool:
        """Whether calibration bears it out, given each tensor's range without such values."""
        source, values = self.source, self.values
        sizes = {n: magnitude((s.low, s.high)) for n in values if (s := summaries.get(n))}
        # Arithmetic makes a mask only from zeros and ones.
        if source.op in (Op.MUL, Op.CAST) and sizes.get(source):
            return False
        if source.op == Composite.FUNCTION and not decides(source):
            operand = summaries.get(source.inputs[0])
            if operand is None or not operand.all_integers or operand.high > 1:
                return False
        return any(sizes.values()) and all(
            size * MASK_GAP <= abs(values[node]) for node, size in sizes.items()
        )


def possible_masks(graph: Graph) -> list[Mask]:
    flags = Bounds({node: (0, 1) for node in graph.inputs if node.dtype.is_int})
    return [
        mask
        for node in graph.nodes
        if node.dtype.is_float
        for value in dict.fromkeys(_candidates(node, graph, flags))
        if abs(value) >= _LEAST_MASK and (mask := _followed(node, value, graph))
    ]


def finite_masks(graph: Graph) -> list[Mask]:
    """Those that only calibration can tell from ordinary numbers."""
    return [mask for mask in possible_masks(graph) if mask.is_finite]


def decides(function: Node) -> bool:
    """Whether a FUNCTION compares its operand with something."""
    return any(step.dtype is DType.BOOL for step in function.attrs["chain"].steps)


def result_at(function: Node, x: Array | float) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(function.attrs["chain"](np.asarray(x)))


def _candidates(node: Node, graph: Graph, flags: Bounds) -> Iterator[float]:
    """The values that a node may bring in. `flags` takes each integer input to be 0 or 1."""
    if node.op == Op.INPUT:
        yield from (-_PORT_MASK, _PORT_MASK)
    elif node.op == Op.PAD:
        yield node.attrs.get("pad_const", 0)
    elif node.op == Op.MUL:
        # The other factor may be 0 or 1, or 0 or -1. The readers show which.
        factor = next(filter(None, map(scalar_value, node.inputs)), 0)
        yield from (factor, -factor)
    elif node.op == Op.CONST and any(user.op in _CARRY for user in graph.users[node]):
        values = unbroadcast(node.array)
        for end in {float(values.min()), float(values.max())}:
            if abs(end) >= _LEAST_MASK and np.all(
                (values == end) | (np.abs(values) <= abs(end) / MASK_GAP)
            ):
                yield end
    elif node.op == Op.CAST and behind(node.inputs[0], MOVEMENT).op != Op.INPUT:
        yield from flags[node.inputs[0]] if node.inputs[0].dtype.is_int else ()
    elif node.op == Composite.FUNCTION:
        yield from map(float, result_at(node, _FLAGS))
        # A comparison may put a mask anywhere, and then gives the same one for many operands.
        results = np.sort(result_at(node, _PROBES)) if decides(node) else np.zeros(1)
        level = results[2:][np.isclose(results[2:], results[:-2], rtol=0.01)]
        yield from (float(level[0]), float(level[-1])) if len(level) else ()


def _followed(source: Node, value: float, graph: Graph) -> Mask | None:
    """Where a value gets to, or None if some operator would compute with it."""
    mask, pending = Mask(source, {source: value}), [source]
    while pending:
        node = pending.pop()
        value, is_computed_with = mask.carried[node], False
        for user in graph.users[node]:
            if user.op in (_PICK_GREATEST if value < 0 else _PICK_LEAST):
                mask.picked[user] = value
            elif leaves_out(user, value):
                continue
            elif (carried := _carried(user, node, value)) is None:
                is_computed_with = True
            elif user not in mask.carried:
                mask.carried[user] = carried
                pending.append(user)
        is_returned = node in graph.outputs and value > -FINITE_MASK_THRESHOLD
        if (is_computed_with or is_returned) and mask.is_finite:
            return None
    pending = list(mask.picked)
    for node in pending:
        value = mask.picked[node]
        for user in graph.users[node]:
            if user.op not in _FOLLOWED_AFTER_A_PICK or user in mask.picked:
                continue
            if carried := value if user.op in _PICKS else _carried(user, node, value):
                mask.picked[user] = carried
                pending.append(user)
    return mask


def leaves_out(reader: Node, value: float) -> bool:
    """Whether an operator gives an ordinary result without computing with a mask."""
    if reader.op == Op.CLAMP:
        return bool(abs(reader.attrs["min_val" if value < 0 else "max_val"]) < MASK_MARGIN)
    if reader.op == Composite.FUNCTION:
        near, far = _near_and_far(reader, value)
        is_flat = np.isfinite(far) and np.isclose(near, far, atol=1e-6)
        return bool(is_flat) or replaces(reader, value)
    if reader.op == Composite.ORDER or reader.op in COMPARISONS:
        return True
    is_softmax = reader.op == Composite.SOFTMAX and not reader.attrs["log"]
    return value < 0 and (is_softmax or reader.op == Op.ARGMAX)


def replaces(function: Node, value: float) -> bool:
    """Whether a FUNCTION looks for a mask, and gives an ordinary number in its place."""
    near, far = _near_and_far(function, value)
    is_ordinary = abs(far) < max(_LEAST_MASK, min(abs(value), MASK_THRESHOLD) / MASK_GAP)
    return bool(decides(function) and is_ordinary and not np.isclose(near, far, atol=1e-6))


def _near_and_far(function: Node, mask: float) -> Array:
    """A FUNCTION's results at the mask margin, on the side of the mask, and at the mask itself."""
    return result_at(function, np.array([math.copysign(MASK_MARGIN, mask), mask]))


def _carried(reader: Node, operand: Node, value: float) -> float | None:
    """What a mask becomes in an operator's result, if it is still a mask there."""
    if reader.op == Op.NEGATE or (reader.op == Op.SUB and operand is reader.inputs[1]):
        return -value
    if reader.op == Op.ABS:
        return abs(value)
    if reader.op == Op.CLAMP:
        clamped = float(np.clip(value, reader.attrs["min_val"], reader.attrs["max_val"]))
        return clamped if abs(clamped) >= _LEAST_MASK else None
    if reader.op == Op.MUL:
        pair = split_constant(reader)
        if pair is None or pair[0] is not operand:
            return None
        least, greatest = float(pair[1].min()), float(pair[1].max())
        product = value * min(least, greatest, key=abs) if least * greatest > 0 else 0
        return product if abs(product) >= _LEAST_MASK else None
    is_log_softmax = reader.op == Composite.SOFTMAX and value < 0
    return value if reader.op in _CARRY or is_log_softmax else None
