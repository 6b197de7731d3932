"""Interval analysis: the least and greatest value that a node can take."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias

from lowering.composites import Composite
from tosa_ref import DType, Node
from tosa_ref.ir.operators import MOVEMENT, Op

Interval: TypeAlias = tuple[float, float]
_UNBOUNDED = (-math.inf, math.inf)
_WIDEST_INTEGER_BITS = 64


def magnitude(interval: Interval) -> float:
    """The largest absolute value in an interval."""
    return max(-interval[0], interval[1])


def hull(*intervals: Interval) -> Interval:
    """The smallest interval that contains all of these."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _symmetric(size: float) -> Interval:
    return -size, size


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _axis_length(node: Node) -> int:
    return int(node.inputs[0].shape[node.attrs["axis"]])


def _clamp(node: Node, x: Interval) -> Interval:
    low, high = (min(max(end, node.attrs["min_val"]), node.attrs["max_val"]) for end in x)
    return low, high


def _rounded_outward(_: Node, x: Interval) -> Interval:
    return (math.floor(x[0]), math.ceil(x[1])) if math.isfinite(magnitude(x)) else x


def _bitwise(_: Node, *operands: Interval) -> Interval:
    low, high = hull(*operands)
    top = 1 << int(max(-low - 1, high)).bit_length()
    return 0 if low >= 0 else -top, top - 1


def _bitwise_and(node: Node, *operands: Interval) -> Interval:
    tops = [high for low, high in operands if low >= 0]
    return (0, min(tops)) if tops else _bitwise(node, *operands)


def _quotient(node: Node, a: Interval, b: Interval) -> Interval:
    if b[0] < 1:
        return _symmetric(magnitude(a))
    return _rounded_outward(node, _product(a, (1 / b[1], 1 / b[0])))


def _reduced_product(node: Node, x: Interval) -> Interval:
    bits = _axis_length(node) * math.log2(max(magnitude(x), 1))
    return _symmetric(2**bits) if bits < _WIDEST_INTEGER_BITS else _UNBOUNDED


_FROM_OPERANDS: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(
        (*MOVEMENT, Op.CONCAT, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.MAX_POOL2D, Composite.MEAN),
        lambda _, *operands: hull(*operands),
    ),
    **dict.fromkeys((Op.CAST, Op.FLOOR, Op.CEIL), _rounded_outward),
    **dict.fromkeys((Op.BITWISE_OR, Op.BITWISE_XOR), _bitwise),
    Composite.CORRECTED: lambda _, precise, simple: hull(precise, simple),
    Op.BITWISE_AND: _bitwise_and,
    Op.BITWISE_NOT: lambda _, x: (-x[1] - 1, -x[0] - 1),
    Op.ADD: lambda _, a, b: (a[0] + b[0], a[1] + b[1]),
    Op.SUB: lambda _, a, b: (a[0] - b[1], a[1] - b[0]),
    Op.MUL: lambda _, a, b: _product(a, b),
    Op.INTDIV: _quotient,
    Op.ARITHMETIC_RIGHT_SHIFT: lambda _, a, b: hull(a, (0, 0)),
    Op.LOGICAL_LEFT_SHIFT: lambda _, a, b: _product(
        a, (1, 2 ** min(max(b[1], 0), _WIDEST_INTEGER_BITS))
    ),
    Op.MAXIMUM: lambda _, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Op.MINIMUM: lambda _, a, b: (min(a[0], b[0]), min(a[1], b[1])),
    Op.NEGATE: lambda _, x: (-x[1], -x[0]),
    Op.ABS: lambda _, x: (0, magnitude(x)),
    Op.CLAMP: _clamp,
    Op.SELECT: lambda _, condition, a, b: hull(a, b),
    Op.PAD: lambda node, x: hull(x, (node.attrs["pad_const"],) * 2),
    Op.GATHER: lambda _, values, indices: values,
    Op.SCATTER: lambda _, values, indices, updates: hull(values, updates),
    Op.REDUCE_SUM: lambda node, x: _product(x, (_axis_length(node),) * 2),
    Op.REDUCE_PRODUCT: _reduced_product,
    Op.MATMUL: lambda node, a, b: _product(_product(a, b), (node.inputs[0].shape[2],) * 2),
}


def _branch_result(node: Node) -> Interval:
    attrs = node.inputs[0].attrs
    # A loop that never runs gives its operand. Only an integer's range in the body covers that.
    if node.inputs[0].op == Op.WHILE_LOOP and node.dtype.is_float:
        return _UNBOUNDED
    graphs = [attrs[key] for key in ("then_graph", "else_graph", "body_graph") if key in attrs]
    ends = [Bounds()[graph.outputs[node.attrs["index"]]] for graph in graphs]
    return hull(*ends) if ends else _UNBOUNDED


_FROM_THE_NODE_ALONE: dict[str, Callable[[Node], Interval]] = {
    Op.INPUT: lambda node: node.attrs.get("bounds", _UNBOUNDED),
    Op.CONST: lambda node: (float(node.array.min()), float(node.array.max())),
    Op.ARGMAX: lambda node: (0, _axis_length(node) - 1),
    Composite.ORDER: lambda node: (0, node.inputs[0].shape[1] - 1),
    Composite.QUANTIZE: lambda node: (node.attrs["low"], node.attrs["high"]),
    Composite.ANGLE: lambda _: _symmetric(math.pi),
    Op.SIGMOID: lambda _: (0, 1),
    **dict.fromkeys((Op.TANH, Op.ERF, Op.SIN, Op.COS), lambda _: (-1, 1)),
    Op.RESULT: _branch_result,
}


class Bounds:
    """Each node's interval, computed when asked for.

    With `trust_inputs`, an input's interval is its `bounds` attribute. That is an assumption which
    may be widened later, so code that chooses a formula by an interval must not rely on it. Only
    `type_limits`, the range of an 8- or 16-bit integer that is held in int32, is certain.
    """

    def __init__(
        self, assumed: Mapping[Node, Interval] | None = None, trust_inputs: bool = True
    ) -> None:
        self._known, self._trust_inputs = dict(assumed or {}), trust_inputs

    def __getitem__(self, root: Node) -> Interval:
        known, stack = self._known, [root]
        while stack:
            node = stack[-1]
            if node in known:
                stack.pop()
            elif node.dtype is DType.BOOL:
                known[node] = (0, 1)
            elif node.op == Op.INPUT and not self._trust_inputs:
                known[node] = _within_type(node, node.attrs.get("type_limits", _UNBOUNDED))
            elif node.op not in _FROM_OPERANDS:
                known[node] = _within_type(
                    node,
                    _FROM_THE_NODE_ALONE[node.op](node)
                    if node.op in _FROM_THE_NODE_ALONE
                    else _UNBOUNDED,
                )
            elif missing := [operand for operand in node.inputs if operand not in known]:
                stack.extend(missing)
            else:
                operands = [known[operand] for operand in node.inputs]
                interval = self._of_division(node) or _FROM_OPERANDS[node.op](node, *operands)
                known[node] = _within_type(node, interval)
        return known[root]

    def _of_division(self, node: Node) -> Interval | None:
        """In integers, `a / b * b` is between zero and `a`, and the remainder is below `b`."""
        if operands := _rounded_multiple(node):
            return hull(self._known[operands[0]], (0, 0))
        operands = _rounded_multiple(node.inputs[1]) if node.op == Op.SUB else None
        if not operands or operands[0] is not node.inputs[0]:
            return None
        (low, high), divisor = (self._known[operand] for operand in operands)
        largest_remainder = max(magnitude(divisor) - 1, 0)
        return max(min(low, 0), -largest_remainder), min(max(high, 0), largest_remainder)


def _rounded_multiple(node: Node) -> tuple[Node, ...] | None:
    """(a, b), if the node is `a / b * b` in integers."""
    if node.op != Op.MUL or node.inputs[0].op != Op.INTDIV:
        return None
    operands = node.inputs[0].inputs
    return operands if operands[1] is node.inputs[1] else None


def _within_type(node: Node, interval: Interval) -> Interval:
    """The interval, or the whole of the type where the value may have wrapped or is NaN."""
    low, high = node.dtype.limits if node.dtype.is_int else _UNBOUNDED
    return interval if low <= interval[0] <= interval[1] <= high else (low, high)
