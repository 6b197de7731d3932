"""The names that the package offers. Importing this registers the built-in lowerings."""

from torch.export import ExportedProgram

import lowering.ops  # noqa: F401
from lowering.passes.legalize import legalize
from lowering.passes.rewrite import RuleSet
from lowering.passes.rules import optimize, tidy
from lowering.registry import LOWERINGS, Unsupported, call, lowers
from lowering.value import (
    Value,
    concat,
    constant,
    corrected,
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
    "RuleSet",
    "Unsupported",
    "Value",
    "call",
    "concat",
    "constant",
    "corrected",
    "elementwise",
    "full",
    "legalize",
    "lower",
    "lowers",
    "maximum",
    "minimum",
    "operator",
    "optimize",
    "select",
    "tidy",
]


def lower(program: ExportedProgram, target: str | Target = "TOSA-1.0+FP") -> Graph:
    """The whole of a program as one float graph, for `tosa_ref.write`.

    Raises `Unsupported` if any operator would have to stay on the host.
    """
    from tosakit import pipeline

    return pipeline.lower(program, target)
