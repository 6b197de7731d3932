"""From an ATen graph to float TOSA IR."""

from torch.export import ExportedProgram

import lowering.ops  # noqa: F401  (registers the lowerings)
from lowering.frontend.capture import Captured, capture, export
from lowering.frontend.lowered import Lowered
from lowering.frontend.origins import origin
from lowering.frontend.signature import Signature, TensorSpec
from lowering.passes.integers import input_limits, narrowed
from lowering.passes.legalize import legalize
from lowering.passes.rules import optimize, tidy
from lowering.registry import LOWERINGS, Unsupported, call, lowers
from lowering.value import (
    Value,
    concat,
    constant,
    elementwise,
    full,
    maximum,
    minimum,
    operator,
    select,
)
from tosa_ref import Graph, Target

__all__ = [
    "LOWERINGS",
    "Captured",
    "Lowered",
    "Signature",
    "TensorSpec",
    "Unsupported",
    "Value",
    "call",
    "capture",
    "concat",
    "constant",
    "elementwise",
    "export",
    "full",
    "input_limits",
    "legalize",
    "lower",
    "lowers",
    "maximum",
    "minimum",
    "narrowed",
    "operator",
    "optimize",
    "origin",
    "select",
    "tidy",
]


def lower(program: ExportedProgram, target: str | Target = "TOSA-1.0+FP") -> Graph:
    """The whole of a program as one float graph, for `tosa_ref.write`.

    Raises `Unsupported` if any operator would have to stay on the host.
    """
    target = Target.parse(target)
    captured = capture(program)
    lowered = Lowered(captured, target)
    if lowered.refusals:
        raise Unsupported("; ".join(f"{n.target}: {why}" for n, why in lowered.refusals.items()))
    outputs = captured.results
    names = [f"output_{index}" for index in range(len(outputs))]
    graph = lowered.graph(captured.placeholders, outputs, names)
    return tidy(legalize(narrowed(optimize(graph)), target), target)
