"""Branches and loops in integers.

Each subgraph is quantized as a graph of its own. A value that several of them give or take, such
as a branch's result or what a loop carries, crosses between them on one shared 16-bit grid.
"""

from collections.abc import Sequence

from lowering.bounds import hull
from lowering.build import rebuilt
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, from_float, on_grid, to_float
from quantizer.grids import Grid
from quantizer.quantizer import build
from tosa_ref import Graph, Node, Op, placeholder


def _shared_grid(builder: Builder, tensors: Sequence[tuple[Graph, Node]]) -> Grid | None:
    """One grid for tensors of several subgraphs, or None if they are not floats."""
    if not tensors[0][1].dtype.is_float:
        return None
    plans = [(builder.plan.subgraphs[graph], node) for graph, node in tensors]
    spans = [
        plan.ranges.expected_range(node, 16)
        or (plan.grids.get(node) or plan.required_grid(node, 16)).span
        for plan, node in plans
    ]
    return Grid.spanning(*hull(*spans), 16)


def _operand(builder: Builder, node: Node, grid: Grid | None = None) -> tuple[Node, Grid | None]:
    """An operand in integers, and its grid. Without a grid, it keeps one that is narrow enough."""
    if not node.dtype.is_float:
        return builder.unquantized(node), None
    value = builder.values[node]
    if grid:
        value = builder.on_exact_grid(node, grid)
    elif not isinstance(value, Fixed) or value.dtype.bits > 16 or value.grid.per_channel:
        value = builder.on_own_grid(node, 16)
    return value.node, value.grid


def _converted(node: Node, have: Grid | None, want: Grid | None) -> Node:
    """A tensor on another grid. One without a grid is not quantized."""
    if have is None:
        return node if want is None else from_float(node, want).node
    value = Fixed.on(node, have)
    return to_float(value) if want is None else on_grid(value, want).node


def _quantized(
    builder: Builder, graph: Graph, given: Sequence[Grid | None], wanted: Sequence[Grid | None]
) -> Graph:
    """The integer form of a subgraph, with its inputs and outputs on these grids."""
    inner = build(builder.plan.subgraphs[graph], builder.rehearsal)
    ports = [
        placeholder(node.name, grid.dtype, node.shape) if grid else node
        for node, grid in zip(inner.graph.inputs, given)
    ]
    entering = dict(zip(inner.graph.inputs, map(_converted, ports, given, inner.inputs)))
    body = inner.graph.mapped(lambda node, inputs: entering.get(node) or rebuilt(node, inputs))
    # What is only passed on need not be rounded to the subgraph's own grids on the way.
    passed = dict(zip(graph.inputs, zip(ports, given)))
    outputs = [
        _converted(*passed.get(source, (node, have)), want)
        for source, node, have, want in zip(graph.outputs, body.outputs, inner.outputs, wanted)
    ]
    return Graph(tuple(ports), tuple(outputs))


@form(Op.COND_IF)
def branch(builder: Builder, node: Node) -> Node:
    graphs = {name: node.attrs[name] for name in ("then_graph", "else_graph")}
    operands, grids = zip(*(_operand(builder, operand) for operand in node.inputs))
    builder.cache[node] = results = [
        _shared_grid(builder, [(graph, graph.outputs[index]) for graph in graphs.values()])
        for index in range(len(node.results or ()))
    ]
    branches = {name: _quantized(builder, g, grids[1:], results) for name, g in graphs.items()}
    return rebuilt(node, operands, **branches)


@form(Op.WHILE_LOOP)
def loop(builder: Builder, node: Node) -> Node:
    test, body = node.attrs["cond_graph"], node.attrs["body_graph"]
    carried = [
        None if before is after else _shared_grid(builder, [(test, tested), (body, after)])
        for tested, before, after in zip(test.inputs, body.inputs, body.outputs)
    ]
    operands, grids = zip(*(_operand(builder, *pair) for pair in zip(node.inputs, carried)))
    builder.cache[node] = grids
    return rebuilt(
        node,
        operands,
        cond_graph=_quantized(builder, test, grids, [None]),
        body_graph=_quantized(builder, body, grids, grids),
    )


@form(Op.RESULT)
def result(builder: Builder, node: Node) -> Fixed | Node:
    source = node.inputs[0]
    new = rebuilt(node, (builder.unquantized(source),))
    grid = builder.cache[source][node.attrs["index"]] if source in builder.cache else None
    return Fixed.on(new, grid) if grid else new
