"""Finds the tensors that hold int16 samples just as they came, and so need no rounding."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from lowering.build import scalar_value
from quantizer.grids import Grid
from tosa_ref import DType, Graph, Node, Op
from tosa_ref.ir.operators import MOVEMENT

SAMPLES = "samples"
"""The attribute that marks a float input as standing for an int16 one."""


def sample_grids(graph: Graph, state: Mapping[Node, Node]) -> dict[Node, Grid]:
    """The int16 grid that holds each such tensor exactly, over the samples' whole range.

    State has one if it is only ever given samples, as a window of recent audio is.
    """
    steps = {node: 1.0 for node in graph.inputs if node.attrs.get(SAMPLES)}
    if not steps:
        return {}
    # First suppose that all state has whatever step it is joined with. Then keep what bears out.
    supposed = _followed(graph, dict.fromkeys(state, 0.0) | steps)
    kept = {source: step for source, update in state.items() if (step := supposed.get(update))}
    while True:
        found = _followed(graph, kept | steps)
        if not (wrong := [node for node, step in kept.items() if found.get(state[node]) != step]):
            return {node: Grid(DType.INT16, step) for node, step in found.items()}
        kept = {node: step for node, step in kept.items() if node not in wrong}


def _followed(graph: Graph, known: Mapping[Node, float]) -> dict[Node, float]:
    """The step of all that only moves or scales these tensors. A step of zero suits any other."""
    steps = dict(known)
    for node in graph.nodes:
        floats = [x for x in node.inputs if x.dtype.is_float]
        operands = [x for x in floats if x.op != Op.CONST]
        if not operands or not all(x in steps for x in operands):
            continue
        own = {steps[x] for x in operands} - {0.0} or {0.0}
        constants = [x for x in floats if x.op == Op.CONST]
        moves = node.op in MOVEMENT or node.op in (Op.CONCAT, Op.PAD, Op.GATHER, Op.SCATTER)
        if moves and len(own) == 1:
            fills = [node.attrs.get("pad_const", 0), *(x.array for x in constants)]
            if all(_is_on_grid(fill, max(own)) for fill in fills):
                steps[node] = max(own)
        elif node.op == Op.MUL and constants and (factor := scalar_value(constants[0]) or 0) > 0:
            steps[node] = max(own) * factor
    return steps


def _is_on_grid(values: ArrayLike, step: float) -> bool:
    grid = Grid(DType.INT16, step or 1.0)
    return np.array_equal(grid.dequantize(grid.quantize(values)), values)
