"""Control flow: torch.cond and while_loop."""

from typing import Any

import torch

from lowering.bounds import Interval
from lowering.frontend.importer import Subgraph
from lowering.passes.integers import SUBGRAPH_OPERAND_LIMIT, excess
from lowering.passes.rules import optimize
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value
from tosa_ref import DType, Graph, Node, make, results
from tosa_ref.ir.operators import Op

# Operands enter within a quarter of this; the rest is room for a loop's counter.
_INSIDE: Interval = (-4 * SUBGRAPH_OPERAND_LIMIT + 1024, 4 * SUBGRAPH_OPERAND_LIMIT - 1024)


def _is_passed(operand: Any) -> bool:
    """Constants are not: a subgraph holds its own, so that they fold there."""
    return isinstance(operand, Value) and operand.array is None


def _block(body: Subgraph, carried: list[Value], fixed: list[Any], loops: bool = False) -> Graph:
    inputs: list[Node] = []

    def enter(value: Value) -> Value:
        attrs = {"bounds": _INSIDE} if value.dtype.is_int else {}
        inputs.append(Node(Op.INPUT, (), attrs, *value.node.type, name=f"operand_{len(inputs)}"))
        return Value(inputs[-1])

    given = body(*map(enter, carried), *(enter(v) if _is_passed(v) else v for v in fixed))
    outputs = [value.node for value in given] + (inputs[len(carried) :] if loops else [])
    graph = Graph(tuple(inputs), tuple(outputs))
    if any(node.size == 0 for node in graph.nodes):
        raise Unsupported("TOSA has no empty tensors")
    if reason := excess(graph.nodes, body.importer.bounds, call().target):
        raise Unsupported(reason)
    return optimize(graph)


def _run(op: str, first: list[Value], fixed: list[Any], **graphs: Graph) -> list[Value]:
    node = make(op, *(v.node for v in (*first, *filter(_is_passed, fixed))), **graphs)
    return [Value(result) for result in results(node)]


@lowers(torch.ops.higher_order.cond)
def cond(predicate: Value | bool, yes: Subgraph, no: Subgraph, operands: list[Any]) -> list[Value]:
    if not isinstance(predicate, Value):
        return (yes if predicate else no)(*operands)
    if predicate.array is not None:
        return (yes if predicate.array.item() else no)(*operands)
    branches = {"then_graph": _block(yes, [], operands), "else_graph": _block(no, [], operands)}
    return _run(Op.COND_IF, [predicate.cast(DType.BOOL)], operands, **branches)


@lowers(torch.ops.higher_order.while_loop)
def while_loop(test: Subgraph, body: Subgraph, carried: list[Any], fixed: list[Any]) -> list[Value]:
    if not all(isinstance(v, Value) for v in carried):
        raise Unsupported("it carries a Python number")
    step = _block(body, carried, fixed, loops=True)
    for before, after in zip(step.inputs, step.outputs):
        if before.dtype.is_int and not _counts(before, after):
            raise Unsupported("it carries an integer that is not a counter, and may outgrow int32")
    graphs = {"cond_graph": _block(test, carried, fixed), "body_graph": step}
    return _run(Op.WHILE_LOOP, carried, fixed, **graphs)[: len(carried)]


def _counts(before: Node, after: Node) -> bool:
    """Whether a value moves so little in each round that no loop of sane length takes it far."""
    if (
        after.op in (Op.ADD, Op.SUB)
        and after.inputs[0] is before
        and after.inputs[1].op == Op.CONST
    ):
        return bool(abs(after.inputs[1].array).max() <= 8)
    return after is before
