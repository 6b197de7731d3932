"""Exact changes to a graph that leave its loops less to compute and to store."""

from dataclasses import replace

from tosa_ref import Graph, Node, Op, make, ordered
from tosa_ref.ir.operators import ELEMENTWISE, PRODUCTS, UNARY
from tosakit.codegen.dynamic import without_dynamic_operands
from tosakit.codegen.fusion import FOLDS

_POINTWISE = frozenset({*UNARY, Op.RESCALE})


def rewritten(graph: Graph) -> Graph:
    graph = without_dynamic_operands(graph)
    graph = _pruned(replace(graph, effects=tuple(graph.nodes)))
    for rewrite in (_sliced_first, _narrowed_before_joining, _widened_by_each_reader):
        graph = _pruned(rewrite(graph))
    return graph


def _pruned(graph: Graph) -> Graph:
    """Without the nodes that nothing needs. All nodes are effects, which keeps their order."""
    acting = [node for node in graph.effects if node.results is not None]
    needed = set(ordered([*acting, *graph.outputs]))
    return replace(graph, effects=tuple(node for node in graph.effects if node in needed))


def _sliced_first(graph: Graph) -> Graph:
    """Compute only the slices that are read of a function of a tensor which is stored anyway.

    Otherwise each step of a recurrent layer would rescale the inputs of all steps.
    """
    outputs = set(graph.outputs)

    def chain_length(sliced: Node) -> int:
        readers = graph.users[sliced]
        if any(x.op != Op.SLICE for x in readers) or sum(x.size for x in readers) > sliced.size:
            return 0
        length, node = 0, sliced
        while node.op in _POINTWISE and node not in outputs:
            length, node = length + 1, node.inputs[0]
            if node.op == Op.INPUT or len(graph.users[node]) > 1:
                return length
        return 0

    def sliced(node: Node, x: Node, length: int) -> Node:
        if not length:
            return make(Op.SLICE, x, **node.attrs)
        attrs = dict(x.attrs)
        if attrs.get("per_channel"):
            kept = slice(node.attrs["start"][-1], node.attrs["start"][-1] + node.shape[-1])
            attrs |= {name: attrs[name][kept] for name in ("multiplier", "shift")}
        return replace(
            x, inputs=(sliced(node, x.inputs[0], length - 1),), attrs=attrs, shape=node.shape
        )

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        length = chain_length(node.inputs[0]) if node.op == Op.SLICE else 0
        return sliced(node, inputs[0], length) if length else replace(node, inputs=inputs)

    return graph.mapped(transform)


def _narrowed_before_joining(graph: Graph) -> Graph:
    """Narrow the parts of a concatenation, so that the whole is never stored wide."""

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in (Op.CAST, Op.RESCALE) and not node.attrs.get("per_channel"):
            (whole,) = node.inputs
            only_use = len(graph.users[whole]) == 1 and whole not in graph.outputs
            if whole.op == Op.CONCAT and only_use and node.dtype.bits < whole.dtype.bits:
                parts = tuple(replace(node, inputs=(x,), shape=x.shape) for x in inputs[0].inputs)
                return replace(inputs[0], inputs=parts, dtype=node.dtype)
        return replace(node, inputs=inputs)

    return graph.mapped(transform)


def _widened_by_each_reader(graph: Graph) -> Graph:
    """Widen a tensor again in each loop that reads it, so that it is stored narrow."""
    outputs = set(graph.outputs)

    def is_repeated(x: Node) -> bool:
        if x.op not in (Op.CAST, Op.RESCALE) or x in outputs or x.inputs[0].op in PRODUCTS:
            return False
        return x.dtype.bits > x.inputs[0].dtype.bits and len(graph.users[x]) > 1

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in ELEMENTWISE or node.op in FOLDS or node.op == Op.RESCALE:
            inputs = tuple(
                replace(new) if is_repeated(old) and old.size >= node.size else new
                for new, old in zip(inputs, node.inputs)
            )
        return replace(node, inputs=inputs)

    return graph.mapped(transform)
