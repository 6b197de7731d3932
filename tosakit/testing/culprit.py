"""Finds the first PyTorch operator whose result departs from eager's."""

import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from lowering.build import rebuilt
from lowering.complex_value import Complex
from lowering.frontend.arrays import from_numpy, to_numpy
from lowering.frontend.capture import Captured
from lowering.frontend.origins import origin
from lowering.value import Value
from quantizer import simplify_for_integers
from quantizer.composites import KERNELS
from tosa_ref import Executor, Graph, Node, Op, ordered
from tosakit.compiling.stages import Shape
from tosakit.testing.compare import difference, largest, ordinary
from tosakit.testing.judging import DEFAULT_TOLERANCE
from tosakit.testing.rounding import run_in_pytorch

# PyTorch rounds to a narrow float type at each step inside an operator, and the float IR does not.
_ROUNDINGS_IN_AN_OPERATOR = 8


def described(node: fx.Node) -> str:
    at = origin(node.all_input_nodes[0] if node.target is operator.getitem else node)
    module = f" in {at.module!r}" if at.module else ""
    return f"{at.op}{module}" + (f" ({at.file}:{at.line})" if at.file else "")


def require_right_lowerings(shape: Shape, inputs: Sequence[torch.Tensor]) -> None:
    """Each delegated operator's float IR, given eager's operands, gives eager's result.

    No rounding takes part, so this finds a wrong lowering however coarse the integers are.
    """
    claims, eager = shape.claims, run_in_pytorch(shape.captured, inputs)
    known: dict[Node, torch.Tensor] = {}
    for node, result in eager.items():
        is_delegated = node.op == "call_function" and node not in claims.refusals
        for root, expected in _real_parts(claims.values.get(node), result):
            if is_delegated and _is_exact(node, expected):
                actual, operands = _computed(root, known)
                if actual is not None and (found := _departure(actual, expected, operands)):
                    raise AssertionError(
                        f"the lowering of {described(node)} differs from the eager operator, "
                        f"before any rounding: {found}"
                    )
            known.setdefault(root, expected)


def _real_parts(value: Any, tensor: Any) -> list[tuple[Node, torch.Tensor]]:
    """Each IR node of a PyTorch node's value, with what it should hold."""
    if isinstance(value, Complex):
        tensor = tensor.resolve_conj()
        return [*_real_parts(value.real, tensor.real), *_real_parts(value.imag, tensor.imag)]
    is_real = isinstance(tensor, torch.Tensor) and not tensor.is_complex()
    return [(value.node, tensor)] if isinstance(value, Value) and is_real else []


def _is_exact(node: fx.Node, result: torch.Tensor) -> bool:
    """Whether there is one right result. Ties in rounding and among indices may go either way."""
    picks_indices = node.target is operator.getitem and not result.is_floating_point()
    rounds = getattr(node.target, "namespace", None) == "quantized_decomposed"
    return not (picks_indices or rounds or "fake_quant" in str(node.target))


def _computed(
    root: Node, known: dict[Node, torch.Tensor]
) -> tuple[torch.Tensor | None, list[torch.Tensor]]:
    """A node's value in the form that is quantized, and the known tensors that it comes from."""
    steps = ordered([root], known)
    if any(step.op == Op.INPUT for step in steps):
        return None, []  # It reads part of a complex input, which is not one tensor of PyTorch's.
    edge = [root] if root in known else [x for step in steps for x in step.inputs if x in known]
    new = {x: Node(Op.INPUT, (), {}, *x.type, name=f"x{i}") for i, x in enumerate(edge)}
    ports, operands = tuple(new.values()), [known[x] for x in new]
    for step in steps:
        new[step] = rebuilt(step, tuple(new[x] for x in step.inputs))
    graph = simplify_for_integers(Graph(ports, (new[root],)), lambda _: False)
    arrays = [to_numpy(x).astype(port.dtype.numpy) for x, port in zip(operands, graph.inputs)]
    with np.errstate(all="ignore"):
        (result,) = Executor(graph, KERNELS).run(arrays)
    return from_numpy(np.array(result)), operands


def _departure(
    actual: torch.Tensor, expected: torch.Tensor, operands: list[torch.Tensor]
) -> str | None:
    if not expected.is_floating_point():
        return difference(actual.to(expected.dtype), expected, 0, 0)
    got, want = actual.double(), expected.double()
    floats = [x.double() for x in operands if x.is_floating_point()]
    # The forms for integers do not keep NaN and infinities, which integers do not have.
    special = any(not x.isfinite().all() for x in floats)
    compared = want.isfinite() & ~(got.isnan() & special)
    share = max(DEFAULT_TOLERANCE, _ROUNDINGS_IN_AN_OPERATOR * torch.finfo(expected.dtype).eps)
    # A result that cancels to nothing still has the float errors of its operands.
    operand_size = min(max((largest(x[ordinary(x)]) for x in floats), default=0), 1)
    atol = share * max(largest(want[ordinary(want)]), operand_size)
    return difference(torch.where(compared, got, 0), torch.where(compared, want, 0), atol, share)


def first_to_fail(captured: Captured, fails: Callable[[fx.GraphModule], bool]) -> fx.Node | None:
    """The operator with which the model begins to fail, by bisection on where it is cut short."""
    nodes = [
        node
        for node in captured.graph.nodes
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
    ]
    at = bisect_left(nodes, True, key=lambda last: fails(_cut_short(captured, last)))
    return nodes[at] if at < len(nodes) else None


def _cut_short(captured: Captured, last: fx.Node) -> fx.GraphModule:
    """The flat model up to a node. Its outputs are all that the rest of the model would read."""
    graph = fx.Graph()
    new: dict[fx.Node, Any] = {
        node: graph.placeholder(f"input_{index}")
        for index, node in enumerate(captured.placeholders)
    }
    for node in captured.graph.nodes:
        if node not in new:
            new[node] = graph.node_copy(node, new.__getitem__)
        if node is last:
            break
    graph.output(
        [
            copy
            for node, copy in new.items()
            if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
            if node is last or not new.keys() >= node.users.keys()
        ]
    )
    return fx.GraphModule(captured.attributes, graph)
