"""Booleans as the integers 0 and 1, for a device that has no booleans.

They stay booleans until legalization, so that the quantizer still sees each comparison and
selection, and can make one table of a `where` that is a clamp or a leaky ReLU.
"""

from collections.abc import Callable
from dataclasses import replace

from lowering.build import cast, rebuilt
from lowering.value import Value, maximum, minimum
from tosa_ref import DType, Graph, Node, Target, const, make, objection, originating, placeholder
from tosa_ref.ir.operators import Op

_LEAST, _GREATEST = DType.INT32.limits


def lacks_booleans(target: Target) -> bool:
    port = make(Op.IDENTITY, placeholder("flag", DType.BOOL, (1,)))
    return target.has_integer and objection(port, target) is not None


def with_byte_ports(graph: Graph) -> Graph:
    """The graph with int8 in place of each boolean input and output."""
    if not any(port.dtype is DType.BOOL for port in (*graph.inputs, *graph.outputs)):
        return graph
    ports = {v: replace(v, dtype=DType.INT8) for v in graph.inputs if v.dtype is DType.BOOL}
    inner = graph.mapped(
        lambda node, inputs: (
            cast(ports[node], DType.BOOL) if node in ports else rebuilt(node, inputs)
        )
    )
    outputs = tuple(cast(v, DType.INT8) if v.dtype is DType.BOOL else v for v in inner.outputs)
    return Graph(tuple(ports.get(v, v) for v in graph.inputs), outputs, graph.output_names)


def without_booleans(graph: Graph) -> Graph:
    """An integer graph that has no boolean ports, with int32 in place of each boolean."""

    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not any(value.dtype is DType.BOOL for value in (node, *node.inputs)):
            return rebuilt(node, inputs)
        if node.op == Op.CONST:
            return const(node.array, DType.INT32)
        operands = map(Value, inputs)
        with originating(node.origins):
            if node.op == Op.CAST:
                return _cast(next(operands), node.dtype).node
            if node.op in (Op.REDUCE_ANY, Op.REDUCE_ALL):
                reduce = _any if node.op == Op.REDUCE_ANY else _all
                return reduce(next(operands), node.attrs["axis"]).node
            if node.op in _FORMS:
                return _FORMS[node.op](*operands).node
            attrs = {k: int(v) if k == "pad_const" else v for k, v in node.attrs.items()}
            return make(node.op, *inputs, **attrs)

    return graph.mapped(convert)


def _cast(x: Value, dtype: DType) -> Value:
    if dtype is not DType.BOOL:
        return x.cast(dtype)
    if x.node.op == Op.INPUT and x.dtype is DType.INT8:  # One pass will do for a boolean port.
        return x.apply(Op.CLAMP, min_val=0, max_val=1).cast(DType.INT32)
    return abs(x.cast(DType.INT32).clamp(-1, 1))


def _greater(a: Value, b: Value) -> Value:
    """One operand is clamped to the other or its neighbour, so no difference can overflow."""
    if a.array is not None:
        return a - maximum(minimum(b, a), maximum(a, _LEAST + 1) - 1)
    return minimum(maximum(a, b), minimum(b, _GREATEST - 1) + 1) - b


def _select(condition: Value, a: Value, b: Value) -> Value:
    return (a.cast(DType.INT32) * condition + b.cast(DType.INT32) * (1 - condition)).cast(a.dtype)


def _any(x: Value, axis: int) -> Value:
    return minimum(x.sum(axis), 1)


def _all(x: Value, axis: int) -> Value:
    return maximum(x.sum(axis) - (x.shape[axis] - 1), 0)


_FORMS: dict[str, Callable[..., Value]] = {
    Op.GREATER: _greater,
    Op.GREATER_EQUAL: lambda a, b: 1 - _greater(b, a),
    Op.EQUAL: lambda a, b: 1 - _greater(a, b) - _greater(b, a),
    Op.LOGICAL_NOT: lambda x: 1 - x,
    Op.LOGICAL_AND: minimum,
    Op.LOGICAL_OR: maximum,
    Op.LOGICAL_XOR: lambda a, b: abs(a - b),
    Op.SELECT: _select,
}
