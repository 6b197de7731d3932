"""Control flow: torch.cond and while_loop."""

from typing import Any

from lowering.bounds import Interval
from lowering.frontend.importer import Subgraph
from lowering.frontend.torch_operators import higher_order
from lowering.passes.integers import LARGEST_EXACT_IN_FP32, excess
from lowering.passes.rules import optimize
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value
from tosa_ref import DType, Graph, Node, make, results
from tosa_ref.ir.operators import Op

# Integers enter a subgraph within SUBGRAPH_OPERAND_LIMIT, and may grow there, as a counter does.
# They are assumed to stay far enough below fp32's limit that adding a small constant is exact.
_LARGEST_IN_SUBGRAPH = LARGEST_EXACT_IN_FP32 - 1024
_BOUNDS_IN_SUBGRAPH: Interval = (-_LARGEST_IN_SUBGRAPH, _LARGEST_IN_SUBGRAPH)
_LARGEST_COUNTER_STEP = 8


def _is_subgraph_input(operand: Any) -> bool:
    """Constants are not passed in. A subgraph has its own copies, so that they fold there."""
    return isinstance(operand, Value) and operand.array is None


def _subgraph(
    body: Subgraph, carried: list[Value], fixed: list[Any], is_loop_body: bool = False
) -> Graph:
    inputs: list[Node] = []

    def enter(value: Value) -> Value:
        attrs = {"bounds": _BOUNDS_IN_SUBGRAPH} if value.dtype.is_int else {}
        inputs.append(Node(Op.INPUT, (), attrs, *value.node.type, name=f"operand_{len(inputs)}"))
        return Value(inputs[-1])

    given = body(*map(enter, carried), *(enter(v) if _is_subgraph_input(v) else v for v in fixed))
    outputs = [value.node for value in given] + (inputs[len(carried) :] if is_loop_body else [])
    graph = Graph(tuple(inputs), tuple(outputs))
    if any(node.size == 0 for node in graph.nodes):
        raise Unsupported("TOSA has no empty tensors")
    if reason := excess(graph.nodes, body.importer.bounds, call().target):
        raise Unsupported(reason)
    return graph


def _control_flow(op: str, first: list[Value], fixed: list[Any], **graphs: Graph) -> list[Value]:
    node = make(op, *(v.node for v in (*first, *filter(_is_subgraph_input, fixed))), **graphs)
    return [Value(result) for result in results(node)]


@lowers(higher_order.cond)
def cond(
    predicate: Value | bool, then_branch: Subgraph, else_branch: Subgraph, operands: list[Any]
) -> list[Value]:
    if not isinstance(predicate, Value):
        return (then_branch if predicate else else_branch)(*operands)
    if predicate.array is not None:
        return (then_branch if predicate.array.item() else else_branch)(*operands)
    branches = {
        "then_graph": _subgraph(then_branch, [], operands),
        "else_graph": _subgraph(else_branch, [], operands),
    }
    return _control_flow(Op.COND_IF, [predicate.cast(DType.BOOL)], operands, **branches)


@lowers(higher_order.while_loop)
def while_loop(test: Subgraph, body: Subgraph, carried: list[Any], fixed: list[Any]) -> list[Value]:
    if not all(isinstance(v, Value) for v in carried):
        raise Unsupported("it carries a Python number")
    step = _subgraph(body, carried, fixed, is_loop_body=True)
    simplest = optimize(step)
    for before, after in zip(simplest.inputs, simplest.outputs):
        if before.dtype.is_int and not _is_counter(before, after):
            raise Unsupported("it carries an integer that is not a counter, and may outgrow int32")
    graphs = {"cond_graph": _subgraph(test, carried, fixed), "body_graph": step}
    return _control_flow(Op.WHILE_LOOP, carried, fixed, **graphs)[: len(carried)]


def _is_counter(before: Node, after: Node) -> bool:
    """Whether a value changes so little in each iteration that no practical loop overflows it."""
    if (
        after.op in (Op.ADD, Op.SUB)
        and after.inputs[0] is before
        and after.inputs[1].op == Op.CONST
    ):
        return bool(abs(after.inputs[1].array).max() <= _LARGEST_COUNTER_STEP)
    return after is before
